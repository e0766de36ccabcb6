//! The ports that a pod is to have: one of its class, and one for each further network that it names.

use std::net::IpAddr;

use super::choices::Asker;
use super::{Ports, Trouble};
use crate::config::Flaw;
use crate::model::Mac;
use crate::model::further::{NETWORKS_ANNOTATION, NetworkAttachmentDefinition, Selection};
use crate::model::neutron::Port;
use crate::model::plug::Driver;
use crate::model::pod::Pod;
use crate::model::pod_network::PodNetwork;
use crate::plan::choices::network::reserved;
use crate::plan::choices::request::ADDRESS;
use crate::plan::choices::{Extras, Order, Refusal};
use crate::plan::further::{Invalid, check_addresses, selections, target};
use crate::plan::pod_network::Anchor;
use crate::plan::wishes::Wish;

impl Ports<'_> {
    pub(super) fn selections_of(&self, pod: &Pod) -> Result<Vec<Selection>, Invalid> {
        match self.context.settings.drivers.further.as_ref().zip(pod.annotation(NETWORKS_ANNOTATION)) {
            Some((settings, annotation)) => selections(annotation, pod.namespace(), &settings.prefix),
            None => Ok(Vec::new()),
        }
    }

    /// The first interface's comes first.
    pub(super) async fn wishes_of(&self, pod: &Pod, Order { class, extras, .. }: &Order) -> Result<Vec<Wish>, Trouble> {
        let driver = self.driver_of(&pod.spec.node_name)?;
        let mut wishes = vec![self.wish(pod, class.clone(), driver, None, extras.clone()).await?];
        let Some(settings) = &self.context.settings.drivers.further else { return Ok(wishes) };
        for selection in self.selections_of(pod)? {
            let definition: Option<NetworkAttachmentDefinition> =
                self.context.cluster.get(&selection.definition).await?;
            let target = target(&selection.definition, definition.as_ref(), driver, settings)?;
            let network = self.further_network(pod, &selection, target.subnet.as_deref(), class).await?;
            check_addresses(&selection, &network)?;
            let extras = Extras { addresses: selection.addresses.clone(), ..Extras::default() };
            wishes.push(self.wish(pod, network, target.driver, Some(selection), extras).await?);
        }
        Ok(wishes)
    }

    async fn wish(
        &self,
        pod: &Pod,
        mut network: PodNetwork,
        driver: Driver,
        selection: Option<Selection>,
        extras: Extras,
    ) -> Result<Wish, Trouble> {
        if network.chosen.unfiltered {
            // Neutron refuses groups there.
            network.security_groups.clear();
        }
        if let Some(why) = self.first_reserved(&network, &extras.addresses).await? {
            return Err(match selection {
                Some(_) => Invalid::Annotation(why).into(),
                None => Refusal::invalid(ADDRESS, format!("{why}. Choose another")).into(),
            });
        }
        match self.anchor(&pod.spec.node_name, driver).await? {
            Anchor::AddressPairs(parent) if parent.network != network.id => {
                Err(Trouble::OtherNetwork { wanted: network.id, parent: parent.port, has: parent.network })
            }
            anchor => {
                if let (Anchor::AddressPairs(_), Some(mac)) = (&anchor, selection.as_ref().and_then(|it| it.mac)) {
                    self.require_free_mac(&network, mac).await?;
                }
                Ok(Wish { network, anchor, selection, extras })
            }
        }
    }

    async fn first_reserved(&self, network: &PodNetwork, addresses: &[IpAddr]) -> Result<Option<String>, Trouble> {
        if addresses.is_empty() {
            return Ok(None);
        }
        let services = Vec::from_iter(self.context.service_subnets().await?.iter().map(|subnet| subnet.cidr));
        let nodes = Vec::from_iter(self.context.kube_nodes.all().iter().flat_map(|node| node.addresses.clone()));
        Ok(addresses.iter().find_map(|address| reserved(*address, network, &services, &nodes)))
    }

    /// A macvlan's MAC address is only in an address pair, where Neutron accepts one that another port has.
    async fn require_free_mac(&self, network: &PodNetwork, mac: Mac) -> Result<(), Trouble> {
        let filters = [("network_id", network.id.as_str()), ("mac_address", &mac.to_string())];
        match self.context.neutron.list::<Port>(&filters).await?.iter().any(|port| port.mac_address == mac) {
            true => Err(Invalid::Annotation(format!("another port has the MAC address {mac}")).into()),
            false => Ok(()),
        }
    }

    /// In the pod's own project and groups, or a further interface would be a way around its policies.
    async fn further_network(
        &self,
        pod: &Pod,
        selection: &Selection,
        subnet: Option<&str>,
        class: &PodNetwork,
    ) -> Result<PodNetwork, Trouble> {
        let unusable = |why: String| Invalid::Definition(selection.definition.clone(), why);
        let (asker, mut subnets) = (Asker { namespace: pod.namespace(), project: class.project.as_ref() }, Vec::new());
        let own = || class.subnets.iter().map(|subnet| subnet.id.as_str()).collect();
        for reference in subnet.map_or_else(own, |reference| vec![reference]) {
            let found = self.granted(&self.context.settings.grants.subnets, asker, reference).await;
            let found =
                found.map_err(|trouble| trouble.needed_for(format!("the further network {}", selection.definition)))?;
            subnets.push(found.map_err(|Flaw { cause, cure }| unusable(format!("{cause}. {cure}")))?);
        }
        let mut network =
            self.network_of(subnets).await?.ok_or_else(|| unusable("Neutron hides its network. Share that".into()))?;
        // Its address joins the pod's peer groups, and must mean nobody else there.
        if self.policies.are_enforced() && subnet.is_some() {
            self.fit_in(&mut network).await?.and_then(|()| self.claim_ranges(&network)).map_err(unusable)?;
        }
        Ok(PodNetwork { project: class.project.clone(), security_groups: class.security_groups.clone(), ..network })
    }
}
