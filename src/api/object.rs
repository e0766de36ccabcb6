//! What all Kubernetes objects have in common, and a compact form of their metadata for the kinds that are numerous.

use std::borrow::Cow;
use std::collections::BTreeMap;
use std::fmt::Debug;

use internment::ArcIntern;
use k8s_openapi::api::core::v1::ObjectReference;
use k8s_openapi::apimachinery::pkg::apis::meta::v1::{OwnerReference, Time};
use kube::Resource;
use kube::api::ObjectMeta;
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};

use super::{ObjectKey, SharedStr};

/// A Kubernetes object. Unlike kube's `Resource`, it need not hold a whole `ObjectMeta`.
pub trait Object: Clone + Debug + DeserializeOwned + Send + Sync + 'static {
    /// The type that tells kube where such objects live in the API.
    type Kind: Resource<DynamicType = ()>;

    fn object_meta(&self) -> Cow<'_, ObjectMeta>;

    /// Returns the namespace and the name.
    fn names(&self) -> (&str, &str);

    fn resource_version(&self) -> &str;

    /// Drops the managed fields, labels and owners. No reader of a cache needs them, and they take most of the memory.
    fn trim(&mut self);

    /// Returns what an Event needs to name the object.
    fn reference(&self) -> ObjectReference {
        let ObjectMeta { name, namespace, uid, .. } = self.object_meta().into_owned();
        let (api_version, kind) = (Some(Self::Kind::api_version(&()).into()), Some(Self::Kind::kind(&()).into()));
        ObjectReference { api_version, kind, name, namespace, uid, ..ObjectReference::default() }
    }
}

impl<K: Resource<DynamicType = ()> + Clone + Debug + DeserializeOwned + Send + Sync + 'static> Object for K {
    type Kind = K;

    fn object_meta(&self) -> Cow<'_, ObjectMeta> {
        Cow::Borrowed(self.meta())
    }

    fn names(&self) -> (&str, &str) {
        let metadata = self.meta();
        (metadata.namespace.as_deref().unwrap_or_default(), metadata.name.as_deref().unwrap_or_default())
    }

    fn resource_version(&self) -> &str {
        self.meta().resource_version.as_deref().unwrap_or_default()
    }

    fn trim(&mut self) {
        let metadata = self.meta_mut();
        (metadata.managed_fields, metadata.labels, metadata.owner_references) = (None, None, None);
    }
}

/// Makes an [`Object`] of a type whose field `metadata` is a [`CompactMeta`].
macro_rules! compact_object {
    ($type:ty, $kind:ty) => {
        impl $crate::api::Object for $type {
            type Kind = $kind;

            fn object_meta(&self) -> std::borrow::Cow<'_, kube::api::ObjectMeta> {
                std::borrow::Cow::Owned(self.metadata.clone().into())
            }
            fn names(&self) -> (&str, &str) {
                (&self.metadata.namespace, self.metadata.name())
            }
            fn resource_version(&self) -> &str {
                self.metadata.resource_version()
            }
            fn trim(&mut self) {
                self.metadata.trim();
            }
        }
    };
}
pub(crate) use compact_object;

/// The metadata that Kuryr reads or writes, in a quarter of the memory of an `ObjectMeta`. An absent text is empty.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(from = "ObjectMeta", into = "ObjectMeta")]
pub struct CompactMeta {
    pub namespace: SharedStr,
    /// The name, the UID and the resource version, one after the other. As three allocations they would take nearly
    /// twice the memory.
    identity: Box<str>,
    name_end: u32,
    uid_end: u32,
    pub creation_timestamp: Option<Time>,
    pub finalizers: ArcIntern<Vec<String>>,
    /// The objects of one workload usually have the same.
    pub annotations: ArcIntern<BTreeMap<String, String>>,
    uncommon: Option<Box<Uncommon>>,
}

/// What few objects in a cache have.
#[derive(Clone, Debug, Default, PartialEq)]
struct Uncommon {
    deletion_timestamp: Option<Time>,
    generation: Option<i64>,
    labels: Option<BTreeMap<String, String>>,
    owner_references: Option<Vec<OwnerReference>>,
}

impl Uncommon {
    fn boxed(self) -> Option<Box<Self>> {
        (self != Self::default()).then(|| self.into())
    }
}

impl CompactMeta {
    pub fn key(&self) -> ObjectKey {
        ObjectKey { namespace: self.namespace.to_string(), name: self.name().into() }
    }

    pub fn name(&self) -> &str {
        &self.identity[..self.name_end as usize]
    }

    pub fn uid(&self) -> &str {
        &self.identity[self.name_end as usize..self.uid_end as usize]
    }

    pub fn resource_version(&self) -> &str {
        &self.identity[self.uid_end as usize..]
    }

    pub fn deletion_timestamp(&self) -> Option<Time> {
        self.uncommon.as_ref()?.deletion_timestamp.clone()
    }

    pub fn trim(&mut self) {
        self.uncommon = Uncommon { deletion_timestamp: self.deletion_timestamp(), ..Uncommon::default() }.boxed();
    }
}

impl From<ObjectMeta> for CompactMeta {
    fn from(whole: ObjectMeta) -> Self {
        let ObjectMeta { deletion_timestamp, generation, labels, owner_references, .. } = whole;
        let [name, uid, version] = [whole.name, whole.uid, whole.resource_version].map(Option::unwrap_or_default);
        Self {
            namespace: whole.namespace.unwrap_or_default().into(),
            name_end: name.len() as u32,
            uid_end: (name.len() + uid.len()) as u32,
            identity: [name, uid, version].concat().into(),
            creation_timestamp: whole.creation_timestamp,
            finalizers: whole.finalizers.unwrap_or_default().into(),
            annotations: whole.annotations.unwrap_or_default().into(),
            uncommon: Uncommon { deletion_timestamp, generation, labels, owner_references }.boxed(),
        }
    }
}

impl From<CompactMeta> for ObjectMeta {
    fn from(mut compact: CompactMeta) -> Self {
        let text = |text: &str| (!text.is_empty()).then(|| text.to_owned());
        let Uncommon { deletion_timestamp, generation, labels, owner_references } =
            *compact.uncommon.take().unwrap_or_default();
        Self {
            namespace: text(&compact.namespace),
            name: text(compact.name()),
            uid: text(compact.uid()),
            resource_version: text(compact.resource_version()),
            creation_timestamp: compact.creation_timestamp,
            finalizers: Some(Vec::clone(&compact.finalizers)).filter(|all| !all.is_empty()),
            annotations: Some(BTreeMap::clone(&compact.annotations)).filter(|all| !all.is_empty()),
            deletion_timestamp,
            generation,
            labels,
            owner_references,
            ..Self::default()
        }
    }
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;
    use crate::testing::from;

    #[test]
    fn compact_metadata_is_written_back_whole_and_keeps_its_deletion_when_it_is_trimmed() {
        let mut stored = json!({
            "namespace": "shop", "name": "web", "uid": "u", "resourceVersion": "7", "finalizers": ["f"],
            "creationTimestamp": "2026-01-01T00:00:00Z", "deletionTimestamp": "2026-01-02T00:00:00Z",
            "annotations": {"a": "b"}, "labels": {"c": "d"}, "generation": 2,
            "ownerReferences": [{"apiVersion": "v1", "kind": "Pod", "name": "web", "uid": "o"}],
        });
        let mut compact: CompactMeta = from(stored.clone());
        assert_eq!(json!(compact), stored);
        compact.trim();
        stored
            .as_object_mut()
            .unwrap()
            .retain(|field, _| !["generation", "labels", "ownerReferences"].contains(&&**field));
        assert_eq!(json!(compact), stored);
        assert_eq!(json!(CompactMeta::default()), json!({}));
    }
}
