//! From a scheduled pod to usable ports in its record, where there is no pool.

use std::time::Duration;

use tracing::info;

use super::PodReconciler;
use super::error::{PodCause, PodError};
use crate::api::findings::listed;
use crate::api::kuryr_port::KuryrPort;
use crate::api::neutron::Port;
use crate::api::plug::Plug;
use crate::api::pod::Pod;
use crate::api::pod_options::Choices;
use crate::api::vif::Vif;
use crate::features::pods::plan::options::request::DNS_NAME;
use crate::features::pods::plan::options::{Order, Refusal};
use crate::features::pods::plan::port_spec::{PortSpec, allot};
use crate::framework::queue::Outcome;

impl PodReconciler<'_> {
    pub(super) async fn record_and_provide(&self, pod: &Pod, order: &Order) -> Result<Outcome, PodError> {
        let mut record = KuryrPort::for_pod(pod);
        record.set_choices(order.choices());
        let record = self.clients.kubernetes.create(&record).await?;
        // There is no need to look for a port, unless the pod runs and its earlier record was removed by force.
        let ports = if pod.status.address.is_empty() { Vec::new() } else { self.ports.ports_of(&record).await? };
        self.provide(pod, order, &record, ports).await
    }

    /// Takes up what a failed attempt, or a controller that was killed, may have left.
    pub(super) async fn resume_providing(
        &self,
        pod: &Pod,
        order: &Order,
        record: &KuryrPort,
    ) -> Result<Outcome, PodError> {
        let ports = self.ports.ports_of(record).await?;
        let mut wanted = record.clone();
        wanted.set_choices(order.choices());
        if !wanted.choices().takes_the_same_as(record.choices()) {
            self.options.give_back(record, &ports, true).await?;
        }
        if wanted != *record {
            wanted = self.binder.write_status(record, &wanted).await?;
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
    ) -> Result<Outcome, PodError> {
        let class = &order.class;
        let specs = &self.options.port_specs_of(pod, order).await?;
        let (passing, own) = specs.split_at(usize::from(record.choices().passes_port_on()));
        let mut existing = allot(own, &mut found, pod);
        self.ports.discard(record, found).await?;
        for spec in passing {
            existing.insert(0, self.options.take_over(record, &order.source, spec).await?);
        }
        let ports = self.complete(pod, record, specs, existing).await?;
        let mut wanted = record.clone();
        for (PortSpec { network, anchor, selection, extras }, port) in specs.iter().zip(&ports) {
            if port.borrower().is_none() {
                self.binder.tag(port).await?;
            }
            if !extras.dns_name.is_empty() && port.dns_name != extras.dns_name {
                return Err(Refusal::invalid(DNS_NAME, "Neutron drops it. Set dns_domain in neutron.conf").into());
            }
            for binding in self.binder.bind(&pod.spec.node_name, anchor, &[port]).await? {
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
            wanted.set_choices(Choices {
                floating_ip: self.options.float(record, order, first).await?,
                ..order.choices()
            });
        }
        // Neutron took its time, and a policy or a label may have come meanwhile.
        let latest = self.caches.pods.get(&pod.key());
        let groups = self.policies.groups_for(latest.as_deref().unwrap_or(pod), &class.chosen, None).await;
        if groups.as_ref() != Some(&class.security_groups) {
            return Ok(Outcome::AgainIn(Duration::ZERO));
        }
        let has_groups = specs.iter().zip(&ports).all(|(spec, port)| port.has_groups(&spec.network.security_groups));
        wanted.status.security_groups = has_groups.then(|| class.security_groups.clone());
        self.binder.write_status(record, &wanted).await?;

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
        specs: &[PortSpec],
        existing: Vec<Option<Port>>,
    ) -> Result<Vec<Port>, PodError> {
        let neutron = &self.clients.neutron;
        let mark = |spec: &PortSpec| {
            if spec.selection.is_none() { self.clients.mark(record.first_owner()) } else { self.ports.mark_for(record) }
        };
        let lacking = specs.iter().zip(&existing).filter(|(_, port)| port.is_none());
        let lacking = Vec::from_iter(lacking.map(|(spec, _)| spec.clone()));
        for spec in &lacking {
            self.pools.free_addresses(&spec.network.id, &spec.extras.addresses).await?;
        }
        let requests =
            lacking.iter().map(|spec| spec.new_port(&self.settings.pods, &pod.key().to_string(), &mark(spec)));
        let created = match &Vec::from_iter(requests)[..] {
            [] => Ok(Vec::new()),
            [only] => neutron.create_port(only).await.map(|port| vec![port]),
            several => neutron.create_ports(several).await,
        };
        if created.as_ref().is_err_and(|error| error.has_unknown_outcome()) {
            lacking.iter().for_each(|spec| self.binder.unknown_outcomes.add(mark(spec).owner));
        }
        // Neutron promises no order.
        let mut created = allot(&lacking, &mut created?, pod).into_iter();
        let mut ports = Vec::new();
        for (spec, port) in specs.iter().zip(existing) {
            let amendments = port.as_ref().map(|port| spec.amendments(port)).unwrap_or_default();
            ports.push(match port {
                Some(port) if !amendments.is_empty() => neutron.update_port(&port.id, amendments.into()).await?,
                port => port.or_else(|| created.next()?).ok_or(PodError::Other(PodCause::NotAsAsked))?,
            });
        }
        Ok(ports)
    }
}
