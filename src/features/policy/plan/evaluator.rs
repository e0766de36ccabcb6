//! Evaluates whether NetworkPolicies allow a connection, and which policy decides that.
//!
//! It reads the Kubernetes API's own types and shares no code with the planner, so that the planner can be tested
//! against it.

use std::collections::BTreeMap;
use std::net::IpAddr;

use ipnet::IpNet;
use k8s_openapi::api::core::v1::{Namespace, Pod};
use k8s_openapi::api::networking::v1::{IPBlock, NetworkPolicy, NetworkPolicyPeer, NetworkPolicyPort};
use k8s_openapi::apimachinery::pkg::apis::meta::v1::{LabelSelector, ObjectMeta};
use k8s_openapi::apimachinery::pkg::util::intstr::IntOrString;

/// The source or the destination of a connection.
#[derive(Clone, Copy, Debug)]
pub enum Endpoint<'a> {
    /// A pod that does not use the host's network. Without an address, it matches no `ipBlock`.
    Pod(&'a Pod, Option<IpAddr>),
    Address(IpAddr),
    /// The node on which the called pod runs, for example when it sends a probe.
    OwnNode,
    /// The node with this name, including its host-network pods.
    Node(&'a str, IpAddr),
    /// A client whose address a node has replaced while forwarding. Only the family of the given address matters.
    Hidden(IpAddr),
}

#[derive(Clone, Copy, Debug)]
pub struct Connection<'a> {
    pub from: Endpoint<'a>,
    pub to: Endpoint<'a>,
    /// `TCP`, `UDP` or `SCTP`.
    pub protocol: &'a str,
    pub port: u16,
    /// Whether the connection leaves the pod with a Service's address as its destination. Egress rules then apply even
    /// to a pod that calls itself.
    pub is_untranslated: bool,
    /// The source that the destination sees instead of `from`, for example behind kube-proxy.
    pub seen_as: Option<Endpoint<'a>>,
}

/// What the policies decide for one direction of a connection.
#[derive(Clone, Debug, PartialEq)]
pub enum Decision<'a> {
    /// This end of the connection is not a pod, so no policy applies to it.
    NoPod,
    NotIsolated,
    /// The connection comes from the pod's own node or from the pod itself, which is always allowed.
    Exempt,
    /// This policy allows the connection, by the rule with this number. The first rule has the number 1.
    Allowed(&'a NetworkPolicy, usize),
    /// These policies isolate the pod, and none of them allows the connection.
    Refused(Vec<&'a NetworkPolicy>),
}

#[derive(Debug)]
pub struct Evaluation<'a> {
    pub egress: Decision<'a>,
    pub ingress: Decision<'a>,
}

impl<'a> Decision<'a> {
    pub fn allows(&self) -> bool {
        !matches!(self, Self::Refused(_))
    }

    pub fn policies(&self) -> &[&'a NetworkPolicy] {
        match self {
            Self::Allowed(policy, _) => std::slice::from_ref(policy),
            Self::Refused(policies) => policies,
            _ => &[],
        }
    }
}

impl Evaluation<'_> {
    pub fn allows(&self) -> bool {
        self.egress.allows() && self.ingress.allows()
    }
}

pub struct Evaluator<'a> {
    pub policies: &'a [NetworkPolicy],
    pub namespaces: &'a [Namespace],
}

type WrittenRule<'a> = (&'a Option<Vec<NetworkPolicyPeer>>, &'a Option<Vec<NetworkPolicyPort>>);

impl<'a> Evaluator<'a> {
    pub fn evaluate(&self, connection: &Connection<'_>) -> Evaluation<'a> {
        let Connection { from, to, is_untranslated, seen_as, .. } = *connection;
        let egress = match (from, to) {
            (Endpoint::Pod(pod, _), Endpoint::Pod(other, _)) if is_same(pod, other) && !is_untranslated => {
                Decision::Exempt
            }
            (Endpoint::Pod(pod, _), _) => self.decide(pod, to, connection, egress_rules),
            _ => Decision::NoPod,
        };
        let ingress = match (to, seen_as.unwrap_or(from)) {
            (Endpoint::Pod(pod, _), Endpoint::Pod(other, _)) if is_same(pod, other) => Decision::Exempt,
            (Endpoint::Pod(pod, _), Endpoint::Node(name, _)) if node_of(pod) == Some(name) => Decision::Exempt,
            (Endpoint::Pod(..), Endpoint::OwnNode) => Decision::Exempt,
            (Endpoint::Pod(pod, _), client) => self.decide(pod, client, connection, ingress_rules),
            _ => Decision::NoPod,
        };
        Evaluation { egress, ingress }
    }

    fn decide(
        &self,
        pod: &Pod,
        other: Endpoint<'_>,
        connection: &Connection<'_>,
        rules_of: fn(&NetworkPolicy) -> Option<Vec<WrittenRule<'_>>>,
    ) -> Decision<'a> {
        let mut isolating = Vec::new();
        for policy in self.policies.iter().filter(|policy| policy.metadata.namespace == pod.metadata.namespace) {
            let selector = policy.spec.as_ref().and_then(|spec| spec.pod_selector.as_ref());
            let Some(rules) = rules_of(policy).filter(|_| selects(selector, &pod.metadata)) else { continue };
            let is_met = |(peers, ports): &WrittenRule<'_>| {
                any_or_unlimited(ports, |port| has_port(port, connection))
                    && any_or_unlimited(peers, |peer| self.is_peer(peer, policy, other))
            };
            match rules.iter().position(is_met) {
                Some(index) => return Decision::Allowed(policy, index + 1),
                None => isolating.push(policy),
            }
        }
        if isolating.is_empty() { Decision::NotIsolated } else { Decision::Refused(isolating) }
    }

    fn is_peer(&self, peer: &NetworkPolicyPeer, policy: &NetworkPolicy, end: Endpoint<'_>) -> bool {
        match (&peer.ip_block, end) {
            (
                Some(block),
                Endpoint::Pod(_, Some(address)) | Endpoint::Address(address) | Endpoint::Node(_, address),
            ) => is_in_block(block, address),
            (Some(block), Endpoint::Hidden(address)) => {
                block.cidr.ends_with("/0") && block.except.iter().flatten().count() == 0 && is_in_block(block, address)
            }
            (None, Endpoint::Pod(pod, _)) if peer.pod_selector.is_some() || peer.namespace_selector.is_some() => {
                let namespace = &pod.metadata.namespace;
                let is_in_namespace = match &peer.namespace_selector {
                    None => *namespace == policy.metadata.namespace,
                    Some(selector) => self
                        .namespaces
                        .iter()
                        .any(|it| it.metadata.name == *namespace && selects(Some(selector), &it.metadata)),
                };
                is_in_namespace && selects(peer.pod_selector.as_ref(), &pod.metadata)
            }
            _ => false,
        }
    }
}

fn is_same(one: &Pod, other: &Pod) -> bool {
    one.metadata.uid == other.metadata.uid
}

pub fn node_of(pod: &Pod) -> Option<&str> {
    pod.spec.as_ref()?.node_name.as_deref()
}

/// Returns `None` if the policy does not apply to ingress.
fn ingress_rules(policy: &NetworkPolicy) -> Option<Vec<WrittenRule<'_>>> {
    let spec = policy.spec.as_ref()?;
    any_or_unlimited(&spec.policy_types, |kind| kind == "Ingress")
        .then(|| spec.ingress.iter().flatten().map(|rule| (&rule.from, &rule.ports)).collect())
}

fn egress_rules(policy: &NetworkPolicy) -> Option<Vec<WrittenRule<'_>>> {
    let spec = policy.spec.as_ref()?;
    let rules: Vec<_> = spec.egress.iter().flatten().map(|rule| (&rule.to, &rule.ports)).collect();
    let types = spec.policy_types.as_deref().unwrap_or_default();
    let applies = if types.is_empty() { !rules.is_empty() } else { types.iter().any(|kind| kind == "Egress") };
    applies.then_some(rules)
}

fn any_or_unlimited<T>(list: &Option<Vec<T>>, test: impl Fn(&T) -> bool) -> bool {
    list.as_ref().is_none_or(|list| list.is_empty() || list.iter().any(test))
}

fn selects(selector: Option<&LabelSelector>, object: &ObjectMeta) -> bool {
    let Some(selector) = selector else { return true };
    let no_labels = BTreeMap::new();
    let labels = object.labels.as_ref().unwrap_or(&no_labels);
    selector.match_labels.iter().flatten().all(|(key, value)| labels.get(key) == Some(value))
        && selector.match_expressions.iter().flatten().all(|expression| {
            let value = labels.get(&expression.key);
            let is_listed = expression.values.iter().flatten().any(|listed| Some(listed) == value);
            match expression.operator.as_str() {
                "In" => is_listed,
                "NotIn" => !is_listed,
                "Exists" => value.is_some(),
                "DoesNotExist" => value.is_none(),
                _ => false,
            }
        })
}

/// A block contains no address if its range or one of its exceptions cannot be parsed.
fn is_in_block(block: &IPBlock, address: IpAddr) -> bool {
    let contains = |cidr: &str| {
        let (start, length) = cidr.split_once('/')?;
        Some(IpNet::new(start.parse().ok()?, length.parse().ok()?).ok()?.contains(&address))
    };
    contains(&block.cidr) == Some(true) && block.except.iter().flatten().all(|cidr| contains(cidr) == Some(false))
}

fn has_port(port: &NetworkPolicyPort, connection: &Connection<'_>) -> bool {
    let number = i32::from(connection.port);
    port.protocol.as_deref().unwrap_or("TCP") == connection.protocol
        && match (&port.port, connection.to) {
            (None, _) => true,
            (Some(IntOrString::Int(first)), _) => (*first..=port.end_port.unwrap_or(*first)).contains(&number),
            (Some(IntOrString::String(name)), Endpoint::Pod(pod, _)) => {
                number_of(pod, name, connection.protocol) == Some(number)
            }
            (Some(IntOrString::String(_)), _) => false,
        }
}

fn number_of(pod: &Pod, name: &str, protocol: &str) -> Option<i32> {
    let spec = pod.spec.as_ref()?;
    let sidecars = spec.init_containers.iter().flatten().filter(|it| it.restart_policy.as_deref() == Some("Always"));
    let mut ports = spec.containers.iter().chain(sidecars).flat_map(|container| container.ports.iter().flatten());
    let port =
        ports.find(|it| it.name.as_deref() == Some(name) && it.protocol.as_deref().unwrap_or("TCP") == protocol)?;
    Some(port.container_port)
}

#[cfg(test)]
mod tests {
    use serde_json::{Value, json};

    use super::*;
    use crate::testing::from;

    /// Returns the clients that may call `db` on port 5432, under one policy in its namespace.
    fn admitted(spec: Value) -> Vec<&'static str> {
        let pod = |namespace: &str, name: &str, labels: Value| -> Pod {
            let containers = json!([{"name": "main", "ports": [{"name": "sql", "containerPort": 5432}]}]);
            let metadata = json!({"namespace": namespace, "uid": name, "labels": labels});
            from(json!({"metadata": metadata, "spec": {"nodeName": "node1", "containers": containers}}))
        };
        let db = pod("shop", "db", json!({"app": "db"}));
        let web = pod("shop", "web", json!({"app": "web"}));
        let bare = pod("shop", "bare", Value::Null);
        let far = pod("lab", "far", json!({"app": "web"}));
        let namespaces: Vec<_> =
            from(json!([{"metadata": {"name": "shop"}}, {"metadata": {"name": "lab", "labels": {"team": "x"}}}]));
        let policies = [from(json!({"metadata": {"namespace": "shop"}, "spec": spec}))];
        let evaluator = Evaluator { policies: &policies, namespaces: &namespaces };
        let at = |last| IpAddr::from([10, 0, 0, last]);
        let to = Endpoint::Pod(&db, Some(at(1)));
        let clients = [
            ("web", Endpoint::Pod(&web, Some(at(2)))),
            ("bare", Endpoint::Pod(&bare, Some(at(3)))),
            ("far", Endpoint::Pod(&far, Some(at(4)))),
            ("vm", Endpoint::Address(at(5))),
            ("node2", Endpoint::Node("node2", at(6))),
            ("hidden", Endpoint::Hidden(at(1))),
        ];
        let allows = |from| {
            evaluator
                .evaluate(&Connection { from, to, protocol: "TCP", port: 5432, is_untranslated: false, seen_as: None })
                .allows()
        };
        assert!(allows(Endpoint::OwnNode) && allows(Endpoint::Node("node1", at(7))) && allows(to));
        clients.into_iter().filter(|(_, client)| allows(*client)).map(|(name, _)| name).collect()
    }

    #[test]
    fn it_reads_a_policy_as_the_api_reference_does() {
        let web = json!({"matchLabels": {"app": "web"}});
        let team = json!({"matchLabels": {"team": "x"}});
        let not_web = json!({"matchExpressions": [{"key": "app", "operator": "NotIn", "values": ["web"]}]});
        let block = json!({"cidr": "10.0.0.0/24", "except": ["10.0.0.2/32", "10.0.0.4/32"]});
        let all = vec!["web", "bare", "far", "vm", "node2", "hidden"];
        for (rule, expected) in [
            (json!({}), all.clone()),
            (json!({"from": [], "ports": [{"port": "sql"}]}), all.clone()),
            (json!({"from": [{"ipBlock": {"cidr": "0.0.0.0/0"}}], "ports": [{"port": 5000, "endPort": 5432}]}), all),
            (json!({"ports": [{"port": 5432, "protocol": "UDP"}, {"port": "http"}]}), vec![]),
            (json!({"from": [{"podSelector": web}]}), vec!["web"]),
            (json!({"from": [{"podSelector": not_web}]}), vec!["bare"]),
            (json!({"from": [{"namespaceSelector": {}}]}), vec!["web", "bare", "far"]),
            (json!({"from": [{"namespaceSelector": team, "podSelector": web}]}), vec!["far"]),
            (json!({"from": [{"namespaceSelector": team}, {"podSelector": web}]}), vec!["web", "far"]),
            (json!({"from": [{"ipBlock": block}]}), vec!["bare", "vm", "node2"]),
        ] {
            assert_eq!(admitted(json!({"ingress": [rule]})), expected, "{rule}");
        }
        assert_eq!(admitted(json!({})), [""; 0]);
        assert_eq!(
            admitted(json!({"podSelector": web, "policyTypes": ["Egress"]})),
            ["bare", "far", "vm", "node2", "hidden"]
        );
    }
}
