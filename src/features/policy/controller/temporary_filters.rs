//! Writes a temporary filter into the KuryrPort of each pod that is more open than its policies allow, and removes it
//! when the pod's security groups have caught up. It never waits for Neutron, or for a pod's pass, which does.

use std::collections::{HashMap, HashSet};
use std::convert::Infallible;
use std::net::IpAddr;
use std::sync::{Arc, Mutex};
use std::time::Duration;

use futures::{StreamExt, stream};
use kube::api::Patch;
use serde_json::json;
use tokio::sync::Notify;
use tokio::time::{Instant, sleep};
use tracing::debug;

use super::{PolicyReconciler, State};
use crate::api::ObjectKey;
use crate::api::kuryr_port::KuryrPort;
use crate::api::membership::Shard;
use crate::api::plug::Plug;
use crate::api::pod::Pod;
use crate::api::temporary_filter::TemporaryFilter;
use crate::features::policy::plan::Snapshot;
use crate::features::policy::plan::groups::GroupKey;
use crate::features::policy::plan::membership::Membership;
use crate::features::policy::plan::temporary_filters::FilterPlanner;
use crate::runtime::lock;

/// How long a filter stays after Neutron has accepted the change, because nothing reports when that reaches the node.
const GRACE_PERIOD: Duration = Duration::from_secs(5);
/// How often the pods with a filter are checked if nothing has changed.
const CHECK_INTERVAL: Duration = Duration::from_secs(1);
/// A round is followed by a pause this many times as long as its planning took.
const PAUSE_FACTOR: u32 = 5;
const MAX_CONCURRENT_WRITES: usize = 8;

/// The pods that may need a filter because they or their policies have changed.
#[derive(Default)]
pub struct FilterQueue {
    pods: Mutex<HashSet<ObjectKey>>,
    has_work: Notify,
}

impl FilterQueue {
    pub fn extend(&self, pods: impl IntoIterator<Item = ObjectKey>) {
        lock(&self.pods).extend(pods);
        self.has_work.notify_one();
    }
}

/// The pods that have a filter or may need one, each with the last time at which it was too open.
type Tracked = HashMap<ObjectKey, Option<Instant>>;

enum FilterNeed {
    None,
    /// This controller cannot tell yet, or the pod belongs to another controller.
    Unknown,
    For(Membership),
}

impl PolicyReconciler<'_> {
    pub fn pod_changed(&self, pod: &Pod) {
        if lock(&self.state).scopes.get(pod.namespace()).is_some_and(|scope| scope.selects(pod)) {
            self.filter_queue.extend([pod.key()]);
        }
    }

    pub fn kuryr_port_changed(&self, kuryr_port: &KuryrPort) {
        if kuryr_port.spec.temporary_filter.is_some() {
            self.filter_queue.extend([kuryr_port.key()]);
        }
    }

    pub(super) async fn run_temporary_filters(&self) -> Infallible {
        // A filter must admit a new peer before that pod has started, and its pool or its KuryrPort is the first to
        // have its address.
        let addresses = stream::select(self.caches.pools.changes(), self.caches.kuryr_ports.changes());
        let mut changes = stream::select(self.caches.pods.changes(), addresses).boxed();
        let mut tracked = Tracked::new();
        loop {
            tokio::select! {
                biased;
                () = self.filter_queue.has_work.notified() => {}
                _ = changes.next(), if !tracked.is_empty() => {}
                () = sleep(CHECK_INTERVAL), if !tracked.is_empty() => {}
            }
            let began = Instant::now();
            for pod in std::mem::take(&mut *lock(&self.filter_queue.pods)) {
                tracked.entry(pod).or_default();
            }
            let outdated = self.outdated_filters(&mut tracked);
            let pause = sleep(began.elapsed() * PAUSE_FACTOR);
            let writes = stream::iter(outdated).for_each_concurrent(MAX_CONCURRENT_WRITES, |(kuryr_port, filter)| {
                self.write_filter(kuryr_port, filter)
            });
            tokio::join!(pause, writes);
        }
    }

    /// Returns the KuryrPorts whose filter must change, and stops tracking the pods that neither have nor need one.
    fn outdated_filters(&self, tracked: &mut Tracked) -> Vec<(Arc<KuryrPort>, Option<TemporaryFilter>)> {
        let state = &mut *lock(&self.state);
        let mut outdated = Vec::new();
        let mut needing = Vec::new();
        tracked.retain(|key, last_too_open| {
            let Some(kuryr_port) = self.caches.kuryr_ports.get(key) else { return false };
            let has_filter = kuryr_port.spec.temporary_filter.is_some();
            match self.filter_need(state, &kuryr_port, last_too_open) {
                FilterNeed::None if has_filter => outdated.push((kuryr_port, None)),
                FilterNeed::None => return false,
                FilterNeed::Unknown => return has_filter || self.shards.owns(shard_of(&kuryr_port)),
                FilterNeed::For(membership) => needing.push((kuryr_port, membership)),
            }
            true
        });
        let Some(plan) = state.plan.as_ref().filter(|_| !needing.is_empty()) else { return outdated };
        let (pods, namespaces) = (self.caches.pods.all(), self.caches.namespaces.all());
        let snapshot = Snapshot { pods, namespaces, ..Snapshot::default() };
        let addresses_of = |pod: &Pod| {
            let kuryr_port = self.caches.kuryr_ports.get(&pod.key()).filter(|it| it.is_for(pod));
            let vifs = kuryr_port.iter().flat_map(|it| it.readable_vifs());
            vifs.flat_map(|(_, vif)| vif.addresses()).map(|address| address.addr()).collect()
        };
        let mut planner = FilterPlanner::new(plan, &snapshot, addresses_of, self.idle_ports_by_peer_group(state));
        let wanted = needing.into_iter().map(|(kuryr_port, membership)| (kuryr_port, planner.filter(&membership)));
        outdated.extend(wanted.filter(|(it, filter)| it.spec.temporary_filter.as_deref() != filter.as_ref()));
        outdated
    }

    /// Returns the addresses of the pooled ports that are in a peer group, and that no KuryrPort names.
    fn idle_ports_by_peer_group(&self, state: &State) -> HashMap<GroupKey, Vec<IpAddr>> {
        let mut by_group = HashMap::<_, Vec<_>>::new();
        for pool in self.caches.pools.all() {
            let groups = pool.spec.network.iter().flat_map(|class| &class.security_groups);
            for key in groups.filter_map(|id| state.group_state.key_of(id)).filter(|key| key.is_peer_group()) {
                let kuryr_ports = self.caches.kuryr_ports.by_index(&pool.spec.node_name);
                let named: HashSet<_> = kuryr_ports.iter().flat_map(|kuryr_port| kuryr_port.ports()).collect();
                let idle = pool.spec.ports.iter().filter(|(id, port)| !port.retire && !named.contains(id));
                by_group.entry(key.clone()).or_default().extend(idle.flat_map(|(_, port)| &port.binding.addresses));
            }
        }
        by_group
    }

    fn filter_need(
        &self,
        state: &mut State,
        kuryr_port: &KuryrPort,
        last_too_open: &mut Option<Instant>,
    ) -> FilterNeed {
        if !self.shards.owns(shard_of(kuryr_port)) {
            return FilterNeed::Unknown;
        }
        let class = &kuryr_port.pod_options().class;
        // Where security groups have no effect, a filter would refuse calls that work again once it is gone.
        let has_groups = !class.unfiltered
            && kuryr_port.primary_vif().is_ok_and(|vif| vif.is_some_and(|vif| vif.plug != (Plug::Macvlan {})));
        let pod = self.caches.pods.get(&kuryr_port.key()).filter(|pod| kuryr_port.is_for(pod) && !pod.is_finished());
        let Some(pod) = pod.filter(|_| has_groups && self.are_enforced() && state.inherited.is_empty()) else {
            return FilterNeed::None;
        };
        // This needs no plan, so deleting a policy lifts its filter even while the groups cannot be listed.
        if state.scopes.get(pod.namespace()).is_some_and(|scope| !scope.selects(&pod)) {
            return FilterNeed::None;
        }
        let knows_groups = self.settings.all_active || !state.group_state.is_from_reports();
        let membership = self.membership(state, &pod, class.groups.as_deref());
        let Some((membership, plan)) = membership.zip(state.plan.as_ref()).filter(|_| knows_groups) else {
            return FilterNeed::Unknown;
        };
        // A filter that another controller has written gets a whole grace period.
        let is_inherited = last_too_open.is_none() && kuryr_port.spec.temporary_filter.is_some();
        let present = kuryr_port.status.security_groups.as_deref();
        if is_inherited || state.group_state.may_be_too_open(&membership, plan, present) {
            *last_too_open = Some(Instant::now());
        }
        match last_too_open {
            Some(last) if last.elapsed() < GRACE_PERIOD => FilterNeed::For(membership),
            _ => FilterNeed::None,
        }
    }

    /// The patch names no resource version, because the pod's pass writes other fields at the same time.
    async fn write_filter(&self, kuryr_port: Arc<KuryrPort>, filter: Option<TemporaryFilter>) {
        let object = kuryr_port.key();
        let patch = json!({"metadata": {"uid": kuryr_port.metadata.uid()}, "spec": {"temporaryFilter": filter}});
        let write = self.clients.kubernetes.patch::<KuryrPort>(&object, Patch::Merge(patch));
        match self.shards.while_owning(shard_of(&kuryr_port), write).await {
            Some(Ok(written)) => self.caches.kuryr_ports.catch_up_with(&written).await,
            Some(Err(error)) => debug!(%object, "The temporary filter of pod {object} is not written yet. {error}"),
            None => {}
        }
    }
}

fn shard_of(kuryr_port: &KuryrPort) -> Shard {
    Shard::of_node(&kuryr_port.spec.pod_node_name)
}
