//! Gives each IngressClass of ours a load balancer, with the rules of its Ingresses and Routes.

mod address;
mod backends;
mod balancer;
mod converge;
mod naming;
mod release;
mod routes;
mod secrets;
mod statuses;

use std::collections::{BTreeSet, HashMap};
use std::convert::Infallible;
use std::sync::{Arc, Mutex};
use std::time::Duration;

use futures::{StreamExt, stream};
use kube::Resource;
use kube::api::ObjectMeta;
use serde_json::json;
use tokio::time::{Instant, sleep};
use tokio_util::sync::CancellationToken;
use tracing::{debug, warn};

use self::balancer::View;
use self::naming::Misnamed;
use self::secrets::Readings;
use super::Context;
use super::balancers::Trouble;
use super::policies::Policies;
use super::queue::{Outcome, Queue};
use crate::model::ingress::{IngressClass, Routing, objects_in};
use crate::model::kuryr_ingress::{FINALIZER, IngressStatus, KuryrIngress};
use crate::model::mark::{Mark, Owner};
use crate::model::roster::Share;
use crate::model::{ObjectKey, owned_by};
use crate::plan::ingress::{UNTENDED, UNUSABLE};
use crate::plan::notices::Complaint;
use crate::runtime::{Backoff, lock};

/// Any Service or slice may be a backend, and they change in crowds.
const BETWEEN_PLANS: Duration = Duration::from_millis(250);
/// The balancer outlasts an Ingress that is deleted and made again.
const EMPTY_PATIENCE: Duration = Duration::from_secs(10);

pub struct Ingresses<'a> {
    context: &'a Context,
    policies: &'a Policies<'a>,
    /// Of classes' names, as is `memory`.
    queue: Queue<String>,
    memory: Mutex<HashMap<String, Memory>>,
}

/// What is known about a class beyond its record. A restart loses it and does no harm.
#[derive(Default)]
struct Memory {
    view: View,
    readings: Readings,
    misnamed: Option<Misnamed>,
    empty_since: Option<Instant>,
    has_seen_routes: bool,
    /// Changes arrive all the time, and must not cut a pause between polls or attempts short.
    resting_until: Option<Instant>,
    backoff: Backoff,
}

/// One pass over one class.
struct Pass<'p> {
    context: &'p Context,
    policies: &'p Policies<'p>,
    name: &'p str,
    mark: Mark,
    /// As it is stored.
    record: KuryrIngress,
    /// As it is to be stored.
    status: IngressStatus,
    objects: Vec<Arc<Routing>>,
    memory: &'p mut Memory,
}

/// What a pass has come to.
enum Progress {
    /// Nothing can be done for so long.
    Wait(Duration),
    /// Nothing is to be done for so long, unless something changes.
    Idle(Duration),
    Ended,
}

fn unusable(message: String) -> Trouble {
    Trouble::Refused(Complaint { reason: UNUSABLE, message })
}

impl<'a> Ingresses<'a> {
    pub fn new(context: &'a Context, policies: &'a Policies<'a>) -> Self {
        Self { context, policies, queue: Queue::default(), memory: Mutex::default() }
    }

    /// Runs passes until `stopping`, and then lets those in hand finish.
    pub async fn work(&self, stopping: &CancellationToken) {
        let context = self.context;
        let filled = async {
            context.ingress_records.filled().await;
            if context.settings.ingress.enabled {
                tokio::join!(context.ingress_classes.filled(), context.ingresses.filled());
                tokio::join!(context.services.filled(), context.slices.filled());
            } else if context.ingress_records.count() > 0 {
                warn!("{UNTENDED}");
            }
        };
        if stopping.run_until_cancelled(filled).await.is_some() {
            tokio::select! {
                () = self.queue.work("ingresses", stopping, |name| self.keep_class(name)) => {}
                never = self.follow_changes() => match never {},
            }
        }
    }

    async fn follow_changes(&self) -> Infallible {
        let context = self.context;
        let mut changes = stream::select_all([
            context.ingress_classes.changes().boxed(),
            context.ingresses.changes().boxed(),
            context.routes.changes().boxed(),
            context.ingress_records.changes().boxed(),
            context.balancer_records.changes().boxed(),
            context.services.changes().boxed(),
            context.slices.changes().boxed(),
        ]);
        loop {
            tokio::select! {
                _ = changes.next() => self.review(),
                () = context.guards_changed.notified() => self.review(),
            }
            sleep(BETWEEN_PLANS).await;
        }
    }

    pub fn review(&self) {
        let (classes, records) = (self.context.ingress_classes.all(), self.context.ingress_records.all());
        let ours = classes.iter().filter(|class| class.is_ours).map(|class| class.name().to_owned());
        let names = BTreeSet::from_iter(ours.chain(records.iter().map(|record| record.key().name)));
        names.into_iter().for_each(|name| self.queue.push(name));
    }

    async fn keep_class(&self, name: String) -> Outcome {
        let mut memory = lock(&self.memory).remove(&name).unwrap_or_default();
        let pass = async {
            match memory.resting_until.and_then(|until| until.checked_duration_since(Instant::now())) {
                Some(rest) => Progress::Wait(rest),
                None => Box::pin(self.reconcile(&name, &mut memory)).await,
            }
        };
        let pause = match self.context.shares.within(Share::of_ingress_class(&name), pass).await {
            None | Some(Progress::Ended) => return Outcome::Done,
            Some(Progress::Idle(pause)) => pause,
            Some(Progress::Wait(pause)) => {
                memory.resting_until = Some(Instant::now() + pause);
                pause
            }
        };
        lock(&self.memory).insert(name, memory);
        Outcome::AgainIn(pause)
    }

    async fn reconcile(&self, name: &str, memory: &mut Memory) -> Progress {
        let (context, key) = (self.context, ObjectKey::cluster_wide(name));
        let class = context.ingress_classes.get(&key).filter(|class| class.is_ours);
        let objects = class.as_ref().map(|class| self.objects_in(class)).unwrap_or_default();
        let mut about = Vec::from_iter(objects.iter().map(|routing| routing.object.clone()));
        let trouble = match self.pass(name, class.as_deref(), objects, memory).await {
            Ok(progress) => {
                memory.backoff = Backoff::default();
                return progress;
            }
            Err(trouble) => trouble,
        };
        memory.view.doubt();
        if trouble.is_outdated_view() {
            debug!("IngressClass {name} will be looked at again. {trouble}");
        } else {
            let (record, message) = (context.ingress_records.get(&key), trouble.to_string());
            about.extend(class.map(|it| it.object_ref(&())).or(record.as_ref().map(|it| it.object_ref(&()))));
            for about in about {
                context.events.warn(about, trouble.reason(), message.clone(), trouble.request_id());
            }
            if let Some(record) = record.filter(|record| record.status.trouble.as_ref() != Some(&message)) {
                let changes = json!({"status": {"trouble": message, "settled": null}});
                let _ = context.cluster.update(&*record, changes).await.inspect_err(|error| debug!("{error}"));
            }
        }
        Progress::Wait(memory.backoff.pause())
    }

    fn objects_in(&self, class: &IngressClass) -> Vec<Arc<Routing>> {
        let routes =
            if self.context.settings.ingress.is_main(class.name()) { self.context.routes.all() } else { Vec::new() };
        objects_in(class, self.context.ingresses.all().iter().map(|it| &**it), routes.iter().map(|it| &**it))
    }

    async fn pass(
        &self,
        name: &str,
        class: Option<&IngressClass>,
        objects: Vec<Arc<Routing>>,
        memory: &mut Memory,
    ) -> Result<Progress, Trouble> {
        let (context, record) = (self.context, self.context.ingress_records.get(&ObjectKey::cluster_wide(name)));
        let spec = match class {
            Some(class) => Some(self.spec_of(class, record.as_deref(), memory).await?),
            None => None,
        };
        let lasting = record.as_deref().filter(|it| spec.as_ref() == Some(&it.spec) && !it.is_terminating());
        let is_current = record.is_none() || lasting.is_some();
        let needs_routes = class.is_some() && is_current && context.settings.ingress.is_main(name);
        if needs_routes && !self.knows_routes(lasting, memory).await? {
            return Ok(Progress::Idle(EMPTY_PATIENCE));
        }
        memory.empty_since = objects.is_empty().then(|| memory.empty_since.unwrap_or_else(Instant::now));
        let grace = memory.empty_since.map(|since| EMPTY_PATIENCE.saturating_sub(since.elapsed()));
        let record = match (record, class.zip(spec)) {
            // Without the handler, a balancer from before stays as it is until its record is deleted.
            (Some(record), _) if context.settings.ingress.enabled || record.is_terminating() => (*record).clone(),
            (None, Some((class, spec))) if !objects.is_empty() => {
                let (name, finalizers) = (Some(name.into()), Some(vec![FINALIZER.into()]));
                let metadata =
                    ObjectMeta { name, finalizers, owner_references: owned_by(class), ..ObjectMeta::default() };
                let record =
                    context.cluster.create(&KuryrIngress { metadata, spec, ..KuryrIngress::default() }).await?;
                context.ingress_records.catch_up_with(&record).await;
                record
            }
            _ => return Ok(Progress::Ended),
        };
        let needs_balancer = !objects.is_empty() || (record.status.balancer.is_some() && grace != Some(Duration::ZERO));
        let mark = context.mark(Owner::Ingress(record.spec.class_uid.clone()));
        let (policies, status) = (self.policies, record.status.clone());
        let mut pass = Pass { context, policies, name, mark, record, status, objects, memory };
        if let Some(Misnamed { complaint, .. }) = &pass.memory.misnamed {
            pass.warn(&[], complaint.reason, &complaint.message, None);
        }
        Ok(match class.filter(|_| is_current) {
            None => pass.release().await?,
            Some(_) if !needs_balancer => pass.keep_only_address().await?,
            Some(class) => match pass.converge(class).await? {
                Progress::Idle(pause) => Progress::Idle(grace.map_or(pause, |grace| grace.min(pause))),
                progress => progress,
            },
        })
    }
}

impl Pass<'_> {
    /// Writes only if it must.
    async fn store(&mut self) -> Result<(), Trouble> {
        if self.status != self.record.status {
            self.record = self.context.cluster.update(&self.record, json!({"status": self.status})).await?;
            self.context.ingress_records.catch_up_with(&self.record).await;
        }
        Ok(())
    }

    /// `users` are UIDs. With none, it concerns all.
    fn warn(&self, users: &[&str], reason: &'static str, message: &str, request_id: Option<&str>) {
        let concerned = self.objects.iter().filter(|it| users.is_empty() || users.contains(&it.uid()));
        let record = self.objects.is_empty().then(|| self.record.object_ref(&()));
        for about in concerned.map(|routing| routing.object.clone()).chain(record) {
            self.context.events.warn(about, reason, message.into(), request_id);
        }
    }
}
