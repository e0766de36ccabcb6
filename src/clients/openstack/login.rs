//! Logs in to Keystone v3, and holds the token and the service catalog that it returns.

use std::collections::BTreeSet;
use std::time::Duration;

use reqwest::Url;
use reqwest::header::HeaderValue;
use secrecy::ExposeSecret;
use serde::Deserialize;
use serde_json::{Value, json};
use tokio::time::Instant;

use super::Error;
use super::http::Http;
use super::session::{KEYSTONE, NEUTRON};
use crate::api::{Id, neutron};
use crate::config::{Cloud, Credentials, Domain, Identity, Interface, Scope};

/// Returns the URL of `path` in Keystone. `auth_url` may or may not end in `/v3`.
pub fn keystone_url(cloud: &Cloud, path: &str) -> String {
    format!("{}/v3/{path}", cloud.auth_url.value.trim_end_matches('/').trim_end_matches("/v3"))
}

fn login_request(credentials: &Credentials, scope: Option<&Scope>) -> Value {
    let domain = |domain: &Domain| match domain {
        Domain::Id(id) => json!({"id": id}),
        Domain::Name(name) => json!({"name": name}),
    };
    let identity = |identity: &Identity| match identity {
        Identity::Id(id) => json!({"id": id}),
        Identity::Name { name, domain: within } => json!({"name": name, "domain": domain(within)}),
    };
    let (method, proof) = match credentials {
        Credentials::Password { user, password } => {
            let mut user = identity(user);
            user["password"] = password.expose_secret().into();
            ("password", json!({"user": user}))
        }
        Credentials::Token(token) => ("token", json!({"id": token.expose_secret()})),
        Credentials::ApplicationCredential { id, secret } => {
            ("application_credential", json!({"id": id, "secret": secret.expose_secret()}))
        }
        Credentials::NamedApplicationCredential { name, user, secret } => {
            ("application_credential", json!({"name": name, "user": identity(user), "secret": secret.expose_secret()}))
        }
    };
    let mut auth = json!({"identity": {"methods": [method], method: proof}});
    if let Some(scope) = scope {
        auth["scope"] = match scope {
            Scope::Project(project) => json!({"project": identity(project)}),
            Scope::Domain(scope) => json!({"domain": domain(scope)}),
            Scope::Trust(id) => json!({"OS-TRUST:trust": {"id": id}}),
            Scope::System => json!({"system": {"all": true}}),
        };
    }
    json!({"auth": auth})
}

#[derive(Deserialize)]
struct TokenReply {
    token: TokenBody,
}

#[derive(Deserialize)]
struct TokenBody {
    issued_at: jiff::Timestamp,
    expires_at: jiff::Timestamp,
    project: Option<neutron::Identity>,
    #[serde(default)]
    catalog: Vec<CatalogEntry>,
    #[serde(flatten)]
    bearer: Bearer,
}

/// The user that a token was issued to. Nothing that the controller does depends on it.
#[derive(Default, Deserialize)]
#[serde(default)]
pub struct Bearer {
    pub user: Value,
    pub roles: Value,
    pub application_credential: Value,
}

impl Bearer {
    pub fn role_names(&self) -> Vec<&str> {
        self.roles.as_array().into_iter().flatten().filter_map(|role| role["name"].as_str()).collect()
    }
}

#[derive(Deserialize)]
struct CatalogEntry {
    #[serde(rename = "type")]
    service_type: String,
    endpoints: Vec<Endpoint>,
}

#[derive(Deserialize)]
pub struct Endpoint {
    pub interface: String,
    pub region: Option<String>,
    url: String,
}

impl Endpoint {
    fn has(&self, interface: Interface) -> bool {
        self.interface
            == match interface {
                Interface::Public => "public",
                Interface::Internal => "internal",
                Interface::Admin => "admin",
            }
    }
}

pub struct AuthToken {
    pub(super) token: HeaderValue,
    renew_at: Instant,
    pub project: Option<Id>,
    pub bearer: Bearer,
    catalog: Vec<CatalogEntry>,
}

impl AuthToken {
    pub(super) async fn obtain(http: &Http, cloud: &Cloud) -> Result<Self, Error> {
        let body = login_request(&cloud.credentials.value, cloud.scope.as_ref());
        let reply = http.send(KEYSTONE.name, http.client.post(keystone_url(cloud, "auth/tokens")).json(&body)).await?;
        let mut token = reply.headers.get("x-subject-token").cloned().ok_or_else(|| reply.unusable("no token"))?;
        token.set_sensitive(true);
        let TokenBody { issued_at, expires_at, project, catalog, bearer } = reply.json::<TokenReply>()?.token;
        // Both times come from Keystone, so it does not matter if our own clock is wrong.
        let lifetime = Duration::try_from(expires_at.duration_since(issued_at)).unwrap_or_default();
        let renew_at = Instant::now() + lifetime.min(Duration::from_secs(86_400)) * 3 / 4;
        Ok(Self { token, renew_at, project: project.map(|project| project.id), bearer, catalog })
    }

    pub(super) fn is_due_for_renewal(&self) -> bool {
        self.renew_at <= Instant::now()
    }

    pub fn endpoints(&self, service_type: &str) -> impl Iterator<Item = &Endpoint> {
        self.catalog.iter().filter(move |entry| entry.service_type == service_type).flat_map(|entry| &entry.endpoints)
    }

    /// Returns the first URL in the catalog that has the interface and the region that `cloud` asks for.
    pub(super) fn url_of(&self, service_type: &str, cloud: &Cloud) -> Option<Url> {
        let interface = cloud.interface.value;
        let region = &cloud.region.value;
        self.endpoints(service_type)
            .filter(|endpoint| endpoint.has(interface) && (region.is_none() || *region == endpoint.region))
            .find_map(|endpoint| endpoint.url.parse().ok())
    }

    /// Returns the regions that have a Neutron endpoint with this interface.
    pub fn regions(&self, interface: Interface) -> BTreeSet<&str> {
        let offered = self.endpoints(NEUTRON.catalog_type).filter(|endpoint| endpoint.has(interface));
        offered.filter_map(|endpoint| endpoint.region.as_deref()).collect()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_user_by_id_logs_in_through_a_trust() {
        let credentials = Credentials::Password { user: Identity::Id("u".into()), password: "p\"w".into() };
        assert_eq!(
            login_request(&credentials, Some(&Scope::Trust("t".into()))),
            json!({"auth": {
                "identity": {"methods": ["password"], "password": {"user": {"id": "u", "password": "p\"w"}}},
                "scope": {"OS-TRUST:trust": {"id": "t"}},
            }})
        );
    }

    #[test]
    fn an_application_credential_sends_no_scope() {
        let user = Identity::Name { name: "kuryr".into(), domain: Domain::Id("default".into()) };
        let credentials = Credentials::NamedApplicationCredential { name: "k8s".into(), user, secret: "s".into() };
        assert_eq!(
            login_request(&credentials, None),
            json!({"auth": {"identity": {
                "methods": ["application_credential"],
                "application_credential":
                    {"name": "k8s", "secret": "s", "user": {"name": "kuryr", "domain": {"id": "default"}}},
            }}})
        );
    }
}
