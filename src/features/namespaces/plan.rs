//! The decisions about a namespace's network, as pure functions: what to request from Neutron, which resources belong
//! to the namespace, and what prevents their deletion.

use serde_json::{Value, json};

use crate::api::Id;
use crate::api::kuryr_network::{KuryrNetwork, NetworkStatus};
use crate::api::kuryr_port::KuryrPort;
use crate::api::mark::{ClusterId, Mark, Owner};
use crate::api::namespace::Namespace;
use crate::api::neutron::{Family, NODE_DEVICE_OWNERS, Network, Port, Subnet, SubnetPool};
use crate::api::pod_network::PodNetwork;

pub fn mark(namespace: &Namespace, cluster: &str) -> Mark {
    Mark { cluster: cluster.into(), owner: Owner::Namespace(namespace.uid().into()) }
}

/// Returns the UID of the namespace for which this cluster created the network.
pub fn namespace_of(network: &Network, cluster: &str) -> Option<String> {
    match Mark::parse(&network.description).filter(|mark| mark.cluster == cluster)?.owner {
        Owner::Namespace(uid) => Some(uid),
        _ => None,
    }
}

fn name(namespace: &Namespace) -> String {
    format!("{}/{}", namespace.uid(), namespace.name())
}

/// Returns whether the network belongs to the namespace. The Python Kuryr left no mark, so an unmarked network belongs
/// to it if the KuryrNetwork names it and it has a name that the Python Kuryr would have given it.
pub fn belongs_to(network: &Network, namespace: &Namespace, kuryr_network: &KuryrNetwork, cluster: &ClusterId) -> bool {
    match Mark::parse(&network.description) {
        Some(marked) => marked == mark(namespace, cluster),
        None if cluster.is_copy => false,
        None => {
            kuryr_network.status.net_id.as_ref() == Some(&network.identity.id)
                && [name(namespace), format!("ns/{}-net", namespace.name())].contains(&network.identity.name)
        }
    }
}

pub fn new_network(namespace: &Namespace, project: Option<&Id>, cluster: &str) -> Value {
    let mut fields = json!({"name": name(namespace), "description": mark(namespace, cluster).to_string()});
    project.iter().for_each(|id| fields["project_id"] = json!(id));
    fields
}

/// Returns a create request for each subnet pool whose IP family the network does not have yet.
pub fn new_subnets(network: &Network, present: &[Subnet], pools: &[SubnetPool]) -> Vec<Value> {
    let request = |pool: &SubnetPool| {
        let family = Family::of(pool.prefixes.first()?.addr());
        present.iter().all(|subnet| Family::of(subnet.cidr.addr()) != family).then(|| {
            json!({
                "name": network.identity.name, "description": network.description, "enable_dhcp": false,
                "project_id": network.identity.project_id, "network_id": network.identity.id,
                "subnetpool_id": pool.identity.id, "ip_version": if family == Family::IPv4 { 4 } else { 6 },
            })
        })
    };
    pools.iter().filter_map(request).collect()
}

/// Chooses one subnet of each IP family for the pods, IPv4 first, and prefers the subnets that the KuryrNetwork names.
/// A duplicate that a lost reply has left stays unused, and is deleted with the network.
pub fn choose_subnets(mut present: Vec<Subnet>, kuryr_network: &KuryrNetwork) -> Vec<Subnet> {
    let is_recorded = |id: &Id| {
        kuryr_network.status.subnet_id.as_deref() == Some(id.as_str())
            || kuryr_network.status.network.iter().flat_map(|network| &network.subnets).any(|subnet| subnet.id == *id)
    };
    present.sort_by_key(|it| (Family::of(it.cidr.addr()), !is_recorded(&it.identity.id), it.identity.id.clone()));
    present.dedup_by_key(|it| Family::of(it.cidr.addr()));
    present
}

pub fn status(network: PodNetwork, router: &Id) -> NetworkStatus {
    NetworkStatus {
        net_id: Some(network.id.clone()),
        subnet_id: network.subnets.first().map(|subnet| subnet.id.to_string()),
        subnet_cidr: network.subnets.first().map(|subnet| subnet.cidr.to_string()),
        router_id: Some(router.to_string()),
        network: Some(network),
    }
}

/// Returns whether the KuryrPort's pod is on this namespace's network, or may be about to join it. A pod of another
/// namespace can have it as a further network.
pub fn may_use_network(kuryr_port: &KuryrPort, namespace: &str, network: Option<&Id>) -> bool {
    let is_undecided = kuryr_port.readable_vifs().next().is_none() && kuryr_port.metadata.namespace == namespace;
    is_undecided || kuryr_port.readable_vifs().any(|(_, vif)| Some(&vif.network.id) == network)
}

/// The kinds of port on a network that is being deleted.
#[derive(Debug, PartialEq)]
pub enum PortKind {
    /// Kuryr deletes the port.
    Ours,
    RouterInterface,
    /// A DHCP or metadata port, which Neutron deletes with the network.
    NeutronInternal,
    /// The port belongs to somebody else, and prevents the deletion.
    Foreign,
}

/// `is_inherited` means that the Python Kuryr created the network, and may have left idle ports on it.
pub fn classify_port(port: &Port, cluster: &str, is_inherited: bool) -> PortKind {
    let owner = port.device_owner.as_str();
    let has_our_owner = port.is_for_pods() || owner.is_empty() || NODE_DEVICE_OWNERS.contains(&owner);
    match port.mark() {
        // If a marked port has any other device owner, somebody else has taken it over.
        Some(mark) if mark.cluster == cluster && has_our_owner => PortKind::Ours,
        None if is_inherited && port.is_for_pods() && !port.is_active() => PortKind::Ours,
        _ if port.is_router_interface() => PortKind::RouterInterface,
        _ if matches!(owner, "network:dhcp" | "network:distributed") => PortKind::NeutronInternal,
        _ => PortKind::Foreign,
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::testing::{STORED_NETWORK, from, port};

    fn shop(uid: &str) -> Namespace {
        from(json!({"metadata": {"name": "shop", "uid": uid}}))
    }

    fn kuryr_network() -> KuryrNetwork {
        from(STORED_NETWORK.parse().unwrap())
    }

    #[test]
    fn a_network_belongs_only_to_its_namespace_despite_a_reused_name_or_a_forged_kuryr_network() {
        let belongs = |id: &str, name: &str, description: &str| {
            let network = from(json!({"id": id, "name": name, "description": description}));
            belongs_to(&network, &shop("new"), &kuryr_network(), &crate::testing::cluster("us"))
        };
        let inherited = from(json!({"id": "net", "name": "new/shop"}));
        let copy = ClusterId::new("copy", Some("us"));
        assert!(!belongs_to(&inherited, &shop("new"), &kuryr_network(), &copy));
        assert!(belongs("other", "", "kuryr cluster=us namespace=new"));
        assert!(belongs("net", "new/shop", "") && belongs("net", "ns/shop-net", "k8s"));
        assert!(!belongs("net", "new/shop", "kuryr cluster=us namespace=old"));
        assert!(!belongs("net", "new/shop", "kuryr cluster=them namespace=new"));
        assert!(!belongs("net", "a tenant's", "") && !belongs("other", "new/shop", ""));
    }

    #[test]
    fn each_family_gets_one_subnet_and_the_recorded_one_stays() {
        let subnet = |id: &str, cidr: &str| from::<Subnet>(json!({"id": id, "network_id": "net", "cidr": cidr}));
        let present = vec![subnet("a-twin", "10.128.1.0/24"), subnet("v4", "10.128.0.0/24")];
        let pools: Vec<SubnetPool> =
            from(json!([{"id": "p4", "prefixes": ["10.128.0.0/14"]}, {"id": "p6", "prefixes": ["fd00:128::/48"]}]));
        let requests = new_subnets(&from(json!({"id": "net"})), &present, &pools);
        assert_eq!(Vec::from_iter(requests.iter().map(|it| &it["subnetpool_id"])), ["p6"]);
        assert_eq!(choose_subnets(present.clone(), &kuryr_network()), present[1..]);
    }

    #[test]
    fn a_detached_kuryr_port_is_deleted_and_a_vms_port_is_not() {
        let kind_of = |owner: &str, description: &str| {
            let device_owner = owner.into();
            let description = description.into();
            let status = "DOWN".into();
            classify_port(&Port { device_owner, description, status, ..port("p") }, "us", true)
        };
        assert_eq!(
            [kind_of("", "kuryr cluster=us pod=u"), kind_of("compute:kuryr", "")],
            [PortKind::Ours, PortKind::Ours]
        );
        assert_eq!(kind_of("compute:kuryr", "kuryr cluster=them pod=u"), PortKind::Foreign);
        assert_eq!([kind_of("compute:nova", ""), kind_of("", "")], [PortKind::Foreign, PortKind::Foreign]);
        assert_eq!(kind_of("network:router_interface_distributed", ""), PortKind::RouterInterface);
        assert_eq!(kind_of("network:distributed", ""), PortKind::NeutronInternal);
        assert_eq!(kind_of("compute:nova", "kuryr cluster=us pod=u"), PortKind::Foreign);
    }

    #[test]
    fn an_unmarked_port_is_deleted_only_if_it_is_idle_on_a_python_kuryr_network() {
        let kind_of = |status: &str, is_inherited| {
            classify_port(&Port { status: status.into(), ..port("p") }, "us", is_inherited)
        };
        assert_eq!(
            [kind_of("DOWN", true), kind_of("ACTIVE", true), kind_of("DOWN", false)],
            [PortKind::Ours, PortKind::Foreign, PortKind::Foreign]
        );
    }

    #[test]
    fn any_interface_of_any_pod_counts_as_using_a_network() {
        use crate::testing::{id, kuryr_port_with, pod, vif};
        let mut kuryr_port = kuryr_port_with(&pod("u"), vif());
        let mut further = vif();
        further.network = crate::api::vif::VifNetwork { id: id("further"), ..(*further.network).clone() }.into();
        kuryr_port.set_further_vif("eth1", further, &kuryr_port.key());
        assert!(
            may_use_network(&kuryr_port, "default", Some(&vif().network.id))
                && may_use_network(&kuryr_port, "other", Some(&id("further")))
        );
        assert!(!may_use_network(&kuryr_port, "default", Some(&id("third"))));
        let waiting = KuryrPort::for_pod(&pod("u"));
        assert!(may_use_network(&waiting, "default", None) && !may_use_network(&waiting, "other", None));
    }
}
