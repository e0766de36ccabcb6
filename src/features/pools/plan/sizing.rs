//! Computes how many idle ports a pool should have. That depends on the cluster's budget of idle ports, on the pool's
//! recent and expected pods, and on its share of the remaining addresses and port quota.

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
/// The budget of a small cluster. Two nodes can then start as many pods as kubelet runs, without a call to Neutron.
const SMALLEST_BUDGET: usize = 240;
/// A larger cluster has this many idle ports for each node, until the budget reaches [`LARGEST_BUDGET`].
pub const USUAL_PER_NODE: usize = 10;
const LARGEST_BUDGET: usize = 10_000;
/// A default pool has this many even if the budget is used up.
const FEWEST_PER_NODE: usize = 2;
/// With fewer idle ports than this, pods that start one after another could empty a pool before a refill arrives.
const URGENT_BELOW: usize = 5;
const DEMAND_WINDOW: Duration = Duration::from_secs(60);
const AMPLE_ROOM: usize = 200;

/// The bounds on the number of a pool's idle ports.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Size {
    /// With fewer idle ports than this, the pool grows without waiting for a pause in pod starts.
    pub urgent: usize,
    /// The pool grows when it has fewer idle ports than this.
    pub wanted: usize,
    /// A refill stops here.
    pub full: usize,
    /// The pool shrinks if it has more.
    pub max: usize,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Role {
    /// The pool serves the pods whose class is not changed by a policy, their namespace or a pod option. A node has at
    /// most one such pool.
    Default,
    /// Any other pool, with the number of the node's pods that have its class. A node may have as many of these as it
    /// has pods.
    Special { pods: usize },
}

impl Role {
    /// Returns how many idle ports the pool wants when no pods are starting, and how many more a refill may add.
    /// `budget` is the pool's part of the cluster's budget, which does not apply if the operator has set a minimum.
    pub fn at_rest(self, settings: &Pools, budget: usize) -> (usize, usize) {
        match (self, settings.min) {
            (Self::Default, Some(min)) => (min, settings.batch),
            (Self::Special { pods }, Some(min)) => (min.min(pods).min(1), 0),
            (Self::Default, None) => {
                let full = budget.min(settings.max.unwrap_or(usize::MAX)).clamp(FEWEST_PER_NODE, MAX_IDLE_PER_NODE);
                let surplus = settings.batch.min(full / 2);
                (full - surplus, surplus)
            }
            // A rollout or a scale-up brings new pods in proportion to those that a workload has.
            (Self::Special { pods }, None) => (pods.min(budget.max(1)), 0),
        }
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

/// Returns how many idle ports all pools together keep at rest. That is never more than half of the `room` that pods
/// have left in the subnet and the quota, because Services and VMs may need ports faster than pools give them up.
pub fn cluster_budget(nodes: usize, room: Option<usize>) -> usize {
    let budget = (nodes * USUAL_PER_NODE).clamp(SMALLEST_BUDGET, LARGEST_BUDGET);
    room.map_or(budget, |room| budget.min(room / 2))
}

/// Lowers the cluster's budget where only the size of the subnet is known, so that VMs may have much of the `room`.
pub fn within_estimate(budget: usize, nodes: usize, room: usize) -> usize {
    budget.min((room / 8).max(nodes * USUAL_PER_NODE))
}

/// Lowers a default pool's part of the budget to the number of pods that its node can still take.
pub fn within_pod_limit(budget: usize, max_pods: Option<usize>, pods: usize) -> usize {
    // A full node still needs some ports, because a new pod can start before its predecessor's port is free again.
    budget.min(max_pods.map_or(usize::MAX, |max| max.saturating_sub(pods).max(USUAL_PER_NODE)))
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

    /// Returns whether the pool has gained a pod.
    pub fn observe(&mut self, pods: usize, now: Instant) -> bool {
        if now - self.window_began >= DEMAND_WINDOW {
            self.lowest = self.pods;
            self.window_began = now;
        }
        let has_grown = pods > self.pods;
        if pods != self.pods {
            self.pods = pods;
            self.changed = now;
            self.lowest = self.lowest.min(pods);
        }
        has_grown
    }

    /// Whether no pod has started or ended for so long that the pool gives up its surplus.
    pub fn has_rested(&self, settings: &Pools, now: Instant) -> bool {
        now - self.changed >= settings.idle_time
    }

    fn recent_growth(&self) -> usize {
        self.pods - self.lowest
    }
}

/// What a pool's size depends on, apart from the settings and its recent pods.
#[derive(Clone, Copy)]
pub struct SizeInputs<'a> {
    pub role: Role,
    /// The pool's part of the cluster's budget.
    pub budget: usize,
    /// The pool's part of the remaining addresses and quota.
    pub share: usize,
    /// The number of pods that are about to need the pool.
    pub upcoming: usize,
    /// A fill or a drain from `kuryrctl pool` that has not expired.
    pub request: Option<&'a Request>,
}

pub fn size(settings: &Pools, inputs: SizeInputs<'_>, demand: &Demand, now: Instant) -> Size {
    let SizeInputs { role, budget, share, upcoming, request } = inputs;
    let drained = request.is_some_and(|request| request.drain);
    let limit = if drained { 0 } else { settings.max.unwrap_or(usize::MAX).min(share).min(MAX_IDLE_PER_NODE) };
    let (at_rest, surplus) = role.at_rest(settings, budget);
    let requested = request.map_or(0, |request| request.total.saturating_sub(demand.pods));
    // Expect as many new pods as have arrived recently, so that the pool stays ahead of a rollout.
    let expected = demand.recent_growth().min(2 * settings.batch);
    // Any tenant can ask for a million replicas, so those count only as far as a rollout would.
    let upcoming = upcoming.min(2 * settings.batch);
    let wanted = at_rest.max(expected).max(upcoming).max(requested).min(limit);
    let urgent = settings.min.map_or(URGENT_BELOW, |_| usize::MAX).max(upcoming).max(requested).min(wanted);
    let full = limit.min(wanted + surplus.max(expected / 2));
    let max = match demand.has_rested(settings, now) {
        true if wanted == 0 => 0,
        // The budget shifts with every workload, so a large pool does not follow each small change.
        true if settings.min.is_none() => limit.min(full + full / 8),
        true => full,
        false => limit,
    };
    Size { urgent, wanted, full, max }
}

/// Returns how many ports all pools together may hold, whether in use or idle, or `None` if there is no limit.
///
/// A tenth of each subnet and of the quota stays free for VMs, but no more than `reserve`.
pub fn capacity(rooms: &[Capacity], pooled_now: usize, reserve: usize) -> Option<usize> {
    let capacity_of =
        |room: &Capacity| room.free.saturating_add(pooled_now).saturating_sub(reserve.min(room.total.div_ceil(10)));
    rooms.iter().map(capacity_of).min()
}

/// Whether so much is free that VMs are unlikely to need the idle ports' room within the next minutes.
pub fn is_ample(rooms: &[Capacity], pooled_now: usize) -> bool {
    rooms.iter().all(|room| room.free >= AMPLE_ROOM.max(pooled_now))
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

/// Divides what `taken` leaves of `total` equally among the nodes. `before` is the previous result.
///
/// The share falls immediately, but rises only with a margin. Otherwise a single pod that comes and goes at the
/// boundary would make every node delete a port and create another.
pub fn share(total: Option<usize>, taken: usize, nodes: usize, before: Option<usize>) -> usize {
    let left_by = |taken| total.map_or(usize::MAX, |total| total.saturating_sub(taken) / nodes.max(1));
    let steady = before.map_or(usize::MAX, |before| before.max(left_by(taken + nodes / 2)));
    left_by(taken).min(steady).min(MAX_IDLE_PER_NODE)
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::testing::pool_settings;

    fn after(seconds: u64, start: Instant) -> Instant {
        start + Duration::from_secs(seconds)
    }

    fn inputs(role: Role, budget: usize) -> SizeInputs<'static> {
        SizeInputs { role, budget, share: 200, upcoming: 0, request: None }
    }

    #[test]
    fn room_is_ample_only_if_every_limit_is_far_away() {
        let rooms = |free| [Capacity { total: 65_000, free: 60_000 }, Capacity { total: 5000, free }];
        assert!(is_ample(&rooms(200), 20) && is_ample(&rooms(1000), 1000));
        assert!(!is_ample(&rooms(199), 20) && !is_ample(&rooms(999), 1000));
    }

    fn with_min(min: usize) -> Pools {
        Pools { min: Some(min), ..pool_settings() }
    }

    fn at_rest(settings: &Pools, inputs: SizeInputs<'_>) -> Size {
        let start = Instant::now();
        size(settings, inputs, &Demand::new(3, start), after(300, start))
    }

    #[test]
    fn with_a_minimum_a_pool_follows_a_rollout_and_shrinks_to_that_minimum_whatever_the_budget() {
        let start = Instant::now();
        let mut demand = Demand::new(0, start);
        let mut size_at = |seconds, pods| {
            demand.observe(pods, after(seconds, start));
            let size = size(&with_min(5), inputs(Role::Default, 120), &demand, after(seconds, start));
            assert_eq!((size.urgent, size.full), (size.wanted, size.wanted + 10));
            (size.wanted, size.max)
        };
        let sizes = [size_at(0, 0), size_at(10, 12), size_at(20, 90), size_at(70, 90), size_at(320, 90)];
        assert_eq!(sizes, [(5, 200), (12, 200), (20, 200), (5, 200), (5, 15)]);
    }

    #[test]
    fn a_small_cluster_has_large_pools_and_a_large_one_no_more_than_a_minimum_of_five_would_give() {
        let on_each_of = |nodes| at_rest(&pool_settings(), inputs(Role::Default, cluster_budget(nodes, None) / nodes));
        assert_eq!(on_each_of(2), Size { urgent: 5, wanted: 110, full: 120, max: 135 });
        assert_eq!(on_each_of(500), Size { urgent: 5, wanted: 5, full: 10, max: 11 });
        assert_eq!(on_each_of(5000), Size { urgent: 1, wanted: 1, full: 2, max: 2 });
        assert_eq!(on_each_of(20_000), on_each_of(5000));
        assert!((24..5000).all(|nodes| on_each_of(nodes).max <= 15));
    }

    #[test]
    fn the_budget_leaves_half_of_the_room_and_covers_no_more_pods_than_a_node_takes() {
        assert_eq!([Some(100), Some(5000), None].map(|room| cluster_budget(2, room)), [50, 240, 240]);
        let on_node_with = |pods| within_pod_limit(120, Some(110), pods);
        assert_eq!([on_node_with(0), on_node_with(80), on_node_with(110)], [110, 30, 10]);
    }

    #[test]
    fn a_maximum_leaves_room_for_a_batch_so_that_single_pods_cost_no_call() {
        let size = at_rest(&Pools { max: Some(20), ..pool_settings() }, inputs(Role::Default, 120));
        assert_eq!(size, Size { urgent: 5, wanted: 10, full: 20, max: 20 });
    }

    #[test]
    fn a_subnet_whose_use_is_unknown_gives_a_large_budget_only_if_it_is_large() {
        let budget = |room| within_estimate(cluster_budget(2, Some(room)), 2, room);
        assert_eq!([20, 112, 990, 65_000].map(budget), [10, 20, 123, 240]);
    }

    #[test]
    fn a_special_pool_keeps_ports_in_proportion_to_its_pods_and_all_stay_within_the_nodes_share() {
        let kept = |settings: &Pools, pods, budget| at_rest(settings, inputs(Role::Special { pods }, budget)).wanted;
        assert_eq!(
            [(0, 30), (3, 30), (50, 30), (3, 0)].map(|(pods, part)| kept(&pool_settings(), pods, part)),
            [0, 3, 30, 1]
        );
        assert_eq!([0, 3].map(|pods| kept(&with_min(5), pods, 30)), [0, 1]);
        assert_eq!(at_rest(&pool_settings(), inputs(Role::Special { pods: 0 }, 30)), Size::default());
        let parts = |special, has_default| {
            [Role::Default, Role::Special { pods: 1 }].map(|role| role.part_of(41, special, has_default))
        };
        assert_eq!([parts(0, true)[0], parts(4, true)[0], parts(4, true)[1], parts(4, false)[1]], [41, 21, 5, 10]);
    }

    #[test]
    fn pods_that_are_about_to_come_get_their_ports_at_once_but_within_bounds() {
        let size =
            |upcoming| at_rest(&pool_settings(), SizeInputs { upcoming, ..inputs(Role::Special { pods: 0 }, 1) });
        assert_eq!(size(8), Size { urgent: 8, wanted: 8, full: 8, max: 9 });
        assert_eq!(size(1_000_000).wanted, 20);
    }

    #[test]
    fn a_request_counts_the_ports_in_use_and_obeys_the_limits() {
        let fill = Request { until: jiff::Timestamp::MAX, total: 43, drain: false };
        let wanted = |settings: &Pools, request: &Request, share| {
            let size = at_rest(settings, SizeInputs { share, request: Some(request), ..inputs(Role::Default, 10) });
            assert_eq!(size.urgent, size.wanted);
            size.wanted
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
