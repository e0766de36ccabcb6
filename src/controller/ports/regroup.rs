//! Keeps the security groups of a pod's port as the policies want them.

use kube::Resource;
use serde_json::json;
use tracing::info;

use super::{Ports, Trouble};
use crate::model::event::POLICY_NOT_ENFORCED;
use crate::model::kuryr_port::KuryrPort;
use crate::model::mark::Owner;
use crate::model::neutron::Port;
use crate::model::pod::Pod;
use crate::model::{Id, ObjectKey};
use crate::plan::ownership::goes_with;
use crate::plan::pod::gap_in_policies;
use crate::plan::pools::ledger::retire;
use crate::runtime::lock;

impl Ports<'_> {
    /// True if it has changed the record.
    pub(super) async fn regroup(&self, pod: &Pod, record: &KuryrPort) -> Result<bool, Trouble> {
        let (object, Ok(Some(vif))) = (pod.key(), record.primary_vif()) else { return Ok(false) };
        let is_doubted = lock(&self.regrouped_by_others).contains(&object);
        let recorded = record.status.security_groups.as_deref().filter(|_| !is_doubted);
        if !self.policies.govern(recorded) {
            return Ok(false);
        }
        if recorded.is_none() && self.policies.is_handing_over() {
            // Which groups it is to keep for now depends on which it has.
            let Some(found) = self.own_port(record, &vif.port).await? else { return Ok(false) };
            return self.record_found_groups(record, found).await;
        }
        let wanted = self.policies.groups_for(pod, Some(recorded.unwrap_or_default())).await;
        if wanted.is_some() && wanted.as_deref() == recorded {
            return Ok(false);
        }
        if recorded.is_some() && !pod.has_network() {
            // A policy has overtaken the pod. Unless the node is quicker, it refuses this port, and the pod gets another.
            self.retire_claim(record).await?;
        }
        let Some(wanted) = wanted else { return Ok(false) };
        let (port, mut present) = (&vif.port, recorded.unwrap_or_default().to_vec());
        self.regroup_further(record, &wanted).await?;
        // A record alone is no proof that the port is the pod's.
        if recorded.is_none() || !self.is_pooled_for(record) {
            let Some(found) = self.own_port(record, port).await? else { return Ok(false) };
            if found.has_groups(&wanted) || !self.policies.govern(Some(&found.security_groups)) {
                return self.record_found_groups(record, found).await;
            }
            present = found.security_groups;
        }
        // Both come before the call, whose outcome may be in doubt. The port has left its pool's class for good.
        let (_, record) = tokio::try_join!(self.retire_claim(record), self.record_groups(record, None))?;
        self.set_groups(&record, port, &present, &wanted).await?;
        info!(%object, %port, "Pod {object} has the security groups {}", json!(wanted));
        self.record_groups(&record, Some(&wanted)).await.map(|_| true)
    }

    /// Tells a pod that has an interface which no group filters, and each policy that selects it.
    pub(super) fn warn_of_idle_policies(&self, pod: &Pod, record: &KuryrPort) {
        let Some(gap) = gap_in_policies(record).filter(|_| self.policies.are_enforced()) else { return };
        let warn = |about, message| self.context.events.warn(about, POLICY_NOT_ENFORCED, message, None);
        for policy in
            self.context.policies.in_group(pod.namespace()).iter().filter(|it| it.selector.matches(&pod.labels))
        {
            warn(pod.object_ref(&()), format!("NetworkPolicies select the pod, and are not fully enforced. {gap}"));
            warn(policy.object_ref(&()), format!("It is not fully enforced on some of its pods. {gap}"));
        }
    }

    /// The groups in the record are the first port's, and are written last, so a failure here is tried again.
    async fn regroup_further(&self, record: &KuryrPort, wanted: &[Id]) -> Result<(), Trouble> {
        for (_, vif) in record.further_vifs() {
            let is_due = |port: &Port| {
                port.has_port_security()
                    && !port.has_groups(wanted)
                    && self.policies.govern(Some(&port.security_groups))
            };
            let Some(port) = self.own_port(record, &vif.port).await?.filter(is_due) else { continue };
            self.set_groups(record, &port.id, &port.security_groups, wanted).await?;
        }
        Ok(())
    }

    async fn set_groups(&self, record: &KuryrPort, port: &Id, present: &[Id], wanted: &[Id]) -> Result<(), Trouble> {
        let departure = self.policies.departures.begin(present);
        if let Err(error) = self.context.neutron.update_port(port, json!({"security_groups": wanted})).await {
            if error.is_doubtful() {
                self.policies.departures.lose_track_of(departure);
                // It may yet overtake a later call.
                self.strays.expect(Owner::Pod(record.spec.pod_uid.clone()));
                record.claim().into_iter().for_each(|(pool, _)| self.strays.expect(Owner::Pool(pool.into())));
            } else if error.is_kind("SecurityGroupNotFound") {
                self.policies.doubt(wanted);
            }
            return Err(error.into());
        }

        Ok(())
    }

    /// `None` if it is gone, or the record has no right to it.
    pub(super) async fn own_port(&self, record: &KuryrPort, id: &Id) -> Result<Option<Port>, Trouble> {
        let found = self.context.neutron.port(id).await?;
        let is_pooled = |port: &Port| self.is_pooled_for(record) && port.is_for_pods();
        Ok(found.filter(|port| is_pooled(port) || goes_with(port, record, &self.context.cluster_id)))
    }

    async fn record_found_groups(&self, record: &KuryrPort, mut port: Port) -> Result<bool, Trouble> {
        port.security_groups.sort();
        self.record_groups(record, Some(&port.security_groups)).await.map(|_| true)
    }

    fn is_pooled_for(&self, record: &KuryrPort) -> bool {
        let Some((name, claim)) = record.claim() else { return false };
        let pool = self.context.pools.get(&ObjectKey::cluster_wide(name));
        pool.is_some_and(|pool| {
            pool.spec.node_name == record.spec.pod_node_name && pool.spec.ports.contains_key(&claim.port)
        })
    }

    /// A sandbox that has the port keeps it. It is deleted afterwards.
    async fn retire_claim(&self, record: &KuryrPort) -> Result<(), Trouble> {
        let Some((name, claim)) = record.claim() else { return Ok(()) };
        let Some(pool) = self.context.pools.get(&ObjectKey::cluster_wide(name)) else { return Ok(()) };
        let listed = pool.spec.ports.get(&claim.port).filter(|listed| !listed.retire);
        self.swap(&pool, listed.map(|listed| retire(&claim.port, listed)).as_slice()).await
    }

    async fn record_groups(&self, record: &KuryrPort, groups: Option<&[Id]>) -> Result<KuryrPort, Trouble> {
        let written = self.context.cluster.update(record, json!({"status": {"securityGroups": groups}})).await?;
        self.context.records.catch_up_with(&written).await;
        lock(&self.regrouped_by_others).remove(&record.key());
        Ok(written)
    }
}
