//! Which UDP flows a node's Open vSwitch must forget.
//!
//! OVN chooses a member for a flow's first packet. A UDP client that keeps its source port never starts a new flow,
//! so it would go on sending to a member that has left, or to no member at all.

use std::collections::BTreeSet;

use crate::api::kuryr_load_balancer::KuryrLoadBalancer;
use crate::api::service::Protocol;
use crate::api::udp_flows::Flows;

/// Those that Octavia would make now.
pub fn possible<'a>(records: impl Iterator<Item = &'a KuryrLoadBalancer>) -> BTreeSet<Flows> {
    let mut all = BTreeSet::new();
    for KuryrLoadBalancer { spec, status, .. } in records {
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

/// Flows to a member that stays are left alone: forgetting one would lose the reply that it waits for.
pub fn stale(before: &BTreeSet<Flows>, now: &BTreeSet<Flows>) -> BTreeSet<Flows> {
    let unanswered = now.difference(before).map(|flows| Flows { member: flows.service, ..*flows });
    before.difference(now).copied().chain(unanswered).collect()
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::testing::{STORED_BALANCER, from};

    #[test]
    fn a_new_member_frees_the_flows_that_had_none_and_an_old_one_its_own() {
        let flows = |member: &str| Flows { service: "10.96.0.10:53".parse().unwrap(), member: member.parse().unwrap() };
        let now = possible([from::<KuryrLoadBalancer>(STORED_BALANCER.parse().unwrap())].iter());
        assert_eq!(now, [flows("10.244.0.5:5353")].into());
        assert_eq!(
            stale(&[flows("10.244.0.9:5353")].into(), &now),
            [flows("10.244.0.9:5353"), flows("10.96.0.10:53")].into()
        );
        assert_eq!(stale(&now, &now), [].into());
    }
}
