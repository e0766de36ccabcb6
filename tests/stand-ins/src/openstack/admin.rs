//! The calls that a test makes itself, as an administrator of the project `kuryr`.
//!
//! A collection is named by its path under its service's root, such as `ports`, `qos/policies`, `loadbalancers`,
//! `pools/ID/members`, `secrets` or `users`. `quotas` is Neutron's, and `lbaas/quotas` is Octavia's. All methods but
//! [`OpenStack::call`] panic if the call is refused.

use serde_json::{Value, json};

use super::OpenStack;
use super::call::{Call, Caller, Refusal, parse_query};
use super::fields::{Fields, take};
use super::kind::{Kind, Service};

impl OpenStack {
    /// Makes any call, such as `call("PUT", "ports/ID/tags", json!({"tags": ["a"]}))`, and returns the whole body of
    /// the reply. The path may have a query. Pass `Value::Null` for no body.
    pub fn call(&self, method: &str, path: &str, body: Value) -> Result<Value, Refusal> {
        let (path, query) = path.split_once('?').unwrap_or((path, ""));
        let segments = Vec::from_iter(path.split('/'));
        let (service, path) = match segments[0] {
            "lbaas" => (Service::Octavia, &segments[1..]),
            "providers" => (Service::Octavia, &segments[..]),
            first => (Kind::of(first).map_or(Service::Neutron, Kind::service), &segments[..]),
        };
        let call = Call { service, method, path, query: parse_query(query), body, revision: None };
        let mut cloud = self.lock();
        let caller = Caller::admin_of(&cloud.usual_project);
        Ok(cloud.serve(&caller, &call)?.body)
    }

    /// The resources of a collection, oldest first. It may have filters, as in `ports?device_owner=compute:kuryr`.
    /// `members` lists those of all pools.
    #[track_caller]
    pub fn list(&self, collection: &str) -> Vec<Value> {
        if collection.split('?').next() == Some("members") {
            let members = |pool: &Value| self.list(&format!("pools/{}/{collection}", pool.id()));
            return self.list("pools?fields=id").iter().flat_map(members).collect();
        }
        let mut reply = self.expect("GET", collection, Value::Null);
        std::mem::take(reply.items_mut(&last_segment(collection).replace('-', "_")))
    }

    /// The resource with this id, which must exist.
    #[track_caller]
    pub fn get(&self, collection: &str, id: &str) -> Value {
        unwrap(collection, self.expect("GET", &format!("{collection}/{id}"), Value::Null))
    }

    /// The resource with this id, unless it is gone.
    #[track_caller]
    pub fn try_get(&self, collection: &str, id: &str) -> Option<Value> {
        match self.call("GET", &format!("{collection}/{id}"), Value::Null) {
            Ok(reply) => Some(unwrap(collection, reply)),
            Err(refusal) if refusal.status == 404 => None,
            Err(refusal) => panic!("GET {collection}/{id}: {refusal}"),
        }
    }

    /// The resource with this name, of which there must be exactly one.
    #[track_caller]
    pub fn find(&self, collection: &str, name: &str) -> Value {
        let query = form_urlencoded::Serializer::new(String::new()).append_pair("name", name).finish();
        let mut found = self.list(&format!("{collection}?{query}"));
        assert!(found.len() == 1, "there are {} {collection} with the name {name:?}", found.len());
        found.remove(0)
    }

    /// Creates a resource from its bare fields and returns it. It is in the project `kuryr` unless they name another.
    #[track_caller]
    pub fn create(&self, collection: &str, fields: Value) -> Value {
        unwrap(collection, self.expect("POST", collection, wrap(collection, fields)))
    }

    /// Changes these bare fields, and returns the resource. For `quotas` and `lbaas/quotas` the id is a project's.
    #[track_caller]
    pub fn update(&self, collection: &str, id: &str, fields: Value) -> Value {
        let is_keystones = Kind::of(collection).is_some_and(|kind| kind.service() == Service::Keystone);
        let method = if is_keystones { "PATCH" } else { "PUT" };
        unwrap(collection, self.expect(method, &format!("{collection}/{id}"), wrap(collection, fields)))
    }

    /// Deletes a resource. A load balancer is deleted with all its children.
    #[track_caller]
    pub fn delete(&self, collection: &str, id: &str) {
        let query = if last_segment(collection) == "loadbalancers" { "?cascade=true" } else { "" };
        self.expect("DELETE", &format!("{collection}/{id}{query}"), Value::Null);
    }

    #[track_caller]
    pub(super) fn expect(&self, method: &str, path: &str, body: Value) -> Value {
        match self.call(method, path, body) {
            Ok(reply) => reply,
            Err(refusal) => panic!("{method} {path}: {refusal}"),
        }
    }
}

fn last_segment(collection: &str) -> &str {
    let path = collection.split('?').next().unwrap_or_default();
    path.rsplit('/').next().unwrap_or_default()
}

/// The key under which requests and replies hold a resource. Barbican uses none.
fn envelope(collection: &str) -> Option<&'static str> {
    match last_segment(collection) {
        "secrets" => None,
        "quotas" => Some("quota"),
        "network-ip-availabilities" => Some("network_ip_availability"),
        other => Some(Kind::of(other).unwrap_or_else(|| panic!("{collection} is not a collection")).singular()),
    }
}

fn wrap(collection: &str, fields: Value) -> Value {
    match envelope(collection) {
        Some(key) => json!({key: fields}),
        None => fields,
    }
}

fn unwrap(collection: &str, mut reply: Value) -> Value {
    match envelope(collection) {
        Some(key) => take(&mut reply, key),
        None => reply,
    }
}
