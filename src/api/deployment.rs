//! A Deployment, reduced to the pods that it has yet to create.

use std::sync::Arc;

use kube::api::ObjectMeta;
use serde::Deserialize;

use super::pod::Pod;
use super::{api_resource, if_readable};

#[derive(Clone, Debug, Deserialize)]
#[serde(from = "WholeDeployment")]
pub struct Deployment {
    pub metadata: ObjectMeta,
    /// The pod template, and how many more pods the Deployment wants of it. Most Deployments want none.
    pub missing: Option<(Arc<Pod>, usize)>,
}
api_resource!(Deployment, "apps", "Deployment", "deployments", NamespaceResourceScope);

#[derive(Deserialize)]
struct WholeDeployment {
    metadata: ObjectMeta,
    spec: Spec,
    #[serde(default)]
    status: Status,
}

#[derive(Deserialize)]
struct Spec {
    replicas: Option<usize>,
    #[serde(default)]
    paused: bool,
    #[serde(default, deserialize_with = "if_readable")]
    template: Option<Pod>,
}

#[derive(Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
struct Status {
    updated_replicas: usize,
}

impl From<WholeDeployment> for Deployment {
    fn from(WholeDeployment { metadata, spec, status }: WholeDeployment) -> Self {
        let count = spec.replicas.unwrap_or(1).saturating_sub(status.updated_replicas);
        let template = spec.template.filter(|_| count > 0 && !spec.paused && metadata.deletion_timestamp.is_none());
        let missing = template.map(|mut pod| {
            pod.metadata.namespace = metadata.namespace.clone().unwrap_or_default().into();
            (Arc::new(pod), count)
        });
        Self { metadata: ObjectMeta { annotations: None, ..metadata }, missing }
    }
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;
    use crate::testing::from;

    #[test]
    fn a_deployment_misses_the_pods_that_do_not_have_its_newest_template() {
        let missing = |replicas: usize, updated: usize, paused: bool| {
            let template = json!({"metadata": {"labels": {"app": "web"}}, "spec": {"containers": []}});
            let spec = json!({"replicas": replicas, "paused": paused, "template": template});
            let status = json!({"replicas": 5, "updatedReplicas": updated});
            from::<Deployment>(json!({"metadata": {"namespace": "shop"}, "spec": spec, "status": status})).missing
        };
        let (pod, count) = missing(5, 2, false).unwrap();
        assert_eq!((pod.namespace(), pod.labels.get("app"), count), ("shop", Some("web"), 3));
        assert_eq!([missing(5, 5, false), missing(3, 5, false), missing(5, 2, true)], [None, None, None]);
    }
}
