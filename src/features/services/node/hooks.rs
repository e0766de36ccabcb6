//! Keeps the kernel's copy of the Service table the same as the planned one.

use std::collections::BTreeSet;
use std::convert::Infallible;
use std::net::IpAddr;
use std::time::Duration;

use tokio::time::{Instant, sleep};
use tracing::{debug, info, warn};

use super::ServiceAgent;
use crate::api::frontend::Change;
use crate::api::udp_flows::StalePeers;
use crate::datapath::bpf::{Hooks, Mounts, Unattached};
use crate::datapath::{Error, udp_sockets};
use crate::features::services::plan::proxy::table::ServiceTable;
use crate::features::services::plan::proxy::udp::{note_change, note_frontend};
use crate::features::services::plan::proxy::view::ClusterView;
use crate::runtime::lock;

/// Loading takes the kernel a while, and what stops it seldom goes away by itself.
const RETRY_INTERVAL: Duration = Duration::from_secs(30);

pub struct HookedTable {
    pub plan: ServiceTable,
    nodes: BTreeSet<IpAddr>,
    mounts: Mounts,
    state: State,
}

enum State {
    /// The hooks of an earlier daemon may be attached, or ours may have a table that we can no longer change.
    Unknown,
    Attached(Box<Hooks>),
    Detached,
    Failed {
        error: String,
        retry_at: Instant,
    },
}

impl HookedTable {
    pub fn new(mounts: Mounts, limit: usize) -> Self {
        Self { plan: ServiceTable::new(limit), nodes: BTreeSet::new(), mounts, state: State::Unknown }
    }

    pub fn hooks(&mut self) -> Option<&mut Hooks> {
        if let State::Attached(hooks) = &mut self.state { Some(hooks) } else { None }
    }

    /// A write fails when a map is full. The hooks are then loaded again, with maps that fit the table.
    fn write(&mut self, write: impl FnOnce(&mut Hooks) -> Result<(), Error>) {
        if let Some(Err(error)) = self.hooks().map(write) {
            debug!("The socket hooks will be loaded again. {error}");
            self.state = State::Unknown;
        }
    }

    pub fn set_nodes(&mut self, nodes: &BTreeSet<IpAddr>) {
        if self.nodes != *nodes {
            let old = std::mem::replace(&mut self.nodes, nodes.clone());
            self.write(|hooks| hooks.set_nodes(&old, nodes));
        }
    }

    /// Returns whether some connected UDP sockets may be stale now.
    pub fn apply(&mut self, changes: &[Change], stale: &mut StalePeers) -> bool {
        self.write(|hooks| changes.iter().try_for_each(|it| hooks.change(&it.key, it.old.as_ref(), it.new.as_ref())));
        if self.hooks().is_some() {
            changes.iter().for_each(|change| note_change(stale, change, &self.nodes));
        }
        *stale != StalePeers::default()
    }

    pub fn beat(&mut self) {
        let mounts = self.mounts.clone();
        self.write(|hooks| hooks.check(&mounts).inspect_err(|error| warn!("{error}")).and_then(|()| hooks.beat()));
    }

    pub fn detach(&mut self) {
        if !matches!(self.state, State::Detached) {
            self.state = State::Detached;
            self.mounts.detach().unwrap_or_else(|error| warn!("The socket hooks of an earlier daemon stay. {error}."));
        }
    }
}

impl ServiceAgent {
    /// Attaches or detaches the hooks, as the view asks. It does nothing if they are as they should be.
    pub(super) async fn attach_hooks(&self, view: &ClusterView) -> Result<(), String> {
        let loaded = {
            let table = &mut *lock(&self.table);
            match &table.state {
                _ if !view.cluster.socket_hooks => {
                    table.detach();
                    return Ok(());
                }
                State::Attached(_) => return Ok(()),
                State::Failed { error, retry_at } if Instant::now() < *retry_at => return Err(error.clone()),
                _ => Unattached::load(&table.mounts, table.plan.iter(), &table.nodes),
            }
        };
        let mounts = self.context.mounts();
        let attached = async {
            let loaded = loaded?;
            self.update_clients().await?;
            loaded.attach(&mounts)
        };
        let attached = attached.await;
        let table = &mut *lock(&self.table);
        match attached {
            Ok(hooks) => {
                info!("The socket hooks are attached, with {} backends", table.plan.size());
                table.state = State::Attached(hooks.into());
                self.stale_peers.send_modify(|stale| {
                    stale.any_backend = true;
                    table.plan.iter().for_each(|(key, _)| note_frontend(stale, key, &table.nodes));
                });
                Ok(())
            }
            Err(Error(error)) => {
                // Hooks that nobody updates would send calls to backends that have left.
                table.detach();
                table.state = State::Failed { error: error.clone(), retry_at: Instant::now() + RETRY_INTERVAL };
                Err(error)
            }
        }
    }

    pub(super) async fn run_udp_reconnects(&self) -> Infallible {
        let mut changes = self.stale_peers.subscribe();
        let mut has_warned = false;
        loop {
            let _ = changes.wait_for(|stale| *stale != StalePeers::default()).await;
            let began = Instant::now();
            if let Err(error) = udp_sockets::reconnect_stale(self.stale_peers.send_replace(StalePeers::default())).await
                && !std::mem::replace(&mut has_warned, true)
            {
                warn!("A connected UDP socket may stay with a backend that has left. {error}. Allow pidfd_getfd.");
            }
            // The search goes through every process of the node, so it must not run all the time.
            sleep(began.elapsed() * 10).await;
        }
    }
}
