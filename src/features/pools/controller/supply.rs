//! The part of a pool's pass that calls Neutron: ports are created, adopted and deleted.

use std::time::Duration;

use futures::future::try_join_all;
use kube::Resource;
use tokio::time::Instant;
use tracing::{info, warn};

use super::{PoolKey, PoolManager};
use crate::api::Id;
use crate::api::event::QUOTA_EXCEEDED;
use crate::api::kuryr_port_pool::{KuryrPortPool, PoolPort, Swap, UNKNOWN_NAMESPACE};
use crate::api::neutron::{POD_DEVICE_OWNER, POOL_PORT_NAME, Port};
use crate::features::pools::plan::inspection::{belongs_to, mark_of};
use crate::features::pools::plan::ledger::{Ledger, Standing, retire};
use crate::features::pools::plan::upkeep::Upkeep;
use crate::shared::ports::controller::error::{PortError, is_lack_of_room};
use crate::shared::ports::controller::parent_ports::detach_from_parents;
use crate::shared::ports::plan::pod_network::{Anchor, new_port};

/// Neutron deletes one at a time, and a pod that arrives meanwhile waits for the pass to end.
const DELETIONS_PER_PASS: usize = 5;
const DELETION_RETRY: Duration = Duration::from_secs(20);

impl PoolManager<'_> {
    /// True if there are ports whose ACTIVE is still to come.
    pub(super) async fn supply(&self, key: &PoolKey, ledger: &Ledger<'_>, plan: &Upkeep) -> Result<bool, PortError> {
        let pool = ledger.pool;
        if plan.check {
            return self.check_for_waiting_pods(ledger).await.map(|()| false);
        }
        let awaits_active = self.note_active_ports(ledger).await?;
        self.delete_retired(key, pool, &plan.delete).await?;
        // Whatever exists is adopted before anything is made. A restart with full pools has no need to look.
        let invalidated = self.remember(key, |memory| memory.has_orphans);
        if (plan.create > 0 || invalidated) && self.adopt(key, ledger).await? {
            return Ok(awaits_active);
        }
        if plan.create > 0 {
            self.grow(key, pool, plan.create).await?;
        }
        Ok(awaits_active)
    }

    async fn check_for_waiting_pods(&self, ledger: &Ledger<'_>) -> Result<(), PortError> {
        match self.check(&[ledger], |_, _, standing| standing == Standing::Unchecked).await {
            // Ports that can never be checked must make way for new ones.
            Err(PortError::OpenStack(error)) if error.refusal().is_some() && !error.is_outage() => {
                warn!("Retiring the used ports of pool {}, which cannot be checked. {error}", ledger.pool.name());
                let unchecked = ledger.with(Standing::Unchecked).map(|(id, port)| retire(id, port));
                self.swap(ledger.pool, &unchecked.collect::<Vec<_>>()).await
            }
            outcome => outcome,
        }
    }

    /// A port that Neutron will not delete, such as a trunk's parent, is set aside and holds nothing up.
    async fn delete_retired(&self, key: &PoolKey, pool: &KuryrPortPool, retired: &[Swap]) -> Result<(), PortError> {
        let due: Vec<_> = self.remember(key, |memory| {
            memory.undeletable.retain(|_, refused| refused.elapsed() < DELETION_RETRY);
            retired
                .iter()
                .filter(|swap| !memory.undeletable.contains_key(&swap.port))
                .take(DELETIONS_PER_PASS)
                .collect()
        });
        let mut deleted = Vec::new();
        let ids = Vec::from_iter(due.iter().map(|swap| &swap.port));
        let found: Vec<Port> = self.clients.neutron.list_any("id", &ids).await?;
        let own = Vec::from_iter(found.iter().filter(|port| belongs_to(port, pool, &self.clients.cluster_id)));
        detach_from_parents(&self.clients.neutron, &own).await?;
        for swap in due {
            let port = &swap.port;
            if own.iter().all(|it| it.id != *port) {
                if let Some(Port { device_owner, description, .. }) = found.iter().find(|it| it.id == *port) {
                    let why = format!("its owner is {device_owner:?} and its description {description:?}");
                    warn!(%port, "Port {port} leaves pool {key} undeleted, since {why}");
                }
                deleted.push(swap.clone());
                continue;
            }
            match self.clients.neutron.delete_port(port).await {
                Ok(()) => {
                    info!(%port, "Deleted port {port} of pool {key}");
                    deleted.push(swap.clone());
                }
                Err(error) if error.refusal().is_some() && !error.is_outage() => {
                    self.remember(key, |memory| memory.undeletable.insert(port.clone(), Instant::now()));
                    let message = format!("Retired port {port} cannot be deleted. {error} Remove what holds it.");
                    self.clients.events.warn(pool.object_ref(&()), "PortNotDeleted", message, None);
                }
                Err(error) => return Err(error.into()),
            }
        }
        self.swap(pool, &deleted).await?;
        if !deleted.is_empty() {
            self.room_was_made();
        }
        Ok(())
    }

    /// Without OVN, only Neutron can tell that the agent has set a port's firewall up.
    async fn note_active_ports(&self, ledger: &Ledger<'_>) -> Result<bool, PortError> {
        let plugged = ledger.with(Standing::Warming).filter(|(id, port)| ledger.is_acknowledged(id, port));
        let look_up = async |(id, port): (&Id, &PoolPort)| {
            let is_active =
                self.binder.lookups.look_up(id).await.transpose()?.flatten().is_some_and(|found| found.is_active());
            Ok::<_, PortError>(is_active.then(|| port.amended(id, |port| port.active = true)))
        };
        let answers = try_join_all(plugged.map(look_up)).await?;
        self.swap(ledger.pool, &answers.iter().flatten().cloned().collect::<Vec<_>>()).await?;
        Ok(answers.contains(&None))
    }

    /// True if it found any.
    async fn adopt(&self, key: &PoolKey, ledger: &Ledger<'_>) -> Result<bool, PortError> {
        if self.remember(key, |memory| std::mem::replace(&mut memory.is_complete, true)) {
            return Ok(false);
        }
        let pool = ledger.pool;
        let mark = mark_of(ledger.pool, &self.clients.cluster_id);
        let adoption = async {
            let anchor = Anchor::of_pool(&pool.spec);
            let description = anchor.description(&mark);
            let mut filters = vec![("description", &*description)];
            filters.extend(anchor.parent().is_none().then_some(("device_owner", POD_DEVICE_OWNER)));
            let mut ports: Vec<Port> = self.clients.neutron.list(&filters).await?;
            let is_unlisted = |id: &Id| !pool.spec.ports.contains_key(id) && !ledger.is_claimed(id);
            ports.retain(|port| belongs_to(port, pool, &mark.cluster) && is_unlisted(&port.id));
            ports.extend(self.inherit(ledger, &mark).await?);
            // Neutron lists a port before it binds it, and the call that made it may still be at work.
            for port in ports.iter_mut().filter(|port| port.vif_type == "unbound" && anchor.parent().is_none()) {
                *port = self.clients.neutron.bind_port(&port.id, &pool.spec.neutron_host).await?;
            }
            // Nothing is known of their past, so they are checked before any pod gets them.
            self.enlist(pool, &ports, Some(UNKNOWN_NAMESPACE)).await.map(|()| !ports.is_empty())
        };
        let outcome = adoption.await;
        self.remember(key, |memory| match outcome {
            Ok(_) => memory.has_orphans = !memory.is_complete,
            Err(_) => memory.is_complete = false,
        });
        outcome
    }

    async fn grow(&self, key: &PoolKey, pool: &KuryrPortPool, count: usize) -> Result<(), PortError> {
        let mark = mark_of(pool, &self.clients.cluster_id);
        let Some(class) = self.class_served(pool) else { return Ok(()) };
        let wanted = new_port(&class, &self.settings.pods, POOL_PORT_NAME, &mark, &Anchor::of_pool(&pool.spec));
        let growth =
            async { self.enlist(pool, &self.clients.neutron.create_ports(&vec![wanted; count]).await?, None).await };
        let Err(error) = growth.await else {
            let doubled = |small: usize| Some(small * 2).filter(|next| *next < self.pool_settings().batch);
            self.remember(key, |memory| memory.small_batch = memory.small_batch.and_then(doubled));
            info!("Pool {key} has {count} more ports");
            return Ok(());
        };
        if is_lack_of_room(&error) {
            self.ran_short(&class, count, error.reason() == QUOTA_EXCEEDED);
            self.remember(key, |memory| memory.small_batch = Some(1));
            // A bulk create is all or nothing, so there may well be room for fewer.
            if count > 1 {
                self.queue.push(key.clone());
                return Ok(());
            }
        } else {
            // Some of the ports may exist, now or later.
            self.remember(key, |memory| memory.is_complete = false);
            self.binder.unknown_outcomes.add(mark.owner);
        }
        Err(error)
    }

    /// Lists the ports in the pool. One that cannot be plugged is deleted, and is the error.
    async fn enlist(
        &self,
        pool: &KuryrPortPool,
        ports: &[Port],
        last_namespace: Option<&str>,
    ) -> Result<(), PortError> {
        let mut swaps = Vec::new();
        let mut outcome = Ok(());
        let bindings =
            self.binder.bind(&pool.spec.node_name, &Anchor::of_pool(&pool.spec), &Vec::from_iter(ports)).await?;
        for (port, binding) in ports.iter().zip(bindings) {
            match binding {
                Ok(binding) => {
                    self.binder.tag(port).await?;
                    let last_namespace = last_namespace.map(Into::into);
                    let listed = PoolPort {
                        generation: 1,
                        binding,
                        active: false,
                        last_namespace,
                        retire: false,
                        kept_for: None,
                    };
                    swaps.push(Swap { port: port.id.clone(), from_generation: None, to: Some(listed) });
                }
                Err(error) => {
                    self.clients.neutron.delete_port(&port.id).await?;
                    // The next attempt is a trial, and one port will do for that.
                    self.remember(&PoolKey::of(pool), |memory| memory.small_batch = Some(1));
                    outcome = Err(error);
                }
            }
        }
        self.swap(pool, &swaps).await.and(outcome)
    }
}
