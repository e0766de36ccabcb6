//! Checks on random clusters that the planned security groups allow exactly what the evaluator allows.

use std::net::IpAddr;

use k8s_openapi::api::core::v1::{Namespace, Pod};
use k8s_openapi::api::networking::v1::NetworkPolicy;
use serde_json::Value;

use super::cloud::Cloud;
use super::cluster::{
    EXTERNAL_ADDRESSES, FORWARDING_ADDRESSES, NODES, PORTS, PROTOCOLS, Rng, TestCluster, address, read,
};
use crate::api::neutron::Direction::{Egress, Ingress};
use crate::api::temporary_filter::{FilterRule, PortRange};
use crate::features::policy::plan::evaluator::{Connection, Endpoint, Evaluation, Evaluator};
use crate::features::policy::plan::notices::SERVICE_PARTLY_ALLOWED;

/// A test cluster in the form that the evaluator reads. It gives the expected result for each connection.
struct Oracle {
    policies: Vec<NetworkPolicy>,
    namespaces: Vec<Namespace>,
    pods: Vec<(Pod, [IpAddr; 2])>,
}

#[derive(Clone, Copy, Debug)]
struct Probe {
    from: IpAddr,
    to: IpAddr,
    protocol: &'static str,
    port: u16,
}

/// Counts the connections that policies refused, and those that a rule allowed, directly and through a Service.
#[derive(Debug, Default)]
struct Tally {
    direct: [usize; 2],
    via_service: [usize; 2],
}

fn addresses(pod: &Value) -> [IpAddr; 2] {
    [0, 1].map(|family| address(pod["status"]["podIPs"][family]["ip"].as_str().unwrap()))
}

fn count(counts: &mut [usize; 2], evaluation: &Evaluation<'_>) {
    counts[usize::from(evaluation.allows())] +=
        usize::from(evaluation.egress.policies().len() + evaluation.ingress.policies().len() > 0);
}

impl Oracle {
    fn of(cluster: &TestCluster) -> Self {
        let pods = read(&cluster.pods).into_iter().zip(cluster.pods.iter().map(addresses)).collect();
        Self { policies: read(&cluster.policies), namespaces: read(&cluster.namespaces), pods }
    }

    fn end(&self, at: IpAddr) -> Endpoint<'_> {
        match self.pods.iter().find(|(_, addresses)| addresses.contains(&at)) {
            Some((pod, _)) => Endpoint::Pod(pod, Some(at)),
            None if FORWARDING_ADDRESSES.map(address).contains(&at) => Endpoint::Hidden(at),
            None => match NODES.into_iter().find(|(_, own)| own.map(address).contains(&at)) {
                Some((name, _)) => Endpoint::Node(name, at),
                None => Endpoint::Address(at),
            },
        }
    }

    fn evaluate(&self, Probe { from, to, protocol, port }: Probe, is_balanced: bool) -> Evaluation<'_> {
        let connection = Connection {
            from: self.end(from),
            to: self.end(to),
            protocol,
            port,
            is_untranslated: is_balanced,
            seen_as: None,
        };
        Evaluator { policies: &self.policies, namespaces: &self.namespaces }.evaluate(&connection)
    }

    /// Returns connections between each pod and every other address, on random ports.
    fn probes(&self, rng: &mut Rng) -> Vec<Probe> {
        let pods = || self.pods.iter().flat_map(|(_, addresses)| *addresses);
        let callees = || pods().chain(EXTERNAL_ADDRESSES.map(address));
        let callers = callees()
            .chain(NODES.into_iter().flat_map(|(_, own)| own.map(address)))
            .chain(FORWARDING_ADDRESSES.map(address));
        let pairs = callers.flat_map(|from| callees().map(move |to| (from, to)));
        let pairs = pairs.filter(|(from, to)| {
            from != to && from.is_ipv4() == to.is_ipv4() && pods().any(|it| it == *from || it == *to)
        });
        pairs.map(|(from, to)| Probe { from, to, protocol: rng.pick(&PROTOCOLS), port: rng.pick(&PORTS) }).collect()
    }
}

/// Returns whether the security groups let the connection out of the caller, and whether they let it into the callee.
fn sides(cloud: &Cloud, Probe { from, to, protocol, port }: Probe) -> [bool; 2] {
    [cloud.passes(Egress, from, to, protocol, port), cloud.passes(Ingress, to, from, protocol, port)]
}

fn expected_sides(evaluation: &Evaluation<'_>) -> [bool; 2] {
    [evaluation.egress.allows(), evaluation.ingress.allows()]
}

fn assert_agreement(cluster: &TestCluster, cloud: &Cloud, rng: &mut Rng, tally: &mut Tally) {
    let oracle = Oracle::of(cluster);
    assert!(oracle.pods.iter().all(|(_, addresses)| cloud.has_port(&addresses[0])), "a pod is stuck in {cluster:?}");
    for probe in oracle.probes(rng) {
        let evaluation = oracle.evaluate(probe, false);
        assert_eq!(sides(cloud, probe), expected_sides(&evaluation), "{probe:?} in {cluster:?}");
        count(&mut tally.direct, &evaluation);
    }
    for service in &cluster.services {
        assert_service(service, cluster, &oracle, cloud, rng.below(2), tally);
    }
}

fn backends(service: &Value, cluster: &TestCluster) -> Vec<([IpAddr; 2], u16)> {
    let port = &service["spec"]["ports"][0];
    let target = |pod: &Value| {
        let ports = pod["spec"]["containers"][0]["ports"].as_array().unwrap();
        let named = ports.iter().find(|it| it["name"] == port["targetPort"] && it["protocol"] == port["protocol"]);
        named.map_or(&port["targetPort"], |it| &it["containerPort"]).as_u64().map(|number| number as u16)
    };
    let is_selected = |pod: &&Value| {
        pod["metadata"]["namespace"] == service["metadata"]["namespace"]
            && pod["metadata"]["labels"]["app"] == service["spec"]["selector"]["app"]
    };
    cluster.pods.iter().filter(is_selected).filter_map(|pod| Some((addresses(pod), target(pod)?))).collect()
}

/// OVN checks the first packet against the cluster IP, and later packets against the backend. A pod's call to itself
/// arrives from the cluster IP.
fn assert_service(
    service: &Value,
    cluster: &TestCluster,
    oracle: &Oracle,
    cloud: &Cloud,
    family: usize,
    tally: &mut Tally,
) {
    let spec = &service["spec"];
    let backends = backends(service, cluster);
    let frontend = address(spec["clusterIPs"][family].as_str().unwrap());
    let frontend_port = spec["ports"][0]["port"].as_u64().unwrap() as u16;
    let protocol = PROTOCOLS.into_iter().find(|it| spec["ports"][0]["protocol"] == *it).unwrap();
    let name = format!("/{} ", service["metadata"]["name"].as_str().unwrap());
    let mut notices = cloud.plan.policies.values().flat_map(|policy| policy.notices.iter());
    let has_notice = notices.any(|(reason, text)| reason == SERVICE_PARTLY_ALLOWED && text.contains(&name));
    for from in oracle.pods.iter().map(|(_, addresses)| addresses[family]) {
        for probe in backends.iter().map(|(to, port)| Probe { from, to: to[family], protocol, port: *port }) {
            let source = if from == probe.to { frontend } else { from };
            let arrives = cloud.passes(Egress, from, frontend, protocol, frontend_port)
                && cloud.passes(Ingress, probe.to, source, protocol, probe.port);
            let works = arrives && sides(cloud, probe)[0];
            let evaluation = oracle.evaluate(probe, true);
            assert!(evaluation.allows() || !arrives, "a packet leaks through {frontend}: {probe:?} in {cluster:?}");
            assert!(
                works || !evaluation.allows() || (has_notice && backends.len() > 1),
                "{frontend} is shut: {probe:?} in {cluster:?}"
            );
            count(&mut tally.via_service, &evaluation);
        }
    }
}

fn assert_clusters(seeds: std::ops::Range<u64>) {
    let mut tally = Tally::default();
    let least = seeds.clone().count() / 10;
    for mut rng in seeds.map(Rng) {
        let cluster = TestCluster::random(&mut rng);
        assert_agreement(&cluster, &Cloud::of(&cluster), &mut rng, &mut tally);
    }
    assert!(
        tally.direct.into_iter().chain(tally.via_service).all(|count| count > least),
        "the clusters are dull: {tally:?}"
    );
}

#[test]
fn groups_and_evaluator_agree_on_5000_clusters() {
    assert_clusters(0..5000);
}

#[test]
fn groups_and_evaluator_agree_on_5000_more() {
    assert_clusters(5000..10_000);
}

#[test]
fn after_each_change_they_agree_and_meanwhile_no_pod_is_more_open_than_before_or_after() {
    for mut rng in (20_000..20_150).map(Rng) {
        let mut cluster = TestCluster::random(&mut rng);
        let mut cloud = Cloud::of(&cluster);
        for _ in 0..10 {
            let before = Oracle::of(&cluster);
            cluster.change(&mut rng);
            cloud.set_desired_state(&cluster);
            let after = Oracle::of(&cluster);
            let is_old = |probe: Probe| [probe.from, probe.to].map(|it| matches!(before.end(it), Endpoint::Pod(..)));
            let limit = |probe: Probe| {
                let old = expected_sides(&before.evaluate(probe, false));
                let new = expected_sides(&after.evaluate(probe, false));
                (probe, [0, 1].map(|side| new[side] || (old[side] && is_old(probe)[side])))
            };
            let mut forbidden: Vec<_> = after.probes(&mut rng).into_iter().map(limit).collect();
            forbidden.retain(|(_, limit)| limit.contains(&false));
            while cloud.step(&mut rng) {
                for (probe, limit) in &forbidden {
                    let found = sides(&cloud, *probe);
                    let is_plugged = [probe.from, probe.to].map(|it| cloud.has_port(&it));
                    assert!(
                        (0..2).all(|side| limit[side] || !found[side] || !is_plugged[side]),
                        "{probe:?} in {cluster:?}"
                    );
                }
            }
            assert_agreement(&cluster, &cloud, &mut rng, &mut Tally::default());
            assert_eq!(cloud.group_state.existing().len(), cloud.plan.groups.len(), "a group is left in {cluster:?}");
        }
    }
}

fn filter_passes(rules: Option<&Vec<FilterRule>>, peer: IpAddr, probe: Probe) -> bool {
    let has_port = |it: PortRange| it.protocol.name() == probe.protocol && (it.first..=it.last).contains(&probe.port);
    let allows = |rule: &FilterRule| rule.ports.is_none_or(has_port) && rule.peers.iter().any(|it| it.contains(&peer));
    rules.is_none_or(|rules| rules.iter().any(allows))
}

#[test]
fn a_temporary_filter_agrees_with_the_evaluator_and_is_due_just_while_a_changed_policy_leaves_a_pod_too_open() {
    let mut closed = 0;
    for mut rng in (40_000..40_300).map(Rng) {
        let mut cluster = TestCluster::random(&mut rng);
        let mut cloud = Cloud::of(&cluster);
        assert!(cloud.temporary_filters().values().all(|(_, is_too_open)| !is_too_open), "{cluster:?}");
        cluster.policies = TestCluster::random(&mut rng).policies;
        cloud.set_desired_state(&cluster);
        let oracle = Oracle::of(&cluster);
        let filters = cloud.temporary_filters();
        for probe in oracle.probes(&mut rng) {
            let expected = expected_sides(&oracle.evaluate(probe, false));
            for (side, own, peer) in [(0, probe.from, probe.to), (1, probe.to, probe.from)] {
                let Some((filter, is_too_open)) = filters.get(&own) else { continue };
                let rules = filter.as_ref().and_then(|it| [&it.egress, &it.ingress][side].as_ref());
                assert_eq!(filter_passes(rules, peer, probe), expected[side], "{probe:?} in {cluster:?}");
                if sides(&cloud, probe)[side] && !expected[side] {
                    assert!(is_too_open, "{probe:?} in {cluster:?}");
                    closed += 1;
                }
            }
        }
    }
    assert!(closed > 1000, "the changes hardly restricted a pod: {closed}");
}

#[test]
fn a_small_quota_only_restricts_pods_and_raising_it_makes_them_exact() {
    let mut tightened = 0;
    for mut rng in (30_000..30_300).map(Rng) {
        let mut cluster = TestCluster::random(&mut rng);
        let mut cloud = Cloud::of(&cluster);
        cloud.rule_quota = Some(rng.below(40));
        (0..4).for_each(|_| cluster.change(&mut rng));
        cloud.settle(&cluster);
        let oracle = Oracle::of(&cluster);
        for probe in oracle.probes(&mut rng) {
            for (found, allowed) in sides(&cloud, probe).into_iter().zip(expected_sides(&oracle.evaluate(probe, false)))
            {
                assert!(allowed || !found, "{probe:?} in {cluster:?}");
                tightened += usize::from(allowed && !found);
            }
        }
        cloud.rule_quota = None;
        cloud.settle(&cluster);
        assert_agreement(&cluster, &cloud, &mut rng, &mut Tally::default());
    }
    assert!(tightened > 100, "the quota hardly bit: {tightened}");
}
