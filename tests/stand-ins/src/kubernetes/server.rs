//! The state of the server, and what a request is aimed at. The files beside this one add the verbs.

use std::sync::Arc;

use jiff::Timestamp;
use serde_json::Value;
use tokio::time::Instant;

use super::apply::Applied;
use super::catalog::{Catalog, Resource};
use super::store::{Object, Store};

pub struct Server {
    pub catalog: Catalog,
    pub store: Store,
    started: Instant,
    started_at: Timestamp,
    /// The source of UIDs and generated names. A restore does not turn it back, so neither is ever repeated.
    serial: u64,
}

impl Server {
    #[expect(clippy::disallowed_methods, reason = "it is read once, and tokio's clock moves it on")]
    pub fn new() -> Self {
        Self {
            catalog: Catalog::built_in(),
            store: Store::default(),
            started: Instant::now(),
            started_at: Timestamp::now(),
            serial: 0,
        }
    }

    /// In whole seconds since 1970, which is as exact as Kubernetes' timestamps are.
    pub fn now(&self) -> i64 {
        (self.started_at + self.started.elapsed()).as_second()
    }

    pub fn next_serial(&mut self) -> u64 {
        self.serial += 1;
        self.serial
    }

    /// The serial number is at both ends, because names are often made from only one end of a UID.
    pub fn next_uid(&mut self) -> String {
        let serial = self.next_serial();
        format!("{serial:08x}-0000-4000-a000-{serial:012x}")
    }
}

pub fn timestamp(seconds: i64) -> Value {
    Timestamp::from_second(seconds).expect("the time is within the calendar").to_string().into()
}

/// An object, or a collection if the name is empty.
#[derive(Clone)]
pub struct Target {
    pub resource: Arc<Resource>,
    /// Empty for a cluster-scoped resource, and for a collection across all namespaces.
    pub namespace: String,
    pub name: String,
    pub is_status: bool,
}

impl Target {
    pub fn new(resource: &Arc<Resource>, namespace: &str, name: &str) -> Self {
        let namespace = if resource.is_namespaced { namespace } else { "" };
        Self { resource: resource.clone(), namespace: namespace.into(), name: name.into(), is_status: false }
    }

    pub fn of(resource: &Arc<Resource>, object: &Object) -> Self {
        Self::new(resource, object.namespace(), object.name())
    }
}

#[derive(Default)]
pub struct WriteOptions {
    pub is_dry_run: bool,
    /// Present for a server-side apply.
    pub applied: Option<Applied>,
}
