//! Decides which project the ports, network, security groups and load balancers of a namespace belong to.

use crate::api::Id;
use crate::api::namespace::{Namespace, ProjectRefused};
use crate::config::Projects;

/// The kinds of resource that each have their own project driver in `kuryr.conf`.
#[derive(Clone, Copy, Debug)]
pub enum ProjectResource {
    Port,
    Network,
    SecurityGroup,
    LoadBalancer,
}

impl ProjectResource {
    pub fn follows_annotation(self, settings: &Projects) -> bool {
        match self {
            Self::Port => settings.of_pods,
            Self::Network => settings.of_networks,
            Self::SecurityGroup => settings.of_policies,
            Self::LoadBalancer => settings.of_services,
        }
    }

    /// Returns the project that holds all our resources of this kind, if there is only one. Lists are filtered by it,
    /// because an admin would otherwise get the resources of the whole cloud.
    pub fn sole_project<'a>(self, settings: &Projects, default_project: Option<&'a Id>) -> Option<&'a Id> {
        default_project.filter(|_| !self.follows_annotation(settings))
    }
}

/// Returns the project for a namespace's resources of this kind. A refused annotation never falls back to
/// `default_project`, whose networks and quota are not the tenant's.
pub fn project_of(
    kind: ProjectResource,
    namespace: &Namespace,
    settings: &Projects,
    default_project: Option<&Id>,
) -> Result<Option<Id>, ProjectRefused> {
    let annotation = namespace.project.as_deref().map(str::trim).filter(|text| !text.is_empty());
    let Some(text) = annotation.filter(|_| kind.follows_annotation(settings)) else {
        return Ok(default_project.cloned());
    };
    let namespace = namespace.name().into();
    // Neutron accepts any text as a project id, so a name would silently create resources that nobody owns.
    match text.parse::<Id>().ok().filter(Id::is_keystone_id) {
        None => Err(ProjectRefused::Malformed { namespace, text: format!("{text:?}") }),
        Some(project) if is_allowed(&project, settings, default_project) => Ok(Some(project)),
        Some(project) => Err(ProjectRefused::NotAllowed { namespace, project }),
    }
}

pub fn is_allowed(project: &Id, settings: &Projects, default_project: Option<&Id>) -> bool {
    default_project == Some(project) || settings.allows_any || settings.allowed.iter().any(|id| id == project.as_str())
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;
    use crate::api::namespace::PROJECT_ANNOTATION;
    use crate::testing::{from, id};

    #[test]
    fn only_an_allowed_id_is_followed_and_only_where_the_driver_says_so() {
        let ours = "a".repeat(32);
        let theirs = "b".repeat(32);
        let settings = Projects { of_pods: true, allowed: vec![ours.clone()], ..Projects::default() };
        let choose = |kind, text: &str| {
            let namespace = from(json!({"metadata": {"name": "shop", "annotations": {PROJECT_ANNOTATION: text}}}));
            project_of(kind, &namespace, &settings, Some(&id("usual")))
        };
        assert_eq!(choose(ProjectResource::Port, &ours), Ok(Some(id(&ours))));
        assert_eq!(choose(ProjectResource::Port, ""), Ok(Some(id("usual"))));
        assert_eq!(choose(ProjectResource::LoadBalancer, &theirs), Ok(Some(id("usual"))));
        assert!(matches!(choose(ProjectResource::Port, &theirs), Err(ProjectRefused::NotAllowed { .. })));
        assert!(matches!(choose(ProjectResource::Port, "admin"), Err(ProjectRefused::Malformed { .. })));
    }
}
