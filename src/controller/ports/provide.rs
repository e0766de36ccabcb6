//! From a scheduled pod to usable ports in its record, where there is no pool.

use std::time::Duration;

use serde_json::json;
use tracing::info;

use super::{Outcome, Ports, Trouble};
use crate::model::choices::Choices;
use crate::model::kuryr_port::KuryrPort;
use crate::model::mark::{Mark, Owner};
use crate::model::neutron::Port;
use crate::model::plug::Plug;
use crate::model::pod::Pod;
use crate::model::vif::Vif;
use crate::plan::choices::request::DNS_NAME;
use crate::plan::choices::{Order, Refusal};
use crate::plan::findings::listed;
use crate::plan::ownership::goes_with;
use crate::plan::pod_network::device_ids;
use crate::plan::wishes::{Wish, allot};

impl Ports<'_> {
    pub(super) async fn record_and_provide(&self, pod: &Pod, order: &Order) -> Result<Outcome, Trouble> {
        let mut record = KuryrPort::for_pod(pod);
        record.set_choices(order.choices());
        let record = self.context.cluster.create(&record).await?;
        // There is no need to look for a port, unless the pod runs and its earlier record was removed by force.
        let ports = if pod.status.address.is_empty() { Vec::new() } else { self.ports_of(&record).await? };
        self.provide(pod, order, &record, ports).await
    }

    /// Takes up what a failed attempt, or a controller that was killed, may have left.
    pub(super) async fn resume_providing(
        &self,
        pod: &Pod,
        order: &Order,
        record: &KuryrPort,
    ) -> Result<Outcome, Trouble> {
        let (ports, mut wanted) = (self.ports_of(record).await?, record.clone());
        wanted.set_choices(order.choices());
        if !wanted.choices().takes_the_same_as(record.choices()) {
            self.give_back(record, &ports, true).await?;
        }
        if wanted != *record {
            wanted = self.write_status(record, &wanted).await?;
        }
        self.provide(pod, order, &wanted, ports).await
    }

    /// The record gets all of the ports in one write, so the node never sees a part of them. `found` go with it already.
    async fn provide(
        &self,
        pod: &Pod,
        order: &Order,
        record: &KuryrPort,
        mut found: Vec<Port>,
    ) -> Result<Outcome, Trouble> {
        let (class, wishes) = (&order.class, &self.wishes_of(pod, order).await?);
        let (passing, own) = wishes.split_at(usize::from(record.choices().passes_port_on()));
        let mut existing = allot(own, &mut found, pod);
        self.discard(record, found).await?;
        for wish in passing {
            existing.insert(0, self.take_over(record, &order.source, wish).await?);
        }
        let (ports, mut wanted) = (self.complete(pod, record, wishes, existing).await?, record.clone());
        for (Wish { network, anchor, selection, extras }, port) in wishes.iter().zip(&ports) {
            if port.borrower().is_none() {
                self.tag(port).await?;
            }
            if !extras.dns_name.is_empty() && port.dns_name != extras.dns_name {
                return Err(Refusal::invalid(DNS_NAME, "Neutron drops it. Set dns_domain in neutron.conf").into());
            }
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

        if let Some(first) = ports.first() {
            wanted.set_choices(Choices { floating_ip: self.float(record, order, first).await?, ..order.choices() });
        }
        // Neutron took its time, and a policy or a label may have come meanwhile.
        let latest = self.context.pods.get(&pod.key());
        let groups = self.policies.groups_for(latest.as_deref().unwrap_or(pod), &class.chosen, None).await;
        if groups.as_ref() != Some(&class.security_groups) {
            return Ok(Outcome::AgainIn(Duration::ZERO));
        }
        let has_groups = wishes.iter().zip(&ports).all(|(wish, port)| port.has_groups(&wish.network.security_groups));
        wanted.status.security_groups = has_groups.then(|| class.security_groups.clone());
        self.write_status(record, &wanted).await?;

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
        let neutron = &self.context.neutron;
        let mark = |wish: &Wish| {
            if wish.selection.is_none() { self.context.mark(record.first_owner()) } else { self.mark_for(record) }
        };
        let lacking = wishes.iter().zip(&existing).filter(|(_, port)| port.is_none());
        let lacking = Vec::from_iter(lacking.map(|(wish, _)| wish.clone()));
        for wish in &lacking {
            self.free_addresses(&wish.network.id, &wish.extras.addresses).await?;
        }
        let requests =
            lacking.iter().map(|wish| wish.new_port(&self.context.settings.pods, &pod.key().to_string(), &mark(wish)));
        let created = match &Vec::from_iter(requests)[..] {
            [] => Ok(Vec::new()),
            [only] => neutron.create_port(only).await.map(|port| vec![port]),
            several => neutron.create_ports(several).await,
        };
        if created.as_ref().is_err_and(|error| error.is_doubtful()) {
            lacking.iter().for_each(|wish| self.strays.expect(mark(wish).owner));
        }
        // Neutron promises no order.
        let (mut created, mut ports) = (allot(&lacking, &mut created?, pod).into_iter(), Vec::new());
        for (wish, port) in wishes.iter().zip(existing) {
            let amendments = port.as_ref().map(|port| wish.amendments(port)).unwrap_or_default();
            ports.push(match port {
                Some(port) if !amendments.is_empty() => neutron.update_port(&port.id, amendments.into()).await?,
                port => port.or_else(|| created.next()?).ok_or(Trouble::NotAsAsked)?,
            });
        }
        Ok(ports)
    }

    fn mark_for(&self, record: &KuryrPort) -> Mark {
        self.context.mark(Owner::Pod(record.spec.pod_uid.clone()))
    }

    pub(super) async fn tag(&self, port: &Port) -> Result<(), Trouble> {
        Ok(self.context.neutron.tag::<Port>(&port.id, &port.tags, &self.context.settings.pods.resource_tags).await?)
    }

    /// Every port that goes with this record, whether or not the record got to name it.
    pub(super) async fn ports_of(&self, record: &KuryrPort) -> Result<Vec<Port>, Trouble> {
        let mut ports = self.ports_marked(record, self.mark_for(record).owner).await?;
        ports.retain(|port| goes_with(port, record, &self.context.cluster_id));
        Ok(ports)
    }

    /// Those that may have this owner's mark: they claim so, or the record names them.
    pub(super) async fn ports_marked(&self, record: &KuryrPort, owner: Owner) -> Result<Vec<Port>, Trouble> {
        let (neutron, mark) = (&self.context.neutron, self.context.mark(owner));
        let devices = device_ids(&mark.owner);
        let mut ports: Vec<Port> = neutron.list_any("device_id", &devices).await?;
        // A subport has no device id. The node may have had another driver at an earlier attempt.
        if let Some(parent) = self.last_parent_of(&record.spec.pod_node_name) {
            let marked: Vec<Port> = neutron.list(&[("description", &*mark.description(Some(&parent.port)))]).await?;
            ports.extend(marked.into_iter().filter(|port| !devices.contains(&port.device_id)));
        }
        let unseen: Vec<_> = record.ports().filter(|id| ports.iter().all(|port| port.id != *id)).collect();
        ports.extend(neutron.list_any("id", &unseen).await?);
        Ok(ports)
    }

    /// Deletes these ports of the record's.
    pub(super) async fn discard(&self, record: &KuryrPort, mut ports: Vec<Port>) -> Result<(), Trouble> {
        for port in ports.iter_mut().filter(|port| is_nested(record, port)) {
            self.ensure_mark(record, port).await?;
        }
        Ok(self.context.neutron.discard(&Vec::from_iter(&ports)).await?)
    }

    /// Marks a port of the Python Kuryr's. Nothing else shows whose it is once it has left its parent or its record.
    pub(super) async fn ensure_mark(&self, record: &KuryrPort, port: &mut Port) -> Result<(), Trouble> {
        if port.mark().is_some() {
            return Ok(());
        }
        let node = &record.spec.pod_node_name;
        let parent = match self.last_parent_of(node) {
            _ if !is_nested(record, port) => None,
            None if !self.context.is_node_lost(node).await? => Some(self.parent_of(node).await?),
            known => known,
        };
        let description = self.mark_for(record).description(parent.as_ref().map(|parent| &parent.port));
        *port = self.context.neutron.update_port(&port.id, json!({"description": description})).await?;
        Ok(())
    }
}

fn is_nested(record: &KuryrPort, port: &Port) -> bool {
    record.readable_vifs().any(|(_, vif)| vif.port == port.id && vif.plug.is_nested())
}
