//! Decisions for nested nodes: which Neutron port is the node's, and which subports and allowed address pairs it should
//! have.

use std::collections::HashSet;
use std::net::IpAddr;

use crate::api::findings::{Finding, Verdict, listed};
use crate::api::kuryr_node::{Nesting, Node};
use crate::api::kuryr_port::KuryrPort;
use crate::api::neutron::{AddressPair, Port, Subport, TrunkDetails};
use crate::api::plug::{DRIVER_LABEL, Driver, Parent, Plug, UnsupportedDriver, VLAN_IDS};
use crate::api::{Id, Mac};
use crate::config::Drivers;

#[derive(Clone, Debug, PartialEq, thiserror::Error)]
#[error("Node {node} has the label {DRIVER_LABEL}={label}: {why}.")]
pub struct Mislabelled {
    node: String,
    label: String,
    why: UnsupportedDriver,
}

pub fn driver_of(node: &Node, settings: &Drivers) -> Result<Driver, Mislabelled> {
    match node.driver_label.as_ref().filter(|_| settings.by_label) {
        Some(label) => label.parse().map_err(|why| Mislabelled { node: node.key().name, label: label.clone(), why }),
        None => Ok(settings.default),
    }
}

/// Returns the findings of `kuryrctl doctor` about driver labels that are invalid or have no effect.
pub fn label_findings(nodes: &[Node], settings: &Drivers) -> Vec<Finding> {
    let wrong =
        nodes.iter().filter_map(|node| driver_of(node, settings).err()).map(|it| Verdict::Failed.on("Nodes", it));
    let is_ignored = |node: &&Node| {
        !settings.by_label && node.driver_label.as_ref().is_some_and(|label| label.parse() != Ok(settings.default))
    };
    let ignored = listed(nodes.iter().filter(is_ignored).map(Node::key));
    let advice =
        format!("The label {DRIVER_LABEL} on {ignored} has no effect. Set [kubernetes] vif_pool_driver = multi_pool.");
    wrong.chain((!ignored.is_empty()).then(|| Verdict::Warning.on("Nodes", advice))).collect()
}

/// Where to search for a node's port. The search must be limited, because networks can overlap and a node can report
/// any address.
pub enum SearchScope<'a> {
    Subnets(&'a [Id]),
    /// With `None`, all projects are searched.
    Project(Option<&'a Id>),
}

/// Picks the node's parent port from `ports`, which each have one of the node's addresses or belong to its server. The
/// addresses are tried in the order in which the Node lists them.
pub fn nesting(driver: Driver, node: &Node, ports: &[Port], scope: &SearchScope<'_>) -> Nesting {
    let has = |port: &Port, address: Option<IpAddr>| {
        port.fixed_ips.iter().filter(|ip| address.is_none_or(|it| ip.ip_address == it)).any(|ip| match scope {
            SearchScope::Subnets(subnets) => subnets.contains(&ip.subnet_id),
            SearchScope::Project(project) => project.is_none_or(|id| id.as_str() == port.project_id),
        })
    };
    // Neutron's own ports are excluded, because a floating IP has a port too.
    let is_vm_port = |port: &&Port| !port.device_owner.starts_with("network:") && !port.is_for_pods();
    let holders = |address| Vec::from_iter(ports.iter().filter(is_vm_port).filter(|port| has(port, address)));
    // The server comes first, because the clusters in one project often have the same range for their VMs.
    let is_of_its_server = |port: &&Port| node.server.as_ref().is_some_and(|id| id.as_str() == port.device_id);
    let of_server = |address| Vec::from_iter(holders(address).into_iter().filter(is_of_its_server));
    let each_address = || node.addresses.iter().copied().map(Some);
    let mut candidates = each_address().chain([None]).map(of_server).chain(each_address().map(holders));
    let found = candidates.find(|holders| !holders.is_empty()).unwrap_or_default();

    let name = node.key().name;
    let addresses = listed(&node.addresses);
    let remedy = "Name the subnet of the nodes' VMs in [pod_vif_nested] worker_nodes_subnets";
    let (port, error) = match (&found[..], scope) {
        ([port], _) => (Some(port), None),
        ([], _) if node.addresses.is_empty() => {
            (None, Some(format!("Node {name} has no address yet. Check kubelet there.")))
        }
        ([], within) => {
            let place = if matches!(within, SearchScope::Subnets(_)) {
                "on worker_nodes_subnets"
            } else {
                "in the pods' project"
            };
            (
                None,
                Some(format!(
                    "No port {place} has an address of node {name} ({addresses}), whose driver is {driver}. \
                     {remedy} or, if it is no VM, correct its driver."
                )),
            )
        }
        (several, _) => {
            let ids = listed(several.iter().map(|port| &port.id));
            (None, Some(format!("The ports {ids} all have an address of node {name}. {remedy}.")))
        }
    };
    let parent =
        port.map(|port| Parent { port: port.id.clone(), mac: port.mac_address, network: port.network_id.clone() });
    Nesting { driver, parent, error }
}

/// Gives the lowest free VLAN ids to the ports that are not on the trunk yet. Returns `None` if too few are free.
///
/// The trunk itself is the only place that says which ids are taken, so no failure can leak one.
pub fn new_subports(trunk: &TrunkDetails, ports: &[&Id]) -> Option<Vec<Subport>> {
    let taken: HashSet<_> = trunk.sub_ports.iter().map(|subport| subport.segmentation_id).collect();
    let mut free = VLAN_IDS.filter(|id| !taken.contains(id));
    let missing = ports.iter().filter(|port| trunk.vlan_of(port).is_none());
    missing.map(|&port| Some(Subport { port_id: port.clone(), segmentation_id: free.next()? })).collect()
}

/// Converts the MAC address of a port to that of its macvlan, or back, for example between `fa:` and `fe:`. If both
/// were the same, OVN would not know whether to deliver to the parent or to the port, which is not plugged anywhere.
pub fn counterpart_mac(mut mac: Mac) -> Mac {
    mac.0[0] ^= 0x04;
    mac
}

/// Returns the allowed address pairs that let a parent send from the port's addresses with this MAC address.
pub fn pairs_for(port: &Port, mac: Mac) -> impl Iterator<Item = AddressPair> {
    port.addresses().map(move |address| AddressPair { ip_address: address.to_string(), mac_address: Some(mac) })
}

fn address_of(pair: &AddressPair) -> Option<IpAddr> {
    pair.ip_address.parse().ok()
}

/// Returns the parent's pairs with `wanted` added. An address belongs to only one port, so an older pair for the same
/// address is stale and is dropped.
pub fn with_pairs(parent: &Port, wanted: &[AddressPair]) -> Vec<AddressPair> {
    let is_replaced =
        |old: &AddressPair| !wanted.contains(old) && wanted.iter().any(|new| address_of(new) == address_of(old));
    let kept = parent.allowed_address_pairs.iter().filter(|old| !is_replaced(old));
    kept.chain(wanted.iter().filter(|new| !parent.allowed_address_pairs.contains(new))).cloned().collect()
}

/// Returns the MAC addresses that the macvlans of these pods were given.
pub fn macvlan_macs<'a>(kuryr_ports: impl Iterator<Item = &'a KuryrPort>, parent: &Parent) -> Vec<Mac> {
    let vifs = kuryr_ports.flat_map(KuryrPort::readable_vifs).map(|(_, vif)| vif);
    vifs.filter(|vif| vif.plug == (Plug::Macvlan {}) && vif.mac != parent.mac).map(|vif| vif.mac).collect()
}

/// Returns the parent's pairs that have another MAC address than its own, each as its address and that MAC address.
pub fn pairs_with_other_macs(parent: &Port) -> impl Iterator<Item = (IpAddr, Mac)> {
    let pairs = parent.allowed_address_pairs.iter().filter_map(|pair| address_of(pair).zip(pair.mac_address));
    pairs.filter(|(_, mac)| *mac != parent.mac_address)
}

/// Returns the MAC addresses that a macvlan on this port may have. The Python Kuryr used the port's own.
pub fn macs_of_macvlan(port: &Port) -> Vec<Mac> {
    if port.is_for_pods() { vec![port.mac_address, counterpart_mac(port.mac_address)] } else { Vec::new() }
}

/// Returns the parent's pairs, with its own MAC address in place of those in `ours`.
pub fn with_shared_mac(parent: &Port, ours: &[Mac]) -> Vec<AddressPair> {
    let shared = |(address, _): (IpAddr, Mac)| AddressPair {
        ip_address: address.to_string(),
        mac_address: Some(parent.mac_address),
    };
    let changed = pairs_with_other_macs(parent).filter(|(_, mac)| ours.contains(mac));
    with_pairs(parent, &Vec::from_iter(changed.map(shared)))
}

/// Returns the parent's pairs without those of `ports`. Ports on other networks are ignored, because the same address
/// on the parent's network belongs to somebody else.
pub fn without_pairs(parent: &Port, ports: &[&Port]) -> Vec<AddressPair> {
    let on_same_network = ports.iter().filter(|port| port.network_id == parent.network_id);
    let leaving: HashSet<_> = on_same_network.flat_map(|port| port.addresses()).collect();
    let stays = |pair: &&AddressPair| address_of(pair).is_none_or(|address| !leaving.contains(&address));
    parent.allowed_address_pairs.iter().filter(stays).cloned().collect()
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;
    use serde_json::{Value, json};

    use super::*;
    use crate::testing::{controller_settings, from, id, port, seeded};

    fn node(labels: Value) -> Node {
        let addresses = json!([{"address": "10.244.0.5"}, {"address": "203.0.113.9"}]);
        from(json!({"metadata": {"name": "vm", "labels": labels}, "status": {"addresses": addresses}}))
    }

    fn vm_port(name: &str, project: &str) -> Port {
        Port { device_owner: "compute:nova".into(), project_id: project.into(), ..port(name) }
    }

    fn trunk(ids: impl IntoIterator<Item = u16>) -> TrunkDetails {
        let subport = |vlan| Subport { port_id: id(&format!("on-{vlan}")), segmentation_id: vlan };
        TrunkDetails { trunk_id: id("trunk"), sub_ports: ids.into_iter().map(subport).collect() }
    }

    #[test]
    fn a_label_counts_only_with_multi_pool() {
        let mut settings = controller_settings().drivers;
        let labelled = node(json!({"pod_vif": "nested-vlan"}));
        assert_eq!(driver_of(&labelled, &settings), Ok(Driver::NeutronVif));
        assert!(label_findings(std::slice::from_ref(&labelled), &settings)[0].detail.contains("on vm has no effect"));
        settings.by_label = true;
        assert!(label_findings(std::slice::from_ref(&labelled), &settings).is_empty());
        assert_eq!(driver_of(&labelled, &settings), Ok(Driver::NestedVlan));
        assert_eq!(driver_of(&node(json!({})), &settings), Ok(Driver::NeutronVif));
        let refusal = driver_of(&node(json!({"pod_vif": "sriov"})), &settings).unwrap_err().to_string();
        assert!(refusal.starts_with("Node vm has the label pod_vif=sriov: sriov is not supported"), "{refusal}");
    }

    #[test]
    fn the_parent_is_the_one_port_with_the_nodes_address_where_it_may_be() {
        let ports = [vm_port("a", "theirs"), vm_port("b", "ours"), port("a-pods")];
        let ours = id("ours");
        let find = |driver, scope: SearchScope<'_>| nesting(driver, &node(json!({})), &ports, &scope);
        let found = find(Driver::NestedMacvlan, SearchScope::Project(Some(&ours)));
        assert_eq!(found.usable_parent().map(|parent| parent.port.as_str()), Ok("b"));
        let error = |driver, scope: SearchScope<'_>| find(driver, scope).usable_parent().unwrap_err().to_owned();
        assert!(error(Driver::NestedMacvlan, SearchScope::Subnets(&[id("v4")])).starts_with("The ports a, b all"));
        assert!(error(Driver::NestedMacvlan, SearchScope::Subnets(&[id("v6")])).starts_with("No port on worker"));
    }

    #[test]
    fn the_nodes_provider_id_decides_between_ports_with_the_same_address() {
        let ports = ["a", "b"].map(|name| Port { device_id: format!("server-{name}"), ..vm_port(name, "ours") });
        let status = json!({"addresses": [{"address": "10.244.0.5"}]});
        for (provider_id, parent) in
            [("openstack:///server-b", Some("b")), ("openstack://one/server-a", Some("a")), ("aws:///server-b", None)]
        {
            let node = from(json!({"metadata": {}, "spec": {"providerID": provider_id}, "status": status}));
            let found = nesting(Driver::NestedVlan, &node, &ports, &SearchScope::Project(None));
            assert_eq!(found.parent.as_ref().map(|it| it.port.as_str()), parent, "{provider_id}");
        }
    }

    #[test]
    fn a_trunk_that_lacks_room_for_all_gets_none() {
        let full = trunk(2..=4094);
        let a = id("a");
        let b = id("b");
        assert_eq!(new_subports(&full, &[&a]), Some(vec![Subport { port_id: a.clone(), segmentation_id: 1 }]));
        assert_eq!(new_subports(&full, &[&a, &b]), None);
    }

    #[test]
    fn address_pairs_that_others_added_are_kept() {
        let pod = port("pod");
        let mut parent = vm_port("vm", "ours");
        let others: Vec<AddressPair> = from(json!([{"ip_address": "10.0.0.0/8"}, {"ip_address": "10.244.0.6"}]));
        let stale = AddressPair { ip_address: "10.244.0.5".into(), mac_address: Some(Mac([2; 6])) };
        parent.allowed_address_pairs = [&others[..], &[stale]].concat();
        let ours = Vec::from_iter(pairs_for(&pod, pod.mac_address));
        parent.allowed_address_pairs = with_pairs(&parent, &ours);
        assert_eq!(parent.allowed_address_pairs, [&others[..], &ours].concat());
        assert_eq!(with_pairs(&parent, &ours), parent.allowed_address_pairs);
        assert_eq!(without_pairs(&parent, &[&pod]), others);
        let elsewhere = Port { network_id: id("other"), ..pod };
        assert_eq!(without_pairs(&parent, &[&elsewhere]), parent.allowed_address_pairs);
    }

    proptest! {
        #![proptest_config(seeded())]

        #[test]
        fn no_vlan_id_is_doubled_or_skipped(
            taken in prop::collection::btree_set(1u16..40, 0..30), count in 0usize..20
        ) {
            let trunk = trunk(taken.clone());
            let fresh = Vec::from_iter((0..count).map(|n| id(&format!("new-{n}"))));
            let ports = Vec::from_iter(fresh.iter().chain(trunk.sub_ports.iter().map(|it| &it.port_id)));
            let given = Vec::from_iter(new_subports(&trunk, &ports).unwrap().iter().map(|it| it.segmentation_id));
            prop_assert_eq!(given, Vec::from_iter((1..).filter(|id| !taken.contains(id)).take(count)));
        }
    }
}
