//! Recovers the options of a running pod whose KuryrPort has been removed by force. Its annotations may have changed
//! since it started, so its port decides.

use super::PodOptions;
use super::hand_back::less_ours;
use super::lookup::Asker;
use crate::api::Id;
use crate::api::kuryr_port::KuryrPort;
use crate::api::mark::Owner;
use crate::api::neutron::{FloatingIp, Port};
use crate::api::pod::Pod;
use crate::api::pod_network::PodNetwork;
use crate::features::pods::controller::error::{PodCause, PodError};
use crate::features::pods::controller::waiting::Arrivals;
use crate::features::pods::plan::options::floating_ip::Floating;
use crate::features::pods::plan::options::request::Request;
use crate::features::pods::plan::options::{Extras, Order, Refusal, Source};
use crate::shared::ports::plan::pod_network::holds;
use crate::shared::topology::plan::projects::Asset;

impl PodOptions<'_> {
    /// Resolves the pod's options like [`Self::resolve_annotations`], but never moves a running pod off its port.
    pub async fn order_for(
        &self,
        pod: &Pod,
        kuryr_port: Option<&KuryrPort>,
        pending_pods: &Arrivals,
    ) -> Result<Option<Order>, PodError> {
        let requested = self.order_of(pod, kuryr_port, pending_pods).await;
        let has_answer = matches!(requested, Ok(Some(_)) | Err(PodError::Other(PodCause::Choice(_))));
        let port = if has_answer && pod.has_network() { self.port_under(pod).await? } else { None };
        match port {
            Some(port) if !matches!(&requested, Ok(Some(resolved)) if resolved.leads_to(&port)) => {
                self.order_as_found(pod, kuryr_port, port).await
            }
            _ => requested,
        }
    }

    /// Returns whether the pod's namespace has grants for the subnets and security groups that this class got from pod
    /// options. A pooled port has no pod's mark, so this check is needed before a running pod gets one back.
    pub async fn may_have(&self, pod: &Pod, class: &PodNetwork) -> Result<bool, PodError> {
        let subnets =
            class.subnets.iter().filter(|_| class.chosen.subnets).map(|subnet| subnet.id.to_string()).collect();
        let groups = class.chosen.groups.iter().flatten().map(Id::to_string).collect();
        let requester = Asker { namespace: pod.namespace(), project: class.project.as_ref() };
        match self.placement(requester, &Request { subnets, groups, ..Request::default() }).await {
            Err(PodError::Other(PodCause::Choice(Refusal::NotGranted(_)))) => Ok(false),
            found => found.map(|_| true),
        }
    }

    /// Finds the port that the pod runs on. Anyone who may write a pod's status can put any address there, so the port
    /// must also have the pod's mark.
    async fn port_under(&self, pod: &Pod) -> Result<Option<Port>, PodError> {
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
    async fn order_as_found(
        &self,
        pod: &Pod,
        kuryr_port: Option<&KuryrPort>,
        port: Port,
    ) -> Result<Option<Order>, PodError> {
        let neutron = &self.clients.neutron;
        let site = self.topology.site();
        let Some(project) = self.topology.project_of(self.caches, Asset::Port, pod.namespace())? else {
            return Ok(None);
        };
        let mut class =
            match self.usual_network(pod).filter(|default| holds(default, &port) && port.has_port_security()) {
                Some(default) => default,
                None => self.network_under(&port).await?,
            };
        let (groups, _) = less_ours(neutron, &port.security_groups, None).await?;
        class.chosen.groups = Some(groups).filter(|groups| !groups.is_empty() && *groups != site.security_groups);
        let Some(groups) = self.policies.groups_for(pod, &class.chosen, None).await else { return Ok(None) };
        class.project = project;
        class.security_groups = groups;
        let attached: Vec<FloatingIp> = neutron.list_if_known(&[("port_id", port.id.as_str())]).await?;
        let floating = attached.into_iter().filter(|ip| ip.mark().is_some()).find_map(|ip| ip.floating_network_id);
        let attributes =
            Extras { qos_policy: port.qos_policy_id.clone(), dns_name: port.dns_name.clone(), addresses: Vec::new() };
        let source = match port.mark() {
            None => self.borrow(pod, kuryr_port, port).await?,
            Some(mark) if matches!(mark.owner, Owner::Ordinal(_)) => Source::Lasting,
            Some(_) => Source::Own,
        };
        Ok(Some(Order { class, extras: attributes, source, floating: floating.map(Floating::New) }))
    }
}
