//! From a scheduled pod to usable ports in its record, where there is no pool.

use std::time::Duration;

use serde_json::json;
use tracing::info;

use super::{Outcome, Ports, Trouble};
use crate::model::kuryr_port::KuryrPort;
use crate::model::mark::{Mark, Owner};
use crate::model::neutron::Port;
use crate::model::plug::Plug;
use crate::model::pod::Pod;
use crate::model::pod_network::PodNetwork;
use crate::model::vif::Vif;
use crate::plan::findings::listed;
use crate::plan::ownership::goes_with;
use crate::plan::pod_network::Anchor;
use crate::plan::wishes::{Wish, allot};

impl Ports<'_> {
    pub(super) async fn record_and_provide(&self, pod: &Pod, class: &PodNetwork) -> Result<Outcome, Trouble> {
        let record = self.context.cluster.create(&KuryrPort::for_pod(pod)).await?;
        // There is no need to look for a port, unless the pod runs and its earlier record was removed by force.
        if pod.status.address.is_empty() {
            let wishes = self.wishes_of(pod, class).await?;
            self.provide(pod, class, &record, &wishes, vec![None; wishes.len()]).await
        } else {
            self.resume_providing(pod, class, &record).await
        }
    }

    /// Takes up what a failed attempt, or a controller that was killed, may have left.
    pub(super) async fn resume_providing(
        &self,
        pod: &Pod,
        class: &PodNetwork,
        record: &KuryrPort,
    ) -> Result<Outcome, Trouble> {
        let (wishes, mut ports) = (self.wishes_of(pod, class).await?, self.ports_of(record).await?);
        let existing = allot(&wishes, &mut ports, pod);
        self.discard(record, ports).await?;
        self.provide(pod, class, record, &wishes, existing).await
    }

    /// The record gets all of the ports in one write, so the node never sees a part of them.
    async fn provide(
        &self,
        pod: &Pod,
        class: &PodNetwork,
        record: &KuryrPort,
        wishes: &[Wish],
        existing: Vec<Option<Port>>,
    ) -> Result<Outcome, Trouble> {
        let (ports, mut wanted) = (self.complete(pod, record, wishes, existing).await?, record.clone());
        for (Wish { network, anchor, selection }, port) in wishes.iter().zip(&ports) {
            self.tag(port).await?;
            for binding in self.fasten(&pod.spec.node_name, anchor, &[port]).await? {
                let binding = binding?;
                // Nothing ever binds a macvlan's port, so there is no ACTIVE to wait for.
                let vif = network.vif(&port.id, &binding, binding.plug == Plug::Macvlan {});
                match selection {
                    Some(selection) => wanted.set_further_vif(&selection.interface, vif, &selection.definition),
                    None => wanted.set_primary_vif(Some(vif)),
                }
            }
        }

        // Neutron took its time, and a policy or a label may have come meanwhile.
        let latest = self.context.pods.get(&pod.key());
        if self.policies.groups_for(latest.as_deref().unwrap_or(pod), None).await.as_ref()
            != Some(&class.security_groups)
        {
            return Ok(Outcome::AgainIn(Duration::ZERO));
        }
        let has_groups = wishes.iter().zip(&ports).all(|(wish, port)| port.has_groups(&wish.network.security_groups));
        wanted.status.security_groups = has_groups.then(|| class.security_groups.clone());
        self.write_vifs(record, &wanted).await?;

        let object = pod.key();
        for (_, vif @ Vif { port, .. }) in wanted.readable_vifs() {
            let addresses = listed(vif.addresses().map(|address| address.addr()));
            info!(%object, %port, "Pod {object} has port {port} with {addresses} on {}", pod.spec.node_name);
        }
        Ok(Outcome::Done)
    }

    /// The port of each wish. Those that are missing are made in one call, which makes all or none.
    async fn complete(
        &self,
        pod: &Pod,
        record: &KuryrPort,
        wishes: &[Wish],
        existing: Vec<Option<Port>>,
    ) -> Result<Vec<Port>, Trouble> {
        let (neutron, mark) = (&self.context.neutron, self.mark_for(record));
        let lacking = wishes.iter().zip(&existing).filter(|(_, port)| port.is_none());
        let lacking = Vec::from_iter(lacking.map(|(wish, _)| wish.clone()));
        let requests =
            lacking.iter().map(|wish| wish.new_port(&self.context.settings.pods, &pod.key().to_string(), &mark));
        let created = match &Vec::from_iter(requests)[..] {
            [] => Ok(Vec::new()),
            [only] => neutron.create_port(only).await.map(|port| vec![port]),
            several => neutron.create_ports(several).await,
        };
        if created.as_ref().is_err_and(|error| error.is_doubtful()) {
            self.strays.expect(mark.owner);
        }
        // Neutron promises no order.
        let (mut created, mut ports) = (allot(&lacking, &mut created?, pod).into_iter(), Vec::new());
        for (wish, port) in wishes.iter().zip(existing) {
            ports.push(match (port, &wish.anchor) {
                (Some(port), Anchor::Host(host)) if !port.is_bound_to(host) => {
                    neutron.bind_port(&port.id, host).await?
                }
                (port, _) => port.or_else(|| created.next()?).ok_or(Trouble::NotAsAsked)?,
            });
        }
        Ok(ports)
    }

    fn mark_for(&self, record: &KuryrPort) -> Mark {
        self.mark_of(Owner::Pod(record.spec.pod_uid.clone()))
    }

    pub(super) async fn tag(&self, port: &Port) -> Result<(), Trouble> {
        Ok(self.context.neutron.tag::<Port>(&port.id, &port.tags, &self.context.settings.pods.resource_tags).await?)
    }

    /// Every port that exists for this record, whether or not the record got to name it.
    pub(super) async fn ports_of(&self, record: &KuryrPort) -> Result<Vec<Port>, Trouble> {
        let (neutron, uid) = (&self.context.neutron, &record.spec.pod_uid);
        let mut ports: Vec<Port> =
            if uid.is_empty() { Vec::new() } else { neutron.list(&[("device_id", uid)]).await? };
        // A subport has no device id. The node may have had another driver at an earlier attempt.
        if let Some(parent) = self.last_parent_of(&record.spec.pod_node_name) {
            let marked: Vec<Port> =
                neutron.list(&[("description", &*self.mark_for(record).description(Some(&parent.port)))]).await?;
            ports.extend(marked.into_iter().filter(|port| port.device_id != *uid));
        }

        let unseen: Vec<_> = record.ports().filter(|id| ports.iter().all(|port| port.id != *id)).collect();
        ports.extend(neutron.list_any("id", &unseen).await?);
        ports.retain(|port| goes_with(port, record, &self.context.cluster_id));
        Ok(ports)
    }

    /// Deletes these ports of the record's.
    pub(super) async fn discard(&self, record: &KuryrPort, mut ports: Vec<Port>) -> Result<(), Trouble> {
        let (neutron, node) = (&self.context.neutron, &record.spec.pod_node_name);
        let is_nested =
            |port: &Port| record.readable_vifs().any(|(_, vif)| vif.port == port.id && vif.plug.is_nested());
        // The Python Kuryr's gets a mark first. That names its parent, and is all that shows whose it is once detached.
        for port in ports.iter_mut().filter(|port| port.mark().is_none() && is_nested(port)) {
            let parent = match self.last_parent_of(node) {
                None if !self.context.is_node_lost(node).await? => Some(self.parent_of(node).await?),
                known => known,
            };
            let description = self.mark_for(record).description(parent.as_ref().map(|parent| &parent.port));
            *port = neutron.update_port(&port.id, json!({"description": description})).await?;
        }
        Ok(neutron.discard(&Vec::from_iter(&ports)).await?)
    }
}
