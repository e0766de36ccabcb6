//! Finds the traffic that will stop when Kuryr takes over from the Python Kuryr: the traffic that the current security
//! groups allow, but that the NetworkPolicies do not.

use std::collections::{BTreeMap, BTreeSet, HashMap};
use std::net::{IpAddr, Ipv4Addr};

use ipnet::IpNet;
use k8s_openapi::api::core::v1::{Namespace, Pod};
use k8s_openapi::api::networking::v1::NetworkPolicy;

use super::evaluator::{Connection, Decision, Endpoint, Evaluator};
use crate::api::neutron::{Direction, Family, Rule, SecurityGroupWithRules};
use crate::api::{Id, ObjectKey};

/// This reserved address stands for any address that no rule names, and `OTHER_PORT` for any such port.
const OTHER_ADDRESS: IpAddr = IpAddr::V4(Ipv4Addr::new(240, 0, 0, 1));
const OTHER_PORT: u16 = u16::MAX;
const PROTOCOLS: [&str; 3] = ["TCP", "UDP", "SCTP"];

pub struct RunningPod<'a> {
    pub pod: &'a Pod,
    pub address: IpAddr,
    /// The security groups of the pod's port.
    pub groups: &'a [Id],
}

#[derive(Debug, Default, PartialEq)]
pub struct BlockedTraffic {
    pub from: String,
    pub to: String,
    pub ports: Vec<String>,
    /// The policies that isolate one of the two ends, and have no rule that allows this traffic.
    pub policies: BTreeSet<String>,
}

/// A set of pods that no rule or policy can tell apart, or an address outside the cluster.
struct EndpointClass<'a> {
    name: String,
    end: Endpoint<'a>,
    address: IpAddr,
    groups: &'a [Id],
    /// The rules of the pods' security groups. It is `None` for an address, whose traffic is not filtered.
    rules: Option<Vec<&'a Rule>>,
}

impl EndpointClass<'_> {
    fn pod(&self) -> Option<&Pod> {
        if let Endpoint::Pod(pod, _) = self.end { Some(pod) } else { None }
    }

    fn passes(&self, direction: Direction, other: &Self, (protocol, port): (&str, u16)) -> bool {
        let fits = |rule: &&Rule| {
            (rule.direction, rule.ethertype) == (direction, Family::of(other.address))
                && rule.protocol.as_ref().is_none_or(|name| name.eq_ignore_ascii_case(protocol))
                && (rule.port_range_min.unwrap_or(0)..=rule.port_range_max.unwrap_or(u16::MAX)).contains(&port)
                && rule.remote_ip_prefix.is_none_or(|prefix| prefix.contains(&other.address))
                && rule.remote_group_id.as_ref().is_none_or(|group| other.groups.contains(group))
        };
        self.rules.as_ref().is_none_or(|rules| rules.iter().any(fits))
    }

    /// Returns the ports worth testing: those that the containers declare, and the first port of each rule.
    fn ports(&self) -> impl Iterator<Item = (&'static str, u16)> {
        let known = |name: &str| PROTOCOLS.into_iter().find(|it| it.eq_ignore_ascii_case(name));
        let containers = self.pod().into_iter().flat_map(|pod| &pod.spec).flat_map(|spec| &spec.containers);
        let declared = containers.flat_map(|it| it.ports.iter().flatten()).filter_map(move |port| {
            known(port.protocol.as_deref().unwrap_or("TCP")).zip(port.container_port.try_into().ok())
        });
        let from_rules =
            self.rules.iter().flatten().filter_map(move |rule| known(rule.protocol.as_ref()?).zip(rule.port_range_min));
        declared.chain(from_rules)
    }
}

pub fn find_blocked_traffic(
    running_pods: &[RunningPod<'_>],
    groups: &[SecurityGroupWithRules],
    policies: &[NetworkPolicy],
    namespaces: &[Namespace],
) -> Vec<BlockedTraffic> {
    let mut by_namespace = HashMap::<_, Vec<_>>::new();
    policies.iter().for_each(|it| by_namespace.entry(&it.metadata.namespace).or_default().push(it.clone()));
    let evaluator_for = |class: &EndpointClass<'_>| {
        let own = class.pod().and_then(|pod| by_namespace.get(&pod.metadata.namespace));
        Evaluator { policies: own.map_or(&[], Vec::as_slice), namespaces }
    };
    let classes = endpoint_classes(running_pods, groups, policies);
    let mut found = Vec::new();
    for (from, to) in classes.iter().flat_map(|from| classes.iter().map(move |to| (from, to))) {
        let sender = evaluator_for(from);
        let receiver = evaluator_for(to);
        if (sender.policies.is_empty() && receiver.policies.is_empty())
            || from.address.is_ipv4() != to.address.is_ipv4()
        {
            continue;
        }
        let mut blocked = BlockedTraffic { from: from.name.clone(), to: to.name.clone(), ..BlockedTraffic::default() };
        let ports =
            BTreeSet::from_iter(to.ports().chain(from.ports()).chain([("TCP", OTHER_PORT), ("UDP", OTHER_PORT)]));
        let flows = |port: &(&str, u16)| {
            from.passes(Direction::Egress, to, *port) && to.passes(Direction::Ingress, from, *port)
        };
        for (protocol, port) in ports.into_iter().filter(flows) {
            let connection =
                Connection { from: from.end, to: to.end, protocol, port, is_untranslated: false, seen_as: None };
            let decisions = [sender.evaluate(&connection).egress, receiver.evaluate(&connection).ingress];
            if !decisions.iter().all(Decision::allows) {
                blocked.ports.push(if port == OTHER_PORT {
                    format!("other/{protocol}")
                } else {
                    format!("{port}/{protocol}")
                });
                let refusers = decisions.iter().filter(|decision| !decision.allows()).flat_map(Decision::policies);
                blocked.policies.extend(refusers.map(|policy| ObjectKey::of(&policy.metadata).to_string()));
            }
        }
        found.extend(Some(blocked).filter(|it| !it.ports.is_empty()));
    }
    found
}

fn endpoint_classes<'a>(
    running_pods: &[RunningPod<'a>],
    groups: &'a [SecurityGroupWithRules],
    policies: &[NetworkPolicy],
) -> Vec<EndpointClass<'a>> {
    let groups: HashMap<_, _> = groups.iter().map(|group| (&group.id, group)).collect();
    let mut alike: BTreeMap<_, Vec<_>> = BTreeMap::new();
    for running in running_pods {
        let metadata = &running.pod.metadata;
        alike
            .entry((&metadata.namespace, &metadata.labels, BTreeSet::from_iter(running.groups)))
            .or_default()
            .push(running);
    }
    let pods = alike.values().filter_map(|all| {
        let RunningPod { pod, address, groups: own } = **all.first()?;
        let others = if all.len() > 1 { format!(" (+{})", all.len() - 1) } else { String::new() };
        let rules = own.iter().filter_map(|id| groups.get(id)).flat_map(|group| &group.rules).map(|it| &it.rule);
        let name = format!("{}{others}", ObjectKey::of(&pod.metadata));
        let end = Endpoint::Pod(pod, Some(address));
        Some(EndpointClass { name, end, address, groups: own, rules: Some(rules.collect()) })
    });
    let outside = exceptions(policies).into_iter().map(|range| (range.to_string(), range.network()));
    let outside = outside.chain([("other addresses".into(), OTHER_ADDRESS)]);
    pods.chain(outside.map(|(name, address)| EndpointClass {
        name,
        end: Endpoint::Address(address),
        address,
        groups: &[],
        rules: None,
    }))
    .collect()
}

fn exceptions(policies: &[NetworkPolicy]) -> BTreeSet<IpNet> {
    let peers = policies.iter().flat_map(|policy| &policy.spec).flat_map(|spec| {
        let ingress = spec.ingress.iter().flatten();
        let egress = spec.egress.iter().flatten();
        ingress.map(|rule| &rule.from).chain(egress.map(|rule| &rule.to)).flatten().flatten()
    });
    let texts = peers.flat_map(|peer| &peer.ip_block).flat_map(|block| block.except.iter().flatten());
    texts.filter_map(|text| text.parse().ok()).collect()
}

#[cfg(test)]
mod tests {
    use serde_json::{Value, json};

    use super::*;
    use crate::testing::{from, id};

    /// Returns the blocked traffic for the pod `client`, whose group allows everything, and the pod `web`, whose group
    /// has these rules.
    fn stopped(rules: Value, specs: Value) -> Vec<String> {
        let pod = |name: &str| -> Pod {
            from(json!({"metadata": {"namespace": "n", "name": name, "uid": name, "labels": {"app": name}}}))
        };
        let group = |id: &str, rules: Value| -> SecurityGroupWithRules {
            let mut rules: Vec<Value> = from(rules);
            for rule in &mut rules {
                (rule["id"], rule["security_group_id"], rule["ethertype"]) = (json!("r"), json!(id), json!("IPv4"));
            }
            from(json!({"id": id, "security_group_rules": rules}))
        };
        let policy = |spec| from(json!({"metadata": {"namespace": "n", "name": "p"}, "spec": spec}));
        let pods = ["client", "web"].map(pod);
        let ids = [[id("open")], [id("web")]];
        let running_pod = |n: usize| RunningPod { pod: &pods[n], address: [10, 0, 0, n as u8].into(), groups: &ids[n] };
        let groups = [group("open", json!([{"direction": "ingress"}, {"direction": "egress"}])), group("web", rules)];
        let policies = Vec::from_iter(from::<Vec<Value>>(specs).into_iter().map(policy));
        let found = find_blocked_traffic(&[0, 1].map(running_pod), &groups, &policies, &[]);
        found.iter().map(|it| format!("{} > {}: {}", it.from, it.to, it.ports.join(" "))).collect()
    }

    fn on_web(ingress: Value) -> Value {
        json!([{"podSelector": {"matchLabels": {"app": "web"}}, "ingress": ingress}])
    }

    #[test]
    fn nothing_is_blocked_if_the_group_matches_its_policy() {
        let rule = json!({"direction": "ingress", "protocol": "tcp", "port_range_min": 80, "port_range_max": 80});
        let rules = json!([rule, {"direction": "egress"}]);
        assert_eq!(stopped(rules, on_web(json!([{"ports": [{"port": 80}]}]))), [""; 0]);
    }

    #[test]
    fn traffic_that_a_surplus_rule_let_in_is_blocked_except_on_the_allowed_port() {
        let only_80 = on_web(json!([{"from": [{"podSelector": {}}], "ports": [{"port": 80}]}]));
        let rule = json!({"direction": "ingress", "protocol": "tcp", "port_range_min": 80, "port_range_max": 80});
        assert_eq!(
            stopped(json!([rule, {"direction": "ingress"}]), only_80),
            ["n/client > n/web: other/TCP other/UDP", "other addresses > n/web: 80/TCP other/TCP other/UDP"]
        );
    }

    #[test]
    fn an_exception_that_was_let_in_is_named() {
        let block = json!({"ipBlock": {"cidr": "192.0.2.0/24", "except": ["192.0.2.0/26", "192.0.2.128/26"]}});
        let rules = json!([{"direction": "ingress", "protocol": "udp", "remote_ip_prefix": "192.0.2.128/25"}]);
        assert_eq!(stopped(rules, on_web(json!([{"from": [block]}]))), ["192.0.2.128/26 > n/web: other/UDP"]);
    }
}
