//! Neutron ports, both as Neutron returns them and as Kuryr creates them.

use std::collections::BTreeSet;
use std::net::IpAddr;

use serde::de::IgnoredAny;
use serde::{Deserialize, Deserializer, Serialize};

use super::Collection;
use crate::api::mark::{Mark, Owner};
use crate::api::plug::SocketMode;
use crate::api::{Addresses, Id, Mac, SharedList, SharedStr, if_readable, null_as_default};

pub const POD_DEVICE_OWNER: &str = "compute:kuryr";
/// The device owner of a node's own port. It differs from that of pods, because the Python Kuryr's controller would
/// take such a port into its pools.
pub const NODE_DEVICE_OWNER: &str = "compute:kuryr-node";
/// The owner of a pod's port, and the one that the port gets so that a `member` may delete it. If the deletion is
/// interrupted, the second still shows whose port it is.
pub const POD_DEVICE_OWNERS: [&str; 2] = [POD_DEVICE_OWNER, "kuryr:deleting"];
/// The same for a node's own port.
pub const NODE_DEVICE_OWNERS: [&str; 2] = [NODE_DEVICE_OWNER, "kuryr-node:deleting"];
/// The device owner of a borrowed port while a pod uses it. Kuryr never deletes a port with this owner.
pub const BORROWED_DEVICE_OWNER: &str = "compute:kuryr-borrowed";
/// The device owner that Neutron sets while a port is on a trunk. When the port leaves the trunk, Neutron clears the
/// owner.
pub const SUBPORT_OWNER: &str = "trunk:subport";
/// The device owner of the port from which OVN serves metadata on a network.
pub const METADATA_OWNER: &str = "network:distributed";
/// The name of an idle pooled port if `port_debug` is set.
pub const POOL_PORT_NAME: &str = "kuryr-pool-port";
pub const ROUTER_INTERFACE_OWNERS: [&str; 3] =
    ["network:router_interface", "network:router_interface_distributed", "network:ha_router_replicated_interface"];

#[derive(Clone, Debug, Deserialize)]
pub struct Port {
    pub id: Id,
    pub network_id: Id,
    #[serde(default, deserialize_with = "null_as_default")]
    pub project_id: String,
    pub mac_address: Mac,
    pub fixed_ips: Vec<FixedIp>,
    pub status: String,
    pub admin_state_up: bool,
    #[serde(default, deserialize_with = "null_as_default")]
    pub description: String,
    #[serde(default, deserialize_with = "null_as_default")]
    pub device_owner: String,
    #[serde(default, deserialize_with = "null_as_default")]
    pub device_id: String,
    #[serde(default, deserialize_with = "null_as_default")]
    pub tags: Vec<String>,
    #[serde(rename = "binding:host_id", default, deserialize_with = "null_as_default")]
    pub host: String,
    #[serde(rename = "binding:vif_type", default, deserialize_with = "null_as_default")]
    pub vif_type: String,
    #[serde(rename = "binding:vnic_type", default, deserialize_with = "null_as_default")]
    pub vnic_type: String,
    #[serde(rename = "binding:vif_details", default, deserialize_with = "null_as_default")]
    pub vif_details: VifDetails,
    #[serde(default, deserialize_with = "null_as_default")]
    pub name: String,
    #[serde(default)]
    pub security_groups: Vec<Id>,
    /// This field and the following ones come from extensions that a cloud may lack.
    pub port_security_enabled: Option<bool>,
    #[serde(default)]
    pub allowed_address_pairs: Vec<AddressPair>,
    pub qos_policy_id: Option<Id>,
    pub trunk_details: Option<TrunkDetails>,
    pub revision_number: Option<u64>,
    #[serde(default, deserialize_with = "null_as_default")]
    pub dns_name: String,
}

impl Collection for Port {
    const PATH: &str = "ports";
    const FIELDS: &[&str] = &[
        "id",
        "mac_address",
        "fixed_ips",
        "status",
        "admin_state_up",
        "description",
        "device_owner",
        "device_id",
        "tags",
        "binding:host_id",
        "binding:vif_type",
        "binding:vnic_type",
        "binding:vif_details",
        "name",
        "security_groups",
        "port_security_enabled",
        "allowed_address_pairs",
        "qos_policy_id",
        "dns_name",
        "trunk_details",
        "revision_number",
        "network_id",
        "project_id",
    ];
}

impl Port {
    pub fn mark(&self) -> Option<Mark> {
        Mark::parse(&self.description)
    }

    pub fn parent(&self) -> Option<Id> {
        Mark::parent_in(&self.description)
    }

    pub fn is_for_pods(&self) -> bool {
        is_for_pods(&self.device_owner, &self.description)
    }

    pub fn borrower(&self) -> Option<Mark> {
        borrower(&self.device_owner, &self.device_id)
    }

    /// Returns the device owner under which a `member` may delete this port, if the port is Kuryr's and needs one.
    pub fn owner_for_deletion(&self) -> Option<&'static str> {
        let mut owners = [POD_DEVICE_OWNERS, NODE_DEVICE_OWNERS].into_iter();
        owners.find_map(|[usual, for_deletion]| (self.device_owner == usual).then_some(for_deletion))
    }

    pub fn has_port_security(&self) -> bool {
        self.port_security_enabled != Some(false)
    }

    pub fn addresses(&self) -> impl Iterator<Item = IpAddr> {
        self.fixed_ips.iter().map(|ip| ip.ip_address)
    }

    pub fn is_router_interface(&self) -> bool {
        ROUTER_INTERFACE_OWNERS.contains(&self.device_owner.as_str())
    }

    /// Whether the port has exactly these security groups, which must be sorted.
    pub fn has_security_groups(&self, groups: &[Id]) -> bool {
        BTreeSet::from_iter(&self.security_groups).into_iter().eq(groups)
    }

    pub fn is_active(&self) -> bool {
        self.status == "ACTIVE"
    }

    pub fn is_bound_to(&self, host: &str) -> bool {
        self.host == host && !matches!(self.vif_type.as_str(), "unbound" | "binding_failed")
    }
}

/// Whether the device owner is one that Kuryr's ports for pods can have. Any other owner means that somebody else has
/// taken the port.
fn is_for_pods(device_owner: &str, description: &str) -> bool {
    POD_DEVICE_OWNERS.contains(&device_owner)
        || (matches!(device_owner, SUBPORT_OWNER | "") && Mark::parent_in(description).is_some())
}

/// Returns the mark of the pod that has borrowed the port. A borrowed port keeps its description, so the mark is in its
/// `device_id`.
fn borrower(device_owner: &str, device_id: &str) -> Option<Mark> {
    Mark::parse(device_id).filter(|_| device_owner == BORROWED_DEVICE_OWNER)
}

/// A port reduced to the fields that show who owns it, which keeps a list of all ports small.
#[derive(Clone, Debug, Deserialize)]
pub struct PortOwnership {
    pub id: Id,
    pub status: SharedStr,
    #[serde(default, deserialize_with = "null_as_default")]
    pub description: SharedStr,
    #[serde(default, deserialize_with = "null_as_default")]
    pub device_owner: SharedStr,
    #[serde(default, deserialize_with = "null_as_default")]
    pub device_id: SharedStr,
    #[serde(default)]
    pub security_groups: SharedList<Id>,
    pub qos_policy_id: Option<Id>,
    pub network_id: Id,
    #[serde(default, deserialize_with = "null_as_default")]
    pub project_id: SharedStr,
    #[serde(rename = "fixed_ips", default, deserialize_with = "addresses_of_fixed_ips")]
    addresses: Addresses,
    #[serde(default, deserialize_with = "null_as_default")]
    pub tags: SharedList<String>,
    #[serde(rename = "binding:host_id", default, deserialize_with = "null_as_default")]
    pub host: SharedStr,
}

fn addresses_of_fixed_ips<'de, D: Deserializer<'de>>(deserializer: D) -> Result<Addresses, D::Error> {
    Ok(Vec::<FixedIp>::deserialize(deserializer)?.iter().map(|ip| ip.ip_address).collect())
}

impl Collection for PortOwnership {
    const PATH: &str = "ports";
    const FIELDS: &[&str] = &[
        "id",
        "status",
        "description",
        "device_owner",
        "device_id",
        "qos_policy_id",
        "security_groups",
        "network_id",
        "project_id",
        "fixed_ips",
        "tags",
        "binding:host_id",
    ];
}

impl PortOwnership {
    pub fn addresses(&self) -> impl Iterator<Item = IpAddr> {
        self.addresses.iter().copied()
    }

    pub fn borrower(&self) -> Option<Mark> {
        borrower(&self.device_owner, &self.device_id)
    }

    pub fn parent(&self) -> Option<Id> {
        Mark::parent_in(&self.description)
    }

    pub fn is_for_pods(&self) -> bool {
        is_for_pods(&self.device_owner, &self.description)
    }

    pub fn is_active(&self) -> bool {
        self.status == "ACTIVE"
    }

    pub fn mark(&self) -> Option<Mark> {
        Mark::parse(&self.description)
    }
}

/// A port reduced to its addresses.
#[derive(Clone, Debug, Deserialize)]
pub struct PortAddresses {
    pub fixed_ips: Vec<FixedIp>,
}

impl Collection for PortAddresses {
    const PATH: &str = "ports";
    const FIELDS: &[&str] = &["id", "fixed_ips"];
}

#[derive(Clone, Debug, Deserialize)]
pub struct FixedIp {
    pub subnet_id: Id,
    pub ip_address: IpAddr,
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct AddressPair {
    /// An address or a prefix.
    pub ip_address: String,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub mac_address: Option<Mac>,
}

/// A trunk as it appears in the `trunk_details` of its parent port.
#[derive(Clone, Debug, Deserialize)]
pub struct TrunkDetails {
    pub trunk_id: Id,
    #[serde(default)]
    pub sub_ports: Vec<Subport>,
}

#[derive(Clone, Debug, PartialEq, Eq, Deserialize)]
pub struct Subport {
    pub port_id: Id,
    pub segmentation_id: u16,
}

impl TrunkDetails {
    pub fn vlan_of(&self, port: &Id) -> Option<u16> {
        self.sub_ports.iter().find(|subport| subport.port_id == *port).map(|subport| subport.segmentation_id)
    }
}

#[derive(Clone, Debug, Deserialize)]
pub struct Trunk {
    pub id: Id,
    pub port_id: Id,
    #[serde(default, deserialize_with = "null_as_default")]
    pub description: String,
    #[serde(default)]
    pub sub_ports: Vec<IgnoredAny>,
}

impl Collection for Trunk {
    const PATH: &str = "trunks";
    const FIELDS: &[&str] = &["id", "port_id", "description", "sub_ports"];
}

impl Trunk {
    /// Returns the node for which this cluster made the trunk, if it did.
    pub fn node(&self, cluster: &str) -> Option<String> {
        match Mark::parse(&self.description).filter(|mark| mark.cluster == cluster)?.owner {
            Owner::Node(name) => Some(name),
            _ => None,
        }
    }
}

#[derive(Clone, Debug, Default, Deserialize)]
#[serde(default)]
pub struct VifDetails {
    pub port_filter: bool,
    pub ovs_hybrid_plug: bool,
    pub bridge_name: Option<String>,
    #[serde(deserialize_with = "if_readable")]
    pub vhostuser_mode: Option<SocketMode>,
}

#[derive(Clone, Debug, PartialEq, Serialize)]
pub struct NewPort {
    #[serde(skip_serializing_if = "Option::is_none")]
    pub project_id: Option<Id>,
    pub network_id: Id,
    pub fixed_ips: Vec<RequestedAddress>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub mac_address: Option<Mac>,
    pub security_groups: Vec<Id>,
    pub name: String,
    pub description: String,
    pub device_owner: &'static str,
    pub device_id: String,
    /// It is left out when empty, because setting it needs more than the member role.
    #[serde(rename = "binding:host_id", skip_serializing_if = "String::is_empty")]
    pub host: String,
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub tags: Vec<String>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub qos_policy_id: Option<Id>,
    #[serde(skip_serializing_if = "String::is_empty")]
    pub dns_name: String,
}

#[derive(Clone, Debug, PartialEq, Serialize)]
pub struct RequestedAddress {
    pub subnet_id: Id,
    /// With `None`, Neutron chooses the address.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub ip_address: Option<IpAddr>,
}
