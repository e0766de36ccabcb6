//! One pass over an IngressClass that needs a load balancer: compute the desired state, compare it with the observed
//! state, update the KuryrIngress, and make at most one change in Octavia or Barbican.

use std::collections::BTreeSet;
use std::time::Duration;

use reqwest::StatusCode;
use tokio::time::Instant;

use super::backends::Backends;
use super::secrets::REREAD_INTERVAL;
use super::statuses::Served;
use super::{Pass, Progress};
use crate::api::ingress::{Http, IngressClass, closed_paths};
use crate::api::octavia::LoadBalancer;
use crate::api::{Id, ObjectKey};
use crate::clients::openstack;
use crate::features::ingress::plan::certificates::{DesiredCertificate, choose_certificates, secured_hosts};
use crate::features::ingress::plan::desired::{DesiredState, desired_state, sort_by_age};
use crate::features::ingress::plan::hosts::HostOwners;
use crate::features::ingress::plan::listeners::ListenerSettings;
use crate::features::ingress::plan::observed::ObservedState;
use crate::features::ingress::plan::status::finished_objects;
use crate::features::ingress::plan::steps::{Step, Task, tasks};
use crate::features::ingress::plan::{NO_CERTIFICATE, NO_LAYER_7, NoticesByObject, Scheme, UNUSABLE};
use crate::runtime::clock;
use crate::shared::load_balancer::controller::error::LoadBalancerError;

/// How often to check whether the NetworkPolicies have been planned.
const POLICY_POLL_INTERVAL: Duration = Duration::from_secs(1);

impl Pass<'_> {
    pub(super) async fn reconcile_load_balancer(
        &mut self,
        class: &IngressClass,
    ) -> Result<Progress, LoadBalancerError> {
        let closed = closed_paths(class, self.caches.ingresses.all().iter().map(|it| &**it), &self.objects);
        self.objects.extend(closed);
        self.status.seniority = sort_by_age(&mut self.objects, &self.kuryr_ingress.status.seniority);
        let hosts =
            HostOwners::new(&self.objects, &self.kuryr_ingress.status.hosts, &self.settings.grants.shared_hosts);
        self.status.hosts = hosts.entries();
        self.status.serves_routes = self.objects.iter().any(|routing| routing.is_route());
        let (balancer, vip) = match self.ensure_load_balancer().await? {
            Ok(found) => found,
            Err(pause) => {
                self.status.settled = None;
                return self.write_status().await.map(|()| Progress::Wait(pause));
            }
        };
        if !self.policies.are_planned() {
            return Ok(Progress::Wait(POLICY_POLL_INTERVAL));
        }
        let readings = self.read_certificates().await;
        let mut notices = NoticesByObject::new();
        let earlier = &self.status.certificates;
        let now = clock::now();
        let mut certificates = choose_certificates(&self.objects, &hosts, &readings, earlier, now, &mut notices);
        if !certificates.is_empty() && !std::mem::replace(&mut self.status.uses_barbican, true) {
            self.state.cache.observed = None;
        }
        let observed = self.observed_state(&balancer).await?;
        for DesiredCertificate { entry, .. } in &mut certificates {
            entry.replaces.take_if(|_| observed.attached_as(&entry.digest).is_some());
        }
        self.status.certificates = certificates.iter().map(|it| it.entry.clone()).collect();
        // Clients are redirected to port 443 only once the listener there has a certificate for their host.
        let secured =
            secured_hosts(&self.objects, &hosts, self.status.certificates.iter().filter(|it| observed.serves(it)));
        let policy_plan = self.policies.plan_for_load_balancers();
        let backends = Backends::new(self.caches, vip, policy_plan.as_deref());
        let find_service = |key: &ObjectKey| backends.backend_service(key);
        let listeners =
            ListenerSettings::new(&class.access, &self.objects, &self.settings.services.balancers, vip, &mut notices);
        let desired = desired_state(&self.objects, &hosts, &secured, vip, find_service);
        let desired = DesiredState { listeners, ..desired.with_certificates(certificates, notices) };
        self.status.uses_barbican &=
            !desired.certificates.is_empty() || observed.stored.as_ref().is_none_or(|it| !it.is_empty());
        self.emit_notices(&desired, &observed);
        let all = tasks(&desired, &observed);
        let finished = finished_objects(&desired, &observed, &all);
        let task = self.next_task(all, &desired, &observed);
        let (address, address_error) = self.reconcile_address(class, &balancer, vip).await?;
        let spec_error = self.state.rejected_spec.as_ref().map(|it| it.warning.message.clone());
        self.status.error = self.status.error.take().or(address_error).or(spec_error);
        let former = self.status.address.replace(address);
        let is_settled = task.is_none() && !observed.is_unconfirmed && self.status.error.is_none();
        self.status.settled = is_settled.then(|| balancer.version());
        // Write the KuryrIngress first. It keeps the members' addresses from being given to other pods, and it records
        // which address we may later remove from the statuses of Ingresses.
        self.write_status().await?;
        self.publish_statuses(Some(Served { class, desired: &desired, finished, address }), former).await;
        let is_about_members = task.as_ref().is_some_and(|task| matches!(task.step, Step::SetMembers(..)));
        if is_about_members && !self.policies.are_allowed_clients_current(policy_plan.as_deref()).await {
            self.state.cache.observed = Some(observed);
            return Ok(Progress::Wait(Duration::ZERO));
        }
        self.execute_task(task, &balancer, observed).await
    }

    fn emit_notices(&self, desired: &DesiredState, observed: &ObservedState) {
        let has_https = observed.has_foreign_tls() || !desired.certificates.is_empty();
        for routing in &self.objects {
            let mut notices = desired.notices.get(routing.uid()).cloned().unwrap_or_default();
            for scheme in observed.blocked.iter().filter(|it| **it == Scheme::Http || !routing.tls.is_empty()) {
                let port = scheme.port();
                let protocol = scheme.protocol();
                notices.add(
                    UNUSABLE,
                    format!("The load balancer's listener on port {port} is not {protocol}. Delete it."),
                );
            }
            if Scheme::BOTH.into_iter().any(|scheme| !observed.can_enforce(scheme, &desired.listeners)) {
                let text = "Its class has source ranges, which Kuryr cannot set on a listener that is not its own, so \
                            that listener does not serve it. Set them on the listener, and remove the annotation.";
                notices.add(UNUSABLE, text);
            }
            if !routing.tls.is_empty() && observed.has_foreign_tls() {
                notices.add(NO_CERTIFICATE, "The listener on port 443 is not Kuryr's. Add the certificate there.");
            } else if let Some(error) = self.state.cache.barbican_error.as_ref().filter(|_| !routing.tls.is_empty()) {
                notices.add(NO_CERTIFICATE, format!("Its certificate cannot be stored or renewed. {error}"));
            } else if routing.http.is_some_and(|http| http != Http::Served)
                && routing.tls.is_empty()
                && !routing.paths.is_empty()
                && !has_https
            {
                notices.add(
                    NO_CERTIFICATE,
                    "Neither it nor its class has a certificate, so port 443 is closed. Give it one.",
                );
            }
            for (reason, message) in notices.iter() {
                self.clients.events.warn(routing.object.clone(), reason, message, None);
            }
        }
    }

    /// Picks the next task, and updates the members and the error in the status, which must be written before the task
    /// runs.
    pub(super) fn next_task<'w>(
        &mut self,
        all: Vec<Task<'w>>,
        desired: &DesiredState,
        observed: &ObservedState,
    ) -> Option<Task<'w>> {
        let cache = &mut self.state.cache;
        let planned = desired.pools.values().flat_map(|pool| pool.members.keys());
        let task = cache.scheduler.next(all, Instant::now());
        self.status.members =
            Vec::from_iter(BTreeSet::from_iter(planned.map(|it| it.ip()).chain(observed.member_addresses())));
        self.status.error = cache.scheduler.error().cloned().or(cache.barbican_error.as_ref().map(ToString::to_string));
        task
    }

    pub(super) async fn execute_task(
        &mut self,
        task: Option<Task<'_>>,
        balancer: &LoadBalancer,
        mut observed: ObservedState,
    ) -> Result<Progress, LoadBalancerError> {
        let Some(Task { step, subject, object_uids: users, .. }) = task else {
            self.state.cache.observed = Some(observed);
            return Ok(Progress::Idle(self.state.cache.until_next_fetch().min(REREAD_INTERVAL)));
        };
        let is_for_barbican = matches!(step, Step::StoreCertificate(_) | Step::DeleteCertificate(_));
        let error = match self.send(&step, &balancer.id, &mut observed).await {
            Ok(created) => {
                let cache = &mut self.state.cache;
                observed.apply(step, created);
                cache.observed = Some(observed);
                cache.scheduler.record_outcome(subject, None, Instant::now());
                return Ok(Progress::Wait(if is_for_barbican { Duration::ZERO } else { cache.record_call() }));
            }
            Err(error) => error,
        };
        let status = error.refusal().map(|refusal| refusal.status);
        let error = LoadBalancerError::from(error);
        // These errors mean that Octavia is down or overloaded. Any other 5xx may be caused by this particular call.
        let is_down = status.is_none_or(|status| matches!(status.as_u16(), 429 | 502..=504));
        if !is_for_barbican && (is_down || error.is_stale_read()) {
            return Err(error);
        }
        let reason = if status == Some(StatusCode::NOT_IMPLEMENTED) { NO_LAYER_7 } else { error.reason() };
        self.warn(&users, reason, &error.to_string(), error.request_id());
        let cache = &mut self.state.cache;
        cache.scheduler.record_outcome(subject, Some(error.to_string()), Instant::now());
        // After a 400 or a 403 nothing has changed. After any other error the outcome is unknown, so fetch again.
        cache.observed =
            status.filter(|it| [StatusCode::BAD_REQUEST, StatusCode::FORBIDDEN].contains(it)).map(|_| observed);
        Ok(Progress::Wait(Duration::ZERO))
    }

    async fn send(
        &self,
        step: &Step<'_>,
        balancer: &Id,
        observed: &mut ObservedState,
    ) -> Result<Option<Id>, openstack::Error> {
        let barbican = &self.clients.barbican;
        match (self.request_builder().request(step, balancer), step) {
            (Some(request), _) => return self.clients.octavia.send(request).await,
            (None, Step::DeleteCertificate(id)) => barbican.delete(id).await?,
            (None, Step::StoreCertificate(certificate)) => {
                for (pkcs12, stored) in certificate.pkcs12.iter().zip(&mut observed.stored) {
                    stored.push(barbican.store(&self.mark, &certificate.entry.digest, pkcs12).await?);
                }
            }
            (None, _) => {}
        }
        Ok(None)
    }
}
