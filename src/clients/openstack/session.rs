//! Every call to OpenStack goes through the session, which limits, logs and counts the calls. A reload can replace its
//! credentials.

use std::sync::{Arc, Mutex};
use std::time::Duration;

use reqwest::Method;
use serde_json::Value;
use tokio::time::Instant;
use tracing::{debug, info};

use super::concurrency_limit::ConcurrencyLimit;
use super::http::Reply;
use super::urgency::{Priority, UrgentWork};
use super::{Account, Error};
use crate::api::membership::CallLimits;
use crate::config::{Cloud, Problem};
use crate::runtime::{Transport, lock, metrics};

pub struct Service {
    pub name: &'static str,
    pub catalog_type: &'static str,
    /// The API version to call. The URL in the catalog may or may not end in a version already.
    pub version: &'static str,
    /// Selects the service's limit on concurrent calls. The limits are separate, so that a hanging Octavia cannot block
    /// the calls to Neutron that pods wait for.
    in_flight: fn(&Session) -> &ConcurrencyLimit,
}

pub const NEUTRON: Service =
    Service { name: "Neutron", catalog_type: "network", version: "v2.0", in_flight: |session| &session.neutron_calls };
pub const OCTAVIA: Service = Service {
    name: "Octavia",
    catalog_type: "load-balancer",
    version: "v2",
    in_flight: |session| &session.octavia_calls,
};
pub const BARBICAN: Service = Service {
    name: "Barbican",
    catalog_type: "key-manager",
    version: "v1",
    in_flight: |session| &session.octavia_calls,
};
pub const KEYSTONE: Service =
    Service { name: "Keystone", catalog_type: "identity", version: "v3", in_flight: |session| &session.keystone_calls };

pub struct Call<'a> {
    pub method: Method,
    pub path: &'a [&'a str],
    pub query: &'a [(&'a str, &'a str)],
    pub body: Option<Value>,
    /// Neutron refuses the call with 412 if the resource no longer has this revision number.
    pub revision: Option<u64>,
}

impl<'a> Call<'a> {
    pub fn get(path: &'a [&'a str], query: &'a [(&'a str, &'a str)]) -> Self {
        Self { method: Method::GET, path, query, body: None, revision: None }
    }

    pub fn write(method: Method, path: &'a [&'a str], body: Option<Value>) -> Self {
        Self { method, path, query: &[], body, revision: None }
    }

    /// Returns how long this call may be held back while urgent work is running.
    pub(super) fn max_delay(&self, service: &Service) -> Duration {
        match (&self.method, resource_of(self.path)) {
            (&Method::GET, _) => Duration::ZERO,
            // Removing members cannot wait, because their pods may already be gone.
            (method, "members") if method != Method::POST => Duration::ZERO,
            _ if service.name == OCTAVIA.name => Duration::MAX,
            // One second is enough to restrict one pod's port, and adds little delay for a pod that waits for this
            // security group.
            (_, "security-groups" | "security-group-rules") => Duration::from_secs(1),
            _ => Duration::ZERO,
        }
    }
}

pub struct Session {
    account: Mutex<Arc<Account>>,
    pub(super) urgent_work: UrgentWork,
    neutron_calls: ConcurrencyLimit,
    octavia_calls: ConcurrencyLimit,
    keystone_calls: ConcurrencyLimit,
}

impl Session {
    pub fn new(cloud: Cloud) -> Result<Arc<Self>, Problem> {
        Self::over(Transport::Network, cloud)
    }

    pub fn over(transport: Transport, cloud: Cloud) -> Result<Arc<Self>, Problem> {
        Ok(Arc::new(Self {
            account: Mutex::new(Arc::new(Account::over(transport, cloud)?)),
            urgent_work: UrgentWork::default(),
            neutron_calls: ConcurrencyLimit::new(CallLimits::TOTAL.neutron),
            octavia_calls: ConcurrencyLimit::new(CallLimits::TOTAL.octavia),
            keystone_calls: ConcurrencyLimit::new(4),
        }))
    }

    pub fn account(&self) -> Arc<Account> {
        lock(&self.account).clone()
    }

    pub fn limit_calls(&self, calls: CallLimits) {
        self.neutron_calls.set_limit(calls.neutron);
        self.octavia_calls.set_limit(calls.octavia);
    }

    /// Returns how many calls can be in flight. After the limit is lowered, this stays above it until the earlier calls
    /// have ended.
    pub fn max_calls_in_flight(&self) -> CallLimits {
        CallLimits { neutron: self.neutron_calls.issued(), octavia: self.octavia_calls.issued() }
    }

    /// Returns whether Keystone's catalog lists Octavia.
    pub async fn has_octavia(&self) -> Result<bool, Error> {
        Ok(self.account().auth_token().await?.endpoints(OCTAVIA.catalog_type).next().is_some())
    }

    pub fn has_same_credentials(&self, other: &Self) -> bool {
        self.account().fingerprint == other.account().fingerprint
    }

    /// Switches to the other session's credentials. Calls that are in flight finish with the old ones.
    pub fn take_credentials_of(&self, other: &Self) {
        let account = other.account();
        *lock(&self.account) = account;
    }

    pub(super) async fn call(&self, service: &Service, call: Call<'_>) -> Result<Reply, Error> {
        let priority = Priority::of_caller();
        if priority == Priority::Ordinary {
            self.urgent_work.wait_until_idle(call.max_delay(service)).await;
        }
        let _permit = (service.in_flight)(self).acquire(priority).await;
        let began = Instant::now();
        let outcome = self.account().call(service, &call).await;
        let name = service.name;
        let method = call.method.as_str();
        let took = began.elapsed();
        metrics::OPENSTACK_CALLS.of([name, method, resource_of(call.path), outcome_label(&outcome)]).inc();
        metrics::OPENSTACK_SECONDS.of([name, method]).observe(took.as_secs_f64());
        let request_id = outcome.as_ref().map_or_else(Error::request_id, Reply::request_id);
        let result = outcome.as_ref().map_or_else(ToString::to_string, |_| "done.".into());
        let line = format!("{name} {method} {} took {took:.0?}: {result}", call.path.join("/"));
        // Writes are logged at info level, because those are what an operator will look for in OpenStack's own log.
        match request_id {
            Some(id) if call.method != Method::GET => info!(request_id, "{line} ({id})"),
            _ => debug!(request_id, "{line} ({})", request_id.unwrap_or("no request id")),
        }
        outcome
    }
}

/// Returns the kind of resource, as a metric label. It is never an id, which keeps the number of series small.
fn resource_of<'a>(path: &[&'a str]) -> &'a str {
    match path {
        ["lbaas", "pools" | "l7policies", _, resource, ..] | ["lbaas", resource, ..] | [resource, ..] => resource,
        [] => "",
    }
}

fn outcome_label(outcome: &Result<Reply, Error>) -> &'static str {
    match outcome {
        Ok(_) => "ok",
        Err(Error::Refused(refusal)) if refusal.status.is_server_error() => "server_error",
        Err(Error::Refused(_)) => "refused",
        Err(Error::NoAnswer { .. }) => "no_answer",
        Err(Error::Unreachable { .. }) => "unreachable",
        Err(Error::Config(_)) => "misconfigured",
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_call_is_counted_by_its_kind_of_resource() {
        assert_eq!(resource_of(&["ports", "id", "tags"]), "ports");
        assert_eq!(resource_of(&["lbaas", "pools", "id"]), "pools");
        assert_eq!(resource_of(&["lbaas", "pools", "id", "members", "id"]), "members");
    }
}
