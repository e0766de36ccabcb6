//! The daemon's half of the pools. It plugs the ports that this node's pools list before any pod needs them, gives
//! them to pods, and reports both in each pool's status.

use std::collections::{BTreeMap, HashSet};
use std::convert::Infallible;
use std::sync::Arc;
use std::time::Duration;

use futures::{StreamExt, stream};
use tokio::time::{Instant, sleep_until, timeout_at};
use tracing::debug;

use super::plan::class::is_for_node;
use super::plan::node::{NodeState, Task, accepts_claim, choose_port, held_ports, lost_slots, next_report, next_task};
use super::plan::offer::{WaitReason, is_offered};
use crate::api::Id;
use crate::api::attachment::{Slot, SlotState};
use crate::api::kuryr_port::KuryrPort;
use crate::api::kuryr_port_pool::{Claim, GroupGenerations, KuryrPortPool, NodeReport, PoolPort};
use crate::api::namespace::Namespace;
use crate::api::plug::{Devices, Plug};
use crate::api::pod::Pod;
use crate::api::wiring::mtu;
use crate::clients::kubernetes;
use crate::cni::Error;
use crate::datapath::ovsdb::{Interface, Switch};
use crate::runtime::{Backoff, Health};
use crate::shared::node::NodeContext;

/// Changes come in bursts. Waiting this long merges a burst into one pass, and lets a CNI ADD that has just begun go
/// first.
const DEBOUNCE_INTERVAL: Duration = Duration::from_millis(100);
/// No pod waits for the report of its claim, and each write of a pool costs the API server as much as several of a pod.
/// So claims are collected for this long, which is about the time that the runtime needs to start their containers.
const CLAIM_DELAY: Duration = Duration::from_millis(300);
/// ovs-vswitchd handles many new ports as quickly as one, so ports are plugged concurrently.
const MAX_CONCURRENT_PORTS: usize = 10;
/// No watch reports that somebody has deleted a link, so all ports are also checked this often.
const RESYNC_INTERVAL: Duration = Duration::from_secs(30);

/// A port's pool and its entry in that pool, or `None` if no pool lists the port.
type PoolEntry<'a> = Option<(&'a KuryrPortPool, &'a PoolPort)>;

/// Keeps the pooled ports on this node in the state that their KuryrPortPools ask for.
pub struct PoolAgent<'a> {
    pub context: &'a NodeContext,
}

impl PoolAgent<'_> {
    pub async fn run(&self, health: &Health) -> Infallible {
        tokio::join!(self.context.pools.wait_until_synced(), self.context.ports.wait_until_synced());
        let watched = stream::select(self.context.pools.changes(), self.context.ports.changes());
        let mut changes = stream::select(watched, self.context.ovsdb.changes()).boxed();
        let mut policy_changes = self.context.policies.changes().boxed();
        let mut backoff = Backoff::default();
        let mut claims_due = None;
        loop {
            let latest = claims_due.unwrap_or(Instant::now() + RESYNC_INTERVAL);
            tokio::select! {
                _ = timeout_at(latest, changes.next()) => {}
                () = self.context.link_freed.notified() => {}
                // The controller can apply a new policy only to the pods whose ports it knows.
                _ = policy_changes.next(), if claims_due.is_some() => claims_due = Some(Instant::now()),
            }
            if !self.has_new_ports() {
                let debounced = Instant::now() + DEBOUNCE_INTERVAL;
                sleep_until(claims_due.map_or(debounced, |due| due.min(debounced))).await;
            }
            let plugged =
                self.reconcile_ports().await.map_err(|error| format!("A pooled port is not plugged. {error}."));
            if plugged.is_ok()
                && self.has_only_claims_to_report()
                && Instant::now() < *claims_due.get_or_insert(Instant::now() + CLAIM_DELAY)
            {
                continue;
            }
            claims_due = None;
            let outcome = plugged.and(self.update_pool_statuses().await.map_err(|error| error.to_string()));
            health.note("Keeping ports warm", outcome.as_ref().err());
            if outcome.is_ok() {
                backoff = Backoff::default();
            } else {
                backoff.sleep().await;
                self.context.link_freed.notify_one();
            }
        }
    }

    /// Whether a pool lists a port that the node has never plugged. A pod may be waiting for it.
    fn has_new_ports(&self) -> bool {
        let is_new = |(id, port): (&Id, &PoolPort)| port.generation == 1 && self.slot_of(id).is_none();
        self.own_pools().iter().any(|pool| pool.spec.ports.iter().any(is_new))
    }

    fn slot_of(&self, port: &Id) -> Option<Slot> {
        self.context.slots.of_link(&port.tap_name())
    }

    /// Returns the state of the node's ports at this moment.
    fn state(&self) -> Ports<'_> {
        let carrying = |switch: &Switch| {
            let carries = |row: &&Interface| row.is_ours && row.attached && (row.ovn_installed || !switch.runs_ovn());
            switch.interfaces().filter(carries).map(|row| Devices::from_device_name(&row.name).tap).collect()
        };
        Ports { agent: self, carrying: self.context.ovsdb.read(carrying), is_nested: false }
    }

    /// Reconciles every port that a pool lists or that has a slot on this node. Continues after an error, and returns
    /// the first one.
    async fn reconcile_ports(&self) -> Result<(), Error> {
        let pools = self.own_pools();
        let state = self.state();
        pools.iter().flat_map(|pool| lost_slots(pool, &state)).try_for_each(|slot| self.context.slots.write(&slot))?;
        let mut ports: BTreeMap<Id, PoolEntry<'_>> =
            self.context.slots.all().into_iter().map(|slot| (slot.port, None)).collect();
        for pool in &pools {
            ports.extend(pool.spec.ports.iter().map(|(id, listed)| (id.clone(), Some((&**pool, listed)))));
        }
        let reconciles = stream::iter(&ports).map(|(port, entry)| self.reconcile_port(port, *entry));
        reconciles.buffer_unordered(MAX_CONCURRENT_PORTS).fold(Ok(()), async |first, next| first.and(next)).await
    }

    async fn reconcile_port(&self, port: &Id, entry: PoolEntry<'_>) -> Result<(), Error> {
        let tap = port.tap_name();
        // Whoever holds the link's lock wakes this loop after releasing it.
        if self.context.link_locks.is_locked(&tap) {
            return Ok(());
        }
        let _guard = self.context.link_locks.lock(&tap).await;
        let plug = entry.map(|(_, listed)| &listed.binding.plug);
        let needs_no_switch = plug.map_or_else(|| self.context.is_nested(), Plug::is_nested);
        let end = self.context.ovsdb.read(|switch| self.context.pod_end(port, plug, Some(switch)));
        let Some(end) = end.or_else(|| needs_no_switch.then(|| self.context.pod_end(port, plug, None))) else {
            return Ok(());
        };
        let Some(task) = next_task(entry.map(|(_, listed)| listed), self.context.slots.of_link(&tap).as_ref(), end)
        else {
            return Ok(());
        };
        debug!("Pooled port {port}: {task:?}");
        // An idle subport has no devices on the node, so there is nothing to unplug.
        if !needs_no_switch {
            self.context.unplug(&tap).await?;
        }
        let Some((pool, listed)) = entry else { return self.context.slots.remove(&tap) };
        let slot = |state| Slot::new(port, listed.generation, state);
        if task == Task::Retire {
            return self.context.slots.write(&slot(SlotState::Spent));
        }
        // If the port were plugged again before OVN has dropped its conntrack zone, it would keep its last pod's
        // connections. Dropping the zone changes OVSDB, which triggers another pass.
        if needs_no_switch || self.context.ovsdb.read(|switch| switch.tracks_connections_of(port)) == Some(false) {
            let mtu = mtu(pool.spec.network.as_ref().and_then(|network| network.mtu), self.context.settings.mtu_limit);
            self.context.park(port, &listed.binding, mtu, pool.name()).await?;
            self.context.slots.write(&slot(SlotState::Parked))?;
        }
        Ok(())
    }

    /// Writes the daemon's part of each pool's status. Continues after an error, and returns the first one.
    async fn update_pool_statuses(&self) -> Result<(), kubernetes::Error> {
        let mut outcome = Ok(());
        for pool in self.own_pools() {
            let Some(report) = self.next_report(&pool) else { continue };
            match self.context.cluster.set_status(&pool.key(), report.changes_from(&pool.status.report)).await {
                Ok(written) => self.context.pools.catch_up_with(&written).await,
                Err(error) if error.is_outdated() => {}
                Err(error) => outcome = outcome.and(Err(error)),
            }
        }
        outcome
    }

    fn has_only_claims_to_report(&self) -> bool {
        let has_only_claims = |pool: &Arc<KuryrPortPool>| {
            let (next, stored) = (self.next_report(pool)?, &pool.status.report);
            Some(next.ports == stored.ports && next.refused == stored.refused)
        };
        self.own_pools().iter().filter_map(has_only_claims).reduce(|all, next| all && next).unwrap_or_default()
    }

    fn next_report(&self, pool: &KuryrPortPool) -> Option<NodeReport> {
        let state = self.state().of(pool)?;
        let (pools, kuryr_ports) = (self.own_pools(), self.context.ports.all());
        let held = held_ports(pools.iter().map(|it| &**it), &state);
        next_report(pool, &Vec::from_iter(kuryr_ports.iter().map(|it| &**it)), &held, &state)
    }

    fn own_pools(&self) -> Vec<Arc<KuryrPortPool>> {
        self.context
            .pools
            .all()
            .into_iter()
            .filter(|pool| pool.spec.node_name == self.context.settings.node_name.value)
            .collect()
    }

    /// Returns whether the pod may have the pooled port that its KuryrPort claims.
    pub fn accepts_claim(&self, claim: &Claim, pod_uid: &str) -> bool {
        let pools = self.own_pools();
        let listed = pools.iter().find_map(|pool| pool.spec.ports.get(&claim.port));
        accepts_claim(listed, self.slot_of(&claim.port).as_ref(), claim, pod_uid)
    }

    pub fn has_offers(&self) -> bool {
        self.own_pools().iter().any(|pool| pool.spec.offer.is_some())
    }

    /// Returns the pooled port that the pod with this UID holds, and its pool.
    pub fn held_by(&self, pod_uid: &str) -> Option<(KuryrPortPool, Claim)> {
        let pools = self.own_pools();
        let (pool, held) = held_ports(pools.iter().map(|it| &**it), &self.state()).remove(pod_uid)?;
        Some((pool.clone(), held.claim))
    }

    /// Gives the pod a free port from a pool that is offered to it, and returns the KuryrPort that the controller will
    /// write. Nothing here waits, so no other call can take the same port meanwhile.
    pub fn choose(
        &self,
        pod: &Pod,
        namespace: &Namespace,
        groups: Option<&GroupGenerations>,
    ) -> Result<Result<KuryrPort, WaitReason>, Error> {
        let node = self.context.own_node();
        let mut offered = self.own_pools();
        offered.retain(|pool| {
            pool.spec.offer.as_ref().is_some_and(|offer| is_offered(offer, namespace, groups))
                && node.as_ref().is_some_and(|node| is_for_node(pool, node))
                && !pool.is_terminating()
        });
        let Some(first) = offered.first() else { return Ok(Err(WaitReason::NoPool)) };
        let named: HashSet<_> = self.context.ports.all().iter().flat_map(|kuryr_port| kuryr_port.ports()).collect();
        // Whoever holds a link's lock may be about to overwrite its slot.
        let is_taken = |port: &Id| named.contains(port) || self.context.link_locks.is_locked(&port.tap_name());
        let from_pool = |pool: &Arc<KuryrPortPool>| {
            let class = pool.spec.network.as_ref()?;
            let claim = choose_port(pool, namespace.name(), &self.state().of(pool)?, is_taken)?;
            Some((KuryrPort::for_pod(pod).with_pooled_port(pool, class, &claim)?, claim))
        };
        let Some((kuryr_port, claim)) = offered.iter().find_map(from_pool) else {
            return Ok(Err(WaitReason::EmptyPool(first.name().into())));
        };
        self.context.slots.write(&Slot::held(&claim, pod.uid(), pod.key()))?;
        Ok(Ok(kuryr_port))
    }
}

struct Ports<'a> {
    agent: &'a PoolAgent<'a>,
    /// The names of the host ends whose traffic the switch passes, or `None` without a connection to OVSDB.
    carrying: Option<HashSet<String>>,
    is_nested: bool,
}

impl Ports<'_> {
    /// Returns the state for one pool, or `None` if it cannot be known at the moment. Only Neutron knows whether a
    /// subport works, so the state of a nested pool does not depend on the switch.
    fn of(self, pool: &KuryrPortPool) -> Option<Self> {
        let is_nested = pool.spec.parent.is_some();
        (is_nested || self.carrying.is_some()).then_some(Self { is_nested, ..self })
    }
}

impl NodeState for Ports<'_> {
    fn slot(&self, port: &Id) -> Option<Slot> {
        self.agent.slot_of(port)
    }

    fn is_in_sandbox(&self, port: &Id) -> bool {
        self.agent.context.attachments.has_link(&port.tap_name())
    }

    fn carries(&self, port: &Id) -> bool {
        self.is_nested || self.carrying.as_ref().is_some_and(|taps| taps.contains(&port.tap_name()))
    }
}
