//! The next call that brings Octavia's tree closer to the wanted one.

use std::collections::BTreeSet;
use std::net::SocketAddr;

use ipnet::IpNet;

use super::requests::timeouts_note;
use super::wanted::{Wanted, WantedListener};
use crate::model::Id;
use crate::model::octavia::{Listener, Member, Pool, Tree};
use crate::plan::prefixes::intersect;

#[derive(Clone, Debug)]
pub enum Step<'a> {
    Create,
    /// The balancer is deleted, for this reason. The next step is then to create it.
    Rebuild(&'a Id, Cause),
    Enable(&'a Id),
    CreateListener(&'a Id, &'a WantedListener),
    UpdateListener(&'a Listener, &'a WantedListener),
    DeleteListener(&'a Id),
    CreatePool(&'a Id, &'a WantedListener),
    UpdatePool(&'a Pool),
    DeletePool(&'a Id),
    AddMember(&'a Id, &'a WantedListener, SocketAddr),
    RemoveMember(&'a Id, &'a Member),
    /// Like `RemoveMember`, for one that is wanted and does not work.
    ReplaceMember(&'a Id, &'a Member),
    SetMembers(&'a Pool, &'a WantedListener),
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, thiserror::Error)]
pub enum Cause {
    #[error("it, or a part of it, is in ERROR. Octavia's log has the reason")]
    Failed,
    #[error("a part of it has been pending for longer than lbaas_activation_timeout")]
    Stuck,
    #[error("Octavia cannot change its addresses")]
    Addresses,
    #[error("it has another provider than is now in use")]
    Provider,
    #[error("the OVN provider sets session affinity only when it creates a balancer")]
    Affinity,
}

impl Step<'_> {
    /// It leaves listeners and pools as they are.
    pub fn is_about_members(&self) -> bool {
        matches!(self, Self::AddMember(..) | Self::RemoveMember(..) | Self::ReplaceMember(..) | Self::SetMembers(..))
    }

    /// Clients may reach a backend that they could not before.
    pub fn adds_members(&self) -> bool {
        matches!(self, Self::Create | Self::AddMember(..) | Self::SetMembers(..))
    }

    /// What it mends may well break again at once.
    pub fn is_repair(&self) -> bool {
        matches!(self, Self::Rebuild(..) | Self::ReplaceMember(..))
    }
}

/// A wanted listener, and what Octavia has of it.
struct Pair<'a> {
    wanted: &'a WantedListener,
    listener: Option<&'a Listener>,
    pool: Option<&'a Pool>,
}

/// `tree` must not be pending. `None` if it is as wanted.
pub fn next_step<'a>(wanted: &'a Wanted, tree: Option<&'a Tree>) -> Option<Step<'a>> {
    let Some(tree) = tree else { return Some(Step::Create) };
    let pair = |wanted: &'a WantedListener| {
        let same = |it: &&Listener| it.protocol == wanted.protocol.name() && it.protocol_port == wanted.port;
        let listener = tree.listeners.iter().find(same);
        Pair { wanted, listener, pool: listener.and_then(|listener| tree.pool_of(listener)) }
    };
    let (pairs, id): (Vec<_>, _) = (wanted.listeners.iter().map(pair).collect(), &tree.balancer.id);
    if let Some(cause) = cause_to_rebuild(wanted, tree, &pairs) {
        return Some(Step::Rebuild(id, cause));
    }
    let pools = || pairs.iter().filter_map(|pair| Some((pair.pool?, pair.wanted)));
    // A new member may be one that only a narrower listener protects.
    let narrowing = || {
        let mut listeners = pairs.iter().filter_map(|pair| Some((pair.listener?, pair.wanted)));
        listeners
            .find(|(listener, it)| !stays_within(listener, &it.allowed_cidrs))
            .map(|(listener, it)| Step::UpdateListener(listener, it))
    };
    // An endpoint that has left is urgent: clients are being sent to it.
    let removal = || pools().find_map(|(pool, listener)| removal(wanted, pool, listener));
    let update = || pairs.iter().find_map(|pair| update(wanted, pair));
    let creation = || {
        pairs.iter().find_map(|pair| match (pair.listener, pair.pool) {
            (None, _) => Some(Step::CreateListener(id, pair.wanted)),
            (Some(listener), None) => Some(Step::CreatePool(&listener.id, pair.wanted)),
            _ => None,
        })
    };
    // The emptiest pool goes first, so that every port answers before any has all its members.
    let addition = || {
        let additions = pools().filter_map(|(pool, listener)| {
            let present = pool.members.iter().filter(|it| listener.members.contains_key(&it.target())).count();
            Some((present, addition(wanted, pool, listener)?))
        });
        additions.min_by_key(|(present, _)| *present).map(|(_, step)| step)
    };
    (!tree.balancer.state.admin_state_up)
        .then_some(Step::Enable(id))
        .or_else(narrowing)
        .or_else(removal)
        .or_else(update)
        .or_else(creation)
        .or_else(addition)
        .or_else(|| surplus(tree, &pairs))
}

/// Whether every listener keeps out whom it should, so that a floating IP may lead to them.
pub fn is_guarded(wanted: &Wanted, tree: &Tree) -> bool {
    tree.listeners.iter().all(|listener| stays_within(listener, &wanted.source_ranges))
}

/// Empty: all.
fn admitted(listener: &Listener) -> BTreeSet<IpNet> {
    listener.allowed_cidrs.iter().copied().collect()
}

fn stays_within(listener: &Listener, allowed: &BTreeSet<IpNet>) -> bool {
    let admitted = admitted(listener);
    allowed.is_empty() || (!admitted.is_empty() && intersect(&admitted, allowed).is_superset(&admitted))
}

fn cause_to_rebuild(wanted: &Wanted, tree: &Tree, pairs: &[Pair<'_>]) -> Option<Cause> {
    let addresses: BTreeSet<_> = wanted.vips.iter().map(|vip| vip.ip_address).collect();
    // OVN holds affinity for the whole balancer. Deleting any pool ends it, and a later pool does not get it.
    let has_other_pools = || tree.pools.len() != pairs.len() || pairs.iter().any(|pair| pair.pool.is_none());
    let affinity_differs = tree.pools.iter().any(|pool| pool.session_persistence != wanted.persistence)
        || (wanted.persistence.is_some() && has_other_pools());
    match () {
        () if tree.has_failed() => Some(Cause::Failed),
        () if !wanted.provider.is_like(&tree.balancer.provider) => Some(Cause::Provider),
        () if tree.balancer.addresses().collect::<BTreeSet<_>>() != addresses => Some(Cause::Addresses),
        () if wanted.provider.is_ovn() && affinity_differs => Some(Cause::Affinity),
        () => None,
    }
}

fn is_broken(wanted: &Wanted, pool: &Pool, member: &Member) -> bool {
    // Without a monitor, this is how the OVN provider says that it could not add the member.
    let was_not_added =
        wanted.provider.is_ovn() && pool.healthmonitor_id.is_none() && member.operating_status == "ERROR";
    was_not_added || !member.state.admin_state_up
}

/// Amphora reloads once for each call, so it gets all members in one. The OVN provider would redo every member.
fn removal<'a>(wanted: &Wanted, pool: &'a Pool, listener: &'a WantedListener) -> Option<Step<'a>> {
    let is_wanted = |member: &Member| listener.members.contains_key(&member.target());
    if !wanted.provider.is_ovn() {
        let must_go = |member| !is_wanted(member) || is_broken(wanted, pool, member);
        return pool.members.iter().any(must_go).then_some(Step::SetMembers(pool, listener));
    }
    let family = |member: &Member| member.address.is_ipv4();
    // The last member of a family may well serve yet, and an empty pool certainly does not.
    let is_last_resort = |member: &Member| {
        pool.members.iter().filter(|other| family(other) == family(member)).count() == 1
            && listener.members.keys().any(|target| target.is_ipv4() == family(member))
    };
    let leaver = pool.members.iter().find(|member| !is_wanted(member) && !is_last_resort(member));
    leaver.map(|member| Step::RemoveMember(&pool.id, member))
}

fn addition<'a>(wanted: &Wanted, pool: &'a Pool, listener: &'a WantedListener) -> Option<Step<'a>> {
    let present: BTreeSet<_> = pool.members.iter().map(Member::target).collect();
    let in_family = |target: &&SocketAddr| {
        present.iter().filter(|it| it.is_ipv4() == target.is_ipv4() && listener.members.contains_key(it)).count()
    };
    let missing = listener.members.keys().filter(|target| !present.contains(target)).min_by_key(in_family);
    if !wanted.provider.is_ovn() {
        return missing.map(|_| Step::SetMembers(pool, listener));
    }
    let broken = || pool.members.iter().find(|member| is_broken(wanted, pool, member));
    (missing.map(|target| Step::AddMember(&pool.id, listener, *target)))
        .or_else(|| broken().map(|member| Step::ReplaceMember(&pool.id, member)))
}

fn update<'a>(wanted: &Wanted, pair: &Pair<'a>) -> Option<Step<'a>> {
    let listener = pair.listener?;
    let differs = |wish: Option<u32>, actual| wish.is_some() && wish != actual;
    let timeouts_differ = wanted.has_timeouts(&listener.protocol)
        && (differs(wanted.client_timeout, listener.timeout_client_data)
            || differs(wanted.member_timeout, listener.timeout_member_data)
            || listener.description != timeouts_note(wanted));
    if timeouts_differ || !listener.state.admin_state_up || admitted(listener) != pair.wanted.allowed_cidrs {
        return Some(Step::UpdateListener(listener, pair.wanted));
    }
    let pool = pair.pool?;
    let is_as_wanted = pool.state.admin_state_up
        && pool.lb_algorithm == wanted.provider.algorithm
        && pool.session_persistence.is_some() == wanted.persistence.is_some();
    (!is_as_wanted).then_some(Step::UpdatePool(pool))
}

fn surplus<'a>(tree: &'a Tree, pairs: &[Pair<'a>]) -> Option<Step<'a>> {
    let listener =
        tree.listeners.iter().find(|it| pairs.iter().all(|pair| pair.listener.is_none_or(|kept| kept.id != it.id)));
    let pool = tree.pools.iter().find(|it| pairs.iter().all(|pair| pair.pool.is_none_or(|kept| kept.id != it.id)));
    listener.map(|it| Step::DeleteListener(&it.id)).or(pool.map(|it| Step::DeletePool(&it.id)))
}
