//! What a new cloud has. It is what `tests/lab/guest/topology` creates in the lab.

use serde_json::{Value, json};

use super::fields::Fields;
use super::kind::Service;
use super::{OpenStack, Plugging, keystone};

/// The ids of what a new cloud has. Each comment gives the resource's name.
#[derive(Clone, Debug, Default)]
pub struct Ids {
    /// `kuryr`
    pub project: String,
    /// `kuryr`, an administrator of that project.
    pub user: String,
    /// `pod-net`
    pub pod_network: String,
    /// `pod`, 10.244.0.0/16
    pub pod_subnet: String,
    /// `pod-v6`, fd00:244::/64
    pub pod_subnet_v6: String,
    /// `service-net`
    pub service_network: String,
    /// `service`, 10.96.0.0/16, of which Neutron allocates only the upper half.
    pub service_subnet: String,
    /// `service-v6`, fd00:96::/64, of which Neutron allocates only fd00:96::1:0/112.
    pub service_subnet_v6: String,
    /// `public-net`
    pub public_network: String,
    /// `public`, 203.0.113.0/24
    pub public_subnet: String,
    /// `kuryr`, with its gateway on `public-net` and an interface on each of the other subnets.
    pub router: String,
    /// `namespaces`, 10.128.0.0/14 in pieces of /24.
    pub subnet_pool: String,
    /// `namespaces-v6`, fd00:128::/48 in pieces of /64.
    pub subnet_pool_v6: String,
    /// `kuryr-sg`, which admits all traffic.
    pub pod_security_group: String,
}

pub fn create(cloud: &OpenStack) -> Ids {
    let create = |collection: &str, fields: Value| cloud.create(collection, fields).id().to_owned();
    for role in keystone::ROLES {
        create("roles", json!({"name": role}));
    }
    cloud.lock().usual_project = create("projects", json!({"name": "admin"}));
    cloud.add_user("admin", "admin", &["admin"]);
    let project = create("projects", json!({"name": "kuryr"}));
    cloud.lock().usual_project = project.clone();
    let user = cloud.add_user("kuryr", "kuryr", &["admin"]);
    create_catalog(cloud);
    for host in ["node1", "node2.lab.test"] {
        cloud.add_host(host, Plugging::Native);
    }
    let unlimited = ["port", "network", "subnet", "security_group", "security_group_rule", "floatingip"];
    cloud.update("quotas", &project, unlimited.into_iter().map(|resource| (resource, -1)).collect());

    let subnet = |name: &str, network: &str, cidr: &str, mut fields: Value| {
        let version = if cidr.contains(':') { 6 } else { 4 };
        fields.merge(json!({"name": name, "network_id": network, "cidr": cidr, "ip_version": version}));
        fields["enable_dhcp"] = false.into();
        create("subnets", fields)
    };
    let layout =
        |gateway, start, end| json!({"gateway_ip": gateway, "allocation_pools": [{"start": start, "end": end}]});
    let pool = |name: &str, prefix: &str, length: u8| {
        create("subnetpools", json!({"name": name, "prefixes": [prefix], "default_prefixlen": length}))
    };
    let pod_network = create("networks", json!({"name": "pod-net"}));
    let service_network = create("networks", json!({"name": "service-net"}));
    let public_network = create(
        "networks",
        json!({
            "name": "public-net", "router:external": true,
            "provider:network_type": "flat", "provider:physical_network": "public",
        }),
    );
    let service_layout = layout("10.96.255.254", "10.96.128.1", "10.96.255.253");
    let service_layout_v6 = layout("fd00:96::2:1", "fd00:96::1:0", "fd00:96::1:ffff");
    let ids = Ids {
        pod_subnet: subnet("pod", &pod_network, "10.244.0.0/16", json!({})),
        pod_subnet_v6: subnet("pod-v6", &pod_network, "fd00:244::/64", json!({})),
        service_subnet: subnet("service", &service_network, "10.96.0.0/16", service_layout),
        service_subnet_v6: subnet("service-v6", &service_network, "fd00:96::/64", service_layout_v6),
        public_subnet: subnet("public", &public_network, "203.0.113.0/24", json!({})),
        router: create("routers", json!({"name": "kuryr", "external_gateway_info": {"network_id": public_network}})),
        subnet_pool: pool("namespaces", "10.128.0.0/14", 24),
        subnet_pool_v6: pool("namespaces-v6", "fd00:128::/48", 64),
        pod_security_group: create("security-groups", json!({"name": "kuryr-sg"})),
        project,
        user,
        pod_network,
        service_network,
        public_network,
    };
    for subnet in [&ids.pod_subnet, &ids.pod_subnet_v6, &ids.service_subnet, &ids.service_subnet_v6] {
        cloud.expect("PUT", &format!("routers/{}/add_router_interface", ids.router), json!({"subnet_id": subnet}));
    }
    for family in ["IPv4", "IPv6"] {
        let rule = json!({"security_group_id": ids.pod_security_group, "direction": "ingress", "ethertype": family});
        create("security-group-rules", rule);
    }
    ids
}

/// A service that the cloud lacks is there but disabled, so that a test can enable it later.
fn create_catalog(cloud: &OpenStack) {
    let options = cloud.lock().options.clone();
    for (service, name, enabled) in [
        (Service::Keystone, "keystone", true),
        (Service::Neutron, "neutron", true),
        (Service::Octavia, "octavia", !options.providers.is_empty()),
        (Service::Barbican, "barbican", options.barbican),
    ] {
        let entry = cloud.create("services", json!({"name": name, "type": service.catalog_type(), "enabled": enabled}));
        let url = cloud.lock().endpoint(service);
        let endpoint = json!({"service_id": entry.id(), "interface": "public", "region_id": "RegionOne", "url": url});
        cloud.create("endpoints", endpoint);
    }
}
