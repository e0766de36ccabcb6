//! The planned groups against the evaluator.

use std::net::IpAddr;

use k8s_openapi::api::core::v1::{Namespace, Pod};
use k8s_openapi::api::networking::v1::NetworkPolicy;
use serde_json::Value;

use super::cloud::Cloud;
use super::world::{Dice, FORWARDERS, NODES, OUTSIDERS, PORTS, PROTOCOLS, World, address, read};
use crate::api::neutron::Direction::{Egress, Ingress};
use crate::features::policy::plan::evaluator::{Connection, End, Evaluator, Judgement};
use crate::features::policy::plan::notices::SERVICE_CLOSED;

/// A world as the evaluator reads it.
struct Law {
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

/// How many connections were refused, and how many allowed by a rule.
#[derive(Debug, Default)]
struct Tally {
    direct: [usize; 2],
    balanced: [usize; 2],
}

fn addresses(pod: &Value) -> [IpAddr; 2] {
    [0, 1].map(|family| address(pod["status"]["podIPs"][family]["ip"].as_str().unwrap()))
}

fn count(counts: &mut [usize; 2], judgement: &Judgement<'_>) {
    counts[usize::from(judgement.allows())] +=
        usize::from(judgement.egress.policies().len() + judgement.ingress.policies().len() > 0);
}

impl Law {
    fn of(world: &World) -> Self {
        let pods = read(&world.pods).into_iter().zip(world.pods.iter().map(addresses)).collect();
        Self { policies: read(&world.policies), namespaces: read(&world.namespaces), pods }
    }

    fn end(&self, at: IpAddr) -> End<'_> {
        match self.pods.iter().find(|(_, addresses)| addresses.contains(&at)) {
            Some((pod, _)) => End::Pod(pod, Some(at)),
            None if FORWARDERS.map(address).contains(&at) => End::Hidden(at),
            None => match NODES.into_iter().find(|(_, own)| own.map(address).contains(&at)) {
                Some((name, _)) => End::Node(name, at),
                None => End::Address(at),
            },
        }
    }

    fn judgement(&self, Probe { from, to, protocol, port }: Probe, is_balanced: bool) -> Judgement<'_> {
        let connection =
            Connection { from: self.end(from), to: self.end(to), protocol, port, is_balanced, seen_as: None };
        Evaluator { policies: &self.policies, namespaces: &self.namespaces }.judgement(&connection)
    }

    /// Between each pod and all else, on ports that the dice choose.
    fn probes(&self, dice: &mut Dice) -> Vec<Probe> {
        let pods = || self.pods.iter().flat_map(|(_, addresses)| *addresses);
        let callees = || pods().chain(OUTSIDERS.map(address));
        let callers =
            callees().chain(NODES.into_iter().flat_map(|(_, own)| own.map(address))).chain(FORWARDERS.map(address));
        let pairs = callers.flat_map(|from| callees().map(move |to| (from, to)));
        let pairs = pairs.filter(|(from, to)| {
            from != to && from.is_ipv4() == to.is_ipv4() && pods().any(|it| it == *from || it == *to)
        });
        pairs.map(|(from, to)| Probe { from, to, protocol: dice.pick(&PROTOCOLS), port: dice.pick(&PORTS) }).collect()
    }
}

/// Out of the caller, and into the callee.
fn sides(cloud: &Cloud, Probe { from, to, protocol, port }: Probe) -> [bool; 2] {
    [cloud.passes(Egress, from, to, protocol, port), cloud.passes(Ingress, to, from, protocol, port)]
}

fn lawful(judgement: &Judgement<'_>) -> [bool; 2] {
    [judgement.egress.allows(), judgement.ingress.allows()]
}

fn assert_agreement(world: &World, cloud: &Cloud, dice: &mut Dice, tally: &mut Tally) {
    let law = Law::of(world);
    assert!(law.pods.iter().all(|(_, addresses)| cloud.has_port(&addresses[0])), "a pod is stuck in {world:?}");
    for probe in law.probes(dice) {
        let judgement = law.judgement(probe, false);
        assert_eq!(sides(cloud, probe), lawful(&judgement), "{probe:?} in {world:?}");
        count(&mut tally.direct, &judgement);
    }
    for service in &world.services {
        assert_service(service, world, &law, cloud, dice.below(2), tally);
    }
}

fn backends(service: &Value, world: &World) -> Vec<([IpAddr; 2], u16)> {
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
    world.pods.iter().filter(is_selected).filter_map(|pod| Some((addresses(pod), target(pod)?))).collect()
}

/// OVN holds the first packet against the cluster IP and later ones against the backend. A pod that calls itself
/// arrives from the cluster IP.
fn assert_service(service: &Value, world: &World, law: &Law, cloud: &Cloud, family: usize, tally: &mut Tally) {
    let spec = &service["spec"];
    let backends = backends(service, world);
    let frontend = address(spec["clusterIPs"][family].as_str().unwrap());
    let frontend_port = spec["ports"][0]["port"].as_u64().unwrap() as u16;
    let protocol = PROTOCOLS.into_iter().find(|it| spec["ports"][0]["protocol"] == *it).unwrap();
    let name = format!("/{} ", service["metadata"]["name"].as_str().unwrap());
    let mut notices = cloud.plan.policies.values().flat_map(|policy| policy.notices.iter());
    let is_told = notices.any(|(reason, text)| reason == SERVICE_CLOSED && text.contains(&name));
    for from in law.pods.iter().map(|(_, addresses)| addresses[family]) {
        for probe in backends.iter().map(|(to, port)| Probe { from, to: to[family], protocol, port: *port }) {
            let source = if from == probe.to { frontend } else { from };
            let arrives = cloud.passes(Egress, from, frontend, protocol, frontend_port)
                && cloud.passes(Ingress, probe.to, source, protocol, probe.port);
            let works = arrives && sides(cloud, probe)[0];
            let judgement = law.judgement(probe, true);
            assert!(judgement.allows() || !arrives, "a packet leaks through {frontend}: {probe:?} in {world:?}");
            assert!(
                works || !judgement.allows() || (is_told && backends.len() > 1),
                "{frontend} is shut: {probe:?} in {world:?}"
            );
            count(&mut tally.balanced, &judgement);
        }
    }
}

fn assert_clusters(seeds: std::ops::Range<u64>) {
    let mut tally = Tally::default();
    let least = seeds.clone().count() / 10;
    for mut dice in seeds.map(Dice) {
        let world = World::random(&mut dice);
        assert_agreement(&world, &Cloud::of(&world), &mut dice, &mut tally);
    }
    assert!(
        tally.direct.into_iter().chain(tally.balanced).all(|count| count > least),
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
    for mut dice in (20_000..20_150).map(Dice) {
        let mut world = World::random(&mut dice);
        let mut cloud = Cloud::of(&world);
        for _ in 0..10 {
            let before = Law::of(&world);
            world.change(&mut dice);
            cloud.aim_at(&world);
            let after = Law::of(&world);
            let is_old = |probe: Probe| [probe.from, probe.to].map(|it| matches!(before.end(it), End::Pod(..)));
            let limit = |probe: Probe| {
                let old = lawful(&before.judgement(probe, false));
                let new = lawful(&after.judgement(probe, false));
                (probe, [0, 1].map(|side| new[side] || (old[side] && is_old(probe)[side])))
            };
            let mut forbidden: Vec<_> = after.probes(&mut dice).into_iter().map(limit).collect();
            forbidden.retain(|(_, limit)| limit.contains(&false));
            while cloud.step(&mut dice) {
                for (probe, limit) in &forbidden {
                    let found = sides(&cloud, *probe);
                    let is_plugged = [probe.from, probe.to].map(|it| cloud.has_port(&it));
                    assert!(
                        (0..2).all(|side| limit[side] || !found[side] || !is_plugged[side]),
                        "{probe:?} in {world:?}"
                    );
                }
            }
            assert_agreement(&world, &cloud, &mut dice, &mut Tally::default());
            assert_eq!(cloud.group_state.held().len(), cloud.plan.groups.len(), "a group is left in {world:?}");
        }
    }
}

#[test]
fn a_quota_leaves_pods_tighter_and_raising_it_makes_them_exact() {
    let mut tightened = 0;
    for mut dice in (30_000..30_300).map(Dice) {
        let mut world = World::random(&mut dice);
        let mut cloud = Cloud::of(&world);
        cloud.rule_quota = Some(dice.below(40));
        (0..4).for_each(|_| world.change(&mut dice));
        cloud.settle(&world);
        let law = Law::of(&world);
        for probe in law.probes(&mut dice) {
            for (found, allowed) in sides(&cloud, probe).into_iter().zip(lawful(&law.judgement(probe, false))) {
                assert!(allowed || !found, "{probe:?} in {world:?}");
                tightened += usize::from(allowed && !found);
            }
        }
        cloud.rule_quota = None;
        cloud.settle(&world);
        assert_agreement(&world, &cloud, &mut dice, &mut Tally::default());
    }
    assert!(tightened > 100, "the quota hardly bit: {tightened}");
}
