//! Puts the node on the pod network, and keeps its NodePorts, its relays and its pods' routes to kube-proxy.

use std::collections::HashSet;
use std::convert::Infallible;
use std::time::Duration;

use futures::{StreamExt, stream};
use kube::Resource;
use serde_json::json;
use tokio::time::{Instant, sleep, timeout};
use tracing::{debug, info, warn};

use super::Daemon;
use super::firewall::Firewall;
use super::kube_proxy::{KubeProxy, Lookout};
use crate::cni;
use crate::datapath::ovsdb::{Device, Switch};
use crate::datapath::{Error, exists, hybrid, sandbox, uplink, veth};
use crate::model::attachment::{Attachment, AttachmentKey};
use crate::model::kuryr_node::{KuryrNode, Uplink, UplinkKind, UplinkReport};
use crate::model::plug::Devices;
use crate::model::vif::Route;
use crate::plan::uplink::udp::UdpTargets;
use crate::plan::uplink::{BRIDGE_LINK, LINK, firewall, routes, switch_port};
use crate::plan::wiring::mtu;

/// Nothing announces that kube-proxy has started, or that a firewall manager has flushed our table.
const LOOK_ANYWAY: Duration = Duration::from_secs(4);
/// Nor that somebody has removed an address or a route.
const SET_UP_ANYWAY: Duration = Duration::from_secs(30);
const SETTLE: Duration = Duration::from_millis(100);

/// What has been done, so that a round need not do it again.
#[derive(Default)]
struct Done {
    link: Option<(Uplink, Instant)>,
    firewall: Firewall,
    kube_proxy: Lookout,
    /// What every pod has, but for those in `unrouted`.
    pod_routes: Option<Vec<Route>>,
    unrouted: HashSet<AttachmentKey>,
}

impl Daemon {
    pub(super) async fn keep_uplink(&self) -> Infallible {
        tokio::join!(self.nodes.filled(), self.balancers.filled());
        let (mut changes, mut done) =
            (stream::select(self.nodes.changes(), self.balancers.changes()).boxed(), Done::default());
        loop {
            tokio::select! {
                _ = timeout(LOOK_ANYWAY, changes.next()) => {}
                () = self.pod_routes_outdated.notified() => done.pod_routes = None,
            }
            sleep(SETTLE).await;
            // Pods reach the node even while Open vSwitch's database is away, so the table must guard it then too.
            while timeout(SETTLE, self.await_switch()).await.is_err() {
                if let Err(error) = done.firewall.mend().await {
                    debug!("The node's table is not mended yet. {error}");
                }
                let _ = timeout(LOOK_ANYWAY, self.await_switch()).await;
            }
            let Some(node) = self.own_node() else { continue };
            let mut report = UplinkReport { trouble: None, ..node.status.uplink.clone() };
            let outcome = match &node.spec.uplink {
                Some(uplink) if uplink.kind == UplinkKind::Parent => {
                    self.connect_nested(uplink, &mut done, &mut report).await
                }
                Some(uplink) => self.connect(uplink, &mut done, &mut report).await,
                None if node.spec.disconnected => self.disconnect(&mut done, &mut report).await,
                None => continue,
            };
            if let Err(error) = outcome {
                let message = format!("The node is not on the pod network as it should be. {error}.");
                self.events.warn(node.object_ref(&()), "NodeNotConnected", message, None);
                (report.trouble, done.link) = (Some(error.to_string()), None);
            }
            self.route_pods(&mut done).await;
            self.report_uplink(&node, report).await;
        }
    }

    /// What a pod that starts now should have.
    pub(super) fn pod_routes(&self) -> Vec<Route> {
        routes::of_pods(self.own_node().as_ref().and_then(|node| node.spec.uplink.as_ref()))
    }

    async fn connect(&self, wanted: &Uplink, done: &mut Done, report: &mut UplinkReport) -> Result<(), Error> {
        let kube_proxy = done.kube_proxy.look().await?;
        report.kube_proxy = kube_proxy != KubeProxy::Absent;
        let place = switch_port(wanted);
        let row = |switch: &Switch| switch.interface_named(&place.name).and_then(|(_, row)| row.port.clone());
        let is_plugged =
            self.ovsdb.read(row).is_none_or(|port| port.as_deref() == Some(wanted.port.as_str())) && exists(LINK);
        if !is_plugged {
            report.port = None;
            uplink::check_routes(wanted.clone()).await?;
        }
        // The firewall comes first, so that the node is never open to the pods.
        self.set_firewall(done, wanted, kube_proxy, None).await?;
        if !is_plugged {
            self.remove_link().await?;
            // It outlives a reboot.
            self.ovsdb.unplug(&place.name).await?;
        }
        if !is_plugged || done.is_link_due(wanted) {
            let (mtu, software_checksums) =
                (mtu(wanted.mtu, self.settings.mtu_limit), self.needs_software_checksums(&wanted.bridge));
            uplink::set_up(wanted.clone(), mtu, software_checksums).await?;
            if wanted.kind == UplinkKind::Hybrid {
                hybrid::bridge(Devices::of(&wanted.port), mtu, software_checksums).await?;
            }
            done.link = Some((wanted.clone(), Instant::now()));
        }
        if !is_plugged {
            let label = ("kuryr-node", &*self.settings.node_name.value);
            self.ovsdb.plug(&place, Device::Link, &wanted.port, wanted.mac, label).await?;
            info!(port = %wanted.port, "The node is on the pod network as {LINK}, with port {}", wanted.port);
        }
        // The report has the controller look at Neutron at once, and take relays elsewhere.
        self.ovsdb.await_binding(&place.name, &wanted.port).await.inspect_err(|_| report.port = None)?;
        report.port = Some(wanted.port.to_string());
        Ok(())
    }

    async fn connect_nested(&self, wanted: &Uplink, done: &mut Done, report: &mut UplinkReport) -> Result<(), Error> {
        let (kube_proxy, parent) = (done.kube_proxy.look().await?, self.parent_link().await?);
        report.kube_proxy = kube_proxy != KubeProxy::Absent;
        if exists(LINK) {
            self.remove_link().await?;
        }
        self.set_firewall(done, wanted, kube_proxy, Some(parent.index())).await?;
        if done.is_link_due(wanted) {
            uplink::set_up_nested(wanted.clone(), parent).await?;
            done.link = Some((wanted.clone(), Instant::now()));
        }
        report.port = Some(wanted.port.to_string());
        Ok(())
    }

    /// `parent` is the index of a nested node's interface.
    async fn set_firewall(
        &self,
        done: &mut Done,
        uplink: &Uplink,
        kube_proxy: KubeProxy,
        parent: Option<u32>,
    ) -> Result<(), Error> {
        let mut records = self.balancers.all();
        records.sort_by_key(|record| (record.metadata.creation_timestamp.clone(), record.key()));
        let specs: Vec<_> = records.iter().filter(|it| !it.is_terminating()).map(|record| &record.spec).collect();
        // A stopped kube-proxy would never open a new NodePort, so our translations take over from its rules.
        let (node, has_kube_proxy) = (&self.settings.node_name.value, kube_proxy == KubeProxy::Running);
        let ruleset = match parent {
            Some(parent) => firewall::nested_ruleset(node, uplink, &specs, has_kube_proxy, parent),
            None => firewall::ruleset(node, uplink, &specs, has_kube_proxy),
        };
        done.firewall.set(ruleset, UdpTargets::of(node, &specs, has_kube_proxy)).await
    }

    /// Of whichever kind and port it is.
    async fn remove_link(&self) -> Result<(), Error> {
        if !self.is_nested() || self.ovsdb.read(|_| ()).is_some() {
            self.ovsdb.unplug(BRIDGE_LINK).await?;
        }
        if let Some(tap) = uplink::present_far_end().await?.filter(|name| name.starts_with("tap")) {
            veth::delete(tap.clone()).await?;
            self.ovsdb.unplug(&Devices::beside(&tap).switch_end).await?;
            hybrid::delete(Devices::beside(&tap)).await?;
        }
        uplink::remove().await
    }

    async fn disconnect(&self, done: &mut Done, report: &mut UplinkReport) -> Result<(), Error> {
        if *report != UplinkReport::default() || done.firewall.is_set() || exists(LINK) {
            self.remove_link().await?;
            done.firewall.remove().await?;
            (*done, *report) = Default::default();
            info!("The node has left the pod network");
        }
        Ok(())
    }

    /// kube-proxy may well start after the first pods have. A pod that fails is tried again in each round.
    async fn route_pods(&self, done: &mut Done) {
        let (wanted, failed_before) = (self.pod_routes(), std::mem::take(&mut done.unrouted));
        let is_change = done.pod_routes.as_ref() != Some(&wanted);
        let is_due = |it: &Attachment| {
            it.complete && it.takes_service_routes() && (is_change || failed_before.contains(&it.key))
        };
        for attachment in self.attachments.all().into_iter().filter(is_due) {
            if let Err(error) = self.route_pod(&attachment, &wanted).await
                && self.is_alive(&attachment)
            {
                let object = &attachment.pod;
                if !failed_before.contains(&attachment.key) {
                    warn!(%object, "Pod {object} has outdated routes to Services, until a later attempt succeeds. {error}.");
                }
                done.unrouted.insert(attachment.key);
            }
        }
        done.pod_routes = Some(wanted);
    }

    async fn route_pod(&self, attachment: &Attachment, routes: &[Route]) -> Result<(), cni::Error> {
        let netns = self.open_netns(&attachment.netns)?;
        Ok(sandbox::set_service_routes(netns, attachment.key.interface.clone(), routes.to_vec()).await?)
    }

    async fn report_uplink(&self, node: &KuryrNode, report: UplinkReport) {
        if report != node.status.uplink {
            match self.cluster.set_status(&self.node_key(), json!({"uplink": report})).await {
                Ok(written) => self.nodes.catch_up_with(&written).await,
                Err(error) => debug!("The state of the node's port is not reported yet. {error}"),
            }
        }
    }
}

impl Done {
    fn is_link_due(&self, wanted: &Uplink) -> bool {
        self.link.as_ref().is_none_or(|(set_up, at)| set_up != wanted || at.elapsed() > SET_UP_ANYWAY)
    }
}
