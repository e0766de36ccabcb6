//! Decides which ports a pool must create, retire or delete in one pass.

use std::collections::HashSet;

use super::ledger::{Ledger, Standing, retire};
use super::sizing::Size;
use crate::api::Id;
use crate::api::kuryr_port_pool::Swap;

/// While more pods than this are starting on a node, plugging spare ports would only slow them down.
const BUSY_NODE: usize = 3;

/// What the decision depends on, apart from the state of the pool's ports.
#[derive(Default)]
pub struct Situation {
    pub size: Size,
    /// The most ports that one call may create.
    pub batch: usize,
    /// The number of pods that wait for a port from this pool.
    pub waiting: usize,
    /// The number of the node's pods that have a KuryrPort, but no network yet.
    pub starting: usize,
    /// Pods are waiting for a port on some node, and Neutron should serve them first.
    pub others_wait: bool,
    /// Ports that have been warming for too long.
    pub overdue: HashSet<Id>,
    /// The Node is deleted or out of service, so its ports are deleted without its acknowledgement.
    pub node_is_gone: bool,
}

#[derive(Debug, Default, PartialEq)]
pub struct Upkeep {
    pub retire: Vec<Swap>,
    /// These ports are first deleted in Neutron, and then removed from the pool with these swaps.
    pub delete: Vec<Swap>,
    pub create: usize,
    /// Whether to check the used ports, which serves the waiting pods sooner than creating new ones.
    pub check: bool,
    /// The pool has too few idle ports, but the refill is postponed.
    pub deferred: bool,
}

pub fn upkeep(view: &Ledger<'_>, inputs: &Situation) -> Upkeep {
    let Situation { size, batch, waiting, .. } = *inputs;
    let mut plan = Upkeep::default();
    let mut idle = Vec::new();
    for (id, port, state) in view.ports() {
        match state {
            Standing::InUse => {}
            Standing::Retired => plan.delete.push(port.removal(id)),
            Standing::Retiring if inputs.node_is_gone => plan.delete.push(port.removal(id)),
            // The pod for which the port was kept has ended, so the node must acknowledge the retirement again.
            Standing::Retiring if port.kept_for.is_some() => plan.retire.push(retire(id, port)),
            Standing::Retiring => {}
            Standing::Warming if inputs.overdue.contains(id) => plan.retire.push(retire(id, port)),
            Standing::Unchecked | Standing::Ready | Standing::Warming => idle.push((state, id, port)),
        }
    }
    idle.sort_by_key(|(state, ..)| *state);
    let surplus = idle.len().saturating_sub(waiting + size.most);
    plan.retire.extend(idle[..surplus].iter().map(|(_, id, port)| retire(id, port)));
    plan.check = waiting > 0 && idle[surplus..].iter().any(|(state, ..)| *state == Standing::Unchecked);

    // A node that does not answer never acknowledges a retirement. Without this limit it would collect replacement
    // ports for ever.
    if view.count(Standing::Retiring) + plan.retire.len() >= waiting + batch.max(size.wanted) {
        return plan;
    }
    match idle.len().checked_sub(waiting) {
        // Create only what the waiting pods need, because they have to wait for the whole call.
        None => plan.create = (waiting - idle.len()).min(batch),
        Some(spare) if spare >= size.wanted => {}
        Some(_) if inputs.others_wait || inputs.starting > BUSY_NODE => plan.deferred = true,
        Some(spare) => plan.create = batch.min(size.most.saturating_sub(spare)),
    }
    plan
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::testing::{id, pool_of};

    fn normal() -> Situation {
        Situation { size: Size { wanted: 2, most: 20 }, batch: 10, ..Situation::default() }
    }

    fn plan(ports: &[(&str, Standing)], inputs: Situation) -> Upkeep {
        let in_use = ports.iter().filter(|(_, state)| *state == Standing::InUse).map(|(port, _)| id(port));
        upkeep(&Ledger::new(&pool_of(ports), in_use), &inputs)
    }

    fn ports(swaps: &[Swap]) -> Vec<&str> {
        swaps.iter().map(|swap| swap.port.as_str()).collect()
    }

    #[test]
    fn a_short_pool_gains_a_batch_and_a_full_one_is_unchanged() {
        assert_eq!(plan(&[("a", Standing::Ready), ("b", Standing::InUse)], normal()).create, 10);
        assert_eq!(plan(&[("a", Standing::Ready), ("b", Standing::Warming)], normal()), Upkeep::default());
        assert_eq!(
            plan(&[("a", Standing::Ready)], Situation { size: Size { wanted: 2, most: 4 }, ..normal() }).create,
            3
        );
    }

    #[test]
    fn waiting_pods_get_only_their_ports_and_refills_are_postponed() {
        let no_room = Size::default();
        assert_eq!(plan(&[("a", Standing::Warming)], Situation { waiting: 4, size: no_room, ..normal() }).create, 3);
        assert_eq!(plan(&[], Situation { waiting: 50, ..normal() }).create, 10);
        for busy in [Situation { others_wait: true, ..normal() }, Situation { starting: 4, ..normal() }] {
            assert_eq!(plan(&[], busy), Upkeep { deferred: true, ..Upkeep::default() });
        }
    }

    #[test]
    fn used_ports_are_checked_for_a_waiting_pod_before_new_ones_are_created() {
        let plan = plan(&[("a", Standing::Unchecked)], Situation { waiting: 1, size: Size::default(), ..normal() });
        assert_eq!(plan, Upkeep { check: true, ..Upkeep::default() });
    }

    #[test]
    fn surplus_is_retired_but_never_a_port_in_use() {
        let all = [("a", Standing::Ready), ("b", Standing::InUse), ("c", Standing::Unchecked)];
        let retired = |most| plan(&all, Situation { size: Size { wanted: 0, most }, ..normal() }).retire;
        assert_eq!((ports(&retired(1)), ports(&retired(0))), (vec!["c"], vec!["c", "a"]));
    }

    #[test]
    fn a_port_is_deleted_only_if_its_node_acknowledges_or_is_gone() {
        let all = [("a", Standing::Retiring), ("b", Standing::Retired)];
        assert_eq!(ports(&plan(&all, normal()).delete), ["b"]);
        assert_eq!(ports(&plan(&all, Situation { node_is_gone: true, ..normal() }).delete), ["a", "b"]);
    }

    #[test]
    fn a_port_that_was_kept_for_a_pod_is_retired_again_when_the_pod_ends() {
        let mut pool = pool_of(&[("a", Standing::Retired)]);
        pool.spec.ports.get_mut(&id("a")).unwrap().kept_for = Some("pod".into());
        assert_eq!(upkeep(&Ledger::new(&pool, [id("a")].into_iter()), &normal()).retire, []);
        let plan = upkeep(&Ledger::new(&pool, [].into_iter()), &normal());
        let after = plan.retire[0].to.clone().unwrap();
        assert_eq!((after.generation, after.retire, after.kept_for, plan.delete), (2, true, None, vec![]));
    }

    #[test]
    fn an_unresponsive_node_gets_no_second_batch() {
        let all = [("a", Standing::Retiring), ("b", Standing::Warming)];
        let plan = plan(&all, Situation { batch: 2, overdue: [id("b")].into(), ..normal() });
        assert_eq!((ports(&plan.retire), plan.create), (vec!["b"], 0));
    }
}
