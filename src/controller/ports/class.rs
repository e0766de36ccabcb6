//! A pod's class, which is its project, network and security groups, and so where its port comes from.

use super::{Outcome, Ports, Trouble};
use crate::model::kuryr_port::KuryrPort;
use crate::model::pod::Pod;
use crate::model::pod_network::PodNetwork;
use crate::plan::projects::{Asset, is_allowed};

impl Ports<'_> {
    /// Gets a port for a pod that has none.
    pub(super) async fn place(&self, pod: &Pod, record: Option<&KuryrPort>) -> Result<Outcome, Trouble> {
        if let Some((pool, class)) = self.pool_under(pod) {
            self.withdraw(&pod.key(), Some(&pool));
            return self.claim(&pool, &class, pod, record).await.map(|()| Outcome::Done);
        }
        if !self.policies.are_current_in(pod.namespace()).await? {
            // The policy that we lack wakes the pod sooner, unless it has gone again.
            return Ok(Outcome::Failed);
        }
        let class = self.class_of(pod).await;
        // A pod with further networks waits for Neutron anyway, and gets all of its ports from one call.
        let has_one_port = self.selections_of(pod).is_ok_and(|further| further.is_empty());
        let pool = class.as_ref().ok().filter(|_| has_one_port).and_then(|class| self.pool_for(pod, class.as_ref()?));
        self.withdraw(&pod.key(), pool.as_ref());
        let Some(class) = class? else { return Ok(Outcome::Done) };
        let placed = match (pool, record) {
            (Some(pool), _) => self.claim(&pool, &class, pod, record).await.map(|()| Outcome::Done),
            (None, None) => self.record_and_provide(pod, &class).await,
            (None, Some(record)) => self.resume_providing(pod, &class, record).await,
        };
        placed.inspect_err(|trouble| self.doubt_class(&class, trouble))
    }

    /// With `None` the pod waits for its namespace, its network or a group, and is woken.
    pub(super) async fn class_of(&self, pod: &Pod) -> Result<Option<PodNetwork>, Trouble> {
        let Some(project) = self.context.project_of(Asset::Port, pod.namespace())? else { return Ok(None) };
        let network = self.context.topology.site().default_class().cloned().or_else(|| self.networks.network_for(pod));
        let groups = self.policies.groups_for(pod, None).await;
        Ok(network.zip(groups).map(|(network, security_groups)| PodNetwork { project, security_groups, ..network }))
    }

    /// The class with its network as that is now. `None` if no new pod can be of it.
    pub(super) fn current_form_of(&self, class: &PodNetwork) -> Option<PodNetwork> {
        let (site, projects) = (self.context.topology.site(), &self.context.settings.projects);
        let network = match site.default_class() {
            Some(shared) => shared.clone(),
            None => {
                self.context.networks.in_group(class.id.as_str()).iter().find_map(|it| it.status.network.clone())?
            }
        };
        let may_be_named = |project| projects.of_pods && is_allowed(project, projects, site.project.as_ref());
        let has_project = class.project == site.project || class.project.as_ref().is_some_and(may_be_named);
        let current =
            PodNetwork { project: class.project.clone(), security_groups: class.security_groups.clone(), ..network };
        (has_project && self.policies.could_give(&class.security_groups)).then_some(current)
    }
}
