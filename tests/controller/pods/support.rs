//! What an operator prepares in Neutron for pods, and the checks that the tests of pods have in common.

use crate::harness::*;

pub const SHORT_GRACE_PERIOD: &str = "[collector]\ngrace_period = 2";
/// With this, whatever is deleted was deleted by a reconciler.
pub const COLLECTOR_DELETES_NOTHING: &str = "[collector]\nmax_deletions = 0";
pub const FURTHER_NETWORKS: &str = "[kubernetes]\nmulti_vif_drivers = npwg_multiple_interfaces";

pub const NETWORKS_ANNOTATION: &str = "k8s.v1.cni.cncf.io/networks";
pub const INGRESS_BANDWIDTH: &str = "kubernetes.io/ingress-bandwidth";
pub const EGRESS_BANDWIDTH: &str = "kubernetes.io/egress-bandwidth";
pub const BORROWED_DEVICE_OWNER: &str = "compute:kuryr-borrowed";

/// Creates a subnet on a new network of the same name. No router leads to it.
pub fn create_subnet(world: &World, name: &str, cidr: &str) -> Value {
    let network = world.cloud.create("networks", json!({"name": name}));
    create_subnet_on(world, network.id(), name, cidr)
}

pub fn create_subnet_on(world: &World, network: &str, name: &str, cidr: &str) -> Value {
    let version = if cidr.contains(':') { 6 } else { 4 };
    let fields =
        json!({"name": name, "network_id": network, "cidr": cidr, "ip_version": version, "enable_dhcp": false});
    world.cloud.create("subnets", fields)
}

/// Creates a port with these fields on the pod network, in the pods' security group.
pub fn create_port(world: &World, mut fields: Value) -> Value {
    let ids = world.cloud.ids();
    fields["network_id"] = json!(ids.pod_network);
    fields["security_groups"] = json!([ids.pod_security_group]);
    world.cloud.create("ports", fields)
}

/// Creates a port that looks like one of Kuryr's.
pub fn create_pod_port(world: &World, description: &str) -> Value {
    create_port(world, json!({"device_owner": "compute:kuryr", "description": description}))
}

pub fn create_security_group(world: &World, name: &str) -> Value {
    world.cloud.create("security-groups", json!({"name": name}))
}

/// Creates a floating IP that is the user's own, attached to this port or to none.
pub fn create_floating_ip(world: &World, port: Option<&str>) -> Value {
    let network = &world.cloud.ids().public_network;
    world.cloud.create("floatingips", json!({"floating_network_id": network, "description": "mine", "port_id": port}))
}

/// Creates a NetworkAttachmentDefinition with this configuration for Kuryr.
pub fn define_network(namespace: &Namespace<'_>, name: &str, config: &Value) {
    let definition = namespace.object("NetworkAttachmentDefinition", name).spec(json!({}));
    definition.annotation("openstack.org/kuryr-config", &config.to_string()).create();
}

/// Changes the annotation `kuryr.openstack.org/KEY` of a pod that exists.
pub fn set_option(namespace: &Namespace<'_>, pod: &str, key: &str, value: &str) {
    namespace.patch("pods", pod, json!({"metadata": {"annotations": {format!("kuryr.openstack.org/{key}"): value}}}));
}

/// Replaces the first pod of the StatefulSet `db` with one on this node, or with one that is not scheduled.
#[track_caller]
pub fn move_db(namespace: &Namespace<'_>, node: Option<&str>) {
    namespace.patch("statefulsets", "db", json!({"spec": {"template": {"spec": {"nodeName": node}}}}));
    namespace.delete("pods", "db-0");
    namespace.world.until("a new db-0", || namespace.has("pods", "db-0"));
}

pub fn is_waiting(namespace: &Namespace<'_>, pod: &str) -> bool {
    namespace.is_pending(pod) && namespace.get("pods", pod)["status"]["podIP"].is_null()
}

/// Waits for the Warning, checks that the pod has no port, and returns the message.
#[track_caller]
pub fn await_refusal(namespace: &Namespace<'_>, pod: &str, reason: &str) -> String {
    let message = namespace.warning(pod, reason);
    assert!(is_waiting(namespace, pod), "pod {pod} should be waiting");
    assert!(namespace.ports_marked_for(pod).is_empty(), "pod {pod} should have no port");
    message
}

#[track_caller]
pub fn only(mut resources: Vec<Value>) -> Value {
    assert_eq!(resources.len(), 1, "there should be exactly one of {resources:#?}");
    resources.remove(0)
}

/// The ids of the ports that pods have or had, including subports and borrowed ports, but not those that a pool lists.
pub fn unpooled_ports(world: &World) -> Vec<String> {
    let pooled = world.pooled_ports();
    let mut ports = world.cloud.list("ports");
    // A subport loses its device owner when it leaves its trunk, so the mark counts too.
    ports.retain(|port| {
        ["compute:kuryr", BORROWED_DEVICE_OWNER, "trunk:subport"].contains(&port["device_owner"].text())
            || ["pod=", "pool="].iter().any(|owner| is_marked(world, port, owner))
    });
    ids(&ports).into_iter().filter(|port| !pooled.contains(port)).collect()
}

/// Deletes every StatefulSet and pod, and waits until all that Kuryr made for them is gone.
#[track_caller]
pub fn delete_pods_and_await_cleanup(world: &World) {
    for resource in ["statefulsets", "pods"] {
        world.kube.list(resource).iter().for_each(|object| world.kube.delete(resource, &object.key()));
    }
    world.until("the KuryrPorts to go", || world.kube.list("kuryrports").is_empty());
    world.within(30, "the ports to go", || unpooled_ports(world).is_empty());
    for collection in ["floatingips", "qos/policies"] {
        let are_gone = || !world.cloud.list(collection).iter().any(|resource| is_marked(world, resource, ""));
        world.within(30, &format!("Kuryr's {collection} to go"), are_gone);
    }
}

fn is_marked(world: &World, resource: &Value, owner: &str) -> bool {
    resource["description"].text().starts_with(&world.description_for(owner))
}
