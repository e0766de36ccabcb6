//! What a test asks about the objects of one namespace, and about what they have in OpenStack.

use std::collections::BTreeSet;

use super::{Json, Value, World, json};

#[derive(Clone)]
pub struct Namespace<'a> {
    pub world: &'a World,
    pub name: String,
}

impl World {
    /// Creates the namespace unless it exists.
    pub fn namespace(&self, name: &str) -> Namespace<'_> {
        if self.kube.get("namespaces", name).is_none() {
            self.object("Namespace", name).create();
        }
        Namespace { world: self, name: name.into() }
    }
}

/// Objects of any kind. A `resource` is a plural or a kind, such as `kuryrports` or `KuryrPort`.
impl Namespace<'_> {
    /// Returns null if the object does not exist, so that a condition can look into it all the same.
    #[track_caller]
    pub fn get(&self, resource: &str, name: &str) -> Value {
        self.world.kube.get(resource, &self.key(name)).unwrap_or_default()
    }

    #[track_caller]
    pub fn has(&self, resource: &str, name: &str) -> bool {
        !self.get(resource, name).is_null()
    }

    #[track_caller]
    pub fn list(&self, resource: &str) -> Vec<Value> {
        let mut objects = self.world.kube.list(resource);
        objects.retain(|object| object["metadata"]["namespace"] == self.name);
        objects
    }

    /// Applies a JSON merge patch.
    #[track_caller]
    pub fn patch(&self, resource: &str, name: &str, changes: Value) -> Value {
        self.world.kube.patch(resource, &self.key(name), changes)
    }

    #[track_caller]
    pub fn patch_status(&self, resource: &str, name: &str, status: Value) -> Value {
        self.world.kube.patch_status(resource, &self.key(name), status)
    }

    /// Like `kubectl delete`, it waits until the object is gone or another has taken its name.
    #[track_caller]
    pub fn delete(&self, resource: &str, name: &str) {
        let old = self.get(resource, name);
        self.world.kube.delete(resource, &self.key(name));
        let is_gone = || self.get(resource, name)["metadata"]["uid"] != old.uid();
        self.world.until(&format!("{resource} {name} to go"), is_gone);
    }

    /// Removes the object at once, in spite of its finalizers and its grace period.
    #[track_caller]
    pub fn remove_by_force(&self, resource: &str, name: &str) {
        self.patch(resource, name, json!({"metadata": {"finalizers": null}}));
        if self.has(resource, name) {
            self.world.kube.force_delete(resource, &self.key(name));
        }
    }

    /// Deletes the namespace itself, and waits until it is gone.
    #[track_caller]
    pub fn delete_namespace(&self) {
        let kube = &self.world.kube;
        kube.delete("namespaces", &self.name);
        self.world.until(&format!("namespace {} to go", self.name), || kube.get("namespaces", &self.name).is_none());
    }

    fn key(&self, name: &str) -> String {
        format!("{}/{name}", self.name)
    }
}

/// Pods.
impl Namespace<'_> {
    /// Waits until the pod runs, and returns it.
    #[track_caller]
    pub fn running(&self, pod: &str) -> Value {
        let find = || Some(self.get("pods", pod)).filter(|pod| pod["status"]["phase"] == "Running");
        self.world.until(&format!("pod {pod} to run"), find)
    }

    /// Waits until the pod runs, and returns its first address.
    #[track_caller]
    pub fn address(&self, pod: &str) -> String {
        self.running(pod)["status"]["podIP"].text().into()
    }

    pub fn is_pending(&self, pod: &str) -> bool {
        self.get("pods", pod)["status"]["phase"] == "Pending"
    }

    /// The pod's containers exit, and leave it in the phase `Succeeded` or `Failed`.
    #[track_caller]
    pub fn finish(&self, pod: &str, phase: &str) {
        self.patch_status("pods", pod, json!({"phase": phase, "conditions": [{"type": "Ready", "status": "False"}]}));
    }

    /// Waits for the pod's annotation, and returns what that says of `eth0`: `port_id`, `mac` and `addresses`.
    #[track_caller]
    pub fn interface(&self, pod: &str) -> Value {
        self.world.until(&format!("the annotation of pod {pod}"), || {
            let pod = self.get("pods", pod);
            let annotation = pod["metadata"]["annotations"]["kuryr.openstack.org/interfaces"].as_str()?;
            Some(annotation.parse::<Value>().unwrap()["eth0"].take())
        })
    }

    /// The id of the port in [`Self::interface`].
    #[track_caller]
    pub fn port_id(&self, pod: &str) -> String {
        self.interface(pod)["port_id"].text().into()
    }

    /// The port in [`Self::interface`], as Neutron has it.
    #[track_caller]
    pub fn port(&self, pod: &str) -> Value {
        self.world.cloud.get("ports", &self.port_id(pod))
    }

    /// Every port that has the pod's mark as its `device_id`. A port from a pool has the pool's.
    #[track_caller]
    pub fn ports_marked_for(&self, pod: &str) -> Vec<Value> {
        self.world.cloud.list(&format!("ports?device_id=pod={}", self.get("pods", pod).uid()))
    }
}

/// Services and NetworkPolicies.
impl Namespace<'_> {
    /// Waits until the Service's KuryrLoadBalancer has settled, and returns its status.
    #[track_caller]
    pub fn settled(&self, service: &str) -> Value {
        self.world.until(&format!("Service {service} to settle"), || self.status_if_settled(service))
    }

    /// The load balancers that have the Service's name, of which there should be one.
    pub fn load_balancers(&self, service: &str) -> Vec<Value> {
        self.world.cloud.list(&format!("loadbalancers?name={}", self.key(service)))
    }

    /// The addresses of the members that Octavia has for the Service.
    pub fn members(&self, service: &str) -> BTreeSet<String> {
        let cloud = &self.world.cloud;
        let load_balancers = self.load_balancers(service);
        let pools = load_balancers.iter().flat_map(|load_balancer| load_balancer["pools"].items());
        let members = pools.flat_map(|pool| cloud.list(&format!("pools/{}/members", pool.id())));
        members.map(|member| member["address"].text().to_owned()).collect()
    }

    /// Waits until the KuryrLoadBalancer has settled on these members, and checks that Octavia has the same.
    #[track_caller]
    pub fn await_members(&self, service: &str, addresses: &[&str]) {
        let wanted = BTreeSet::from_iter(addresses.iter().map(ToString::to_string));
        let has_them = |status: Value| {
            BTreeSet::from_iter(status["members"].items().iter().map(|it| it["ip"].text().to_owned())) == wanted
        };
        let description = format!("Service {service} to have the members {addresses:?}");
        self.world.until(&description, || self.status_if_settled(service).is_some_and(has_them));
        assert_eq!(self.members(service), wanted);
    }

    /// The addresses in `status.loadBalancer` of a Service or an Ingress.
    #[track_caller]
    pub fn external_addresses(&self, resource: &str, name: &str) -> Vec<String> {
        let object = self.get(resource, name);
        object["status"]["loadBalancer"]["ingress"].items().iter().map(|entry| entry["ip"].text().into()).collect()
    }

    /// Whether the KuryrNetworkPolicy says that the present version of the policy is in force.
    #[track_caller]
    pub fn is_applied(&self, policy: &str) -> bool {
        let status = &self.get("kuryrnetworkpolicies", policy)["status"];
        let policy = self.get("networkpolicies", policy);
        status["applied"] == true
            && status["policyUid"] == policy.uid()
            && status["policyGeneration"] == policy["metadata"]["generation"]
    }

    /// Waits until the policy is in force, and returns the status of its KuryrNetworkPolicy.
    #[track_caller]
    pub fn applied(&self, policy: &str) -> Value {
        self.world.until(&format!("policy {policy} to be applied"), || self.is_applied(policy));
        self.get("kuryrnetworkpolicies", policy)["status"].take()
    }

    fn status_if_settled(&self, service: &str) -> Option<Value> {
        Some(self.get("kuryrloadbalancers", service)["status"].clone()).filter(|status| !status["settled"].is_null())
    }
}

/// Events. Those about cluster-wide objects are in the namespace `default`.
impl Namespace<'_> {
    /// The messages of all Events.
    pub fn events(&self) -> Vec<String> {
        self.messages(|_| true)
    }

    /// Waits for an Event with this reason, and returns its message.
    #[track_caller]
    pub fn event(&self, reason: &str) -> String {
        self.event_saying(reason, "")
    }

    /// Waits for an Event with this reason whose message contains these words, and returns the message.
    #[track_caller]
    pub fn event_saying(&self, reason: &str, words: &str) -> String {
        let is_wanted = |event: &Value| event["reason"] == reason && event["message"].text().contains(words);
        self.world.until(&format!("an Event {reason} with '{words}'"), || self.messages(is_wanted).into_iter().next())
    }

    /// Waits for a Warning with this reason about the object of this name, and returns its message.
    #[track_caller]
    pub fn warning(&self, name: &str, reason: &str) -> String {
        let is_wanted = |event: &Value| {
            event["type"] == "Warning" && event["reason"] == reason && event["involvedObject"]["name"] == name
        };
        self.world.until(&format!("a Warning {reason} about {name}"), || self.messages(is_wanted).into_iter().next())
    }

    fn messages(&self, is_wanted: impl Fn(&Value) -> bool) -> Vec<String> {
        self.list("events").iter().filter(|event| is_wanted(event)).map(|it| it["message"].text().into()).collect()
    }
}
