//! Decides which ports a pool must create, retire or delete in one pass.

use std::collections::HashSet;
use std::time::Duration;

use super::port_state::{PoolView, PortState, retire};
use super::sizing::Size;
use crate::api::Id;
use crate::api::kuryr_port_pool::PoolPortChange;

/// While more pods than this are starting on a node, plugging spare ports would only slow them down.
const MAX_STARTING_PODS: usize = 3;
/// The longest that an urgent refill is postponed for a few starting pods, and for many or for waiting ones. Limits are
/// needed because some pod may always be waiting, or may never start.
const SHORT_REFILL_DELAY: Duration = Duration::from_secs(1);
const MAX_REFILL_DELAY: Duration = Duration::from_secs(20);

/// What the decision depends on, apart from the state of the pool's ports.
#[derive(Default)]
pub struct PoolInputs {
    pub size: Size,
    /// The most ports that one call may create.
    pub batch: usize,
    /// The number of pods for which the pool has no port that they could take now.
    pub waiting: usize,
    /// The number of ports that are being created for those pods.
    pub on_their_way: usize,
    /// The number of the node's pods that have a port, but no network yet.
    pub starting: usize,
    /// The node has gained a pod a moment ago, so more are likely to follow.
    pub is_node_busy: bool,
    /// Pods are waiting for a port on some node, and Neutron should serve them first.
    pub others_wait: bool,
    /// For how long the refill has been postponed.
    pub deferred_for: Duration,
    /// Ports that have been warming for too long.
    pub overdue: HashSet<Id>,
    /// The Node is deleted or out of service, so its ports are deleted without its acknowledgement.
    pub node_is_gone: bool,
}

impl PoolInputs {
    fn longest_delay(&self) -> Duration {
        match self.starting {
            starting if starting > MAX_STARTING_PODS || self.others_wait => MAX_REFILL_DELAY,
            0 => Duration::ZERO,
            _ => SHORT_REFILL_DELAY,
        }
    }
}

#[derive(Debug, Default, PartialEq)]
pub struct PoolChanges {
    pub retire: Vec<PoolPortChange>,
    /// These ports are first deleted in Neutron, and then removed from the pool with these swaps.
    pub delete: Vec<PoolPortChange>,
    /// The number of ports to create for waiting pods, each with a call of its own.
    pub for_waiting_pods: usize,
    /// The number of spare ports to create, all with one call.
    pub refill: usize,
    /// Whether pods may have to wait soon without the refill.
    pub is_urgent: bool,
    /// Whether to check the used ports, which serves the waiting pods sooner than creating new ones.
    pub check: bool,
    /// The pool has too few idle ports, but the refill is postponed.
    pub deferred: bool,
}

pub fn plan_changes(view: &PoolView<'_>, inputs: &PoolInputs) -> PoolChanges {
    let PoolInputs { size, batch, waiting, .. } = *inputs;
    let mut plan = PoolChanges::default();
    let mut idle = Vec::new();
    for (id, port, state) in view.ports() {
        match state {
            PortState::InUse => {}
            PortState::Retired => plan.delete.push(port.removal(id)),
            PortState::Retiring if inputs.node_is_gone => plan.delete.push(port.removal(id)),
            // The pod for which the port was kept has ended, so the node must acknowledge the retirement again.
            PortState::Retiring if port.kept_for.is_some() => plan.retire.push(retire(id, port)),
            PortState::Retiring => {}
            PortState::Warming if inputs.overdue.contains(id) => plan.retire.push(retire(id, port)),
            PortState::Unchecked | PortState::Ready | PortState::Warming => idle.push((state, id, port)),
        }
    }
    idle.sort_by_key(|(state, ..)| *state);
    let surplus = idle.len().saturating_sub(waiting + size.max);
    plan.retire.extend(idle[..surplus].iter().map(|(_, id, port)| retire(id, port)));
    plan.check = waiting > 0 && idle[surplus..].iter().any(|(state, ..)| *state == PortState::Unchecked);

    // A node that does not answer never acknowledges a retirement. Without this limit it would collect replacement
    // ports for ever.
    if view.count(PortState::Retiring) + plan.retire.len() >= waiting + batch.max(size.wanted) {
        return plan;
    }
    match idle.len().checked_sub(waiting) {
        None => plan.for_waiting_pods = (waiting - idle.len()).saturating_sub(inputs.on_their_way),
        Some(spare) if spare >= size.wanted => {}
        Some(_) if inputs.deferred_for < inputs.longest_delay() => plan.deferred = true,
        Some(spare) if inputs.is_node_busy && spare >= size.urgent => plan.deferred = true,
        Some(spare) => {
            plan.refill = batch.min(size.full.saturating_sub(spare));
            plan.is_urgent = spare < size.urgent;
        }
    }
    plan
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::testing::{id, pool_of};

    fn normal() -> PoolInputs {
        PoolInputs { size: Size { urgent: 1, wanted: 2, full: 12, max: 20 }, batch: 10, ..PoolInputs::default() }
    }

    fn plan(ports: &[(&str, PortState)], inputs: PoolInputs) -> PoolChanges {
        let in_use = ports.iter().filter(|(_, state)| *state == PortState::InUse).map(|(port, _)| id(port));
        plan_changes(&PoolView::new(&pool_of(ports), in_use), &inputs)
    }

    fn ports(changes: &[PoolPortChange]) -> Vec<&str> {
        changes.iter().map(|change| change.port.as_str()).collect()
    }

    #[test]
    fn a_short_pool_gains_a_batch_and_a_full_one_is_unchanged() {
        assert_eq!(plan(&[("a", PortState::Ready), ("b", PortState::InUse)], normal()).refill, 10);
        assert_eq!(plan(&[("a", PortState::Ready), ("b", PortState::Warming)], normal()), PoolChanges::default());
        let size = Size { full: 4, ..normal().size };
        assert_eq!(plan(&[("a", PortState::Ready)], PoolInputs { size, ..normal() }).refill, 3);
    }

    #[test]
    fn only_an_urgent_refill_goes_ahead_while_pods_keep_starting() {
        let busy = || PoolInputs { is_node_busy: true, ..normal() };
        assert_eq!(plan(&[("a", PortState::Ready)], busy()), PoolChanges { deferred: true, ..PoolChanges::default() });
        assert_eq!(plan(&[], busy()), PoolChanges { refill: 10, is_urgent: true, ..PoolChanges::default() });
    }

    #[test]
    fn waiting_pods_get_only_their_ports_and_refills_are_postponed() {
        let no_room = PoolInputs { waiting: 4, size: Size::default(), ..normal() };
        assert_eq!(plan(&[("a", PortState::Warming)], no_room).for_waiting_pods, 3);
        let many = plan(&[], PoolInputs { waiting: 50, on_their_way: 2, ..normal() });
        assert_eq!(many, PoolChanges { for_waiting_pods: 48, ..PoolChanges::default() });
        for busy in [PoolInputs { others_wait: true, ..normal() }, PoolInputs { starting: 4, ..normal() }] {
            assert_eq!(plan(&[], busy), PoolChanges { deferred: true, ..PoolChanges::default() });
        }
        let is_deferred = |starting, seconds| {
            plan(&[], PoolInputs { starting, deferred_for: Duration::from_secs(seconds), ..normal() }).deferred
        };
        assert_eq!(
            [is_deferred(1, 0), is_deferred(1, 1), is_deferred(4, 19), is_deferred(4, 20)],
            [true, false, true, false]
        );
    }

    #[test]
    fn used_ports_are_checked_for_a_waiting_pod_before_new_ones_are_created() {
        let plan = plan(&[("a", PortState::Unchecked)], PoolInputs { waiting: 1, size: Size::default(), ..normal() });
        assert_eq!(plan, PoolChanges { check: true, ..PoolChanges::default() });
    }

    #[test]
    fn surplus_is_retired_but_never_a_port_in_use() {
        let all = [("a", PortState::Ready), ("b", PortState::InUse), ("c", PortState::Unchecked)];
        let retired = |most| plan(&all, PoolInputs { size: Size { max: most, ..Size::default() }, ..normal() }).retire;
        assert_eq!((ports(&retired(1)), ports(&retired(0))), (vec!["c"], vec!["c", "a"]));
    }

    #[test]
    fn a_port_is_deleted_only_if_its_node_acknowledges_or_is_gone() {
        let all = [("a", PortState::Retiring), ("b", PortState::Retired)];
        assert_eq!(ports(&plan(&all, normal()).delete), ["b"]);
        assert_eq!(ports(&plan(&all, PoolInputs { node_is_gone: true, ..normal() }).delete), ["a", "b"]);
    }

    #[test]
    fn a_port_that_was_kept_for_a_pod_is_retired_again_when_the_pod_ends() {
        let mut pool = pool_of(&[("a", PortState::Retired)]);
        pool.spec.ports.get_mut(&id("a")).unwrap().kept_for = Some("pod".into());
        assert_eq!(plan_changes(&PoolView::new(&pool, [id("a")].into_iter()), &normal()).retire, []);
        let plan = plan_changes(&PoolView::new(&pool, [].into_iter()), &normal());
        let after = plan.retire[0].to.clone().unwrap();
        assert_eq!((after.generation, after.retire, after.kept_for, plan.delete), (2, true, None, vec![]));
    }

    #[test]
    fn an_unresponsive_node_gets_no_second_batch() {
        let all = [("a", PortState::Retiring), ("b", PortState::Warming)];
        let plan = plan(&all, PoolInputs { batch: 2, overdue: [id("b")].into(), ..normal() });
        assert_eq!((ports(&plan.retire), plan.refill), (vec!["b"], 0));
    }
}
