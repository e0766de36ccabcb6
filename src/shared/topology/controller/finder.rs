//! Looks up the resources that `kuryr.conf` names.

use std::collections::BTreeSet;
use std::sync::Arc;

use futures::future::try_join_all;

use crate::api::Id;
use crate::api::neutron::{Named, Network, Router, SecurityGroup, Subnet};
use crate::api::pod_network::{NamespaceDefaults, NeutronDefaults};
use crate::clients::openstack::{Error, Neutron, Session};
use crate::config::{Located, Place, Pods, Services};
use crate::shared::floating_ip::plan::ExternalNetwork;
use crate::shared::ports::plan::pod_network::pod_network;
use crate::shared::topology::plan::resources as plan;

pub struct Finder<'a> {
    pub neutron: &'a Neutron,
    pub project: Option<&'a Id>,
}

/// Logs in to Keystone, and finds the project and the other resources that pods need.
pub async fn find_defaults(session: &Arc<Session>, settings: &Pods) -> Result<NeutronDefaults, Error> {
    let project = session.account().find_project(&settings.project).await?;
    Finder { neutron: &Neutron::new(session.clone()), project: project.as_ref() }.defaults(settings).await
}

impl Finder<'_> {
    pub async fn find<T: Named>(&self, reference: &str, place: &Place) -> Result<T, Error> {
        Ok(plan::resolve_option(self.neutron.find(reference).await?, reference, self.project, place)?)
    }

    pub async fn find_all<T: Named>(&self, option: &Located<Vec<String>>) -> Result<Vec<T>, Error> {
        try_join_all(option.value.iter().map(|reference| self.find(reference, &option.place))).await
    }

    pub async fn find_external(&self, settings: &Services) -> Result<ExternalNetwork, Error> {
        let place = &settings.external_network.place;
        let remedy = "Take one from `openstack network list --external`";
        let reference =
            settings.external_network.value.as_ref().ok_or_else(|| place.problem("it is not set", remedy))?;
        let network: Network = self.find(reference, place).await?;
        plan::check_external(&network, place).map_or(Ok(()), Err)?;
        let subnet = match &settings.external_subnet.value {
            Some(reference) => Some(self.find::<Subnet>(reference, &settings.external_subnet.place).await?.identity.id),
            None => None,
        };
        Ok(ExternalNetwork { network: network.identity.id, subnets: Vec::from_iter(subnet) })
    }

    pub async fn defaults(&self, settings: &Pods) -> Result<NeutronDefaults, Error> {
        let subnets: Vec<Subnet> = self.find_all(&settings.subnets).await?;
        let network = match subnets.is_empty() {
            true => None,
            false => {
                let id = plan::common_network(&subnets, &settings.subnets.place)?;
                Some(self.find(id.as_str(), &settings.subnets.place).await?)
            }
        };
        // Duplicates are removed because Neutron refuses them. A security group could be named once by id and once by
        // name.
        let groups: Vec<SecurityGroup> = self.find_all(&settings.security_groups).await?;
        let security_groups = Vec::from_iter(groups.into_iter().map(|it| it.identity.id).collect::<BTreeSet<_>>());
        let namespaces = match settings.router.value.as_ref().filter(|_| settings.per_namespace) {
            Some(reference) => {
                let router: Router = self.find(reference, &settings.router.place).await?;
                let pools = self.find_all(&settings.subnet_pools).await?;
                plan::check_pools(&pools, &settings.subnet_pools.place)?;
                Some(NamespaceDefaults { router: router.identity.id, pools })
            }
            None => None,
        };
        let project = self.project.cloned();
        let shared = network.map(|it| pod_network(settings, project.clone(), it, subnets, security_groups.clone()));
        Ok(NeutronDefaults { project, security_groups, shared, namespaces })
    }
}
