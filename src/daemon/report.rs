//! Creates this node's KuryrNode, and reports in its status under which host name Neutron knows the node.

use std::convert::Infallible;
use std::sync::atomic::Ordering;

use futures::StreamExt;
use k8s_openapi::apimachinery::pkg::apis::meta::v1::OwnerReference;
use kube::api::ObjectMeta;
use tracing::info;

use super::Daemon;
use crate::api::ObjectKey;
use crate::api::kuryr_node::{HostReport, KuryrNode, Node, OVN, OVS_AGENT};
use crate::clients::kubernetes::Error;
use crate::config::{Located, Problem};
use crate::datapath::ipvlan;
use crate::datapath::ovsdb::Switch;
use crate::runtime::{Backoff, Health};

pub fn unknown_node(name: &Located<String>) -> Problem {
    let remedy = "Start kubelet, or set this to the name in `kubectl get nodes`";
    name.place.problem(format!("the cluster has no node {}", name.value), remedy)
}

impl Daemon {
    pub(super) async fn run_reports(&self, health: &Health) -> Infallible {
        self.context.nodes.wait_until_synced().await;
        let mut changes = self.context.nodes.changes().boxed();
        let mut backoff = Backoff::default();
        loop {
            let had_policies = self.context.policies.has_synced();
            let desired = self.desired_report().await;
            let outcome = self.reconcile_report(desired.as_ref()).await;
            health.note("Reporting this node", outcome.as_ref().err());
            if outcome.is_err() {
                backoff.sleep().await;
                continue;
            }
            self.has_reported.fetch_or(desired.is_some(), Ordering::Relaxed);
            backoff = Backoff::default();
            let is_nested = self.context.is_nested();
            let is_outdated = |switch: &Switch| Some(self.report_from_ovsdb(switch)) != desired;
            tokio::select! {
                _ = changes.next() => {}
                () = self.context.policies.wait_until_synced(), if !had_policies => {}
                () = self.context.ovsdb.until(|switch| is_outdated(switch).then_some(())), if !is_nested => {}
            }
        }
    }

    /// Returns `None` while the daemon has not read OVSDB and the controller has not marked the node as nested.
    async fn desired_report(&self) -> Option<HostReport> {
        match self.context.own_node().and_then(|node| Some(node.spec.nesting.as_ref()?.driver)) {
            Some(driver) => Some(HostReport {
                ipvlan: Some(ipvlan::is_supported().await),
                ..self.host_report(self.context.settings.node_name.value.clone(), driver.name())
            }),
            None => self.context.ovsdb.read(|switch| self.report_from_ovsdb(switch)),
        }
    }

    fn host_report(&self, neutron_host: String, backend: &str) -> HostReport {
        let version = env!("CARGO_PKG_VERSION").into();
        let health_port = Some(self.context.settings.ports.health.value);
        // Until a restarted daemon has listed the policies it repeats its last report, which spares two writes.
        let has_chosen = self.context.own_node().is_some_and(|node| node.chooses_ports());
        let chooses_ports = (has_chosen || self.context.policies.has_synced()).then_some(true);
        // A status patch would not remove what the node reported while it was nested.
        let ipvlan = self.context.own_node().and_then(|node| node.status.host.ipvlan);
        HostReport { neutron_host, backend: backend.into(), version, health_port, chooses_ports, ipvlan }
    }

    fn report_from_ovsdb(&self, switch: &Switch) -> HostReport {
        // Open vSwitch stores a host name with either back end, but only OVN uses it. The OVS agent uses the machine's
        // host name.
        let detected = || match switch.ovn_hostname().filter(|_| switch.runs_ovn()) {
            Some(name) => name.into(),
            None => nix::unistd::gethostname().unwrap_or_default().to_string_lossy().into_owned(),
        };
        let host = self.context.settings.neutron_host.value.clone().unwrap_or_else(detected);
        self.host_report(host, if switch.runs_ovn() { OVN } else { OVS_AGENT })
    }

    /// Creates the KuryrNode if it is missing, and updates its status. It is created even when there is nothing to
    /// report, because the controller marks a node as nested in its KuryrNode.
    async fn reconcile_report(&self, desired: Option<&HostReport>) -> Result<(), Error> {
        let key = &self.context.node_key();
        let present = self.context.own_node();
        if present.is_none() {
            match self.context.cluster.create(&self.new_kuryr_node(key).await?).await {
                Ok(_) | Err(Error::Conflict(_)) => {}
                Err(error) => return Err(error),
            }
        }
        let Some(desired) = desired.filter(|desired| present.as_ref().is_none_or(|node| node.status.host != **desired))
        else {
            return Ok(());
        };
        let was_named = present.is_some_and(|node| {
            (&node.status.host.neutron_host, &node.status.host.backend) == (&desired.neutron_host, &desired.backend)
        });
        self.context.nodes.catch_up_with(&self.context.cluster.set_status(key, desired).await?).await;
        match self.context.is_nested() {
            _ if was_named => {}
            true => info!("Node {key} has the driver {}", desired.backend),
            false => info!("Neutron knows Node {key} as host {}", desired.neutron_host),
        }
        Ok(())
    }

    async fn new_kuryr_node(&self, key: &ObjectKey) -> Result<KuryrNode, Error> {
        let uid = self.context.cluster.get::<Node>(key).await?.and_then(|node| node.metadata.uid);
        let uid = uid.ok_or_else(|| unknown_node(&self.context.settings.node_name))?;
        let name = key.name.clone();
        let owner = OwnerReference { api_version: "v1".into(), kind: "Node".into(), name, uid, ..Default::default() };
        let metadata =
            ObjectMeta { name: Some(key.name.clone()), owner_references: Some(vec![owner]), ..Default::default() };
        Ok(KuryrNode { metadata, ..KuryrNode::default() })
    }
}
