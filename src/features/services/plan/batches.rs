//! Decides when the OVN provider gets several changes of members in one call.
//!
//! Most of that provider's time goes into its reports to Octavia. Some releases report once for each member of a batch,
//! the unchanged ones included, so a batch for a large pool holds up every load balancer of the cloud. Others report
//! once for all new members, and are several times faster with a batch. No call tells the releases apart. So the first
//! batch goes to a small pool, where it does no harm, and we watch whether its members become active together.

use std::collections::BTreeSet;
use std::net::SocketAddr;
use std::time::Duration;

use tokio::time::Instant;

use super::desired::{DesiredListener, DesiredLoadBalancer};
use super::steps::{Step, is_broken, missing_members};
use crate::api::Id;
use crate::api::octavia::{LoadBalancerTree, Member, Pool};

/// A batch costs as much as two single calls.
const MIN_CHANGES: usize = 3;
/// A call cannot be interrupted, so a member that must go waits for this many at most.
const MAX_ADDITIONS: usize = 20;
/// With fewer new members, a provider that adds them one by one could finish between two polls.
const WATCHED_ADDITIONS: usize = 5;
/// A trial may go to a pool with this many members.
const MAX_MEMBERS_FOR_TRIAL: usize = 10;
/// No provider adds [`WATCHED_ADDITIONS`] members one by one within the first of these times. Two polls that are
/// further apart than the second prove nothing.
const POLL_GAP: (Duration, Duration) = (Duration::from_millis(500), Duration::from_secs(2));

/// How the provider works through a batch.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum Pace {
    #[default]
    Unknown,
    OneByOne,
    Together,
}

impl Pace {
    /// Returns what we believe after we have `seen` a batch. A poll can fall into the middle of a report, so one batch
    /// that contradicts a good trial only calls for another trial.
    pub fn after(self, seen: Self) -> Self {
        match (self, seen) {
            (_, Self::Unknown) => self,
            (Self::Together, Self::OneByOne) => Self::Unknown,
            _ => seen,
        }
    }
}

/// The members that a pool has after the call. It either adds or removes, because the provider would add first and keep
/// the urgent removals waiting.
#[derive(Clone, Debug)]
pub struct Batch<'a> {
    pub pool: &'a Pool,
    pub listener: &'a DesiredListener,
    pub kept: Vec<&'a Member>,
    pub added: Vec<SocketAddr>,
}

/// Turns a step that adds or removes one member into a batch, if that is faster. The load balancer must have no
/// floating IP: a batch drains no connections, and the provider would skip its changes to the new members' NAT.
pub fn widen<'a>(step: Step<'a>, desired: &'a DesiredLoadBalancer, tree: &'a LoadBalancerTree, pace: Pace) -> Step<'a> {
    batch(&step, desired, tree, pace).map_or(step, Step::ChangeMembers)
}

fn batch<'a>(
    step: &Step<'a>,
    desired: &'a DesiredLoadBalancer,
    tree: &'a LoadBalancerTree,
    pace: Pace,
) -> Option<Batch<'a>> {
    let pool = tree.pools.iter().find(|pool| Some(&pool.id) == step.pool_of_members())?;
    let listener = desired.listeners.iter().find(|listener| listener.name == pool.name)?;
    // A batch resets the status of the members that it keeps. That would hide a fault, or overrule a health monitor.
    let is_plain = |member: &Member| member.subnet_id.is_some() && !is_broken(desired, pool, member);
    let is_monitored = pool.healthmonitor_id.is_some() || listener.probes.is_some();
    let has_order = !listener.still_serving.is_empty() || desired.floating_ip.is_requested();
    if !desired.provider.may_try_batches() || is_monitored || has_order || !pool.members.iter().all(is_plain) {
        return None;
    }
    let all = Vec::from_iter(&pool.members);
    let (kept, added, least) = match (step, pace) {
        (Step::AddMember(..), Pace::Unknown) if all.len() <= MAX_MEMBERS_FOR_TRIAL => {
            (all, additions(pool, listener, WATCHED_ADDITIONS), WATCHED_ADDITIONS)
        }
        (Step::AddMember(..), Pace::Together) => (all, additions(pool, listener, MAX_ADDITIONS), MIN_CHANGES),
        (Step::RemoveMember(..), Pace::Together) => (survivors(pool, listener), Vec::new(), MIN_CHANGES),
        _ => return None,
    };
    (added.len() + pool.members.len() - kept.len() >= least).then_some(Batch { pool, listener, kept, added })
}

/// The address families take turns.
fn additions(pool: &Pool, listener: &DesiredListener, most: usize) -> Vec<SocketAddr> {
    let (v4, v6): (Vec<_>, Vec<_>) = missing_members(pool, listener).partition(|target| target.is_ipv4());
    let turns = (0..most).flat_map(|turn| [v4.get(turn), v6.get(turn)]);
    turns.flatten().take(most).copied().collect()
}

/// As with single calls, the last member of an address family stays until its replacement is added.
fn survivors<'a>(pool: &'a Pool, listener: &DesiredListener) -> Vec<&'a Member> {
    let mut kept = Vec::from_iter(pool.members.iter().filter(|it| listener.members.contains_key(&it.target())));
    for is_v4 in BTreeSet::from_iter(listener.members.keys().map(SocketAddr::is_ipv4)) {
        if !kept.iter().any(|member| member.address.is_ipv4() == is_v4) {
            kept.extend(pool.members.iter().rfind(|member| member.address.is_ipv4() == is_v4));
        }
    }
    kept
}

/// Follows the new members of one batch until they show the provider's [`Pace`].
pub struct Watch {
    pool: Id,
    added: Vec<SocketAddr>,
    sent_at: Instant,
    /// When we last saw that none of them was done.
    untouched_at: Instant,
}

impl Watch {
    /// Returns `None` unless the step, which was sent `now`, adds enough members to show anything.
    pub fn of(step: &Step<'_>, now: Instant) -> Option<Self> {
        let Step::ChangeMembers(Batch { pool, added, .. }) = step else { return None };
        let watch = || Self { pool: pool.id.clone(), added: added.clone(), sent_at: now, untouched_at: now };
        (added.len() >= WATCHED_ADDITIONS).then(watch)
    }

    /// Takes the result of a poll, in which `tree` is `None` while the load balancer is locked. The provider's first
    /// report unlocks it. Returns `None` until then.
    pub fn observe(&mut self, tree: Option<&LoadBalancerTree>, now: Instant) -> Option<Pace> {
        let pending = tree.map_or(self.added.len(), |tree| {
            let members = tree.pools.iter().filter(|pool| pool.id == self.pool).flat_map(|pool| &pool.members);
            members.filter(|it| it.state.is_pending() && self.added.contains(&it.target())).count()
        });
        if pending == self.added.len() {
            self.untouched_at = now;
            return None;
        }
        // Members that come one by one would have taken several times as long as the first of them did.
        let were_at_once = now - self.untouched_at <= ((now - self.sent_at) / 2).clamp(POLL_GAP.0, POLL_GAP.1);
        Some(match pending {
            0 if were_at_once => Pace::Together,
            0 => Pace::Unknown,
            _ => Pace::OneByOne,
        })
    }
}
