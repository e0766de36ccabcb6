//! Finds and deletes the networks, the router and the security group that `bootstrap` created for one cluster.

use reqwest::StatusCode;

use super::plan::signature;
use crate::api::Id;
use crate::api::neutron::{Named, Network, Router, SecurityGroup};
use crate::clients::openstack::{Error, Neutron};
use crate::features::namespaces::controller::tear_down::tear_down;

pub struct Bootstrapped {
    cluster: String,
    networks: Vec<Network>,
    routers: Vec<Router>,
    groups: Vec<SecurityGroup>,
}

fn named<T: Named>(resource: &T) -> String {
    format!("{} {} ({})", T::NOUN, resource.identity().id, resource.identity().name)
}

impl Bootstrapped {
    pub async fn find(neutron: &Neutron, project: Option<&Id>, cluster: &str) -> Result<Self, Error> {
        let signature = signature(cluster);
        let of_project = project.map(|id| ("project_id", id.as_str()));
        let filters = Vec::from_iter([("description", &*signature)].into_iter().chain(of_project));
        let mut found = Self {
            cluster: cluster.into(),
            networks: neutron.list(&filters).await?,
            routers: neutron.list_if_supported(&filters).await?,
            groups: neutron.list(&filters).await?,
        };
        // Neutron may ignore a filter that it does not know, and then lists everything.
        found.networks.retain(|it| it.description == signature);
        found.routers.retain(|it| it.description == signature);
        found.groups.retain(|it| it.description == signature);
        Ok(found)
    }

    pub fn names(&self) -> Vec<String> {
        (self.networks.iter().map(named))
            .chain(self.routers.iter().map(named))
            .chain(self.groups.iter().map(named))
            .collect()
    }

    /// Reports each resource as deleted, or as kept because somebody else uses it.
    pub async fn delete(&self, neutron: &Neutron, mut report: impl FnMut(String)) -> Result<(), Error> {
        for network in &self.networks {
            report(match tear_down(neutron, &network.identity.id, &self.cluster).await? {
                Ok(()) => format!("Deleted {}", named(network)),
                Err(in_use) => format!("{in_use} Then run this again."),
            });
        }
        for router in &self.routers {
            report(delete_unless_in_use(neutron, router).await?);
        }
        for group in &self.groups {
            report(delete_unless_in_use(neutron, group).await?);
        }
        Ok(())
    }
}

async fn delete_unless_in_use<T: Named>(neutron: &Neutron, resource: &T) -> Result<String, Error> {
    match neutron.delete::<T>(&resource.identity().id).await {
        Err(error) if error.has_status(StatusCode::CONFLICT) => Ok(format!("The {} stays. {error}", named(resource))),
        outcome => outcome.map(|()| format!("Deleted {}", named(resource))),
    }
}
