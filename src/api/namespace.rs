//! A namespace, reduced to what Kuryr reads: its labels, its project and the default options of its pods.

use kube::api::ObjectMeta;
use serde::Deserialize;

use super::labels::Labels;
use super::pod_options::is_pod_option;
use super::{Id, api_resource};

pub const PROJECT_ANNOTATION: &str = "openstack.org/kuryr-project";

#[derive(Clone, Debug, Default, Deserialize)]
#[serde(from = "WholeNamespace")]
pub struct Namespace {
    pub metadata: ObjectMeta,
    pub labels: Labels,
    /// The value of [`PROJECT_ANNOTATION`].
    pub project: Option<String>,
}
api_resource!(Namespace, "", "Namespace", "namespaces", ClusterResourceScope);

#[derive(Deserialize)]
struct WholeNamespace {
    metadata: ObjectMeta,
}

impl From<WholeNamespace> for Namespace {
    fn from(WholeNamespace { mut metadata }: WholeNamespace) -> Self {
        let project = metadata.annotations.as_mut().and_then(|all| all.remove(PROJECT_ANNOTATION));
        metadata.annotations.iter_mut().for_each(|all| all.retain(|key, _| is_pod_option(key)));
        Self { labels: metadata.labels.take().into(), project, metadata }
    }
}

impl Namespace {
    pub fn name(&self) -> &str {
        self.metadata.name.as_deref().unwrap_or_default()
    }

    pub fn uid(&self) -> &str {
        self.metadata.uid.as_deref().unwrap_or_default()
    }

    pub fn is_terminating(&self) -> bool {
        self.metadata.deletion_timestamp.is_some()
    }
}

#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
pub enum ProjectRefused {
    #[error(
        "The annotation {PROJECT_ANNOTATION} of namespace {namespace} is {text:.70}, which is no project's id. Take \
         one from `openstack project list`."
    )]
    Malformed { namespace: String, text: String },
    #[error(
        "Namespace {namespace} names project {project}, which is not in [kubernetes] allowed_projects. Add it there, \
         or change the annotation {PROJECT_ANNOTATION}."
    )]
    NotAllowed { namespace: String, project: Id },
}
