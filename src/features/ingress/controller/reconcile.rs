//! One pass over an IngressClass that needs a load balancer: compute the desired state, compare it with the observed
//! state, update the KuryrIngress, and make at most one change in Octavia or Barbican.

use std::collections::BTreeSet;
use std::time::Duration;

use reqwest::StatusCode;
use tokio::time::Instant;

use super::backends::Backends;
use super::secrets::REREAD;
use super::statuses::Served;
use super::{Pass, Progress};
use crate::api::ingress::{Http, IngressClass};
use crate::api::octavia::LoadBalancer;
use crate::api::{Id, ObjectKey};
use crate::clients::openstack;
use crate::features::ingress::plan::certificates::{WantedCertificate, certificates, secured_hosts};
use crate::features::ingress::plan::hosts::Hosts;
use crate::features::ingress::plan::present::Present;
use crate::features::ingress::plan::status::finished;
use crate::features::ingress::plan::steps::{Step, Task, tasks};
use crate::features::ingress::plan::wanted::{Wanted, by_seniority, wanted};
use crate::features::ingress::plan::{NO_CERTIFICATE, NO_LAYER_7, NoticesByObject, Scheme, UNUSABLE};
use crate::runtime::clock;
use crate::shared::load_balancer::controller::error::LoadBalancerError;

/// How often to check whether the NetworkPolicies have been planned.
const POLICY_PAUSE: Duration = Duration::from_secs(1);

impl Pass<'_> {
    pub(super) async fn converge(&mut self, class: &IngressClass) -> Result<Progress, LoadBalancerError> {
        self.status.seniority = by_seniority(&mut self.objects, &self.record.status.seniority);
        let hosts = Hosts::new(&self.objects, &self.record.status.hosts, &self.settings.grants.shared_hosts);
        self.status.hosts = hosts.entries();
        self.status.serves_routes = self.objects.iter().any(|routing| routing.is_route());
        let (balancer, vip) = match self.provide_balancer().await? {
            Ok(found) => found,
            Err(pause) => {
                self.status.settled = None;
                return self.store().await.map(|()| Progress::Wait(pause));
            }
        };
        if !self.policies.are_planned() {
            return Ok(Progress::Wait(POLICY_PAUSE));
        }
        let readings = self.read_certificates().await;
        let mut notices = NoticesByObject::new();
        let earlier = &self.status.certificates;
        let now = clock::now();
        let mut certificates = certificates(&self.objects, &hosts, &readings, earlier, now, &mut notices);
        if !certificates.is_empty() && !std::mem::replace(&mut self.status.uses_barbican, true) {
            self.memory.view.present = None;
        }
        let observed = self.picture(&balancer).await?;
        for WantedCertificate { entry, .. } in &mut certificates {
            entry.replaces.take_if(|_| observed.attached_as(&entry.digest).is_some());
        }
        self.status.certificates = certificates.iter().map(|it| it.entry.clone()).collect();
        // Clients are redirected to port 443 only once the listener there has a certificate for their host.
        let secured =
            secured_hosts(&self.objects, &hosts, self.status.certificates.iter().filter(|it| observed.serves(it)));
        let policy_plan = self.policies.guarding_plan();
        let backends = Backends::new(self.caches, vip, policy_plan.as_deref());
        let find_service = |key: &ObjectKey| backends.backing(key);
        let desired =
            wanted(&self.objects, &hosts, &secured, vip, find_service).with_certificates(certificates, notices);
        self.status.uses_barbican &=
            !desired.certificates.is_empty() || observed.stored.as_ref().is_none_or(|it| !it.is_empty());
        self.tell(&desired, &observed);
        let all = tasks(&desired, &observed);
        let finished = finished(&desired, &observed, &all);
        let task = self.next_task(all, &desired, &observed);
        let (address, address_error) = self.address(class, &balancer, vip).await?;
        let spec_error = self.memory.misnamed.as_ref().map(|it| it.complaint.message.clone());
        self.status.error = self.status.error.take().or(address_error).or(spec_error);
        let former = self.status.address.replace(address);
        let is_settled = task.is_none() && !observed.is_assumed && self.status.error.is_none();
        self.status.settled = is_settled.then(|| balancer.version());
        // Write the KuryrIngress first. It keeps the members' addresses from being given to other pods, and it records
        // which address we may later remove from the statuses of Ingresses.
        self.store().await?;
        self.publish(Some(Served { class, wanted: &desired, finished, address }), former).await;
        let is_about_members = task.as_ref().is_some_and(|task| matches!(task.step, Step::SetMembers(..)));
        if is_about_members && !self.policies.still_guard_as(policy_plan.as_deref()).await {
            self.memory.view.present = Some(observed);
            return Ok(Progress::Wait(Duration::ZERO));
        }
        self.take(task, &balancer, observed).await
    }

    fn tell(&self, desired: &Wanted, observed: &Present) {
        let has_https = observed.has_foreign_tls() || !desired.certificates.is_empty();
        for routing in &self.objects {
            let mut notices = desired.notices.get(routing.uid()).cloned().unwrap_or_default();
            for scheme in observed.blocked.iter().filter(|it| **it == Scheme::Http || !routing.tls.is_empty()) {
                let port = scheme.port();
                let protocol = scheme.protocol();
                notices.add(UNUSABLE, format!("The balancer's listener on port {port} is not {protocol}. Delete it."));
            }
            if !routing.tls.is_empty() && observed.has_foreign_tls() {
                notices.add(NO_CERTIFICATE, "The listener on port 443 is not Kuryr's. Add the certificate there.");
            } else if let Some(error) = self.memory.view.barbican_error.as_ref().filter(|_| !routing.tls.is_empty()) {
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
        desired: &Wanted,
        observed: &Present,
    ) -> Option<Task<'w>> {
        let cache = &mut self.memory.view;
        let planned = desired.pools.values().flat_map(|pool| pool.members.keys());
        let task = cache.scheduler.next(all, Instant::now());
        self.status.members =
            Vec::from_iter(BTreeSet::from_iter(planned.map(|it| it.ip()).chain(observed.member_addresses())));
        self.status.error = cache.scheduler.error().cloned().or(cache.barbican_error.as_ref().map(ToString::to_string));
        task
    }

    pub(super) async fn take(
        &mut self,
        task: Option<Task<'_>>,
        balancer: &LoadBalancer,
        mut observed: Present,
    ) -> Result<Progress, LoadBalancerError> {
        let Some(Task { step, subject, users, .. }) = task else {
            self.memory.view.present = Some(observed);
            return Ok(Progress::Idle(self.memory.view.until_look().min(REREAD)));
        };
        let is_for_barbican = matches!(step, Step::StoreCertificate(_) | Step::DeleteCertificate(_));
        let error = match self.send(&step, &balancer.id, &mut observed).await {
            Ok(created) => {
                let cache = &mut self.memory.view;
                observed.apply(step, created);
                cache.present = Some(observed);
                cache.scheduler.note(subject, None, Instant::now());
                return Ok(Progress::Wait(if is_for_barbican { Duration::ZERO } else { cache.note_call() }));
            }
            Err(error) => error,
        };
        let status = error.refusal().map(|refusal| refusal.status);
        let error = LoadBalancerError::from(error);
        // These errors mean that Octavia is down or overloaded. Any other 5xx may be caused by this particular call.
        let is_down = status.is_none_or(|status| matches!(status.as_u16(), 429 | 502..=504));
        if !is_for_barbican && (is_down || error.is_outdated_view()) {
            return Err(error);
        }
        let reason = if status == Some(StatusCode::NOT_IMPLEMENTED) { NO_LAYER_7 } else { error.reason() };
        self.warn(&users, reason, &error.to_string(), error.request_id());
        let cache = &mut self.memory.view;
        cache.scheduler.note(subject, Some(error.to_string()), Instant::now());
        // After a 400 or a 403 nothing has changed. After any other error the outcome is unknown, so fetch again.
        cache.present =
            status.filter(|it| [StatusCode::BAD_REQUEST, StatusCode::FORBIDDEN].contains(it)).map(|_| observed);
        Ok(Progress::Wait(Duration::ZERO))
    }

    async fn send(
        &self,
        step: &Step<'_>,
        balancer: &Id,
        observed: &mut Present,
    ) -> Result<Option<Id>, openstack::Error> {
        let barbican = &self.clients.barbican;
        match (self.style().request(step, balancer), step) {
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
