//! Octavia's resources, reduced to the fields that Kuryr reads.

use std::net::{IpAddr, SocketAddr};

use http::Method;
use ipnet::IpNet;
use serde::{Deserialize, Serialize};
use serde_json::Value;

use super::mark::Mark;
use super::neutron::Collection;
use super::service::Protocol;
use super::{Id, null_as_default};

/// The provisioning and administrative state that every Octavia resource has.
#[derive(Clone, Debug, PartialEq, Deserialize)]
pub struct State {
    pub provisioning_status: String,
    pub admin_state_up: bool,
}

impl State {
    pub fn is_pending(&self) -> bool {
        self.provisioning_status.starts_with("PENDING")
    }

    pub fn has_failed(&self) -> bool {
        self.provisioning_status == "ERROR"
    }
}

#[derive(Clone, Debug, PartialEq, Deserialize)]
pub struct Reference {
    pub id: Id,
}

#[derive(Clone, Debug, PartialEq, Deserialize)]
pub struct LoadBalancer {
    pub id: Id,
    #[serde(flatten)]
    pub state: State,
    #[serde(default, deserialize_with = "null_as_default")]
    pub name: String,
    #[serde(default, deserialize_with = "null_as_default")]
    pub description: String,
    pub project_id: String,
    pub provider: String,
    pub vip_address: Option<IpAddr>,
    pub vip_subnet_id: Option<Id>,
    pub vip_port_id: Option<Id>,
    #[serde(default, deserialize_with = "null_as_default")]
    pub additional_vips: Vec<Vip>,
    #[serde(default)]
    pub listeners: Vec<Reference>,
    #[serde(default)]
    pub pools: Vec<Reference>,
    pub updated_at: Option<String>,
    pub flavor_id: Option<String>,
    pub availability_zone: Option<String>,
    #[serde(default, deserialize_with = "null_as_default")]
    pub tags: Vec<String>,
}

impl Collection for LoadBalancer {
    const PATH: &str = "loadbalancers";
    const FIELDS: &[&str] = &[];
}

impl LoadBalancer {
    pub fn mark(&self) -> Option<Mark> {
        Mark::parse(&self.description)
    }

    pub fn addresses(&self) -> impl Iterator<Item = IpAddr> {
        self.vip_address.into_iter().chain(self.additional_vips.iter().map(|vip| vip.ip_address))
    }

    /// Returns a text that changes whenever the load balancer does. That includes a change to a listener, pool or
    /// member, because Octavia locks the load balancer for it.
    pub fn version(&self) -> String {
        let status = &self.state.provisioning_status;
        let updated = self.updated_at.as_deref().unwrap_or_default();
        format!("{status} {updated} {}+{}", self.listeners.len(), self.pools.len())
    }
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Vip {
    pub ip_address: IpAddr,
    pub subnet_id: Id,
}

#[derive(Clone, Debug, PartialEq, Deserialize)]
pub struct Listener {
    pub id: Id,
    #[serde(flatten)]
    pub state: State,
    #[serde(default, deserialize_with = "null_as_default")]
    pub name: String,
    #[serde(default, deserialize_with = "null_as_default")]
    pub description: String,
    pub protocol: String,
    pub protocol_port: u16,
    pub default_pool_id: Option<Id>,
    pub timeout_client_data: Option<u32>,
    pub timeout_member_data: Option<u32>,
    pub timeout_member_connect: Option<u32>,
    pub timeout_tcp_inspect: Option<u32>,
    /// -1 means no limit.
    pub connection_limit: Option<i64>,
    #[serde(default, deserialize_with = "null_as_default")]
    pub allowed_cidrs: Vec<IpNet>,
    pub default_tls_container_ref: Option<String>,
    #[serde(default, deserialize_with = "null_as_default")]
    pub sni_container_refs: Vec<String>,
}

impl Listener {
    /// Returns the transport protocol, under which the listener's port is unique in its load balancer.
    pub fn transport(&self) -> Protocol {
        [Protocol::Udp, Protocol::Sctp].into_iter().find(|it| it.name() == self.protocol).unwrap_or(Protocol::Tcp)
    }
}

impl Collection for Listener {
    const PATH: &str = "listeners";
    const FIELDS: &[&str] = &[];
}

#[derive(Clone, Debug, PartialEq, Deserialize)]
pub struct Pool {
    pub id: Id,
    #[serde(flatten)]
    pub state: State,
    #[serde(default, deserialize_with = "null_as_default")]
    pub name: String,
    #[serde(default, deserialize_with = "null_as_default")]
    pub description: String,
    pub protocol: String,
    pub lb_algorithm: String,
    pub session_persistence: Option<Persistence>,
    pub healthmonitor_id: Option<String>,
    /// The members and the health monitor are fetched with separate calls.
    #[serde(skip)]
    pub members: Vec<Member>,
    #[serde(skip)]
    pub monitor: Option<HealthMonitor>,
}

#[derive(Clone, Debug, PartialEq, Deserialize)]
pub struct HealthMonitor {
    pub id: Id,
    #[serde(flatten)]
    pub state: State,
    #[serde(default, deserialize_with = "null_as_default")]
    pub name: String,
    #[serde(flatten)]
    pub probes: Probes,
}

impl Collection for HealthMonitor {
    const PATH: &str = "healthmonitors";
    const FIELDS: &[&str] = &[];
}

/// How a health monitor probes the members. The times are in seconds.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub struct Probes {
    pub delay: u32,
    pub timeout: u32,
    pub max_retries: u32,
    pub max_retries_down: u32,
}

impl Collection for Pool {
    const PATH: &str = "pools";
    const FIELDS: &[&str] = &[];
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Persistence {
    pub r#type: String,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub persistence_timeout: Option<u32>,
}

#[derive(Clone, Debug, PartialEq, Deserialize)]
pub struct Member {
    pub id: Id,
    #[serde(flatten)]
    pub state: State,
    #[serde(default, deserialize_with = "null_as_default")]
    pub name: String,
    pub address: IpAddr,
    pub protocol_port: u16,
    pub subnet_id: Option<Id>,
    pub operating_status: String,
}

impl Collection for Member {
    const PATH: &str = "members";
    const FIELDS: &[&str] = &[];
}

impl Member {
    pub fn target(&self) -> SocketAddr {
        (self.address, self.protocol_port).into()
    }
}

#[derive(Clone, Debug, PartialEq, Deserialize)]
pub struct L7Policy {
    pub id: Id,
    #[serde(flatten)]
    pub state: State,
    #[serde(default, deserialize_with = "null_as_default")]
    pub name: String,
    #[serde(default, deserialize_with = "null_as_default")]
    pub description: String,
    pub listener_id: Id,
    pub position: u32,
    pub redirect_pool_id: Option<Id>,
    pub redirect_prefix: Option<String>,
    #[serde(default, rename = "rules")]
    pub rule_ids: Vec<Reference>,
    /// The rules are fetched with a separate call. Until then this is `None`.
    #[serde(skip)]
    pub rules: Option<Vec<L7Rule>>,
}

impl Collection for L7Policy {
    const PATH: &str = "l7policies";
    const FIELDS: &[&str] = &[];
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct L7Rule {
    pub r#type: String,
    pub compare_type: String,
    pub value: String,
    pub invert: bool,
    pub admin_state_up: bool,
}

impl Collection for L7Rule {
    const PATH: &str = "rules";
    const FIELDS: &[&str] = &[];
}

/// A load balancer with its listeners, pools and members.
#[derive(Clone, Debug, PartialEq)]
pub struct LoadBalancerTree {
    pub load_balancer: LoadBalancer,
    pub listeners: Vec<Listener>,
    pub pools: Vec<Pool>,
}

impl LoadBalancerTree {
    fn states(&self) -> impl Iterator<Item = &State> {
        let members = self.pools.iter().flat_map(|pool| &pool.members).map(|member| &member.state);
        let children = self.listeners.iter().map(|it| &it.state).chain(self.pools.iter().map(|it| &it.state));
        let monitors = self.pools.iter().flat_map(|pool| &pool.monitor).map(|monitor| &monitor.state);
        [&self.load_balancer.state].into_iter().chain(children).chain(members).chain(monitors)
    }

    /// Whether any part is pending. The OVN provider reports a load balancer as ACTIVE while it still works on the
    /// children.
    pub fn is_pending(&self) -> bool {
        self.pending_parts() > 0
    }

    pub fn pending_parts(&self) -> usize {
        self.states().filter(|state| state.is_pending()).count()
    }

    pub fn pool_of(&self, listener: &Listener) -> Option<&Pool> {
        self.pools.iter().find(|pool| Some(&pool.id) == listener.default_pool_id.as_ref())
    }
}

/// A load balancer as it was before our last call, and what that call changed. It saves fetching the unchanged parts
/// again.
#[derive(Clone, Debug)]
pub struct EarlierTree {
    pub tree: LoadBalancerTree,
    /// The pool whose members the call changed. It is `None` if the call changed a listener or a pool itself.
    pub changed_pool: Option<Id>,
}

impl EarlierTree {
    /// Returns the earlier listeners and pools if they are still valid for the load balancer as it is `now`.
    pub fn children(&self, now: &LoadBalancer) -> Option<(Vec<Listener>, Vec<Pool>)> {
        let LoadBalancerTree { load_balancer: balancer, listeners, pools } = &self.tree;
        let are_same = (&balancer.listeners, &balancer.pools) == (&now.listeners, &now.pools);
        (are_same && self.changed_pool.is_some()).then(|| (listeners.clone(), pools.clone()))
    }

    /// Returns the earlier members of `pool`, unless the call changed them.
    pub fn members(&self, pool: &Id) -> Option<&[Member]> {
        let same = self.tree.pools.iter().find(|it| it.id == *pool && self.changed_pool.as_ref() != Some(pool))?;
        Some(&same.members)
    }
}

#[derive(Clone, Debug, Deserialize)]
pub struct ProviderName {
    pub name: String,
}

impl Collection for ProviderName {
    const PATH: &str = "providers";
    const FIELDS: &[&str] = &[];
}

/// A call to Octavia's API that a planner has decided on.
#[derive(Debug)]
pub struct Request<'a> {
    pub method: Method,
    pub path: Vec<&'a str>,
    pub body: Option<Value>,
}
