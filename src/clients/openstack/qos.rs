//! The QoS policies that implement Kubernetes' bandwidth annotations. Pods with the same limits share one policy.

use reqwest::Method;
use serde::Deserialize;
use serde_json::json;

use super::{Error, Neutron};
use crate::api::Id;
use crate::api::mark::{Mark, Owner};
use crate::api::neutron::Direction;
use crate::api::pod_options::Bandwidth;
use crate::api::qos::QosPolicy;

impl Neutron {
    /// Finds or creates the QoS policy for these limits, and corrects its rules. Rules are created by separate calls,
    /// so an existing policy may still lack some.
    pub async fn ensure_qos_policy(
        &self,
        limits: Bandwidth,
        cluster: &str,
        project: Option<&Id>,
        tags: &[String],
    ) -> Result<Id, Error> {
        let [ingress, egress] = [limits.ingress, limits.egress].map(Option::unwrap_or_default);
        let mark = Mark { cluster: cluster.into(), owner: Owner::Bandwidth(format!("{ingress}/{egress}")) }.to_string();
        let _guard = self.qos_policy_locks.lock(&mark).await;
        let mut filters = vec![("description", &*mark)];
        filters.extend(project.map(|id| ("project_id", id.as_str())));
        let found = self.list::<QosPolicy>(&filters).await?.into_iter().filter(|it| it.description == mark);
        let policy = match found.min_by_key(|it| it.identity.id.clone()) {
            Some(policy) => policy,
            None => self.create_qos_policy(&format!("kuryr-in-{ingress}k-out-{egress}k"), &mark, project).await?,
        };
        let rules = ["qos", "policies", policy.identity.id.as_str(), "bandwidth_limit_rules"];
        for (direction, wanted) in [(Direction::Ingress, limits.ingress), (Direction::Egress, limits.egress)] {
            let present = policy.limits.iter().find(|it| it.direction == direction);
            if present.map(|it| it.max_kbps) == wanted {
                continue;
            }
            if let Some(changed) = present {
                self.write(Method::DELETE, &[&rules[..], &[changed.id.as_str()]].concat(), None).await?;
            }
            if let Some(kbit) = wanted {
                let body = json!({"bandwidth_limit_rule": {"direction": direction, "max_kbps": kbit}});
                self.write(Method::POST, &rules, Some(body)).await?;
            }
        }
        self.tag::<QosPolicy>(&policy.identity.id, &policy.tags, tags).await?;
        Ok(policy.identity.id)
    }

    pub async fn create_qos_policy(&self, name: &str, mark: &str, project: Option<&Id>) -> Result<QosPolicy, Error> {
        #[derive(Deserialize)]
        struct Made {
            policy: QosPolicy,
        }
        let mut fields = json!({"name": name, "description": mark});
        project.iter().for_each(|id| fields["project_id"] = json!(id));
        Ok(self
            .write(Method::POST, &["qos", "policies"], Some(json!({"policy": fields})))
            .await?
            .json::<Made>()?
            .policy)
    }

    /// Deletes the QoS policy if this cluster created it and no port uses it any more.
    pub async fn delete_qos_policy_if_unused(&self, id: &Id, cluster: &str) -> Result<(), Error> {
        let is_ours = |it: &QosPolicy| {
            it.identity.id == *id && Mark::parse(&it.description).is_some_and(|it| it.cluster == cluster)
        };
        if !self.list_if_supported(&[("id", id.as_str())]).await?.iter().any(is_ours) {
            return Ok(());
        }
        match self.delete::<QosPolicy>(id).await {
            Err(error) if error.is_kind("QosPolicyInUse") => Ok(()),
            outcome => outcome,
        }
    }
}
