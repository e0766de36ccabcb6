//! A pod's class, which is its project, network and security groups, and so where its port comes from.

use super::waiting::Awaited;
use super::{Outcome, Ports, Trouble};
use crate::model::kuryr_port::KuryrPort;
use crate::model::pod::Pod;
use crate::model::pod_network::PodNetwork;

use crate::plan::projects::is_allowed;

impl Ports<'_> {
    /// Gets a port for a pod that has none.
    pub(super) async fn place(&self, pod: &Pod, record: Option<&KuryrPort>) -> Result<Outcome, Trouble> {
        // A record that has no port may have lost this very one, because the node refused it.
        if record.is_none()
            && let Some((pool, class)) = self.pool_under(pod)
            && self.may_have(pod, &class).await?
        {
            self.withdraw(&pod.key(), Some(&pool));
            return self.claim(&pool, &class, pod, record).await.map(|()| Outcome::Done);
        }
        if !self.policies.are_current_in(pod.namespace()).await? {
            // The policy that we lack wakes the pod sooner, unless it has gone again.
            return Ok(Outcome::Failed);
        }
        let order = self.order_for(pod, record).await;
        // A pod with further networks waits for Neutron anyway, and gets all of its ports from one call.
        let has_one_port = self.selections_of(pod).is_ok_and(|further| further.is_empty());
        // An earlier attempt, with other annotations, may have left what only `provide` clears away.
        let has_begun = record.is_some_and(|record| record.status.choices.is_some());
        let suited =
            order.as_ref().ok().and_then(Option::as_ref).filter(|it| it.suits_a_pool() && has_one_port && !has_begun);
        let pool = suited.and_then(|order| self.pool_for(pod, &order.class));
        self.withdraw(&pod.key(), pool.as_ref());
        let Some(order) = order? else { return Ok(Outcome::Done) };
        self.arrivals.waits_for(&pod.key(), if pool.is_some() { Awaited::Pool } else { Awaited::Port });
        let placed = match (pool, record) {
            (Some(pool), _) => self.claim(&pool, &order.class, pod, record).await.map(|()| Outcome::Done),
            (None, None) => self.record_and_provide(pod, &order).await,
            (None, Some(record)) => self.resume_providing(pod, &order, record).await,
        };
        placed.inspect_err(|trouble| self.doubt_class(&order.class, trouble))
    }

    /// With `None` the pod waits for its namespace's network, and is woken.
    pub(super) fn usual_network(&self, pod: &Pod) -> Option<PodNetwork> {
        self.context.topology.site().default_class().cloned().or_else(|| self.networks.network_for(pod))
    }

    /// The class with its network as that is now. `None` if no new pod can be of it.
    pub(super) fn current_form_of(&self, class: &PodNetwork) -> Option<PodNetwork> {
        let (site, projects) = (self.context.topology.site(), &self.context.settings.projects);
        let of_namespace = self.context.network_records.in_group(class.id.as_str());
        let network = match site.default_class() {
            _ if of_namespace.iter().any(|it| !self.has_namespace(it.namespace())) => return None,
            _ if class.chosen.subnets && of_namespace.iter().any(|it| it.status.network.is_none()) => return None,
            _ if class.chosen.subnets => class.clone(),
            Some(shared) => shared.clone(),
            None => of_namespace.iter().find_map(|it| it.status.network.clone())?,
        };
        let may_be_named = |project| projects.of_pods && is_allowed(project, projects, site.project.as_ref());
        let has_project = class.project == site.project || class.project.as_ref().is_some_and(may_be_named);
        let PodNetwork { project, security_groups, chosen, .. } = class.clone();
        let current = PodNetwork { project, security_groups, chosen, ..network };
        (has_project && self.policies.could_give(&class.chosen, &class.security_groups)).then_some(current)
    }
}
