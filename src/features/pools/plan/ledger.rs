//! Where each port of a pool stands, which one a pod gets, and how it is given back.

use std::collections::HashSet;
use std::net::IpAddr;

use crate::api::Id;
use crate::api::kuryr_port::KuryrPort;
use crate::api::kuryr_port_pool::{Claim, KuryrPortPool, PoolPort, Swap, UNKNOWN_NAMESPACE};
use crate::api::pod::Pod;

/// In the order in which surplus ports are given up.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Standing {
    /// Plugged, but fit only for the namespace of its last pod until it has been compared with Neutron.
    Unchecked,
    Ready,
    /// The node has yet to plug this generation.
    Warming,
    InUse,
    /// The node has yet to let it go.
    Retiring,
    Retired,
}

pub struct Ledger<'a> {
    pub pool: &'a KuryrPortPool,
    claimed: HashSet<Id>,
}

impl<'a> Ledger<'a> {
    /// `claimed`: the ports that a KuryrPort names, in whatever generation, or is about to.
    pub fn new(pool: &'a KuryrPortPool, claimed: impl Iterator<Item = Id>) -> Self {
        Self { pool, claimed: claimed.collect() }
    }

    /// A port whose pod has ended stays in use while a load balancer sends to its address. True if there is one.
    pub fn hold(&mut self, is_member: impl Fn(&IpAddr) -> bool) -> bool {
        self.claim_if(|port| {
            (port.generation > 1 || port.last_namespace.is_some()) && port.binding.addresses.iter().any(&is_member)
        })
    }

    /// The same for balancers that Kubernetes has forgotten. A restored pool does not know that their ports have served.
    pub fn hold_for_orphans(&mut self, is_member: impl Fn(&IpAddr) -> bool) -> bool {
        self.claim_if(|port| port.binding.addresses.iter().any(&is_member))
    }

    fn claim_if(&mut self, is_held: impl Fn(&PoolPort) -> bool) -> bool {
        let before = self.claimed.len();
        self.claimed.extend(self.pool.spec.ports.iter().filter(|(_, port)| is_held(port)).map(|(id, _)| id.clone()));
        self.claimed.len() > before
    }

    pub fn is_claimed(&self, port: &Id) -> bool {
        self.claimed.contains(port)
    }

    pub fn is_acknowledged(&self, id: &Id, port: &PoolPort) -> bool {
        self.pool.status.report.ports.get(id) == Some(&port.generation)
    }

    fn standing(&self, id: &Id, port: &PoolPort) -> Standing {
        let acknowledged = self.is_acknowledged(id, port);
        match port {
            _ if self.is_claimed(id) => Standing::InUse,
            PoolPort { retire: true, kept_for: None, .. } if acknowledged => Standing::Retired,
            PoolPort { retire: true, .. } => Standing::Retiring,
            _ if !acknowledged || !(self.pool.is_on_ovn() || port.active) => Standing::Warming,
            PoolPort { last_namespace: Some(_), .. } => Standing::Unchecked,
            _ => Standing::Ready,
        }
    }

    pub fn ports(&self) -> impl Iterator<Item = (&'a Id, &'a PoolPort, Standing)> {
        self.pool.spec.ports.iter().map(|(id, port)| (id, port, self.standing(id, port)))
    }

    pub fn with(&self, wanted: Standing) -> impl Iterator<Item = (&'a Id, &'a PoolPort)> {
        self.ports().filter(move |(.., standing)| *standing == wanted).map(|(id, port, _)| (id, port))
    }

    pub fn count(&self, standing: Standing) -> usize {
        self.with(standing).count()
    }

    /// A namespace's own used ports go first. That keeps the checked ones for others, and makes churn free.
    pub fn pick(&self, namespace: &str) -> Option<(&'a Id, &'a PoolPort)> {
        let own = self.with(Standing::Unchecked).filter(|(_, port)| port.last_namespace.as_deref() == Some(namespace));
        let least_used = |(_, port): &(&Id, &PoolPort)| port.generation;
        own.min_by_key(least_used).or_else(|| self.with(Standing::Ready).min_by_key(least_used))
    }
}

/// The port that a running pod is on, for when its record has been removed by force.
pub fn port_under<'a>(pool: &'a KuryrPortPool, pod: &Pod) -> Option<(&'a Id, &'a PoolPort)> {
    let address = pod.status.address.parse().ok().filter(|_| pod.has_network())?;
    pool.spec.ports.iter().find(|(_, port)| port.binding.addresses.contains(&address))
}

pub fn retire(id: &Id, port: &PoolPort) -> Swap {
    retire_after(id, port, None)
}

/// With `pod_uid`, the node goes on giving the port to that pod, which runs on it, and to no other.
pub fn retire_after(id: &Id, port: &PoolPort, pod_uid: Option<&str>) -> Swap {
    port.amended(id, |port| {
        (port.generation, port.retire, port.kept_for) =
            (port.generation.saturating_add(1), true, pod_uid.map(Into::into))
    })
}

/// Ends the claimed generation, unless that has been done. `is_shared`: another KuryrPort names the port too.
pub fn give_back(pool: &KuryrPortPool, claim: &Claim, namespace: &str, is_shared: bool) -> Option<Swap> {
    let port = pool.spec.ports.get(&claim.port).filter(|port| port.generation == claim.generation)?;
    if !pool.is_on_ovn() {
        // Only ACTIVE would say that it is plugged again, and Neutron may not have noticed it go DOWN in between. A
        // subport is never unplugged at all, so the hypervisor would keep its last pod's connections.
        return Some(retire(&claim.port, port));
    }
    let last_namespace = Some(if is_shared { UNKNOWN_NAMESPACE } else { namespace }.into());
    Some(port.amended(&claim.port, |port| {
        (port.generation, port.last_namespace) = (port.generation.saturating_add(1), last_namespace)
    }))
}

/// Whether the pod needs another port than the one that its record claims from `pool`.
pub fn is_void(pod: &Pod, record: &KuryrPort, pool: Option<&KuryrPortPool>) -> bool {
    let Some((_, claim)) = record.claim() else { return false };
    match pool.filter(|pool| pool.spec.ports.contains_key(&claim.port)) {
        Some(pool) => pool.status.report.refused.get(&record.spec.pod_uid) == Some(&claim),
        // A leader that was paused can claim a port that has been deleted since.
        None => !pod.has_network(),
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::testing::{id, pool_of};

    fn picked(pool: &KuryrPortPool, claimed: &[&str], namespace: &str) -> Option<String> {
        Ledger::new(pool, claimed.iter().map(|port| id(port))).pick(namespace).map(|(id, _)| id.to_string())
    }

    #[test]
    fn only_acknowledged_unclaimed_ports_are_picked() {
        let pool = pool_of(&[("a", Standing::Warming), ("b", Standing::Retired), ("c", Standing::Ready)]);
        assert_eq!(picked(&pool, &[], "shop").as_deref(), Some("c"));
        assert_eq!(picked(&pool, &["c"], "shop"), None);
    }

    #[test]
    fn an_unchecked_port_stays_within_its_namespace() {
        let pool = pool_of(&[("clean", Standing::Ready), ("used", Standing::Unchecked)]);
        assert_eq!(picked(&pool, &[], "shop").as_deref(), Some("used"));
        assert_eq!(picked(&pool, &[], "bank").as_deref(), Some("clean"));
        assert_eq!(picked(&pool, &["clean"], "bank"), None);
    }

    #[test]
    fn a_used_port_rests_while_a_balancer_sends_to_it() {
        let mut pool = pool_of(&[("a", Standing::Unchecked)]);
        pool.spec.ports.get_mut(&id("a")).unwrap().generation = 2;
        pool.status.report.ports.insert(id("a"), 2);
        let mut ledger = Ledger::new(&pool, [].into_iter());
        assert!(!ledger.hold(|_| false) && ledger.pick("shop").is_some());
        assert!(ledger.hold(|_| true) && ledger.pick("shop").is_none());
    }

    #[test]
    fn while_any_address_may_be_a_member_only_a_port_that_never_served_is_picked() {
        let pool = pool_of(&[("adopted", Standing::Unchecked), ("new", Standing::Ready)]);
        let mut ledger = Ledger::new(&pool, [].into_iter());
        assert!(ledger.hold(|_| true));
        assert_eq!(ledger.pick("shop").unwrap().0.as_str(), "new");
        assert!(ledger.hold_for_orphans(|_| true) && ledger.pick("shop").is_none());
    }

    #[test]
    fn giving_back_ends_a_generation_once() {
        let mut pool = pool_of(&[("a", Standing::Ready)]);
        let claim = Claim { port: id("a"), generation: 1 };
        let after = give_back(&pool, &claim, "shop", false).unwrap().to.unwrap();
        assert_eq!((after.generation, after.last_namespace.as_deref(), after.retire), (2, Some("shop"), false));
        assert_eq!(give_back(&pool, &claim, "shop", true).unwrap().to.unwrap().last_namespace.as_deref(), Some(""));
        pool.spec.ports.insert(id("a"), after);
        assert_eq!(give_back(&pool, &claim, "shop", false), None);
    }

    #[test]
    fn without_ovn_a_port_waits_for_active_and_serves_once() {
        let mut pool = pool_of(&[("a", Standing::Ready)]);
        pool.spec.backend = "ovs".into();
        assert_eq!(picked(&pool, &[], "shop"), None);
        pool.spec.ports.get_mut(&id("a")).unwrap().active = true;
        assert_eq!(picked(&pool, &[], "shop").as_deref(), Some("a"));
        assert!(give_back(&pool, &Claim { port: id("a"), generation: 1 }, "shop", false).unwrap().to.unwrap().retire);
    }
}
