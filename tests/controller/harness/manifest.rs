//! Builders for the Kubernetes objects that tests create.

use super::{Json, Namespace, Value, World, json};

/// An object that has not been created yet. On a StatefulSet, the methods that concern a pod change its template.
#[must_use = "nothing happens until `create`, `apply` or `start` is called"]
pub struct Manifest<'a> {
    world: &'a World,
    object: Value,
}

impl World {
    /// A cluster-wide object of any kind.
    pub fn object(&self, kind: &str, name: &str) -> Manifest<'_> {
        Manifest { world: self, object: json!({"kind": kind, "metadata": {"name": name}}) }
    }

    /// An IngressClass that Kuryr serves.
    pub fn ingress_class(&self, name: &str) -> Manifest<'_> {
        self.object("IngressClass", name).spec(json!({"controller": "kuryr.openstack.org/ingress"}))
    }
}

impl<'a> Namespace<'a> {
    /// An object of any kind in this namespace.
    pub fn object(&self, kind: &str, name: &str) -> Manifest<'a> {
        self.world.object(kind, name).metadata(json!({"namespace": self.name}))
    }

    /// A pod on `node1` with the label `role=NAME`.
    pub fn pod(&self, name: &str) -> Manifest<'a> {
        self.object("Pod", name).spec(pod_spec()).label("role", name)
    }

    /// A StatefulSet with one replica, whose pods are like those of [`Self::pod`].
    pub fn stateful_set(&self, name: &str) -> Manifest<'a> {
        let spec =
            json!({"replicas": 1, "selector": {"matchLabels": {"role": name}}, "template": {"spec": pod_spec()}});
        self.object("StatefulSet", name).spec(spec).label("role", name)
    }

    /// A Service that leads from port 80 to port 8080 of the pods with the label `role=NAME`.
    pub fn service(&self, name: &str) -> Manifest<'a> {
        let spec = json!({"selector": {"role": name}, "ports": [{"port": 80, "targetPort": 8080}]});
        self.object("Service", name).spec(spec)
    }

    /// A NetworkPolicy that selects every pod of the namespace and admits nothing.
    pub fn policy(&self, name: &str) -> Manifest<'a> {
        self.object("NetworkPolicy", name).spec(json!({"podSelector": {}}))
    }

    /// An Ingress of the class `kuryr`, with no rules.
    pub fn ingress(&self, name: &str) -> Manifest<'a> {
        self.object("Ingress", name).spec(json!({"ingressClassName": "kuryr"}))
    }

    /// Creates or replaces the endpoints of a Service that has no selector. They are IPv4 addresses with port 8080.
    #[track_caller]
    pub fn set_endpoints(&self, service: &str, addresses: &[&str]) {
        let endpoints = Vec::from_iter(addresses.iter().map(|address| json!({"addresses": [address]})));
        let fields = json!({"addressType": "IPv4", "ports": [{"port": 8080}], "endpoints": endpoints});
        self.object("EndpointSlice", service).label("kubernetes.io/service-name", service).fields(fields).apply();
    }
}

fn pod_spec() -> Value {
    json!({"nodeName": "node1", "containers": [{"name": "main", "image": "registry.test/main"}]})
}

impl Manifest<'_> {
    /// Sets these fields of the spec, each as a whole. Null removes one.
    pub fn spec(mut self, fields: Value) -> Self {
        set(&mut self.object["spec"], &fields);
        self
    }

    /// Sets these fields of the metadata, each as a whole.
    pub fn metadata(mut self, fields: Value) -> Self {
        set(&mut self.object["metadata"], &fields);
        self
    }

    /// Sets fields at the top of the object, such as a Secret's `data`.
    pub fn fields(mut self, fields: Value) -> Self {
        set(&mut self.object, &fields);
        self
    }

    pub fn label(mut self, key: &str, value: &str) -> Self {
        self.template()["metadata"]["labels"][key] = value.into();
        self
    }

    pub fn annotation(mut self, key: &str, value: &str) -> Self {
        self.template()["metadata"]["annotations"][key] = value.into();
        self
    }

    /// Sets the annotation `kuryr.openstack.org/KEY`.
    pub fn option(self, key: &str, value: &str) -> Self {
        self.annotation(&format!("kuryr.openstack.org/{key}"), value)
    }

    /// Schedules the pod to this node. With the empty name it stays unscheduled.
    pub fn on(mut self, node: &str) -> Self {
        set(&mut self.template()["spec"], &json!({"nodeName": Some(node).filter(|node| !node.is_empty())}));
        self
    }

    /// The pod gets its port, but kubelet waits for the ConfigMap `absent` and so never plugs it.
    pub fn without_sandbox(mut self) -> Self {
        self.template()["spec"]["volumes"] = json!([{"name": "absent", "configMap": {"name": "absent"}}]);
        self
    }

    /// Returns the object as the API server has completed it.
    #[track_caller]
    pub fn create(self) -> Value {
        self.world.kube.create(self.object)
    }

    /// Creates the object or, if it exists, merges this into it.
    #[track_caller]
    pub fn apply(self) -> Value {
        let kind = self.object["kind"].text();
        match self.world.kube.get(kind, &self.object.key()) {
            Some(present) => self.world.kube.patch(kind, &present.key(), self.object.clone()),
            None => self.create(),
        }
    }

    /// Creates the pod, and returns it once it runs.
    #[track_caller]
    pub fn start(self) -> Value {
        let world = self.world;
        let pod = self.create();
        world.namespace(pod["metadata"]["namespace"].text()).running(pod.name())
    }

    fn template(&mut self) -> &mut Value {
        if self.object["kind"] == "StatefulSet" { &mut self.object["spec"]["template"] } else { &mut self.object }
    }
}

fn set(target: &mut Value, fields: &Value) {
    let mut all = target.as_object().cloned().unwrap_or_default();
    all.extend(fields.entries().map(|(name, value)| (name.clone(), value.clone())));
    all.retain(|_, value| !value.is_null());
    *target = all.into();
}
