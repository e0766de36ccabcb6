//! The ports that a pod is to have: one of its class, and one for each further network that it names.

use super::{Ports, Trouble};
use crate::model::further::{NETWORKS_ANNOTATION, NetworkAttachmentDefinition, Selection};
use crate::model::neutron::{Network, Subnet};
use crate::model::plug::Driver;
use crate::model::pod::Pod;
use crate::model::pod_network::PodNetwork;
use crate::plan::further::{Invalid, check_addresses, selections, target};
use crate::plan::pod_network::{Anchor, pod_network};
use crate::plan::wishes::Wish;

impl Ports<'_> {
    pub(super) fn selections_of(&self, pod: &Pod) -> Result<Vec<Selection>, Invalid> {
        match self.context.settings.drivers.further.as_ref().zip(pod.annotation(NETWORKS_ANNOTATION)) {
            Some((settings, annotation)) => selections(annotation, pod.namespace(), &settings.prefix),
            None => Ok(Vec::new()),
        }
    }

    /// The first interface's comes first.
    pub(super) async fn wishes_of(&self, pod: &Pod, class: &PodNetwork) -> Result<Vec<Wish>, Trouble> {
        let driver = self.driver_of(&pod.spec.node_name)?;
        let mut wishes = vec![self.wish(pod, class.clone(), driver, None).await?];
        let Some(settings) = &self.context.settings.drivers.further else { return Ok(wishes) };
        for selection in self.selections_of(pod)? {
            let definition: Option<NetworkAttachmentDefinition> =
                self.context.cluster.get(&selection.definition).await?;
            let target = target(&selection.definition, definition.as_ref(), driver, settings)?;
            let network = match &target.subnet {
                Some(subnet) => self.further_network(&selection, subnet, class).await?,
                None => class.clone(),
            };
            check_addresses(&selection, &network)?;
            wishes.push(self.wish(pod, network, target.driver, Some(selection)).await?);
        }
        Ok(wishes)
    }

    async fn wish(
        &self,
        pod: &Pod,
        network: PodNetwork,
        driver: Driver,
        selection: Option<Selection>,
    ) -> Result<Wish, Trouble> {
        match self.anchor(&pod.spec.node_name, driver).await? {
            Anchor::AddressPairs(parent) if parent.network != network.id => {
                Err(Trouble::OtherNetwork { wanted: network.id, parent: parent.port, has: parent.network })
            }
            anchor => Ok(Wish { network, anchor, selection }),
        }
    }

    /// In the pod's own project and groups, or a further interface would be a way around its policies.
    async fn further_network(
        &self,
        selection: &Selection,
        reference: &str,
        class: &PodNetwork,
    ) -> Result<PodNetwork, Trouble> {
        let neutron = &self.context.neutron;
        let unusable = |cause: String| Invalid::Definition(selection.definition.clone(), cause);
        let mut found: Vec<Subnet> = neutron.find(reference).await?;
        let subnet = found.pop().filter(|_| found.is_empty()).ok_or_else(|| {
            unusable(format!("Neutron has no single subnet {reference:?}. Take an id from `openstack subnet list`"))
        })?;
        let network: Option<Network> = neutron.list_any("id", &[&subnet.network_id]).await?.pop();
        let network =
            network.ok_or_else(|| unusable(format!("Neutron hides the network of subnet {reference:?}. Share it")))?;
        // Neutron refuses groups there.
        let groups =
            if network.port_security_enabled == Some(false) { Vec::new() } else { class.security_groups.clone() };
        Ok(pod_network(&self.context.settings.pods, class.project.clone(), network, vec![subnet], groups))
    }
}
