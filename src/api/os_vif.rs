//! The os-vif JSON format in which a KuryrPort stores a VIF. The Python Kuryr reads and writes the same format.

use std::net::IpAddr;

use ipnet::IpNet;
use serde::{Deserialize, Serialize};
use serde_json::Value;

use super::plug::{Devices, Plug, SocketMode, VLAN_IDS};
use super::vif::{Route, Vif, VifNetwork, VifSubnet};
use super::{Id, Mac};

const OPEN_VSWITCH: &str = "VIFOpenVSwitch";
const HYBRID: &str = "VIFBridge";
const VHOST_USER: &str = "VIFVHostUser";
const VLAN: &str = "VIFVlanNested";
const MACVLAN: &str = "VIFMacvlanNested";

#[derive(Serialize, Deserialize)]
pub struct Wrapped<T> {
    #[serde(rename = "versioned_object.name")]
    name: String,
    #[serde(rename = "versioned_object.namespace")]
    namespace: String,
    #[serde(rename = "versioned_object.version")]
    version: String,
    #[serde(rename = "versioned_object.data")]
    data: T,
}

fn wrap<T>(name: &str, version: &str, data: T) -> Wrapped<T> {
    Wrapped { name: name.into(), namespace: "os_vif".into(), version: version.into(), data }
}

#[derive(Serialize, Deserialize)]
struct Objects<T> {
    objects: Vec<Wrapped<T>>,
}

type List<T> = Option<Wrapped<Objects<T>>>;

fn wrap_list<T>(item_name: &str, items: impl Iterator<Item = T>) -> List<T> {
    let objects = items.map(|item| wrap(item_name, "1.0", item)).collect();
    Some(wrap(&format!("{item_name}List"), "1.0", Objects { objects }))
}

fn unwrap_list<T>(list: List<T>) -> impl Iterator<Item = T> {
    list.into_iter().flat_map(|list| list.data.objects).map(|item| item.data)
}

#[derive(Serialize, Deserialize)]
pub struct StoredVif {
    id: Id,
    address: Mac,
    #[serde(default)]
    active: bool,
    #[serde(default)]
    has_traffic_filtering: bool,
    #[serde(skip_serializing_if = "Option::is_none")]
    bridge_name: Option<String>,
    #[serde(skip_serializing_if = "Option::is_none")]
    mode: Option<SocketMode>,
    #[serde(skip_serializing_if = "Option::is_none")]
    vlan_id: Option<u16>,
    network: Wrapped<StoredNetwork>,
    // The remaining fields follow from those above, and are written only for the Python Kuryr. In particular, the name
    // of a link is never read from a KuryrPort. If one said `eth0`, the daemon would replace the node's own interface.
    #[serde(skip_deserializing)]
    vif_name: String,
    #[serde(skip_deserializing)]
    plugin: String,
    #[serde(skip_deserializing)]
    preserve_on_delete: bool,
    #[serde(skip_deserializing, skip_serializing_if = "Option::is_none")]
    path: Option<String>,
    #[serde(skip_deserializing, skip_serializing_if = "Option::is_none")]
    port_profile: Option<Wrapped<Profile>>,
}

#[derive(Serialize)]
struct Profile {
    interface_id: Id,
}

#[derive(Serialize, Deserialize)]
struct StoredNetwork {
    id: Id,
    label: Option<String>,
    mtu: Option<u32>,
    subnets: List<StoredSubnet>,
    #[serde(skip_serializing_if = "Option::is_none")]
    bridge: Option<String>,
    #[serde(skip_deserializing)]
    multi_host: bool,
    #[serde(skip_deserializing)]
    should_provide_bridge: bool,
    #[serde(skip_deserializing)]
    should_provide_vlan: bool,
}

#[derive(Serialize, Deserialize)]
struct StoredSubnet {
    cidr: IpNet,
    #[serde(skip_serializing_if = "Option::is_none")]
    gateway: Option<IpAddr>,
    #[serde(default)]
    dns: Vec<IpAddr>,
    ips: List<StoredAddress>,
    routes: List<StoredRoute>,
}

#[derive(Serialize, Deserialize)]
struct StoredAddress {
    address: IpAddr,
}

#[derive(Serialize, Deserialize)]
struct StoredRoute {
    cidr: IpNet,
    #[serde(skip_serializing_if = "Option::is_none")]
    gateway: Option<IpAddr>,
}

pub fn encode(vif: &Vif) -> Wrapped<StoredVif> {
    let subnet = |subnet: &VifSubnet| StoredSubnet {
        cidr: subnet.cidr,
        gateway: subnet.gateway,
        dns: subnet.dns.clone(),
        ips: wrap_list("FixedIP", vif.addresses_in(subnet).map(|it| StoredAddress { address: it.addr() })),
        routes: wrap_list(
            "Route",
            subnet.routes.iter().map(|route| StoredRoute { cidr: route.destination, gateway: route.gateway }),
        ),
    };
    let bridge = vif.plug.switch_port(&vif.port).map(|it| it.bridge);
    let network = StoredNetwork {
        id: vif.network.id.clone(),
        label: Some(vif.network.name.clone()),
        mtu: vif.network.mtu,
        subnets: wrap_list("Subnet", vif.network.subnets.iter().map(subnet)),
        bridge: bridge.clone(),
        multi_host: false,
        should_provide_bridge: false,
        should_provide_vlan: false,
    };
    let Devices { tap, linux_bridge, socket, .. } = Devices::of(&vif.port);
    let profile = wrap("VIFPortProfileOpenVSwitch", "1.3", Profile { interface_id: vif.port.clone() });
    let common = StoredVif {
        id: vif.port.clone(),
        address: vif.mac,
        active: vif.active,
        has_traffic_filtering: vif.filtered,
        bridge_name: None,
        mode: None,
        vlan_id: None,
        network: wrap("Network", "1.1", network),
        vif_name: tap,
        plugin: if bridge.is_some() { "ovs" } else { "noop" }.into(),
        preserve_on_delete: false,
        path: None,
        port_profile: bridge.is_some().then_some(profile),
    };
    match vif.plug {
        Plug::Veth(_) => wrap(OPEN_VSWITCH, "1.0", StoredVif { bridge_name: bridge, ..common }),
        Plug::Hybrid(_) => wrap(HYBRID, "1.0", StoredVif { bridge_name: Some(linux_bridge), ..common }),
        Plug::VhostUser { mode, .. } => {
            let path = Some(format!("/var/cni/vhostuser/{socket}"));
            wrap(VHOST_USER, "1.1", StoredVif { mode: Some(mode), path, vif_name: socket, ..common })
        }
        Plug::Vlan(id) => wrap(VLAN, "1.0", StoredVif { vlan_id: Some(id), ..common }),
        Plug::Macvlan {} => wrap(MACVLAN, "1.0", common),
    }
}

fn plug_of(kind: &str, vif: &StoredVif) -> Result<Plug, String> {
    let bridge = |name: &Option<String>| name.as_deref().map(Into::into).ok_or("it names no bridge");
    Ok(match kind {
        OPEN_VSWITCH => Plug::Veth(bridge(&vif.bridge_name)?),
        HYBRID => Plug::Hybrid(bridge(&vif.network.data.bridge)?),
        VHOST_USER => {
            Plug::VhostUser { bridge: bridge(&vif.network.data.bridge)?, mode: vif.mode.ok_or("it has no mode")? }
        }
        VLAN => Plug::Vlan(vif.vlan_id.filter(|id| VLAN_IDS.contains(id)).ok_or("it has no VLAN id from 1 to 4094")?),
        MACVLAN => Plug::Macvlan {},
        other => return Err(format!("it is a {other}, which this release does not attach")),
    })
}

pub fn decode(stored: &Value) -> Result<Vif, String> {
    let kind = stored["versioned_object.name"].as_str().ok_or("it is not an os-vif object")?;
    let vif = Wrapped::<StoredVif>::deserialize(stored).map_err(|error| error.to_string())?.data;
    let plug = plug_of(kind, &vif)?;
    let network = vif.network.data;
    let (mut subnets, mut fixed_ips) = (Vec::new(), Vec::new());
    for StoredSubnet { cidr, gateway, dns, ips, routes } in unwrap_list(network.subnets) {
        for StoredAddress { address } in unwrap_list(ips) {
            if !cidr.contains(&address) {
                return Err(format!("its address {address} lies outside its subnet {cidr}"));
            }
            fixed_ips.push(address);
        }
        let routes = unwrap_list(routes).map(|route| Route { destination: route.cidr, gateway: route.gateway });
        subnets.push(VifSubnet { cidr, gateway, dns, routes: routes.collect() });
    }
    Ok(Vif {
        port: vif.id,
        mac: vif.address,
        active: vif.active,
        filtered: vif.has_traffic_filtering,
        plug,
        network: VifNetwork { id: network.id, name: network.label.unwrap_or_default(), mtu: network.mtu, subnets }
            .into(),
        fixed_ips: fixed_ips.into(),
    })
}

/// Returns the port id of a VIF of any kind, even if the rest of the VIF cannot be parsed.
pub fn port_of(stored: &Value) -> Option<Id> {
    stored["versioned_object.data"]["id"].as_str()?.parse().ok()
}
