//! The fixture for the planner's tests. Each stage of planning has its tests in a file of its own.

mod addresses;
mod annotations;
mod batches;
mod desired;
mod draining;
mod floating_ip;
mod floating_source;
mod moving_over;
mod node_members;
mod sharing;
mod steps;
mod takeover;
mod upgrade;

use serde_json::{Value, json};

use super::capabilities::Capabilities;
use super::desired::{BackendPods, DesiredLoadBalancer, Inputs, desired_load_balancer};
use crate::api::hosts::Hosts;
use crate::api::kuryr_load_balancer::KuryrLoadBalancer;
use crate::api::kuryr_node::{KuryrNode, Node};
use crate::api::mark::{Mark, Owner};
use crate::api::neutron::{Direction, Family, PortRange, Rule};
use crate::api::service::EndpointSlice;
use crate::config::{Balancers, Grants, Services};
use crate::features::policy::plan::Restrictions;
use crate::shared::floating_ip::plan::ExternalNetwork;
use crate::shared::load_balancer::plan::provider::choose_provider;
use crate::testing;
use crate::testing::{STORED_NODE, from, id, located};

/// The Service `shop/web` on 10.96.0.7, port 80, in a cluster with one connected node, 192.0.2.11.
#[derive(Clone, Debug)]
struct Case {
    provider: &'static str,
    minor_version: u32,
    service: Value,
    slices: Vec<Value>,
    settings: Services,
    grants: Grants,
    /// The nodes on which the namespace has `hostNetwork` pods.
    own_nodes: Vec<&'static str>,
    floating_ips_outside: Vec<std::net::IpAddr>,
    restrictions: Restrictions,
    backends: BackendPods,
    nodes: Vec<(Node, KuryrNode)>,
    kuryr_lb: Option<KuryrLoadBalancer>,
    open_pod_ports: Vec<PortRange>,
}

fn mark() -> Mark {
    Mark { cluster: "here".into(), owner: Owner::Service("uid".into()) }
}

fn external() -> ExternalNetwork {
    ExternalNetwork { network: id("public"), subnets: Vec::new() }
}

fn node1() -> (Node, KuryrNode) {
    let status = json!({"addresses": [{"address": "192.0.2.11"}], "conditions": [{"type": "Ready", "status": "True"}]});
    (from(json!({"metadata": {"name": "node1"}, "status": status})), from(STORED_NODE.parse().unwrap()))
}

fn on(provider: &'static str) -> Case {
    let activation_timeout = std::time::Duration::from_secs(120);
    let balancers = Balancers {
        for_all_services: true,
        provider: located(None),
        algorithm: located(None),
        members_on_own_subnet: false,
        client_timeout: None,
        member_timeout: None,
        nodes_as_members: true,
        require_class: false,
        cloud_provider_cluster: None,
        activation_timeout,
    };
    let settings = Services {
        enabled: true,
        subnets: located(Vec::new()),
        external_network: located(None),
        external_subnet: located(None),
        connect_nodes: true,
        balancers,
        ..testing::controller_settings().services
    };
    let service = json!({
        "metadata": {"namespace": "shop", "name": "web", "uid": "uid"},
        "spec": {"type": "ClusterIP", "clusterIPs": ["10.96.0.7"], "ports": [{"port": 80}]},
    });
    Case {
        provider,
        minor_version: 28,
        service,
        slices: Vec::new(),
        settings,
        grants: Grants::default(),
        own_nodes: Vec::new(),
        floating_ips_outside: Vec::new(),
        restrictions: Restrictions::default(),
        backends: BackendPods::default(),
        nodes: vec![node1()],
        kuryr_lb: None,
        open_pod_ports: PortRange::open_to_all(&[Rule::any(Direction::Ingress, Family::IPv4)]),
    }
}

/// The node `nodeN`, which can be a member at 10.244.N.12. `fields` are added to its Node.
fn member_node(number: u8, mut fields: Value) -> (Node, KuryrNode) {
    let name = format!("node{number}");
    let mut stored: Value = STORED_NODE.parse().unwrap();
    stored["spec"]["uplink"]["subnets"][0]["address"] = json!(format!("10.244.{number}.11"));
    stored["spec"]["uplink"]["subnets"][0]["forwardingAddress"] = json!(format!("10.244.{number}.12"));
    stored["metadata"]["name"] = json!(name);
    stored["spec"]["uplink"]["anySource"] = json!(true);
    stored["spec"]["uplink"]["nodePorts"] =
        json!([{"family": "IPv4", "protocol": "TCP", "first": 30000, "last": 32767}]);
    stored["status"]["services"] = json!({"loadBalancers": true});
    fields["metadata"]["name"] = json!(name);
    if fields["status"].is_null() {
        fields["status"] = json!({"conditions": [{"type": "Ready", "status": "True"}]});
    }
    (from(fields), from(stored))
}

/// A Service of type LoadBalancer with the NodePort 30080, in a cluster whose three nodes can be members.
fn published(provider: &'static str) -> Case {
    let spec = json!({"type": "LoadBalancer", "selector": {"app": "web"}, "ports": [{"port": 80, "nodePort": 30080}]});
    on(provider).spec(spec).with(|it| it.nodes = (1..=3).map(|number| member_node(number, json!({}))).collect())
}

impl Case {
    /// Adds a ready pod on each of these nodes.
    fn pods_on(mut self, nodes: &[u8]) -> Self {
        let pod = |node: &u8| json!({"addresses": [format!("10.244.100.{node}")], "nodeName": format!("node{node}")});
        let endpoints = Vec::from_iter(nodes.iter().map(pod));
        self.slices.push(json!({"metadata": {}, "ports": [{"port": 8080}], "endpoints": endpoints}));
        self
    }

    /// Adds an annotation of cloud-provider-openstack.
    fn asking(self, name: &str, value: &str) -> Self {
        self.annotated(&format!("{}{name}", super::annotations::PREFIX), value)
    }

    fn spec(mut self, fields: Value) -> Self {
        self.service["spec"].as_object_mut().unwrap().extend(fields.as_object().unwrap().clone());
        self
    }

    fn annotated(mut self, key: &str, value: &str) -> Self {
        self.service["metadata"]["annotations"][key] = value.into();
        self
    }

    fn slice(mut self, ports: Value, addresses: &[&str], conditions: Value) -> Self {
        let endpoints: Vec<_> =
            addresses.iter().map(|it| json!({"addresses": [it], "conditions": conditions})).collect();
        self.slices.push(json!({"metadata": {}, "ports": ports, "endpoints": endpoints}));
        self
    }

    fn ready(self, addresses: &[&str]) -> Self {
        self.slice(json!([{"port": 8080}]), addresses, json!({}))
    }

    fn with(mut self, change: impl FnOnce(&mut Self)) -> Self {
        change(&mut self);
        self
    }

    fn plan(&self) -> DesiredLoadBalancer {
        let offered = [self.provider.to_owned()];
        let (provider, _) = choose_provider(&self.settings.balancers, &offered, Some(self.minor_version)).unwrap();
        let subnets = [("service", "10.96.0.0/16"), ("service-v6", "fd00:96::/64")];
        let subnets = subnets.map(|(name, cidr)| (id(name), cidr.parse().unwrap())).into();
        let slices: Vec<EndpointSlice> = self.slices.iter().cloned().map(from).collect();
        let network = testing::network();
        desired_load_balancer(&Inputs {
            service: &from(self.service.clone()),
            slices: &Vec::from_iter(&slices),
            settings: &self.settings,
            grants: &self.grants,
            own_nodes: &self.own_nodes.iter().copied().collect(),
            api_servers: &[[192, 0, 2, 10].into()],
            floating_ips_outside: &self.floating_ips_outside,
            capabilities: &Capabilities {
                provider,
                subnets,
                open_pod_ports: self.open_pod_ports.clone(),
                external: Ok(external()),
            },
            project: network.project.as_ref(),
            pod_ranges: &Vec::from_iter(network.subnets.iter().map(|subnet| subnet.cidr)),
            pod_subnets: &network.subnets,
            kuryr_lb: self.kuryr_lb.as_ref(),
            backends: &self.backends,
            restrictions: &self.restrictions,
            hosts: &Hosts::new(self.nodes.iter().map(|(node, kuryr_node)| (node, Some(kuryr_node)))),
            tags: &[],
        })
    }

    fn notices(&self) -> String {
        self.plan().notices.iter().map(|(reason, text)| format!("{reason}: {text}\n")).collect()
    }

    /// Returns one string for each listener, with its members.
    fn members(&self) -> Vec<String> {
        let listeners = self.plan().listeners.into_iter();
        listeners.map(|it| Vec::from_iter(it.members.keys().map(ToString::to_string)).join(" ")).collect()
    }
}
