//! The next call that brings Octavia's tree closer to the wanted one.

use std::collections::BTreeSet;
use std::fmt;
use std::net::SocketAddr;

use ipnet::IpNet;

use super::requests::timeouts_note;
use super::wanted::{Wanted, WantedListener};
use crate::api::Id;
use crate::api::octavia::{Listener, Member, Pool, Tree};
use crate::api::prefixes::intersect;

#[derive(Clone, Debug)]
pub enum Step<'a> {
    Create,
    /// The balancer is deleted, for this reason. The next step is then to create it.
    Rebuild(&'a Id, Cause),
    Enable(&'a Id),
    /// With its pool, if that exists already.
    CreateListener(&'a Id, &'a WantedListener, Option<&'a Id>),
    UpdateListener(&'a Listener, &'a WantedListener),
    DeleteListener(&'a Id),
    CreatePool(&'a Id, &'a WantedListener),
    UpdatePool(&'a Pool),
    DeletePool(&'a Id),
    AddMember(&'a Id, &'a WantedListener, SocketAddr),
    RemoveMember(&'a Id, &'a Member),
    SetMembers(&'a Pool, &'a WantedListener),
    /// It does not work, and is deleted. If it is wanted, the next steps make it again.
    Replace(Part<'a>),
}

#[derive(Clone, Copy, Debug)]
pub enum Part<'a> {
    Listener(&'a Listener),
    Pool(&'a Pool),
    Member(&'a Pool, &'a Member),
}

/// A part gets a new id when it is replaced, so this goes by its name.
impl fmt::Display for Part<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Listener(listener) => write!(f, "listener {}", listener.name),
            Self::Pool(pool) => write!(f, "pool {}", pool.name),
            Self::Member(pool, member) => write!(f, "member {} of pool {}", member.target(), pool.name),
        }
    }
}

impl Part<'_> {
    pub fn has_failed(&self) -> bool {
        match self {
            Self::Listener(listener) => listener.state.has_failed(),
            Self::Pool(pool) => pool.state.has_failed(),
            Self::Member(_, member) => member.state.has_failed(),
        }
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, thiserror::Error)]
pub enum Cause {
    #[error("it is in ERROR. Octavia's log has the reason")]
    Failed,
    #[error("a part of it stays in ERROR, however often that is replaced. Octavia's log has the reason")]
    RepairFailed,
    #[error("a part of it has been pending for longer than lbaas_activation_timeout")]
    Stuck,
    #[error("Octavia cannot change its addresses")]
    Addresses,
    #[error("it has another provider than is now in use")]
    Provider,
    #[error("the OVN provider sets session affinity only when it creates a balancer")]
    Affinity,
}

impl<'a> Step<'a> {
    /// The pool whose members it changes. It then leaves all else as it is.
    pub fn pool_of_members(&self) -> Option<&'a Id> {
        match *self {
            Self::AddMember(pool, ..) | Self::RemoveMember(pool, _) => Some(pool),
            Self::SetMembers(pool, _) | Self::Replace(Part::Member(pool, _)) => Some(&pool.id),
            _ => None,
        }
    }

    /// Clients may reach a backend that they could not before.
    pub fn adds_members(&self) -> bool {
        matches!(self, Self::Create | Self::CreateListener(.., Some(_)) | Self::AddMember(..) | Self::SetMembers(..))
    }

    /// What it mends may well break again at once.
    pub fn is_repair(&self) -> bool {
        matches!(self, Self::Rebuild(..) | Self::Replace(_))
    }
}

/// A wanted listener, and what Octavia has of it.
struct Pair<'a> {
    wanted: &'a WantedListener,
    listener: Option<&'a Listener>,
    pool: Option<&'a Pool>,
}

impl Pair<'_> {
    fn has_failed(&self) -> bool {
        self.listener.is_some_and(|it| it.state.has_failed()) || self.pool.is_some_and(|it| it.state.has_failed())
    }
}

/// `tree` must not be pending. `None` if it is as wanted.
pub fn next_step<'a>(wanted: &'a Wanted, tree: Option<&'a Tree>) -> Option<Step<'a>> {
    let Some(tree) = tree else { return Some(Step::Create) };
    let pairs = pairs(wanted, tree);
    let id = &tree.balancer.id;
    if let Some(cause) = cause_to_rebuild(wanted, tree, &pairs) {
        return Some(Step::Rebuild(id, cause));
    }
    // Octavia takes no change to the members of a pool that is in ERROR.
    let pools = || pairs.iter().filter_map(|pair| Some((pair.pool.filter(|it| !it.state.has_failed())?, pair.wanted)));
    // A new member may be one that only a narrower listener protects.
    let narrowing = || {
        let mut listeners = pairs.iter().filter_map(|pair| Some((pair.listener?, pair.wanted)));
        let (listener, it) = listeners.find(|(listener, it)| !stays_within(listener, &it.allowed_cidrs))?;
        let has_failed = listener.state.has_failed();
        Some(if has_failed { Step::Replace(Part::Listener(listener)) } else { Step::UpdateListener(listener, it) })
    };
    // An endpoint that has left is urgent: clients are being sent to it.
    let removal = || pools().find_map(|(pool, listener)| removal(wanted, pool, listener));
    let sound = || pairs.iter().filter(|pair| !pair.has_failed());
    let update = || sound().find_map(|pair| update(wanted, pair));
    // The emptiest pool goes first, so that every port answers before any has all its members.
    let additions = pools().filter_map(|(pool, listener)| {
        let present = pool.members.iter().filter(|it| listener.members.contains_key(&it.target())).count();
        Some((present, addition(wanted, pool, listener)?))
    });
    let emptiest = additions.min_by_key(|(present, _)| *present);
    // One port is made to answer before the next is begun, since each makes the OVN provider slower.
    let first_member = || emptiest.clone().filter(|(present, _)| *present == 0).map(|(_, step)| step);
    let creation = || {
        sound().find_map(|pair| match (pair.listener, pair.pool) {
            (None, pool) => Some(Step::CreateListener(id, pair.wanted, pool.map(|pool| &pool.id))),
            (Some(listener), None) => Some(Step::CreatePool(&listener.id, pair.wanted)),
            _ => None,
        })
    };
    (!tree.balancer.state.admin_state_up)
        .then_some(Step::Enable(id))
        .or_else(narrowing)
        .or_else(removal)
        .or_else(update)
        .or_else(first_member)
        .or_else(creation)
        .or_else(|| emptiest.clone().map(|(_, step)| step))
        .or_else(|| surplus(tree, &pairs))
        // A repair may have to wait, and so must not stand before anything that can be done now.
        .or_else(|| broken_part(wanted, tree).map(Step::Replace))
}

fn pairs<'a>(wanted: &'a Wanted, tree: &'a Tree) -> Vec<Pair<'a>> {
    let is_unused = |pool: &Pool| tree.listeners.iter().all(|it| it.default_pool_id.as_ref() != Some(&pool.id));
    let pair = |wanted: &'a WantedListener| {
        let same = |it: &&Listener| it.protocol == wanted.protocol.name() && it.protocol_port == wanted.port;
        let listener = tree.listeners.iter().find(same);
        let pool = match listener {
            Some(listener) => tree.pool_of(listener),
            None => tree.pools.iter().find(|pool| pool.name == wanted.name && is_unused(pool)),
        };
        Pair { wanted, listener, pool }
    };
    wanted.listeners.iter().map(pair).collect()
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
        () if tree.balancer.state.has_failed() => Some(Cause::Failed),
        () if !wanted.provider.is_like(&tree.balancer.provider) => Some(Cause::Provider),
        () if tree.balancer.addresses().collect::<BTreeSet<_>>() != addresses => Some(Cause::Addresses),
        () if wanted.provider.is_ovn() && affinity_differs => Some(Cause::Affinity),
        () => None,
    }
}

fn broken_part<'a>(wanted: &Wanted, tree: &'a Tree) -> Option<Part<'a>> {
    let is_broken = |pool: &Pool, member: &Member| {
        // Without a monitor, this is how the OVN provider says that it could not add the member.
        let was_not_added =
            wanted.provider.is_ovn() && pool.healthmonitor_id.is_none() && member.operating_status == "ERROR";
        member.state.has_failed() || was_not_added || !member.state.admin_state_up
    };
    let member = |pool: &'a Pool| Some(Part::Member(pool, pool.members.iter().find(|it| is_broken(pool, it))?));
    let parents = tree.listeners.iter().map(Part::Listener).chain(tree.pools.iter().map(Part::Pool));
    parents.filter(Part::has_failed).chain(tree.pools.iter().filter_map(member)).next()
}

/// Amphora reloads once for each call, so it gets all members in one. The OVN provider would redo every member.
fn removal<'a>(wanted: &Wanted, pool: &'a Pool, listener: &'a WantedListener) -> Option<Step<'a>> {
    let is_wanted = |member: &Member| listener.members.contains_key(&member.target());
    // One whose removal has failed is left to a repair, which pauses between its attempts.
    let working = || pool.members.iter().filter(|member| !member.state.has_failed());
    if !wanted.provider.is_ovn() {
        let must_go = |member: &Member| !is_wanted(member) || !member.state.admin_state_up;
        return working().any(must_go).then_some(Step::SetMembers(pool, listener));
    }
    let family = |member: &Member| member.address.is_ipv4();
    // The last member of a family may well serve yet, and an empty pool certainly does not.
    let is_last_resort = |member: &Member| {
        working().filter(|other| family(other) == family(member)).count() == 1
            && listener.members.keys().any(|target| target.is_ipv4() == family(member))
    };
    let leaver = working().find(|member| !is_wanted(member) && !is_last_resort(member));
    leaver.map(|member| Step::RemoveMember(&pool.id, member))
}

fn addition<'a>(wanted: &Wanted, pool: &'a Pool, listener: &'a WantedListener) -> Option<Step<'a>> {
    let present: BTreeSet<_> = pool.members.iter().map(Member::target).collect();
    let in_family =
        |is_v4| present.iter().filter(|it| it.is_ipv4() == is_v4 && listener.members.contains_key(it)).count();
    let v4 = in_family(true);
    let v6 = in_family(false);
    let missing = listener.members.keys().filter(|target| !present.contains(target));
    let target = missing.min_by_key(|target| if target.is_ipv4() { v4 } else { v6 })?;
    let is_ovn = wanted.provider.is_ovn();
    Some(if is_ovn { Step::AddMember(&pool.id, listener, *target) } else { Step::SetMembers(pool, listener) })
}

fn update<'a>(wanted: &Wanted, pair: &Pair<'a>) -> Option<Step<'a>> {
    let listener = pair.listener?;
    let differs = |desired: Option<u32>, actual| desired.is_some() && desired != actual;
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
    let is_kept = |id: &Id| {
        pairs
            .iter()
            .any(|pair| pair.listener.is_some_and(|it| it.id == *id) || pair.pool.is_some_and(|it| it.id == *id))
    };
    let listener = tree.listeners.iter().find(|it| !it.state.has_failed() && !is_kept(&it.id));
    let pool = tree.pools.iter().find(|it| !it.state.has_failed() && !is_kept(&it.id));
    listener.map(|it| Step::DeleteListener(&it.id)).or(pool.map(|it| Step::DeletePool(&it.id)))
}
