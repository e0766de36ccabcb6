//! The reconciler that gives each of our IngressClasses a load balancer with the rules of its Ingresses and Routes.
//!
//! This file queues the classes and starts each pass, after `spec` has chosen the load balancer and `routes` has
//! checked that all Routes are known. A pass goes to `reconcile`, or to `release` if the load balancer is no longer
//! needed. `reconcile` gets its inputs from `backends`, `secrets` and `load_balancer`, and publishes the result through
//! `address` and `statuses`.

mod address;
mod backends;
mod load_balancer;
mod reconcile;
mod release;
mod routes;
mod secrets;
mod spec;
mod statuses;

use std::collections::{BTreeSet, HashMap};
use std::convert::Infallible;
use std::sync::{Arc, Mutex};
use std::time::Duration;

use crate::api::Object;
use futures::{StreamExt, stream};
use kube::api::ObjectMeta;
use serde_json::json;
use tokio::time::{Instant, sleep};
use tokio_util::sync::CancellationToken;
use tracing::{debug, warn};

use self::load_balancer::LoadBalancerCache;
use self::secrets::SourceCache;
use self::spec::RejectedSpec;
use super::plan::{HANDLER_DISABLED, UNUSABLE};
use crate::api::ingress::{IngressClass, Routing, objects_in_class};
use crate::api::kuryr_ingress::{FINALIZER, IngressStatus, KuryrIngress};
use crate::api::mark::{Mark, Owner};
use crate::api::membership::Shard;
use crate::api::notices::WarningEvent;
use crate::api::{ObjectKey, owned_by};
use crate::config::ControllerSettings;
use crate::features::policy::controller::PolicyReconciler;
use crate::framework::caches::Caches;
use crate::framework::clients::Clients;
use crate::framework::queue::{Outcome, Queue};
use crate::framework::shards::Shards;
use crate::framework::wakeups::Wakeups;
use crate::runtime::{Backoff, lock};
use crate::shared::context::Context;
use crate::shared::load_balancer::controller::error::LoadBalancerError;
use crate::shared::topology::controller::Topology;

/// Changes are batched for this long, because any Service or EndpointSlice may be a backend and they change in bursts.
const BATCH_INTERVAL: Duration = Duration::from_millis(250);
/// A class keeps its load balancer for this long after its last object is gone, in case that is only being recreated.
const EMPTY_GRACE_PERIOD: Duration = Duration::from_secs(10);

pub struct IngressReconciler<'a> {
    settings: &'a ControllerSettings,
    clients: &'a Clients,
    caches: &'a Caches,
    wakeups: &'a Wakeups,
    shards: &'a Shards,
    topology: &'a Topology,
    policies: &'a PolicyReconciler<'a>,
    /// Holds the names of IngressClasses, which are also the keys of `states`.
    queue: Queue<String>,
    states: Mutex<HashMap<String, ClassState>>,
}

/// What we know about an IngressClass beyond its KuryrIngress. It is safe to lose in a restart.
#[derive(Default)]
struct ClassState {
    cache: LoadBalancerCache,
    sources: SourceCache,
    rejected_spec: Option<RejectedSpec>,
    empty_since: Option<Instant>,
    has_seen_routes: bool,
    /// No pass runs before this time. Changes arrive constantly, and must not cut a backoff or a poll interval short.
    paused_until: Option<Instant>,
    backoff: Backoff,
}

/// One pass over one class.
struct Pass<'p> {
    settings: &'p ControllerSettings,
    clients: &'p Clients,
    caches: &'p Caches,
    topology: &'p Topology,
    policies: &'p PolicyReconciler<'p>,
    name: &'p str,
    mark: Mark,
    /// The KuryrIngress as it is stored in Kubernetes.
    kuryr_ingress: KuryrIngress,
    /// The status that this pass is building, which `write_status` stores.
    status: IngressStatus,
    objects: Vec<Arc<Routing>>,
    state: &'p mut ClassState,
}

/// The outcome of a pass.
enum Progress {
    /// The next pass must wait this long, even if something changes.
    Wait(Duration),
    /// The next pass is due after this long, or as soon as something changes.
    Idle(Duration),
    /// No further pass is needed until something changes.
    Ended,
}

fn unusable(message: String) -> LoadBalancerError {
    LoadBalancerError::refused(WarningEvent { reason: UNUSABLE, message })
}

impl<'a> IngressReconciler<'a> {
    pub fn new(context: &'a Context, policies: &'a PolicyReconciler<'a>) -> Self {
        Self {
            settings: &context.settings,
            clients: &context.clients,
            caches: &context.caches,
            wakeups: &context.wakeups,
            shards: &context.shards,
            topology: &context.topology,
            policies,
            queue: Queue::default(),
            states: Mutex::default(),
        }
    }

    /// Reconciles IngressClasses until `stopping` is cancelled, and then lets the running passes finish.
    pub async fn run(&self, stopping: &CancellationToken) {
        let filled = async {
            self.caches.kuryr_ingresses.wait_until_synced().await;
            if self.settings.ingress.enabled {
                tokio::join!(
                    self.caches.ingress_classes.wait_until_synced(),
                    self.caches.ingresses.wait_until_synced()
                );
                tokio::join!(self.caches.services.wait_until_synced(), self.caches.endpoint_slices.wait_until_synced());
            } else if self.caches.kuryr_ingresses.count() > 0 {
                warn!("{HANDLER_DISABLED}");
            }
        };
        if stopping.run_until_cancelled(filled).await.is_some() {
            tokio::select! {
                () = self.queue.run("ingresses", stopping, |name| self.reconcile_class(name)) => {}
                never = self.run_change_watch() => match never {},
            }
        }
    }

    async fn run_change_watch(&self) -> Infallible {
        let mut changes = stream::select_all([
            self.caches.ingress_classes.changes().boxed(),
            self.caches.ingresses.changes().boxed(),
            self.caches.routes.changes().boxed(),
            self.caches.kuryr_ingresses.changes().boxed(),
            self.caches.kuryr_load_balancers.changes().boxed(),
            self.caches.services.changes().boxed(),
            self.caches.endpoint_slices.changes().boxed(),
        ]);
        loop {
            tokio::select! {
                _ = changes.next() => self.enqueue_all(),
                () = self.wakeups.allowed_clients_changed.notified() => self.enqueue_all(),
            }
            sleep(BATCH_INTERVAL).await;
        }
    }

    pub fn enqueue_all(&self) {
        let classes = self.caches.served_classes();
        let kuryr_ingresses = self.caches.kuryr_ingresses.all();
        let ours = classes.iter().map(|class| class.name().to_owned());
        let names = BTreeSet::from_iter(ours.chain(kuryr_ingresses.iter().map(|it| it.key().name)));
        names.into_iter().for_each(|name| self.queue.push(name));
    }

    async fn reconcile_class(&self, name: String) -> Outcome {
        let mut state = lock(&self.states).remove(&name).unwrap_or_default();
        let pass = async {
            match state.paused_until.filter(|until| *until > Instant::now()) {
                Some(until) => Progress::Wait(until - Instant::now()),
                None => Box::pin(self.reconcile(&name, &mut state)).await,
            }
        };
        let pause = match self.shards.while_owning(Shard::of_ingress_class(&name), pass).await {
            None | Some(Progress::Ended) => return Outcome::Done,
            Some(Progress::Idle(pause)) => pause,
            Some(Progress::Wait(pause)) => {
                state.paused_until = Some(Instant::now() + pause);
                pause
            }
        };
        lock(&self.states).insert(name, state);
        Outcome::RequeueAfter(pause)
    }

    async fn reconcile(&self, name: &str, state: &mut ClassState) -> Progress {
        let key = ObjectKey::cluster_wide(name);
        let class = self.caches.served_classes().into_iter().find(|class| class.name() == name);
        let objects = class.as_ref().map(|class| self.objects_in(class)).unwrap_or_default();
        let mut about = Vec::from_iter(objects.iter().map(|routing| routing.object.clone()));
        let error = match self.reconcile_once(name, class.as_ref(), objects, state).await {
            Ok(progress) => {
                state.backoff = Backoff::default();
                return progress;
            }
            Err(error) => error,
        };
        state.cache.invalidate();
        if error.is_stale_read() {
            debug!("IngressClass {name} will be reconciled again. {error}");
        } else {
            let kuryr_ingress = self.caches.kuryr_ingresses.get(&key);
            let message = error.to_string();
            about.extend(class.map(|it| it.reference()).or(kuryr_ingress.as_ref().map(|it| it.reference())));
            for about in about {
                self.clients.events.warn(about, error.reason(), message.clone(), error.request_id());
            }
            if let Some(kuryr_ingress) = kuryr_ingress.filter(|it| it.status.error.as_ref() != Some(&message)) {
                let changes = json!({"status": {"trouble": message, "settled": null}});
                let _ = self
                    .clients
                    .kubernetes
                    .update(&*kuryr_ingress, changes)
                    .await
                    .inspect_err(|error| debug!("{error}"));
            }
        }
        Progress::Wait(state.backoff.next_delay())
    }

    fn objects_in(&self, class: &IngressClass) -> Vec<Arc<Routing>> {
        let routes = if self.settings.ingress.is_main(class.name()) { self.caches.routes.all() } else { Vec::new() };
        objects_in_class(class, self.caches.ingresses.all().iter().map(|it| &**it), routes.iter().map(|it| &**it))
    }

    async fn reconcile_once(
        &self,
        name: &str,
        class: Option<&IngressClass>,
        objects: Vec<Arc<Routing>>,
        state: &mut ClassState,
    ) -> Result<Progress, LoadBalancerError> {
        let kuryr_ingress = self.caches.kuryr_ingresses.get(&ObjectKey::cluster_wide(name));
        let spec = match class {
            Some(class) => Some(self.effective_spec(class, kuryr_ingress.as_deref(), state).await?),
            None => None,
        };
        let current = kuryr_ingress.as_deref().filter(|it| spec.as_ref() == Some(&it.spec) && !it.is_terminating());
        let is_current = kuryr_ingress.is_none() || current.is_some();
        let needs_routes = class.is_some() && is_current && self.settings.ingress.is_main(name);
        if needs_routes && !self.has_all_routes(current, state).await? {
            return Ok(Progress::Idle(EMPTY_GRACE_PERIOD));
        }
        state.empty_since = objects.is_empty().then(|| state.empty_since.unwrap_or_else(Instant::now));
        let grace = state.empty_since.map(|since| EMPTY_GRACE_PERIOD.saturating_sub(since.elapsed()));
        let kuryr_ingress = match (kuryr_ingress, class.zip(spec)) {
            // While the handler is disabled, an existing load balancer stays as it is until its KuryrIngress is
            // deleted.
            (Some(kuryr_ingress), _) if self.settings.ingress.enabled || kuryr_ingress.is_terminating() => {
                (*kuryr_ingress).clone()
            }
            (None, Some((class, spec))) if !objects.is_empty() => {
                let name = Some(name.into());
                let finalizers = Some(vec![FINALIZER.into()]);
                let metadata =
                    ObjectMeta { name, finalizers, owner_references: owned_by(class), ..ObjectMeta::default() };
                let kuryr_ingress =
                    self.clients.kubernetes.create(&KuryrIngress { metadata, spec, ..KuryrIngress::default() }).await?;
                self.caches.kuryr_ingresses.catch_up_with(&kuryr_ingress).await;
                kuryr_ingress
            }
            _ => return Ok(Progress::Ended),
        };
        let needs_balancer =
            !objects.is_empty() || (kuryr_ingress.status.balancer.is_some() && grace != Some(Duration::ZERO));
        let mark = self.clients.mark(Owner::Ingress(kuryr_ingress.spec.class_uid.clone()));
        let policies = self.policies;
        let status = kuryr_ingress.status.clone();
        let mut pass = Pass {
            settings: self.settings,
            clients: self.clients,
            caches: self.caches,
            topology: self.topology,
            policies,
            name,
            mark,
            kuryr_ingress,
            status,
            objects,
            state,
        };
        if let Some(RejectedSpec { warning, .. }) = &pass.state.rejected_spec {
            pass.warn(&[], warning.reason, &warning.message, None);
        }
        Ok(match class.filter(|_| is_current) {
            None => pass.release().await?,
            Some(_) if !needs_balancer => pass.keep_only_address().await?,
            Some(class) => match pass.reconcile_load_balancer(class).await? {
                Progress::Idle(pause) => Progress::Idle(grace.map_or(pause, |grace| grace.min(pause))),
                progress => progress,
            },
        })
    }
}

impl Pass<'_> {
    /// Writes the status of the KuryrIngress, if it has changed.
    async fn write_status(&mut self) -> Result<(), LoadBalancerError> {
        if self.status != self.kuryr_ingress.status {
            self.kuryr_ingress =
                self.clients.kubernetes.update(&self.kuryr_ingress, json!({"status": self.status})).await?;
            self.caches.kuryr_ingresses.catch_up_with(&self.kuryr_ingress).await;
        }
        Ok(())
    }

    /// Emits an Event on the objects whose UIDs are in `users`, or on all objects if that is empty. If the class has no
    /// objects, the KuryrIngress gets the Event.
    fn warn(&self, users: &[&str], reason: &'static str, message: &str, request_id: Option<&str>) {
        let concerned = self.objects.iter().filter(|it| users.is_empty() || users.contains(&it.uid()));
        let kuryr_ingress = self.objects.is_empty().then(|| self.kuryr_ingress.reference());
        for about in concerned.map(|routing| routing.object.clone()).chain(kuryr_ingress) {
            self.clients.events.warn(about, reason, message.into(), request_id);
        }
    }
}
