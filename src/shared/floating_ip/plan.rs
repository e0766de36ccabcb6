//! Which floating IP leads to the balancer of a Service or an IngressClass.

use std::net::IpAddr;

use serde::Serialize;

use crate::api::Id;
use crate::api::event::{NO_FLOATING_IP, NOT_GRANTED};
use crate::api::kuryr_load_balancer::{Allocation, PublicIp};
use crate::api::mark::Mark;
use crate::api::neutron::FloatingIp;
use crate::api::notices::Complaint;
use crate::api::octavia::Vip;
use crate::shared::plan::grants::{Granted, grant_remedy};

/// Of one that the Python Kuryr allocated.
const INHERITED_DESCRIPTION: &str = "kuryr_lb";

#[derive(Clone, Debug, PartialEq, Serialize)]
pub enum FloatingIpSpec {
    None,
    /// Like `None`, and the Service's status shows the balancer's own addresses.
    Internal,
    /// The one that it has stays allocated, and leads nowhere.
    Detached,
    /// The one that it has, if any, and no new one.
    Keep,
    Any(External),
    /// `loadBalancerIP`.
    Exactly(IpAddr),
    /// `externalIPs`, most of which are no floating IPs. It does not go into the Service's status.
    OneOf(Vec<IpAddr>),
}

impl FloatingIpSpec {
    pub fn addresses(&self) -> &[IpAddr] {
        match self {
            Self::Exactly(address) => std::slice::from_ref(address),
            Self::OneOf(addresses) => addresses,
            _ => &[],
        }
    }

    /// The Service has asked not to be open to everybody.
    pub fn closes(&self) -> bool {
        matches!(self, Self::Internal | Self::Detached)
    }

    /// What the Service's status shows if its balancer has these addresses.
    pub fn published(&self, floating: Option<&PublicIp>, vips: &[Vip]) -> Vec<IpAddr> {
        match self {
            Self::None | Self::Detached | Self::OneOf(_) => Vec::new(),
            Self::Internal => vips.iter().map(|vip| vip.ip_address).collect(),
            Self::Keep | Self::Any(_) | Self::Exactly(_) => Vec::from_iter(floating.map(|ip| ip.ip_addr)),
        }
    }
}

pub struct Situation<'a> {
    pub desired: &'a FloatingIpSpec,
    /// Those that are marked for the Service, attached to `port`, recorded or wished for.
    pub found: &'a [FloatingIp],
    pub recorded: Option<&'a PublicIp>,
    /// The balancer's, unless that is gone.
    pub port: Option<&'a Id>,
    pub mark: &'a Mark,
    pub project: Option<&'a Id>,
    /// What the Service's status says.
    pub published: &'a [String],
}

/// In the order in which it is to be carried out.
#[derive(Debug, Default, PartialEq)]
pub struct Plan<'a> {
    pub delete: Vec<&'a Id>,
    pub detach: Vec<&'a Id>,
    pub allocate: Option<&'a External>,
    pub attach: Option<&'a Id>,
    /// Unless one is allocated.
    pub result: Option<PublicIp>,
    /// Another controller wrote the Service's status.
    pub status_is_foreign: bool,
    pub complaint: Option<Complaint>,
}

/// Whether the Python Kuryr allocated it for the Service whose record has this entry.
pub fn is_inherited(ip: &FloatingIp, recorded: Option<&PublicIp>) -> bool {
    ip.description == INHERITED_DESCRIPTION
        && recorded.is_some_and(|it| it.ip_id == ip.id && it.alloc_method == Allocation::Pool)
}

impl Situation<'_> {
    fn is_recorded(&self, ip: &FloatingIp) -> bool {
        self.recorded.is_some_and(|recorded| recorded.ip_id == ip.id)
    }

    fn is_attached(&self, ip: &FloatingIp) -> bool {
        self.port.is_some() && ip.port_id.as_ref() == self.port
    }

    /// It is ours to delete.
    fn is_allocated(&self, ip: &FloatingIp) -> bool {
        is_inherited(ip, self.recorded) || ip.mark().as_ref() == Some(self.mark)
    }

    /// An admin sees every project's floating IPs, and whoever writes a Service must not get at those.
    fn is_free(&self, ip: &FloatingIp) -> bool {
        let is_unclaimed = ip.port_id.is_none() && (ip.mark().is_none() || self.is_allocated(ip));
        self.is_attached(ip) || (is_unclaimed && self.project.is_none_or(|project| ip.project_id == project.as_str()))
    }
}

/// For an owner that the operator has made, which may name any free floating IP of the project.
pub fn plan<'a>(now: &Situation<'a>) -> Plan<'a> {
    plan_among(now, |_| true)
}

/// For a Service, which needs a grant for an address unless it has that already.
pub fn plan_as_granted<'a>(now: &Situation<'a>, granted: Granted<'_>) -> Plan<'a> {
    let may_have = |ip: &FloatingIp| {
        let has_it = now.is_attached(ip) || now.is_recorded(ip) || now.is_allocated(ip);
        has_it || granted.has_name(&ip.floating_ip_address.to_string())
    };
    let mut plan = plan_among(now, may_have);
    let is_named = |address: IpAddr| now.desired.addresses().contains(&address);
    let refused = now.found.iter().find(|ip| is_named(ip.floating_ip_address) && now.is_free(ip) && !may_have(ip));
    if let Some(ip) = refused.filter(|_| plan.result.as_ref().is_none_or(|it| !is_named(it.ip_addr))) {
        let namespace = granted.namespace;
        let address = ip.floating_ip_address;
        let remedy = grant_remedy(namespace, address, "floating_ips");
        let message = format!("Namespace {namespace} may not use the floating IP {address}. {remedy}.");
        plan.complaint = Some(Complaint { reason: NOT_GRANTED, message });
    }
    plan
}

fn plan_among<'a>(now: &Situation<'a>, may_have: impl Fn(&FloatingIp) -> bool) -> Plan<'a> {
    let usable = || now.found.iter().filter(|ip| now.is_free(ip) && may_have(ip));
    let complaint = |message| Some(Complaint { reason: NO_FLOATING_IP, message });
    let at = |address: &IpAddr| usable().find(|ip| ip.floating_ip_address == *address);
    let current = (usable().find(|ip| now.is_attached(ip)))
        .or_else(|| usable().find(|ip| now.is_recorded(ip)))
        .or_else(|| usable().find(|ip| now.is_allocated(ip)));
    let ours =
        now.found.iter().filter(|ip| now.is_attached(ip) || now.is_allocated(ip)).map(|ip| ip.floating_ip_address);
    let ours: Vec<_> = ours.chain(now.recorded.map(|it| it.ip_addr)).map(|address| address.to_string()).collect();
    let mut plan =
        Plan { status_is_foreign: now.published.iter().any(|entry| !ours.contains(entry)), ..Plan::default() };
    let chosen = match now.desired {
        FloatingIpSpec::None | FloatingIpSpec::Internal => None,
        FloatingIpSpec::OneOf(addresses) => {
            current.filter(|ip| addresses.contains(&ip.floating_ip_address)).or_else(|| addresses.iter().find_map(at))
        }
        FloatingIpSpec::Keep | FloatingIpSpec::Detached => current,
        _ if plan.status_is_foreign => {
            plan.complaint = complaint(format!(
                "Another controller has put {:.100} in the Service's status, so Kuryr leaves it to that one. To give \
                 Kuryr only its own Services, set [octavia_defaults] require_load_balancer_class = true.",
                now.published.join(", ")
            ));
            current
        }
        FloatingIpSpec::Any(external) => {
            plan.allocate = current.is_none().then_some(external);
            current
        }
        FloatingIpSpec::Exactly(address) => at(address).or_else(|| {
            plan.complaint = complaint(format!(
                "loadBalancerIP {address} is not a free floating IP of the cluster's project. Create it with \
                 `openstack floating ip create`, detach it, or remove the field."
            ));
            current
        }),
    };
    for ip in now.found.iter().filter(|ip| chosen.is_none_or(|chosen| chosen.id != ip.id)) {
        // Whoever has attached ours to something else is using it.
        if now.is_allocated(ip) && (ip.port_id.is_none() || now.is_attached(ip)) {
            plan.delete.push(&ip.id);
        } else if now.is_attached(ip) && (chosen.is_some() || now.is_recorded(ip)) {
            plan.detach.push(&ip.id);
        }
    }
    if *now.desired == FloatingIpSpec::Detached {
        plan.detach.extend(chosen.filter(|ip| now.is_attached(ip)).map(|ip| &ip.id));
    } else {
        plan.attach = chosen.filter(|ip| !now.is_attached(ip)).map(|ip| &ip.id);
    }
    plan.result = chosen.map(|ip| entry(ip, now.is_allocated(ip)));
    plan
}

pub fn entry(ip: &FloatingIp, is_allocated: bool) -> PublicIp {
    let alloc_method = if is_allocated { Allocation::Pool } else { Allocation::User };
    PublicIp { ip_id: ip.id.clone(), ip_addr: ip.floating_ip_address, alloc_method }
}

#[derive(Clone, Debug, PartialEq, Serialize)]
pub struct External {
    pub network: Id,
    pub subnet: Option<Id>,
}
