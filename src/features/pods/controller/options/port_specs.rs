//! Builds the specs of a pod's ports: one for its first interface, and one for each further network that it names.

use std::net::IpAddr;

use super::PodOptions;
use super::lookup::Requester;
use crate::api::Mac;
use crate::api::network_attachment::{NETWORKS_ANNOTATION, NetworkAttachmentDefinition, Selection};
use crate::api::neutron::Port;
use crate::api::plug::Driver;
use crate::api::pod::Pod;
use crate::api::pod_network::PodNetwork;
use crate::config::InvalidValue;
use crate::features::pods::controller::error::{PodCause, PodError};
use crate::features::pods::plan::further_networks::{
    InvalidNetworks, check_addresses, parse_selections, resolve_target,
};
use crate::features::pods::plan::options::network::why_reserved;
use crate::features::pods::plan::options::request::ADDRESS;
use crate::features::pods::plan::options::{OptionError, PortAttributes, ResolvedOptions};
use crate::features::pods::plan::port_spec::PortSpec;
use crate::shared::ports::plan::pod_network::BindingTarget;

impl PodOptions<'_> {
    pub fn selections_of(&self, pod: &Pod) -> Result<Vec<Selection>, InvalidNetworks> {
        match self.settings.drivers.further.as_ref().zip(pod.annotation(NETWORKS_ANNOTATION)) {
            Some((settings, annotation)) => parse_selections(annotation, pod.namespace(), &settings.prefix),
            None => Ok(Vec::new()),
        }
    }

    /// Returns the specs, beginning with that of the first interface.
    pub async fn port_specs_of(
        &self,
        pod: &Pod,
        ResolvedOptions { class, attributes, .. }: &ResolvedOptions,
    ) -> Result<Vec<PortSpec>, PodError> {
        let driver = self.binder.driver_of(&pod.spec.node_name)?;
        let mut specs = vec![self.port_spec(pod, class.clone(), driver, None, attributes.clone()).await?];
        let Some(settings) = &self.settings.drivers.further else { return Ok(specs) };
        for selection in self.selections_of(pod)? {
            let definition: Option<NetworkAttachmentDefinition> =
                self.clients.kubernetes.get(&selection.definition).await?;
            let target = resolve_target(&selection.definition, definition.as_ref(), driver, settings)?;
            let network = self.further_network(pod, &selection, target.subnet.as_deref(), class).await?;
            check_addresses(&selection, &network)?;
            let attributes = PortAttributes { addresses: selection.addresses.clone(), ..PortAttributes::default() };
            specs.push(self.port_spec(pod, network, target.driver, Some(selection), attributes).await?);
        }
        Ok(specs)
    }

    async fn port_spec(
        &self,
        pod: &Pod,
        mut network: PodNetwork,
        driver: Driver,
        selection: Option<Selection>,
        attributes: PortAttributes,
    ) -> Result<PortSpec, PodError> {
        if network.chosen.unfiltered {
            // Neutron rejects security groups on a port without port security.
            network.security_groups = Default::default();
        }
        if let Some(why) = self.find_reserved_address(&network, &attributes.addresses).await? {
            return Err(match selection {
                Some(_) => InvalidNetworks::Annotation(why).into(),
                None => OptionError::invalid(ADDRESS, format!("{why}. Choose another")).into(),
            });
        }
        match self.binder.binding_target(&pod.spec.node_name, driver).await? {
            BindingTarget::AddressPairs(parent) if parent.network != network.id => {
                Err(PodError::Other(PodCause::OtherNetwork {
                    wanted: network.id,
                    parent: parent.port,
                    has: parent.network,
                }))
            }
            binding_target => {
                if let (BindingTarget::AddressPairs(_), Some(mac)) =
                    (&binding_target, selection.as_ref().and_then(|it| it.mac))
                {
                    self.require_usable_mac(pod, &network, mac).await?;
                }
                Ok(PortSpec { network, binding_target, selection, attributes })
            }
        }
    }

    async fn find_reserved_address(
        &self,
        network: &PodNetwork,
        addresses: &[IpAddr],
    ) -> Result<Option<String>, PodError> {
        if addresses.is_empty() {
            return Ok(None);
        }
        let services = Vec::from_iter(self.topology.service_subnets().await?.iter().map(|subnet| subnet.cidr));
        let nodes = Vec::from_iter(self.caches.nodes.all().iter().flat_map(|node| node.addresses.clone()));
        Ok(addresses.iter().find_map(|address| why_reserved(*address, network, &services, &nodes)))
    }

    /// Fails if the pod can have no macvlan, or if another port has this MAC address. Neutron does not check that for a
    /// macvlan, whose MAC address appears only in an allowed address pair.
    async fn require_usable_mac(&self, pod: &Pod, network: &PodNetwork, mac: Mac) -> Result<(), PodError> {
        if self.binder.must_share_mac(&pod.spec.node_name).await? {
            let why = format!(
                "it asks for {mac}, but since Neutron 28, pods with nested-macvlan have the MAC address of their VM. \
                 Ask for none, or use nested-vlan"
            );
            return Err(InvalidNetworks::Annotation(why).into());
        }
        let filters = [("network_id", network.id.as_str()), ("mac_address", &mac.to_string())];
        match self.clients.neutron.list::<Port>(&filters).await?.iter().any(|port| port.mac_address == mac) {
            true => Err(InvalidNetworks::Annotation(format!("another port has the MAC address {mac}")).into()),
            false => Ok(()),
        }
    }

    /// Resolves a further network. Its port gets the pod's own project and security groups, because the interface would
    /// otherwise bypass the pod's NetworkPolicies.
    async fn further_network(
        &self,
        pod: &Pod,
        selection: &Selection,
        subnet: Option<&str>,
        class: &PodNetwork,
    ) -> Result<PodNetwork, PodError> {
        let unusable = |why: String| InvalidNetworks::Definition(selection.definition.clone(), why);
        let requester = Requester { namespace: pod.namespace(), project: class.project.as_ref() };
        let mut subnets = Vec::new();
        let own = || class.subnets.iter().map(|subnet| subnet.id.as_str()).collect();
        for reference in subnet.map_or_else(own, |reference| vec![reference]) {
            let found = self.find_granted(&self.settings.grants.subnets, requester, reference).await;
            let found =
                found.map_err(|error| error.needed_for(format!("the further network {}", selection.definition)))?;
            subnets.push(found.map_err(|InvalidValue { cause, remedy }| unusable(format!("{cause}. {remedy}")))?);
        }
        let mut network =
            self.network_of(subnets).await?.ok_or_else(|| unusable("Neutron hides its network. Share that".into()))?;
        // Policies will admit this interface's address as the pod's, so nothing else may have the same address.
        if self.policies.are_enforced() && subnet.is_some() {
            self.check_subnets(&mut network).await?.and_then(|()| self.claim_ranges(&network)).map_err(unusable)?;
        }
        Ok(PodNetwork { project: class.project.clone(), security_groups: class.security_groups.clone(), ..network })
    }
}
