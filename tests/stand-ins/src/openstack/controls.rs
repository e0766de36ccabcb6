//! What a test can do to the cloud that no API offers: the work of hosts, of time, and of an operator with a shell.

use std::time::Duration;

use base64::prelude::{BASE64_STANDARD, Engine};
use serde_json::{Value, json};

use super::fields::Fields;
use super::kind::Kind;
use super::neutron::{binding, extensions};
use super::octavia::provisioning;
use super::{OpenStack, Plugging, Release};

impl OpenStack {
    /// Each call so far that was answered with 501 because the stand-in lacks it. A test should end with none.
    pub fn not_imitated(&self) -> Vec<String> {
        self.lock().not_imitated.iter().cloned().collect()
    }

    /// Creates a user with these roles in the project `kuryr`, and returns its id. The roles are `admin`, `manager`,
    /// `member`, `reader` and `service`.
    pub fn add_user(&self, name: &str, password: &str, roles: &[&str]) -> String {
        let user = self.create("users", json!({"name": name, "password": password}));
        let project = self.lock().usual_project.clone();
        for role in roles {
            let role = self.find("roles", role);
            self.expect("PUT", &format!("projects/{project}/users/{}/roles/{}", user.id(), role.id()), Value::Null);
        }
        user.id().into()
    }

    /// Logs in with a password, and returns a token for the project `kuryr`.
    pub fn issue_token(&self, user: &str, password: &str) -> String {
        let mut cloud = self.lock();
        let user = json!({"name": user, "domain": {"id": "default"}, "password": password});
        let identity = json!({"methods": ["password"], "password": {"user": user}});
        let auth = json!({"identity": identity, "scope": {"project": {"id": cloud.usual_project}}});
        let reply = super::keystone::tokens::issue(&mut cloud, &auth);
        reply.ok().and_then(|reply| reply.token).expect("Keystone refused the login")
    }

    /// Every service answers 401 to the tokens that have been issued so far.
    pub fn revoke_tokens(&self) {
        self.lock().keystone.tokens.clear();
    }

    /// Sets how long later tokens last. The default is an hour.
    pub fn set_token_lifetime(&self, lifetime: Duration) {
        self.lock().keystone.token_lifetime = lifetime;
    }

    /// Gives Neutron a live agent on this host, so that ports can be bound to it. A new cloud has `node1` and
    /// `node2.lab.test`. If the host is known, this changes how ports are bound to it from here on.
    pub fn add_host(&self, host: &str, plugging: Plugging) {
        binding::add_agent(&mut self.lock(), host, plugging);
    }

    /// Binding to a host fails while its agent is dead.
    pub fn set_agent_alive(&self, host: &str, is_alive: bool) {
        let agent = self.list(&format!("agents?host={host}")).pop().unwrap_or_else(|| panic!("{host} has no agent"));
        self.overwrite("agents", agent.id(), json!({"alive": is_alive}));
    }

    /// The host has plugged the port into its bridge. The port is ACTIVE for as long as it is also enabled and bound
    /// to that host, and so are its subports. The port need not exist.
    pub fn plug(&self, port: &str, host: &str) {
        binding::set_plugged(&mut self.lock(), port, host, true);
    }

    /// Undoes [`Self::plug`].
    pub fn unplug(&self, port: &str, host: &str) {
        binding::set_plugged(&mut self.lock(), port, host, false);
    }

    /// Takes an extension from Neutron, with its calls and fields. It must be `qos`, `dns-integration`, `trunk`,
    /// `address-scope`, `stateful-security-group` or `router-enable-snat`.
    pub fn remove_extension(&self, alias: &str) {
        extensions::remove(&mut self.lock(), alias);
    }

    /// Installs another release of Neutron, which keeps all resources as they are.
    pub fn set_neutron_release(&self, release: Release) {
        self.lock().options.neutron = release;
    }

    /// Replaces Octavia's providers. To add Octavia to the catalog or take it out, update `enabled` of the service
    /// named `octavia` in the collection `services`.
    pub fn set_providers(&self, providers: &[&'static str]) {
        self.lock().options.providers = providers.into();
    }

    /// Sets how long a load balancer stays in PENDING_* after each later write. The default is a second.
    pub fn set_provisioning_time(&self, time: Duration) {
        self.lock().octavia.provisioning_time = time;
    }

    /// Octavia finishes all its work at once, except on load balancers that are held.
    pub fn finish_provisioning(&self) {
        provisioning::finish_all(&mut self.lock());
    }

    /// The load balancer stays in its PENDING_* status, or goes to PENDING_UPDATE, until it is released.
    pub fn hold(&self, load_balancer: &str) {
        provisioning::hold(&mut self.lock(), load_balancer).expect("only a load balancer that exists can be held");
    }

    /// Undoes [`Self::hold`], and finishes the work on that load balancer at once.
    pub fn release(&self, load_balancer: &str) {
        provisioning::release(&mut self.lock(), load_balancer);
    }

    /// The next `times` writes to one of Octavia's collections, such as `loadbalancers` or `members`, are accepted and
    /// then leave what they wrote in ERROR.
    pub fn fail_provisioning(&self, collection: &str, times: usize) {
        self.lock().octavia.failures.insert(kind_of(collection), times);
    }

    /// Sets the `provisioning_status` of a load balancer or of any of its parts, as an operator would in the database.
    pub fn set_provisioning_status(&self, collection: &str, id: &str, status: &str) {
        self.overwrite(collection, id, json!({"provisioning_status": status}));
    }

    /// Writes fields straight into the database, with no check and no effect on anything else. It is meant for fields
    /// that no call can set, such as `operating_status`. Nested collections go by their last segment, as in `members`.
    pub fn overwrite(&self, collection: &str, id: &str, fields: Value) {
        let mut cloud = self.lock();
        cloud.store.edit(kind_of(collection), id).unwrap_or_else(|refusal| panic!("{refusal}")).merge(fields);
    }

    /// What Barbican holds under this `secret_ref` or id.
    pub fn secret_payload(&self, reference: &str) -> Vec<u8> {
        let cloud = self.lock();
        let secret = super::barbican::resolve(&cloud, reference).unwrap_or_else(|| panic!("{reference} is gone"));
        BASE64_STANDARD.decode(secret.text("_payload")).expect("the payload was checked when it was stored")
    }
}

fn kind_of(collection: &str) -> Kind {
    collection.rsplit('/').next().and_then(Kind::of).unwrap_or_else(|| panic!("{collection} is not a collection"))
}
