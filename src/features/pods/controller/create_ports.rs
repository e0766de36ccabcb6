//! Creates the ports of a pod that does not use a pool, and writes them into its KuryrPort.

use std::time::Duration;

use tracing::info;

use super::PodReconciler;
use super::error::{PodCause, PodError};
use crate::api::findings::listed;
use crate::api::kuryr_port::KuryrPort;
use crate::api::neutron::Port;
use crate::api::plug::Plug;
use crate::api::pod::Pod;
use crate::api::pod_options::PodOptionsStatus;
use crate::api::vif::Vif;
use crate::features::pods::plan::options::request::DNS_NAME;
use crate::features::pods::plan::options::{OptionError, ResolvedOptions};
use crate::features::pods::plan::port_spec::{PortSpec, match_ports};
use crate::framework::queue::Outcome;

impl PodReconciler<'_> {
    pub(super) async fn create_kuryr_port_and_ports(
        &self,
        pod: &Pod,
        resolved: &ResolvedOptions,
    ) -> Result<Outcome, PodError> {
        let mut kuryr_port = KuryrPort::for_pod(pod);
        kuryr_port.set_pod_options(resolved.to_status());
        let kuryr_port = self.clients.kubernetes.create(&kuryr_port).await?;
        // A new KuryrPort has no ports to look for, unless the pod is running and its earlier KuryrPort was removed by
        // force.
        let ports = if pod.status.address.is_none() { Vec::new() } else { self.ports.ports_of(&kuryr_port).await? };
        self.ensure_ports(pod, resolved, &kuryr_port, ports).await
    }

    /// Continues after a failed attempt or a killed controller, and reuses the ports that already exist.
    pub(super) async fn resume_creating_ports(
        &self,
        pod: &Pod,
        resolved: &ResolvedOptions,
        kuryr_port: &KuryrPort,
    ) -> Result<Outcome, PodError> {
        let ports = self.ports.ports_of(kuryr_port).await?;
        let mut wanted = kuryr_port.clone();
        wanted.set_pod_options(resolved.to_status());
        if !wanted.pod_options().uses_same_resources_as(kuryr_port.pod_options()) {
            self.options.release(kuryr_port, &ports, true).await?;
        }
        if wanted != *kuryr_port {
            wanted = self.binder.write_status(kuryr_port, &wanted).await?;
        }
        self.ensure_ports(pod, resolved, &wanted, ports).await
    }

    /// Writes all of the pod's ports into the KuryrPort at once, so that the node never sees only some of them. `found`
    /// holds the pod's ports that already exist.
    async fn ensure_ports(
        &self,
        pod: &Pod,
        resolved: &ResolvedOptions,
        kuryr_port: &KuryrPort,
        mut found: Vec<Port>,
    ) -> Result<Outcome, PodError> {
        let class = &resolved.class;
        let specs = &self.options.port_specs_of(pod, resolved).await?;
        let (reused, own) = specs.split_at(usize::from(kuryr_port.pod_options().port_outlives_pod()));
        let mut existing = match_ports(own, &mut found, pod);
        self.ports.delete(kuryr_port, found).await?;
        for spec in reused {
            existing.insert(0, self.options.acquire_port(kuryr_port, &resolved.source, spec).await?);
        }
        let ports = self.create_missing_ports(pod, kuryr_port, specs, existing).await?;
        let mut wanted = kuryr_port.clone();
        for (PortSpec { network, binding_target, selection, attributes }, port) in specs.iter().zip(&ports) {
            if port.borrower().is_none() {
                self.binder.tag(port).await?;
            }
            if !attributes.dns_name.is_empty() && port.dns_name != attributes.dns_name {
                return Err(OptionError::invalid(DNS_NAME, "Neutron drops it. Set dns_domain in neutron.conf").into());
            }
            for binding in self.binder.bind(&pod.spec.node_name, binding_target, &[port]).await? {
                let binding = binding?;
                // The node has just begun to share its MAC address, so the next pass refuses the annotation.
                if binding.plug == (Plug::Macvlan {})
                    && selection.as_ref().and_then(|it| it.mac).is_some_and(|mac| mac != binding.mac)
                {
                    return Ok(Outcome::RequeueAfter(Duration::ZERO));
                }
                // Nothing ever binds a macvlan's port, so there is no ACTIVE to wait for.
                let vif = network.vif(&port.id, &binding, binding.plug == Plug::Macvlan {});
                match selection {
                    Some(selection) => wanted.set_further_vif(&selection.interface, vif, &selection.definition),
                    None => wanted.set_primary_vif(Some(vif)),
                }
            }
        }

        if let Some(first) = ports.first() {
            wanted.set_pod_options(PodOptionsStatus {
                floating_ip: self.options.ensure_floating_ip(kuryr_port, resolved, first).await?,
                ..resolved.to_status()
            });
        }
        // A NetworkPolicy or a label may have changed while Neutron was working, so check the security groups again.
        let latest = self.caches.pods.get(&pod.key());
        let groups = self.policies.groups_for(latest.as_deref().unwrap_or(pod), &class.chosen, None).await;
        if groups.as_deref() != Some(&class.security_groups) {
            return Ok(Outcome::RequeueAfter(Duration::ZERO));
        }
        let has_groups =
            specs.iter().zip(&ports).all(|(spec, port)| port.has_security_groups(&spec.network.security_groups));
        wanted.status.security_groups = has_groups.then(|| class.security_groups.clone());
        self.binder.write_status(kuryr_port, &wanted).await?;

        let object = pod.key();
        for (_, vif @ Vif { port, .. }) in wanted.readable_vifs() {
            let addresses = listed(vif.addresses().map(|address| address.addr()));
            info!(%object, %port, "Pod {object} has port {port} with {addresses} on {}", pod.spec.node_name);
        }
        Ok(Outcome::Done)
    }

    /// Returns one port for each spec. Existing ports are updated where needed, and either all of the missing ones are
    /// created or none.
    async fn create_missing_ports(
        &self,
        pod: &Pod,
        kuryr_port: &KuryrPort,
        specs: &[PortSpec],
        existing: Vec<Option<Port>>,
    ) -> Result<Vec<Port>, PodError> {
        let neutron = &self.clients.neutron;
        let mark = |spec: &PortSpec| {
            if spec.selection.is_none() {
                self.clients.mark(kuryr_port.primary_owner())
            } else {
                self.ports.mark_for(kuryr_port)
            }
        };
        let missing = specs.iter().zip(&existing).filter(|(_, port)| port.is_none());
        let missing = Vec::from_iter(missing.map(|(spec, _)| spec.clone()));
        for spec in &missing {
            self.pools.free_addresses(&spec.network.id, &spec.attributes.addresses).await?;
        }
        let requests =
            missing.iter().map(|spec| spec.new_port(&self.settings.pods, &pod.key().to_string(), &mark(spec)));
        let (mut created, outcome) = self.binder.create_ports(&Vec::from_iter(requests)).await;
        if let Err(error) = outcome {
            if error.has_unknown_outcome() {
                missing.iter().for_each(|spec| self.binder.unknown_outcomes.add(mark(spec).owner));
            } else {
                // Otherwise two pods could each hold a port while they wait for the one that the other holds.
                self.ports.delete(kuryr_port, created).await?;
            }
            return Err(error.into());
        }
        // Neutron does not promise to return the ports in the order of the request.
        let mut created = match_ports(&missing, &mut created, pod).into_iter();
        let mut ports = Vec::new();
        for (spec, port) in specs.iter().zip(existing) {
            let updates = port.as_ref().map(|port| spec.needed_updates(port)).unwrap_or_default();
            ports.push(match port {
                Some(port) if !updates.is_empty() => neutron.update_port(&port.id, updates.into()).await?,
                port => port.or_else(|| created.next()?).ok_or(PodError::Other(PodCause::NotAsAsked))?,
            });
        }
        Ok(ports)
    }
}
