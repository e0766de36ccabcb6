//! What a pool needs now: ports created, retired or deleted.

use std::collections::HashSet;

use super::ledger::{Ledger, Standing, retire};
use super::sizing::Size;
use crate::api::Id;
use crate::api::kuryr_port_pool::Swap;

/// With more pods than this starting, a node is busy, and plugging spare ports would only slow them down.
const BUSY_NODE: usize = 3;

#[derive(Default)]
pub struct Situation {
    pub size: Size,
    /// The most ports that one call may create.
    pub batch: usize,
    /// Pods with no port.
    pub waiting: usize,
    /// Pods that have a port, and do not run yet.
    pub starting: usize,
    /// Pods wait on some node, and Neutron's time is theirs.
    pub others_wait: bool,
    /// Ports that have been warming for too long.
    pub overdue: HashSet<Id>,
    /// The Node has been deleted or put out of service, which counts as its consent.
    pub node_is_gone: bool,
}

#[derive(Debug, Default, PartialEq)]
pub struct Upkeep {
    pub retire: Vec<Swap>,
    /// In Neutron first, and then with these from the pool.
    pub delete: Vec<Swap>,
    pub create: usize,
    /// Unchecked ports would serve the waiting pods sooner than new ones.
    pub check: bool,
    /// The pool is short, and a refill is put off.
    pub deferred: bool,
}

pub fn upkeep(ledger: &Ledger<'_>, situation: &Situation) -> Upkeep {
    let Situation { size, batch, waiting, .. } = *situation;
    let mut plan = Upkeep::default();
    let mut idle = Vec::new();
    for (id, port, standing) in ledger.ports() {
        match standing {
            Standing::InUse => {}
            Standing::Retired => plan.delete.push(port.removal(id)),
            Standing::Retiring if situation.node_is_gone => plan.delete.push(port.removal(id)),
            // The pod that it was kept for has ended.
            Standing::Retiring if port.kept_for.is_some() => plan.retire.push(retire(id, port)),
            Standing::Retiring => {}
            Standing::Warming if situation.overdue.contains(id) => plan.retire.push(retire(id, port)),
            Standing::Unchecked | Standing::Ready | Standing::Warming => idle.push((standing, id, port)),
        }
    }
    idle.sort_by_key(|(standing, ..)| *standing);
    let surplus = idle.len().saturating_sub(waiting + size.most);
    plan.retire.extend(idle[..surplus].iter().map(|(_, id, port)| retire(id, port)));
    plan.check = waiting > 0 && idle[surplus..].iter().any(|(standing, ..)| *standing == Standing::Unchecked);

    // A node that does not answer lets no port go, and must not be given replacement after replacement.
    if ledger.count(Standing::Retiring) + plan.retire.len() >= waiting + batch.max(size.wanted) {
        return plan;
    }
    match idle.len().checked_sub(waiting) {
        // No more than these pods need, since they wait for the whole call.
        None => plan.create = (waiting - idle.len()).min(batch),
        Some(spare) if spare >= size.wanted => {}
        Some(_) if situation.others_wait || situation.starting > BUSY_NODE => plan.deferred = true,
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

    fn plan(ports: &[(&str, Standing)], situation: Situation) -> Upkeep {
        let in_use = ports.iter().filter(|(_, standing)| *standing == Standing::InUse).map(|(port, _)| id(port));
        upkeep(&Ledger::new(&pool_of(ports), in_use), &situation)
    }

    fn ports(swaps: &[Swap]) -> Vec<&str> {
        swaps.iter().map(|swap| swap.port.as_str()).collect()
    }

    #[test]
    fn a_short_pool_gains_a_batch_and_a_full_one_rests() {
        assert_eq!(plan(&[("a", Standing::Ready), ("b", Standing::InUse)], normal()).create, 10);
        assert_eq!(plan(&[("a", Standing::Ready), ("b", Standing::Warming)], normal()), Upkeep::default());
        assert_eq!(
            plan(&[("a", Standing::Ready)], Situation { size: Size { wanted: 2, most: 4 }, ..normal() }).create,
            3
        );
    }

    #[test]
    fn waiting_pods_get_just_their_ports_and_refills_stand_back() {
        let no_room = Size::default();
        assert_eq!(plan(&[("a", Standing::Warming)], Situation { waiting: 4, size: no_room, ..normal() }).create, 3);
        assert_eq!(plan(&[], Situation { waiting: 50, ..normal() }).create, 10);
        for busy in [Situation { others_wait: true, ..normal() }, Situation { starting: 4, ..normal() }] {
            assert_eq!(plan(&[], busy), Upkeep { deferred: true, ..Upkeep::default() });
        }
    }

    #[test]
    fn a_waiting_pod_has_a_used_port_checked_before_a_new_one_is_made() {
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
    fn a_port_is_deleted_only_with_the_nodes_consent_or_without_the_node() {
        let all = [("a", Standing::Retiring), ("b", Standing::Retired)];
        assert_eq!(ports(&plan(&all, normal()).delete), ["b"]);
        assert_eq!(ports(&plan(&all, Situation { node_is_gone: true, ..normal() }).delete), ["a", "b"]);
    }

    #[test]
    fn a_port_that_was_kept_for_a_pod_needs_the_nodes_consent_anew_when_that_has_ended() {
        let mut pool = pool_of(&[("a", Standing::Retired)]);
        pool.spec.ports.get_mut(&id("a")).unwrap().kept_for = Some("pod".into());
        assert_eq!(upkeep(&Ledger::new(&pool, [id("a")].into_iter()), &normal()).retire, []);
        let plan = upkeep(&Ledger::new(&pool, [].into_iter()), &normal());
        let after = plan.retire[0].to.clone().unwrap();
        assert_eq!((after.generation, after.retire, after.kept_for, plan.delete), (2, true, None, vec![]));
    }

    #[test]
    fn a_silent_node_gets_no_second_batch() {
        let all = [("a", Standing::Retiring), ("b", Standing::Warming)];
        let plan = plan(&all, Situation { batch: 2, overdue: [id("b")].into(), ..normal() });
        assert_eq!((ports(&plan.retire), plan.create), (vec!["b"], 0));
    }
}
