//! Plans all policies anew when something has changed, and queues what differs from the last plan.

use std::collections::{BTreeMap, HashMap};
use std::convert::Infallible;
use std::panic::resume_unwind;
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicBool, AtomicU64};
use std::time::Duration;

use futures::{StreamExt, stream};
use ipnet::IpNet;
use tokio::sync::{Notify, watch};
use tokio::task::spawn_blocking;
use tokio::time::{Instant, sleep};

use super::{PolicyReconciler, State};
use crate::api::ObjectKey;
use crate::api::kuryr_port::KuryrPort;
use crate::api::network_policy::NetworkPolicy;
use crate::features::policy::plan::groups::GroupKey;
use crate::features::policy::plan::membership::{Scope, scopes};
use crate::features::policy::plan::quota::Quota;
use crate::features::policy::plan::{Environment, LONGEST_BRIDGE, Plan, Proxy, Snapshot, own_addresses, plan};
use crate::runtime::lock;
use crate::shared::load_balancer::plan::provider::hides_clients;
use crate::shared::topology::plan::projects::Asset;

/// Pods and Services change all the time and seldom change a plan, so rounds for them get a twentieth of our time.
const PAUSE_FACTOR: u32 = 20;
const SHORTEST_PAUSE: Duration = Duration::from_millis(200);

#[derive(Default)]
pub struct Rounds {
    are_scopes_current: AtomicBool,
    urgent: Notify,
    asked: AtomicU64,
    /// The value of `asked` when the last round began.
    done: watch::Sender<u64>,
}

impl Rounds {
    /// A policy or a namespace has changed.
    pub fn rescope(&self) {
        self.are_scopes_current.store(false, Relaxed);
        self.urgent.notify_one();
    }

    /// Returns once the plan reflects all that the caches hold now.
    pub async fn catch_up(&self) {
        let ticket = self.asked.fetch_add(1, Relaxed) + 1;
        self.urgent.notify_one();
        // It fails only when the sender is gone, and we hold that.
        let _ = self.done.subscribe().wait_for(|done| *done >= ticket).await;
    }
}

/// When each edition of a policy was first planned.
type Births = HashMap<(String, Option<i64>), Instant>;

/// All that one round works from. It shares its objects with the caches, and so is cheap to take.
struct Round {
    snapshot: Snapshot,
    /// For the snapshot's `ports`.
    records: Vec<Arc<KuryrPort>>,
    /// `None` until Neutron has been surveyed.
    environment: Option<Environment>,
    needs_scopes: bool,
}

impl Round {
    /// On a thread of its own, since ours must go on renewing the Lease however long this takes.
    async fn run(self) -> (Option<HashMap<String, Scope>>, Option<Plan>) {
        let Self { mut snapshot, records, environment, needs_scopes } = self;
        let work = move || {
            let with_ports = records.iter().filter(|record| !record.status.vifs.is_empty());
            snapshot.ports = with_ports.map(|record| (record.key(), record.status.security_groups.clone())).collect();
            let scopes = needs_scopes.then(|| scopes(&snapshot.policies, &snapshot.namespaces));
            (scopes, environment.map(|environment| plan(&snapshot, &environment)))
        };
        match spawn_blocking(work).await.map_err(|error| error.try_into_panic()) {
            Ok(outcome) => outcome,
            Err(Ok(panic)) => resume_unwind(panic),
            // The runtime is shutting down.
            Err(Err(_)) => (None, None),
        }
    }
}

impl PolicyReconciler<'_> {
    pub(super) async fn run_planner(&self) -> Infallible {
        let mut changes = stream::select_all([
            self.caches.pods.changes().boxed(),
            self.caches.services.changes().boxed(),
            self.caches.endpoint_slices.changes().boxed(),
            self.caches.kuryr_nodes.changes().boxed(),
            self.caches.nodes.changes().boxed(),
            self.caches.kuryr_load_balancers.changes().boxed(),
        ]);
        let mut births = Births::new();
        loop {
            let began = Instant::now();
            let ticket = self.rounds.asked.load(Relaxed);
            self.replan(&mut births).await;
            self.rounds.done.send_replace(ticket);
            let cost = began.elapsed();
            sleep(cost).await;
            let routine = async {
                sleep(SHORTEST_PAUSE.max(cost * PAUSE_FACTOR)).await;
                // A bridge ends with time too, and with changes to ports.
                if !self.plan().is_some_and(|plan| plan.has_bridges()) {
                    changes.next().await;
                }
            };
            tokio::select! {
                () = self.rounds.urgent.notified() => {}
                () = routine, if self.are_enforced() => {}
            }
        }
    }

    async fn replan(&self, births: &mut Births) {
        if !self.are_enforced() {
            let state = &mut *lock(&self.state);
            return state.plan = state.addresses.as_ref().map(|_| Arc::default());
        }
        let round = self.next_round(&mut lock(&self.state), births);
        let (scopes, plan) = round.run().await;
        let state = &mut *lock(&self.state);
        if let Some(new) = scopes {
            let changed =
                new.iter().filter(|(name, scope)| !state.scopes.get(*name).is_some_and(|old| old.is_like(scope)));
            changed.for_each(|(name, _)| self.wakeups.wake_pods_in(self.caches, name));
            state.scopes = new;
        }
        if let Some(plan) = plan {
            self.adopt_plan(state, plan);
        }
    }

    fn next_round(&self, state: &mut State, births: &mut Births) -> Round {
        let policies = self.policies.all();
        let needs_scopes = !self.rounds.are_scopes_current.swap(true, Relaxed);
        self.follow_site(state);
        state.choices.retain(|pod, _| self.caches.pods.get(pod).is_some());
        let mut snapshot =
            Snapshot { ages: ages(&policies, births), namespaces: self.caches.namespaces.all(), ..Snapshot::default() };
        if !policies.is_empty() {
            (snapshot.pods, snapshot.services) = (self.caches.pods.all(), self.caches.services.all());
            (snapshot.slices, snapshot.chosen) = (self.caches.endpoint_slices.all(), self.recorded_choices());
        }
        // The lead makes groups, and knows of another controller's pods only by their records.
        if !state.group_state.is_hearsay() {
            snapshot.chosen.extend(state.choices.clone());
        }
        let mut records = Vec::new();
        if !snapshot.ages.is_empty() {
            (records, snapshot.existing) = (self.caches.kuryr_ports.all(), state.group_state.keys_by_id().clone());
        }
        let usual = snapshot.chosen.values().flatten().chain(&state.usual.configured);
        if state.addresses.is_some() && !state.usual.are_listed(usual) {
            self.survey_needed.notify_one();
        }
        Round {
            environment: self.environment(state, &policies),
            snapshot: Snapshot { policies, ..snapshot },
            records,
            needs_scopes,
        }
    }

    fn environment(&self, state: &State, policies: &[Arc<NetworkPolicy>]) -> Option<Environment> {
        let addresses = state.addresses.as_ref().filter(|_| state.usual.are_listed(&state.usual.configured))?;
        let nodes = self.caches.kuryr_nodes.all();
        let balancers = self.caches.kuryr_load_balancers.all();
        let settings = &self.settings.services;
        let mut own = BTreeMap::<_, Vec<IpNet>>::new();
        own.extend(
            self.caches.nodes.all().iter().map(|it| (it.key().name, own_addresses(it, &addresses.node_subnets))),
        );
        for node in &nodes {
            let subnets = node.spec.node_interface.iter().flat_map(|node_interface| &node_interface.subnets);
            own.entry(node.name().into()).or_default().extend(subnets.map(|subnet| IpNet::from(subnet.address)));
        }
        let site = self.topology.site();
        let is_elsewhere = |namespace: &&str| {
            self.topology
                .project_of(self.caches, Asset::Group, namespace)
                .is_ok_and(|it| it.is_some_and(|it| it != site.project))
        };
        let exempt = policies.iter().map(|policy| policy.namespace()).filter(is_elsewhere).map(Into::into).collect();
        let subnets = || {
            nodes.iter().flat_map(|node| &node.spec.node_interface).flat_map(|node_interface| &node_interface.subnets)
        };
        // Listeners guard their members only while we keep them up.
        let has_proxy = settings.enabled && balancers.iter().any(|record| hides_clients(&record.spec.provider));
        Some(Environment {
            families: site.families(),
            nodes: own,
            forwarders: subnets().map(|subnet| subnet.forwarding_address.into()).collect(),
            cluster_ips: addresses.cluster_ips.clone(),
            relays: balancers.iter().flat_map(|record| &record.spec.relays).cloned().collect(),
            proxy: has_proxy.then(|| match settings.balancers.members_on_own_subnet {
                true => Proxy::Unknown,
                false => Proxy::From(addresses.balancers.clone()),
            }),
            has_kube_proxy: nodes.iter().any(|node| node.uses_kube_proxy()),
            usual: state.usual.clone(),
            quota: Quota { exempt, ..state.quota.clone() },
        })
    }

    fn adopt_plan(&self, state: &mut State, mut new: Plan) {
        let old = state.plan.take().unwrap_or_else(|| {
            // Without a plan every class counted as one that a pod could have.
            self.wakeups.classes_changed.notify_one();
            Arc::default()
        });
        let mut changed = Vec::new();
        for (key, group) in &mut new.groups {
            match old.groups.get(key) {
                // The stock knows a plan by its address.
                Some(same) if same == group => *group = same.clone(),
                _ => changed.push(key.clone()),
            }
        }
        for (key, group) in old.groups.iter().filter(|(key, _)| !new.groups.contains_key(key)) {
            self.group_queue.push(key.clone());
            self.wakeups.classes_changed.notify_one();
            if key.is_bridge() {
                group.namespace.iter().for_each(|namespace| self.wakeups.wake_pods_in(self.caches, namespace));
            }
        }
        if !state.group_state.is_hearsay() {
            let is_unready = |key: &GroupKey| state.group_state.progress(key, &new).is_none_or(|it| !it.is_whole);
            let moved = new.groups.keys().filter(|key| new.need(key) != old.need(key) && is_unready(key));
            moved.for_each(|key| self.group_queue.push(key.clone()));
        }
        // A pod may be waiting for a group that nobody waits for any more, or may lack one that is planned only now.
        let has_moved =
            |key: &GroupKey| new.demands.get(key).map(|it| it.need) != old.demands.get(key).map(|it| it.need);
        let concerned = state.waiting.extract_if(|_, groups| groups.iter().any(has_moved));
        concerned.for_each(|(pod, _)| self.wakeups.pods.push(pod));
        let replanned = new.policies.iter().filter(|(key, planned)| old.policies.get(key) != Some(planned));
        replanned.for_each(|(key, _)| self.record_queue.push(key.clone()));
        let services = new.guards.keys().chain(old.guards.keys());
        services
            .filter(|key| new.guards.get(key) != old.guards.get(key))
            .for_each(|key| self.wakeups.services.push(key.clone()));
        if new.guards != old.guards || (new.trusts_balancers && new.policies != old.policies) {
            self.wakeups.guards_changed.notify_one();
        }
        state.plan = Some(Arc::new(new));
        for key in changed {
            if state.group_state.is_hearsay() { self.believe(state, &key) } else { self.group_queue.push(key) }
        }
    }
}

/// Of the policies that are young enough for a bridge.
fn ages(policies: &[Arc<NetworkPolicy>], births: &mut Births) -> HashMap<ObjectKey, Duration> {
    let before = std::mem::take(births);
    let mut ages = HashMap::new();
    for policy in policies {
        let birth = before.get(&policy.edition()).copied().unwrap_or_else(Instant::now);
        births.insert(policy.edition(), birth);
        if birth.elapsed() < LONGEST_BRIDGE {
            ages.insert(policy.key(), birth.elapsed());
        }
    }
    ages
}

#[cfg(test)]
mod tests {
    use futures::FutureExt;

    use super::*;

    #[test]
    fn a_round_is_not_worked_out_on_the_thread_that_asks_for_it() {
        let runtime = tokio::runtime::Builder::new_current_thread().max_blocking_threads(1).build().unwrap();
        runtime.block_on(async {
            let (release, released) = std::sync::mpsc::channel::<()>();
            let only_other_thread = spawn_blocking(move || released.recv());
            let environment = Some(Environment::default());
            let round = Round { snapshot: Snapshot::default(), records: Vec::new(), environment, needs_scopes: true };
            let mut run = Box::pin(round.run());
            assert!(run.as_mut().now_or_never().is_none());
            release.send(()).unwrap();
            only_other_thread.await.unwrap().unwrap();
            assert!(matches!(run.await, (Some(_), Some(_))));
        });
    }
}
