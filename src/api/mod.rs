//! Plain data types and every stored format: the custom resources, the Kubernetes and OpenStack objects that Kuryr
//! reads, the marks on OpenStack resources, and the daemon's state files.

pub mod attachment;
pub mod barbican;
pub mod deployment;
pub mod event;
pub mod findings;
pub mod frontend;
pub mod hosts;
mod ids;
pub mod ingress;
pub mod ingress_access;
pub mod interfaces;
mod interned;
pub mod kuryr_cluster;
pub mod kuryr_ingress;
pub mod kuryr_load_balancer;
pub mod kuryr_network;
pub mod kuryr_network_policy;
pub mod kuryr_node;
pub mod kuryr_port;
pub mod kuryr_port_pool;
pub mod kuryr_security_group;
pub mod labels;
pub mod mark;
pub mod membership;
pub mod namespace;
pub mod network_attachment;
pub mod network_policy;
pub mod neutron;
pub mod nftables;
pub mod notices;
mod object;
pub mod octavia;
mod os_vif;
pub mod plug;
pub mod pod;
pub mod pod_network;
pub mod pod_options;
pub mod prefixes;
pub mod qos;
pub mod restore_counter;
pub mod service;
pub mod stateful_set;
pub mod temporary_filter;
pub mod udp_flows;
pub mod vif;
pub mod wiring;

use k8s_openapi::apimachinery::pkg::apis::meta::v1::OwnerReference;
use kube::Resource;
use serde::de::DeserializeOwned;
use serde::{Deserialize, Deserializer};
use serde_json::Value;

pub use self::ids::{Id, Mac, ObjectKey, is_link_name, is_object_name};
pub use self::interned::{SharedList, SharedStr};
use self::object::compact_object;
pub use self::object::{CompactMeta, Object};

/// The addresses of one pod or port. Most have only one, which then needs no allocation of its own.
pub type Addresses = smallvec::SmallVec<[std::net::IpAddr; 1]>;

/// Tells kube where a type with a `metadata` field lives in the API.
macro_rules! api_resource {
    ($type:ty, $group:literal, $kind:literal, $plural:literal, $scope:ident) => {
        impl kube::Resource for $type {
            type DynamicType = ();
            type Scope = k8s_openapi::$scope;

            fn kind(_: &()) -> std::borrow::Cow<'_, str> {
                $kind.into()
            }
            fn group(_: &()) -> std::borrow::Cow<'_, str> {
                $group.into()
            }
            fn version(_: &()) -> std::borrow::Cow<'_, str> {
                "v1".into()
            }
            fn plural(_: &()) -> std::borrow::Cow<'_, str> {
                $plural.into()
            }
            fn meta(&self) -> &kube::api::ObjectMeta {
                &self.metadata
            }
            fn meta_mut(&mut self) -> &mut kube::api::ObjectMeta {
                &mut self.metadata
            }
        }
    };
}
pub(crate) use api_resource;

/// Returns the owner references that make Kubernetes delete an object together with `owner`.
pub fn owned_by<K: Object>(owner: &K) -> Option<Vec<OwnerReference>> {
    Some(vec![OwnerReference {
        api_version: K::Kind::api_version(&()).into(),
        kind: K::Kind::kind(&()).into(),
        name: owner.object_meta().name.clone().unwrap_or_default(),
        uid: owner.object_meta().uid.clone().unwrap_or_default(),
        ..OwnerReference::default()
    }])
}

/// Reads the value of an annotation that is `true` or `false`.
pub fn parse_switch(text: &str) -> Option<bool> {
    text.trim().to_ascii_lowercase().parse().ok()
}

/// Reads `null` as the type's default. OpenStack sends `null` for strings and maps that were never set.
fn null_as_default<'de, D: Deserializer<'de>, T: Deserialize<'de> + Default>(deserializer: D) -> Result<T, D::Error> {
    Option::<T>::deserialize(deserializer).map(Option::unwrap_or_default)
}

/// Reads an invalid value as `None`. A schema cannot rule out every bad edit, and one bad object must not fail the list
/// of all objects.
fn if_readable<'de, D: Deserializer<'de>, T: DeserializeOwned>(deserializer: D) -> Result<Option<T>, D::Error> {
    Ok(serde_json::from_value(Value::deserialize(deserializer)?).ok())
}

/// Reads a list and skips its invalid items, for the same reason as [`if_readable`].
fn readable_items<'de, D: Deserializer<'de>, T: DeserializeOwned>(deserializer: D) -> Result<Vec<T>, D::Error> {
    let items: Vec<Value> = null_as_default(deserializer)?;
    let mut items: Vec<T> = items.into_iter().filter_map(|item| serde_json::from_value(item).ok()).collect();
    items.shrink_to_fit();
    Ok(items)
}

/// Returns a short FNV-1a hash. It is part of stored names, so it must never change. The standard library's hash gives
/// no such guarantee.
pub fn digest(value: &Value) -> String {
    let step = |hash: u64, byte: u8| (hash ^ u64::from(byte)).wrapping_mul(0x100_0000_01b3);
    format!("{:010x}", value.to_string().bytes().fold(0xcbf2_9ce4_8422_2325, step) >> 24)
}

/// Returns 128 bits of SHA-256. Use it for a name where a tenant would gain from causing a collision.
pub fn strong_digest(value: &Value) -> String {
    let hash = ring::digest::digest(&ring::digest::SHA256, value.to_string().as_bytes());
    hash.as_ref().iter().take(16).map(|byte| format!("{byte:02x}")).collect()
}
