//! Decides which UDP conntrack entries a node's Open vSwitch must flush.
//!
//! OVN picks a member for the first packet of a flow. A UDP client that keeps its source port never starts a new flow,
//! so it would keep sending to a member that was removed, or to no member at all.

use std::collections::BTreeSet;

use crate::api::kuryr_load_balancer::KuryrLoadBalancer;
use crate::api::service::Protocol;
use crate::api::udp_flows::Flows;

/// Returns every pair of a UDP Service port and a member that the load balancers connect now.
pub fn possible_flows<'a>(kuryr_lbs: impl Iterator<Item = &'a KuryrLoadBalancer>) -> BTreeSet<Flows> {
    let mut all = BTreeSet::new();
    for KuryrLoadBalancer { spec, status, .. } in kuryr_lbs {
        for listener in status.listeners.iter().filter(|listener| listener.protocol == Protocol::Udp.name()) {
            let pool = status.pools.iter().find(|pool| pool.listener_id == listener.id.as_str());
            for member in status.members.iter().filter(|member| pool.is_some_and(|pool| pool.id == member.pool_id)) {
                let vip = spec.cluster_ips.iter().find(|vip| vip.is_ipv4() == member.ip.is_ipv4());
                all.extend(vip.map(|vip| Flows {
                    service: (*vip, listener.port).into(),
                    member: (member.ip, member.port).into(),
                }));
            }
        }
    }
    all
}

/// Returns the flows to removed members, and for each port that gained a member, the flows that found no member. Flows
/// to the remaining members are kept, because flushing one would lose a reply that is on its way.
pub fn stale_flows(before: &BTreeSet<Flows>, current: &BTreeSet<Flows>) -> BTreeSet<Flows> {
    let unanswered = current.difference(before).map(|flows| Flows { member: flows.service, ..*flows });
    before.difference(current).copied().chain(unanswered).collect()
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::testing::{STORED_LOAD_BALANCER, from};

    #[test]
    fn replacing_a_member_flushes_its_flows_and_those_that_found_no_member() {
        let flows = |member: &str| Flows { service: "10.96.0.10:53".parse().unwrap(), member: member.parse().unwrap() };
        let current = possible_flows([from::<KuryrLoadBalancer>(STORED_LOAD_BALANCER.parse().unwrap())].iter());
        assert_eq!(current, [flows("10.244.0.5:5353")].into());
        assert_eq!(
            stale_flows(&[flows("10.244.0.9:5353")].into(), &current),
            [flows("10.244.0.9:5353"), flows("10.96.0.10:53")].into()
        );
        assert_eq!(stale_flows(&current, &current), [].into());
    }
}
