//! The daemon's decisions: what to do with each pooled port, which pod may have it, and what to report to the
//! controller.

use crate::api::Id;
use crate::api::attachment::{PodEnd, Slot, SlotState};
use crate::api::kuryr_port::KuryrPort;
use crate::api::kuryr_port_pool::{Claim, KuryrPortPool, NodeReport, PoolPort};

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
        Some(Slot { state: SlotState::Held(holder), .. }) => holder == pod_uid,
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

/// Builds the daemon's part of the pool's status. `carries` says whether the switch would pass a parked port's traffic.
pub fn node_report<'a>(
    pool: &KuryrPortPool,
    kuryr_ports: impl Iterator<Item = &'a KuryrPort>,
    slot_of: impl Fn(&Id) -> Option<Slot>,
    carries: impl Fn(&Id) -> bool,
) -> NodeReport {
    let mut report = NodeReport::default();
    for kuryr_port in kuryr_ports {
        let Some((_, claim)) = kuryr_port.claim().filter(|(claimed, _)| *claimed == pool.name()) else { continue };
        let listed = pool.spec.ports.get(&claim.port);
        let slot = slot_of(&claim.port);
        let uid = &kuryr_port.spec.pod_uid;
        if !accepts_claim(listed, slot.as_ref(), &claim, uid) {
            report.refused.insert(uid.clone(), claim);
        } else if let Some(Slot { state: SlotState::Held(_), port, generation }) = slot {
            // A port stays acknowledged while it is in use, so that starting a pod needs no status write. That ends
            // when its KuryrPort is gone, or a port that was never released would look free.
            report.ports.insert(port, generation);
        }
    }
    for (id, listed) in &pool.spec.ports {
        match slot_of(id) {
            Some(Slot { state: SlotState::Parked, generation, .. }) if carries(id) => {
                report.ports.insert(id.clone(), generation)
            }
            Some(Slot { state: SlotState::Spent, generation, .. }) if listed.retire => {
                report.ports.insert(id.clone(), generation)
            }
            _ => None,
        };
    }
    report.ports.retain(|id, _| pool.spec.ports.contains_key(id));
    report
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::features::pools::plan::port_state::{PortState, retire_after_pod};
    use crate::testing::{claiming, id, pool_of};

    fn slot(generation: u64, state: SlotState) -> Slot {
        Slot { port: id("a"), generation, state }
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
    fn a_parked_port_is_left_alone_or_repaired() {
        let parked = slot(1, SlotState::Parked);
        assert_eq!(next_task(Some(&listed(1, false)), Some(&parked), PodEnd::Parked), None);
        assert_eq!(next_task(Some(&listed(1, false)), Some(&parked), PodEnd::Absent), Some(Task::Park));
        assert_eq!(next_task(None, Some(&parked), PodEnd::Parked), Some(Task::Forget));
    }

    #[test]
    fn the_second_pod_to_claim_a_generation_is_refused() {
        let pool = pool_of(&[("a", PortState::Ready)]);
        let kuryr_ports = [claiming(&pool, "first", "a"), claiming(&pool, "second", "a")];
        let held = |_: &Id| Some(slot(1, SlotState::Held("first".into())));
        let both = node_report(&pool, kuryr_ports.iter(), held, |_| true);
        assert_eq!(both.refused, [("second".into(), Claim { port: id("a"), generation: 1 })].into());
        assert_eq!(both.ports, [(id("a"), 1)].into());
        assert_eq!(node_report(&pool, [].iter(), held, |_| true), NodeReport::default());
    }

    #[test]
    fn a_parked_port_is_acknowledged_only_when_it_would_carry_traffic() {
        let pool = pool_of(&[("a", PortState::Warming)]);
        let acknowledged =
            |carries| node_report(&pool, [].iter(), |_| Some(slot(1, SlotState::Parked)), |_| carries).ports.len();
        assert_eq!([false, true].map(acknowledged), [0, 1]);
    }
}
