//! Recovers the options of a running pod whose KuryrPort has been removed by force. Its annotations may have changed
//! since it started, so its port decides.

use super::PodOptions;
use super::lookup::Requester;
use super::restore_port::without_kuryr_resources;
use crate::api::Id;
use crate::api::kuryr_port::KuryrPort;
use crate::api::mark::Owner;
use crate::api::neutron::{FloatingIp, Port};
use crate::api::pod::Pod;
use crate::api::pod_network::PodNetwork;
use crate::features::pods::controller::error::{PodCause, PodError};
use crate::features::pods::controller::waiting::PendingPods;
use crate::features::pods::plan::options::floating_ip::FloatingIpSource;
use crate::features::pods::plan::options::request::Request;
use crate::features::pods::plan::options::{OptionError, PortAttributes, PortSource, ResolvedOptions};
use crate::shared::ports::plan::pod_network::is_on_all_subnets;
use crate::shared::topology::plan::projects::ProjectResource;

impl PodOptions<'_> {
    /// Resolves the pod's options like [`Self::resolve_annotations`], but never moves a running pod off its port.
    pub async fn resolve(
        &self,
        pod: &Pod,
        kuryr_port: Option<&KuryrPort>,
        pending_pods: &PendingPods,
    ) -> Result<Option<ResolvedOptions>, PodError> {
        let requested = self.resolve_annotations(pod, kuryr_port, pending_pods).await;
        let has_answer = matches!(requested, Ok(Some(_)) | Err(PodError::Other(PodCause::Options(_))));
        let port = if has_answer && pod.has_network() { self.port_of_running_pod(pod).await? } else { None };
        match port {
            Some(port) if !matches!(&requested, Ok(Some(resolved)) if resolved.matches(&port)) => {
                self.resolve_from_port(pod, kuryr_port, port).await
            }
            _ => requested,
        }
    }

    /// Returns whether the pod's namespace has grants for the subnets and security groups that this class got from pod
    /// options. A pooled port has no pod's mark, so this check is needed before a running pod gets one back.
    pub async fn is_class_granted(&self, pod: &Pod, class: &PodNetwork) -> Result<bool, PodError> {
        let subnets =
            class.subnets.iter().filter(|_| class.chosen.subnets).map(|subnet| subnet.id.to_string()).collect();
        let groups = class.chosen.groups.iter().flatten().map(Id::to_string).collect();
        let requester = Requester { namespace: pod.namespace(), project: class.project.as_ref() };
        match self.placement(requester, &Request { subnets, groups, ..Request::default() }).await {
            Err(PodError::Other(PodCause::Options(OptionError::NotGranted(_)))) => Ok(false),
            found => found.map(|_| true),
        }
    }

    /// Finds the port that the pod runs on. Anyone who may write a pod's status can put any address there, so the port
    /// must also have the pod's mark.
    async fn port_of_running_pod(&self, pod: &Pod) -> Result<Option<Port>, PodError> {
        let kuryr_port = KuryrPort::for_pod(pod);
        let own = self.clients.mark(Owner::Pod(pod.uid().into()));
        let mut ports = self.ports.ports_marked(&kuryr_port, own.owner.clone()).await?;
        ports.extend(self.clients.neutron.list(&[("device_id", &own.to_string())]).await?);
        let lasting = pod.spec.is_stateful.then(|| self.clients.mark(Owner::Ordinal(pod.key().to_string())));
        if let Some(mark) = &lasting {
            ports.extend(self.ports.ports_marked(&kuryr_port, mark.owner.clone()).await?);
        }
        let has_pods_mark =
            |port: &Port| port.borrower().or(port.mark()).is_some_and(|it| it == own || Some(it) == lasting);
        Ok(ports
            .into_iter()
            .find(|port| has_pods_mark(port) && port.addresses().any(|it| pod.status.addresses.contains(&it))))
    }

    /// Derives the options from the port that the pod runs on, and ignores the annotations.
    async fn resolve_from_port(
        &self,
        pod: &Pod,
        kuryr_port: Option<&KuryrPort>,
        port: Port,
    ) -> Result<Option<ResolvedOptions>, PodError> {
        let neutron = &self.clients.neutron;
        let defaults = self.topology.defaults();
        let Some(project) = self.topology.project_of(self.caches, ProjectResource::Port, pod.namespace())? else {
            return Ok(None);
        };
        let mut class = match self
            .default_network(pod)
            .filter(|default| is_on_all_subnets(default, &port) && port.has_port_security())
        {
            Some(default) => default,
            None => self.network_of_port(&port).await?,
        };
        let (groups, _) = without_kuryr_resources(neutron, &port.security_groups, None).await?;
        class.chosen.groups = Some(groups).filter(|groups| !groups.is_empty() && *groups != defaults.security_groups);
        let Some(groups) = self.policies.groups_for(pod, &class.chosen, None).await else { return Ok(None) };
        class.project = project;
        class.security_groups = groups.into();
        let attached: Vec<FloatingIp> = neutron.list_if_supported(&[("port_id", port.id.as_str())]).await?;
        let floating = attached.into_iter().filter(|ip| ip.mark().is_some()).find_map(|ip| ip.floating_network_id);
        let attributes = PortAttributes {
            qos_policy: port.qos_policy_id.clone(),
            dns_name: port.dns_name.clone(),
            addresses: Vec::new(),
        };
        let source = match port.mark() {
            None => self.borrow(pod, kuryr_port, port).await?,
            Some(mark) if matches!(mark.owner, Owner::Ordinal(_)) => PortSource::Lasting,
            Some(_) => PortSource::Own,
        };
        Ok(Some(ResolvedOptions { class, attributes, source, floating: floating.map(FloatingIpSource::New) }))
    }
}
