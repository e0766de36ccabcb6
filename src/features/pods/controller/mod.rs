//! Gives each pod its Neutron ports, keeps their security groups up to date, and releases them when the pod ends.
//!
//! Each pass asks the planner for the next step, and runs it:
//!
//! - `assign` records the port that the pod's node has chosen, claims one from a pool, or has `create_ports` create the
//!   pod's ports. [`options`] resolves the pod's annotations for that.
//! - `activate` waits until a new port is ACTIVE.
//! - `security_groups` applies the NetworkPolicies to a pod that has its ports.
//! - `release` frees the ports, and leaves those that a load balancer still uses to `former_members`.
//!
//! `pod_ports` has the Neutron calls that these steps share. Outside the passes, `drift` repairs ports that somebody
//! has changed, and `waiting` explains long waits.

mod activate;
mod assign;
mod create_ports;
mod drift;
mod error;
mod former_members;
pub mod options;
mod pod_ports;
mod release;
mod security_groups;
mod waiting;

use std::collections::{BTreeSet, HashMap};
use std::convert::Infallible;
use std::sync::Mutex;
use std::time::Duration;

use crate::api::Object;
use kube::api::Patch;
use serde_json::json;
use tokio::time::Instant;
use tokio_util::sync::CancellationToken;
use tracing::debug;

use self::activate::Activation;
use self::error::{PodCause, PodError};
use self::former_members::FormerMembers;
use self::options::PodOptions;
use self::pod_ports::PodPorts;
use self::security_groups::PodSecurityGroups;
use self::waiting::PendingPods;
use super::plan::steps::{Step, can_record_choice, missing_annotations, next_step};
use crate::api::event::NOT_HONOURED;
use crate::api::kuryr_node::KuryrNode;
use crate::api::kuryr_port::KuryrPort;
use crate::api::membership::Shard;
use crate::api::pod::{HOOKS_ANNOTATION, INHERITED_FINALIZER, Pod};
use crate::api::{ObjectKey, parse_switch};
use crate::config::ControllerSettings;
use crate::features::namespaces::controller::NetworkReconciler;
use crate::features::policy::controller::PolicyReconciler;
use crate::features::pools::controller::PoolManager;
use crate::framework::caches::Caches;
use crate::framework::clients::Clients;
use crate::framework::queue::{Outcome, Queue};
use crate::framework::shards::Shards;
use crate::runtime::lock;
use crate::shared::context::Context;
use crate::shared::ports::controller::PortBinder;
use crate::shared::ports::controller::error::{awaits_a_release, suggests_outdated_topology};
use crate::shared::ports::controller::held_addresses::HeldAddresses;
use crate::shared::topology::controller::Topology;

/// kubelet recreates a deleted mirror pod at its next sync, which is at most 90 seconds away.
const MIRROR_GRACE_PERIOD: Duration = Duration::from_secs(120);

/// Reconciles each Pod with its KuryrPort and its Neutron ports, from scheduling until the pod has ended.
pub struct PodReconciler<'a> {
    settings: &'a ControllerSettings,
    clients: &'a Clients,
    caches: &'a Caches,
    shards: &'a Shards,
    topology: &'a Topology,
    binder: &'a PortBinder<'a>,
    held_addresses: &'a HeldAddresses<'a>,
    pools: &'a PoolManager<'a>,
    policies: &'a PolicyReconciler<'a>,
    queue: &'a Queue<ObjectKey>,
    ports: PodPorts<'a>,
    options: PodOptions<'a>,
    pub security_groups: PodSecurityGroups<'a>,
    former_members: FormerMembers,
    pending_pods: PendingPods,
    /// The pods whose ports are being activated. A restart loses these timers, which only makes a wait longer.
    activating: Mutex<HashMap<ObjectKey, Activation>>,
    /// Since when each static pod has had no mirror pod. A restart starts the grace period again.
    mirror_gone_since: Mutex<HashMap<ObjectKey, Instant>>,
}

impl<'a> PodReconciler<'a> {
    pub fn new(
        context: &'a Context,
        binder: &'a PortBinder<'a>,
        held_addresses: &'a HeldAddresses<'a>,
        pools: &'a PoolManager<'a>,
        policies: &'a PolicyReconciler<'a>,
        networks: &'a NetworkReconciler<'a>,
    ) -> Self {
        let ports = PodPorts::new(context, binder, pools, policies);
        Self {
            settings: &context.settings,
            clients: &context.clients,
            caches: &context.caches,
            shards: &context.shards,
            topology: &context.topology,
            binder,
            held_addresses,
            pools,
            policies,
            queue: &context.wakeups.pods,
            ports,
            options: PodOptions::new(context, binder, held_addresses, pools, networks, policies, ports),
            security_groups: PodSecurityGroups::new(context, pools, policies, ports),
            former_members: FormerMembers::default(),
            pending_pods: PendingPods::default(),
            activating: Mutex::default(),
            mirror_gone_since: Mutex::default(),
        }
    }

    pub fn pod_changed(&self, pod: &Pod) {
        self.queue.push(pod.key());
    }

    pub fn kuryr_port_changed(&self, kuryr_port: &KuryrPort) {
        // Another controller may have begun to change the port's security groups. If that fails, the
        // KuryrNetworkPolicies must show it.
        if self.settings.all_active && kuryr_port.status.security_groups.is_none() && !kuryr_port.status.vifs.is_empty()
        {
            self.policies.requeue_policies_in(&kuryr_port.key().namespace);
        }
        self.queue.push(kuryr_port.key());
    }

    /// Requeues the node's KuryrPorts, because they may be waiting for something that the node has just reported, such
    /// as its host name.
    pub fn node_changed(&self, node: &KuryrNode) {
        let name = ObjectKey::of(&node.metadata).name;
        self.caches.kuryr_ports.by_index(&name).iter().for_each(|kuryr_port| self.queue.push(kuryr_port.key()));
    }

    /// Requeues the pods in the shards that this controller has gained or lost.
    pub fn shards_moved(&self, moved: &BTreeSet<Shard>) {
        let pods = self.caches.pods.all();
        let kuryr_ports = self.caches.kuryr_ports.all();
        let keys = BTreeSet::from_iter(pods.iter().map(|it| it.key()).chain(kuryr_ports.iter().map(|it| it.key())));
        let has_moved = |key: &ObjectKey| self.shard_of(key).is_some_and(|shard| moved.contains(&shard));
        keys.into_iter().filter(has_moved).for_each(|key| self.queue.defer(key));
    }

    /// If a pod is recreated on another node, its old KuryrPort stays in the old node's shard.
    fn shard_of(&self, key: &ObjectKey) -> Option<Shard> {
        let of_kuryr_port =
            self.caches.kuryr_ports.get(key).map(|kuryr_port| Shard::of_node(&kuryr_port.spec.pod_node_name));
        of_kuryr_port.or_else(|| self.caches.pods.get(key).map(|pod| Shard::of_node(&pod.spec.node_name)))
    }

    pub async fn work(&self, stopping: &CancellationToken) {
        self.queue.run("pods", stopping, |pod| self.reconcile_in_shard(pod)).await;
    }

    /// Runs the loops that do not belong to a single pod.
    pub async fn run_background_tasks(&self) -> Infallible {
        tokio::select! {
            never = self.run_former_member_deletion() => never,
            never = self.run_wait_events() => never,
            never = self.options.run_router_checks() => never,
            never = self.options.run_idle_ordinal_checks() => never,
        }
    }

    async fn reconcile_in_shard(&self, key: ObjectKey) -> Outcome {
        if let Some(shard) = self.shard_of(&key)
            && let Some(outcome) = self.shards.while_owning(shard, Box::pin(self.reconcile(key.clone()))).await
        {
            return outcome;
        }
        self.forget_other_steps(&key, &Step::Nothing);
        self.pending_pods.update(&key, &Step::Nothing);
        Outcome::Done
    }

    async fn reconcile(&self, key: ObjectKey) -> Outcome {
        let pod = self.caches.pods.get(&key);
        let kuryr_port = self.caches.kuryr_ports.get(&key);
        let pod = pod.as_deref();
        let kuryr_port = kuryr_port.as_deref();
        let step = next_step(pod, kuryr_port);
        self.forget_other_steps(&key, &step);
        self.pending_pods.update(&key, &step);
        // These run concurrently, so that a Neutron that hangs does not delay the update of the pod's metadata.
        let (step_result, update_result) =
            tokio::join!(self.execute_step(&key, step, pod, kuryr_port), self.update_pod(pod, kuryr_port));
        let update_result = update_result.and(self.update_hook_bypass(&key).await);
        match step_result.and_then(|outcome| update_result.map(|()| outcome)) {
            Ok(outcome) => outcome,
            Err(error) => {
                self.report_error(key, pod, kuryr_port, &error);
                Outcome::Failed
            }
        }
    }

    async fn execute_step(
        &self,
        key: &ObjectKey,
        step: Step<'_>,
        pod: Option<&Pod>,
        kuryr_port: Option<&KuryrPort>,
    ) -> Result<Outcome, PodError> {
        if let Some(pod) = pod.filter(|pod| can_record_choice(pod, kuryr_port))
            && let Some((pool, claim)) = self.pools.unrecorded_claim(pod, kuryr_port).await?
        {
            return self.record_choice(pod, kuryr_port, &pool, &claim).await;
        }
        step.pod_with_port()
            .into_iter()
            .for_each(|(pod, kuryr_port)| self.security_groups.warn_about_policies(pod, kuryr_port));
        // Security groups come first, so that no other error keeps a NetworkPolicy from taking effect. If this changes
        // the KuryrPort, that change triggers the next pass.
        if let Some((pod, kuryr_port)) = step.pod_with_port()
            && self
                .security_groups
                .reconcile(pod, kuryr_port)
                .await
                .inspect_err(|_| self.policies.requeue_policies_in(pod.namespace()))?
        {
            return Ok(Outcome::Done);
        }
        match step {
            Step::Nothing | Step::Keep(..) => {}
            Step::CreateKuryrPort(pod) => return self.assign_ports(pod, None).await,
            Step::AssignPorts(pod, kuryr_port) => return self.assign_ports(pod, Some(kuryr_port)).await,
            Step::Pooled(pod, kuryr_port) => return Ok(self.pools.reconcile_claim(pod, kuryr_port).await?),
            Step::Activate(pod, kuryr_port, vif) => return self.activate(pod, kuryr_port, vif).await,
            Step::Release(kuryr_port) => return self.release(kuryr_port).await,
            Step::AwaitMirror(kuryr_port) => {
                let gone_for = lock(&self.mirror_gone_since).entry(key.clone()).or_insert_with(Instant::now).elapsed();
                return match MIRROR_GRACE_PERIOD.checked_sub(gone_for) {
                    Some(remaining) => Ok(Outcome::RequeueAfter(remaining)),
                    None => self.release(kuryr_port).await,
                };
            }
            Step::Unusable(_, reason) => return Err(PodError::Other(PodCause::UnusableKuryrPort(reason.into()))),
        }
        Ok(Outcome::Done)
    }

    /// Drops the in-memory state that the pod needed only for steps other than this one.
    fn forget_other_steps(&self, key: &ObjectKey, step: &Step<'_>) {
        lock(&self.pools.pods_awaiting_release).remove(key);
        if !matches!(step, Step::CreateKuryrPort(_) | Step::AssignPorts(..)) {
            self.pools.cancel_request(key, None);
        }
        if step.pod_with_port().is_none() {
            self.security_groups.forget(key);
        }
        if !matches!(step, Step::Activate(..)) {
            lock(&self.activating).remove(key);
        }
        if !matches!(step, Step::AwaitMirror(_)) {
            lock(&self.mirror_gone_since).remove(key);
        }
    }

    /// Writes the pod's network annotations, and removes the Python Kuryr's finalizer.
    async fn update_pod(&self, pod: Option<&Pod>, kuryr_port: Option<&KuryrPort>) -> Result<(), PodError> {
        let Some(pod) = pod else { return Ok(()) };
        let annotations = missing_annotations(pod, kuryr_port);
        if annotations.is_empty() && !pod.has_inherited_finalizer() {
            return Ok(());
        }
        // The UID keeps the patch from hitting a new pod with the same name. A resource version would conflict with
        // kubelet's status updates.
        let mut metadata = json!({"uid": pod.uid()});
        if !annotations.is_empty() {
            metadata["annotations"] = json!(annotations);
        }
        if pod.has_inherited_finalizer() {
            metadata["$deleteFromPrimitiveList/finalizers"] = json!([INHERITED_FINALIZER]);
        }
        let written =
            self.clients.kubernetes.patch(&pod.key(), Patch::Strategic(json!({"metadata": metadata}))).await?;
        self.caches.pods.catch_up_with(&written).await;
        Ok(())
    }

    /// Tells the node when a running pod starts or stops bypassing the socket hooks.
    async fn update_hook_bypass(&self, key: &ObjectKey) -> Result<(), PodError> {
        let Some((pod, kuryr_port)) = self.caches.pods.get(key).zip(self.caches.kuryr_ports.get(key)) else {
            return Ok(());
        };
        if pod.annotation(HOOKS_ANNOTATION).is_some_and(|text| parse_switch(text).is_none()) {
            let message = format!("The annotation {HOOKS_ANNOTATION} is ignored. Set it to true or false.");
            self.clients.events.warn(pod.reference(), NOT_HONOURED, message, None);
        }
        if kuryr_port.is_for(&pod) && kuryr_port.spec.hook_bypass != pod.spec.hook_bypass {
            let changes = json!({"spec": {"hookBypass": pod.spec.hook_bypass}});
            self.caches.kuryr_ports.catch_up_with(&self.clients.kubernetes.update(&*kuryr_port, changes).await?).await;
        }
        Ok(())
    }

    fn report_error(&self, key: ObjectKey, pod: Option<&Pod>, kuryr_port: Option<&KuryrPort>, error: &PodError) {
        if error.is_stale_read() {
            return debug!("Pod {key} will be reconciled again. {error}");
        }
        self.pending_pods.mark_failed(&key);
        if suggests_outdated_topology(error) {
            self.topology.invalidate();
        }
        if awaits_a_release(error) {
            lock(&self.pools.pods_awaiting_release).insert(key);
        }
        if let Some(about) =
            pod.map(|pod| pod.reference()).or_else(|| kuryr_port.map(|kuryr_port| kuryr_port.reference()))
        {
            self.clients.events.warn(about, error.reason(), error.to_string(), error.request_id());
        }
    }
}
