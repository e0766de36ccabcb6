//! Gives a Service its cluster IPs and node ports.

use std::net::{IpAddr, Ipv4Addr, Ipv6Addr};
use std::ops::RangeInclusive;

use ipnet::IpNet;
use serde_json::{Value, json};

use super::json::{items, items_mut, remove, set_default, text};
use super::server::Server;

pub const IPV4_RANGE: &str = "10.96.0.0/17";
pub const IPV6_RANGE: &str = "fd00:96::/112";
/// The real server, too, leaves the lowest addresses and ports to Services that ask for a particular one.
const FIRST_DYNAMIC_OFFSET: u64 = 257;
const FIRST_DYNAMIC_NODE_PORT: u64 = 30086;
const NODE_PORTS: RangeInclusive<u64> = 30000..=32767;

impl Server {
    /// What an update leaves out stays as it was allocated.
    pub fn complete_service(&mut self, service: &mut Value, old: Option<&Value>) -> Result<(), String> {
        let old_spec = old.map_or(&Value::Null, |old| &old["spec"]);
        let services = self.store.objects(&self.catalog.known("services"));
        let others = Vec::from_iter(services.filter(|it| service["metadata"]["uid"] != it.uid()).cloned());
        let others = Vec::from_iter(others.iter().map(|other| &other.value["spec"]));
        let spec = &mut service["spec"];
        if spec["type"] == "ExternalName" {
            for field in ["clusterIP", "clusterIPs", "ipFamilies", "ipFamilyPolicy"] {
                remove(spec, field);
            }
        } else {
            self.assign_cluster_ips(spec, old_spec, &others)?;
        }
        self.assign_node_ports(spec, old_spec, &others)
    }

    fn assign_cluster_ips(&mut self, spec: &mut Value, old: &Value, others: &[&Value]) -> Result<(), String> {
        for field in ["clusterIP", "clusterIPs", "ipFamilies", "ipFamilyPolicy"] {
            set_default(spec, field, old[field].clone());
        }
        let mut addresses = items(&spec["clusterIPs"]).to_vec();
        if !text(&spec["clusterIP"]).is_empty() && addresses.first() != Some(&spec["clusterIP"]) {
            addresses = vec![spec["clusterIP"].clone()];
        }
        if old.get("clusterIP").is_some_and(|had| addresses.first() != Some(had)) {
            return Err("spec.clusterIPs[0]: Invalid value: may not change once set".into());
        }
        let is_headless = addresses.first().is_some_and(|first| first == "None");
        let has_no_selector = is_headless && spec.get("selector").is_none();
        set_default(spec, "ipFamilyPolicy", if has_no_selector { "RequireDualStack" } else { "SingleStack" });

        let is_ipv6_first =
            spec["ipFamilies"][0] == "IPv6" || addresses.first().is_some_and(|it| text(it).contains(':'));
        let mut families = if is_ipv6_first { vec!["IPv6", "IPv4"] } else { vec!["IPv4", "IPv6"] };
        families.truncate(if spec["ipFamilyPolicy"] == "SingleStack" { 1 } else { 2 });
        addresses.truncate(families.len());
        if !is_headless {
            let is_free = |address: &Value| others.iter().all(|other| !items(&other["clusterIPs"]).contains(address));
            for address in addresses.iter().filter(|address| !items(&old["clusterIPs"]).contains(address)) {
                let refusal =
                    |cause| format!("spec.clusterIPs: Invalid value: failed to allocate IP {}: {cause}", text(address));
                if !self.is_in_service_range(text(address)) {
                    return Err(refusal("the provided network does not match the current range"));
                }
                if !is_free(address) {
                    return Err(refusal("provided IP is already allocated"));
                }
            }
            for family in &families[addresses.len()..] {
                addresses.extend(std::iter::repeat_with(|| self.next_address(family)).find(is_free));
            }
        }
        spec["clusterIP"] = addresses[0].clone();
        spec["clusterIPs"] = addresses.into();
        spec["ipFamilies"] = json!(families);
        Ok(())
    }

    /// A test may delete the ServiceCIDRs to imitate an older cluster, and the two usual ranges still hold then.
    fn is_in_service_range(&self, address: &str) -> bool {
        let published = self.store.objects(&self.catalog.known("servicecidrs"));
        let ranges =
            published.flat_map(|it| items(&it.value["spec"]["cidrs"])).map(text).chain([IPV4_RANGE, IPV6_RANGE]);
        let mut ranges = ranges.filter_map(|range| range.parse::<IpNet>().ok());
        address.parse::<IpAddr>().is_ok_and(|address| ranges.any(|range| range.contains(&address)))
    }

    /// The real server draws at random, so it hardly ever hands out an address that has just been given back.
    fn next_address(&mut self, family: &str) -> Value {
        let range: IpNet = if family == "IPv6" { IPV6_RANGE } else { IPV4_RANGE }.parse().expect("the range is valid");
        let size = 1 << (range.max_prefix_len() - range.prefix_len());
        let offset = FIRST_DYNAMIC_OFFSET + self.next_serial() % (size - 1 - FIRST_DYNAMIC_OFFSET);
        match range.network() {
            IpAddr::V4(first) => Ipv4Addr::from_bits(first.to_bits() + offset as u32).to_string().into(),
            IpAddr::V6(first) => Ipv6Addr::from_bits(first.to_bits() + u128::from(offset)).to_string().into(),
        }
    }

    fn assign_node_ports(&mut self, spec: &mut Value, old: &Value, others: &[&Value]) -> Result<(), String> {
        let mut taken = Vec::from_iter(others.iter().copied().flat_map(node_ports));
        if let Some(port) = node_ports(spec).find(|port| taken.contains(port) || !NODE_PORTS.contains(port)) {
            return Err(format!(
                "spec.ports: Invalid value: {port}: provided port is already allocated or out of range"
            ));
        }
        taken.extend(node_ports(spec));
        let mut allocate = || loop {
            let port = FIRST_DYNAMIC_NODE_PORT + self.next_serial() % (NODE_PORTS.end() - FIRST_DYNAMIC_NODE_PORT);
            if !taken.contains(&port) {
                break Value::from(port);
            }
        };
        let is_load_balancer = spec["type"] == "LoadBalancer";
        let may_have_ports = is_load_balancer || spec["type"] == "NodePort";
        let needs_ports = spec["allocateLoadBalancerNodePorts"] != false;
        for port in items_mut(spec, "ports") {
            if !may_have_ports {
                remove(port, "nodePort");
            } else if needs_ports && port.get("nodePort").is_none() {
                let before = items(&old["ports"]).iter().find(|it| it["name"] == port["name"]);
                port["nodePort"] = before.and_then(|it| it.get("nodePort")).cloned().unwrap_or_else(&mut allocate);
            }
        }
        if !is_load_balancer || spec["externalTrafficPolicy"] != "Local" {
            remove(spec, "healthCheckNodePort");
        } else if spec.get("healthCheckNodePort").is_none() {
            spec["healthCheckNodePort"] = old.get("healthCheckNodePort").cloned().unwrap_or_else(allocate);
        }
        Ok(())
    }
}

fn node_ports(spec: &Value) -> impl Iterator<Item = u64> {
    let ports = items(&spec["ports"]).iter().map(|port| &port["nodePort"]);
    ports.chain([&spec["healthCheckNodePort"]]).filter_map(Value::as_u64)
}
