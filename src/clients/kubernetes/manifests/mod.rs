//! Kuryr's CustomResourceDefinitions, RBAC roles and admission policies, and the code that installs the definitions.

use std::fmt;

use kube::api::ObjectMeta;
use serde::{Deserialize, Serialize};
use serde_json::Value;
use tracing::{info, warn};

use super::{Cluster, Error, Presence};
use crate::api::{ObjectKey, api_resource};
use crate::config::Role;

pub const DEFINITIONS: &[&str] = &[
    include_str!("kuryrports.yaml"),
    include_str!("kuryrnodes.yaml"),
    include_str!("kuryrportpools.yaml"),
    include_str!("kuryrloadbalancers.yaml"),
    include_str!("kuryrnetworks.yaml"),
    include_str!("kuryrnetworkpolicies.yaml"),
    include_str!("kuryrsecuritygroups.yaml"),
    include_str!("kuryringresses.yaml"),
    include_str!("kuryrclusters.yaml"),
];
/// Other programs, such as Multus, may use this kind too. `kuryrctl manifests` leaves it out, because that output is
/// also piped to `kubectl delete`.
const SHARED_DEFINITION: &str = include_str!("network-attachment-definitions.yaml");
pub const RBAC: &str = include_str!("../../../../etc/kuryr/kubernetes/rbac.yaml");
pub const ADMISSION: &str = include_str!("../../../../etc/kuryr/kubernetes/admission.yaml");

/// The revision is raised with every change to a definition, so that an older controller never overwrites a newer
/// definition.
const REVISION_ANNOTATION: &str = "kuryr.openstack.org/revision";

#[derive(Clone, Debug, Deserialize)]
struct Definition {
    metadata: ObjectMeta,
}
api_resource!(
    Definition,
    "apiextensions.k8s.io",
    "CustomResourceDefinition",
    "customresourcedefinitions",
    ClusterResourceScope
);

impl Definition {
    /// The Python Kuryr's definitions have no revision.
    fn revision(&self) -> Option<u32> {
        self.metadata.annotations.as_ref()?.get(REVISION_ANNOTATION)?.parse().ok()
    }
}

/// Parses one of the embedded YAML files into its objects.
pub fn objects(yaml: &str) -> Vec<Value> {
    serde_saphyr::from_multiple(yaml).unwrap_or_default()
}

/// Compares one of [`DEFINITIONS`] with the one in the cluster. A newer revision than ours counts as current.
pub async fn presence_of_definition(cluster: &Cluster, manifest: &Value) -> Result<Presence, Error> {
    let ours = Definition::deserialize(manifest).map_err(|error| Error::from_status(400, &error.to_string()))?;
    Ok(match cluster.get::<Definition>(&ObjectKey::of(&ours.metadata)).await? {
        None => Presence::Absent,
        Some(theirs) if theirs.revision() < ours.revision() => Presence::Outdated,
        Some(_) => Presence::Current,
    })
}

pub fn definitions() -> impl Iterator<Item = Value> {
    DEFINITIONS.iter().copied().flat_map(objects)
}

/// Installs the definitions that are missing or older than ours. If RBAC forbids that, it logs a warning and continues.
pub async fn install_definitions(cluster: &Cluster, with_further_networks: bool) -> Result<(), Error> {
    let shared = objects(SHARED_DEFINITION).into_iter().filter(|_| with_further_networks);
    for manifest in definitions().chain(shared) {
        let name = manifest["metadata"]["name"].as_str().unwrap_or_default();
        let install = async {
            if presence_of_definition(cluster, &manifest).await? != Presence::Current {
                cluster.apply_any(&manifest, false).await?;
                info!("Installed the custom resource definition {name}");
            }
            Ok(())
        };
        match install.await {
            Err(Error::Forbidden(_)) if manifest["spec"]["group"] != "openstack.org" => {
                warn!("We may not install the definition {name}. For further networks, apply the one of Multus.");
            }
            Err(Error::Forbidden(_)) => {
                warn!("We may not install the definition {name}. After each upgrade, apply `kuryrctl manifests`.");
            }
            outcome => outcome?,
        }
    }
    Ok(())
}

/// The `resourceAttributes` of an access review. An empty subresource means none, and an empty name or namespace means
/// all.
#[derive(Clone, Debug, Default, PartialEq, Serialize)]
pub struct Permission {
    verb: String,
    group: String,
    resource: String,
    subresource: String,
    name: String,
    namespace: String,
}

impl fmt::Display for Permission {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{} {}", self.verb, format!("{}/{}", self.resource, self.subresource).trim_end_matches('/'))
    }
}

/// Returns the permissions that [`RBAC`] grants to a service, except for those that it can work without.
pub fn permissions_of(role: Role) -> Vec<Permission> {
    const OPTIONAL: [&str; 3] = ["customresourcedefinitions", "kuryrnets", "kuryrnetpolicies"];
    let text = |value: &Value| value.as_str().unwrap_or_default().to_owned();
    let each = |list: &Value| list.as_array().cloned().unwrap_or_default();
    let mut permissions = Vec::new();
    for object in objects(RBAC).iter().filter(|it| it["metadata"]["name"] == role.program().replace('-', ":")) {
        for rule in each(&object["rules"]) {
            for path in each(&rule["resources"]).iter().map(text).filter(|it| !OPTIONAL.contains(&it.as_str())) {
                let (resource, subresource) = path.split_once('/').unwrap_or((&path, ""));
                permissions.extend(each(&rule["verbs"]).iter().map(|verb| Permission {
                    verb: text(verb),
                    group: text(&rule["apiGroups"][0]),
                    resource: resource.into(),
                    subresource: subresource.into(),
                    name: text(&rule["resourceNames"][0]),
                    namespace: text(&object["metadata"]["namespace"]),
                }));
            }
        }
    }
    permissions
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;
    use crate::api::kuryr_node::KuryrNode;
    use crate::api::kuryr_port::HookBypass;
    use crate::api::kuryr_port_pool::KuryrPortPool;
    use crate::testing;

    /// The API server silently drops a field that the schema lacks.
    fn assert_declared(value: &Value, schema: &Value) {
        if schema["x-kubernetes-preserve-unknown-fields"] == true {
            return;
        }
        value.as_array().into_iter().flatten().for_each(|item| assert_declared(item, &schema["items"]));
        for (name, inner) in value.as_object().into_iter().flatten().filter(|(name, _)| *name != "metadata") {
            let declared = schema["properties"].get(name).or(schema.get("additionalProperties"));
            assert_declared(inner, declared.unwrap_or_else(|| panic!("{name} is not in the schema")));
        }
    }

    #[test]
    fn the_permissions_to_check_follow_from_the_roles() {
        let [controller, daemon] = [Role::Controller, Role::Daemon].map(permissions_of);
        let has = |permissions: &[Permission], wanted: &str| {
            permissions.iter().any(|permission| permission.to_string() == wanted)
        };
        assert!(has(&daemon, "patch kuryrnodes/status") && !has(&daemon, "patch pods"));
        assert!(has(&controller, "patch pods") && !has(&controller, "get customresourcedefinitions"));
        let lease = controller.iter().find(|permission| permission.to_string() == "patch leases").unwrap();
        assert_eq!((lease.namespace.as_str(), lease.name.as_str()), ("kube-system", "kuryr-controller"));
    }

    #[test]
    fn every_field_that_we_write_is_in_its_definition() {
        let pool: KuryrPortPool = serde_json::from_str(testing::STORED_POOL).unwrap();
        let mut port = testing::claiming(&pool, "uid", "used");
        port.spec.pod_static_uid = Some("hash".into());
        port.spec.hook_bypass = Some(HookBypass { udp: true, sidecar_user: Some(1337) });
        port.spec.temporary_filter = Some(testing::from(json!({"ingress": [], "egress": [{"peers": ["::/0"]}]})));
        let node: KuryrNode = serde_json::from_str(testing::STORED_HOST).unwrap();
        port.status.security_groups = Some(vec![testing::id("group")].into());
        let group = include_str!("../../../../tests/fixtures/kuryrsecuritygroup.json");
        let ingress = include_str!("../../../../tests/fixtures/kuryringress.2.json");
        let cluster = include_str!("../../../../tests/fixtures/kuryrcluster.json");
        let stored =
            [testing::STORED_LOAD_BALANCER, testing::STORED_NETWORK, testing::STORED_POLICY, group, ingress, cluster];
        let samples = [&[json!(port), json!(node), json!(pool)][..], &stored.map(|it| it.parse().unwrap())].concat();
        assert_eq!(samples.len(), DEFINITIONS.len());
        let nested =
            [(json!(testing::nested_node()), &DEFINITIONS[1]), (json!(testing::pool_of_every_plug()), &DEFINITIONS[2])];
        for (sample, yaml) in samples.into_iter().zip(DEFINITIONS).chain(nested) {
            let manifest = objects(yaml).remove(0);
            let definition = Definition::deserialize(&manifest).unwrap();
            assert!(definition.revision().is_some());
            assert!(RBAC.contains(&definition.metadata.name.unwrap()));
            assert_declared(&sample, &manifest["spec"]["versions"][0]["schema"]["openAPIV3Schema"]);
        }
    }
}
