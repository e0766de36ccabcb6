//! Tells others how the node serves Services: all of them in its KuryrNode, and one of them to `kuryrctl explain`.

use std::convert::Infallible;

use crate::api::Object;
use futures::{StreamExt, stream};
use serde_json::json;
use tracing::debug;

use super::ServiceAgent;
use crate::api::kuryr_node::{KuryrNode, ServicesReport};
use crate::features::services::plan::proxy::table::{Owner, describe};
use crate::runtime::{Backoff, changes, lock};

impl ServiceAgent {
    pub(super) fn set_report(&self, report: ServicesReport) {
        self.report.send_if_modified(|known| known.replace(report.clone()) != Some(report));
    }

    pub(super) async fn run_reports(&self) -> Infallible {
        let context = &self.context;
        let mut changes = stream::select_all([
            changes(self.report.subscribe()).boxed(),
            changes(self.forwarding_error.subscribe()).boxed(),
            context.nodes.changes().boxed(),
        ]);
        let mut backoff = Backoff::default();
        loop {
            let current = self.report.borrow().clone().zip(context.own_node());
            if let Some((mut report, node)) = current {
                report.load_balancers &= self.forwarding_error.borrow().is_none();
                report.error = report.error.or(self.forwarding_error.borrow().clone());
                if let Some(error) = &report.error {
                    context.events.warn(node.reference(), "ServicesNotServed", error.clone(), None);
                }
                if node.status.services.as_ref() != Some(&report)
                    && let Err(error) =
                        context.cluster.set_status::<KuryrNode>(&context.node_key(), json!({"services": report})).await
                {
                    debug!("How the node serves Services is not reported yet. {error}");
                    backoff.sleep().await;
                    continue;
                }
            }
            backoff = Backoff::default();
            changes.next().await;
        }
    }

    /// Describes the Service's frontends as the kernel has them. Anybody can call the health port, so the Service is
    /// named by its UID, which only those know who may read it.
    pub fn describe_service(&self, uid: &str) -> Result<String, String> {
        let services = self.caches.services.all();
        let service = services.iter().find(|service| service.uid() == uid);
        let owner = Owner::Service(service.ok_or("kuryr-daemon has not heard of the Service. See its log.")?.key());
        let table = &mut *lock(&self.table);
        if table.plan.is_refused(&owner) {
            return Err(self.refusal());
        }
        let keys = table.plan.keys_of(&owner).to_vec();
        let hooks = table.hooks().ok_or("The socket hooks are not attached. Run `kuryrctl doctor` on the node.")?;
        Ok(describe(keys.into_iter().filter_map(|key| Some((key, hooks.backends_of(&key)?)))))
    }
}
