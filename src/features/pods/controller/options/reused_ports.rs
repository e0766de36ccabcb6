//! Ports that pass from one pod to the next: those of a StatefulSet's ordinals, and those that are borrowed.
//!
//! A pod's record stays until its node has let the port go. That keeps a namesake from getting a record, and a
//! borrowed port from being free.

use std::convert::Infallible;
use std::time::Duration;

use serde_json::json;
use tokio::time::sleep;
use tracing::info;

use super::PodOptions;
use super::hand_back::hand_back;
use crate::api::ObjectKey;
use crate::api::kuryr_port::KuryrPort;
use crate::api::neutron::{BORROWED_DEVICE_OWNER, POD_DEVICE_OWNER, Port};
use crate::api::stateful_set::{StatefulSet, ordinal_of};
use crate::features::pods::controller::error::PodError;
use crate::features::pods::plan::options::{Extras, Refusal, Source};
use crate::features::pods::plan::port_spec::{PortSpec, extras_changed};
use crate::features::pods::plan::steps::next_step;
use crate::runtime::lock;
use crate::shared::ports::controller::parent_ports::{delete_ports, detach_from_parents};
use crate::shared::ports::plan::ownership::outlasts;
use crate::shared::ports::plan::pod_network::{Anchor, device_id};

const IDLE_ORDINALS_EVERY: Duration = Duration::from_secs(5);

impl PodOptions<'_> {
    /// Makes the port this pod's. `None` if it is yet to be made.
    pub async fn take_over(
        &self,
        record: &KuryrPort,
        source: &Source,
        spec: &PortSpec,
    ) -> Result<Option<Port>, PodError> {
        let mark = self.clients.mark(record.first_owner());
        let (port, identity) = match source {
            Source::Own => return Ok(None),
            Source::Borrowed(lent) => {
                (lent.0.clone(), json!({"device_owner": BORROWED_DEVICE_OWNER, "device_id": mark.to_string()}))
            }
            Source::Lasting => {
                let Some(port) = self.lasting_port(record, spec).await? else { return Ok(None) };
                (
                    port,
                    json!({"description": spec.anchor.description(&mark), "device_id": spec.anchor.device_id(&mark)}),
                )
            }
        };
        let mut changes = identity;
        spec.amendments(&port).into_iter().for_each(|(field, value)| changes[field] = value);
        if port.has_port_security() {
            changes["security_groups"] = json!(spec.network.security_groups);
        }
        // By the revision, only one of two pods that found it free gets it.
        Ok(Some(self.ports.amend(record, &port.id, &port.security_groups, port.revision_number, changes).await?))
    }

    /// Deletes those of the ordinal's that are not where the pod is to be.
    async fn lasting_port(&self, record: &KuryrPort, spec: &PortSpec) -> Result<Option<Port>, PodError> {
        let mut ports = self.passing_ports(record).await?;
        for port in &ports {
            self.require_unplugged_elsewhere(port, &spec.anchor).await?;
        }
        let kept = ports.iter().position(|port| spec.has_place_of(port)).map(|at| ports.remove(at));
        self.ports.discard(record, ports).await?;
        Ok(kept)
    }

    /// It can only be plugged if somebody has removed the last pod's record by force.
    async fn require_unplugged_elsewhere(&self, port: &Port, anchor: &Anchor) -> Result<(), PodError> {
        if !port.is_active() || !matches!(anchor, Anchor::Host(host) if *host != port.host) {
            return Ok(());
        }
        for node in self.caches.kuryr_nodes.all().iter().filter(|node| node.status.host.neutron_host == port.host) {
            if !self.caches.is_node_lost(&self.clients.kubernetes, node.name()).await? {
                let why = format!("node {} still has it plugged in. Check kubelet and kuryr-daemon there", node.name());
                return Err(Refusal::PortInUse { port: port.id.clone(), why }.into());
            }
        }
        Ok(())
    }

    async fn passing_ports(&self, record: &KuryrPort) -> Result<Vec<Port>, PodError> {
        let mut ports = match &record.choices().borrowed_port {
            Some(borrowed_port) => Vec::from_iter(self.clients.neutron.port(&borrowed_port.port).await?),
            None if record.choices().lasting => self.ports.ports_marked(record, record.first_owner()).await?,
            None => Vec::new(),
        };
        ports.retain(|port| outlasts(port, record, &self.clients.cluster_id));
        Ok(ports)
    }

    /// Whether another pod is to have the port after this one.
    pub async fn is_port_awaited(&self, record: &KuryrPort) -> Result<bool, PodError> {
        let choices = record.choices();
        Ok(choices.borrowed_port.is_some() || (choices.lasting && self.is_ordinal_wanted(&record.key()).await?))
    }

    async fn is_ordinal_wanted(&self, pod: &ObjectKey) -> Result<bool, PodError> {
        let namespace = self.caches.namespaces.get(&ObjectKey::cluster_wide(&pod.namespace));
        let set = ordinal_of(pod).filter(|_| !namespace.is_some_and(|it| it.is_terminating()));
        let Some((set, _)) = set else { return Ok(false) };
        Ok(self.clients.kubernetes.get::<StatefulSet>(&set).await?.is_some_and(|set| set.wants(pod)))
    }

    /// Gives back what the record's choices have taken. `own` are the ports that go with the pod.
    pub async fn give_back(&self, record: &KuryrPort, own: &[Port], is_awaited: bool) -> Result<(), PodError> {
        let object = record.key();
        let choices = record.choices();
        let ports = self.passing_ports(record).await?;
        let ids = Vec::from_iter(own.iter().chain(&ports).map(|port| &port.id));
        self.unfloat(record, &ids, choices.lasting && is_awaited).await?;
        for port in &ports {
            let id = &port.id;
            if let Some(found) = &choices.borrowed_port {
                let _departure = self.policies.departures.begin(&port.security_groups);
                hand_back(&self.clients.neutron, port, Some(found)).await?;
                info!(%object, port = %id, "Pod {object} has handed port {id} back");
                self.pools.room_was_made();
            } else if is_awaited {
                self.set_aside(record, port).await?;
                info!(%object, port = %id, "Port {id} is kept for the next pod {object}");
            } else if self.held_addresses.has_member_address(port) {
                self.set_aside(record, port).await?;
                info!(%object, port = %id, "Port {id} of pod {object} stays while a load balancer sends to it");
            } else {
                delete_ports(&self.clients.neutron, &[port]).await?;
                info!(%object, port = %id, "Pod {object} has no successor; deleted its port {id}");
                self.pools.room_was_made();
            }
        }
        Ok(())
    }

    /// It keeps its addresses and our floating IP, and nothing that would keep a group or a QoS policy from going.
    async fn set_aside(&self, record: &KuryrPort, port: &Port) -> Result<(), PodError> {
        let mark = self.clients.mark(record.first_owner());
        detach_from_parents(&self.clients.neutron, &[port]).await?;
        let mut changes = json!(extras_changed(port, &Extras::default()));
        (changes["description"], changes["device_id"]) = (json!(mark.to_string()), json!(device_id(&mark.owner)));
        (changes["device_owner"], changes["security_groups"]) = (json!(POD_DEVICE_OWNER), json!([]));
        if port.parent().is_none() && !port.host.is_empty() {
            changes["binding:host_id"] = json!("");
        }
        self.ports.amend(record, &port.id, &port.security_groups, None, changes).await?;
        lock(&self.idle_ordinals).insert(record.key());
        Ok(())
    }

    /// No pod ends when an ordinal without one is scaled away, so the collector is told.
    pub async fn run_idle_ordinal_checks(&self) -> Infallible {
        loop {
            sleep(IDLE_ORDINALS_EVERY).await;
            let idle = lock(&self.idle_ordinals).clone();
            for key in idle {
                let is_abandoned = match self.caches.kuryr_ports.get(&key) {
                    Some(record)
                        if record.is_recalled() || (record.choices().lasting && record.status.vifs.is_empty()) =>
                    {
                        continue;
                    }
                    Some(record) => !record.choices().lasting,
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

    pub async fn drop_unused_limit(&self, record: &KuryrPort) -> Result<(), PodError> {
        let Some(policy) = &record.choices().qos_policy else { return Ok(()) };
        let shares_it =
            |other: &KuryrPort| other.choices().qos_policy.as_ref() == Some(policy) && other.key() != record.key();
        // Of pods that end together, each would otherwise leave it to the others.
        let goes_on = |other: &KuryrPort| {
            next_step(self.caches.pods.get(&other.key()).as_deref(), Some(other)).holder().is_some()
        };
        if self.caches.kuryr_ports.all().iter().any(|other| shares_it(other) && goes_on(other)) {
            return Ok(());
        }
        Ok(self.clients.neutron.drop_policy(policy, &self.clients.cluster_id).await?)
    }
}
