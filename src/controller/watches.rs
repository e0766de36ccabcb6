//! Keeps the caches current, and tells the reconcilers of a term what has changed.

use std::convert::Infallible;
use std::time::Duration;

use futures::future::join;
use kube::runtime::watcher;

use super::reconcilers::Reconcilers;
use crate::clients::kubernetes::{Cache, Object};
use crate::framework::woken::when_woken;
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
        when_woken(cache.follow(&self.context.clients.kubernetes, only, self.health, changed)).await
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
    let caches = &context.caches;
    let follow = Follower { context, health, reconcilers };
    let scheduled = watcher::Config::default().fields("spec.nodeName!=");
    let needs_ingresses = context.settings.ingress.enabled;
    let needs_services = context.settings.services.enabled || context.settings.enforce_policies || needs_ingresses;
    let namespaces = follow.all(&caches.namespaces, |to, namespace| {
        to.context.wakeups.wake_pods_in(&to.context.caches, namespace.name());
        if !to.context.caches.has_namespace(namespace.name()) {
            to.held_addresses.namespace_deleted(namespace.name());
            to.context.wakeups.classes_changed.notify_one();
        }
        to.networks.review(namespace.name());
        to.policies.namespace_changed();
        to.balancers.namespace_changed(namespace.name());
    });
    let pods = follow.some(&caches.pods, scheduled, |to, pod| {
        to.pods.pod_changed(pod);
        to.networks.pod_changed(pod);
    });
    let records = follow.all(&caches.kuryr_ports, |to, record| {
        to.pods.record_changed(record);
        to.pools.kuryr_port_changed(record);
        to.balancers.port_changed(record);
    });
    let networks = follow.all(&caches.kuryr_networks, |to, record| {
        to.context.wakeups.wake_pods_in(&to.context.caches, record.namespace());
        to.context.wakeups.classes_changed.notify_one();
        to.networks.record_changed(record);
        to.balancers.network_changed(record);
    });
    let balancers = follow.all(&caches.kuryr_load_balancers, |to, record| {
        to.held_addresses.balancer_changed(record);
        to.balancers.record_changed(record);
    });
    let kuryr_nodes = follow.all(&caches.kuryr_nodes, |to, node| {
        to.pods.node_changed(node);
        to.pools.review_pools_of(node.name());
    });
    let nodes = follow.all(&caches.nodes, |to, node| to.pools.review_pools_of(&node.key().name));
    let pools = follow.all(&caches.pools, |to, pool| to.pools.pool_changed(pool));
    let policies = follow.all(&caches.network_policies, |to, policy| to.policies.policy_changed(policy));
    let kuryr_policies = follow.all(&caches.kuryr_network_policies, |to, policy| to.policies.record_changed(policy));
    let groups = follow.all(&caches.kuryr_security_groups, |to, group| to.policies.report_changed(group));
    let services = follow.all(&caches.services, |to, service| to.balancers.service_changed(service));
    let slices = follow.all(&caches.endpoint_slices, |to, slice| to.balancers.slice_changed(slice));
    let kuryr_ingresses = follow.all(&caches.kuryr_ingresses, |to, ingress| to.held_addresses.ingress_changed(ingress));
    tokio::select! {
        never = namespaces => never,
        never = networks => never,
        never = balancers => never,
        never = pods => never,
        never = records => never,
        never = kuryr_nodes => never,
        never = nodes => never,
        never = pools => never,
        never = policies => never,
        never = kuryr_policies => never,
        never = groups => never,
        never = services, if needs_services => never,
        never = slices, if needs_services => never,
        never = kuryr_ingresses => never,
        never = follow.all(&caches.ingress_classes, |_, _| ()), if needs_ingresses => never,
        never = follow.all(&caches.ingresses, |_, _| ()), if needs_ingresses => never,
        never = follow.all(&caches.routes, |_, _| ()), if needs_ingresses => never,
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
