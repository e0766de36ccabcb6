//! The Kubernetes API server, with the parts of kube-controller-manager that clean up after a deletion.
//!
//! There is no scheduler, kubelet or EndpointSlice controller, so a test plays those parts itself. Every caller is an
//! administrator, and no admission policy is evaluated. Of the built-in kinds, only the fields that matter to Kuryr are
//! defaulted and validated. Custom resources are held to their whole schema.

mod apply;
mod bootstrap;
mod catalog;
mod controller_manager;
mod defaults;
mod delete;
mod json;
mod patch;
mod read;
mod routes;
mod schema;
mod selector;
mod server;
mod services;
mod status;
mod store;
#[cfg(test)]
mod tests;
mod tokens;
mod validation;
mod watch;
mod write;

use std::sync::{Arc, Mutex, MutexGuard};

use axum::body::Body;
use axum::http::{Request, Response};
use futures::FutureExt;
use futures::future::select_all;
use serde_json::{Value, json};

use self::catalog::Catalog;
use self::json::text;
use self::patch::Patch;
use self::server::{Server, Target, WriteOptions};
use self::status::Status;
use self::store::Store;

/// One cluster. Clones share it.
///
/// The controller calls [`Self::handle`]. The other methods are for tests, and panic if the server refuses. They take
/// a `resource` by its plural or its kind (`"pods"`, `"Pod"`), and a `key` as `"namespace/name"` or just `"name"`.
/// Where a namespace is needed and none is given, it is `default`.
#[derive(Clone)]
pub struct Kubernetes(Arc<Mutex<Server>>);

/// A backup of etcd, from [`Kubernetes::snapshot`].
pub struct Snapshot {
    catalog: Catalog,
    store: Store,
}

impl Default for Kubernetes {
    fn default() -> Self {
        Self::new()
    }
}

impl Kubernetes {
    /// A dual-stack cluster with no nodes, no custom resource definitions, and nothing of Kuryr's.
    pub fn new() -> Self {
        let this = Self(Arc::new(Mutex::new(Server::new())));
        bootstrap::populate(&this);
        this.compact();
        this
    }

    /// Answers one request. Only the path and query of its URI count. The body of a watch is a stream.
    pub async fn handle(&self, request: Request<Body>) -> Response<Body> {
        let (head, body) = request.into_parts();
        let answer = match axum::body::to_bytes(body, usize::MAX).await {
            Ok(body) => routes::answer(self, &head, &body),
            Err(error) => Err(Status::bad_request(error.to_string())),
        };
        answer.unwrap_or_else(routes::refusal)
    }

    /// Returns the object as it was stored. It needs a `kind`, and may leave out its `apiVersion`.
    #[track_caller]
    pub fn create(&self, object: Value) -> Value {
        let target = self.target(text(&object["kind"]), text(&object["metadata"]["name"]));
        let target = match object["metadata"]["namespace"].as_str() {
            Some(namespace) if target.resource.is_namespaced => Target { namespace: namespace.into(), ..target },
            _ => target,
        };
        let outcome = self.server().create(&target, object, &WriteOptions::default());
        accepted(outcome).value.clone()
    }

    /// Returns the object, if it exists.
    #[track_caller]
    pub fn get(&self, resource: &str, key: &str) -> Option<Value> {
        let target = self.target(resource, key);
        self.server().get(&target).ok().map(|object| object.value.clone())
    }

    /// Returns the objects of all namespaces, ordered by namespace and name.
    #[track_caller]
    pub fn list(&self, resource: &str) -> Vec<Value> {
        let resource = self.target(resource, "").resource;
        self.server().store.objects(&resource).map(|object| object.value.clone()).collect()
    }

    /// Applies a JSON merge patch, and returns the result. A test may set a pod's `spec.nodeName` this way.
    #[track_caller]
    pub fn patch(&self, resource: &str, key: &str, changes: Value) -> Value {
        self.merge(&self.target(resource, key), changes)
    }

    /// Merges `status` into the object's status, through the status subresource. Returns the whole object.
    #[track_caller]
    pub fn patch_status(&self, resource: &str, key: &str, status: Value) -> Value {
        let target = self.target(resource, key);
        assert!(target.resource.has_status, "{resource} has no status subresource, so use `patch`");
        self.merge(&Target { is_status: true, ..target }, json!({"status": status}))
    }

    /// Like `kubectl delete --wait=false`. A pod that runs on a node stays until [`Self::force_delete`] ends it.
    #[track_caller]
    pub fn delete(&self, resource: &str, key: &str) {
        self.delete_with(resource, key, &Value::Null);
    }

    /// Deletes with no grace period, as kubelet does once a pod has stopped. Finalizers still hold the object.
    #[track_caller]
    pub fn force_delete(&self, resource: &str, key: &str) {
        self.delete_with(resource, key, &json!({"gracePeriodSeconds": 0}));
    }

    /// Whether the resource is built in or has been defined. The other methods panic on one that is neither.
    pub fn serves(&self, resource: &str) -> bool {
        self.server().catalog.named(resource).is_some()
    }

    /// Completes at the first change to any object after this call, even if it is awaited only later.
    pub fn changed(&self) -> impl Future<Output = ()> + Send + use<> {
        self.server().store.next_change()
    }

    /// Like [`Self::changed`], for the objects of these resources only.
    #[track_caller]
    pub fn changed_in(&self, resources: &[&str]) -> impl Future<Output = ()> + Send + use<> {
        let mut changes = Vec::new();
        for resource in resources {
            let resource = self.target(resource, "").resource;
            changes.push(Box::pin(self.server().store.feed(&resource).next_change()));
        }
        select_all(changes).map(drop)
    }

    /// Forgets all resource versions so far. Open watches go on, and one that is resumed gets 410 Gone.
    pub fn compact(&self) {
        self.server().store.compact();
    }

    /// Keeps further changes of this resource from all watches, so that caches go stale. Gets and lists stay current.
    #[track_caller]
    pub fn hold_events(&self, resource: &str) {
        let resource = self.target(resource, "").resource;
        self.server().store.hold(&resource);
    }

    /// Delivers what [`Self::hold_events`] has kept back, in order.
    #[track_caller]
    pub fn release_events(&self, resource: &str) {
        let resource = self.target(resource, "").resource;
        self.server().store.feed(&resource).release();
    }

    /// Ends every open watch, as a restart of the API server does. After [`Self::compact`], clients must list again.
    pub fn end_watches(&self) {
        self.server().store.end_watches();
    }

    /// Takes a backup of all objects.
    pub fn snapshot(&self) -> Snapshot {
        let server = self.server();
        Snapshot { catalog: server.catalog.clone(), store: server.store.clone() }
    }

    /// Restores a backup, ends all watches, and forgets which events were being held.
    ///
    /// Resource versions go back, as after a plain `etcdutl snapshot restore`, so a client that resumes its watch
    /// misses all changes until the versions have caught up with its own.
    pub fn restore(&self, snapshot: &Snapshot) {
        let mut server = self.server();
        server.catalog = snapshot.catalog.clone();
        server.store.restore(&snapshot.store);
    }

    /// Like [`Self::restore`] with `--bump-revision` and `--mark-compacted`, which make every client list again.
    pub fn restore_with_bumped_revision(&self, snapshot: &Snapshot) {
        let reached = self.server().store.version;
        self.restore(snapshot);
        self.server().store.version = reached.max(snapshot.store.version);
        self.compact();
    }

    fn server(&self) -> MutexGuard<'_, Server> {
        self.0.lock().expect("the Kubernetes stand-in has panicked")
    }

    #[track_caller]
    fn target(&self, resource: &str, key: &str) -> Target {
        let Some(found) = self.server().catalog.named(resource) else {
            panic!("the cluster has no resource {resource:?}");
        };
        let (namespace, name) = key.split_once('/').unwrap_or(("default", key));
        Target::new(&found, namespace, name)
    }

    #[track_caller]
    fn merge(&self, target: &Target, changes: Value) -> Value {
        let outcome = self.server().patch(target, Patch::Merge(changes), &WriteOptions::default());
        accepted(outcome).value.clone()
    }

    #[track_caller]
    fn delete_with(&self, resource: &str, key: &str, options: &Value) {
        let target = self.target(resource, key);
        let outcome = self.server().delete(&target, options);
        accepted(outcome);
    }
}

#[track_caller]
fn accepted<T>(outcome: Result<T, Status>) -> T {
    match outcome {
        Ok(value) => value,
        Err(status) => panic!("Kubernetes answered {}: {}", status.code, status.message),
    }
}
