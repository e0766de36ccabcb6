//! Compares the load balancer in Octavia with the desired one, and picks the next call to make.

use std::collections::BTreeSet;
use std::fmt;
use std::net::SocketAddr;

use ipnet::IpNet;

use super::batches::Batch;
use super::desired::{DesiredListener, DesiredLoadBalancer};
use super::requests::description;
use crate::api::Id;
use crate::api::octavia::{HealthMonitor, Listener, LoadBalancerTree, Member, Pool};
use crate::api::prefixes::intersect;

#[derive(Clone, Debug)]
pub enum Step<'a> {
    Create,
    /// Deletes the load balancer, so that the next step creates it again.
    Rebuild(&'a Id, RebuildCause),
    Enable(&'a Id),
    /// The last field is the listener's pool, if that already exists.
    CreateListener(&'a Id, &'a DesiredListener, Option<&'a Id>),
    UpdateListener(&'a Listener, &'a DesiredListener),
    DeleteListener(&'a Id),
    CreatePool(&'a Id, &'a DesiredListener),
    UpdatePool(&'a Pool, &'a DesiredListener),
    DeletePool(&'a Id),
    CreateMonitor(&'a Id, &'a DesiredListener),
    DeleteMonitor(&'a HealthMonitor),
    AddMember(&'a Id, &'a DesiredListener, SocketAddr),
    RemoveMember(&'a Id, &'a Member),
    SetMembers(&'a Pool, &'a DesiredListener),
    ChangeMembers(Batch<'a>),
    /// Deletes a broken part. If it is still needed, the next steps create it again.
    Replace(Part<'a>),
}

#[derive(Clone, Copy, Debug)]
pub enum Part<'a> {
    Listener(&'a Listener),
    Pool(&'a Pool),
    Member(&'a Pool, &'a Member),
    Monitor(&'a HealthMonitor),
}

/// Shows the part by name and not by id, because its id changes each time it is replaced.
impl fmt::Display for Part<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Listener(listener) => write!(f, "listener {}", listener.name),
            Self::Pool(pool) => write!(f, "pool {}", pool.name),
            Self::Member(pool, member) => write!(f, "member {} of pool {}", member.target(), pool.name),
            Self::Monitor(monitor) => write!(f, "health monitor {}", monitor.name),
        }
    }
}

impl Part<'_> {
    /// Whether the part is in ERROR and stops traffic, which a health monitor does not.
    pub fn has_failed(&self) -> bool {
        match self {
            Self::Listener(listener) => listener.state.has_failed(),
            Self::Pool(pool) => pool.state.has_failed(),
            Self::Member(_, member) => member.state.has_failed(),
            Self::Monitor(_) => false,
        }
    }
}

/// Why a load balancer is rebuilt.
#[derive(Clone, Copy, Debug, PartialEq, Eq, thiserror::Error)]
pub enum RebuildCause {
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
    #[error("the OVN provider sets session affinity only when it creates a load balancer")]
    Affinity,
}

impl<'a> Step<'a> {
    /// Returns the pool, if this step changes only the members of one pool.
    pub fn pool_of_members(&self) -> Option<&'a Id> {
        match *self {
            Self::AddMember(pool, ..) | Self::RemoveMember(pool, _) => Some(pool),
            Self::SetMembers(pool, _)
            | Self::ChangeMembers(Batch { pool, .. })
            | Self::Replace(Part::Member(pool, _)) => Some(&pool.id),
            _ => None,
        }
    }

    /// Whether clients may afterwards reach a backend that they could not reach before.
    pub fn adds_members(&self) -> bool {
        matches!(self, Self::Create | Self::CreateListener(.., Some(_)) | Self::AddMember(..) | Self::SetMembers(..))
            || matches!(self, Self::ChangeMembers(batch) if !batch.added.is_empty())
    }

    /// Whether this step repairs something. Repairs need a backoff, because the same thing may fail again at once.
    pub fn is_repair(&self) -> bool {
        matches!(self, Self::Rebuild(..) | Self::Replace(_))
    }
}

/// A desired listener, with the matching listener and pool in Octavia if they exist.
struct ListenerPair<'a> {
    desired: &'a DesiredListener,
    listener: Option<&'a Listener>,
    pool: Option<&'a Pool>,
}

impl<'a> ListenerPair<'a> {
    fn has_failed(&self) -> bool {
        self.listener.is_some_and(|it| it.state.has_failed()) || self.pool.is_some_and(|it| it.state.has_failed())
    }

    /// Deletes a listener or a pool that has the wrong protocol, which Octavia cannot change. It also deletes a
    /// listener that has served another Service on the same floating IP.
    fn replacement(&self) -> Option<Step<'a>> {
        let suffix = format!(":{}:{}", self.desired.protocol, self.desired.port);
        let is_anothers = |it: &Listener| it.name != self.desired.name && it.name.ends_with(&suffix);
        let listener = self.listener.filter(|it| it.protocol != self.desired.listener_protocol() || is_anothers(it));
        let pool = self.pool.filter(|it| it.protocol != self.desired.pool_protocol());
        listener.map(|it| Step::DeleteListener(&it.id)).or(pool.map(|it| Step::DeletePool(&it.id)))
    }
}

/// Returns the next step, or `None` if the load balancer is in its desired state. No part of `tree` may be pending.
pub fn next_step<'a>(desired: &'a DesiredLoadBalancer, tree: Option<&'a LoadBalancerTree>) -> Option<Step<'a>> {
    let Some(tree) = tree else { return Some(Step::Create) };
    let pairs = pairs(desired, tree);
    let id = &tree.load_balancer.id;
    if let Some(cause) = cause_to_rebuild(desired, tree, &pairs) {
        return Some(Step::Rebuild(id, cause));
    }
    // Octavia accepts no change to the members of a pool that is in ERROR.
    let pools = || pairs.iter().filter_map(|pair| Some((pair.pool.filter(|it| !it.state.has_failed())?, pair.desired)));
    // Listeners are restricted first, because a new member may rely on the tighter `allowed_cidrs` for protection.
    let restriction = || {
        let mut listeners = pairs.iter().filter_map(|pair| Some((pair.listener?, pair.desired)));
        let (listener, it) = listeners.find(|(listener, it)| !allows_only(listener, &it.allowed_cidrs))?;
        let has_failed = listener.state.has_failed();
        Some(if has_failed { Step::Replace(Part::Listener(listener)) } else { Step::UpdateListener(listener, it) })
    };
    // Removing a member is urgent, because clients are still being sent to an endpoint that is gone.
    let removal = || pools().find_map(|(pool, listener)| member_removal(desired, pool, listener, Urgency::Gone));
    let replaced = || pools().find_map(|(pool, listener)| member_removal(desired, pool, listener, Urgency::Replaced));
    let healthy = || pairs.iter().filter(|pair| !pair.has_failed());
    let update = || healthy().find_map(settings_update);
    // The pool with the fewest members goes first, so that every port has a backend before any port has them all.
    let additions = pools().filter_map(|(pool, listener)| {
        let present = pool.members.iter().filter(|it| listener.members.contains_key(&it.target())).count();
        Some((present, member_addition(desired, pool, listener)?))
    });
    let emptiest = additions.min_by_key(|(present, _)| *present);
    // One port gets its first member before the next is created, because each new port slows the OVN provider down.
    let first_member = || emptiest.clone().filter(|(present, _)| *present == 0).map(|(_, step)| step);
    let creation = || {
        healthy().find_map(|pair| match (pair.listener, pair.pool) {
            (None, pool) => Some(Step::CreateListener(id, pair.desired, pool.map(|pool| &pool.id))),
            (Some(listener), None) => Some(Step::CreatePool(&listener.id, pair.desired)),
            _ => None,
        })
    };
    (!tree.load_balancer.state.admin_state_up)
        .then_some(Step::Enable(id))
        .or_else(|| healthy().find_map(ListenerPair::replacement))
        .or_else(restriction)
        .or_else(removal)
        .or_else(update)
        .or_else(first_member)
        .or_else(creation)
        .or_else(|| emptiest.clone().map(|(_, step)| step))
        .or_else(replaced)
        .or_else(|| cleanup_step(tree, &pairs))
        .or_else(|| pools().find_map(|(pool, listener)| monitor_step(pool, listener)))
        // Repairs come last, because their backoff must not delay anything that can be done now.
        .or_else(|| broken_part(desired, tree).map(Step::Replace))
}

fn pairs<'a>(desired: &'a DesiredLoadBalancer, tree: &'a LoadBalancerTree) -> Vec<ListenerPair<'a>> {
    let is_unused = |pool: &Pool| tree.listeners.iter().all(|it| it.default_pool_id.as_ref() != Some(&pool.id));
    let pair = |planned: &'a DesiredListener| {
        let same = |it: &&Listener| it.transport() == planned.protocol && it.protocol_port == planned.port;
        let listener = tree.listeners.iter().find(same);
        let pool = match listener {
            Some(listener) => tree.pool_of(listener),
            None => tree.pools.iter().find(|pool| pool.name == planned.name && is_unused(pool)),
        };
        ListenerPair { desired: planned, listener, pool }
    };
    desired.listeners.iter().map(pair).collect()
}

/// Whether no listener is more open than it should be, so that it is safe to attach a floating IP.
pub fn is_safe_to_publish(desired: &DesiredLoadBalancer, tree: &LoadBalancerTree) -> bool {
    let pairs = pairs(desired, tree);
    let is_restricted =
        |pair: &ListenerPair<'_>| pair.listener.is_none_or(|it| allows_only(it, &pair.desired.source_ranges));
    // A listener that is about to be deleted may have no source ranges.
    let has_surplus = pairs.iter().filter(|pair| pair.listener.is_some()).count() < tree.listeners.len();
    let has_ranges = desired.listeners.iter().any(|listener| !listener.source_ranges.is_empty());
    pairs.iter().all(|pair| is_restricted(pair) && pair.replacement().is_none()) && !(has_surplus && has_ranges)
}

/// Whether the floating IP may be attached while Octavia is still working on `step`.
///
/// The OVN provider applies a floating IP in another process than its other work, and with no lock. It keeps a row in
/// OVN for each protocol, and a row that it makes meanwhile never gets the address. Its write for a member may also
/// overwrite the address, which only the pool's next member corrects.
pub fn may_publish_during(step: &Step<'_>, desired: &DesiredLoadBalancer, tree: &LoadBalancerTree) -> bool {
    match step {
        _ if !desired.provider.is_ovn() => true,
        // A part that cannot be repaired must not keep the address from the parts that work.
        Step::Replace(_) => true,
        Step::AddMember(id, listener, _) => {
            pairs(desired, tree).iter().all(|pair| pair.pool.is_some())
                && tree.pools.iter().any(|pool| pool.id == **id && missing_members(pool, listener).count() > 1)
        }
        _ => false,
    }
}

/// An empty set allows every client.
fn allowed_cidrs_of(listener: &Listener) -> BTreeSet<IpNet> {
    listener.allowed_cidrs.iter().copied().collect()
}

/// Whether the listener allows no client outside `allowed`.
fn allows_only(listener: &Listener, allowed: &BTreeSet<IpNet>) -> bool {
    let admitted = allowed_cidrs_of(listener);
    allowed.is_empty() || (!admitted.is_empty() && intersect(&admitted, allowed).is_superset(&admitted))
}

fn cause_to_rebuild(
    desired: &DesiredLoadBalancer,
    tree: &LoadBalancerTree,
    pairs: &[ListenerPair<'_>],
) -> Option<RebuildCause> {
    let addresses: BTreeSet<_> = desired.vips.iter().map(|vip| vip.ip_address).collect();
    // OVN stores session affinity for the whole load balancer. Deleting any pool turns it off, and a pool that is added
    // later does not get it.
    let has_other_pools = || tree.pools.len() != pairs.len() || pairs.iter().any(|pair| pair.pool.is_none());
    let persistence = desired.listeners.first().and_then(|listener| listener.persistence.as_ref());
    let affinity_differs = tree.pools.iter().any(|pool| pool.session_persistence.as_ref() != persistence)
        || (persistence.is_some() && has_other_pools());
    let lacks_port_for_floating_ip = desired.floating_ip.is_requested()
        && desired.provider.is_ovn()
        && tree.load_balancer.vip_address.is_some_and(|it| it.is_ipv6())
        && addresses.iter().any(|it| it.is_ipv4());
    match () {
        () if tree.load_balancer.state.has_failed() => Some(RebuildCause::Failed),
        () if !desired.provider.is_equivalent_to(&tree.load_balancer.provider) => Some(RebuildCause::Provider),
        () if tree.load_balancer.addresses().collect::<BTreeSet<_>>() != addresses => Some(RebuildCause::Addresses),
        () if lacks_port_for_floating_ip => Some(RebuildCause::Addresses),
        () if desired.provider.is_ovn() && affinity_differs => Some(RebuildCause::Affinity),
        () => None,
    }
}

pub(super) fn is_broken(desired: &DesiredLoadBalancer, pool: &Pool, member: &Member) -> bool {
    // Without a health monitor, this status means that the OVN provider failed to add the member.
    let was_not_added =
        desired.provider.is_ovn() && pool.healthmonitor_id.is_none() && member.operating_status == "ERROR";
    member.state.has_failed() || was_not_added || !member.state.admin_state_up
}

fn broken_part<'a>(desired: &DesiredLoadBalancer, tree: &'a LoadBalancerTree) -> Option<Part<'a>> {
    let member =
        |pool: &'a Pool| Some(Part::Member(pool, pool.members.iter().find(|it| is_broken(desired, pool, it))?));
    let parents = tree.listeners.iter().map(Part::Listener).chain(tree.pools.iter().map(Part::Pool));
    let monitors = tree.pools.iter().filter_map(own_monitor).filter(|it| it.state.has_failed()).map(Part::Monitor);
    parents.filter(Part::has_failed).chain(tree.pools.iter().filter_map(member)).chain(monitors).next()
}

/// A health monitor that the operator has added has another name, and is left alone.
fn own_monitor(pool: &Pool) -> Option<&HealthMonitor> {
    pool.monitor.as_ref().filter(|monitor| monitor.name == pool.name)
}

/// A health monitor with other settings is deleted and made again, which interrupts no traffic.
fn monitor_step<'a>(pool: &'a Pool, listener: &'a DesiredListener) -> Option<Step<'a>> {
    if pool.healthmonitor_id.is_none() {
        return listener.probes.map(|_| Step::CreateMonitor(&pool.id, listener));
    }
    let is_outdated = |it: &&HealthMonitor| Some(it.probes) != listener.probes || !it.state.admin_state_up;
    own_monitor(pool).filter(|it| !it.state.has_failed()).filter(is_outdated).map(Step::DeleteMonitor)
}

/// Which members a step removes.
#[derive(Clone, Copy, PartialEq)]
enum Urgency {
    /// Those that no longer answer.
    Gone,
    /// Also those that still answer, once their replacements are there.
    Replaced,
}

/// Amphora reloads HAProxy after each call, so it gets all members in one batch. On the OVN provider they are removed one
/// at a time, unless [`widen`](super::batches::widen) makes a batch of that.
fn member_removal<'a>(
    desired: &DesiredLoadBalancer,
    pool: &'a Pool,
    listener: &'a DesiredListener,
    urgency: Urgency,
) -> Option<Step<'a>> {
    let may_stay = |member: &Member| {
        listener.members.contains_key(&member.target())
            || (urgency == Urgency::Gone && listener.still_serving.contains(&member.target()))
    };
    // A member in ERROR, such as one whose removal failed, is left to the repair step, which has a backoff.
    let working = || pool.members.iter().filter(|member| !member.state.has_failed());
    if !desired.provider.is_ovn() {
        let must_go = |member: &Member| !may_stay(member) || !member.state.admin_state_up;
        return working().any(must_go).then_some(Step::SetMembers(pool, listener));
    }
    let family = |member: &Member| member.address.is_ipv4();
    // Keep the last member of an address family until its replacement is added. It may still answer, and an empty pool
    // certainly does not.
    let is_last_resort = |member: &Member| {
        working().filter(|other| family(other) == family(member)).count() == 1
            && listener.members.keys().any(|target| target.is_ipv4() == family(member))
    };
    // OVN probes a member only if that names its own subnet, which cannot be changed afterwards.
    let has_wrong_subnet = |member: &&Member| {
        let planned = listener.members.get(&member.target()).filter(|_| listener.probes.is_some());
        urgency == Urgency::Replaced && planned.is_some_and(|it| member.subnet_id.as_ref() != Some(&it.subnet))
    };
    let removed = working().find(|member| !may_stay(member) && !is_last_resort(member));
    removed.or_else(|| working().find(has_wrong_subnet)).map(|member| Step::RemoveMember(&pool.id, member))
}

pub(super) fn missing_members<'a>(pool: &Pool, listener: &'a DesiredListener) -> impl Iterator<Item = &'a SocketAddr> {
    let present: BTreeSet<_> = pool.members.iter().map(Member::target).collect();
    listener.members.keys().filter(move |target| !present.contains(target))
}

fn member_addition<'a>(
    desired: &DesiredLoadBalancer,
    pool: &'a Pool,
    listener: &'a DesiredListener,
) -> Option<Step<'a>> {
    let missing = Vec::from_iter(missing_members(pool, listener));
    let in_family = |is_v4| {
        let desired = listener.members.keys().filter(|it| it.is_ipv4() == is_v4).count();
        desired - missing.iter().filter(|it| it.is_ipv4() == is_v4).count()
    };
    let v4 = in_family(true);
    let v6 = in_family(false);
    let target = missing.into_iter().min_by_key(|target| if target.is_ipv4() { v4 } else { v6 })?;
    let is_ovn = desired.provider.is_ovn();
    Some(if is_ovn { Step::AddMember(&pool.id, listener, *target) } else { Step::SetMembers(pool, listener) })
}

fn settings_update<'a>(pair: &ListenerPair<'a>) -> Option<Step<'a>> {
    let listener = pair.listener?;
    let differs = |wanted: Option<u32>, actual| wanted.is_some() && wanted != actual;
    let settings_differ = pair.desired.settings.as_ref().is_some_and(|it| {
        differs(it.client_timeout, listener.timeout_client_data)
            || differs(it.member_timeout, listener.timeout_member_data)
            || differs(it.connect_timeout, listener.timeout_member_connect)
            || differs(it.inspect_timeout, listener.timeout_tcp_inspect)
            || differs(it.connection_limit, listener.connection_limit.and_then(|limit| limit.try_into().ok()))
            || it.certificate != listener.default_tls_container_ref
            || listener.description != description(it)
    });
    if settings_differ || !listener.state.admin_state_up || allowed_cidrs_of(listener) != pair.desired.allowed_cidrs {
        return Some(Step::UpdateListener(listener, pair.desired));
    }
    let pool = pair.pool?;
    let is_up_to_date = pool.state.admin_state_up
        && pool.lb_algorithm == pair.desired.algorithm
        && pool.session_persistence.is_some() == pair.desired.persistence.is_some();
    (!is_up_to_date).then_some(Step::UpdatePool(pool, pair.desired))
}

fn cleanup_step<'a>(tree: &'a LoadBalancerTree, pairs: &[ListenerPair<'a>]) -> Option<Step<'a>> {
    let is_kept = |id: &Id| {
        pairs
            .iter()
            .any(|pair| pair.listener.is_some_and(|it| it.id == *id) || pair.pool.is_some_and(|it| it.id == *id))
    };
    let listener = tree.listeners.iter().find(|it| !it.state.has_failed() && !is_kept(&it.id));
    let pool = tree.pools.iter().find(|it| !it.state.has_failed() && !is_kept(&it.id));
    listener.map(|it| Step::DeleteListener(&it.id)).or(pool.map(|it| Step::DeletePool(&it.id)))
}
