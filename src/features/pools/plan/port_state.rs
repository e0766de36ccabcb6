//! Derives the state of each port in a pool, picks a port for a pod, and releases or retires ports.

use std::collections::HashSet;
use std::net::IpAddr;

use crate::api::Id;
use crate::api::kuryr_port::KuryrPort;
use crate::api::kuryr_port_pool::{
    Claim, KuryrPortPool, NodeClaim, PoolPort, PoolPortChange, Summary, UNKNOWN_NAMESPACE,
};
use crate::api::pod::Pod;

/// The order of the variants matters: surplus idle ports are retired in this order.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum PortState {
    /// The port is plugged and has been used. Until it has been compared with Neutron, it serves only the namespace of
    /// its last pod.
    Unchecked,
    /// Any pod can take the port.
    Ready,
    /// The node has not plugged this generation yet or, without OVN, Neutron has not reported the port ACTIVE yet.
    Warming,
    /// A pod has or is about to get the port, or a load balancer still has its address as a member.
    InUse,
    /// The port is to be deleted, but the node has not confirmed yet that it is unplugged.
    Retiring,
    /// The node has unplugged the port for good, so it can be deleted.
    Retired,
}

/// A pool together with the set of its ports that are in use.
pub struct PoolView<'a> {
    pub pool: &'a KuryrPortPool,
    claimed: HashSet<Id>,
    /// The ports that no pod has, but to which a load balancer may still send.
    members: HashSet<Id>,
}

impl<'a> PoolView<'a> {
    /// `named` yields the ports that a KuryrPort names, in any generation, or is about to name.
    pub fn new(pool: &'a KuryrPortPool, named: impl Iterator<Item = Id>) -> Self {
        let chosen = pool.status.report.claims.values().filter(|it| pool.is_current(&it.claim));
        Self { pool, claimed: named.chain(chosen.map(|it| it.claim.port.clone())).collect(), members: HashSet::new() }
    }

    /// Counts a previously used port as in use while its address is a load balancer's member, so that the next pod does
    /// not get that traffic.
    pub fn hold_members(&mut self, is_member: impl Fn(&IpAddr) -> bool) {
        self.hold_if(|port| {
            (port.generation > 1 || port.last_namespace.is_some()) && port.binding.addresses.iter().any(&is_member)
        });
    }

    /// Does the same for the members of orphaned load balancers. This covers ports that look unused too, because a pool
    /// that was restored from a backup does not know which of its ports have been used since.
    pub fn hold_orphan_members(&mut self, is_member: impl Fn(&IpAddr) -> bool) {
        self.hold_if(|port| port.binding.addresses.iter().any(&is_member));
    }

    fn hold_if(&mut self, is_held: impl Fn(&PoolPort) -> bool) {
        let held = self.pool.spec.ports.iter().filter(|(id, port)| is_held(port) && !self.claimed.contains(id));
        self.members.extend(held.map(|(id, _)| id.clone()));
    }

    pub fn holds_members(&self) -> bool {
        !self.members.is_empty()
    }

    /// Returns the changes that tell the daemon which idle ports are held for a load balancer.
    pub fn member_changes(&self) -> Vec<PoolPortChange> {
        let idle = self.pool.spec.ports.iter().filter(|(id, port)| !self.claimed.contains(id) && !port.retire);
        let outdated = idle.filter(|(id, port)| port.member != self.members.contains(id));
        outdated.map(|(id, port)| port.amended(id, |port| port.member = !port.member)).collect()
    }

    /// Counts a port as in use for each pod that would find one, given the pods' namespaces. Returns how many would
    /// not.
    pub fn set_aside<'n>(&mut self, namespaces: impl Iterator<Item = &'n str>) -> usize {
        let mut set_aside = |namespace| self.pick(namespace).map(|(id, _)| self.claimed.insert(id.clone()));
        namespaces.filter(|namespace| set_aside(namespace).is_none()).count()
    }

    pub fn is_claimed(&self, port: &Id) -> bool {
        self.claimed.contains(port) || self.members.contains(port)
    }

    pub fn is_acknowledged(&self, id: &Id, port: &PoolPort) -> bool {
        self.pool.status.report.ports.get(id) == Some(&port.generation)
    }

    fn state_of(&self, id: &Id, port: &PoolPort) -> PortState {
        let acknowledged = self.is_acknowledged(id, port);
        match port {
            _ if self.is_claimed(id) => PortState::InUse,
            PoolPort { retire: true, kept_for: None, .. } if acknowledged => PortState::Retired,
            PoolPort { retire: true, .. } => PortState::Retiring,
            _ if !acknowledged || !(self.pool.is_on_ovn() || port.active) => PortState::Warming,
            PoolPort { last_namespace: Some(_), .. } => PortState::Unchecked,
            _ => PortState::Ready,
        }
    }

    pub fn ports(&self) -> impl Iterator<Item = (&'a Id, &'a PoolPort, PortState)> {
        self.pool.spec.ports.iter().map(|(id, port)| (id, port, self.state_of(id, port)))
    }

    pub fn in_state(&self, wanted: PortState) -> impl Iterator<Item = (&'a Id, &'a PoolPort)> {
        self.ports().filter(move |(.., state)| *state == wanted).map(|(id, port, _)| (id, port))
    }

    pub fn count(&self, state: PortState) -> usize {
        self.in_state(state).count()
    }

    /// Returns the pool's summary with the counts of this view.
    pub fn summary(&self) -> Summary {
        let [ready, unchecked, in_use] =
            [PortState::Ready, PortState::Unchecked, PortState::InUse].map(|state| Some(self.count(state)));
        Summary { ready, unchecked, in_use, ..self.pool.status.summary.clone() }
    }

    pub fn pick(&self, namespace: &str) -> Option<(&'a Id, &'a PoolPort)> {
        let idle = self.ports().filter(|(.., state)| matches!(state, PortState::Unchecked | PortState::Ready));
        best_for(namespace, idle.map(|(id, port, _)| (id, port)))
    }
}

/// Counts the ports again in each pool whose node has given some to pods by itself. Only the controller writes a pool's
/// counts, so they stand still while it is down.
pub fn recount(pools: &mut [KuryrPortPool], kuryr_ports: &[KuryrPort]) {
    let named: HashSet<_> = kuryr_ports.iter().flat_map(KuryrPort::ports).collect();
    for pool in pools.iter_mut().filter(|pool| !pool.status.report.claims.is_empty()) {
        let mut view = PoolView::new(pool, pool.spec.ports.keys().filter(|id| named.contains(id)).cloned());
        view.hold_if(|port| port.member);
        pool.status.summary = view.summary();
    }
}

/// Picks one of these idle ports for a pod. It prefers one that the same namespace used last, which saves the checked
/// ports for other namespaces and lets pods come and go without calls to Neutron.
pub fn best_for<'a>(
    namespace: &str,
    idle: impl Iterator<Item = (&'a Id, &'a PoolPort)>,
) -> Option<(&'a Id, &'a PoolPort)> {
    idle.filter(|(_, port)| port.last_namespace.as_deref().is_none_or(|last| last == namespace))
        .min_by_key(|(_, port)| (port.last_namespace.is_none(), port.generation))
}

/// Returns the port that the pod's node has given it, if the pod's KuryrPort does not name that port yet.
pub fn unrecorded_claim<'a>(pool: &'a KuryrPortPool, pod: &Pod, kuryr_port: Option<&KuryrPort>) -> Option<&'a Claim> {
    let NodeClaim { claim, .. } = pool.status.report.claims.get(pod.uid())?;
    let is_recorded = kuryr_port.is_some_and(|it| it.records(pod.uid(), claim));
    (!is_recorded && pool.spec.ports.contains_key(&claim.port)).then_some(claim)
}

/// Finds a running pod's port by the pod's address. This is needed when its KuryrPort has been removed by force.
pub fn port_of_running_pod<'a>(pool: &'a KuryrPortPool, pod: &Pod) -> Option<(&'a Id, &'a PoolPort)> {
    let address = pod.status.address.filter(|_| pod.has_network())?;
    pool.spec.ports.iter().find(|(_, port)| port.binding.addresses.contains(&address))
}

pub fn retire(id: &Id, port: &PoolPort) -> PoolPortChange {
    retire_after_pod(id, port, None)
}

/// Retires the port. If `pod_uid` is given, the node still lets that running pod use the port, but no other pod.
pub fn retire_after_pod(id: &Id, port: &PoolPort, pod_uid: Option<&str>) -> PoolPortChange {
    port.amended(id, |port| {
        port.generation = port.generation.saturating_add(1);
        port.retire = true;
        port.kept_for = pod_uid.map(Into::into);
    })
}

/// Returns the change that ends the claimed generation, or `None` if it has ended already. `is_shared` means that
/// another pod may have used the port too, so its last namespace is unknown.
pub fn release_claim(
    pool: &KuryrPortPool,
    claim: &Claim,
    namespace: &str,
    is_shared: bool,
    is_member: impl Fn(&IpAddr) -> bool,
) -> Option<PoolPortChange> {
    let port = pool.spec.ports.get(&claim.port).filter(|port| port.generation == claim.generation)?;
    if !pool.is_on_ovn() {
        // Without OVN a port serves only one pod. The status ACTIVE cannot prove that it has been plugged again,
        // because Neutron may never have seen it go DOWN. A subport is never unplugged at all, so the hypervisor would
        // keep its last pod's connections.
        return Some(retire(&claim.port, port));
    }
    let last_namespace = Some(if is_shared { UNKNOWN_NAMESPACE } else { namespace }.into());
    Some(port.amended(&claim.port, |port| {
        port.generation = port.generation.saturating_add(1);
        port.last_namespace = last_namespace;
        port.member = port.binding.addresses.iter().any(is_member);
    }))
}

/// Returns whether the node has given the claimed port to another pod than this one. Only that pod's end releases it.
pub fn is_held_by_other(pool: &KuryrPortPool, claim: &Claim, pod_uid: &str) -> bool {
    pool.status.report.claims.iter().any(|(uid, it)| uid != pod_uid && it.claim == *claim)
}

/// Returns whether the port that the KuryrPort claims from `pool` is unavailable, so that the pod needs another one.
pub fn is_claim_invalid(pod: &Pod, kuryr_port: &KuryrPort, pool: Option<&KuryrPortPool>) -> bool {
    let Some((_, claim)) = kuryr_port.claim() else { return false };
    match pool.filter(|pool| pool.spec.ports.contains_key(&claim.port)) {
        Some(pool) => pool.status.report.refused.get(&*kuryr_port.spec.pod_uid) == Some(&claim),
        // The pool does not list the port. This happens when a leader that was paused claims a port that has been
        // deleted since.
        None => !pod.has_network(),
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::testing::{claiming, id, pod, pool_of};

    fn picked(pool: &KuryrPortPool, claimed: &[&str], namespace: &str) -> Option<String> {
        PoolView::new(pool, claimed.iter().map(|port| id(port))).pick(namespace).map(|(id, _)| id.to_string())
    }

    #[test]
    fn only_acknowledged_unclaimed_ports_are_picked() {
        let pool = pool_of(&[("a", PortState::Warming), ("b", PortState::Retired), ("c", PortState::Ready)]);
        assert_eq!(picked(&pool, &[], "shop").as_deref(), Some("c"));
        assert_eq!(picked(&pool, &["c"], "shop"), None);
    }

    #[test]
    fn a_port_that_the_node_has_given_out_is_counted_once_whether_or_not_it_is_recorded() {
        let mut pool = pool_of(&["recorded", "both", "chosen", "idle"].map(|port| (port, PortState::Ready)));
        pool.status.summary = Summary { ready: Some(3), in_use: Some(1), wanted: Some(4), ..Summary::default() };
        for port in ["both", "chosen"] {
            let claim = NodeClaim { pod: pod(port).key(), claim: Claim { port: id(port), generation: 1 } };
            pool.status.report.claims.insert(port.into(), claim);
        }
        let kuryr_ports = ["recorded", "both"].map(|port| claiming(&pool, port, port));
        let mut pools = [pool];
        recount(&mut pools, &kuryr_ports);
        let summary = &pools[0].status.summary;
        assert_eq!([summary.ready, summary.in_use, summary.wanted], [1, 3, 4].map(Some));
    }

    #[test]
    fn an_unchecked_port_stays_within_its_namespace() {
        let pool = pool_of(&[("clean", PortState::Ready), ("used", PortState::Unchecked)]);
        assert_eq!(picked(&pool, &[], "shop").as_deref(), Some("used"));
        assert_eq!(picked(&pool, &[], "bank").as_deref(), Some("clean"));
        assert_eq!(picked(&pool, &["clean"], "bank"), None);
    }

    #[test]
    fn a_used_port_is_held_while_it_is_a_load_balancer_member() {
        let mut pool = pool_of(&[("a", PortState::Unchecked)]);
        pool.spec.ports.get_mut(&id("a")).unwrap().generation = 2;
        pool.status.report.ports.insert(id("a"), 2);
        let mut view = PoolView::new(&pool, [].into_iter());
        view.hold_members(|_| false);
        assert!(view.pick("shop").is_some() && view.member_changes().is_empty());
        view.hold_members(|_| true);
        assert!(view.pick("shop").is_none() && view.member_changes()[0].to.as_ref().unwrap().member);
    }

    #[test]
    fn while_any_address_may_be_a_member_only_an_unused_port_is_picked() {
        let pool = pool_of(&[("adopted", PortState::Unchecked), ("new", PortState::Ready)]);
        let mut view = PoolView::new(&pool, [].into_iter());
        view.hold_members(|_| true);
        assert_eq!(view.pick("shop").unwrap().0.as_str(), "new");
        view.hold_orphan_members(|_| true);
        assert!(view.pick("shop").is_none());
    }

    #[test]
    fn a_port_is_marked_as_a_member_in_the_same_write_that_releases_it() {
        let pool = pool_of(&[("a", PortState::Ready)]);
        let claim = Claim { port: id("a"), generation: 1 };
        let marked = |is_member| release_claim(&pool, &claim, "shop", false, |_| is_member).unwrap().to.unwrap().member;
        assert_eq!([true, false].map(marked), [true, false]);
    }

    #[test]
    fn each_pod_that_its_node_will_serve_counts_against_a_port_that_it_may_have() {
        let pool = pool_of(&[("clean", PortState::Ready), ("used", PortState::Unchecked), ("new", PortState::Warming)]);
        let lacking = |namespaces: &[&str]| PoolView::new(&pool, [].into_iter()).set_aside(namespaces.iter().copied());
        assert_eq!([lacking(&["shop", "bank"]), lacking(&["bank", "bank"]), lacking(&["shop"; 5])], [0, 1, 3]);
    }

    #[test]
    fn releasing_a_claim_ends_its_generation_only_once() {
        let mut pool = pool_of(&[("a", PortState::Ready)]);
        let claim = Claim { port: id("a"), generation: 1 };
        let after = release_claim(&pool, &claim, "shop", false, |_| false).unwrap().to.unwrap();
        assert_eq!((after.generation, after.last_namespace.as_deref(), after.retire), (2, Some("shop"), false));
        assert_eq!(
            release_claim(&pool, &claim, "shop", true, |_| false).unwrap().to.unwrap().last_namespace.as_deref(),
            Some("")
        );
        pool.spec.ports.insert(id("a"), after);
        assert_eq!(release_claim(&pool, &claim, "shop", false, |_| false), None);
    }

    #[test]
    fn without_ovn_a_port_waits_for_active_and_serves_once() {
        let mut pool = pool_of(&[("a", PortState::Ready)]);
        pool.spec.backend = "ovs".into();
        assert_eq!(picked(&pool, &[], "shop"), None);
        pool.spec.ports.get_mut(&id("a")).unwrap().active = true;
        assert_eq!(picked(&pool, &[], "shop").as_deref(), Some("a"));
        assert!(
            release_claim(&pool, &Claim { port: id("a"), generation: 1 }, "shop", false, |_| false)
                .unwrap()
                .to
                .unwrap()
                .retire
        );
    }
}
