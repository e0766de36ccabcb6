//! Finds the Services that have or ask for the same floating IP, plans them together, and wakes one when another
//! changes.

use std::collections::BTreeSet;
use std::net::IpAddr;
use std::sync::Arc;
use std::time::Duration;

use super::ServiceReconciler;
use crate::api::kuryr_load_balancer::{KuryrLoadBalancer, KuryrLoadBalancerStatus};
use crate::api::mark::Mark;
use crate::api::service::Service;
use crate::api::{Id, ObjectKey};
use crate::features::policy::plan::Restrictions;
use crate::features::services::plan::desired::DesiredLoadBalancer;
use crate::features::services::plan::exposure::named_address;
use crate::features::services::plan::sharing::{Claim, share, successor};
use crate::framework::caches::{NAMING_AN_ADDRESS, WITH_FLOATING_IP};
use crate::runtime::lock;
use crate::shared::floating_ip::plan::FloatingIpSpec;
use crate::shared::load_balancer::controller::error::LoadBalancerError;

/// A Service records its floating IP within this time of attaching it.
const RECORDING_TIME: Duration = Duration::from_secs(10);

type Claimant = (Arc<Service>, Option<Arc<KuryrLoadBalancer>>);

impl ServiceReconciler<'_> {
    fn with_kuryr_lb(&self, service: Arc<Service>) -> Claimant {
        let kuryr_lb = self.cached_kuryr_lb(&service.key()).filter(|it| it.is_for(&service));
        (service, kuryr_lb)
    }

    fn named_by(&self, (service, kuryr_lb): &Claimant) -> Option<IpAddr> {
        named_address(service, kuryr_lb.as_deref(), &self.settings.services.balancers)
    }

    /// Returns the Services that ask for the address by name.
    fn naming(&self, address: IpAddr) -> Vec<Claimant> {
        let is_served = |it: &Arc<Service>| it.needs_load_balancer(self.settings.services.load_balancer_use());
        let services = self.services.by_index(NAMING_AN_ADDRESS).into_iter().filter(is_served);
        services.map(|it| self.with_kuryr_lb(it)).filter(|it| self.named_by(it) == Some(address)).collect()
    }

    /// Returns the KuryrLoadBalancers for which the address is reserved. There are two only after a race.
    fn owning(&self, address: IpAddr) -> Vec<Arc<KuryrLoadBalancer>> {
        let mut all = self.caches.kuryr_load_balancers.by_index(WITH_FLOATING_IP);
        all.retain(|it| it.own_floating_ip().is_some_and(|ip| ip.ip_addr == address));
        all
    }

    /// Plans the Service's load balancer, with the listeners of the Services that share its floating IP. Returns `None`
    /// while any of them has to wait.
    pub(super) fn plan_with_others(
        &self,
        service: &Service,
        kuryr_lb: Option<&KuryrLoadBalancer>,
        restrictions: &Restrictions,
    ) -> Result<Option<DesiredLoadBalancer>, LoadBalancerError> {
        let Some(desired) = self.plan(service, kuryr_lb, restrictions)? else { return Ok(None) };
        let owned = kuryr_lb.and_then(KuryrLoadBalancer::own_floating_ip).map(|ip| ip.ip_addr);
        let Some(address) = named_address(service, kuryr_lb, &self.settings.services.balancers).or(owned) else {
            return Ok(Some(desired));
        };
        let mut others = self.naming(address);
        for owner in self.owning(address) {
            match self.services.get(&owner.key()).filter(|it| owner.is_for(it)) {
                Some(owning) if others.iter().any(|(it, _)| it.uid() == owning.uid()) => {}
                Some(owning) => others.push((owning, Some(owner))),
                // The owner's Service is gone, and its floating IP is about to be handed over.
                None => return Ok(Some(desired.awaiting_floating_ip())),
            }
        }
        let mut claims = vec![Claim { service, kuryr_lb, desired }];
        for (other, its_own) in others.iter().filter(|(other, _)| other.uid() != service.uid()) {
            let Some(restrictions) = self.policies.restrictions_of(&other.key()) else { return Ok(None) };
            match self.plan(other, its_own.as_deref(), &restrictions) {
                Ok(Some(desired)) => claims.push(Claim { service: other, kuryr_lb: its_own.as_deref(), desired }),
                Ok(None) => return Ok(None),
                // That Service's own pass reports the error.
                Err(_) => {}
            }
        }
        share(&mut claims, address, &self.settings.grants.floating_ips);
        Ok(claims.into_iter().find(|claim| claim.service.uid() == service.uid()).map(|claim| claim.desired))
    }

    /// Whether another Service may have just attached the address that this one names, without having recorded that
    /// yet.
    pub(super) fn may_be_about_to_share(&self, key: &ObjectKey, spec: &FloatingIpSpec) -> bool {
        let has_others = |address: &IpAddr| self.naming(*address).iter().any(|(other, _)| other.key() != *key);
        let waited = || self.with_state(key, |state| state.sharing_wait.elapsed());
        spec.addresses().iter().any(has_others) && waited() < RECORDING_TIME
    }

    /// Returns the recorded floating IP, and the mark of the Service that gets it if the one with this UID gives it up.
    pub(super) fn successor(&self, uid: &str, status: &KuryrLoadBalancerStatus) -> Option<(Id, Mark)> {
        let ip = status.public_ip.as_ref()?;
        let others = self.naming(ip.ip_addr);
        let others = others.iter().filter(|(other, _)| other.uid() != uid);
        let next = successor(others.filter_map(|(other, its_own)| Some((&**other, its_own.as_deref()?))), ip.ip_addr)?;
        Some((ip.ip_id.clone(), self.mark(next.uid())))
    }

    /// Queues the Service whose load balancer has, or should have, listeners for this one. It may be another
    /// controller's to reconcile.
    pub(super) fn wake_owner_for(&self, key: &ObjectKey) {
        let kuryr_lb = self.cached_kuryr_lb(key);
        let shared = kuryr_lb.as_ref().filter(|it| it.status.is_shared).and_then(|it| it.status.public_ip.as_ref());
        let named = self.services.get(key).and_then(|service| self.named_by(&self.with_kuryr_lb(service)));
        let owned = kuryr_lb.as_ref().and_then(|it| it.own_floating_ip()).map(|ip| ip.ip_addr);
        // Only a Service that owns nothing wakes others here, so that no two can wake each other for ever.
        if owned.is_none() {
            let addresses = BTreeSet::from_iter(shared.map(|ip| ip.ip_addr).into_iter().chain(named));
            addresses.into_iter().flat_map(|it| self.owning(it)).for_each(|owner| self.queue.push(owner.key()));
        }
    }

    /// Queues the other Services on the addresses that the KuryrLoadBalancer has or had, since its last change.
    pub(super) fn wake_sharers_of(&self, kuryr_lb: &KuryrLoadBalancer) {
        let key = kuryr_lb.key();
        let now = kuryr_lb.status.public_ip.as_ref().map(|ip| ip.ip_addr);
        let named = self.services.get(&key).and_then(|service| self.named_by(&self.with_kuryr_lb(service)));
        let before = {
            let known = &mut *lock(&self.addresses);
            let before = known.remove(&key);
            known.extend(self.cached_kuryr_lb(&key).and(now).map(|address| (key.clone(), address)));
            before
        };
        for address in BTreeSet::from_iter([now, before, named].into_iter().flatten()) {
            let naming = self.naming(address).into_iter().map(|(service, _)| service.key());
            let all = naming.chain(self.owning(address).into_iter().map(|owner| owner.key()));
            all.filter(|other| *other != key).for_each(|other| self.queue.push(other));
        }
    }
}
