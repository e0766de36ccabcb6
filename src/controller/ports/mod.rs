//! Gives each pod and each node a Neutron port, keeps its groups, and takes it back. Nothing else makes theirs.

mod activate;
mod choices;
mod class;
mod drift;
mod drivers;
mod members;
mod nested_uplinks;
mod pools;
mod provide;
mod regroup;
mod release;
mod strays;
mod trouble;
mod uplinks;
mod waiting;
mod wishes;

use std::collections::{BTreeMap, BTreeSet, HashMap};
use std::convert::Infallible;
use std::sync::Mutex;
use std::time::Duration;

use kube::Resource;
use kube::api::Patch;
use serde_json::json;
use tokio::time::Instant;
use tokio_util::sync::CancellationToken;
use tracing::debug;

use self::activate::{Lookups, Wait};
use self::drivers::Parents;
use self::members::Members;
use self::pools::{PoolKey, Pools};
use self::strays::Strays;
use self::trouble::Trouble;
use self::waiting::Arrivals;
use super::Context;
use super::networks::Networks;
use super::policies::Policies;
use super::queue::{Outcome, Queue};
use crate::model::ObjectKey;
use crate::model::kuryr_node::KuryrNode;
use crate::model::kuryr_port::{KuryrPort, KuryrPortStatus};
use crate::model::pod::{INHERITED_FINALIZER, Pod};
use crate::model::pod_network::PodNetwork;
use crate::model::roster::Share;

use self::choices::{Catalog, Claims};
use crate::plan::pod::{Step, missing_annotations, next_step};
use crate::runtime::lock;

/// kubelet makes a new mirror pod at its next sync, which is at most 90 s away.
const MIRROR_PATIENCE: Duration = Duration::from_secs(120);

pub struct Ports<'a> {
    context: &'a Context,
    networks: &'a Networks<'a>,
    policies: &'a Policies<'a>,
    queue: &'a Queue<ObjectKey>,
    pools: Pools,
    parents: Parents,
    catalog: Catalog,
    claims: Claims,
    lookups: Lookups,
    strays: Strays,
    members: Members,
    arrivals: Arrivals,
    /// Losing what follows, in a restart, only makes a wait longer.
    activating: Mutex<HashMap<ObjectKey, Wait>>,
    mirror_gone_since: Mutex<HashMap<ObjectKey, Instant>>,
    short_of_room: Mutex<BTreeSet<ObjectKey>>,
    /// Those whose ports wait for their next pods.
    idle_ordinals: Mutex<BTreeSet<ObjectKey>>,
    /// Pods whose ports may have other groups than their records say.
    regrouped_by_others: Mutex<BTreeSet<ObjectKey>>,
}

impl<'a> Ports<'a> {
    pub fn new(context: &'a Context, networks: &'a Networks<'a>, policies: &'a Policies<'a>) -> Self {
        Self {
            context,
            networks,
            policies,
            queue: &context.pod_queue,
            pools: Pools::default(),
            parents: Parents::default(),
            catalog: Catalog::default(),
            claims: Claims::default(),
            idle_ordinals: Mutex::default(),
            lookups: Lookups::default(),
            strays: Strays::default(),
            members: Members::default(),
            arrivals: Arrivals::default(),
            activating: Mutex::default(),
            mirror_gone_since: Mutex::default(),
            short_of_room: Mutex::default(),
            regrouped_by_others: Mutex::default(),
        }
    }

    pub fn pod_changed(&self, pod: &Pod) {
        self.queue.push(pod.key());
    }

    pub fn record_changed(&self, record: &KuryrPort) {
        // Another controller has begun to change the port's groups, and the policies' records must show it if that
        // fails.
        if self.context.settings.all_active && record.status.security_groups.is_none() && !record.status.vifs.is_empty()
        {
            self.policies.review(&record.key().namespace);
        }
        self.queue.push(record.key());
        let pools = self.context.pools.in_group(&record.spec.pod_node_name);
        pools.iter().for_each(|pool| self.pools.queue.push(PoolKey::of(pool)));
    }

    /// A node that reports a new host name may be what its waiting pods lack.
    pub fn node_changed(&self, node: &KuryrNode) {
        let name = ObjectKey::of(&node.metadata).name;
        self.context.port_records.in_group(&name).iter().for_each(|record| self.queue.push(record.key()));
        self.review_pools_of(&name);
    }

    /// Records can outlast their namespace, and then give up what they have held.
    pub fn namespace_changed(&self, name: &str) {
        if !self.has_namespace(name) {
            let balancers = self.context.balancer_records.all();
            let left = balancers.iter().filter(|record| record.metadata.namespace.as_deref() == Some(name));
            left.for_each(|record| self.balancer_changed(record));
            self.context.classes_changed.notify_one();
        }
    }

    fn has_namespace(&self, name: &str) -> bool {
        self.context.namespaces.get(&ObjectKey::cluster_wide(name)).is_some()
    }

    /// We have gained these, or given them up.
    pub fn shares_moved(&self, moved: &BTreeSet<Share>) {
        let (pods, records) = (self.context.pods.all(), self.context.port_records.all());
        let keys = BTreeSet::from_iter(pods.iter().map(|it| it.key()).chain(records.iter().map(|it| it.key())));
        let has_moved = |key: &ObjectKey| self.share_of(key).is_some_and(|share| moved.contains(&share));
        keys.into_iter().filter(has_moved).for_each(|key| self.queue.defer(key));
        self.pools_moved(moved);
    }

    /// A record stays with its node when a namesake of its pod has come to another.
    fn share_of(&self, key: &ObjectKey) -> Option<Share> {
        let of_record = self.context.port_records.get(key).map(|record| Share::of_node(&record.spec.pod_node_name));
        of_record.or_else(|| self.context.pods.get(key).map(|pod| Share::of_node(&pod.spec.node_name)))
    }

    pub async fn work(&self, stopping: &CancellationToken) {
        let pools = self.pools.queue.work("pools", stopping, |pool| self.keep_pool(pool));
        tokio::join!(self.queue.work("pods", stopping, |pod| self.keep_pod(pod)), pools);
    }

    /// The work that belongs to no single pod.
    pub async fn tend(&self) -> Infallible {
        tokio::select! {
            never = self.context.shares.as_lead(self.keep_uplinks()) => never,
            never = self.lookups.serve(&self.context.neutron) => never,
            never = self.keep_telling_of_parents() => never,
            never = self.keep_vigil() => never,
            never = self.keep_deleting_former_members() => never,
            never = self.keep_explaining_waits() => never,
            never = self.keep_following_the_router() => never,
            never = self.keep_watching_idle_ordinals() => never,
            never = self.tend_pools() => never,
        }
    }

    async fn keep_pod(&self, key: ObjectKey) -> Outcome {
        if let Some(share) = self.share_of(&key)
            && let Some(outcome) = self.context.shares.within(share, Box::pin(self.reconcile(key.clone()))).await
        {
            return outcome;
        }
        self.forget_other_steps(&key, &Step::Nothing);
        self.arrivals.follow(&key, &Step::Nothing);
        Outcome::Done
    }

    async fn reconcile(&self, key: ObjectKey) -> Outcome {
        let (pod, record) = (self.context.pods.get(&key), self.context.port_records.get(&key));
        let (pod, record) = (pod.as_deref(), record.as_deref());
        let step = next_step(pod, record);
        self.forget_other_steps(&key, &step);
        self.arrivals.follow(&key, &step);
        // Side by side, so that a Neutron that hangs does not hold up the pod's own metadata.
        let (stepped, tidied) = tokio::join!(self.take(&key, step), self.update_pod(pod, record));
        match stepped.and_then(|outcome| tidied.map(|()| outcome)) {
            Ok(outcome) => outcome,
            Err(trouble) => {
                self.report(key, pod, record, &trouble);
                Outcome::Failed
            }
        }
    }

    async fn take(&self, key: &ObjectKey, step: Step<'_>) -> Result<Outcome, Trouble> {
        step.holder().into_iter().for_each(|(pod, record)| self.warn_of_policies(pod, record));
        // First, so that no other trouble keeps a policy from a pod. The record's change brings the next pass.
        if let Some((pod, record)) = step.holder()
            && self.regroup(pod, record).await.inspect_err(|_| self.policies.review(pod.namespace()))?
        {
            return Ok(Outcome::Done);
        }
        match step {
            Step::Nothing | Step::Keep(..) => {}
            Step::Record(pod) => return self.place(pod, None).await,
            Step::Provide(pod, record) => return self.place(pod, Some(record)).await,
            Step::Pooled(pod, record) => return self.follow_claim(pod, record).await,
            Step::Activate(pod, record, vif) => return self.activate(pod, record, vif).await,
            Step::Release(record) => return self.release(record).await,
            Step::AwaitMirror(record) => {
                let gone_for = lock(&self.mirror_gone_since).entry(key.clone()).or_insert_with(Instant::now).elapsed();
                return match MIRROR_PATIENCE.checked_sub(gone_for) {
                    Some(rest) => Ok(Outcome::AgainIn(rest)),
                    None => self.release(record).await,
                };
            }
            Step::Unusable(_, reason) => return Err(Trouble::UnusableRecord(reason.into())),
        }
        Ok(Outcome::Done)
    }

    fn forget_other_steps(&self, key: &ObjectKey, step: &Step<'_>) {
        lock(&self.short_of_room).remove(key);
        if !matches!(step, Step::Record(_) | Step::Provide(..)) {
            self.withdraw(key, None);
        }
        if step.holder().is_none() {
            lock(&self.regrouped_by_others).remove(key);
        }
        if !matches!(step, Step::Activate(..)) {
            lock(&self.activating).remove(key);
        }
        if !matches!(step, Step::AwaitMirror(_)) {
            lock(&self.mirror_gone_since).remove(key);
        }
    }

    async fn update_pod(&self, pod: Option<&Pod>, record: Option<&KuryrPort>) -> Result<(), Trouble> {
        let Some(pod) = pod else { return Ok(()) };
        let annotations = missing_annotations(pod, record);
        if annotations.is_empty() && !pod.has_inherited_finalizer() {
            return Ok(());
        }
        // The UID keeps the patch off a namesake. A resource version would clash with kubelet's status updates.
        let mut metadata = json!({"uid": pod.uid()});
        if !annotations.is_empty() {
            metadata["annotations"] = json!(annotations);
        }
        if pod.has_inherited_finalizer() {
            metadata["$deleteFromPrimitiveList/finalizers"] = json!([INHERITED_FINALIZER]);
        }
        let written = self.context.cluster.patch(&pod.key(), Patch::Strategic(json!({"metadata": metadata}))).await?;
        self.context.pods.catch_up_with(&written).await;
        Ok(())
    }

    async fn forget_vifs(&self, record: &KuryrPort) -> Result<(), Trouble> {
        let status = KuryrPortStatus { choices: record.status.choices.clone(), ..KuryrPortStatus::default() };
        self.write_status(record, &KuryrPort { status, ..record.clone() }).await.map(drop)
    }

    async fn write_status(&self, record: &KuryrPort, wanted: &KuryrPort) -> Result<KuryrPort, Trouble> {
        let status = &wanted.status;
        let names = record.status.vifs.iter().chain(status.vifs.iter()).map(|(name, _)| name);
        let vifs = BTreeMap::from_iter(names.map(|name| (name, status.vifs.get(name))));
        let mut changes = json!({"vifs": vifs, "pool": status.pool, "securityGroups": status.security_groups});
        if status.choices != record.status.choices {
            changes["choices"] = json!(status.choices);
        }
        let written = self.context.cluster.update(record, json!({"status": changes})).await?;
        self.context.port_records.catch_up_with(&written).await;
        Ok(written)
    }

    /// Neutron has refused a port of this class, perhaps since somebody has deleted a part of it.
    fn doubt_class(&self, class: &PodNetwork, trouble: &Trouble) {
        if matches!(trouble, Trouble::OpenStack(error) if error.is_not_found()) {
            self.networks.doubt(&class.id);
            self.catalog.doubt();
            self.policies.doubt(&class.security_groups);
        }
    }

    fn report(&self, key: ObjectKey, pod: Option<&Pod>, record: Option<&KuryrPort>, trouble: &Trouble) {
        if trouble.is_outdated_view() {
            return debug!("Pod {key} will be looked at again. {trouble}");
        }
        self.arrivals.has_failed(&key);
        if trouble.casts_doubt_on_topology() {
            self.context.topology.doubt();
        }
        if trouble.awaits_a_release() {
            lock(&self.short_of_room).insert(key);
        }
        if let Some(about) = pod.map(|pod| pod.object_ref(&())).or_else(|| record.map(|record| record.object_ref(&())))
        {
            self.context.events.warn(about, trouble.reason(), trouble.to_string(), trouble.request_id());
        }
    }
}
