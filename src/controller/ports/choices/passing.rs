//! Ports that pass from one pod to the next: those of a StatefulSet's ordinals, and those that are borrowed.
//!
//! A pod's record stays until its node has let the port go. That keeps a namesake from getting a record, and a
//! borrowed port from being free.

use std::convert::Infallible;
use std::time::Duration;

use serde_json::json;
use tokio::time::sleep;
use tracing::info;

use crate::controller::ports::{Outcome, Ports, Trouble};
use crate::model::ObjectKey;
use crate::model::kuryr_port::KuryrPort;
use crate::model::neutron::{BORROWED_DEVICE_OWNER, POD_DEVICE_OWNER, Port};
use crate::model::stateful_set::{StatefulSet, ordinal_of};
use crate::plan::choices::{Extras, Refusal, Source};
use crate::plan::ownership::outlasts;
use crate::plan::pod_network::{Anchor, device_id};
use crate::plan::wishes::{Wish, extras_changed};
use crate::runtime::clock;
use crate::runtime::lock;

/// A daemon that runs has answered by then. Its answer does not wait for this, but a Node's taint does.
const RECALL_PATIENCE: Duration = Duration::from_secs(3);
const IDLE_ORDINALS_EVERY: Duration = Duration::from_secs(5);

impl Ports<'_> {
    /// Makes the port this pod's. `None` if it is yet to be made.
    pub(in crate::controller::ports) async fn take_over(
        &self,
        record: &KuryrPort,
        source: &Source,
        wish: &Wish,
    ) -> Result<Option<Port>, Trouble> {
        let mark = self.context.mark(record.first_owner());
        let (port, identity) = match source {
            Source::Own => return Ok(None),
            Source::Borrowed(lent) => {
                (lent.0.clone(), json!({"device_owner": BORROWED_DEVICE_OWNER, "device_id": mark.to_string()}))
            }
            Source::Lasting => {
                let Some(port) = self.lasting_port(record, wish).await? else { return Ok(None) };
                (
                    port,
                    json!({"description": wish.anchor.description(&mark), "device_id": wish.anchor.device_id(&mark)}),
                )
            }
        };
        let mut changes = identity;
        wish.amendments(&port).into_iter().for_each(|(field, value)| changes[field] = value);
        if port.has_port_security() {
            changes["security_groups"] = json!(wish.network.security_groups);
        }
        // By the revision, only one of two pods that found it free gets it.
        Ok(Some(self.amend(record, &port.id, &port.security_groups, port.revision_number, changes).await?))
    }

    /// Deletes those of the ordinal's that are not where the pod is to be.
    async fn lasting_port(&self, record: &KuryrPort, wish: &Wish) -> Result<Option<Port>, Trouble> {
        let mut ports = self.passing_ports(record).await?;
        for port in &ports {
            self.require_unplugged_elsewhere(port, &wish.anchor).await?;
        }
        let kept = ports.iter().position(|port| wish.has_place_of(port)).map(|at| ports.remove(at));
        self.discard(record, ports).await?;
        Ok(kept)
    }

    /// It can only be plugged if somebody has removed the last pod's record by force.
    async fn require_unplugged_elsewhere(&self, port: &Port, anchor: &Anchor) -> Result<(), Trouble> {
        if !port.is_active() || !matches!(anchor, Anchor::Host(host) if *host != port.host) {
            return Ok(());
        }
        for node in self.context.nodes.all().iter().filter(|node| node.status.host.neutron_host == port.host) {
            if !self.context.is_node_lost(node.name()).await? {
                let why = format!("node {} still has it plugged in. Check kubelet and kuryr-daemon there", node.name());
                return Err(Refusal::PortInUse { port: port.id.clone(), why }.into());
            }
        }
        Ok(())
    }

    async fn passing_ports(&self, record: &KuryrPort) -> Result<Vec<Port>, Trouble> {
        let mut ports = match &record.choices().loan {
            Some(loan) => Vec::from_iter(self.context.neutron.port(&loan.port).await?),
            None if record.choices().lasting => self.ports_marked(record, record.first_owner()).await?,
            None => Vec::new(),
        };
        ports.retain(|port| outlasts(port, record, &self.context.cluster_id));
        Ok(ports)
    }

    /// Whether another pod is to have the port after this one.
    pub(in crate::controller::ports) async fn is_port_awaited(&self, record: &KuryrPort) -> Result<bool, Trouble> {
        let choices = record.choices();
        Ok(choices.loan.is_some() || (choices.lasting && self.is_ordinal_wanted(&record.key()).await?))
    }

    async fn is_ordinal_wanted(&self, pod: &ObjectKey) -> Result<bool, Trouble> {
        let namespace = self.context.namespaces.get(&ObjectKey::cluster_wide(&pod.namespace));
        let set = ordinal_of(pod).filter(|_| !namespace.is_some_and(|it| it.is_terminating()));
        let Some((set, _)) = set else { return Ok(false) };
        Ok(self.context.cluster.get::<StatefulSet>(&set).await?.is_some_and(|set| set.wants(pod)))
    }

    /// Asks the node for the port. `None` once no sandbox can have it.
    pub(in crate::controller::ports) async fn recall(&self, record: &KuryrPort) -> Result<Option<Outcome>, Trouble> {
        let (context, node) = (self.context, &record.spec.pod_node_name);
        let Ok(Some(vif)) = record.primary_vif() else { return Ok(None) };
        let report = context.nodes.get(&ObjectKey::cluster_wide(node));
        if report.is_some_and(|it| it.status.let_go.contains(&record.spec.pod_uid))
            || context.is_node_lost(node).await?
        {
            return Ok(None);
        }
        match record.choices().recalled {
            None => {
                let changes = json!({"status": {"choices": {"recalled": clock::now()}}});
                context.port_records.catch_up_with(&context.cluster.update(record, changes).await?).await;
            }
            Some(since) if clock::now().duration_since(since).unsigned_abs() >= RECALL_PATIENCE => {
                let held = Trouble::NotReleased { port: vif.port.clone(), node: node.clone() };
                self.report(record.key(), context.pods.get(&record.key()).as_deref(), Some(record), &held);
            }
            Some(_) => {}
        }
        Ok(Some(Outcome::AgainIn(RECALL_PATIENCE)))
    }

    /// Gives back what the record's choices have taken. `own` are the ports that go with the pod.
    pub(in crate::controller::ports) async fn give_back(
        &self,
        record: &KuryrPort,
        own: &[Port],
        is_awaited: bool,
    ) -> Result<(), Trouble> {
        let (object, choices, ports) = (record.key(), record.choices(), self.passing_ports(record).await?);
        let ids = Vec::from_iter(own.iter().chain(&ports).map(|port| &port.id));
        self.unfloat(record, &ids, choices.lasting && is_awaited).await?;
        for port in &ports {
            let id = &port.id;
            if let Some(found) = &choices.loan {
                let _departure = self.policies.departures.begin(&port.security_groups);
                self.context.neutron.hand_back(port, Some(found)).await?;
                info!(%object, port = %id, "Pod {object} has handed port {id} back");
                self.room_was_made();
            } else if is_awaited {
                self.set_aside(record, port).await?;
                info!(%object, port = %id, "Port {id} is kept for the next pod {object}");
            } else if self.has_member_address(port) {
                self.set_aside(record, port).await?;
                info!(%object, port = %id, "Port {id} of pod {object} stays while a load balancer sends to it");
            } else {
                self.context.neutron.discard(&[port]).await?;
                info!(%object, port = %id, "Pod {object} has no successor; deleted its port {id}");
                self.room_was_made();
            }
        }
        Ok(())
    }

    /// It keeps its addresses and our floating IP, and nothing that would keep a group or a QoS policy from going.
    async fn set_aside(&self, record: &KuryrPort, port: &Port) -> Result<(), Trouble> {
        let mark = self.context.mark(record.first_owner());
        self.context.neutron.unnest(&[port]).await?;
        let mut changes = json!(extras_changed(port, &Extras::default()));
        (changes["description"], changes["device_id"]) = (json!(mark.to_string()), json!(device_id(&mark.owner)));
        (changes["device_owner"], changes["security_groups"]) = (json!(POD_DEVICE_OWNER), json!([]));
        if port.parent().is_none() && !port.host.is_empty() {
            changes["binding:host_id"] = json!("");
        }
        self.amend(record, &port.id, &port.security_groups, None, changes).await?;
        lock(&self.idle_ordinals).insert(record.key());
        Ok(())
    }

    /// No pod ends when an ordinal without one is scaled away, so the collector is told.
    pub(in crate::controller::ports) async fn keep_watching_idle_ordinals(&self) -> Infallible {
        loop {
            sleep(IDLE_ORDINALS_EVERY).await;
            let idle = lock(&self.idle_ordinals).clone();
            for key in idle {
                let is_abandoned = match self.context.port_records.get(&key) {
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
                    self.context.orphan_suspected.notify_one();
                }
            }
        }
    }
}
