//! Runs the watches that keep the caches current, and passes each change on to the reconcilers.

use std::convert::Infallible;
use std::time::Duration;

use futures::future::join;
use kube::runtime::watcher;

use super::reconcilers::Reconcilers;
use crate::clients::kubernetes::{Cache, Object};
use crate::framework::woken::when_woken;
use crate::runtime::Health;
use crate::shared::context::Context;

/// How long a controller waits for the KuryrLoadBalancers and KuryrIngresses, which it may be unable to list until new
/// RBAC rules are applied. It then starts without them, and gives pods only ports that were never used.
const LOAD_BALANCER_LIST_TIMEOUT: Duration = Duration::from_secs(5);

struct Watches<'a, 'h> {
    context: &'a Context,
    health: &'h Health,
    reconcilers: Option<&'a Reconcilers<'a>>,
}

impl Watches<'_, '_> {
    async fn matching<K: Object>(
        &self,
        cache: &Cache<K>,
        filter: watcher::Config,
        notify: fn(&Reconcilers<'_>, &K),
    ) -> Infallible {
        let changed = |object: &K| self.reconcilers.into_iter().for_each(|reconcilers| notify(reconcilers, object));
        when_woken(cache.run_watch(&self.context.clients.kubernetes, filter, self.health, changed)).await
    }

    async fn all<K: Object>(&self, cache: &Cache<K>, notify: fn(&Reconcilers<'_>, &K)) -> Infallible {
        self.matching(cache, watcher::Config::default(), notify).await
    }
}

/// Runs every watch. A standby has no `reconcilers`. New reconcilers are first notified of every object that the caches
/// already hold.
pub async fn run_watches<'a>(
    context: &'a Context,
    health: &'a Health,
    reconcilers: Option<&'a Reconcilers<'a>>,
) -> Infallible {
    let watches = Watches { context, health, reconcilers };
    let caches = &context.caches;
    let scheduled = watcher::Config::default().fields("spec.nodeName!=");
    let needs_ingresses = context.settings.ingress.enabled;
    // The pools only grow later without these two, so a failure to watch them does not make the controller unready.
    let of_look_ahead = Watches { context, health: &Health::default(), reconcilers };
    let unscheduled = watcher::Config::default().fields("spec.nodeName=");
    let has_pools = context.settings.pools.enabled;
    let namespaces = watches.all(&caches.namespaces, |reconcilers, namespace| {
        reconcilers.context.wakeups.wake_pods_in(&reconcilers.context.caches, namespace.name());
        if !reconcilers.context.caches.has_namespace(namespace.name()) {
            reconcilers.held_addresses.namespace_deleted(namespace.name());
            reconcilers.context.wakeups.classes_changed.notify_one();
        }
        reconcilers.networks.enqueue(namespace.name());
        reconcilers.policies.namespace_changed();
        reconcilers.services.namespace_changed(namespace.name());
    });
    let pods = watches.matching(&caches.pods, scheduled, |reconcilers, pod| {
        reconcilers.pods.pod_changed(pod);
        reconcilers.networks.pod_changed(pod);
        reconcilers.policies.pod_changed(pod);
    });
    let kuryr_ports = watches.all(&caches.kuryr_ports, |reconcilers, kuryr_port| {
        reconcilers.pods.kuryr_port_changed(kuryr_port);
        reconcilers.pools.kuryr_port_changed(kuryr_port);
        reconcilers.policies.kuryr_port_changed(kuryr_port);
        reconcilers.services.port_changed(kuryr_port);
    });
    let networks = watches.all(&caches.kuryr_networks, |reconcilers, kuryr_network| {
        reconcilers.context.wakeups.wake_pods_in(&reconcilers.context.caches, kuryr_network.namespace());
        reconcilers.context.wakeups.classes_changed.notify_one();
        reconcilers.networks.kuryr_network_changed(kuryr_network);
        reconcilers.services.network_changed(kuryr_network);
    });
    let load_balancers = watches.all(&caches.kuryr_load_balancers, |reconcilers, load_balancer| {
        reconcilers.held_addresses.load_balancer_changed(load_balancer);
        reconcilers.services.kuryr_load_balancer_changed(load_balancer);
    });
    tokio::select! {
        never = namespaces => never,
        never = networks => never,
        never = load_balancers => never,
        never = pods => never,
        never = kuryr_ports => never,
        never = of_look_ahead.matching(&caches.unscheduled_pods, unscheduled, |_, _| ()), if has_pools => never,
        never = of_look_ahead.all(&caches.deployments, |_, _| ()), if has_pools => never,
        never = watches.all(&caches.kuryr_nodes, |reconcilers, kuryr_node| {
            reconcilers.pods.node_changed(kuryr_node);
            reconcilers.pools.enqueue_pools_of(kuryr_node.name());
        }) => never,
        never = watches.all(&caches.nodes, |reconcilers, node| {
            reconcilers.pools.enqueue_pools_of(&node.key().name);
        }) => never,
        never = watches.all(&caches.pools, |reconcilers, pool| {
            reconcilers.pools.pool_changed(pool);
        }) => never,
        never = watches.all(&caches.network_policies, |reconcilers, policy| {
            reconcilers.policies.policy_changed(policy);
        }) => never,
        never = watches.all(&caches.kuryr_network_policies, |reconcilers, kuryr_policy| {
            reconcilers.policies.kuryr_policy_changed(kuryr_policy);
        }) => never,
        never = watches.all(&caches.kuryr_security_groups, |reconcilers, group| {
            reconcilers.policies.report_changed(group);
        }) => never,
        never = watches.all(&caches.services, |reconcilers, service| {
            reconcilers.services.service_changed(service);
        }) => never,
        never = watches.all(&caches.endpoint_slices, |reconcilers, slice| {
            reconcilers.services.slice_changed(slice);
        }) => never,
        never = watches.all(&caches.kuryr_clusters, |_, _| ()) => never,
        never = watches.all(&caches.kuryr_ingresses, |reconcilers, kuryr_ingress| {
            reconcilers.held_addresses.ingress_changed(kuryr_ingress);
        }) => never,
        never = watches.all(&caches.ingress_classes, |_, _| ()), if needs_ingresses => never,
        never = watches.all(&caches.ingresses, |_, _| ()), if needs_ingresses => never,
        never = watches.all(&caches.routes, |_, _| ()), if needs_ingresses => never,
    }
}

/// Waits until the caches have listed every object. Nothing may be decided on a partial view: a KuryrPort whose pod is
/// not listed yet would look like an orphan.
pub async fn wait_for_caches(context: &Context) {
    tokio::join!(
        context.caches.namespaces.wait_until_synced(),
        context.caches.pods.wait_until_synced(),
        context.caches.kuryr_ports.wait_until_synced(),
        context.caches.kuryr_nodes.wait_until_synced(),
        context.caches.nodes.wait_until_synced(),
        context.caches.pools.wait_until_synced(),
        context.caches.kuryr_networks.wait_until_synced(),
        context.caches.network_policies.wait_until_synced(),
        context.caches.kuryr_network_policies.wait_until_synced(),
    );
    if context.settings.all_active {
        context.caches.kuryr_security_groups.wait_until_synced().await;
    }
    if context.settings.enforce_policies {
        tokio::join!(
            context.caches.services.wait_until_synced(),
            context.caches.endpoint_slices.wait_until_synced(),
            context.caches.kuryr_load_balancers.wait_until_synced()
        );
    }
    let _ = tokio::time::timeout(
        LOAD_BALANCER_LIST_TIMEOUT,
        join(
            context.caches.kuryr_load_balancers.wait_until_synced(),
            context.caches.kuryr_ingresses.wait_until_synced(),
        ),
    )
    .await;
}
