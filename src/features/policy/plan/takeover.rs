//! The traffic that today's security groups let through, and that the NetworkPolicies as written do not.

use std::collections::{BTreeMap, BTreeSet, HashMap};
use std::net::{IpAddr, Ipv4Addr};

use ipnet::IpNet;
use k8s_openapi::api::core::v1::{Namespace, Pod};
use k8s_openapi::api::networking::v1::NetworkPolicy;

use super::evaluator::{Connection, End, Evaluator, Ruling};
use crate::api::neutron::{Direction, Family, GroupWithRules, Rule};
use crate::api::{Id, ObjectKey};

/// Reserved, so that it stands for whatever no rule names, as does the port.
const ANYWHERE: IpAddr = IpAddr::V4(Ipv4Addr::new(240, 0, 0, 1));
const ANY_PORT: u16 = u16::MAX;
const PROTOCOLS: [&str; 3] = ["TCP", "UDP", "SCTP"];

/// A running pod.
pub struct Resident<'a> {
    pub pod: &'a Pod,
    pub address: IpAddr,
    /// Those of its port.
    pub groups: &'a [Id],
}

#[derive(Debug, Default, PartialEq)]
pub struct Stoppage {
    pub from: String,
    pub to: String,
    pub ports: Vec<String>,
    /// Those that isolate an end, and have no rule for it.
    pub policies: BTreeSet<String>,
}

/// Pods that no rule or policy can tell apart, or an address.
struct Party<'a> {
    name: String,
    end: End<'a>,
    address: IpAddr,
    groups: &'a [Id],
    /// `None` for an address, which nothing filters.
    rules: Option<Vec<&'a Rule>>,
}

impl Party<'_> {
    fn pod(&self) -> Option<&Pod> {
        if let End::Pod(pod, _) = self.end { Some(pod) } else { None }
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

    /// Those that it declares, and where each of its rules begins.
    fn ports(&self) -> impl Iterator<Item = (&'static str, u16)> {
        let known = |name: &str| PROTOCOLS.into_iter().find(|it| it.eq_ignore_ascii_case(name));
        let containers = self.pod().into_iter().flat_map(|pod| &pod.spec).flat_map(|spec| &spec.containers);
        let declared = containers.flat_map(|it| it.ports.iter().flatten()).filter_map(move |port| {
            known(port.protocol.as_deref().unwrap_or("TCP")).zip(port.container_port.try_into().ok())
        });
        let ruled =
            self.rules.iter().flatten().filter_map(move |rule| known(rule.protocol.as_ref()?).zip(rule.port_range_min));
        declared.chain(ruled)
    }
}

pub fn stoppages(
    residents: &[Resident<'_>],
    groups: &[GroupWithRules],
    policies: &[NetworkPolicy],
    namespaces: &[Namespace],
) -> Vec<Stoppage> {
    let mut by_namespace = HashMap::<_, Vec<_>>::new();
    policies.iter().for_each(|it| by_namespace.entry(&it.metadata.namespace).or_default().push(it.clone()));
    let judge = |party: &Party<'_>| {
        let own = party.pod().and_then(|pod| by_namespace.get(&pod.metadata.namespace));
        Evaluator { policies: own.map_or(&[], Vec::as_slice), namespaces }
    };
    let parties = parties(residents, groups, policies);
    let mut found = Vec::new();
    for (from, to) in parties.iter().flat_map(|from| parties.iter().map(move |to| (from, to))) {
        let sender = judge(from);
        let receiver = judge(to);
        if (sender.policies.is_empty() && receiver.policies.is_empty())
            || from.address.is_ipv4() != to.address.is_ipv4()
        {
            continue;
        }
        let mut stoppage = Stoppage { from: from.name.clone(), to: to.name.clone(), ..Stoppage::default() };
        let ports = BTreeSet::from_iter(to.ports().chain(from.ports()).chain([("TCP", ANY_PORT), ("UDP", ANY_PORT)]));
        let flows = |port: &(&str, u16)| {
            from.passes(Direction::Egress, to, *port) && to.passes(Direction::Ingress, from, *port)
        };
        for (protocol, port) in ports.into_iter().filter(flows) {
            let connection =
                Connection { from: from.end, to: to.end, protocol, port, is_balanced: false, seen_as: None };
            let rulings = [sender.judgement(&connection).egress, receiver.judgement(&connection).ingress];
            if !rulings.iter().all(Ruling::allows) {
                stoppage.ports.push(if port == ANY_PORT {
                    format!("other/{protocol}")
                } else {
                    format!("{port}/{protocol}")
                });
                let refusers = rulings.iter().filter(|ruling| !ruling.allows()).flat_map(Ruling::policies);
                stoppage.policies.extend(refusers.map(|policy| ObjectKey::of(&policy.metadata).to_string()));
            }
        }
        found.extend(Some(stoppage).filter(|it| !it.ports.is_empty()));
    }
    found
}

fn parties<'a>(residents: &[Resident<'a>], groups: &'a [GroupWithRules], policies: &[NetworkPolicy]) -> Vec<Party<'a>> {
    let (groups, mut alike): (HashMap<_, _>, BTreeMap<_, Vec<_>>) =
        (groups.iter().map(|group| (&group.id, group)).collect(), BTreeMap::new());
    for resident in residents {
        let metadata = &resident.pod.metadata;
        alike
            .entry((&metadata.namespace, &metadata.labels, BTreeSet::from_iter(resident.groups)))
            .or_default()
            .push(resident);
    }
    let pods = alike.values().filter_map(|all| {
        let Resident { pod, address, groups: own } = **all.first()?;
        let others = if all.len() > 1 { format!(" (+{})", all.len() - 1) } else { String::new() };
        let rules = own.iter().filter_map(|id| groups.get(id)).flat_map(|group| &group.rules).map(|it| &it.rule);
        let name = format!("{}{others}", ObjectKey::of(&pod.metadata));
        let end = End::Pod(pod, Some(address));
        Some(Party { name, end, address, groups: own, rules: Some(rules.collect()) })
    });
    let outside = exceptions(policies).into_iter().map(|range| (range.to_string(), range.network()));
    let outside = outside.chain([("other addresses".into(), ANYWHERE)]);
    pods.chain(outside.map(|(name, address)| Party {
        name,
        end: End::Address(address),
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

    /// For the pods `client`, whose group allows all, and `web`, whose group has these rules.
    fn stopped(rules: Value, specs: Value) -> Vec<String> {
        let pod = |name: &str| -> Pod {
            from(json!({"metadata": {"namespace": "n", "name": name, "uid": name, "labels": {"app": name}}}))
        };
        let group = |id: &str, rules: Value| -> GroupWithRules {
            let mut rules: Vec<Value> = from(rules);
            for rule in &mut rules {
                (rule["id"], rule["security_group_id"], rule["ethertype"]) = (json!("r"), json!(id), json!("IPv4"));
            }
            from(json!({"id": id, "security_group_rules": rules}))
        };
        let policy = |spec| from(json!({"metadata": {"namespace": "n", "name": "p"}, "spec": spec}));
        let pods = ["client", "web"].map(pod);
        let ids = [[id("open")], [id("web")]];
        let resident = |n: usize| Resident { pod: &pods[n], address: [10, 0, 0, n as u8].into(), groups: &ids[n] };
        let groups = [group("open", json!([{"direction": "ingress"}, {"direction": "egress"}])), group("web", rules)];
        let policies = Vec::from_iter(from::<Vec<Value>>(specs).into_iter().map(policy));
        let found = stoppages(&[0, 1].map(resident), &groups, &policies, &[]);
        found.iter().map(|it| format!("{} > {}: {}", it.from, it.to, it.ports.join(" "))).collect()
    }

    fn on_web(ingress: Value) -> Value {
        json!([{"podSelector": {"matchLabels": {"app": "web"}}, "ingress": ingress}])
    }

    #[test]
    fn a_group_that_says_what_its_policy_says_stops_nothing() {
        let rule = json!({"direction": "ingress", "protocol": "tcp", "port_range_min": 80, "port_range_max": 80});
        let rules = json!([rule, {"direction": "egress"}]);
        assert_eq!(stopped(rules, on_web(json!([{"ports": [{"port": 80}]}]))), [""; 0]);
    }

    #[test]
    fn what_another_policys_group_let_in_is_stopped_but_for_the_allowed_port() {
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
