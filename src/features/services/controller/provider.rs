//! Finds out what the OVN provider does with our calls. Its releases differ, and Octavia's API does not show how.

use tokio::time::Instant;
use tracing::info;

use super::ServiceReconciler;
use super::fetch::Fetched;
use crate::api::ObjectKey;
use crate::api::octavia::LoadBalancer;
use crate::features::services::plan::batches::Pace;
use crate::features::services::plan::desired::DesiredLoadBalancer;
use crate::runtime::lock;
use crate::shared::load_balancer::controller::error::LoadBalancerError;
use crate::shared::load_balancer::controller::unserved_address;

impl ServiceReconciler<'_> {
    /// Takes the members out of the plan whose address family the load balancer does not serve. Neutron is asked once
    /// for each load balancer.
    pub(super) async fn drop_unserved_family(
        &self,
        key: &ObjectKey,
        desired: &mut DesiredLoadBalancer,
        balancer: &LoadBalancer,
    ) -> Result<(), LoadBalancerError> {
        let known = self.with_state(key, |state| state.unserved.clone()).filter(|(id, _)| *id == balancer.id);
        let unserved = match known {
            Some((_, unserved)) => unserved,
            None => unserved_address(&self.clients.neutron, balancer).await?,
        };
        self.with_state(key, |state| state.unserved = Some((balancer.id.clone(), unserved)));
        unserved.into_iter().for_each(|address| desired.drop_family_of(address));
        Ok(())
    }

    pub(super) fn pace(&self) -> Pace {
        *lock(&self.pace)
    }

    /// Learns the provider's pace from a poll, if the Service's last call was a batch that can show it.
    pub(super) fn watch_batch(&self, key: &ObjectKey, fetched: &Fetched) {
        let seen = self.with_state(key, |state| {
            let mut watch = state.batch.take()?;
            let seen = match fetched {
                Fetched::Pending(_) => watch.observe(None, Instant::now()),
                Fetched::Unlocked(tree) => watch.observe(Some(tree), Instant::now()),
                Fetched::Absent | Fetched::Foreign(_) => return None,
            };
            state.batch = seen.is_none().then_some(watch);
            seen
        });
        let Some(seen) = seen else { return };
        let mut pace = lock(&self.pace);
        let before = *pace;
        *pace = before.after(seen);
        match *pace {
            same if same == before => {}
            Pace::Together => info!("The OVN provider adds the members of a batch together, so it gets batches"),
            Pace::OneByOne => info!("The OVN provider adds the members of a batch one by one, so it gets no batches"),
            Pace::Unknown => {}
        }
    }
}
