//! [`Cluster`], the client that reads, lists and writes Kubernetes objects. Every request has a timeout.

use std::sync::Arc;
use std::time::Duration;

use ipnet::IpNet;
use kube::api::{
    DeleteParams, GetParams, ListParams, ObjectList, ObjectMeta, Patch, PatchParams, PostParams, Preconditions,
};
use kube::core::Request;
use kube::{Client, Resource};
use serde::de::{DeserializeOwned, IgnoredAny};
use serde::{Deserialize, Serialize};
use serde_json::{Value, json};
use tokio::sync::Semaphore;

use super::Error;
use super::connection::{ClientKind, Connection};
use crate::api::mark::ClusterId;
use crate::api::namespace::Namespace;
use crate::api::restore_counter::CounterLease;
use crate::api::service::ServiceCidr;
use crate::api::{Object, ObjectKey};
use crate::config::{Kubernetes, Problem};
use crate::runtime::Transport;

const PAGE_SIZE: u32 = 500;
/// The limit on concurrent requests, not counting watches. A backlog that was sent all at once would slow the API
/// server so much that the Lease could expire.
const CALLS_AT_ONCE: usize = 16;
pub(super) const FIELD_MANAGER: &str = "kuryr";

#[derive(Clone)]
pub struct Cluster {
    pub(super) client: Client,
    pub(super) connection: Arc<Connection>,
    pub(super) timeout: Duration,
    in_flight: Arc<Semaphore>,
}

pub(super) type BuiltRequest = Result<http::Request<Vec<u8>>, kube::core::request::Error>;

fn collection<K: Object>(namespace: &str) -> Request {
    Request::new(K::Kind::url_path(&(), Some(namespace).filter(|namespace| !namespace.is_empty())))
}

impl Cluster {
    /// Reads the credentials. This does not call the API server, so it succeeds even if the server is down.
    pub async fn new(settings: &Kubernetes) -> Result<Self, Problem> {
        Self::over(Transport::Network, settings).await
    }

    pub async fn over(transport: Transport, settings: &Kubernetes) -> Result<Self, Problem> {
        Ok(Self::with_connection(
            Connection::open(settings.clone(), transport)?,
            ClientKind::Work,
            settings.read_timeout,
        ))
    }

    fn with_connection(connection: Arc<Connection>, lane: ClientKind, timeout: Duration) -> Self {
        Self {
            client: connection.clone().client(lane),
            connection,
            timeout,
            in_flight: Semaphore::new(CALLS_AT_ONCE).into(),
        }
    }

    /// Returns the error for a request that got no answer.
    pub fn unreachable(&self, cause: String) -> Error {
        self.connection.unreachable(cause)
    }

    /// Returns a client with its own connections and request limit, so that renewing the Lease never queues behind
    /// other work.
    pub fn for_the_lease(&self) -> Self {
        Self::with_connection(self.connection.clone(), ClientKind::Lease, self.timeout)
    }

    pub async fn get<K: Object>(&self, key: &ObjectKey) -> Result<Option<K>, Error> {
        match self.send(collection::<K>(&key.namespace).get(&key.name, &GetParams::default())).await {
            Err(Error::NotFound(_)) => Ok(None),
            outcome => outcome.map(Some),
        }
    }

    pub async fn list<K: Object>(&self) -> Result<Vec<K>, Error> {
        self.list_pages(|params| collection::<K>("").list(params)).await
    }

    /// Lists the objects that match the field selector. An empty `namespace` means all namespaces.
    pub async fn list_where<K: Object>(&self, namespace: &str, fields: &str) -> Result<Vec<K>, Error> {
        self.list_pages(|params| collection::<K>(namespace).list(&params.clone().fields(fields))).await
    }

    pub async fn list_labelled<K: Object>(&self, key: &str, value: &str) -> Result<Vec<K>, Error> {
        self.list_pages(|params| collection::<K>("").list(&params.clone().labels(&format!("{key}={value}")))).await
    }

    /// Like [`Self::get`], but needs only the `list` permission.
    pub async fn get_by_list<K: Object>(&self, key: &ObjectKey) -> Result<Option<K>, Error> {
        match self.list_where(&key.namespace, &format!("metadata.name={}", key.name)).await {
            Err(Error::NotFound(_)) => Ok(None),
            listed => Ok(listed?.pop()),
        }
    }

    /// Returns an empty list if the cluster does not serve the kind.
    pub async fn list_if_defined<K: Object>(&self) -> Result<Vec<K>, Error> {
        match self.list().await {
            Err(Error::NotFound(_)) => Ok(Vec::new()),
            listed => listed,
        }
    }

    /// Returns the id that marks this cluster's resources in OpenStack: `configured`, or else the UID of the
    /// `kube-system` namespace.
    pub async fn id(&self, configured: Option<&str>) -> Result<ClusterId, Error> {
        let lease = match self.get::<CounterLease>(&CounterLease::key()).await {
            // The roles of release 11.0.0 do not allow reading the Lease, but then no controller has written it either.
            Err(Error::Forbidden(_)) => None,
            other => other?,
        };
        let first = lease.as_ref().and_then(CounterLease::first_cluster_id);
        if let Some(id) = configured {
            return Ok(ClusterId::new(id, first));
        }
        let namespace = self.get::<Namespace>(&ObjectKey::cluster_wide("kube-system")).await?;
        let missing = || Error::NotFound("namespace kube-system; check [kubernetes] api_root".into());
        Ok(ClusterId::new(&namespace.and_then(|namespace| namespace.metadata.uid).ok_or_else(missing)?, first))
    }

    /// Returns the ranges of the ServiceCIDR objects. Kubernetes before 1.33 has none.
    pub async fn service_ranges(&self) -> Result<Vec<IpNet>, Error> {
        let published = self.list_if_defined::<ServiceCidr>().await?;
        Ok(IpNet::aggregate(&published.into_iter().flat_map(|range| range.spec.cidrs).collect()))
    }

    /// Lists the objects' metadata with a consistent read, so the answer never comes from a stale cache of the API
    /// server.
    pub async fn list_metadata<K: Object>(&self, namespace: &str) -> Result<Vec<ObjectMeta>, Error> {
        #[derive(Clone, Deserialize)]
        struct Item {
            metadata: ObjectMeta,
        }
        let items: Vec<Item> = self.list_pages(|params| collection::<K>(namespace).list_metadata(params)).await?;
        Ok(items.into_iter().map(|item| item.metadata).collect())
    }

    async fn list_pages<T: Clone + DeserializeOwned>(
        &self,
        request: impl Fn(&ListParams) -> BuiltRequest,
    ) -> Result<Vec<T>, Error> {
        let mut all = Vec::new();
        let mut params = ListParams::default().limit(PAGE_SIZE);
        loop {
            let page: ObjectList<T> = self.send(request(&params)).await?;
            all.extend(page.items);
            match page.metadata.continue_.filter(|token| !token.is_empty()) {
                Some(token) => params = params.continue_token(&token),
                None => return Ok(all),
            }
        }
    }

    pub async fn create<K: Object + Serialize>(&self, object: &K) -> Result<K, Error> {
        let mut body = json!(object);
        body["apiVersion"] = K::Kind::api_version(&()).into();
        body["kind"] = K::Kind::kind(&()).into();
        let params = PostParams { field_manager: Some(FIELD_MANAGER.into()), ..PostParams::default() };
        let namespace = ObjectKey::of(&object.object_meta()).namespace;
        self.send(collection::<K>(&namespace).create(&params, body.to_string().into_bytes())).await
    }

    /// Merges `changes` into the object, provided that it has not changed since `object` was read.
    pub async fn update<K: Object>(&self, object: &K, mut changes: Value) -> Result<K, Error> {
        changes["metadata"]["resourceVersion"] = json!(object.object_meta().resource_version);
        self.patch(&ObjectKey::of(&object.object_meta()), Patch::Merge(changes)).await
    }

    pub async fn patch<K: Object>(&self, key: &ObjectKey, patch: Patch<Value>) -> Result<K, Error> {
        let force = matches!(patch, Patch::Apply(_));
        let params = PatchParams { force, ..PatchParams::apply(FIELD_MANAGER) };
        self.send(collection::<K>(&key.namespace).patch(&key.name, &params, &patch)).await
    }

    /// Creates or updates the object with server-side apply.
    pub async fn apply<K: Object>(&self, key: &ObjectKey, mut object: Value) -> Result<K, Error> {
        object["apiVersion"] = K::Kind::api_version(&()).into();
        object["kind"] = K::Kind::kind(&()).into();
        self.patch(key, Patch::Apply(object)).await
    }

    /// Removes a finalizer from an object of a built-in kind. The UID keeps the patch from applying to a new object
    /// with the same name.
    pub async fn remove_finalizer<K: Object>(&self, object: &K, finalizer: &str) -> Result<(), Error> {
        if object.object_meta().finalizers.iter().flatten().any(|name| name == finalizer) {
            let metadata = json!({"uid": object.object_meta().uid, "$deleteFromPrimitiveList/finalizers": [finalizer]});
            self.patch::<K>(&ObjectKey::of(&object.object_meta()), Patch::Strategic(json!({"metadata": metadata})))
                .await?;
        }
        Ok(())
    }

    /// Applies a JSON patch. A failed `test` operation is reported as a conflict.
    pub async fn json_patch<K: Object>(&self, key: &ObjectKey, operations: Value) -> Result<K, Error> {
        let operations =
            serde_json::from_value(operations).map_err(|error| Error::from_status(400, &error.to_string()));
        match self.patch(key, Patch::Json(operations?)).await {
            Err(Error::Refused { code: 422, message }) => Err(Error::Conflict(message)),
            outcome => outcome,
        }
    }

    pub async fn set_status<K: Object>(&self, key: &ObjectKey, status: impl Serialize) -> Result<K, Error> {
        self.patch_status(key, json!({"status": status})).await
    }

    /// Like [`Self::update`], but for the status. Use it where others write the status too.
    pub async fn update_status<K: Object>(&self, object: &K, status: Value) -> Result<K, Error> {
        let changes = json!({"metadata": {"resourceVersion": object.object_meta().resource_version}, "status": status});
        self.patch_status(&ObjectKey::of(&object.object_meta()), changes).await
    }

    async fn patch_status<K: Object>(&self, key: &ObjectKey, changes: Value) -> Result<K, Error> {
        let params = PatchParams::apply(FIELD_MANAGER);
        let patch = Patch::Merge(changes);
        self.send(collection::<K>(&key.namespace).patch_subresource("status", &key.name, &params, &patch)).await
    }

    /// Removes our finalizer from the object and deletes it. A new object with the same name is left alone.
    pub async fn finalize_and_delete<K: Object>(&self, object: &K, finalizer: &str) -> Result<(), Error> {
        let key = ObjectKey::of(&object.object_meta());
        // Kubernetes' garbage collector changes the object at the same time, so the patch tests the UID instead of the
        // resource version.
        if let Some(index) = object.object_meta().finalizers.iter().flatten().position(|name| name == finalizer) {
            let path = format!("/metadata/finalizers/{index}");
            let operations = json!([
                {"op": "test", "path": "/metadata/uid", "value": object.object_meta().uid},
                {"op": "test", "path": path, "value": finalizer},
                {"op": "remove", "path": path},
            ]);
            if self.json_patch::<K>(&key, operations).await?.object_meta().deletion_timestamp.is_some() {
                return Ok(());
            }
        }
        self.delete(object).await
    }

    /// Deletes the object, but never a new one with the same name. Succeeds if it is already gone.
    pub async fn delete<K: Object>(&self, object: &K) -> Result<(), Error> {
        let key = ObjectKey::of(&object.object_meta());
        let same_uid = Preconditions { uid: object.object_meta().uid.clone(), resource_version: None };
        let request =
            collection::<K>(&key.namespace).delete(&key.name, &DeleteParams::default().preconditions(same_uid));
        match self.send::<IgnoredAny>(request).await {
            Err(error) if error.is_outdated() => Ok(()),
            outcome => outcome.map(drop),
        }
    }

    pub(super) async fn send<T: DeserializeOwned>(&self, request: BuiltRequest) -> Result<T, Error> {
        let request = request.map_err(|error| Error::from_status(400, &error.to_string()))?;
        let call = async {
            let _permit = self.in_flight.acquire().await;
            self.client.request(request).await
        };
        match tokio::time::timeout(self.timeout, call).await {
            Ok(outcome) => outcome.map_err(|error| self.connection.explain(&error)),
            Err(_) => Err(self.connection.unreachable(format!("no answer in {} s", self.timeout.as_secs()))),
        }
    }
}
