//! The daemon's decisions: what to do with each pooled port, which pod may have it, and what to report to the
//! controller.

use std::collections::BTreeMap;

use super::port_state::best_for;
use crate::api::Id;
use crate::api::attachment::{PodEnd, Slot, SlotState};
use crate::api::kuryr_port::KuryrPort;
use crate::api::kuryr_port_pool::{Claim, KuryrPortPool, NodeClaim, NodeReport, PoolPort};

#[derive(Debug, PartialEq, Eq)]
pub enum Task {
    /// Plug the port again, and leave the pod's end on the host until a pod takes it.
    Park,
    /// Unplug the port, and never give it to a pod again.
    Retire,
    /// Unplug the port and delete its slot, because no pool lists it.
    Forget,
}

/// Returns what must be done to the port, if anything. `listed` is its entry in the pool, and `slot` is the node's own
/// state for it.
pub fn next_task(listed: Option<&PoolPort>, slot: Option<&Slot>, end: PodEnd) -> Option<Task> {
    if end == PodEnd::InSandbox {
        return None;
    }
    let Some(listed) = listed else { return slot.map(|_| Task::Forget) };
    match slot.filter(|slot| slot.generation == listed.generation).map(|slot| &slot.state) {
        Some(SlotState::Spent) => None,
        _ if listed.kept_for.is_some() => None,
        _ if listed.retire => Some(Task::Retire),
        // A CNI DEL does not release the port, because kubelet may create another sandbox for the same pod.
        Some(SlotState::Held(_)) => None,
        Some(SlotState::Parked) if end == PodEnd::Parked => None,
        Some(SlotState::Parked) | None => Some(Task::Park),
    }
}

/// Returns whether the pod may have the port that its KuryrPort claims. A claim that was refused is never accepted
/// later.
pub fn accepts_claim(listed: Option<&PoolPort>, slot: Option<&Slot>, claim: &Claim, pod_uid: &str) -> bool {
    let is_kept = listed.is_some_and(|listed| listed.kept_for.as_deref() == Some(pod_uid));
    match slot {
        // The node may have given the pod a later generation of the very port that an outdated claim names.
        Some(Slot { state: SlotState::Held(holder), generation, .. }) => {
            holder == pod_uid && *generation <= claim.generation
        }
        // A retiring port is refused, because a NetworkPolicy may have appeared since the claim. The port would then
        // allow more than it should.
        Some(Slot { state: SlotState::Parked, generation, .. }) => {
            *generation == claim.generation && (is_kept || listed.is_none_or(|listed| !listed.retire))
        }
        Some(Slot { state: SlotState::Spent, .. }) => false,
        // Without a slot, as after a reboot, no pod holds the port.
        None => is_kept || listed.is_none_or(|listed| listed.generation == claim.generation && !listed.retire),
    }
}

/// What the daemon knows of its pooled ports at one moment.
pub trait NodeState {
    fn slot(&self, port: &Id) -> Option<Slot>;

    fn is_in_sandbox(&self, port: &Id) -> bool;

    /// Whether the switch would pass a parked port's traffic.
    fn carries(&self, port: &Id) -> bool;
}

/// Picks a port for a pod of this namespace. `is_named` says whether the controller has written a port into some
/// KuryrPort.
pub fn choose_port(
    pool: &KuryrPortPool,
    namespace: &str,
    node: &impl NodeState,
    is_named: impl Fn(&Id) -> bool,
) -> Option<Claim> {
    let is_free = |(id, listed): &(&Id, &PoolPort)| {
        let is_parked = |slot: Slot| slot.state == SlotState::Parked && slot.generation == listed.generation;
        !listed.retire
            && !listed.member
            && (pool.is_on_ovn() || listed.active)
            && node.slot(id).is_some_and(is_parked)
            && node.carries(id)
            && !is_named(id)
    };
    // The controller starts at the other end, so the two seldom pick the same port at the same time.
    let (port, listed) = best_for(namespace, pool.spec.ports.iter().rev().filter(is_free))?;
    Some(Claim { port: port.clone(), generation: listed.generation })
}

/// Returns the port that each pod holds in these pools, with its pool, by pod UID.
pub fn held_ports<'a>(
    pools: impl Iterator<Item = &'a KuryrPortPool>,
    node: &impl NodeState,
) -> BTreeMap<String, (&'a KuryrPortPool, NodeClaim)> {
    let mut held = BTreeMap::new();
    for (pool, (id, listed)) in pools.flat_map(|pool| pool.spec.ports.iter().map(move |entry| (pool, entry))) {
        let Some(Slot { port, generation, state: SlotState::Held(uid), pod: Some(pod) }) = node.slot(id) else {
            continue;
        };
        let is_current = listed.generation == generation || listed.kept_for.as_deref() == Some(&uid);
        if node.is_in_sandbox(id) || (is_current && !held.contains_key(&uid)) {
            held.insert(uid, (pool, NodeClaim { pod, claim: Claim { port, generation } }));
        }
    }
    held
}

/// Returns the slots that a reboot has removed, for the claims that the daemon reported before it. Without them, a port
/// that no KuryrPort names yet would pass for unused.
pub fn lost_slots(pool: &KuryrPortPool, node: &impl NodeState) -> Vec<Slot> {
    let claims = pool.status.report.claims.iter();
    let lost = claims.filter(|(_, it)| pool.is_current(&it.claim) && node.slot(&it.claim.port).is_none());
    lost.map(|(uid, it)| Slot::held(&it.claim, uid, it.pod.clone())).collect()
}

/// Returns the daemon's part of the pool's status, or `None` if it need not be written. `held` comes from
/// [`held_ports`].
pub fn next_report(
    pool: &KuryrPortPool,
    kuryr_ports: &[&KuryrPort],
    held: &BTreeMap<String, (&KuryrPortPool, NodeClaim)>,
    node: &impl NodeState,
) -> Option<NodeReport> {
    let mut report = NodeReport::default();
    for kuryr_port in kuryr_ports {
        let Some((_, claim)) = kuryr_port.claim().filter(|(claimed, _)| *claimed == pool.name()) else { continue };
        let listed = pool.spec.ports.get(&claim.port);
        let slot = node.slot(&claim.port);
        let uid = &kuryr_port.spec.pod_uid;
        if !accepts_claim(listed, slot.as_ref(), &claim, uid) {
            report.refused.insert(uid.to_string(), claim);
        } else if let Some(Slot { state: SlotState::Held(_), port, generation, .. }) = slot {
            // A port stays acknowledged while it is in use, so that starting a pod needs no status write. That ends
            // when its KuryrPort is gone, or a port that was never released would look free.
            report.ports.insert(port, generation);
        }
    }
    let mut recorded = Vec::new();
    for (uid, (_, it)) in held.iter().filter(|(_, (of, _))| of.name() == pool.name()) {
        if kuryr_ports.iter().any(|kuryr_port| kuryr_port.records(uid, &it.claim)) {
            recorded.push((uid, it));
        } else {
            report.ports.insert(it.claim.port.clone(), it.claim.generation);
            report.claims.insert(uid.clone(), it.clone());
        }
    }
    for (id, listed) in &pool.spec.ports {
        match node.slot(id) {
            Some(Slot { state: SlotState::Parked, generation, .. }) if node.carries(id) => {
                report.ports.insert(id.clone(), generation)
            }
            Some(Slot { state: SlotState::Spent, generation, .. }) if listed.retire => {
                report.ports.insert(id.clone(), generation)
            }
            _ => None,
        };
    }
    report.ports.retain(|id, _| pool.spec.ports.contains_key(id));
    // A claim that the controller has recorded does no harm, so it is left for the next write to remove.
    let mut stored = pool.status.report.clone();
    stored.claims.retain(|uid, claim| !recorded.contains(&(uid, claim)));
    (report != stored).then_some(report)
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::features::pools::plan::port_state::{PortState, retire_after_pod};
    use crate::testing::{claiming, id, pool_of};

    fn slot(generation: u64, state: SlotState) -> Slot {
        Slot::new(&id("a"), generation, state)
    }

    /// A node on which no sandbox has a port, and on which either all ports carry traffic or none does.
    struct Node(Vec<Slot>, bool);

    impl NodeState for Node {
        fn slot(&self, port: &Id) -> Option<Slot> {
            self.0.iter().find(|slot| slot.port == *port).cloned()
        }

        fn is_in_sandbox(&self, _: &Id) -> bool {
            false
        }

        fn carries(&self, _: &Id) -> bool {
            self.1
        }
    }

    fn report(pool: &KuryrPortPool, kuryr_ports: &[&KuryrPort], node: &Node) -> Option<NodeReport> {
        next_report(pool, kuryr_ports, &held_ports([pool].into_iter(), node), node)
    }

    fn listed(generation: u64, retire: bool) -> PoolPort {
        PoolPort { generation, retire, ..pool_of(&[("a", PortState::Ready)]).spec.ports[&id("a")].clone() }
    }

    #[test]
    fn a_released_port_is_plugged_again_only_once_its_sandbox_is_gone() {
        let held = slot(1, SlotState::Held("pod".into()));
        assert_eq!(next_task(Some(&listed(1, false)), Some(&held), PodEnd::Absent), None);
        assert_eq!(next_task(Some(&listed(2, false)), Some(&held), PodEnd::InSandbox), None);
        assert_eq!(next_task(Some(&listed(2, false)), Some(&held), PodEnd::Absent), Some(Task::Park));
        assert_eq!(next_task(Some(&listed(2, true)), Some(&held), PodEnd::InSandbox), None);
        assert_eq!(next_task(Some(&listed(2, true)), Some(&held), PodEnd::Absent), Some(Task::Retire));
        assert_eq!(next_task(None, Some(&held), PodEnd::InSandbox), None);
    }

    #[test]
    fn a_retiring_port_serves_only_the_pod_it_is_kept_for_even_after_a_reboot() {
        let kept = retire_after_pod(&id("a"), &listed(1, false), Some("pod")).to;
        let claim = Claim { port: id("a"), generation: 1 };
        for slot in [Some(slot(1, SlotState::Held("pod".into()))), Some(slot(1, SlotState::Parked)), None] {
            assert_eq!(next_task(kept.as_ref(), slot.as_ref(), PodEnd::Absent), None);
            assert_eq!(
                ["pod", "other"].map(|uid| accepts_claim(kept.as_ref(), slot.as_ref(), &claim, uid)),
                [true, false]
            );
        }
        assert!(!accepts_claim(Some(&listed(2, true)), None, &claim, "pod"));
    }

    #[test]
    fn a_pod_never_goes_back_to_an_earlier_generation_of_its_port() {
        let held = slot(4, SlotState::Held("pod".into()));
        let accepts = |generation| accepts_claim(None, Some(&held), &Claim { port: id("a"), generation }, "pod");
        assert_eq!([3, 4].map(accepts), [false, true]);
    }

    #[test]
    fn a_parked_port_is_left_alone_or_repaired() {
        let parked = slot(1, SlotState::Parked);
        assert_eq!(next_task(Some(&listed(1, false)), Some(&parked), PodEnd::Parked), None);
        assert_eq!(next_task(Some(&listed(1, false)), Some(&parked), PodEnd::Absent), Some(Task::Park));
        assert_eq!(next_task(None, Some(&parked), PodEnd::Parked), Some(Task::Forget));
    }

    #[test]
    fn the_second_pod_to_claim_a_generation_is_refused() {
        let pool = pool_of(&[("a", PortState::Ready)]);
        let node = Node(vec![slot(1, SlotState::Held("first".into()))], true);
        let both = report(&pool, &[&claiming(&pool, "first", "a"), &claiming(&pool, "second", "a")], &node).unwrap();
        assert_eq!(both.refused, [("second".into(), Claim { port: id("a"), generation: 1 })].into());
        assert_eq!(both.ports, [(id("a"), 1)].into_iter().collect());
        assert_eq!(report(&pool, &[], &node), Some(NodeReport::default()));
    }

    #[test]
    fn a_parked_port_is_acknowledged_only_when_it_would_carry_traffic() {
        let pool = pool_of(&[("a", PortState::Warming)]);
        let acknowledged = |carries| report(&pool, &[], &Node(vec![slot(1, SlotState::Parked)], carries)).is_some();
        assert_eq!([false, true].map(acknowledged), [false, true]);
    }

    #[test]
    fn the_node_chooses_only_a_port_that_is_free_for_the_pods_namespace() {
        let parked = Node(vec![slot(1, SlotState::Parked)], true);
        let chooses = |change: fn(&mut KuryrPortPool, &mut PoolPort), node: &Node, is_named: bool| {
            let mut pool = pool_of(&[]);
            let mut port = listed(1, false);
            change(&mut pool, &mut port);
            pool.spec.ports.insert(id("a"), port);
            choose_port(&pool, "shop", node, |_| is_named).is_some()
        };
        assert!(chooses(|_, _| (), &parked, false));
        assert!(chooses(|_, port| port.last_namespace = Some("shop".into()), &parked, false));
        assert!(chooses(|pool, port| (pool.spec.backend, port.active) = ("ovs".into(), true), &parked, false));
        let obstacles: [fn(&mut KuryrPortPool, &mut PoolPort); 5] = [
            |_, port| port.last_namespace = Some("bank".into()),
            |_, port| port.member = true,
            |_, port| port.retire = true,
            |_, port| port.generation = 2,
            |pool, _| pool.spec.backend = "ovs".into(),
        ];
        assert_eq!(obstacles.map(|obstacle| chooses(obstacle, &parked, false)), [false; 5]);
        assert!(!chooses(|_, _| (), &parked, true));
        assert!(!chooses(|_, _| (), &Node(parked.0.clone(), false), false));
        assert!(!chooses(|_, _| (), &Node(vec![slot(1, SlotState::Held("other".into()))], true), false));
    }

    #[test]
    fn a_choice_costs_one_write_and_survives_a_reboot() {
        let mut pool = pool_of(&[("a", PortState::Ready)]);
        let kuryr_port = claiming(&pool, "pod", "a");
        let node = Node(vec![Slot::held(&Claim { port: id("a"), generation: 1 }, "pod", kuryr_port.key())], true);
        pool.status.report = report(&pool, &[], &node).unwrap();
        assert_eq!(Vec::from_iter(pool.status.report.claims.keys()), ["pod"]);
        assert_eq!((report(&pool, &[], &node), report(&pool, &[&kuryr_port], &node)), (None, None));
        assert_eq!(lost_slots(&pool, &Node(vec![], true)), node.0);

        pool.spec.ports.insert(id("a"), listed(2, false));
        assert_eq!(lost_slots(&pool, &Node(vec![], true)), []);
        assert_eq!(report(&pool, &[], &node), Some(NodeReport::default()));
    }
}
