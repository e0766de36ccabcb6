//! Keeps the security groups of a pod's ports in line with the NetworkPolicies.

use std::collections::{BTreeSet, HashMap};
use std::sync::{Arc, Mutex};

use crate::api::Object;
use serde_json::json;
use tokio::time::sleep;
use tracing::info;

use super::error::PodError;
use super::pod_ports::PodPorts;
use crate::api::event::{GROUPS_SET_ASIDE, POLICY_NOT_ENFORCED};
use crate::api::findings::listed;
use crate::api::kuryr_port::KuryrPort;
use crate::api::neutron::{Port, PortOwnership};
use crate::api::pod::Pod;
use crate::api::{Id, ObjectKey};
use crate::features::policy::controller::PolicyReconciler;
use crate::features::policy::plan::gaps::enforcement_gap;
use crate::features::pools::controller::PoolManager;
use crate::framework::caches::Caches;
use crate::framework::clients::Clients;
use crate::framework::wakeups::Wakeups;
use crate::runtime::lock;
use crate::shared::context::Context;
use crate::shared::topology::controller::Topology;

/// Moves the ports of existing pods into the security groups that the NetworkPolicies require, and warns about pods on
/// which a policy cannot be fully enforced.
pub struct PodSecurityGroups<'a> {
    clients: &'a Clients,
    caches: &'a Caches,
    wakeups: &'a Wakeups,
    topology: &'a Topology,
    pools: &'a PoolManager<'a>,
    policies: &'a PolicyReconciler<'a>,
    ports: PodPorts<'a>,
    /// The pods whose ports may have different security groups in Neutron than their KuryrPorts say.
    invalidated: Mutex<BTreeSet<ObjectKey>>,
}

impl<'a> PodSecurityGroups<'a> {
    pub fn new(
        context: &'a Context,
        pools: &'a PoolManager<'a>,
        policies: &'a PolicyReconciler<'a>,
        ports: PodPorts<'a>,
    ) -> Self {
        Self {
            clients: &context.clients,
            caches: &context.caches,
            wakeups: &context.wakeups,
            topology: &context.topology,
            pools,
            policies,
            ports,
            invalidated: Mutex::default(),
        }
    }

    /// Updates the security groups of the pod's ports if needed. Returns whether it has changed the KuryrPort.
    pub async fn reconcile(&self, pod: &Pod, kuryr_port: &KuryrPort) -> Result<bool, PodError> {
        let object = pod.key();
        let Ok(Some(vif)) = kuryr_port.primary_vif() else { return Ok(false) };
        let is_invalidated = lock(&self.invalidated).contains(&object);
        let recorded = kuryr_port.status.security_groups.as_deref().filter(|_| !is_invalidated);
        if !self.policies.may_change_groups(recorded) {
            return Ok(false);
        }
        if recorded.is_none() && self.policies.is_taking_over() {
            // During a takeover from the Python Kuryr, the groups that the port should keep depend on those that it
            // has, so store them first.
            let Some(found) = self.ports.fetch_own_port(kuryr_port, &vif.port).await? else { return Ok(false) };
            return self.store_observed_groups(kuryr_port, found).await;
        }
        let wanted =
            self.policies.groups_for(pod, &kuryr_port.pod_options().class, Some(recorded.unwrap_or_default())).await;
        if wanted.is_some() && wanted.as_deref() == recorded {
            return Ok(false);
        }
        if recorded.is_some() && !pod.has_network() {
            // A policy has changed before the pod started. Retiring the port makes the node refuse it, so the pod gets
            // another one, unless the node has already plugged it.
            self.pools.retire_port_of(pod, kuryr_port).await?;
        }
        let Some(mut wanted) = wanted else { return Ok(false) };
        if let Some(delay) = self.policies.delay_before_regrouping(pod.namespace()) {
            sleep(delay).await;
            self.wakeups.pods.push(object);
            return Ok(false);
        }
        let port = &vif.port;
        let mut present = recorded.unwrap_or_default().to_vec();
        if self.policies.joins_copy(&present, &wanted) {
            let refresh = Box::pin(self.policies.refresh_copies());
            self.urgently_if(self.policies.is_restricting(&present, &wanted), refresh).await?;
            match self.policies.groups_for(pod, &kuryr_port.pod_options().class, Some(&present)).await {
                Some(now) if recorded != Some(&now) => wanted = now,
                _ => return Ok(false),
            }
        }
        self.reconcile_further_ports(kuryr_port, &wanted).await?;
        if kuryr_port.pod_options().class.unfiltered {
            return self.store_groups(kuryr_port, Some(&wanted)).await.map(|_| true);
        }
        // A KuryrPort alone does not prove that the port is the pod's, so check in Neutron unless one of this cluster's
        // pools lists the port.
        if recorded.is_none()
            || !self
                .pools
                .pool_of_claim(kuryr_port)
                .is_some_and(|pool| pool.belongs_to_cluster(&self.clients.cluster_id))
        {
            let fetch = Box::pin(self.ports.fetch_own_port(kuryr_port, port));
            let Some(found) = self.urgently_if(self.policies.is_restricting(&present, &wanted), fetch).await? else {
                return Ok(false);
            };
            if found.has_security_groups(&wanted) || !self.policies.may_change_groups(Some(&found.security_groups)) {
                return self.store_observed_groups(kuryr_port, found).await;
            }
            present = found.security_groups;
        }
        // Both writes come before the call to Neutron, because its outcome may be unknown. A pooled port is retired
        // because it no longer has its pool's security groups.
        let retire = async { Ok(self.pools.retire_port_of(pod, kuryr_port).await?) };
        let (_, kuryr_port) = tokio::try_join!(retire, self.store_groups(kuryr_port, None))?;
        self.set_groups(&kuryr_port, port, &present, &wanted).await?;
        info!(%object, %port, "Pod {object} has the security groups {}", json!(wanted));
        self.store_groups(&kuryr_port, Some(&wanted)).await.map(|_| true)
    }

    pub fn forget(&self, pod: &ObjectKey) {
        lock(&self.invalidated).remove(pod);
    }

    /// Emits Events if a policy keeps the pod out of the security groups that it asked for, or if the pod has an
    /// interface that no security group filters.
    pub fn warn_about_policies(&self, pod: &Pod, kuryr_port: &KuryrPort) {
        let gap = enforcement_gap(kuryr_port);
        let set_aside = self.policies.excluded_groups(pod, &kuryr_port.pod_options().class);
        if !self.policies.are_enforced() || (gap.is_none() && set_aside.is_empty()) {
            return;
        }
        let warn = |about, reason, message| self.clients.events.warn(about, reason, message, None);
        let default_groups = &self.topology.defaults().security_groups;
        if kuryr_port.pod_options().class.unfiltered
            && kuryr_port.status.security_groups.as_deref().is_some_and(|it| it != default_groups)
        {
            let message = "The pod's network or port has no port security, so no NetworkPolicy filters it, and none admits \
                           it by its labels. Turn that on, or admit it by an ipBlock.";
            warn(pod.reference(), POLICY_NOT_ENFORCED, message.into());
        }
        for policy in
            self.caches.network_policies.by_index(pod.namespace()).iter().filter(|it| it.selector.matches(&pod.labels))
        {
            if let Some(gap) = &gap {
                let message = format!("NetworkPolicies select the pod, and are not fully enforced. {gap}");
                warn(pod.reference(), POLICY_NOT_ENFORCED, message);
                warn(
                    policy.reference(),
                    POLICY_NOT_ENFORCED,
                    format!("It is not fully enforced on some of its pods. {gap}"),
                );
            }
            if !set_aside.is_empty() {
                let message = format!(
                    "NetworkPolicies isolate the pod in a direction for which its security groups {} have rules, so it \
                     is not in those. It keeps their rules for the other direction. Put the rest into a policy.",
                    listed(&set_aside)
                );
                warn(pod.reference(), GROUPS_SET_ASIDE, message);
            }
        }
    }

    /// Updates the ports of further networks. The KuryrPort stores only the first port's groups, and those are written
    /// last, so a failure here is retried.
    async fn reconcile_further_ports(&self, kuryr_port: &KuryrPort, wanted: &[Id]) -> Result<(), PodError> {
        for (_, vif) in kuryr_port.further_vifs() {
            let is_due = |port: &Port| {
                port.has_port_security()
                    && !port.has_security_groups(wanted)
                    && self.policies.may_change_groups(Some(&port.security_groups))
            };
            let Some(port) = self.ports.fetch_own_port(kuryr_port, &vif.port).await?.filter(is_due) else { continue };
            self.set_groups(kuryr_port, &port.id, &port.security_groups, wanted).await?;
        }
        Ok(())
    }

    async fn set_groups(
        &self,
        kuryr_port: &KuryrPort,
        port: &Id,
        present: &[Id],
        wanted: &[Id],
    ) -> Result<(), PodError> {
        let change =
            Box::pin(self.ports.update_port(kuryr_port, port, present, None, json!({"security_groups": wanted})));
        let outcome = self.urgently_if(self.policies.is_restricting(present, wanted), change).await;
        if matches!(&outcome, Err(PodError::OpenStack(error)) if error.is_kind("SecurityGroupNotFound")) {
            self.policies.invalidate(wanted);
        }
        outcome.map(drop)
    }

    async fn urgently_if<T>(&self, is_urgent: bool, calls: impl Future<Output = T>) -> T {
        if is_urgent { self.clients.neutron.urgently(calls).await } else { calls.await }
    }

    async fn store_observed_groups(&self, kuryr_port: &KuryrPort, mut port: Port) -> Result<bool, PodError> {
        port.security_groups.sort();
        self.store_groups(kuryr_port, Some(&port.security_groups)).await.map(|_| true)
    }

    async fn store_groups(&self, kuryr_port: &KuryrPort, groups: Option<&[Id]>) -> Result<KuryrPort, PodError> {
        // The pod's temporary filter may have been written meanwhile, which is no reason to start again.
        let is_same =
            |now: &Arc<KuryrPort>| now.metadata.uid() == kuryr_port.metadata.uid() && now.status == kuryr_port.status;
        let newest = self.caches.kuryr_ports.get(&kuryr_port.key()).filter(is_same);
        let kuryr_port = newest.as_deref().unwrap_or(kuryr_port);
        let written = self.clients.kubernetes.update(kuryr_port, json!({"status": {"securityGroups": groups}})).await?;
        self.caches.kuryr_ports.catch_up_with(&written).await;
        lock(&self.invalidated).remove(&kuryr_port.key());
        Ok(written)
    }

    /// Requeues the pods whose ports have different security groups in Neutron than their KuryrPorts say.
    pub fn check_drift(&self, kuryr_ports: &[Arc<KuryrPort>], ports: &[PortOwnership]) {
        if !self.policies.are_enforced() {
            return;
        }
        let listed: HashMap<_, _> = ports.iter().map(|port| (&port.id, &*port.security_groups)).collect();
        for kuryr_port in kuryr_ports {
            let (Ok(Some(vif)), Some(recorded)) = (kuryr_port.primary_vif(), &kuryr_port.status.security_groups) else {
                continue;
            };
            let differs =
                |found: &&[Id]| found.len() != recorded.len() || found.iter().any(|id| !recorded.contains(id));
            // A further network may have no port security, and then has no groups.
            let further =
                kuryr_port.further_vifs().filter_map(|(_, vif)| listed.get(&vif.port)).filter(|it| !it.is_empty());
            let first = listed.get(&vif.port).filter(|_| !kuryr_port.pod_options().class.unfiltered);
            if first.into_iter().chain(further).any(differs) {
                lock(&self.invalidated).insert(kuryr_port.key());
                self.wakeups.pods.push(kuryr_port.key());
            }
        }
    }
}
