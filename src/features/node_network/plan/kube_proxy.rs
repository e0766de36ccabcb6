//! Whether pods call Services through their node's kube-proxy, which hides them from their backends' policies.

use std::collections::HashSet;

use jiff::{SignedDuration, Timestamp};

use crate::api::ObjectKey;
use crate::api::kuryr_load_balancer::KuryrLoadBalancer;
use crate::api::kuryr_node::KuryrNode;

/// A Service that Octavia always refuses must not keep every pod on kube-proxy.
const BUILDING_AT_MOST: SignedDuration = SignedDuration::from_hours(1);

/// How far Octavia serves the Services. It is read from the records, so that neither an outage of Octavia's API nor a
/// restart moves the pods: the balancers work through both.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Balancing {
    Absent,
    /// The cluster has just got its first balancers, and some Services still wait for theirs.
    Building,
    Serving,
}

impl Balancing {
    /// `services` are those that need a balancer.
    pub fn of(mut services: impl Iterator<Item = ObjectKey>, records: &[&KuryrLoadBalancer], now: Timestamp) -> Self {
        let built = Vec::from_iter(records.iter().filter(|record| record.balancer_id().is_some()));
        let is_old = |record: &KuryrLoadBalancer| {
            record.metadata.creation_timestamp.as_ref().is_some_and(|it| now.duration_since(it.0) > BUILDING_AT_MOST)
        };
        let settled: HashSet<_> = built.iter().filter(|it| it.status.settled.is_some()).map(|it| it.key()).collect();
        if built.is_empty() {
            Self::Absent
        } else if built.iter().any(|record| is_old(record)) || services.all(|key| settled.contains(&key)) {
            Self::Serving
        } else {
            Self::Building
        }
    }
}

/// `option` is `use_kube_proxy`, if that is set.
pub fn is_used(option: Option<bool>, balancing: Balancing, node: &KuryrNode) -> bool {
    let by_default = match balancing {
        Balancing::Absent => true,
        Balancing::Building => node.uses_kube_proxy(),
        Balancing::Serving => false,
    };
    node.status.node_interface.kube_proxy && option.unwrap_or(by_default)
}

#[cfg(test)]
mod tests {
    use k8s_openapi::apimachinery::pkg::apis::meta::v1::Time;

    use super::Balancing::{Absent, Building, Serving};
    use super::*;
    use crate::testing::{STORED_BALANCER, STORED_NODE, from};

    fn node(has_kube_proxy: bool, uses_it: bool) -> KuryrNode {
        let mut node: KuryrNode = from(STORED_NODE.parse().unwrap());
        (node.status.node_interface.kube_proxy, node.spec.node_interface.as_mut().unwrap().kube_proxy) =
            (has_kube_proxy, uses_it);
        node
    }

    #[test]
    fn pods_use_kube_proxy_only_where_no_balancers_serve_unless_the_option_is_set() {
        let used = |option, node: KuryrNode| [Absent, Building, Serving].map(|it| is_used(option, it, &node));
        assert_eq!(used(None, node(true, true)), [true, true, false]);
        assert_eq!(used(None, node(true, false)), [true, false, false]);
        assert_eq!(used(Some(true), node(true, false)), [true; 3]);
        assert_eq!(used(Some(false), node(true, true)), [false; 3]);
        assert_eq!(used(Some(true), node(false, true)), [false; 3]);
    }

    #[test]
    fn octavia_serves_once_every_service_has_its_balancer_or_the_first_is_an_hour_old() {
        let mut web: KuryrLoadBalancer = from(STORED_BALANCER.parse().unwrap());
        web.metadata.creation_timestamp = Some(Time(Timestamp::UNIX_EPOCH));
        let both = [web.key(), ObjectKey { name: "waiting".into(), ..web.key() }];
        let after = |minutes, services: &[ObjectKey], record| {
            Balancing::of(
                services.iter().cloned(),
                &[record],
                Timestamp::UNIX_EPOCH + SignedDuration::from_mins(minutes),
            )
        };
        assert_eq!(
            [after(1, &both[..1], &web), after(59, &both, &web), after(61, &both, &web)],
            [Serving, Building, Serving]
        );
        let mut unbuilt = web.clone();
        unbuilt.status = Default::default();
        assert_eq!(after(61, &both, &unbuilt), Absent);
    }
}
