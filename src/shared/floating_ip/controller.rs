//! Lists, allocates, attaches and deletes floating IPs in Neutron.

use std::net::IpAddr;

use reqwest::StatusCode;
use serde_json::json;
use tracing::{info, warn};

use super::plan::{
    ExternalNetwork, FloatingIpInputs, FloatingIpPlan, FloatingIpSpec, Handover, plan_floating_ip, status_entry,
};
use crate::api::Id;
use crate::api::kuryr_load_balancer::PublicIp;
use crate::api::mark::Mark;
use crate::api::neutron::FloatingIp;
use crate::clients::openstack::{Error, Neutron};

pub struct NewFloatingIp<'a> {
    pub network: &'a Id,
    pub subnet: Option<&'a Id>,
    pub port: Option<&'a Id>,
    /// The port's address to attach to. Neutron requires it if the port has several IPv4 addresses.
    pub fixed_address: Option<IpAddr>,
    pub project: Option<&'a Id>,
    pub mark: &'a Mark,
}

/// Tags take a call of their own, so each pass adds those that an earlier one did not get to. A floating IP without
/// this mark is the user's, and is left alone.
pub async fn tag_if_ours(neutron: &Neutron, ip: &FloatingIp, mark: &Mark, tags: &[String]) -> Result<(), Error> {
    if ip.mark().as_ref() != Some(mark) {
        return Ok(());
    }
    match neutron.tag::<FloatingIp>(&ip.id, &ip.tags, tags).await {
        // The floating IP works without its tags, and a retry would be refused again.
        Err(error) if error.has_status(StatusCode::FORBIDDEN) => {
            warn!("Floating IP {} does not get the tags in resource_tags. {error}", ip.floating_ip_address);
            Ok(())
        }
        outcome => outcome,
    }
}

pub async fn allocate(neutron: &Neutron, request: &NewFloatingIp<'_>) -> Result<FloatingIp, Error> {
    let mut fields = json!({
        "floating_network_id": request.network, "port_id": request.port, "description": request.mark.to_string(),
    });
    for (name, id) in [("subnet_id", request.subnet), ("project_id", request.project)] {
        id.iter().for_each(|id| fields[name] = json!(id));
    }
    request.fixed_address.iter().for_each(|address| fields["fixed_ip_address"] = json!(address));
    neutron.create(fields).await
}

/// Lists every floating IP that [`FloatingIpInputs::found`] must contain.
pub async fn list_floating_ips(
    neutron: &Neutron,
    mark: &Mark,
    port: Option<&Id>,
    recorded: Option<&PublicIp>,
    desired: &FloatingIpSpec,
) -> Result<Vec<FloatingIp>, Error> {
    let mut found: Vec<FloatingIp> = neutron.list(&[("description", &mark.to_string())]).await?;
    found.extend(neutron.list_any("port_id", port.as_slice()).await?);
    let named = desired.addresses().iter().chain(recorded.map(|it| &it.ip_addr));
    let unseen = named.filter(|address| found.iter().all(|ip| ip.floating_ip_address != **address));
    found.extend(neutron.list_any("floating_ip_address", &Vec::from_iter(unseen.map(ToString::to_string))).await?);
    found.sort_by(|a, b| a.id.cmp(&b.id));
    found.dedup_by(|a, b| a.id == b.id);
    Ok(found)
}

/// Carries out the plan, and returns the floating IP that the load balancer has afterwards. `kind` and `object` name
/// its owner in the log.
pub async fn apply_floating_ip_plan(
    neutron: &Neutron,
    plan: &FloatingIpPlan<'_>,
    FloatingIpInputs { found, port, mark, project, .. }: &FloatingIpInputs<'_>,
    tags: &[String],
    (kind, object): (&str, &str),
) -> Result<Option<PublicIp>, Error> {
    for (id, description) in &plan.hand_over {
        neutron.describe_floating_ip(id, description).await?;
        info!(object, "Floating IP {id} outlasts {kind} {object}, with the description {description:?}");
    }
    for id in &plan.detach {
        neutron.attach_floating_ip(id, None).await?;
        info!(object, "Detached floating IP {id} from {kind} {object}");
    }
    let created = match plan.allocate {
        Some(external) => Some(allocate_on(neutron, external, *port, *project, mark).await?),
        None => None,
    };
    if let Some((ip, port)) = plan.attach.zip(*port) {
        neutron.attach_floating_ip_if_unchanged(ip, port, None).await?;
    }
    if let Some(ip) = created.as_ref().or(plan.attach) {
        info!(object, "{kind} {object} has the floating IP {}", ip.floating_ip_address);
    }
    let kept = found.iter().find(|ip| plan.result.as_ref().is_some_and(|kept| kept.ip_id == ip.id));
    if let Some(ip) = created.as_ref().or(kept) {
        tag_if_ours(neutron, ip, mark, tags).await?;
        if let Some(description) = &plan.describe {
            neutron.describe_floating_ip(&ip.id, description).await?;
        }
    }
    for id in &plan.delete {
        neutron.delete::<FloatingIp>(id).await?;
        info!(object, "Deleted floating IP {id} of {kind} {object}");
    }
    Ok(created.map(|ip| status_entry(&ip, true)).or_else(|| plan.result.clone()))
}

/// Allocates from the first of the network's subnets that has a free address.
async fn allocate_on(
    neutron: &Neutron,
    ExternalNetwork { network, subnets }: &ExternalNetwork,
    port: Option<&Id>,
    project: Option<&Id>,
    mark: &Mark,
) -> Result<FloatingIp, Error> {
    let mut subnets = subnets.iter().peekable();
    loop {
        let request = NewFloatingIp { network, subnet: subnets.next(), port, fixed_address: None, project, mark };
        match allocate(neutron, &request).await {
            Err(error) if subnets.peek().is_some() && error.refusal().is_some_and(|it| is_exhausted(&it.kind)) => {}
            outcome => return outcome,
        }
    }
}

/// Whether this type of Neutron's errors says that no address is left.
pub fn is_exhausted(kind: &str) -> bool {
    ["IpAddressGenerationFailure", "ExternalIpAddressExhausted"].contains(&kind)
}

/// Deletes the floating IP if Kuryr allocated it for this owner, and only detaches it if a user provided it or
/// another Service shares it.
pub async fn release_floating_ip(
    neutron: &Neutron,
    mark: &Mark,
    port: Option<&Id>,
    recorded: Option<&PublicIp>,
    handover: &Handover,
    owner: (&str, &str),
) -> Result<(), Error> {
    let desired = &FloatingIpSpec::None;
    let found = &list_floating_ips(neutron, mark, port, recorded, &FloatingIpSpec::None).await?;
    let inputs = FloatingIpInputs { desired, found, recorded, port, mark, project: None, published: &[], handover };
    apply_floating_ip_plan(neutron, &plan_floating_ip(&inputs), &inputs, &[], owner).await.map(drop)
}

/// Detaches the floating IP if it is attached to one of `ports`. If someone has moved it elsewhere, it stays there.
pub async fn detach_floating_ip(neutron: &Neutron, floating_ip: &Id, ports: &[&Id]) -> Result<(), Error> {
    let found = neutron.list_any::<FloatingIp>("id", &[floating_ip]).await?;
    match found.iter().flat_map(|ip| &ip.port_id).any(|port| ports.contains(&port)) {
        true => neutron.attach_floating_ip(floating_ip, None).await,
        false => Ok(()),
    }
}
