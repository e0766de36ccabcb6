//! Parses and validates the further networks that a pod's annotation and its NetworkAttachmentDefinitions ask for.
//! Tenants write both, so neither is trusted.

use std::net::IpAddr;

use ipnet::IpNet;
use serde::Deserialize;
use serde_json::Value;

use crate::api::findings::listed;
use crate::api::kuryr_port::PRIMARY;
use crate::api::network_attachment::{CONFIG_ANNOTATION, NETWORKS_ANNOTATION, NetworkAttachmentDefinition, Selection};
use crate::api::plug::Driver;
use crate::api::pod_network::PodNetwork;
use crate::api::{Mac, ObjectKey, is_link_name, is_object_name};
use crate::config::FurtherNetworks;

const MAX_ANNOTATION_BYTES: usize = 16 << 10;
const MAX_NETWORKS: usize = 16;
const MAX_ADDRESSES: usize = 16;
/// These keys of the Network Plumbing standard would change the pod's traffic. They are rejected, because ignoring one
/// would give the pod something other than it asked for.
const UNSUPPORTED: [&str; 4] = ["default-route", "portMappings", "bandwidth", "infiniband-guid"];

#[derive(Clone, Debug, PartialEq, thiserror::Error)]
pub enum InvalidNetworks {
    #[error("The annotation {NETWORKS_ANNOTATION} cannot be used: {0}. Correct it, and the pod starts.")]
    Annotation(String),
    #[error("NetworkAttachmentDefinition {0} cannot be used: {1}.")]
    Definition(ObjectKey, String),
}

/// One entry of the networks annotation, before validation.
#[derive(Default, Deserialize)]
#[serde(default)]
struct Element {
    name: String,
    namespace: String,
    #[serde(alias = "interfaceRequest")]
    interface: String,
    ips: Vec<String>,
    mac: String,
}

/// Parses the networks annotation. It is either a JSON list, or a comma-separated list of `name` or `namespace/name`,
/// each with an optional `@interface`.
pub fn parse_selections(annotation: &str, namespace: &str, prefix: &str) -> Result<Vec<Selection>, InvalidNetworks> {
    let read = || {
        let elements = parse_elements(annotation.trim())?;
        if elements.len() > MAX_NETWORKS {
            return Err(format!("it names more than {MAX_NETWORKS} networks"));
        }
        let mut all: Vec<Selection> = Vec::new();
        for (element, number) in elements.into_iter().zip(1..) {
            let selection = element.check(namespace, &format!("{prefix}{number}"))?;
            let name = &selection.interface;
            if [PRIMARY, "lo"].contains(&name.as_str()) || all.iter().any(|earlier| earlier.interface == *name) {
                return Err(format!("the pod would have two interfaces named {name}"));
            }
            // Neutron would not reject a duplicate MAC address in one request, but would keep retrying it.
            if let Some(mac) = selection.mac.filter(|mac| all.iter().any(|earlier| earlier.mac == Some(*mac))) {
                return Err(format!("it asks for {mac} twice"));
            }
            let on_same_network = all.iter().filter(|it| it.definition == selection.definition).chain([&selection]);
            let addresses = Vec::from_iter(on_same_network.flat_map(|it| &it.addresses));
            if let Some(address) = addresses.iter().find(|it| addresses.iter().filter(|other| other == it).count() > 1)
            {
                return Err(format!("it asks for {address} twice"));
            }
            all.push(selection);
        }
        Ok(all)
    };
    read().map_err(InvalidNetworks::Annotation)
}

fn parse_elements(text: &str) -> Result<Vec<Element>, String> {
    if text.len() > MAX_ANNOTATION_BYTES {
        return Err(format!("it is over {} KiB", MAX_ANNOTATION_BYTES >> 10));
    }
    if !text.starts_with(['[', '{']) {
        let element = |item: &str| {
            let (network, interface) = item.split_once('@').unwrap_or((item, ""));
            let (namespace, name) = network.split_once('/').unwrap_or(("", network));
            let [name, namespace, interface] = [name, namespace, interface].map(|part| part.trim().to_owned());
            Element { name, namespace, interface, ..Element::default() }
        };
        return Ok(text.split(',').filter(|item| !item.trim().is_empty()).map(element).collect());
    }
    let unreadable =
        |error: serde_json::Error| format!("it is no JSON list of objects with a name ({:.200})", error.to_string());
    let mut objects: Vec<serde_json::Map<String, Value>> = serde_json::from_str(text).map_err(unreadable)?;
    objects.iter_mut().for_each(|object| object.retain(|_, value| !value.is_null()));
    if let Some(key) = UNSUPPORTED.iter().find(|key| objects.iter().any(|object| object.contains_key(**key))) {
        return Err(format!("{key} is not supported"));
    }
    objects.into_iter().map(|object| serde_json::from_value(object.into()).map_err(unreadable)).collect()
}

impl Element {
    fn check(self, own_namespace: &str, numbered: &str) -> Result<Selection, String> {
        let or = |text: String, default: &str| if text.is_empty() { default.to_owned() } else { text };
        let definition = ObjectKey { namespace: or(self.namespace, own_namespace), name: self.name };
        if let Some(invalid) = [&definition.namespace, &definition.name].into_iter().find(|name| !is_object_name(name))
        {
            return Err(format!("Kubernetes has no such name as {:?}", shortened(invalid)));
        }
        let interface = or(self.interface, numbered);
        if !is_link_name(&interface) {
            return Err(format!("no interface can be named {:?}", shortened(&interface)));
        }
        // A prefix length is accepted but ignored, because the interface always gets that of its subnet.
        let address = |text: &String| {
            let parsed = text.parse().or_else(|_| text.parse::<IpNet>().map(|prefixed| prefixed.addr()));
            parsed.map_err(|_| format!("{:?} is not an IP address", shortened(text)))
        };
        if self.ips.len() > MAX_ADDRESSES {
            return Err(format!("it asks for more than {MAX_ADDRESSES} addresses on one interface"));
        }
        let addresses: Vec<IpAddr> = self.ips.iter().map(address).collect::<Result<_, _>>()?;
        let mac = (!self.mac.is_empty()).then(|| Mac::try_from(shortened(&self.mac))).transpose()?;
        if let Some(mac) = mac.filter(|mac| mac.0[0] & 1 == 1 || mac.0 == [0; 6]) {
            return Err(format!("no interface can have the MAC address {mac}"));
        }
        Ok(Selection { definition, interface, addresses, mac })
    }
}

fn shortened(text: &str) -> String {
    text.chars().take(64).collect()
}

/// The driver and the subnet that a NetworkAttachmentDefinition resolves to on one node.
#[derive(Debug, PartialEq)]
pub struct Target {
    pub driver: Driver,
    /// The subnet's id or name. `None` means the subnets of the pod's first interface.
    pub subnet: Option<String>,
}

pub fn resolve_target(
    key: &ObjectKey,
    definition: Option<&NetworkAttachmentDefinition>,
    of_node: Driver,
    settings: &FurtherNetworks,
) -> Result<Target, InvalidNetworks> {
    #[derive(Deserialize)]
    #[serde(rename_all = "camelCase", deny_unknown_fields)]
    struct Config {
        subnet_id: Option<String>,
        driver_type: Option<String>,
    }

    let read = || {
        let annotations = &definition.ok_or("it does not exist. Create it, and the pod starts")?.metadata.annotations;
        let text = annotations.as_ref().and_then(|all| all.get(CONFIG_ANNOTATION)).ok_or_else(|| {
            format!(
                "it lacks the annotation {CONFIG_ANNOTATION}. Add that or, if Multus serves it, \
                 set [kubernetes] multi_vif_drivers = noop"
            )
        })?;
        let Config { subnet_id, driver_type } = serde_json::from_str(text).map_err(|error| {
            format!(
                "its {CONFIG_ANNOTATION} is unreadable ({:.200}). Write it like {{\"subnetId\": \"ID\"}}",
                error.to_string()
            )
        })?;
        let named = driver_type.filter(|name| !name.is_empty());
        let driver = named
            .as_ref()
            .map_or(Ok(of_node), |name| name.parse())
            .map_err(|why| format!("as its driverType, {why}"))?;
        if driver.is_nested() != of_node.is_nested() {
            return Err(format!(
                "its driverType is {driver}, and the pod's node has {of_node}. Remove that key, or choose another node"
            ));
        }
        let mapped = || settings.subnets.iter().find(|(name, _)| named.is_some() && name == driver.name());
        let subnet = subnet_id.filter(|id| !id.is_empty()).or_else(|| mapped().map(|(_, subnet)| subnet.clone()));
        if subnet.as_ref().is_some_and(|reference| reference.len() > 255) {
            return Err("its subnetId is too long. Take one from `openstack subnet list`".into());
        }
        Ok(Target { driver, subnet })
    };
    read().map_err(|cause| InvalidNetworks::Definition(key.clone(), cause))
}

/// Fails if the pod asks for an address that no pod on the network can have.
pub fn check_addresses(selection: &Selection, network: &PodNetwork) -> Result<(), InvalidNetworks> {
    let definition = &selection.definition;
    let cidrs = listed(network.subnets.iter().map(|subnet| subnet.cidr));
    let problem_with = |address: &IpAddr| match network.subnets.iter().find(|subnet| subnet.cidr.contains(address)) {
        None => Some(format!("{address} lies outside {cidrs}, the subnet of {definition}")),
        Some(subnet) => (subnet.gateway == Some(*address)).then(|| format!("{address} is the gateway of {definition}")),
    };
    selection
        .addresses
        .iter()
        .find_map(problem_with)
        .map_or(Ok(()), |problem| Err(InvalidNetworks::Annotation(problem)))
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;
    use serde_json::json;

    use super::*;
    use crate::testing::{damaged, from, network, seeded};

    fn read(annotation: &str) -> Result<Vec<String>, String> {
        let all = parse_selections(annotation, "shop", "eth").map_err(|error| error.to_string())?;
        Ok(all.iter().map(|it| format!("{}@{}", it.definition, it.interface)).collect())
    }

    fn full() -> Value {
        json!([{"name": "a"}, {"name": "b", "namespace": "net", "interface": "data", "mac": "02:00:00:00:00:01",
                "ips": ["10.244.0.9/24", "fd00::9"], "cni-args": {}}, {"name": "a", "ips": null}])
    }

    #[test]
    fn both_forms_name_the_same_interfaces() {
        for annotation in [" a, net/b@data ,a,", &full().to_string()] {
            assert_eq!(read(annotation).unwrap(), ["shop/a@eth1", "net/b@data", "shop/a@eth3"]);
        }
        assert_eq!((read(" "), read("[]")), (Ok(vec![]), Ok(vec![])));
        let mut selection = parse_selections(&full().to_string(), "shop", "eth").unwrap().remove(1);
        assert_eq!(
            (json!(selection.addresses), selection.mac),
            (json!(["10.244.0.9", "fd00::9"]), Some(Mac([2, 0, 0, 0, 0, 1])))
        );
        selection.addresses = vec![[10, 244, 0, 9].into()];
        assert_eq!(check_addresses(&selection, &network()), Ok(()));
        selection.addresses = Vec::from_iter(network().subnets[0].gateway);
        assert!(check_addresses(&selection, &network()).unwrap_err().to_string().contains("is the gateway of net/b"));
        selection.addresses = vec![[192, 0, 2, 1].into()];
        assert!(check_addresses(&selection, &network()).unwrap_err().to_string().contains("192.0.2.1 lies outside"));
    }

    #[test]
    fn a_bad_annotation_is_refused_with_its_cause() {
        for (annotation, cause) in [
            ("a@eth0", "two interfaces named eth0"),
            ("a@eth2,b", "two interfaces named eth2"),
            ("a@far-too-long-a-name", "no interface can be named"),
            ("a@all", "no interface can be named"),
            (r#"[{"name": "a", "ips": ["10.0.0.1"]}, {"name": "a", "ips": ["10.0.0.1/8"]}]"#, "10.0.0.1 twice"),
            (r#"[{"name": "a", "mac": "02:00:00:00:00:01"}, {"name": "b", "mac": "02:00:00:00:00:01"}]"#, ":01 twice"),
            ("../pods/x", "no such name as \"..\""),
            ("a/b/c", "no such name as \"b/c\""),
            ("a?watch=1", "no such name"),
            (r#"{"name": "a"}"#, "no JSON list"),
            ("[{}]", "no such name as \"\""),
            (r#"[{"name": "a", "ips": ["10.0.0.256"]}]"#, "not an IP address"),
            (r#"[{"name": "a", "mac": "01:00:5e:00:00:01"}]"#, "no interface can have the MAC"),
            (r#"[{"name": "a", "default-route": ["10.0.0.1"]}]"#, "default-route is not supported"),
            (&"a,".repeat(17), "more than 16"),
            (&"a".repeat(20_000), "over 16 KiB"),
        ] {
            let refusal = read(annotation).unwrap_err();
            assert!(refusal.contains(cause), "{annotation:.40}: {refusal}");
        }
    }

    #[test]
    fn a_subnet_falls_back_to_the_mapping_and_then_to_the_pods_own() {
        let settings = FurtherNetworks { prefix: "eth".into(), subnets: vec![("neutron-vif".into(), "mapped".into())] };
        let key = ObjectKey::parse("shop/a").unwrap();
        let subnet = |annotations: Value| {
            let definition = from(json!({"metadata": {"annotations": annotations}}));
            resolve_target(&key, Some(&definition), Driver::NeutronVif, &settings)
                .map(|it| it.subnet)
                .map_err(|it| it.to_string())
        };
        let with = |config: Value| subnet(json!({CONFIG_ANNOTATION: config.to_string()}));
        assert_eq!(with(json!({"subnetId": "own", "driverType": "neutron-vif"})), Ok(Some("own".into())));
        assert_eq!(with(json!({"driverType": "neutron-vif"})), Ok(Some("mapped".into())));
        assert_eq!(with(json!({})), Ok(None));
        assert!(with(json!({"subnetID": "typo"})).unwrap_err().contains("unknown field `subnetID`"));
        assert!(with(json!({"driverType": "sriov"})).unwrap_err().contains("sriov is not supported"));
        assert!(with(json!({"driverType": "nested-vlan"})).unwrap_err().contains("the pod's node has neutron-vif"));
        assert!(subnet(json!({})).unwrap_err().contains("if Multus serves it"));
        assert!(
            resolve_target(&key, None, Driver::NeutronVif, &settings)
                .unwrap_err()
                .to_string()
                .contains("does not exist")
        );
    }

    proptest! {
        #![proptest_config(seeded())]

        #[test]
        fn whatever_is_accepted_is_safe_in_a_url_and_as_a_link(
            text in prop_oneof!["[a-c/@,. ?%é]{0,12}", damaged(full()).prop_map(|it| it.to_string())],
        ) {
            let all = parse_selections(&text, "shop", "eth").unwrap_or_default();
            for (at, Selection { definition, interface, .. }) in all.iter().enumerate() {
                let path = definition.to_string();
                prop_assert!(path.matches('/').count() == 1 && !path.contains(['?', '%', ' ', 'é']) && !path.contains("/."));
                prop_assert!(is_link_name(interface) && all[..at].iter().all(|it| it.interface != *interface));
            }
        }
    }
}
