//! Tells a cluster without Routes from one whose Routes cannot be listed. The API server answers 404 for both.

use super::{IngressReconciler, Memory};
use crate::api::ingress::Route;
use crate::api::kuryr_ingress::KuryrIngress;
use crate::api::notices::Complaint;
use crate::clients::kubernetes::Error;
use crate::features::ingress::plan::ROUTES_NOT_LISTED;
use crate::shared::load_balancer::controller::error::LoadBalancerError;

impl IngressReconciler<'_> {
    /// Whether the cache has all Routes. Half a view would have their rules deleted.
    pub(super) async fn knows_routes(
        &self,
        record: Option<&KuryrIngress>,
        memory: &mut Memory,
    ) -> Result<bool, LoadBalancerError> {
        let routes = &self.caches.routes;
        if !routes.is_filled() {
            return Ok(false);
        }
        // A watch that has had Routes takes a 404 for a failure. One that has just begun does not know of them.
        memory.has_seen_routes |= routes.count() > 0;
        let Some(record) = record.filter(|it| it.status.serves_routes && !memory.has_seen_routes) else {
            return Ok(true);
        };
        match self.clients.kubernetes.list::<Route>().await {
            Err(Error::NotFound(_)) => {
                let name = record.key().name;
                let message = format!(
                    "IngressClass {name} serves Routes, and the API server answers 404 for them, so its balancer stays \
                     as it is. If the cluster no longer has that kind, run `kubectl patch kuryringress {name} --type \
                     merge -p '{{\"status\": {{\"servesRoutes\": false}}}}'`."
                );
                Err(LoadBalancerError::refused(Complaint { reason: ROUTES_NOT_LISTED, message }))
            }
            listed => Ok(listed?.is_empty()),
        }
    }
}
