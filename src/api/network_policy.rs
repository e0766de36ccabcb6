//! A NetworkPolicy with its defaults made explicit, so that an empty list here always means "nothing" and never "all".

use std::collections::BTreeSet;
use std::net::IpAddr;

use ipnet::IpNet;
use k8s_openapi::api::networking::v1 as api;
use k8s_openapi::apimachinery::pkg::util::intstr::IntOrString;
use kube::api::ObjectMeta;
use serde::{Deserialize, Serialize};

use super::labels::Selector;
use super::service::Protocol;
use super::{ObjectKey, api_resource};

#[derive(Clone, Debug, Deserialize)]
#[serde(from = "api::NetworkPolicy")]
pub struct NetworkPolicy {
    pub metadata: ObjectMeta,
    pub selector: Selector,
    /// This and `egress` are `None` if the policy does not isolate pods in that direction.
    pub ingress: Option<Vec<PolicyRule>>,
    pub egress: Option<Vec<PolicyRule>>,
    /// Describes the parts of the policy that cannot be parsed. Those parts allow nothing.
    pub flaws: BTreeSet<String>,
    /// The pod selector as the user wrote it, which is copied into the KuryrNetworkPolicy.
    pub written_selector: serde_json::Value,
}
api_resource!(NetworkPolicy, "networking.k8s.io", "NetworkPolicy", "networkpolicies", NamespaceResourceScope);

/// Allows each of the peers on each of the ports.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct PolicyRule {
    pub peers: Vec<Peer>,
    pub ports: Vec<PolicyPort>,
}

#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize)]
pub enum Peer {
    Any,
    Pods { namespaces: Namespaces, pods: Selector },
    Block(Block),
}

#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize)]
pub enum Namespaces {
    One(String),
    Matching(Selector),
}

#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize)]
pub struct Block {
    pub cidr: IpNet,
    pub except: Vec<IpNet>,
}

#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum PolicyPort {
    Numbered(Ports),
    Named(PortName),
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize)]
pub enum Ports {
    /// All ports of every IP protocol.
    All,
    Range(Protocol, u16, u16),
}

#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize)]
pub struct PortName {
    pub protocol: Protocol,
    pub name: String,
}

impl Block {
    pub fn contains(&self, address: &IpAddr) -> bool {
        self.cidr.contains(address) && !self.except.iter().any(|except| except.contains(address))
    }

    /// Whether the block contains every address of its IP family.
    pub fn is_everything(&self) -> bool {
        self.cidr.prefix_len() == 0 && self.except.is_empty()
    }
}

impl Ports {
    pub fn one(protocol: Protocol, port: u16) -> Self {
        Self::Range(protocol, port, port)
    }

    pub fn contains(self, protocol: Protocol, port: u16) -> bool {
        match self {
            Self::All => true,
            Self::Range(own, first, last) => own == protocol && (first..=last).contains(&port),
        }
    }
}

impl NetworkPolicy {
    pub fn key(&self) -> ObjectKey {
        ObjectKey::of(&self.metadata)
    }

    pub fn namespace(&self) -> &str {
        self.metadata.namespace.as_deref().unwrap_or_default()
    }

    pub fn uid(&self) -> &str {
        self.metadata.uid.as_deref().unwrap_or_default()
    }

    /// Returns the UID and the generation. Two copies of a policy in which both are equal have the same spec.
    pub fn uid_and_generation(&self) -> (String, Option<i64>) {
        (self.uid().into(), self.metadata.generation)
    }

    pub fn ingress_rules(&self) -> &[PolicyRule] {
        self.ingress.as_deref().unwrap_or_default()
    }

    pub fn egress_rules(&self) -> &[PolicyRule] {
        self.egress.as_deref().unwrap_or_default()
    }
}

impl From<api::NetworkPolicy> for NetworkPolicy {
    fn from(api::NetworkPolicy { metadata, spec }: api::NetworkPolicy) -> Self {
        let spec = spec.unwrap_or_default();
        let namespace = ObjectKey::of(&metadata).namespace;
        let ingress = spec.ingress.unwrap_or_default();
        let egress = spec.egress.unwrap_or_default();
        let selector = spec.pod_selector.unwrap_or_default();
        let types = spec.policy_types.unwrap_or_default();
        let isolates = |direction: &str, by_default| types.iter().any(|it| it == direction) || by_default;
        let has_ingress = isolates("Ingress", types.is_empty());
        let has_egress = isolates("Egress", types.is_empty() && !egress.is_empty());
        let mut flaws = BTreeSet::new();
        let mut rule = |peers, ports| PolicyRule {
            peers: each_or(peers, Peer::Any, |it| peer(it, &namespace), &mut flaws),
            ports: each_or(ports, PolicyPort::Numbered(Ports::All), port, &mut flaws),
        };
        Self {
            ingress: has_ingress.then(|| ingress.into_iter().map(|it| rule(it.from, it.ports)).collect()),
            egress: has_egress.then(|| egress.into_iter().map(|it| rule(it.to, it.ports)).collect()),
            written_selector: serde_json::json!(selector),
            selector: selector.into(),
            metadata: ObjectMeta { annotations: None, ..metadata },
            flaws,
        }
    }
}

/// Parses each item of a list, and adds the errors to `flaws`. An absent or empty list stands for `all`.
fn each_or<T, U>(
    written: Option<Vec<T>>,
    all: U,
    read: impl Fn(T) -> Result<U, String>,
    flaws: &mut BTreeSet<String>,
) -> Vec<U> {
    let Some(written) = written.filter(|list| !list.is_empty()) else { return vec![all] };
    written.into_iter().filter_map(|item| read(item).map_err(|flaw| flaws.insert(flaw)).ok()).collect()
}

fn peer(written: api::NetworkPolicyPeer, namespace: &str) -> Result<Peer, String> {
    // Old API servers accept leading zeros, which some programs read as octal. Such an address is ambiguous.
    let prefix = |text: &String| {
        let is_plain = text.split('/').next().is_some_and(|address| address.parse::<IpAddr>().is_ok());
        let parsed = text.parse::<IpNet>().ok().filter(|_| is_plain);
        parsed.map(|it| it.trunc()).ok_or_else(|| format!("{text:.50} is not a plainly written CIDR"))
    };
    match (written.ip_block, written.namespace_selector, written.pod_selector) {
        (Some(block), None, None) => {
            let except = block.except.iter().flatten().map(prefix).collect::<Result<_, _>>()?;
            Ok(Peer::Block(Block { cidr: prefix(&block.cidr)?, except }))
        }
        (Some(_), ..) | (None, None, None) => Err("a peer is of a kind that this release does not know".into()),
        (None, namespaces, pods) => Ok(Peer::Pods {
            namespaces: namespaces.map_or(Namespaces::One(namespace.into()), |it| Namespaces::Matching(it.into())),
            pods: pods.unwrap_or_default().into(),
        }),
    }
}

fn port(written: api::NetworkPolicyPort) -> Result<PolicyPort, String> {
    let protocol = written.protocol.map_or(Ok(Protocol::Tcp), |name| {
        serde_json::from_value(name.as_str().into()).map_err(|_| format!("the protocol {name:.20} is unknown"))
    })?;
    let (first, last) = match written.port {
        Some(IntOrString::String(name)) => return Ok(PolicyPort::Named(PortName { protocol, name })),
        Some(IntOrString::Int(first)) => (first, written.end_port.unwrap_or(first)),
        None => (1, u16::MAX.into()),
    };
    match (u16::try_from(first), u16::try_from(last)) {
        (Ok(first @ 1..), Ok(last)) if first <= last => Ok(PolicyPort::Numbered(Ports::Range(protocol, first, last))),
        _ => Err(format!("{first} to {last} is no range of ports")),
    }
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;
    use crate::testing::from;

    #[test]
    fn a_part_that_cannot_be_read_allows_nothing() {
        let peers = json!([{}, {"ipBlock": {"cidr": "10.0.0.0/8", "except": ["010.1.0.0/16"]}}]);
        let ports = json!([{"protocol": "ICMP"}, {"port": 90, "endPort": 80}, {"port": 70000}]);
        let spec = json!({"podSelector": {}, "ingress": [{"from": peers, "ports": ports}]});
        let policy: NetworkPolicy = from(json!({"metadata": {}, "spec": spec}));
        let rule = &policy.ingress_rules()[0];
        assert_eq!((rule.peers.len(), rule.ports.len(), policy.flaws.len()), (0, 0, 5));
    }
}
