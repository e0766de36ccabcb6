//! A StatefulSet, reduced to which ordinals it has.

use kube::api::ObjectMeta;
use serde::Deserialize;

use super::{ObjectKey, api_resource};

#[derive(Clone, Debug, Deserialize)]
pub struct StatefulSet {
    pub metadata: ObjectMeta,
    spec: Spec,
}

api_resource!(StatefulSet, "apps", "StatefulSet", "statefulsets", NamespaceResourceScope);

#[derive(Clone, Debug, Deserialize)]
struct Spec {
    replicas: Option<u32>,
    #[serde(default)]
    ordinals: Ordinals,
}

#[derive(Clone, Debug, Default, Deserialize)]
#[serde(default)]
struct Ordinals {
    start: u32,
}

/// Returns the StatefulSet and the ordinal that a pod's name implies.
pub fn ordinal_of(pod: &ObjectKey) -> Option<(ObjectKey, u32)> {
    let (name, ordinal) = pod.name.rsplit_once('-')?;
    Some((ObjectKey { namespace: pod.namespace.clone(), name: name.into() }, ordinal.parse().ok()?))
}

impl StatefulSet {
    /// Whether the StatefulSet has a pod with this name, or will create one.
    pub fn wants(&self, pod: &ObjectKey) -> bool {
        let own = ordinal_of(pod).filter(|(set, _)| *set == ObjectKey::of(&self.metadata));
        let index = own.and_then(|(_, ordinal)| ordinal.checked_sub(self.spec.ordinals.start));
        self.metadata.deletion_timestamp.is_none() && index.is_some_and(|it| it < self.spec.replicas.unwrap_or(1))
    }
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;
    use crate::testing::from;

    #[test]
    fn it_wants_the_ordinals_from_its_start_on() {
        let spec = json!({"replicas": 2, "ordinals": {"start": 3}});
        let mut set: StatefulSet = from(json!({"metadata": {"namespace": "shop", "name": "my-db"}, "spec": spec}));
        let wanted = |set: &StatefulSet| {
            let pods = ["shop/my-db-2", "shop/my-db-3", "shop/my-db-4", "shop/my-db-5", "shop/my-3", "bar/my-db-3"];
            Vec::from_iter(pods.into_iter().filter(|pod| set.wants(&ObjectKey::parse(pod).unwrap())))
        };
        assert_eq!(wanted(&set), ["shop/my-db-3", "shop/my-db-4"]);
        set.metadata.deletion_timestamp = from(json!("2026-01-01T00:00:00Z"));
        assert!(wanted(&set).is_empty());
    }
}
