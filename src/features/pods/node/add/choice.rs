//! Chooses a pod's port from the node's pools, without the controller.
//!
//! The pod, its KuryrPort, its namespace and the list of that namespace's policies are read from the API server after
//! the ADD has begun. So the choice accounts for every policy that existed before the pod, however far a watch lags.

use std::future::pending;
use std::time::Duration;

use futures::{StreamExt, stream};
use kube::api::ObjectMeta;
use tokio::time::{Instant, sleep, timeout_at};
use tracing::debug;

use crate::api::ObjectKey;
use crate::api::kuryr_port::KuryrPort;
use crate::api::namespace::Namespace;
use crate::api::network_policy::NetworkPolicy;
use crate::api::pod::Pod;
use crate::clients::kubernetes;
use crate::cni::{Error, PodIdentity};
use crate::features::pods::plan::sandbox::owner;
use crate::features::policy::plan::membership::Scope;
use crate::features::pools::node::PoolAgent;
use crate::features::pools::plan::offer::{WaitReason, awaits_predecessor, node_can_decide};
use crate::shared::node::NodeContext;

/// While a pod waits for a port, its labels and its policies are read again this often.
const REFRESH_INTERVAL: Duration = Duration::from_secs(2);
/// They are read again this soon if the watch of the policies disagrees with the list, since either may be the older.
const DISAGREEMENT_INTERVAL: Duration = Duration::from_millis(200);

/// What the API server says about a pod.
struct Facts {
    pod: Pod,
    kuryr_port: Option<KuryrPort>,
    namespace: Namespace,
    policies: Vec<ObjectMeta>,
}

/// Returns the KuryrPort that the controller will write for the chosen port. This never returns for a pod that the node
/// cannot decide, and meanwhile keeps the latest cause in `reason`. It is safe to drop, because it does not wait once it
/// has taken a port.
pub async fn choose_port(
    context: &NodeContext,
    identity: &PodIdentity,
    reason: &mut Option<WaitReason>,
) -> Result<KuryrPort, Error> {
    tokio::join!(context.ports.wait_until_synced(), context.pools.wait_until_synced());
    let pools = PoolAgent { context };
    let holds_a_port = || identity.uid.as_ref().is_some_and(|uid| pools.held_by(uid).is_some());
    let mut pool_changes = context.pools.changes().boxed();
    while !pools.has_offers() && !holds_a_port() {
        pool_changes.next().await;
    }
    loop {
        match fetch_facts(context, identity).await {
            Ok(Some(facts)) => {
                if let Some(kuryr_port) = choose_while_fresh(context, &facts, reason).await? {
                    return Ok(kuryr_port);
                }
            }
            // The watch of the KuryrPort ends the ADD of a pod that is gone.
            Ok(None) => return pending().await,
            Err(error) => {
                debug!("The node cannot choose a port for pod {} yet. {error}", identity.key);
                sleep(REFRESH_INTERVAL).await;
            }
        }
    }
}

/// Returns `None` if the pod needs no network from this node.
async fn fetch_facts(context: &NodeContext, identity: &PodIdentity) -> Result<Option<Facts>, kubernetes::Error> {
    let cluster = &context.cluster;
    let namespace = ObjectKey::cluster_wide(&identity.key.namespace);
    let (pod, kuryr_port, namespace, policies) = tokio::try_join!(
        cluster.get::<Pod>(&identity.key),
        cluster.get::<KuryrPort>(&identity.key),
        cluster.get::<Namespace>(&namespace),
        cluster.list_metadata::<NetworkPolicy>(&identity.key.namespace)
    )?;
    let is_ours = |pod: &Pod| {
        owner(Some(pod), identity.uid.as_deref()).is_ok()
            && pod.needs_port()
            && pod.spec.node_name == context.settings.node_name.value
    };
    Ok(pod.filter(is_ours).zip(namespace).map(|(pod, namespace)| Facts { pod, kuryr_port, namespace, policies }))
}

/// Tries again after each change on the node. Returns `None` when the facts must be read again.
async fn choose_while_fresh(
    context: &NodeContext,
    facts: &Facts,
    reason: &mut Option<WaitReason>,
) -> Result<Option<KuryrPort>, Error> {
    let Facts { pod, kuryr_port, namespace, policies } = facts;
    let pools = PoolAgent { context };
    let fetched = Instant::now();
    let watched = stream::select(context.pools.changes(), context.policies.changes());
    let mut changes = stream::select(watched, context.ovsdb.changes()).boxed();
    loop {
        // kubelet may make a new sandbox before the controller has recorded the port of the first.
        if let Some((pool, claim)) = pools.held_by(pod.uid()) {
            let class = pool.spec.network.as_ref();
            if let Some(same) = class.and_then(|class| KuryrPort::for_pod(pod).with_pooled_port(&pool, class, &claim)) {
                return Ok(Some(same));
            }
        }
        let mut lifetime = REFRESH_INTERVAL;
        *reason = Some(if !node_can_decide(pod, namespace) {
            WaitReason::NeedsController
        } else if awaits_predecessor(pod, kuryr_port.as_ref()) {
            WaitReason::Predecessor
        } else if !context.policies.has_synced() {
            WaitReason::OutdatedPolicies
        } else {
            let scope = Some(Scope::of(namespace, &context.policies.all())).filter(|it| it.has_policies(policies));
            let groups = scope.map(|scope| scope.group_generations(pod));
            match pools.choose(pod, namespace, groups.as_ref())? {
                Ok(kuryr_port) => return Ok(Some(kuryr_port)),
                Err(reason) if groups.is_some() => reason,
                Err(_) => {
                    lifetime = DISAGREEMENT_INTERVAL;
                    WaitReason::OutdatedPolicies
                }
            }
        });
        if timeout_at(fetched + lifetime, changes.next()).await.is_err() || fetched.elapsed() >= lifetime {
            return Ok(None);
        }
    }
}
