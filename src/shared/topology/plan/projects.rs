//! Which project a namespace's ports, network, groups and balancers belong to.

use crate::api::Id;
use crate::api::namespace::{Namespace, ProjectRefused};
use crate::config::Projects;

/// Each has a driver of its own in `kuryr.conf`.
#[derive(Clone, Copy, Debug)]
pub enum Asset {
    Port,
    Network,
    Group,
    Balancer,
}

impl Asset {
    pub fn follows_annotation(self, settings: &Projects) -> bool {
        match self {
            Self::Port => settings.of_pods,
            Self::Network => settings.of_networks,
            Self::Group => settings.of_policies,
            Self::Balancer => settings.of_services,
        }
    }

    /// For a list of all that we may have made of this kind. An admin's list would hold the whole cloud's.
    pub fn sole_project<'a>(self, settings: &Projects, usual: Option<&'a Id>) -> Option<&'a Id> {
        usual.filter(|_| !self.follows_annotation(settings))
    }
}

/// A wish that is refused never falls back to `usual`, whose networks and quota are not the tenant's.
pub fn project_of(
    asset: Asset,
    namespace: &Namespace,
    settings: &Projects,
    usual: Option<&Id>,
) -> Result<Option<Id>, ProjectRefused> {
    let wish = namespace.project.as_deref().map(str::trim).filter(|text| !text.is_empty());
    let Some(text) = wish.filter(|_| asset.follows_annotation(settings)) else { return Ok(usual.cloned()) };
    let namespace = namespace.name().into();
    // Neutron takes any text for a project, so a name would quietly make resources that nobody owns.
    match text.parse::<Id>().ok().filter(Id::is_keystones) {
        None => Err(ProjectRefused::Malformed { namespace, text: format!("{text:?}") }),
        Some(project) if is_allowed(&project, settings, usual) => Ok(Some(project)),
        Some(project) => Err(ProjectRefused::NotAllowed { namespace, project }),
    }
}

pub fn is_allowed(project: &Id, settings: &Projects, usual: Option<&Id>) -> bool {
    usual == Some(project) || settings.allows_any || settings.allowed.iter().any(|id| id == project.as_str())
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
        let choose = |asset, text: &str| {
            let namespace = from(json!({"metadata": {"name": "shop", "annotations": {PROJECT_ANNOTATION: text}}}));
            project_of(asset, &namespace, &settings, Some(&id("usual")))
        };
        assert_eq!(choose(Asset::Port, &ours), Ok(Some(id(&ours))));
        assert_eq!(choose(Asset::Port, ""), Ok(Some(id("usual"))));
        assert_eq!(choose(Asset::Balancer, &theirs), Ok(Some(id("usual"))));
        assert!(matches!(choose(Asset::Port, &theirs), Err(ProjectRefused::NotAllowed { .. })));
        assert!(matches!(choose(Asset::Port, "admin"), Err(ProjectRefused::Malformed { .. })));
    }
}
