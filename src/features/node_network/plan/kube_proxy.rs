//! Decides whether pods call Services through their node's kube-proxy. Doing so hides the pods' addresses from the
//! policies of the backends.

use std::collections::HashSet;

use jiff::{SignedDuration, Timestamp};

use crate::api::ObjectKey;
use crate::api::kuryr_load_balancer::KuryrLoadBalancer;
use crate::api::kuryr_node::KuryrNode;

/// The longest that pods stay on kube-proxy while load balancers are being created. Without a limit, one Service that
/// Octavia always refuses would keep them there for ever.
const BUILDING_TIMEOUT: SignedDuration = SignedDuration::from_hours(1);

/// Whether the Services have their load balancers. This is read from the KuryrLoadBalancers, so that neither an outage
/// of Octavia's API nor a restart moves pods to kube-proxy. The load balancers keep working through both.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum LoadBalancerCoverage {
    Absent,
    /// The cluster has just got its first load balancers, and some Services are still waiting for theirs.
    Building,
    Serving,
}

impl LoadBalancerCoverage {
    /// `services` are the Services that need a load balancer.
    pub fn of(
        mut services: impl Iterator<Item = ObjectKey>,
        load_balancers: &[&KuryrLoadBalancer],
        now: Timestamp,
    ) -> Self {
        let built = Vec::from_iter(load_balancers.iter().filter(|it| it.load_balancer_id().is_some()));
        let is_old = |load_balancer: &KuryrLoadBalancer| {
            load_balancer
                .metadata
                .creation_timestamp
                .as_ref()
                .is_some_and(|it| now.duration_since(it.0) > BUILDING_TIMEOUT)
        };
        let settled: HashSet<_> = built.iter().filter(|it| it.status.settled.is_some()).map(|it| it.key()).collect();
        if built.is_empty() {
            Self::Absent
        } else if built.iter().any(|it| is_old(it)) || services.all(|key| settled.contains(&key)) {
            Self::Serving
        } else {
            Self::Building
        }
    }
}

/// Whether the node's pods should use kube-proxy. `option` is the value of `use_kube_proxy`, if that is set.
pub fn is_used(option: Option<bool>, coverage: LoadBalancerCoverage, node: &KuryrNode) -> bool {
    let by_default = match coverage {
        LoadBalancerCoverage::Absent => true,
        LoadBalancerCoverage::Building => node.uses_kube_proxy(),
        LoadBalancerCoverage::Serving => false,
    };
    node.status.node_interface.kube_proxy && option.unwrap_or(by_default)
}

#[cfg(test)]
mod tests {
    use k8s_openapi::apimachinery::pkg::apis::meta::v1::Time;

    use super::LoadBalancerCoverage::{Absent, Building, Serving};
    use super::*;
    use crate::testing::{STORED_LOAD_BALANCER, STORED_NODE, from};

    fn node(has_kube_proxy: bool, uses_it: bool) -> KuryrNode {
        let mut node: KuryrNode = from(STORED_NODE.parse().unwrap());
        (node.status.node_interface.kube_proxy, node.spec.node_interface.as_mut().unwrap().kube_proxy) =
            (has_kube_proxy, uses_it);
        node
    }

    #[test]
    fn pods_use_kube_proxy_only_where_no_load_balancers_serve_unless_the_option_is_set() {
        let used = |option, node: KuryrNode| [Absent, Building, Serving].map(|it| is_used(option, it, &node));
        assert_eq!(used(None, node(true, true)), [true, true, false]);
        assert_eq!(used(None, node(true, false)), [true, false, false]);
        assert_eq!(used(Some(true), node(true, false)), [true; 3]);
        assert_eq!(used(Some(false), node(true, true)), [false; 3]);
        assert_eq!(used(Some(true), node(false, true)), [false; 3]);
    }

    #[test]
    fn octavia_serves_once_every_service_has_its_load_balancer_or_the_first_is_an_hour_old() {
        let mut web: KuryrLoadBalancer = from(STORED_LOAD_BALANCER.parse().unwrap());
        web.metadata.creation_timestamp = Some(Time(Timestamp::UNIX_EPOCH));
        let both = [web.key(), ObjectKey { name: "waiting".into(), ..web.key() }];
        let after = |minutes, services: &[ObjectKey], load_balancer| {
            LoadBalancerCoverage::of(
                services.iter().cloned(),
                &[load_balancer],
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
