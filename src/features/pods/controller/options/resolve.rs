//! Resolves a pod's annotations into `ResolvedOptions`. If any option is refused, the pod gets no port at all.

use std::sync::Arc;

use crate::api::Object;
use reqwest::StatusCode;

use super::PodOptions;
use super::lookup::Requester;
use super::restore_port::without_kuryr_resources;
use crate::api::event::BANDWIDTH_NOT_LIMITED;
use crate::api::kuryr_port::KuryrPort;
use crate::api::mark::Owner;
use crate::api::namespace::Namespace;
use crate::api::neutron::{FloatingIp, NamedPort, Network, Port, Subnet};
use crate::api::plug::Driver;
use crate::api::pod::Pod;
use crate::api::pod_network::PodNetwork;
use crate::api::pod_options::{Bandwidth, FLOATING_IP};
use crate::api::qos::QosPolicy;
use crate::api::{Id, ObjectKey};
use crate::features::pods::controller::error::PodError;
use crate::features::pods::controller::waiting::{PendingPods, WaitReason};
use crate::features::pods::plan::options::borrowed_port::plan_borrowing;
use crate::features::pods::plan::options::floating_ip::{
    FloatingIpSource, existing_floating_ip, require_no_other_floating_ip, status_entry,
};
use crate::features::pods::plan::options::network::subnet_containing;
use crate::features::pods::plan::options::request::{
    ADDRESS, DNS_NAME, FLOATING_NETWORK, PORT, QOS_POLICY, Request, SECURITY_GROUPS, SUBNET, parse_request,
};
use crate::features::pods::plan::options::{OptionError, PortAttributes, PortSource, ResolvedOptions};
use crate::shared::plan::grants::{NamespaceGrants, has_any};
use crate::shared::topology::plan::projects::ProjectResource;

impl PodOptions<'_> {
    /// Returns `None` if the pod has to wait for its namespace, its network or a security group. It is requeued when
    /// that is ready.
    pub async fn resolve_annotations(
        &self,
        pod: &Pod,
        kuryr_port: Option<&KuryrPort>,
        pending_pods: &PendingPods,
    ) -> Result<Option<ResolvedOptions>, PodError> {
        let Some(namespace) = self.namespace_of(pod).await? else { return Ok(None) };
        let Some(project) = self.topology.project_of(self.caches, ProjectResource::Port, pod.namespace())? else {
            return Ok(None);
        };
        let request = parse_request(pod, &namespace)?;
        let requester = Requester { namespace: pod.namespace(), project: project.as_ref() };
        let waits_for = |awaited| pending_pods.set_wait_reason(&pod.key(), awaited);
        waits_for(WaitReason::Options);
        let placement = self.placement(requester, &request).await?;
        let source = self.resolve_source(pod, requester, &request, kuryr_port).await?;
        let floating = self.resolve_floating_ip(requester, &request).await?;
        if let (PortSource::Borrowed(borrowed), Some(floating)) = (&source, &floating) {
            require_no_other_floating_ip(&borrowed.1, floating)?;
        }
        let network = match &source {
            PortSource::Borrowed(borrowed) => {
                let mut network = self.network_of_port(&borrowed.0).await?;
                network.chosen.groups = borrowed.0.has_port_security().then(|| borrowed.1.security_groups.clone());
                Some(network)
            }
            _ => placement.network.or_else(|| self.default_network(pod)),
        };
        let Some(mut class) = network else {
            waits_for(WaitReason::Network);
            return Ok(None);
        };
        if class.chosen.subnets {
            let key = if request.port.is_some() { PORT } else { SUBNET };
            self.claim_ranges(&class).map_err(|why| OptionError::invalid(key, why))?;
        }
        if class.chosen.unfiltered && placement.groups.is_some() {
            let why = "the pod's network or port has no port security. Turn that on, or remove the annotation";
            return Err(OptionError::invalid(SECURITY_GROUPS, why).into());
        }
        class.chosen.groups = placement.groups.or(class.chosen.groups);
        let attributes = self.resolve_attributes(pod, requester, &request, &class, &source).await?;
        waits_for(WaitReason::SecurityGroups);
        let groups = self.policies.groups_for(pod, &class.chosen, None).await;
        let class =
            groups.map(|security_groups| PodNetwork { project, security_groups: security_groups.into(), ..class });
        Ok(class.map(|class| ResolvedOptions { class, attributes, source, floating }))
    }

    /// If the namespace has any grant, it is read from the API server and not from the cache. The watches of Pods and
    /// Namespaces are not ordered, and a default that was set just before the pod must not be missed.
    async fn namespace_of(&self, pod: &Pod) -> Result<Option<Arc<Namespace>>, PodError> {
        let key = ObjectKey::cluster_wide(pod.namespace());
        match has_any(&self.settings.grants, pod.namespace()) {
            true => Ok(self.clients.kubernetes.get(&key).await?.map(Arc::new)),
            false => Ok(self.caches.namespaces.get(&key)),
        }
    }

    async fn resolve_source(
        &self,
        pod: &Pod,
        requester: Requester<'_>,
        request: &Request,
        kuryr_port: Option<&KuryrPort>,
    ) -> Result<PortSource, PodError> {
        let neutron = &self.clients.neutron;
        let grants = &self.settings.grants;
        if request.lasting {
            NamespaceGrants { list: &grants.lasting_addresses, namespace: requester.namespace }
                .require_any("lasting addresses")?;
            return Ok(PortSource::Lasting);
        }
        let Some(reference) = &request.port else { return Ok(PortSource::Own) };
        let id = self.find_for_annotation::<NamedPort>(PORT, &grants.ports, requester, reference).await?.identity.id;
        if self.binder.driver_of(&pod.spec.node_name)?.is_nested() {
            return Err(OptionError::invalid(
                PORT,
                format!("the pod's node is nested. Use {ADDRESS}, or another node"),
            )
            .into());
        }
        let deleted = || OptionError::invalid(PORT, format!("port {id} has been deleted. Choose another"));
        self.borrow(pod, kuryr_port, neutron.port(&id).await?.ok_or_else(deleted)?).await
    }

    pub(super) async fn borrow(
        &self,
        pod: &Pod,
        kuryr_port: Option<&KuryrPort>,
        port: Port,
    ) -> Result<PortSource, PodError> {
        let neutron = &self.clients.neutron;
        let floating: Vec<FloatingIp> = neutron.list_if_supported(&[("port_id", port.id.as_str())]).await?;
        let mark = self.clients.mark(Owner::Pod(pod.uid().into()));
        let recorded = kuryr_port.and_then(|it| it.pod_options().borrowed_port.as_ref());
        let floating = floating.into_iter().filter(|ip| ip.mark().is_none());
        let mut borrowed_port = plan_borrowing(&port, floating.map(|ip| ip.id).collect(), &mark, recorded)?;
        if port.borrower().is_some() && recorded != Some(&borrowed_port) {
            // The KuryrPort that held the port's original state has been removed by force. The best guess is the
            // current state without what Kuryr added.
            (borrowed_port.security_groups, borrowed_port.qos_policy) =
                without_kuryr_resources(neutron, &borrowed_port.security_groups, borrowed_port.qos_policy.as_ref())
                    .await?;
        }
        Ok(PortSource::Borrowed((port, borrowed_port).into()))
    }

    pub(super) async fn network_of_port(&self, port: &Port) -> Result<PodNetwork, PodError> {
        let ids = Vec::from_iter(port.fixed_ips.iter().map(|ip| &ip.subnet_id));
        let mut subnets: Vec<Subnet> = self.clients.neutron.list_any("id", &ids).await?;
        subnets.sort_by_key(|subnet| subnet.cidr);
        let mut network = self.chosen_network(PORT, subnets).await?;
        network.chosen.unfiltered = !port.has_port_security();

        Ok(network)
    }

    async fn resolve_floating_ip(
        &self,
        requester: Requester<'_>,
        request: &Request,
    ) -> Result<Option<FloatingIpSource>, PodError> {
        let grants = &self.settings.grants;
        if let Some(address) = request.floating_ip {
            let text = address.to_string();
            NamespaceGrants { list: &grants.floating_ips, namespace: requester.namespace }
                .require("floating IP", &text)?;
            let found = self.clients.neutron.list_if_supported(&[("floating_ip_address", &text)]).await?;
            return Ok(Some(FloatingIpSource::Existing(status_entry(existing_floating_ip(&found, address.into())?))));
        }
        let Some(reference) = &request.floating_network else { return Ok(None) };
        let network: Network =
            self.find_for_annotation(FLOATING_NETWORK, &grants.external_networks, requester, reference).await?;
        if !network.external {
            let why = format!("{reference:?} is not external. Take one from `openstack network list --external`");
            return Err(OptionError::invalid(FLOATING_NETWORK, why).into());
        }
        Ok(Some(FloatingIpSource::New(network.identity.id)))
    }

    async fn resolve_attributes(
        &self,
        pod: &Pod,
        requester: Requester<'_>,
        request: &Request,
        class: &PodNetwork,
        source: &PortSource,
    ) -> Result<PortAttributes, PodError> {
        let grants = &self.settings.grants;
        let mut attributes = PortAttributes { addresses: request.addresses.clone(), ..PortAttributes::default() };
        if let PortSource::Borrowed(borrowed) = source {
            attributes.qos_policy = borrowed.1.qos_policy.clone();
            attributes.dns_name = borrowed.1.dns_name.clone();
        }
        for address in &request.addresses {
            let subnet = subnet_containing(class, *address)?.id.as_str();
            let found = self.find_for_annotation::<Subnet>(ADDRESS, &grants.subnets, requester, subnet).await;
            found.map_err(|error| error.needed_for(format!("the address {address}")))?;
        }
        if let Some(name) = &request.dns_name {
            NamespaceGrants { list: &grants.dns_names, namespace: requester.namespace }.require("DNS name", name)?;
            self.require_extension(DNS_NAME, "dns-integration").await?;
            attributes.dns_name.clone_from(name);
        }
        if let Some(reference) = &request.qos_policy {
            if !(NamespaceGrants { list: &grants.qos_policies, namespace: requester.namespace }).is_empty() {
                self.require_extension(QOS_POLICY, "qos").await?;
            }
            let policy: QosPolicy =
                self.find_for_annotation(QOS_POLICY, &grants.qos_policies, requester, reference).await?;
            attributes.qos_policy = Some(policy.identity.id);
        }
        self.require_bound_port(pod, request)?;
        if request.bandwidth != Bandwidth::default() {
            match self.bandwidth_policy(pod, request.bandwidth, class, attributes.qos_policy.is_some()).await? {
                Ok(policy) => attributes.qos_policy = Some(policy),
                Err(why) => {
                    let message = format!("The pod's bandwidth annotations have no effect: {why}.");
                    self.clients.events.warn(pod.reference(), BANDWIDTH_NOT_LIMITED, message, None);
                }
            }
        }
        Ok(attributes)
    }

    async fn has_extension(&self, alias: &str) -> Result<bool, PodError> {
        Ok(self.clients.neutron.extensions().await?.contains(alias))
    }

    async fn require_extension(&self, key: &str, alias: &str) -> Result<(), PodError> {
        let why = format!(
            "Neutron lacks the extension {alias}. Have the cloud's administrator enable it, or remove the annotation"
        );
        if self.has_extension(alias).await? { Ok(()) } else { Err(OptionError::invalid(key, why).into()) }
    }

    /// Refuses the options that cannot work with nested-macvlan, where the pod's traffic passes through the VM's port
    /// and never through its own.
    fn require_bound_port(&self, pod: &Pod, request: &Request) -> Result<(), PodError> {
        let options = [
            (SECURITY_GROUPS, !request.groups.is_empty()),
            (FLOATING_IP, request.floating_ip.is_some()),
            (FLOATING_NETWORK, request.floating_network.is_some()),
            (QOS_POLICY, request.qos_policy.is_some()),
        ];
        match options.into_iter().find(|(_, is_set)| *is_set) {
            Some((key, _)) if self.binder.driver_of(&pod.spec.node_name)? == Driver::NestedMacvlan => {
                Err(OptionError::invalid(key, "it can have no effect with nested-macvlan. Choose another node").into())
            }
            _ => Ok(()),
        }
    }

    /// Returns the QoS policy that enforces the pod's bandwidth annotations, or `Ok(Err(..))` with the reason why there
    /// is none. The pod then starts without a limit, as it does with any CNI plugin that cannot limit it.
    ///
    /// No policy is used if the port or its network already has one. A port's policy overrides its network's, so any
    /// pod could otherwise lift a limit that an operator has set.
    async fn bandwidth_policy(
        &self,
        pod: &Pod,
        limits: Bandwidth,
        class: &PodNetwork,
        has_policy: bool,
    ) -> Result<Result<Id, &'static str>, PodError> {
        let defaults = self.topology.defaults();
        if self.binder.driver_of(&pod.spec.node_name)? == Driver::NestedMacvlan {
            return Ok(Err("nested-macvlan cannot limit one pod. Choose another node"));
        }
        if !self.has_extension("qos").await? {
            return Ok(Err("Neutron lacks the extension qos. The cloud's administrator can enable it"));
        }
        let networks: Vec<Network> = self.clients.neutron.list_any("id", &[&class.id]).await?;
        if has_policy || networks.iter().any(|network| network.qos_policy_id.is_some()) {
            return Ok(Err("its network or port has a QoS policy, which holds instead. Remove the one or the other"));
        }
        let tags = &self.settings.pods.resource_tags;
        match self
            .clients
            .neutron
            .ensure_qos_policy(limits, &self.clients.cluster_id, defaults.project.as_ref(), tags)
            .await
        {
            // Neutron answers with PolicyCheckError instead of a 403 for a manager who also has the role `service`.
            Err(error) if error.has_status(StatusCode::FORBIDDEN) || error.is_kind("PolicyCheckError") => Ok(Err(
                "Kuryr's user may not create QoS policies. The cloud's administrator can give it the role admin, or manager without service",
            )),
            made => Ok(Ok(made?)),
        }
    }

    /// Returns the network of a pod that asks for none. With `None` the pod has to wait for its namespace's network,
    /// and is requeued when that exists.
    pub(super) fn default_network(&self, pod: &Pod) -> Option<PodNetwork> {
        self.topology.defaults().default_network().cloned().or_else(|| self.networks.network_for(pod))
    }
}
