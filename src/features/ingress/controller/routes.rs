//! Distinguishes a cluster that has no Route API from one whose Route API is failing. The API server answers 404 in
//! both cases.

use super::{ClassState, IngressReconciler};
use crate::api::ingress::Route;
use crate::api::kuryr_ingress::KuryrIngress;
use crate::api::notices::WarningEvent;
use crate::clients::kubernetes::Error;
use crate::features::ingress::plan::ROUTES_NOT_LISTED;
use crate::shared::load_balancer::controller::error::LoadBalancerError;

impl IngressReconciler<'_> {
    /// Whether the cache has all Routes. With an incomplete cache, we would delete the rules of the missing ones.
    pub(super) async fn has_all_routes(
        &self,
        kuryr_ingress: Option<&KuryrIngress>,
        state: &mut ClassState,
    ) -> Result<bool, LoadBalancerError> {
        let routes = &self.caches.routes;
        if !routes.has_synced() {
            return Ok(false);
        }
        // A watch that has seen Routes treats a 404 as a failure. After a restart it has seen none, so only the
        // KuryrIngress knows that there were some.
        state.has_seen_routes |= routes.count() > 0;
        let Some(kuryr_ingress) = kuryr_ingress.filter(|it| it.status.serves_routes && !state.has_seen_routes) else {
            return Ok(true);
        };
        match self.clients.kubernetes.list::<Route>().await {
            Err(Error::NotFound(_)) => {
                let name = kuryr_ingress.key().name;
                let message = format!(
                    "IngressClass {name} serves Routes, and the API server answers 404 for them, so its balancer stays \
                     as it is. If the cluster no longer has that kind, run `kubectl patch kuryringress {name} --type \
                     merge -p '{{\"status\": {{\"servesRoutes\": false}}}}'`."
                );
                Err(LoadBalancerError::refused(WarningEvent { reason: ROUTES_NOT_LISTED, message }))
            }
            listed => Ok(listed?.is_empty()),
        }
    }
}
