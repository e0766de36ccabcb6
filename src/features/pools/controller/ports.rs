//! The calls to Neutron with which a pool's jobs create, adopt and delete ports.

use crate::api::Object;
use futures::future::try_join_all;
use tokio::time::Instant;
use tracing::{info, warn};

use super::{PoolKey, PoolManager};
use crate::api::Id;
use crate::api::event::QUOTA_EXCEEDED;
use crate::api::findings::counted;
use crate::api::kuryr_port_pool::{KuryrPortPool, PoolPort, PoolPortChange, UNKNOWN_NAMESPACE};
use crate::api::neutron::{POD_DEVICE_OWNER, POOL_PORT_NAME, Port};
use crate::features::pools::plan::inspection::{belongs_to, mark_of};
use crate::features::pools::plan::port_state::{PoolView, PortState, retire};
use crate::shared::ports::controller::error::{PortError, is_out_of_capacity};
use crate::shared::ports::controller::parent_ports::detach_from_parents;
use crate::shared::ports::plan::pod_network::{BindingTarget, new_port};

/// Neutron deletes ports one at a time, and a waiting pod that needs their room learns of it only when the job ends.
const DELETIONS_PER_JOB: usize = 5;

impl PoolManager<'_> {
    pub(super) async fn check_for_waiting_pods(&self, view: &PoolView<'_>) -> Result<(), PortError> {
        match self.check_ports(&[view], |_, _, state| state == PortState::Unchecked).await {
            // If Neutron refuses the check, these ports can never be cleared, so they must make way for new ones.
            Err(PortError::OpenStack(error)) if error.is_lasting_refusal() => {
                warn!("Retiring the used ports of pool {}, which cannot be checked. {error}", view.pool.name());
                let unchecked = view.in_state(PortState::Unchecked).map(|(id, port)| retire(id, port));
                self.apply_changes(view.pool, &unchecked.collect::<Vec<_>>()).await
            }
            outcome => outcome,
        }
    }

    /// Deletes retired ports. If Neutron refuses to delete one, such as a trunk's parent, it is retried later and does
    /// not block the others.
    pub(super) async fn delete_retired(
        &self,
        key: &PoolKey,
        pool: &KuryrPortPool,
        retired: &[PoolPortChange],
    ) -> Result<(), PortError> {
        let due = &retired[..retired.len().min(DELETIONS_PER_JOB)];
        let mut deleted = Vec::new();
        let ids = Vec::from_iter(due.iter().map(|change| &change.port));
        let found: Vec<Port> = self.clients.neutron.list_any("id", &ids).await?;
        let own = Vec::from_iter(found.iter().filter(|port| belongs_to(port, pool, &self.clients.cluster_id)));
        detach_from_parents(&self.clients.neutron, &own).await?;
        for change in due {
            let port = &change.port;
            if own.iter().all(|it| it.id != *port) {
                if let Some(Port { device_owner, description, .. }) = found.iter().find(|it| it.id == *port) {
                    let why = format!("its owner is {device_owner:?} and its description {description:?}");
                    warn!(%port, "Port {port} leaves pool {key} undeleted, since {why}");
                }
                deleted.push(change.clone());
                continue;
            }
            match self.clients.neutron.delete_port(port).await {
                Ok(()) => {
                    info!(%port, "Deleted port {port} of pool {key}");
                    deleted.push(change.clone());
                }
                Err(error) if error.is_lasting_refusal() => {
                    self.with_state(key, |state| state.undeletable.insert(port.clone(), Instant::now()));
                    let message = format!("Retired port {port} cannot be deleted. {error} Remove what holds it.");
                    self.clients.events.warn(pool.reference(), "PortNotDeleted", message, None);
                }
                Err(error) => return Err(error.into()),
            }
        }
        self.apply_changes(pool, &deleted).await?;
        if !deleted.is_empty() {
            self.capacity_freed();
        }
        Ok(())
    }

    /// Marks the plugged ports that have become ACTIVE, and returns whether all have. Without OVN, only that status
    /// shows that the agent has set up a port's firewall.
    pub(super) async fn mark_active_ports(&self, view: &PoolView<'_>) -> Result<bool, PortError> {
        let plugged = view.in_state(PortState::Warming).filter(|(id, port)| view.is_acknowledged(id, port));
        let look_up = async |(id, port): (&Id, &PoolPort)| {
            let is_active =
                self.binder.lookups.look_up(id).await.transpose()?.flatten().is_some_and(|found| found.is_active());
            Ok::<_, PortError>(is_active.then(|| port.amended(id, |port| port.active = true)))
        };
        let answers = try_join_all(plugged.map(look_up)).await?;
        self.apply_changes(view.pool, &answers.iter().flatten().cloned().collect::<Vec<_>>()).await?;
        Ok(!answers.contains(&None))
    }

    /// Adds the ports that Neutron has for this pool but the pool does not list, including those of the Python Kuryr.
    pub(super) async fn adopt(&self, key: &PoolKey, view: &PoolView<'_>) -> Result<(), PortError> {
        // This is set first, so that a doubt which arises during the search leads to another search.
        self.with_state(key, |state| state.jobs.lists_all_ports = true);
        let pool = view.pool;
        let mark = mark_of(view.pool, &self.clients.cluster_id);
        let adoption = async {
            let binding_target = BindingTarget::of_pool(&pool.spec);
            let description = binding_target.description(&mark);
            let mut filters = vec![("description", &*description)];
            filters.extend(binding_target.parent().is_none().then_some(("device_owner", POD_DEVICE_OWNER)));
            let mut ports: Vec<Port> = self.clients.neutron.list(&filters).await?;
            let is_unlisted = |id: &Id| !pool.spec.ports.contains_key(id) && !view.is_claimed(id);
            ports.retain(|port| belongs_to(port, pool, &mark.cluster) && is_unlisted(&port.id));
            ports.extend(self.inherit(view, &mark).await?);
            // Neutron lists a port before it has bound it, and the call that created the port may still be running.
            for port in ports.iter_mut().filter(|port| port.vif_type == "unbound" && binding_target.parent().is_none())
            {
                *port = self.clients.neutron.bind_port(&port.id, &pool.spec.neutron_host).await?;
            }
            // The history of these ports is unknown, so they are checked before any pod gets them.
            self.add_to_pool(pool, &ports, Some(UNKNOWN_NAMESPACE)).await
        };
        let outcome = adoption.await;
        self.with_state(key, |state| match outcome {
            Ok(()) => state.jobs.has_orphans = !state.jobs.lists_all_ports,
            Err(_) => state.jobs.doubt_list(),
        });
        outcome
    }

    pub(super) async fn grow(&self, key: &PoolKey, pool: &KuryrPortPool, count: usize) -> Result<(), PortError> {
        let mark = mark_of(pool, &self.clients.cluster_id);
        let Some(class) = self.served_class(pool) else { return Ok(()) };
        let wanted = new_port(&class, &self.settings.pods, POOL_PORT_NAME, &mark, &BindingTarget::of_pool(&pool.spec));
        let (ports, creation) = self.binder.create_ports(&vec![wanted; count]).await;
        let listing = if ports.is_empty() { Ok(()) } else { self.add_to_pool(pool, &ports, None).await };
        let Err(error) = listing.and(creation.map_err(Into::into)) else {
            let doubled = |small: usize| Some(small * 2).filter(|next| *next < self.pool_settings().batch);
            self.with_state(key, |state| state.jobs.reduced_batch = state.jobs.reduced_batch.and_then(doubled));
            info!("Pool {key} has grown by {}", counted(count, "port"));
            return Ok(());
        };
        if is_out_of_capacity(&error) {
            // The ports that came before the refusal were created one by one, so there is no room for even one more.
            let refused = if ports.is_empty() { count } else { 1 };
            self.lower_capacity(&class, refused, error.reason() == QUOTA_EXCEEDED);
            self.with_state(key, |state| state.jobs.reduced_batch = Some(1));
            // A bulk create is all or nothing, so there may still be room for fewer ports.
            if count > 1 {
                return Ok(());
            }
        } else {
            // The outcome is unknown: some of the ports may exist, or may appear later.
            self.with_state(key, |state| state.jobs.doubt_list());
            self.binder.unknown_outcomes.add(mark.owner);
        }
        Err(error)
    }

    /// Binds the ports and lists them in the pool. A port that cannot be bound is deleted, and its error is returned.
    async fn add_to_pool(
        &self,
        pool: &KuryrPortPool,
        ports: &[Port],
        last_namespace: Option<&str>,
    ) -> Result<(), PortError> {
        let mut changes = Vec::new();
        let mut outcome = Ok(());
        let bindings =
            self.binder.bind(&pool.spec.node_name, &BindingTarget::of_pool(&pool.spec), &Vec::from_iter(ports)).await?;
        for (port, binding) in ports.iter().zip(bindings) {
            match binding {
                Ok(binding) => {
                    self.binder.tag(port).await?;
                    let listed = PoolPort::new(binding, last_namespace.map(Into::into));
                    changes.push(PoolPortChange { port: port.id.clone(), from_generation: None, to: Some(listed) });
                }
                Err(error) => {
                    self.clients.neutron.delete_port(&port.id).await?;
                    // One port is enough to find out whether binding works again.
                    self.with_state(&PoolKey::of(pool), |state| state.jobs.reduced_batch = Some(1));
                    outcome = Err(error);
                }
            }
        }
        self.apply_changes(pool, &changes).await.and(outcome)
    }
}
