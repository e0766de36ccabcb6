//! The security groups that enforce NetworkPolicies.

mod deletion;
mod lifecycle;
mod running_pods;
mod temporary_filters;
mod tightening;

use crate::harness::*;

/// Policies are enforced, but there are no pools, load balancers or ports for the nodes.
const POLICIES_ONLY: &str = "[kubernetes]
enabled_handlers = vif,policy
vif_pool_driver = noop
connect_nodes = false
";

/// What [`groups_of`] gives for a pod that no policy selects.
const NOT_ISOLATED: [&str; 1] = ["usual"];
/// What [`groups_of`] gives for a pod that is selected by one policy with ingress rules.
const WITH_INGRESS_RULES: [&str; 3] = ["base", "open-egress", "rules"];

/// The spec of a policy that admits these TCP ports from anywhere.
fn admitting(ports: &[u16]) -> Value {
    json!({"ingress": [{"ports": Vec::from_iter(ports.iter().map(|port| json!({"port": port})))}]})
}

/// The purposes of the security groups that the pod's port is in, sorted. That of `pod_security_groups` is `usual`.
#[track_caller]
fn groups_of(namespace: &Namespace<'_>, pod: &str) -> Vec<String> {
    let world = namespace.world;
    let port = namespace.port(pod);
    let purpose_of = |id: &str| {
        if id == world.cloud.ids().pod_security_group {
            return "usual".to_owned();
        }
        let group = world.cloud.get("security-groups", id);
        let (_, purpose) = group["description"].text().split_once("group=policy/").unwrap();
        purpose.split('/').next().unwrap().to_owned()
    };
    let mut purposes = Vec::from_iter(port["security_groups"].texts().into_iter().map(purpose_of));
    purposes.sort();
    purposes
}

/// Waits until Neutron has exactly the security groups that exist without any policy.
#[track_caller]
fn await_only_shared_groups(world: &World) {
    let shared =
        ["base/node1", "base/node2", "open-egress", "open-ingress", "spare-1", "spare-2", "spare-3", "spare-4"];
    world.until("only the shared security groups to exist", || world.policy_groups().keys().eq(shared));
}
