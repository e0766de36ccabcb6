//! Keeps the caches current, and tells the reconcilers of a term what has changed.

use std::convert::Infallible;
use std::time::Duration;

use futures::future::join;
use kube::runtime::watcher;

use super::Context;
use super::term::Crew;
use crate::kubernetes::{Cache, Object};
use crate::runtime::Health;

/// If the records of balancers cannot be listed, as before new RBAC has been applied, pods start on unused ports.
const BALANCERS_PATIENCE: Duration = Duration::from_secs(5);

struct Follower<'a> {
    context: &'a Context,
    health: &'a Health,
    crew: Option<&'a Crew<'a>>,
}

impl Follower<'_> {
    async fn some<K: Object>(&self, cache: &Cache<K>, only: watcher::Config, tell: fn(&Crew<'_>, &K)) -> Infallible {
        let changed = |object: &K| self.crew.into_iter().for_each(|crew| tell(crew, object));
        cache.follow(&self.context.cluster, only, self.health, changed).await
    }

    async fn all<K: Object>(&self, cache: &Cache<K>, tell: fn(&Crew<'_>, &K)) -> Infallible {
        self.some(cache, watcher::Config::default(), tell).await
    }
}

impl Context {
    /// A standby has no `crew`. A new one is first told of all that the caches hold.
    pub(super) async fn watch<'a>(&'a self, health: &'a Health, crew: Option<&'a Crew<'a>>) -> Infallible {
        let follow = Follower { context: self, health, crew };
        let scheduled = watcher::Config::default().fields("spec.nodeName!=");
        let needs_ingresses = self.settings.ingress.enabled;
        let needs_services = self.settings.services.enabled || self.settings.enforce_policies || needs_ingresses;
        let namespaces = follow.all(&self.namespaces, |crew, namespace| {
            crew.context.wake_pods_in(namespace.name());
            crew.ports.namespace_changed(namespace.name());
            crew.networks.review(namespace.name());
            crew.policies.namespace_changed();
            crew.balancers.namespace_changed(namespace.name());
        });
        let pods = follow.some(&self.pods, scheduled, |crew, pod| {
            crew.ports.pod_changed(pod);
            crew.networks.pod_changed(pod);
        });
        let records = follow.all(&self.port_records, |crew, record| {
            crew.ports.record_changed(record);
            crew.balancers.port_changed(record);
        });
        let networks = follow.all(&self.network_records, |crew, record| {
            crew.context.wake_pods_in(record.namespace());
            crew.context.classes_changed.notify_one();
            crew.networks.record_changed(record);
            crew.balancers.network_changed(record);
        });
        let balancers = follow.all(&self.balancer_records, |crew, record| {
            crew.ports.balancer_changed(record);
            crew.balancers.record_changed(record);
        });
        tokio::select! {
            never = namespaces => never,
            never = networks => never,
            never = balancers => never,
            never = pods => never,
            never = records => never,
            never = follow.all(&self.nodes, |crew, it| crew.ports.node_changed(it)) => never,
            never = follow.all(&self.kube_nodes, |crew, it| crew.ports.review_pools_of(&it.key().name)) => never,
            never = follow.all(&self.pools, |crew, it| crew.ports.pool_changed(it)) => never,
            never = follow.all(&self.policies, |crew, it| crew.policies.policy_changed(it)) => never,
            never = follow.all(&self.policy_records, |crew, it| crew.policies.record_changed(it)) => never,
            never = follow.all(&self.group_reports, |crew, it| crew.policies.report_changed(it)) => never,
            never = follow.all(&self.services, |crew, it| crew.balancers.service_changed(it)), if needs_services => never,
            never = follow.all(&self.slices, |crew, it| crew.balancers.slice_changed(it)), if needs_services => never,
            never = follow.all(&self.ingress_records, |crew, it| crew.ports.ingress_changed(it)) => never,
            never = follow.all(&self.ingress_classes, |_, _| ()), if needs_ingresses => never,
            never = follow.all(&self.ingresses, |_, _| ()), if needs_ingresses => never,
            never = follow.all(&self.routes, |_, _| ()), if needs_ingresses => never,
        }
    }

    /// Nothing is decided on half a view: a record whose pod is not listed yet would look abandoned.
    pub(super) async fn filled(&self) {
        tokio::join!(
            self.namespaces.filled(),
            self.pods.filled(),
            self.port_records.filled(),
            self.nodes.filled(),
            self.kube_nodes.filled(),
            self.pools.filled(),
            self.network_records.filled(),
            self.policies.filled(),
            self.policy_records.filled(),
        );
        if self.settings.all_active {
            self.group_reports.filled().await;
        }
        if self.settings.enforce_policies {
            tokio::join!(self.services.filled(), self.slices.filled(), self.balancer_records.filled());
        }
        let _ = tokio::time::timeout(
            BALANCERS_PATIENCE,
            join(self.balancer_records.filled(), self.ingress_records.filled()),
        )
        .await;
    }

    /// After a pause or a partition, a watch may have died or be far behind.
    pub(super) async fn distrust_caches(&self) {
        tokio::join!(
            self.namespaces.distrust(),
            self.pods.distrust(),
            self.port_records.distrust(),
            self.nodes.distrust(),
            self.kube_nodes.distrust(),
            self.pools.distrust(),
            self.network_records.distrust(),
            self.policies.distrust(),
            self.policy_records.distrust(),
            self.group_reports.distrust(),
            self.services.distrust(),
            self.slices.distrust(),
            self.balancer_records.distrust(),
            self.ingress_classes.distrust(),
            self.ingresses.distrust(),
            self.routes.distrust(),
            self.ingress_records.distrust(),
        );
    }
}
