//! A namespace's own network: what to ask for, what is ours, and what keeps it from going.

use serde_json::{Value, json};

use crate::api::Id;
use crate::api::kuryr_network::{KuryrNetwork, NetworkStatus};
use crate::api::kuryr_port::KuryrPort;
use crate::api::mark::{ClusterId, Mark, Owner};
use crate::api::namespace::Namespace;
use crate::api::neutron::{Family, NODE_DEVICE_OWNER, Network, POD_DEVICE_OWNER, Port, Subnet, SubnetPool};
use crate::api::pod_network::PodNetwork;

pub fn mark(namespace: &Namespace, cluster: &str) -> Mark {
    Mark { cluster: cluster.into(), owner: Owner::Namespace(namespace.uid().into()) }
}

/// The UID of the namespace for which this cluster made the network.
pub fn namespace_of(network: &Network, cluster: &str) -> Option<String> {
    match Mark::parse(&network.description).filter(|mark| mark.cluster == cluster)?.owner {
        Owner::Namespace(uid) => Some(uid),
        _ => None,
    }
}

fn name(namespace: &Namespace) -> String {
    format!("{}/{}", namespace.uid(), namespace.name())
}

/// The Python Kuryr left no mark, so an unmarked network goes with a record that names it, if it has that Kuryr's name.
pub fn goes_with(network: &Network, namespace: &Namespace, record: &KuryrNetwork, cluster: &ClusterId) -> bool {
    match Mark::parse(&network.description) {
        Some(marked) => marked == mark(namespace, cluster),
        None if cluster.is_copy => false,
        None => {
            record.status.net_id.as_ref() == Some(&network.identity.id)
                && [name(namespace), format!("ns/{}-net", namespace.name())].contains(&network.identity.name)
        }
    }
}

pub fn new_network(namespace: &Namespace, project: Option<&Id>, cluster: &str) -> Value {
    let mut fields = json!({"name": name(namespace), "description": mark(namespace, cluster).to_string()});
    project.iter().for_each(|id| fields["project_id"] = json!(id));
    fields
}

/// For each of the pools of whose family the network has no subnet yet.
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

/// The one of each family that pods use, IPv4 first: that of the record, if it is still there. Any other, which a
/// lost reply can leave, goes with the network.
pub fn choose_subnets(mut present: Vec<Subnet>, record: &KuryrNetwork) -> Vec<Subnet> {
    let is_recorded = |id: &Id| {
        record.status.subnet_id.as_deref() == Some(id.as_str())
            || record.status.network.iter().flat_map(|network| &network.subnets).any(|subnet| subnet.id == *id)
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

/// Whether the record's pod is on the network of this namespace, or may be about to be. A pod of another namespace can
/// have it as a further network.
pub fn keeps_network(record: &KuryrPort, namespace: &str, network: Option<&Id>) -> bool {
    let is_undecided =
        record.readable_vifs().next().is_none() && record.metadata.namespace.as_deref() == Some(namespace);
    is_undecided || record.readable_vifs().any(|(_, vif)| Some(&vif.network.id) == network)
}

/// What is to become of a port on a network that is to go.
#[derive(Debug, PartialEq)]
pub enum Tenant {
    Ours,
    RouterInterface,
    /// DHCP and metadata. It goes with the network.
    Neutrons,
    Foreign,
}

/// `is_inherited`: the Python Kuryr made the network, and may have left idle ports on it.
pub fn tenant(port: &Port, cluster: &str, is_inherited: bool) -> Tenant {
    let owner = port.device_owner.as_str();
    match port.mark() {
        // With any other owner, somebody has taken the port.
        Some(mark) if mark.cluster == cluster && (port.is_for_pods() || ["", NODE_DEVICE_OWNER].contains(&owner)) => {
            Tenant::Ours
        }
        None if is_inherited && owner == POD_DEVICE_OWNER && !port.is_active() => Tenant::Ours,
        _ if port.is_router_interface() => Tenant::RouterInterface,
        _ if matches!(owner, "network:dhcp" | "network:distributed") => Tenant::Neutrons,
        _ => Tenant::Foreign,
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::testing::{STORED_NETWORK, from, port};

    fn shop(uid: &str) -> Namespace {
        from(json!({"metadata": {"name": "shop", "uid": uid}}))
    }

    fn record() -> KuryrNetwork {
        from(STORED_NETWORK.parse().unwrap())
    }

    #[test]
    fn a_network_goes_with_its_namespace_and_never_with_a_namesake_or_a_forged_record() {
        let goes = |id: &str, name: &str, description: &str| {
            let network = from(json!({"id": id, "name": name, "description": description}));
            goes_with(&network, &shop("new"), &record(), &crate::testing::cluster("us"))
        };
        let inherited = from(json!({"id": "net", "name": "new/shop"}));
        let copy = ClusterId::new("copy", Some("us"));
        assert!(!goes_with(&inherited, &shop("new"), &record(), &copy));
        assert!(goes("other", "", "kuryr cluster=us namespace=new"));
        assert!(goes("net", "new/shop", "") && goes("net", "ns/shop-net", "k8s"));
        assert!(!goes("net", "new/shop", "kuryr cluster=us namespace=old"));
        assert!(!goes("net", "new/shop", "kuryr cluster=them namespace=new"));
        assert!(!goes("net", "a tenant's", "") && !goes("other", "new/shop", ""));
    }

    #[test]
    fn each_family_gets_one_subnet_and_the_recorded_one_stays() {
        let subnet = |id: &str, cidr: &str| from::<Subnet>(json!({"id": id, "network_id": "net", "cidr": cidr}));
        let present = vec![subnet("a-twin", "10.128.1.0/24"), subnet("v4", "10.128.0.0/24")];
        let pools: Vec<SubnetPool> =
            from(json!([{"id": "p4", "prefixes": ["10.128.0.0/14"]}, {"id": "p6", "prefixes": ["fd00:128::/48"]}]));
        let requests = new_subnets(&from(json!({"id": "net"})), &present, &pools);
        assert_eq!(Vec::from_iter(requests.iter().map(|it| &it["subnetpool_id"])), ["p6"]);
        assert_eq!(choose_subnets(present.clone(), &record()), present[1..]);
    }

    #[test]
    fn a_detached_port_of_ours_goes_and_a_vm_stays() {
        let judge = |owner: &str, description: &str| {
            let device_owner = owner.into();
            let description = description.into();
            let status = "DOWN".into();
            tenant(&Port { device_owner, description, status, ..port("p") }, "us", true)
        };
        assert_eq!([judge("", "kuryr cluster=us pod=u"), judge("compute:kuryr", "")], [Tenant::Ours, Tenant::Ours]);
        assert_eq!(judge("compute:kuryr", "kuryr cluster=them pod=u"), Tenant::Foreign);
        assert_eq!([judge("compute:nova", ""), judge("", "")], [Tenant::Foreign, Tenant::Foreign]);
        assert_eq!(judge("network:router_interface_distributed", ""), Tenant::RouterInterface);
        assert_eq!(judge("network:distributed", ""), Tenant::Neutrons);
        assert_eq!(judge("compute:nova", "kuryr cluster=us pod=u"), Tenant::Foreign);
    }

    #[test]
    fn an_unmarked_port_goes_only_if_it_is_idle_on_a_network_of_the_python_kuryrs() {
        let judge =
            |status: &str, is_inherited| tenant(&Port { status: status.into(), ..port("p") }, "us", is_inherited);
        assert_eq!(
            [judge("DOWN", true), judge("ACTIVE", true), judge("DOWN", false)],
            [Tenant::Ours, Tenant::Foreign, Tenant::Foreign]
        );
    }

    #[test]
    fn any_interface_of_any_pod_keeps_a_network() {
        use crate::testing::{id, pod, record_with, vif};
        let mut record = record_with(&pod("u"), vif());
        let mut further = vif();
        further.network.id = id("further");
        record.set_further_vif("eth1", further, &record.key());
        assert!(
            keeps_network(&record, "default", Some(&vif().network.id))
                && keeps_network(&record, "other", Some(&id("further")))
        );
        assert!(!keeps_network(&record, "default", Some(&id("third"))));
        let waiting = KuryrPort::for_pod(&pod("u"));
        assert!(keeps_network(&waiting, "default", None) && !keeps_network(&waiting, "other", None));
    }
}
