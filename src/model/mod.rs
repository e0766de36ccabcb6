//! Plain data, and every format that is stored: custom resources, marks on OpenStack resources, the node's record.

pub mod attachment;
mod ids;
pub mod kuryr_node;
pub mod kuryr_port;
pub mod mark;
pub mod neutron;
mod os_vif;
pub mod pod;
pub mod pod_network;
pub mod pool;
pub mod vif;

pub use ids::{Id, Mac, ObjectKey};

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

/// Reads `null` as the type's default. OpenStack sends it for text and maps that were never set.
fn null_as_default<'de, D, T>(deserializer: D) -> Result<T, D::Error>
where
    D: serde::Deserializer<'de>,
    T: serde::Deserialize<'de> + Default,
{
    <Option<T> as serde::Deserialize>::deserialize(deserializer).map(Option::unwrap_or_default)
}
