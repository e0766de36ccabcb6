//! Computes how many idle ports a pool should have, and its share of the remaining addresses and port quota.

use std::time::Duration;

use ipnet::IpNet;
use tokio::time::Instant;

use crate::api::kuryr_port_pool::Request;
use crate::api::neutron::Capacity;
use crate::api::pod_network::PodNetwork;
use crate::config::Pools;

/// This is about twice as many pods as kubelet runs by default. A limit is needed because each idle port costs a link,
/// an address, and a few flows on every node.
pub const MAX_IDLE_PER_NODE: usize = 250;
const DEMAND_WINDOW: Duration = Duration::from_secs(60);

/// The bounds on the number of a pool's idle ports.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Size {
    /// The pool grows when it has fewer idle ports than this.
    pub wanted: usize,
    /// The pool never grows past this, and shrinks if it has more.
    pub max: usize,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Role {
    /// The pool serves the pods whose class is not changed by a policy, their namespace or a pod option. A node has at
    /// most one such pool.
    Default,
    /// Any other pool. A node may have as many of these as it has pods, so each keeps few idle ports.
    Special { has_pods: bool },
}

impl Role {
    /// Returns how many idle ports the pool wants when no pods are starting.
    pub fn min_idle(self, settings: &Pools) -> usize {
        match self {
            Self::Default => settings.min,
            Self::Special { has_pods } => settings.min.min(has_pods.into()),
        }
    }

    /// Returns how many more idle ports than it wants the pool may keep. A refill overshoots by up to one batch.
    pub fn max_surplus(self, settings: &Pools) -> usize {
        if self == Self::Default { settings.batch } else { 0 }
    }

    /// Returns this pool's part of the node's share. The default pool gets half, and the other pools, whose number is
    /// `special`, divide the rest.
    pub fn part_of(self, share: usize, special: usize, has_default: bool) -> usize {
        let special_share = if has_default { share / 2 } else { share };
        match self {
            Self::Default if special == 0 => share,
            Self::Default => share - special_share,
            Self::Special { .. } => special_share / special.max(1),
        }
    }
}

/// Tracks how the number of a pool's pods has changed recently.
#[derive(Clone, Copy, Debug)]
pub struct Demand {
    pods: usize,
    changed: Instant,
    lowest: usize,
    window_began: Instant,
}

impl Demand {
    pub fn new(pods: usize, now: Instant) -> Self {
        Self { pods, changed: now, lowest: pods, window_began: now }
    }

    pub fn observe(&mut self, pods: usize, now: Instant) {
        if now - self.window_began >= DEMAND_WINDOW {
            self.lowest = self.pods;
            self.window_began = now;
        }
        if pods != self.pods {
            self.pods = pods;
            self.changed = now;
            self.lowest = self.lowest.min(pods);
        }
    }

    pub fn recent_growth(&self) -> usize {
        self.pods - self.lowest
    }
}

/// Computes a pool's size. `share` is its part of the remaining addresses and quota. `request` is a fill or a drain
/// from `kuryrctl pool`, and the caller passes it only if it has not expired.
pub fn size(
    settings: &Pools,
    role: Role,
    demand: &Demand,
    request: Option<&Request>,
    share: usize,
    now: Instant,
) -> Size {
    let drained = request.is_some_and(|request| request.drain);
    let limit = if drained { 0 } else { settings.max.unwrap_or(usize::MAX).min(share).min(MAX_IDLE_PER_NODE) };
    let requested = request.map_or(0, |request| request.total.saturating_sub(demand.pods));
    // Expect as many new pods as have arrived recently, so that the pool stays ahead of a rollout.
    let expected = demand.recent_growth().min(2 * settings.batch);
    let wanted = role.min_idle(settings).max(expected).max(requested).min(limit);
    let max = match now - demand.changed >= settings.idle_time {
        true if wanted == 0 => 0,
        true => limit.min(wanted + role.max_surplus(settings)),
        false => limit,
    };
    Size { wanted, max }
}

/// Returns how many ports all pools together may hold, whether in use or idle, or `None` if there is no limit.
///
/// A tenth of each subnet and of the quota stays free for VMs, but no more than `reserve`.
pub fn capacity(rooms: &[Capacity], pooled_now: usize, reserve: usize) -> Option<usize> {
    let capacity_of =
        |room: &Capacity| room.free.saturating_add(pooled_now).saturating_sub(reserve.min(room.total.div_ceil(10)));
    rooms.iter().map(capacity_of).min()
}

/// Estimates each subnet's free addresses from its size, assuming that only pods use it. Neutron reserves three
/// addresses.
pub fn room_in(network: &PodNetwork) -> Vec<Capacity> {
    let size =
        |cidr: IpNet| 1usize.checked_shl((cidr.max_prefix_len() - cidr.prefix_len()).into()).unwrap_or(usize::MAX);
    network
        .subnets
        .iter()
        .map(|subnet| size(subnet.cidr).saturating_sub(3))
        .map(|total| Capacity { total, free: total })
        .collect()
}

/// Returns the number of idle ports that each node may have. Pods come first, and the nodes divide the remaining
/// capacity equally. `before` is the previous result.
///
/// The share falls immediately, but rises only with a margin. Otherwise a single pod that comes and goes at the
/// boundary would make every node delete a port and create another.
pub fn share(capacity: Option<usize>, pods: usize, nodes: usize, before: Option<usize>) -> usize {
    let left_by = |pods| capacity.map_or(usize::MAX, |capacity| capacity.saturating_sub(pods) / nodes.max(1));
    let steady = before.map_or(usize::MAX, |before| before.max(left_by(pods + nodes / 2)));
    left_by(pods).min(steady).min(MAX_IDLE_PER_NODE)
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::testing::pool_settings;

    fn after(seconds: u64, start: Instant) -> Instant {
        start + Duration::from_secs(seconds)
    }

    #[test]
    fn a_pool_follows_a_rollout_and_shrinks_once_idle() {
        let start = Instant::now();
        let mut demand = Demand::new(0, start);
        let mut size_at = |seconds, pods| {
            demand.observe(pods, after(seconds, start));
            size(&pool_settings(), Role::Default, &demand, None, 100, after(seconds, start))
        };
        assert_eq!(size_at(0, 0), Size { wanted: 5, max: 100 });
        assert_eq!(size_at(10, 12), Size { wanted: 12, max: 100 });
        assert_eq!(size_at(20, 90), Size { wanted: 20, max: 100 });
        assert_eq!(size_at(70, 90), Size { wanted: 5, max: 100 });
        assert_eq!(size_at(320, 90), Size { wanted: 5, max: 15 });
    }

    #[test]
    fn a_special_pool_keeps_one_port_while_it_has_pods_and_all_stay_within_the_nodes_share() {
        let start = Instant::now();
        let at_rest = |has_pods| {
            size(&pool_settings(), Role::Special { has_pods }, &Demand::new(3, start), None, 100, after(300, start))
        };
        assert_eq!([at_rest(true), at_rest(false)], [Size { wanted: 1, max: 1 }, Size::default()]);
        let parts = |special, has_default| {
            [Role::Default, Role::Special { has_pods: true }].map(|role| role.part_of(41, special, has_default))
        };
        assert_eq!([parts(0, true)[0], parts(4, true)[0], parts(4, true)[1], parts(4, false)[1]], [41, 21, 5, 10]);
    }

    #[test]
    fn a_request_counts_the_ports_in_use_and_obeys_the_limits() {
        let now = Instant::now();
        let fill = Request { until: jiff::Timestamp::MAX, total: 60, drain: false };
        let wanted = |settings: &Pools, request: &Request, share| {
            size(settings, Role::Default, &Demand::new(20, now), Some(request), share, now).wanted
        };
        assert_eq!(wanted(&pool_settings(), &fill, 100), 40);
        assert_eq!(wanted(&pool_settings(), &fill, 3), 3);
        assert_eq!(wanted(&Pools { max: Some(8), ..pool_settings() }, &fill, 100), 8);
        assert_eq!(wanted(&pool_settings(), &Request { drain: true, ..fill }, 100), 0);
    }

    #[test]
    fn the_tightest_limit_decides_and_vms_keep_a_reserve() {
        let subnet = Capacity { total: 65_000, free: 60_000 };
        let quota = Capacity { total: 50, free: 10 };
        assert_eq!(capacity(&[subnet], 40, 32), Some(60_008));
        assert_eq!(capacity(&[subnet, quota], 40, 32), Some(45));
        assert_eq!(capacity(&[], 40, 32), None);
        let first_share = |capacity, pods| share(capacity, pods, 2, None);
        assert_eq!([first_share(Some(45), 30), first_share(Some(45), 50), first_share(None, 50)], [7, 0, 250]);
    }

    #[test]
    fn one_pod_at_the_boundary_does_not_resize_every_pool() {
        let after = |pods, before| share(Some(1000), pods, 100, Some(before));
        assert_eq!([after(701, 3), after(700, 2), after(651, 2), after(650, 2)], [2, 2, 2, 3]);
    }
}
