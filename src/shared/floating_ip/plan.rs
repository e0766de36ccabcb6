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
    /// Nothing is done, because the floating IP is in the hands of another Service or controller for now.
    Unchanged,
    /// Keep the current floating IP if there is one, but do not allocate a new one.
    Keep,
    /// Keep the current floating IP, or allocate one on this network.
    Any(ExternalNetwork),
    /// Allocate a floating IP on this network, in place of the current one.
    New(ExternalNetwork),
    /// Another Service's load balancer serves this one too, on that floating IP.
    Shared(PublicIp),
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

    /// Whether a floating IP is to be attached to the Service's own load balancer.
    pub fn is_requested(&self) -> bool {
        matches!(self, Self::Any(_) | Self::Exactly(_))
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
            Self::Unchanged | Self::Keep | Self::Any(_) | Self::New(_) | Self::Shared(_) | Self::Exactly(_) => {
                Vec::from_iter(floating.map(|ip| ip.ip_addr))
            }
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
    /// The entries of the Service's status that are not known to be ours.
    pub published: &'a [String],
    pub handover: &'a Handover,
}

/// How a Service's floating IP comes from somebody else, or passes to somebody else.
#[derive(Default)]
pub struct Handover {
    /// The description of the floating IPs that are kept for the Service's namespace. See [`kept_description`].
    pub kept_description: Option<String>,
    /// Whether a floating IP that Kuryr has allocated is to outlast the Service.
    pub keeps: bool,
    /// The floating IP that other Services share, and the mark of the one that gets it next.
    pub successor: Option<(Id, Mark)>,
    pub inherited: Option<Inherited>,
}

/// The floating IP that cloud-provider-openstack has given to the Service.
pub struct Inherited {
    pub id: Id,
    /// Whether it was allocated for the Service, and so is deleted with it.
    pub is_allocated: bool,
}

/// Returns the description of a floating IP that outlasts its Service. It is no mark, so nothing ever deletes such an
/// address, and it lets the namespace name the address without a grant.
pub fn kept_description(cluster: &str, namespace: &str) -> String {
    format!("Kept by Kuryr for namespace {namespace} of cluster {cluster}")
}

/// The calls to Neutron, in the order in which they must be made, and their result.
#[derive(Debug, Default)]
pub struct FloatingIpPlan<'a> {
    /// The floating IPs that are given up but not deleted, each with its new description.
    pub hand_over: Vec<(&'a Id, String)>,
    pub detach: Vec<&'a Id>,
    pub allocate: Option<&'a ExternalNetwork>,
    pub attach: Option<&'a FloatingIp>,
    /// The new description of the floating IP that the load balancer ends up with.
    pub describe: Option<String>,
    /// These go last, so that an address is not lost if its replacement fails.
    pub delete: Vec<&'a Id>,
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

impl<'a> FloatingIpInputs<'a> {
    /// Returns the floating IP that the load balancer has, or that is reserved for it.
    pub fn current(&self) -> Option<&'a FloatingIp> {
        let free = || self.found.iter().filter(|ip| self.is_free(ip));
        (free().find(|ip| self.is_attached(ip)))
            .or_else(|| free().find(|ip| self.is_recorded(ip)))
            .or_else(|| free().find(|ip| self.may_delete(ip)))
    }

    fn is_recorded(&self, ip: &FloatingIp) -> bool {
        self.recorded.is_some_and(|recorded| recorded.ip_id == ip.id)
    }

    fn is_attached(&self, ip: &FloatingIp) -> bool {
        self.port.is_some() && ip.port_id.as_ref() == self.port
    }

    fn may_delete(&self, ip: &FloatingIp) -> bool {
        is_from_python_kuryr(ip, self.recorded) || ip.mark().as_ref() == Some(self.mark)
    }

    fn is_kept(&self, ip: &FloatingIp) -> bool {
        self.handover.kept_description.as_ref() == Some(&ip.description)
    }

    fn inherited(&self, ip: &FloatingIp) -> Option<&Inherited> {
        self.handover.inherited.as_ref().filter(|inherited| inherited.id == ip.id)
    }

    /// Whether the floating IP was allocated for this owner, and not provided by a user.
    fn is_allocated(&self, ip: &FloatingIp) -> bool {
        let was_allocated = self.recorded.is_some_and(|it| it.ip_id == ip.id && it.alloc_method == Allocation::Pool);
        self.may_delete(ip)
            || (self.is_kept(ip) && was_allocated)
            || self.inherited(ip).is_some_and(|it| it.is_allocated)
    }

    /// Whether the floating IP is already ours, or is unused and in our project. The project matters because an admin's
    /// list has the floating IPs of every project, and the author of a Service must not be able to take those.
    fn is_free(&self, ip: &FloatingIp) -> bool {
        let is_unclaimed = ip.port_id.is_none() && (ip.mark().is_none() || self.may_delete(ip));
        let is_in_project = self.project.is_none_or(|project| ip.project_id == project.as_str());
        self.is_attached(ip) || ((is_unclaimed || self.inherited(ip).is_some()) && is_in_project)
    }

    /// Returns the description that says whether an allocated floating IP outlasts its owner, if it has another.
    fn new_description(&self, ip: Option<&FloatingIp>) -> Option<String> {
        match self.handover.keeps {
            _ if ip.is_some_and(|ip| !self.is_allocated(ip)) => None,
            true => self.handover.kept_description.clone().filter(|_| ip.is_none_or(|ip| !self.is_kept(ip))),
            false => ip.filter(|ip| !self.may_delete(ip)).map(|_| self.mark.to_string()),
        }
    }

    /// Adds the calls that give up a floating IP. `is_replaced` says that another one takes its place on the port.
    fn release(&self, ip: &'a FloatingIp, is_replaced: bool, plan: &mut FloatingIpPlan<'a>) {
        // If someone has attached our floating IP to another port, it is in use there and must not be deleted.
        let is_ours = self.may_delete(ip) && (ip.port_id.is_none() || self.is_attached(ip));
        let successor =
            self.handover.successor.as_ref().filter(|(id, _)| *id == ip.id).map(|(_, mark)| mark.to_string());
        let passes_to = self.handover.kept_description.clone().filter(|_| self.handover.keeps).or(successor);
        let is_deleted = is_ours && passes_to.is_none();
        plan.delete.extend(is_deleted.then_some(&ip.id));
        plan.hand_over.extend(passes_to.filter(|_| is_ours).map(|description| (&ip.id, description)));
        if self.is_attached(ip) && (is_replaced || (!is_deleted && (is_ours || self.is_recorded(ip)))) {
            plan.detach.push(&ip.id);
        }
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
        let has_it = inputs.is_attached(ip) || inputs.is_recorded(ip) || inputs.may_delete(ip);
        has_it
            || inputs.is_kept(ip)
            || inputs.inherited(ip).is_some()
            || granted.has_name(&ip.floating_ip_address.to_string())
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
    let current = inputs.current();
    let ours = inputs.found.iter().filter(|ip| inputs.is_attached(ip) || inputs.may_delete(ip));
    let ours = Vec::from_iter(ours.map(|ip| ip.floating_ip_address.to_string()));
    let mut plan = FloatingIpPlan {
        status_is_foreign: inputs.published.iter().any(|entry| !ours.contains(entry)),
        ..FloatingIpPlan::default()
    };
    let chosen = match inputs.desired {
        FloatingIpSpec::None | FloatingIpSpec::Internal | FloatingIpSpec::Shared(_) => None,
        FloatingIpSpec::OneOf(addresses) => {
            current.filter(|ip| addresses.contains(&ip.floating_ip_address)).or_else(|| addresses.iter().find_map(at))
        }
        FloatingIpSpec::Unchanged => return FloatingIpPlan { result: inputs.recorded.cloned(), ..plan },
        FloatingIpSpec::Keep | FloatingIpSpec::Detached => current,
        _ if plan.status_is_foreign => {
            plan.warning = warning(format!(
                "Another controller has put {:.100} in the Service's status, so Kuryr leaves it to that one. To give \
                 Kuryr only its own Services, set [octavia_defaults] require_load_balancer_class = true. To take over \
                 from cloud-provider-openstack, run `kuryrctl migrate check`.",
                inputs.published.join(", ")
            ));
            current
        }
        FloatingIpSpec::Any(external) => {
            plan.allocate = current.is_none().then_some(external);
            current
        }
        FloatingIpSpec::New(external) => {
            plan.allocate = Some(external);
            None
        }
        FloatingIpSpec::Exactly(address) => at(address).or_else(|| {
            plan.warning = warning(format!(
                "The Service asks for {address}, which is not a free floating IP of the cluster's project. Create it \
                 with `openstack floating ip create`, detach it, or change loadBalancerIP."
            ));
            current
        }),
    };
    let shared = if let FloatingIpSpec::Shared(ip) = inputs.desired { Some(ip) } else { None };
    let staying = chosen.map(|ip| &ip.id).or(shared.map(|ip| &ip.ip_id));
    for ip in inputs.found.iter().filter(|ip| staying != Some(&ip.id)) {
        inputs.release(ip, chosen.is_some() || plan.allocate.is_some(), &mut plan);
    }
    if *inputs.desired == FloatingIpSpec::Detached {
        plan.detach.extend(chosen.filter(|ip| inputs.is_attached(ip)).map(|ip| &ip.id));
    } else {
        plan.attach = chosen.filter(|ip| !inputs.is_attached(ip));
    }
    plan.describe = inputs.new_description(chosen).filter(|_| chosen.is_some() || plan.allocate.is_some());
    let shared = shared.map(|ip| PublicIp { alloc_method: Allocation::User, ..ip.clone() });
    plan.result = chosen.map(|ip| status_entry(ip, inputs.is_allocated(ip))).or(shared);
    plan
}

/// Describes the floating IP for the status of a KuryrLoadBalancer or KuryrIngress.
pub fn status_entry(ip: &FloatingIp, is_allocated: bool) -> PublicIp {
    let alloc_method = if is_allocated { Allocation::Pool } else { Allocation::User };
    PublicIp { ip_id: ip.id.clone(), ip_addr: ip.floating_ip_address, alloc_method }
}

/// The external network on which floating IPs are allocated.
#[derive(Clone, Debug, PartialEq, Serialize)]
pub struct ExternalNetwork {
    pub network: Id,
    /// The subnets to try, in this order. Without any, Neutron chooses.
    pub subnets: Vec<Id>,
}
