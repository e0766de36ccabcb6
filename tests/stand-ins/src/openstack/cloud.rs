//! All that one cloud remembers, and the way from a call to its service.

use std::collections::BTreeSet;

use jiff::Timestamp;
use tokio::time::Instant;

use super::call::{Call, Caller, Reply, Result};
use super::kind::Service;
use super::options::Options;
use super::store::Store;
use super::{barbican, keystone, neutron, octavia};

pub struct Cloud {
    url: String,
    pub options: Options,
    pub store: Store,
    pub keystone: keystone::State,
    pub neutron: neutron::State,
    pub octavia: octavia::State,
    /// The project in which a test's own calls create things.
    pub usual_project: String,
    pub not_imitated: BTreeSet<String>,
    created: Instant,
    created_by_wall_clock: Timestamp,
}

impl Cloud {
    #[expect(clippy::disallowed_methods, reason = "later times are counted from this one, on tokio's clock")]
    pub fn new(url: &str, options: Options) -> Self {
        Self {
            url: url.trim_end_matches('/').into(),
            options,
            store: Store::new(),
            keystone: keystone::State::default(),
            neutron: neutron::State::default(),
            octavia: octavia::State::default(),
            usual_project: String::new(),
            not_imitated: BTreeSet::new(),
            created: Instant::now(),
            created_by_wall_clock: Timestamp::now(),
        }
    }

    pub fn time_at(&self, instant: Instant) -> Timestamp {
        self.created_by_wall_clock + (instant - self.created)
    }

    pub fn now(&self) -> Timestamp {
        self.time_at(Instant::now())
    }

    /// The URL that the catalog lists.
    pub fn endpoint(&self, service: Service) -> String {
        format!("{}/{}", self.url, service.catalog_type())
    }

    pub fn url_of(&self, service: Service, path: &[&str]) -> String {
        format!("{}/{}/{}", self.endpoint(service), service.root().join("/"), path.join("/"))
    }

    /// Serves one call in one transaction.
    pub fn serve(&mut self, caller: &Caller, call: &Call<'_>) -> Result<Reply> {
        self.store.commit();
        let outcome = self.route(caller, call);
        if let Err(refusal) = &outcome {
            self.store.roll_back();
            if refusal.is_not_imitated() {
                let Call { service, method, path, .. } = call;
                self.not_imitated.insert(format!("{service:?} {method} {}: {}", path.join("/"), refusal.message));
            }
        }
        outcome
    }

    fn route(&mut self, caller: &Caller, call: &Call<'_>) -> Result<Reply> {
        match (call.service, call.method) {
            (_, "GET") => {}
            (Service::Octavia, "DELETE") => call.allow_parameters(&["cascade"])?,
            _ => call.allow_parameters(&[])?,
        }
        match call.service {
            Service::Keystone => keystone::serve(self, caller, call),
            Service::Neutron => neutron::serve(self, caller, call),
            Service::Octavia => octavia::serve(self, caller, call),
            Service::Barbican => barbican::serve(self, caller, call),
        }
    }
}
