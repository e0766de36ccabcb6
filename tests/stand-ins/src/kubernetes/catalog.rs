//! The resources that the server knows: the built-in ones, and those that a CustomResourceDefinition adds.

use std::collections::BTreeMap;
use std::sync::Arc;

use serde_json::Value;

use super::json::{items, text};

pub const NAMESPACES: &str = "namespaces";
pub const PODS: &str = "pods";
pub const DEFINITIONS: &str = "customresourcedefinitions.apiextensions.k8s.io";

const NAMESPACED: u8 = 1;
const STATUS: u8 = 2;
const GENERATION: u8 = 4;

/// The group, kind, plural and properties of each. All have the version `v1`.
const BUILT_IN: &[(&str, &str, &str, u8)] = &[
    ("", "ConfigMap", "configmaps", NAMESPACED),
    ("", "Endpoints", "endpoints", NAMESPACED),
    ("", "Event", "events", NAMESPACED),
    ("", "Namespace", "namespaces", STATUS),
    ("", "Node", "nodes", STATUS),
    ("", "Pod", "pods", NAMESPACED | STATUS | GENERATION),
    ("", "Secret", "secrets", NAMESPACED),
    ("", "Service", "services", NAMESPACED | STATUS),
    ("", "ServiceAccount", "serviceaccounts", NAMESPACED),
    ("admissionregistration.k8s.io", "ValidatingAdmissionPolicy", "validatingadmissionpolicies", STATUS | GENERATION),
    (
        "admissionregistration.k8s.io",
        "ValidatingAdmissionPolicyBinding",
        "validatingadmissionpolicybindings",
        GENERATION,
    ),
    ("apiextensions.k8s.io", "CustomResourceDefinition", "customresourcedefinitions", STATUS | GENERATION),
    ("apps", "DaemonSet", "daemonsets", NAMESPACED | STATUS | GENERATION),
    ("apps", "Deployment", "deployments", NAMESPACED | STATUS | GENERATION),
    ("apps", "ReplicaSet", "replicasets", NAMESPACED | STATUS | GENERATION),
    ("apps", "Deployment", "deployments", NAMESPACED | STATUS | GENERATION),
    ("apps", "StatefulSet", "statefulsets", NAMESPACED | STATUS | GENERATION),
    ("batch", "Job", "jobs", NAMESPACED | STATUS | GENERATION),
    ("coordination.k8s.io", "Lease", "leases", NAMESPACED),
    ("discovery.k8s.io", "EndpointSlice", "endpointslices", NAMESPACED | GENERATION),
    ("networking.k8s.io", "Ingress", "ingresses", NAMESPACED | STATUS | GENERATION),
    ("networking.k8s.io", "IngressClass", "ingressclasses", GENERATION),
    ("networking.k8s.io", "NetworkPolicy", "networkpolicies", NAMESPACED | GENERATION),
    ("networking.k8s.io", "ServiceCIDR", "servicecidrs", STATUS),
    ("rbac.authorization.k8s.io", "ClusterRole", "clusterroles", 0),
    ("rbac.authorization.k8s.io", "ClusterRoleBinding", "clusterrolebindings", 0),
    ("rbac.authorization.k8s.io", "Role", "roles", NAMESPACED),
    ("rbac.authorization.k8s.io", "RoleBinding", "rolebindings", NAMESPACED),
];

pub struct Resource {
    /// The plural and the group, as in `leases.coordination.k8s.io`. In the core group, it is the plural alone.
    pub name: String,
    pub group: String,
    pub api_version: String,
    pub kind: String,
    pub plural: String,
    pub is_namespaced: bool,
    /// Whether its status is written only through the subresource.
    pub has_status: bool,
    pub has_generation: bool,
    /// Only a custom resource has one.
    pub schema: Option<Value>,
}

impl Resource {
    fn new(group: &str, version: &str, kind: &str, plural: &str, properties: u8) -> Self {
        Self {
            name: format!("{plural}.{group}").trim_end_matches('.').into(),
            group: group.into(),
            api_version: format!("{group}/{version}").trim_start_matches('/').into(),
            kind: kind.into(),
            plural: plural.into(),
            is_namespaced: properties & NAMESPACED != 0,
            has_status: properties & STATUS != 0,
            has_generation: properties & GENERATION != 0,
            schema: None,
        }
    }

    pub fn is_custom(&self) -> bool {
        self.schema.is_some()
    }
}

#[derive(Clone)]
pub struct Catalog(BTreeMap<String, Arc<Resource>>);

impl Catalog {
    pub fn built_in() -> Self {
        let resources =
            BUILT_IN.iter().map(|&(group, kind, plural, has)| Resource::new(group, "v1", kind, plural, has));
        Self(resources.map(|resource| (resource.name.clone(), Arc::new(resource))).collect())
    }

    /// Serves the storage version of a CustomResourceDefinition, and no other.
    pub fn define(&mut self, definition: &Value) {
        let spec = &definition["spec"];
        let version = storage_version(definition).expect("validation demands a storage version");
        let (kind, plural) = (text(&spec["names"]["kind"]), text(&spec["names"]["plural"]));
        let resource = Resource {
            is_namespaced: spec["scope"] == "Namespaced",
            has_status: version["subresources"]["status"].is_object(),
            schema: Some(version["schema"]["openAPIV3Schema"].clone()),
            ..Resource::new(text(&spec["group"]), text(&version["name"]), kind, plural, GENERATION)
        };
        self.0.insert(resource.name.clone(), Arc::new(resource));
    }

    pub fn undefine(&mut self, name: &str) -> Option<Arc<Resource>> {
        self.0.remove(name)
    }

    pub fn all(&self) -> impl Iterator<Item = &Arc<Resource>> {
        self.0.values()
    }

    /// By its name, its plural or its kind.
    pub fn named(&self, name: &str) -> Option<Arc<Resource>> {
        self.0.get(name).or_else(|| self.all().find(|it| it.plural == name || it.kind == name)).cloned()
    }

    /// Like [`Self::named`], for a resource that is built in.
    pub fn known(&self, name: &str) -> Arc<Resource> {
        self.named(name).expect("the resource is built in")
    }

    pub fn at_path(&self, api_version: &str, plural: &str) -> Option<Arc<Resource>> {
        self.all().find(|it| it.plural == plural && it.api_version == api_version).cloned()
    }

    pub fn of_kind(&self, api_version: &str, kind: &str) -> Option<Arc<Resource>> {
        self.all().find(|it| it.kind == kind && it.api_version == api_version).cloned()
    }
}

pub fn storage_version(definition: &Value) -> Option<&Value> {
    items(&definition["spec"]["versions"]).iter().find(|version| version["storage"] == true)
}
