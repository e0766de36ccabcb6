//! Says what will happen to each Service of cloud-provider-openstack when Kuryr takes over, for `kuryrctl migrate
//! check`.

use std::net::IpAddr;

use serde::Serialize;

use super::annotations::read_annotations;
use super::cloud_provider::{cluster_of, published_address, was_allocated, was_given};
use super::exposure::{is_internal, is_ours_to_publish, requested_source_ranges};
use super::sharing::age;
use crate::api::neutron::FloatingIp;
use crate::api::notices::Notices;
use crate::api::octavia::LoadBalancer;
use crate::api::service::{CLOUD_PROVIDER_FINALIZER, Service};
use crate::config::ControllerSettings;
use crate::shared::plan::grants::{NamespaceGrants, grant_remedy};

#[derive(Debug, Serialize)]
pub struct Move {
    pub object: String,
    pub keeps_address: bool,
    /// What happens, and what to do about it, without the final full stop.
    pub effect: String,
    /// The messages of the Events that the Service will get about its annotations.
    pub notices: Vec<String>,
}

struct Forecast<'a> {
    /// The Services that move over, oldest first.
    services: Vec<&'a Service>,
    floating_ips: &'a [FloatingIp],
    balancers: &'a [LoadBalancer],
    settings: &'a ControllerSettings,
}

/// `floating_ips` and `balancers` are those of the cluster's project.
pub fn forecast(
    services: &[&Service],
    floating_ips: &[FloatingIp],
    balancers: &[LoadBalancer],
    settings: &ControllerSettings,
    is_ovn: bool,
) -> Vec<Move> {
    let moves = |it: &&Service| {
        it.has_finalizer(CLOUD_PROVIDER_FINALIZER) && is_ours_to_publish(it, &settings.services.balancers)
    };
    let mut services = Vec::from_iter(services.iter().copied().filter(moves));
    services.sort_by_cached_key(|service| age(service));
    let forecast = Forecast { services, floating_ips, balancers, settings };
    forecast.services.iter().map(|service| forecast.of(service, is_ovn)).collect()
}

impl Forecast<'_> {
    fn of(&self, service: &Service, is_ovn: bool) -> Move {
        let mut notices = Notices::default();
        let annotations = read_annotations(service, true, is_ovn, &self.settings.grants.certificates, &mut notices);
        let mistakes = is_internal(service).err().into_iter().chain(requested_source_ranges(service).err());
        let obstacle = mistakes.chain(annotations.unenforceable.into_iter().map(|(_, why)| why)).next();
        let outcome = self.outcome(service, obstacle, is_ovn);
        Move {
            object: format!("Service {}", service.key()),
            keeps_address: outcome.is_ok(),
            effect: outcome.unwrap_or_else(|effect| effect),
            notices: notices.iter().map(|(_, text)| text).collect(),
        }
    }

    /// Is an error if the Service does not end up on Kuryr's load balancer with the address that it has now.
    fn outcome(&self, service: &Service, obstacle: Option<String>, is_ovn: bool) -> Result<String, String> {
        let old = self.balancers.iter().find_map(|it| Some((it, cluster_of(it, service)?)));
        let Some(cluster) = &self.settings.services.balancers.cloud_provider_cluster else {
            let name = old.map_or("kubernetes", |(_, cluster)| cluster);
            return Err(format!("It is left alone. Set [octavia_defaults] cloud_provider_cluster_name = {name}"));
        };
        if is_internal(service) == Ok(true) {
            return Err("It is internal, so its address becomes its cluster IP. Point its clients there".into());
        }
        let Some(address) = published_address(service) else { return Ok("It has no address yet, and gets one".into()) };
        let stays = |why: String| format!("{address} stays on the old load balancer, since {why}");
        if let Some(why) = obstacle {
            return Err(stays(why));
        }
        if service.spec.load_balancer_ip.trim().parse().is_ok_and(|named: IpAddr| named != address) {
            return Err(format!("It leaves {address} for its loadBalancerIP. To keep the address, change that field"));
        }
        let ip = self.floating_ips.iter().find(|ip| ip.floating_ip_address == address).ok_or_else(|| {
            stays("it is no floating IP of the project in kuryr.conf. Run Kuryr in the project that has it".into())
        })?;
        let first = self.services.iter().find(|it| published_address(it) == Some(address));
        if let Some(owner) = first.filter(|it| it.uid() != service.uid()) {
            return self.sharing(service, owner, address, is_ovn);
        }
        let granted = NamespaceGrants { list: &self.settings.grants.floating_ips, namespace: service.namespace() };
        let is_free = ip.port_id.is_none() && granted.has_name(&address.to_string());
        if !was_given(ip, self.balancers, service, cluster) && !is_free {
            return Err(format!(
                "It does not get {address}, which is on no load balancer of this Service in the cluster {cluster:?}. \
                 Correct cloud_provider_cluster_name, or detach the address and grant it in [grants] floating_ips"
            ));
        }
        let fate = if was_allocated(ip) { "" } else { ", which Kuryr never deletes" };
        let cleanup = old.map(|(it, _)| format!(". Afterwards, delete the old load balancer {}", it.id));
        Ok(format!("It keeps {address}{fate}{}", cleanup.unwrap_or_default()))
    }

    fn sharing(&self, service: &Service, owner: &Service, address: IpAddr, is_ovn: bool) -> Result<String, String> {
        let (namespace, list) = (service.namespace(), &self.settings.grants.floating_ips);
        let loses = |why: &str| Err(format!("It loses {address} to Service {}. {why}", owner.key()));
        if namespace != owner.namespace() && !(NamespaceGrants { list, namespace }).has_exactly(&address.to_string()) {
            return loses(&grant_remedy(namespace, address, list.option));
        }
        if is_ovn && [service, owner].iter().any(|it| it.affinity_seconds().is_some()) {
            return loses("To share it on the OVN provider, remove sessionAffinity from both");
        }
        Ok(format!("It keeps {address}, and shares it with Service {}", owner.key()))
    }
}
