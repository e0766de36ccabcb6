//! Makes sure that the policies' plan accounts for a Service's backends before they become members.

use super::ServiceReconciler;
use crate::api::ObjectKey;
use crate::api::service::Service;
use crate::clients::kubernetes::version_of;

/// Identifies what one pass over a Service has planned its members from.
#[derive(Clone, PartialEq)]
pub struct MemberSource {
    /// The digest of the desired load balancer.
    digest: String,
    /// The newest resource version among the Service and its EndpointSlices. It shows a change that has been undone.
    version: u64,
}

impl ServiceReconciler<'_> {
    pub(super) fn member_source(&self, service: &Service, digest: &str) -> MemberSource {
        let slices = self.slices.by_index(&service.key().to_string());
        let version = slices.iter().map(|slice| version_of(&**slice)).fold(version_of(service), u64::max);
        MemberSource { digest: digest.into(), version }
    }

    /// Waits until the policies' plan accounts for these members. One run of the planner covers all of them, however
    /// many calls it takes to add them. Returns false if the members must be planned again first.
    pub(super) async fn await_policies(&self, key: &ObjectKey, source: &MemberSource) -> bool {
        if self.policies.are_absent() {
            return true;
        }
        let is_current = match self.with_state(key, |state| state.known_to_policies.take()) {
            Some(known) if known == *source => true,
            // The Service is in a rollout, and might change again during every pause.
            Some(_) => {
                self.policies.catch_up().await;
                true
            }
            None => {
                self.policies.catch_up_after_pause().await;
                self.services.get(key).is_some_and(|now| self.member_source(&now, &source.digest) == *source)
            }
        };
        self.with_state(key, |state| state.known_to_policies = Some(source.clone()));
        is_current
    }
}
