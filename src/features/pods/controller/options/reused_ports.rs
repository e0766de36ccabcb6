//! Handles the ports that pass from one pod to the next: borrowed ports, and the lasting ports of a StatefulSet's
//! ordinals.
//!
//! A pod's KuryrPort stays until its node has unplugged the port. Until then, a new pod with the same name gets no
//! KuryrPort, and a borrowed port is not free for other pods.

use std::convert::Infallible;
use std::time::Duration;

use serde_json::json;
use tokio::time::sleep;
use tracing::info;

use super::PodOptions;
use super::restore_port::restore_port;
use crate::api::ObjectKey;
use crate::api::kuryr_port::KuryrPort;
use crate::api::neutron::{BORROWED_DEVICE_OWNER, POD_DEVICE_OWNER, Port};
use crate::api::stateful_set::{StatefulSet, ordinal_of};
use crate::features::pods::controller::error::PodError;
use crate::features::pods::plan::options::{OptionError, PortAttributes, PortSource};
use crate::features::pods::plan::port_spec::{PortSpec, attribute_updates};
use crate::features::pods::plan::steps::next_step;
use crate::runtime::lock;
use crate::shared::ports::controller::parent_ports::{delete_ports, detach_from_parents};
use crate::shared::ports::plan::ownership::outlives_pod;
use crate::shared::ports::plan::pod_network::{BindingTarget, device_id};

const IDLE_ORDINAL_CHECK_INTERVAL: Duration = Duration::from_secs(5);

impl PodOptions<'_> {
    /// Updates the borrowed or lasting port for this pod. Returns `None` if there is no such port, so that one must be
    /// created.
    pub async fn acquire_port(
        &self,
        kuryr_port: &KuryrPort,
        source: &PortSource,
        spec: &PortSpec,
    ) -> Result<Option<Port>, PodError> {
        let mark = self.clients.mark(kuryr_port.primary_owner());
        let (port, identity) = match source {
            PortSource::Own => return Ok(None),
            PortSource::Borrowed(borrowed) => {
                (borrowed.0.clone(), json!({"device_owner": BORROWED_DEVICE_OWNER, "device_id": mark.to_string()}))
            }
            PortSource::Lasting => {
                let Some(port) = self.lasting_port(kuryr_port, spec).await? else { return Ok(None) };
                (
                    port,
                    json!({"description": spec.binding_target.description(&mark), "device_id": spec.binding_target.device_id(&mark)}),
                )
            }
        };
        let mut changes = identity;
        spec.needed_updates(&port).into_iter().for_each(|(field, value)| changes[field] = value);
        if port.has_port_security() {
            changes["security_groups"] = json!(spec.network.security_groups);
        }
        // The update is conditional on the revision number, so if two pods found the port free, only one of them gets
        // it.
        Ok(Some(
            self.ports.update_port(kuryr_port, &port.id, &port.security_groups, port.revision_number, changes).await?,
        ))
    }

    /// Returns the ordinal's port if it has the subnets and addresses that the spec asks for, and deletes the ordinal's
    /// other ports.
    async fn lasting_port(&self, kuryr_port: &KuryrPort, spec: &PortSpec) -> Result<Option<Port>, PodError> {
        let mut ports = self.reused_ports(kuryr_port).await?;
        for port in &ports {
            self.require_unplugged_elsewhere(port, &spec.binding_target).await?;
        }
        let kept = ports.iter().position(|port| spec.matches_addressing(port)).map(|at| ports.remove(at));
        self.ports.delete(kuryr_port, ports).await?;
        Ok(kept)
    }

    /// Fails if another live node still has the port plugged. That can happen only if somebody has removed the previous
    /// pod's KuryrPort by force.
    async fn require_unplugged_elsewhere(&self, port: &Port, binding_target: &BindingTarget) -> Result<(), PodError> {
        if !port.is_active() || !matches!(binding_target, BindingTarget::Host(host) if *host != port.host) {
            return Ok(());
        }
        for node in self.caches.kuryr_nodes.all().iter().filter(|node| node.status.host.neutron_host == port.host) {
            if !self.caches.is_node_lost(&self.clients.kubernetes, node.name()).await? {
                let why = format!("node {} still has it plugged in. Check kubelet and kuryr-daemon there", node.name());
                return Err(OptionError::PortInUse { port: port.id.clone(), why }.into());
            }
        }
        Ok(())
    }

    async fn reused_ports(&self, kuryr_port: &KuryrPort) -> Result<Vec<Port>, PodError> {
        let mut ports = match &kuryr_port.pod_options().borrowed_port {
            Some(borrowed_port) => Vec::from_iter(self.clients.neutron.port(&borrowed_port.port).await?),
            None if kuryr_port.pod_options().lasting => {
                self.ports.ports_marked(kuryr_port, kuryr_port.primary_owner()).await?
            }
            None => Vec::new(),
        };
        ports.retain(|port| outlives_pod(port, kuryr_port, &self.clients.cluster_id));
        Ok(ports)
    }

    /// Returns whether another pod may use the port after this one.
    pub async fn will_port_be_reused(&self, kuryr_port: &KuryrPort) -> Result<bool, PodError> {
        let pod_options = kuryr_port.pod_options();
        Ok(pod_options.borrowed_port.is_some()
            || (pod_options.lasting && self.is_ordinal_wanted(&kuryr_port.key()).await?))
    }

    async fn is_ordinal_wanted(&self, pod: &ObjectKey) -> Result<bool, PodError> {
        let namespace = self.caches.namespaces.get(&ObjectKey::cluster_wide(&pod.namespace));
        let set = ordinal_of(pod).filter(|_| !namespace.is_some_and(|it| it.is_terminating()));
        let Some((set, _)) = set else { return Ok(false) };
        Ok(self.clients.kubernetes.get::<StatefulSet>(&set).await?.is_some_and(|set| set.wants(pod)))
    }

    /// Releases what the pod's options have acquired: its floating IP, and a borrowed or lasting port. `own` holds the
    /// pod's ordinary ports, which the caller deals with.
    pub async fn release(&self, kuryr_port: &KuryrPort, own: &[Port], will_be_reused: bool) -> Result<(), PodError> {
        let object = kuryr_port.key();
        let pod_options = kuryr_port.pod_options();
        let ports = self.reused_ports(kuryr_port).await?;
        let ids = Vec::from_iter(own.iter().chain(&ports).map(|port| &port.id));
        self.release_floating_ip(kuryr_port, &ids, pod_options.lasting && will_be_reused).await?;
        for port in &ports {
            let id = &port.id;
            if let Some(original) = &pod_options.borrowed_port {
                let _departure = self.policies.port_updates.begin(&port.security_groups);
                restore_port(&self.clients.neutron, port, Some(original)).await?;
                info!(%object, port = %id, "Pod {object} has handed port {id} back");
                self.pools.capacity_freed();
            } else if will_be_reused {
                self.make_idle(kuryr_port, port).await?;
                info!(%object, port = %id, "Port {id} is kept for the next pod {object}");
            } else if self.held_addresses.has_member_address(port) {
                self.make_idle(kuryr_port, port).await?;
                info!(%object, port = %id, "Port {id} of pod {object} stays while a load balancer sends to it");
            } else {
                delete_ports(&self.clients.neutron, &[port]).await?;
                info!(%object, port = %id, "Pod {object} has no successor; deleted its port {id}");
                self.pools.capacity_freed();
            }
        }
        Ok(())
    }

    /// Unbinds a lasting port while it has no pod. It keeps its addresses and the floating IP that Kuryr allocated. It
    /// loses its security groups and QoS policy, so that it does not prevent their deletion.
    async fn make_idle(&self, kuryr_port: &KuryrPort, port: &Port) -> Result<(), PodError> {
        let mark = self.clients.mark(kuryr_port.primary_owner());
        detach_from_parents(&self.clients.neutron, &[port]).await?;
        let mut changes = json!(attribute_updates(port, &PortAttributes::default()));
        changes["description"] = json!(mark.to_string());
        changes["device_id"] = json!(device_id(&mark.owner));
        changes["device_owner"] = json!(POD_DEVICE_OWNER);
        changes["security_groups"] = json!([]);
        if port.parent().is_none() && !port.host.is_empty() {
            changes["binding:host_id"] = json!("");
        }
        self.ports.update_port(kuryr_port, &port.id, &port.security_groups, None, changes).await?;
        lock(&self.idle_ordinals).insert(kuryr_port.key());
        Ok(())
    }

    /// Wakes the collector when an idle ordinal's port is no longer needed. This has to poll, because scaling away an
    /// ordinal that has no pod causes no pod event.
    pub async fn run_idle_ordinal_checks(&self) -> Infallible {
        loop {
            sleep(IDLE_ORDINAL_CHECK_INTERVAL).await;
            let idle = lock(&self.idle_ordinals).clone();
            for key in idle {
                let is_abandoned = match self.caches.kuryr_ports.get(&key) {
                    Some(kuryr_port)
                        if kuryr_port.is_recalled()
                            || (kuryr_port.pod_options().lasting && kuryr_port.status.vifs.is_empty()) =>
                    {
                        continue;
                    }
                    Some(kuryr_port) => !kuryr_port.pod_options().lasting,
                    None if self.is_ordinal_wanted(&key).await.unwrap_or(true) => continue,
                    None => true,
                };
                lock(&self.idle_ordinals).remove(&key);
                if is_abandoned {
                    self.wakeups.orphan_suspected.notify_one();
                }
            }
        }
    }

    /// Deletes the pod's QoS policy if Kuryr created it and no other pod uses it.
    pub async fn delete_unused_qos_policy(&self, kuryr_port: &KuryrPort) -> Result<(), PodError> {
        let Some(policy) = &kuryr_port.pod_options().qos_policy else { return Ok(()) };
        let has_same_policy = |other: &KuryrPort| {
            other.pod_options().qos_policy.as_ref() == Some(policy) && other.key() != kuryr_port.key()
        };
        // Pods that are ending do not count. Otherwise pods that end together would each leave the deletion to the
        // others.
        let keeps_its_port = |other: &KuryrPort| {
            next_step(self.caches.pods.get(&other.key()).as_deref(), Some(other)).pod_with_port().is_some()
        };
        if self.caches.kuryr_ports.all().iter().any(|other| has_same_policy(other) && keeps_its_port(other)) {
            return Ok(());
        }
        Ok(self.clients.neutron.delete_qos_policy_if_unused(policy, &self.clients.cluster_id).await?)
    }
}
