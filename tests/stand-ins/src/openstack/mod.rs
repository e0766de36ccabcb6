//! An in-memory OpenStack: Keystone, Neutron, Octavia and Barbican.
//!
//! The controller reaches it through [`OpenStack::handle`]. A test reaches the same code through the synchronous
//! methods in `admin.rs`, and does what no API can do through those in `controls.rs`. A call or a field that is not
//! imitated is answered with 501, and is listed by [`OpenStack::not_imitated`].

mod admin;
mod barbican;
mod call;
mod cloud;
mod controls;
mod fields;
mod http;
mod keystone;
mod kind;
mod listing;
mod neutron;
mod octavia;
mod options;
mod store;
#[cfg(test)]
mod tests;
mod topology;

use std::sync::{Arc, Mutex, MutexGuard, PoisonError};

pub use self::call::Refusal;
use self::cloud::Cloud;
pub use self::options::{Backend, OctaviaRelease, Options, Plugging, Release};
pub use self::topology::Ids;

/// A handle to one cloud. Its clones share that cloud.
#[derive(Clone)]
pub struct OpenStack {
    cloud: Arc<Mutex<Cloud>>,
    ids: Arc<Ids>,
}

impl OpenStack {
    /// A cloud with the lab's project, user, networks, router and hosts. The user `kuryr` has the password `kuryr`.
    ///
    /// `url` is an origin such as `http://openstack.test`, and Keystone is at `{url}/identity/v3`. A test with a paused
    /// clock must call this inside its runtime.
    pub fn new(url: &str, options: Options) -> Self {
        let cloud = Arc::new(Mutex::new(Cloud::new(url, options)));
        let mut openstack = Self { cloud, ids: Arc::default() };
        openstack.ids = Arc::new(topology::create(&openstack));
        openstack
    }

    /// The ids of what a new cloud has.
    pub fn ids(&self) -> &Ids {
        &self.ids
    }

    /// Nothing runs in the background, so Octavia first finishes whatever work has become due.
    fn lock(&self) -> MutexGuard<'_, Cloud> {
        let mut cloud = self.cloud.lock().unwrap_or_else(PoisonError::into_inner);
        octavia::provisioning::finish_due(&mut cloud);
        cloud
    }
}
