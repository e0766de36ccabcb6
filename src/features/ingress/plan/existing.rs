//! Checks whether an existing load balancer that the operator has named can serve an IngressClass.

use super::{NO_LAYER_7, UNUSABLE};
use crate::api::Id;
use crate::api::notices::WarningEvent;
use crate::api::octavia::LoadBalancer;
use crate::shared::load_balancer::plan::provider::{L7_ALTERNATIVE, hides_client_addresses};

/// Returns why the load balancer cannot be used, if it cannot. `found` is what Octavia returned for `id`.
pub fn why_unusable(id: &Id, found: Option<&LoadBalancer>) -> Option<WarningEvent> {
    let remedy = "Name another, or remove the annotation or l7_router_uuid";
    let (reason, message) = match found {
        None => (UNUSABLE, format!("Octavia has no load balancer with the id {id}. {remedy}.")),
        Some(it) if it.mark().is_some() => {
            (UNUSABLE, format!("Load balancer {id} is one that Kuryr has made. {remedy}."))
        }
        Some(it) if !hides_client_addresses(&it.provider) => (
            NO_LAYER_7,
            format!(
                "Load balancer {id} has the provider {}, which has no L7 policies. {remedy}. {L7_ALTERNATIVE}.",
                it.provider
            ),
        ),
        Some(it) if it.state.has_failed() => {
            (UNUSABLE, format!("Load balancer {id} is in ERROR. Run `openstack loadbalancer failover {id}`."))
        }
        Some(_) => return None,
    };
    Some(WarningEvent { reason, message })
}
