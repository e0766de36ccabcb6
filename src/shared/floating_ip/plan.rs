//! Decides which floating IP the load balancer of a Service or an IngressClass gets, and which ones to release.

use std::net::IpAddr;

use serde::Serialize;

use crate::api::Id;
use crate::api::event::{NO_FLOATING_IP, NOT_GRANTED};
use crate::api::kuryr_load_balancer::{Allocation, PublicIp};
use crate::api::mark::Mark;
use crate::api::neutron::FloatingIp;
use crate::api::notices::WarningEvent;
use crate::api::octavia::Vip;
use crate::shared::plan::grants::{NamespaceGrants, grant_remedy};

/// The description that the Python Kuryr gave to the floating IPs that it allocated.
const PYTHON_KURYR_DESCRIPTION: &str = "kuryr_lb";

/// The floating IP that a load balancer should have.
#[derive(Clone, Debug, PartialEq, Serialize)]
pub enum FloatingIpSpec {
    None,
    /// No floating IP, as with `None`, but the Service's status shows the load balancer's own addresses.
    Internal,
    /// The current floating IP stays allocated, but is detached.
    Detached,
    /// Keep the current floating IP if there is one, but do not allocate a new one.
    Keep,
    /// Keep the current floating IP, or allocate one on this network.
    Any(ExternalNetwork),
    /// The address in a Service's `loadBalancerIP`, or in the annotation of an IngressClass.
    Exactly(IpAddr),
    /// Any one of the Service's `externalIPs`, which need not be floating IPs. It is not shown in the Service's status.
    OneOf(Vec<IpAddr>),
}

impl FloatingIpSpec {
    /// Returns the addresses that were requested by name.
    pub fn addresses(&self) -> &[IpAddr] {
        match self {
            Self::Exactly(address) => std::slice::from_ref(address),
            Self::OneOf(addresses) => addresses,
            _ => &[],
        }
    }

    /// Whether the Service has asked not to be reachable by everyone, so that no floating IP may be attached.
    pub fn forbids_public_access(&self) -> bool {
        matches!(self, Self::Internal | Self::Detached)
    }

    /// Returns the addresses for the Service's status, given the floating IP and the VIPs of its load balancer.
    pub fn status_addresses(&self, floating: Option<&PublicIp>, vips: &[Vip]) -> Vec<IpAddr> {
        match self {
            Self::None | Self::Detached | Self::OneOf(_) => Vec::new(),
            Self::Internal => vips.iter().map(|vip| vip.ip_address).collect(),
            Self::Keep | Self::Any(_) | Self::Exactly(_) => Vec::from_iter(floating.map(|ip| ip.ip_addr)),
        }
    }
}

pub struct FloatingIpInputs<'a> {
    pub desired: &'a FloatingIpSpec,
    /// The floating IPs that have the owner's mark, are attached to `port`, are `recorded`, or are named in `desired`.
    pub found: &'a [FloatingIp],
    /// The floating IP in the status of the KuryrLoadBalancer or KuryrIngress.
    pub recorded: Option<&'a PublicIp>,
    /// The load balancer's VIP port, or `None` if the load balancer is gone.
    pub port: Option<&'a Id>,
    pub mark: &'a Mark,
    pub project: Option<&'a Id>,
    /// The addresses that are now in the Service's status.
    pub published: &'a [String],
}

/// The calls to Neutron, in the order in which they must be made, and their result.
#[derive(Debug, Default, PartialEq)]
pub struct FloatingIpPlan<'a> {
    pub delete: Vec<&'a Id>,
    pub detach: Vec<&'a Id>,
    pub allocate: Option<&'a ExternalNetwork>,
    pub attach: Option<&'a Id>,
    /// The floating IP that the load balancer ends up with. It is `None` if a new one has yet to be allocated.
    pub result: Option<PublicIp>,
    /// Whether the Service's status has an address that another controller wrote.
    pub status_is_foreign: bool,
    pub warning: Option<WarningEvent>,
}

/// Whether the Python Kuryr allocated this floating IP for the Service whose KuryrLoadBalancer has `recorded`.
pub fn is_from_python_kuryr(ip: &FloatingIp, recorded: Option<&PublicIp>) -> bool {
    ip.description == PYTHON_KURYR_DESCRIPTION
        && recorded.is_some_and(|it| it.ip_id == ip.id && it.alloc_method == Allocation::Pool)
}

impl FloatingIpInputs<'_> {
    fn is_recorded(&self, ip: &FloatingIp) -> bool {
        self.recorded.is_some_and(|recorded| recorded.ip_id == ip.id)
    }

    fn is_attached(&self, ip: &FloatingIp) -> bool {
        self.port.is_some() && ip.port_id.as_ref() == self.port
    }

    /// Whether Kuryr allocated the floating IP for this owner, and so may delete it.
    fn is_allocated_by_us(&self, ip: &FloatingIp) -> bool {
        is_from_python_kuryr(ip, self.recorded) || ip.mark().as_ref() == Some(self.mark)
    }

    /// Whether the floating IP is already ours, or is unused and in our project. The project matters because an admin's
    /// list has the floating IPs of every project, and the author of a Service must not be able to take those.
    fn is_free(&self, ip: &FloatingIp) -> bool {
        let is_unclaimed = ip.port_id.is_none() && (ip.mark().is_none() || self.is_allocated_by_us(ip));
        self.is_attached(ip) || (is_unclaimed && self.project.is_none_or(|project| ip.project_id == project.as_str()))
    }
}

/// Plans for an owner that may name any free floating IP of the project, such as an IngressClass, which only the
/// operator can create.
pub fn plan_floating_ip<'a>(inputs: &FloatingIpInputs<'a>) -> FloatingIpPlan<'a> {
    plan_with_filter(inputs, |_| true)
}

/// Plans for a Service. It needs a grant to name a floating IP, unless it already has that floating IP.
pub fn plan_with_grants<'a>(inputs: &FloatingIpInputs<'a>, granted: NamespaceGrants<'_>) -> FloatingIpPlan<'a> {
    let may_have = |ip: &FloatingIp| {
        let has_it = inputs.is_attached(ip) || inputs.is_recorded(ip) || inputs.is_allocated_by_us(ip);
        has_it || granted.has_name(&ip.floating_ip_address.to_string())
    };
    let mut plan = plan_with_filter(inputs, may_have);
    let is_named = |address: IpAddr| inputs.desired.addresses().contains(&address);
    let refused =
        inputs.found.iter().find(|ip| is_named(ip.floating_ip_address) && inputs.is_free(ip) && !may_have(ip));
    if let Some(ip) = refused.filter(|_| plan.result.as_ref().is_none_or(|it| !is_named(it.ip_addr))) {
        let namespace = granted.namespace;
        let address = ip.floating_ip_address;
        let remedy = grant_remedy(namespace, address, "floating_ips");
        let message = format!("Namespace {namespace} may not use the floating IP {address}. {remedy}.");
        plan.warning = Some(WarningEvent { reason: NOT_GRANTED, message });
    }
    plan
}

fn plan_with_filter<'a>(inputs: &FloatingIpInputs<'a>, may_have: impl Fn(&FloatingIp) -> bool) -> FloatingIpPlan<'a> {
    let usable = || inputs.found.iter().filter(|ip| inputs.is_free(ip) && may_have(ip));
    let warning = |message| Some(WarningEvent { reason: NO_FLOATING_IP, message });
    let at = |address: &IpAddr| usable().find(|ip| ip.floating_ip_address == *address);
    let current = (usable().find(|ip| inputs.is_attached(ip)))
        .or_else(|| usable().find(|ip| inputs.is_recorded(ip)))
        .or_else(|| usable().find(|ip| inputs.is_allocated_by_us(ip)));
    let ours = inputs
        .found
        .iter()
        .filter(|ip| inputs.is_attached(ip) || inputs.is_allocated_by_us(ip))
        .map(|ip| ip.floating_ip_address);
    let ours: Vec<_> = ours.chain(inputs.recorded.map(|it| it.ip_addr)).map(|address| address.to_string()).collect();
    let mut plan = FloatingIpPlan {
        status_is_foreign: inputs.published.iter().any(|entry| !ours.contains(entry)),
        ..FloatingIpPlan::default()
    };
    let chosen = match inputs.desired {
        FloatingIpSpec::None | FloatingIpSpec::Internal => None,
        FloatingIpSpec::OneOf(addresses) => {
            current.filter(|ip| addresses.contains(&ip.floating_ip_address)).or_else(|| addresses.iter().find_map(at))
        }
        FloatingIpSpec::Keep | FloatingIpSpec::Detached => current,
        _ if plan.status_is_foreign => {
            plan.warning = warning(format!(
                "Another controller has put {:.100} in the Service's status, so Kuryr leaves it to that one. To give \
                 Kuryr only its own Services, set [octavia_defaults] require_load_balancer_class = true.",
                inputs.published.join(", ")
            ));
            current
        }
        FloatingIpSpec::Any(external) => {
            plan.allocate = current.is_none().then_some(external);
            current
        }
        FloatingIpSpec::Exactly(address) => at(address).or_else(|| {
            plan.warning = warning(format!(
                "loadBalancerIP {address} is not a free floating IP of the cluster's project. Create it with \
                 `openstack floating ip create`, detach it, or remove the field."
            ));
            current
        }),
    };
    for ip in inputs.found.iter().filter(|ip| chosen.is_none_or(|chosen| chosen.id != ip.id)) {
        // If someone has attached our floating IP to another port, it is in use there and must not be deleted.
        if inputs.is_allocated_by_us(ip) && (ip.port_id.is_none() || inputs.is_attached(ip)) {
            plan.delete.push(&ip.id);
        } else if inputs.is_attached(ip) && (chosen.is_some() || inputs.is_recorded(ip)) {
            plan.detach.push(&ip.id);
        }
    }
    if *inputs.desired == FloatingIpSpec::Detached {
        plan.detach.extend(chosen.filter(|ip| inputs.is_attached(ip)).map(|ip| &ip.id));
    } else {
        plan.attach = chosen.filter(|ip| !inputs.is_attached(ip)).map(|ip| &ip.id);
    }
    plan.result = chosen.map(|ip| status_entry(ip, inputs.is_allocated_by_us(ip)));
    plan
}

/// Describes the floating IP for the status of a KuryrLoadBalancer or KuryrIngress.
pub fn status_entry(ip: &FloatingIp, is_allocated: bool) -> PublicIp {
    let alloc_method = if is_allocated { Allocation::Pool } else { Allocation::User };
    PublicIp { ip_id: ip.id.clone(), ip_addr: ip.floating_ip_address, alloc_method }
}

/// The external network, and optionally its subnet, on which floating IPs are allocated.
#[derive(Clone, Debug, PartialEq, Serialize)]
pub struct ExternalNetwork {
    pub network: Id,
    pub subnet: Option<Id>,
}
