//! Keeps the caches current, and tells the reconcilers of a term what has changed.

use std::convert::Infallible;
use std::time::Duration;

use futures::future::join;
use kube::runtime::watcher;

use super::reconcilers::Reconcilers;
use crate::clients::kubernetes::{Cache, Object};
use crate::runtime::Health;
use crate::shared::context::Context;

/// If the records of balancers cannot be listed, as before new RBAC has been applied, pods start on unused ports.
const BALANCERS_TIMEOUT: Duration = Duration::from_secs(5);

struct Follower<'a> {
    context: &'a Context,
    health: &'a Health,
    reconcilers: Option<&'a Reconcilers<'a>>,
}

impl Follower<'_> {
    async fn some<K: Object>(
        &self,
        cache: &Cache<K>,
        only: watcher::Config,
        tell: fn(&Reconcilers<'_>, &K),
    ) -> Infallible {
        let changed = |object: &K| self.reconcilers.into_iter().for_each(|reconcilers| tell(reconcilers, object));
        cache.follow(&self.context.clients.kubernetes, only, self.health, changed).await
    }

    async fn all<K: Object>(&self, cache: &Cache<K>, tell: fn(&Reconcilers<'_>, &K)) -> Infallible {
        self.some(cache, watcher::Config::default(), tell).await
    }
}

/// A standby has no `crew`. A new one is first told of all that the caches hold.
pub async fn watch<'a>(
    context: &'a Context,
    health: &'a Health,
    reconcilers: Option<&'a Reconcilers<'a>>,
) -> Infallible {
    let follow = Follower { context, health, reconcilers };
    let scheduled = watcher::Config::default().fields("spec.nodeName!=");
    let needs_ingresses = context.settings.ingress.enabled;
    let needs_services = context.settings.services.enabled || context.settings.enforce_policies || needs_ingresses;
    let namespaces = follow.all(&context.caches.namespaces, |reconcilers, namespace| {
        reconcilers.context.wakeups.wake_pods_in(&reconcilers.context.caches, namespace.name());
        if !reconcilers.context.caches.has_namespace(namespace.name()) {
            reconcilers.held_addresses.namespace_deleted(namespace.name());
            reconcilers.context.wakeups.classes_changed.notify_one();
        }
        reconcilers.networks.review(namespace.name());
        reconcilers.policies.namespace_changed();
        reconcilers.balancers.namespace_changed(namespace.name());
    });
    let pods = follow.some(&context.caches.pods, scheduled, |reconcilers, pod| {
        reconcilers.pods.pod_changed(pod);
        reconcilers.networks.pod_changed(pod);
    });
    let records = follow.all(&context.caches.kuryr_ports, |reconcilers, record| {
        reconcilers.pods.record_changed(record);
        reconcilers.pools.kuryr_port_changed(record);
        reconcilers.balancers.port_changed(record);
    });
    let networks = follow.all(&context.caches.kuryr_networks, |reconcilers, record| {
        reconcilers.context.wakeups.wake_pods_in(&reconcilers.context.caches, record.namespace());
        reconcilers.context.wakeups.classes_changed.notify_one();
        reconcilers.networks.record_changed(record);
        reconcilers.balancers.network_changed(record);
    });
    let balancers = follow.all(&context.caches.kuryr_load_balancers, |reconcilers, record| {
        reconcilers.held_addresses.balancer_changed(record);
        reconcilers.balancers.record_changed(record);
    });
    tokio::select! {
            never = namespaces => never,
            never = networks => never,
            never = balancers => never,
            never = pods => never,
            never = records => never,
            never = follow.all(&context.caches.kuryr_nodes, |reconcilers, it| {
    reconcilers.pods.node_changed(it);
    reconcilers.pools.review_pools_of(it.name());
    }) => never,
            never = follow.all(&context.caches.nodes, |reconcilers, it| reconcilers.pools.review_pools_of(&it.key().name)) => never,
            never = follow.all(&context.caches.pools, |reconcilers, it| reconcilers.pools.pool_changed(it)) => never,
            never = follow.all(&context.caches.network_policies, |reconcilers, it| reconcilers.policies.policy_changed(it)) => never,
            never = follow.all(&context.caches.kuryr_network_policies, |reconcilers, it| reconcilers.policies.record_changed(it)) => never,
            never = follow.all(&context.caches.kuryr_security_groups, |reconcilers, it| reconcilers.policies.report_changed(it)) => never,
            never = follow.all(&context.caches.services, |reconcilers, it| reconcilers.balancers.service_changed(it)), if needs_services => never,
            never = follow.all(&context.caches.endpoint_slices, |reconcilers, it| reconcilers.balancers.slice_changed(it)), if needs_services => never,
            never = follow.all(&context.caches.kuryr_ingresses, |reconcilers, it| reconcilers.held_addresses.ingress_changed(it)) => never,
            never = follow.all(&context.caches.ingress_classes, |_, _| ()), if needs_ingresses => never,
            never = follow.all(&context.caches.ingresses, |_, _| ()), if needs_ingresses => never,
            never = follow.all(&context.caches.routes, |_, _| ()), if needs_ingresses => never,
        }
}

/// Nothing is decided on half a view: a record whose pod is not listed yet would look abandoned.
pub async fn caches_filled(context: &Context) {
    tokio::join!(
        context.caches.namespaces.filled(),
        context.caches.pods.filled(),
        context.caches.kuryr_ports.filled(),
        context.caches.kuryr_nodes.filled(),
        context.caches.nodes.filled(),
        context.caches.pools.filled(),
        context.caches.kuryr_networks.filled(),
        context.caches.network_policies.filled(),
        context.caches.kuryr_network_policies.filled(),
    );
    if context.settings.all_active {
        context.caches.kuryr_security_groups.filled().await;
    }
    if context.settings.enforce_policies {
        tokio::join!(
            context.caches.services.filled(),
            context.caches.endpoint_slices.filled(),
            context.caches.kuryr_load_balancers.filled()
        );
    }
    let _ = tokio::time::timeout(
        BALANCERS_TIMEOUT,
        join(context.caches.kuryr_load_balancers.filled(), context.caches.kuryr_ingresses.filled()),
    )
    .await;
}
