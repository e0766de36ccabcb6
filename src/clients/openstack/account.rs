//! One set of OpenStack credentials. It finds each service in the catalog, adds the token to each call, and logs in
//! again when the token is refused.

use std::sync::{Arc, Mutex};
use std::time::Duration;

use reqwest::{StatusCode, Url};
use secrecy::ExposeSecret;
use serde::Deserialize;
use serde_json::{Value, json};
use tokio::time::Instant;
use tracing::info;

use super::Error;
use super::http::{Http, Reply};
use super::login::{AuthToken, keystone_url};
use super::session::{Call, KEYSTONE, Service};
use crate::api::{Id, strong_digest};
use crate::config::{Cloud, Credentials, Located, Problem};
use crate::runtime::{Transport, lock, read_credential_file};

/// A failed login is not repeated within this time, so that the many pods that wait during an outage do not each try
/// their own.
const LOGIN_RETRY_INTERVAL: Duration = Duration::from_secs(3);

pub struct Account {
    /// A digest of the settings, the secret and the TLS files that the account was built from.
    pub(super) fingerprint: String,
    http: Http,
    cloud: Cloud,
    auth_token: Mutex<Option<Arc<AuthToken>>>,
    /// This lock is held while logging in, so only one login runs at a time.
    last_failure: tokio::sync::Mutex<Option<(Instant, Error)>>,
}

impl Account {
    pub fn new(cloud: Cloud) -> Result<Self, Problem> {
        Self::over(Transport::Network, cloud)
    }

    pub(super) fn over(transport: Transport, cloud: Cloud) -> Result<Self, Problem> {
        Ok(Self {
            fingerprint: fingerprint(&cloud),
            http: Http::new(&cloud, transport)?,
            cloud,
            auth_token: Mutex::default(),
            last_failure: tokio::sync::Mutex::default(),
        })
    }

    pub(super) async fn call(&self, service: &Service, call: &Call<'_>) -> Result<Reply, Error> {
        let auth_token = self.auth_token().await?;
        match self.call_with(&auth_token, service, call).await {
            // A token can be revoked long before it expires.
            Err(error) if error.has_status(StatusCode::UNAUTHORIZED) => {
                if self.invalidate(&auth_token) {
                    info!("{} refused our token; logging in again", service.name);
                }
                self.call_with(&self.auth_token().await?, service, call).await
            }
            outcome => outcome,
        }
    }

    /// Fetches the document at the service's root, which lists its API versions.
    pub(super) async fn versions(&self, service: &Service) -> Result<Value, Error> {
        let mut url = self.endpoint(&self.auth_token().await?, service)?;
        if let Ok(mut path) = url.path_segments_mut() {
            path.pop().push("");
        }
        self.http.send(service.name, self.http.client.get(url)).await?.json()
    }

    async fn call_with(&self, auth_token: &Arc<AuthToken>, service: &Service, call: &Call<'_>) -> Result<Reply, Error> {
        let mut url = self.endpoint(auth_token, service)?;
        if let Ok(mut path) = url.path_segments_mut() {
            path.extend(call.path);
        }
        let mut request = self.http.client.request(call.method.clone(), url).query(call.query);
        if let Some(revision) = call.revision {
            request = request.header(reqwest::header::IF_MATCH, format!("revision_number={revision}"));
        }
        if let Some(body) = &call.body {
            request = request.json(body);
        }
        self.http.send(service.name, request.header("x-auth-token", auth_token.token.clone())).await
    }

    fn endpoint(&self, auth_token: &Arc<AuthToken>, service: &Service) -> Result<Url, Error> {
        // Keystone's URL is not taken from the catalog, whose entry is often reachable only from the cloud's own hosts.
        if service.name == KEYSTONE.name {
            let url = Url::parse(keystone_url(&self.cloud, "").trim_end_matches('/'));
            return url.map_err(|error| self.unreachable(error));
        }
        let Some(url) = auth_token.url_of(service.catalog_type, &self.cloud) else {
            // The catalog comes with the token, so only a new login will show a corrected one.
            self.invalidate(auth_token);
            return Err(self.explain_missing_endpoint(auth_token, service).into());
        };
        Ok(versioned(url, service.version))
    }

    fn explain_missing_endpoint(&self, auth_token: &AuthToken, service: &Service) -> Problem {
        let Cloud { region, interface, auth_url, .. } = &self.cloud;
        let offered: Vec<_> = auth_token.endpoints(service.catalog_type).collect();
        let listed =
            offered.iter().map(|one| format!("{} in {}", one.interface, one.region.as_deref().unwrap_or("no region")));
        let listed = listed.collect::<Vec<_>>().join(", ");
        let name = service.name;
        if offered.is_empty() {
            let remedy = "Check that this is the right cloud, and that the credentials name a project";
            auth_url.place.problem(format!("Keystone's catalog has no {name}"), remedy)
        } else {
            let region_exists = region.value.is_none() || offered.iter().any(|one| one.region == region.value);
            let place = if region_exists { &interface.place } else { &region.place };
            place.problem(format!("Keystone's catalog has no such endpoint for {name}"), format!("It has: {listed}"))
        }
    }

    /// Returns a valid token, with its project and catalog. It logs in only when most of the last token's lifetime has
    /// passed.
    pub async fn auth_token(&self) -> Result<Arc<AuthToken>, Error> {
        let mut last_failure = self.last_failure.lock().await;
        if let Some(auth_token) = lock(&self.auth_token).clone().filter(|auth_token| !auth_token.is_due_for_renewal()) {
            return Ok(auth_token);
        }
        if let Some((_, error)) = last_failure.as_ref().filter(|(at, _)| at.elapsed() < LOGIN_RETRY_INTERVAL) {
            return Err(error.clone());
        }
        let outcome = AuthToken::obtain(&self.http, &self.cloud).await;
        let outcome = outcome.map(Arc::new).map_err(|error| self.explain_failed_login(error));
        *last_failure = outcome.as_ref().err().map(|error| (Instant::now(), error.clone()));
        *lock(&self.auth_token) = outcome.as_ref().ok().cloned();
        outcome
    }

    fn explain_failed_login(&self, error: Error) -> Error {
        match error {
            _ if error.has_status(StatusCode::UNAUTHORIZED) => {
                let remedy =
                    "Check this secret, the user, the project and their domains, and that the user has a role there";
                self.cloud.credentials.place.problem("Keystone refused the credentials", remedy).into()
            }
            Error::Refused(refusal) if matches!(refusal.status.as_u16(), 300..=400 | 404 | 405) => {
                let cause = format!("the login failed. {}", refusal.to_string().trim_end_matches('.'));
                self.cloud.auth_url.place.problem(cause, "Check this URL and the credentials").into()
            }
            // The login's outcome is unknown, but the call that needed it was certainly not sent.
            _ if error.has_unknown_outcome() => self.unreachable(error),
            _ => error,
        }
    }

    /// Discards the token, unless another caller has already replaced it. Returns whether it did.
    fn invalidate(&self, auth_token: &Arc<AuthToken>) -> bool {
        lock(&self.auth_token).take_if(|current| Arc::ptr_eq(current, auth_token)).is_some()
    }

    fn unreachable(&self, cause: impl ToString) -> Error {
        let address = Url::parse(&self.cloud.auth_url.value).map(|url| url.origin().ascii_serialization());
        let cause = cause.to_string().trim_end_matches('.').to_owned();
        Error::Unreachable { service: KEYSTONE.name, address: address.unwrap_or_default(), cause }
    }

    /// Returns the id of the project that `project` names, or else of the project that we are logged in to. We must
    /// resolve names ourselves, because Neutron accepts any text as a project id.
    pub async fn find_project(&self, project: &Located<Option<String>>) -> Result<Option<Id>, Error> {
        let Some(reference) = &project.value else {
            return Ok(self.auth_token().await?.project.clone());
        };
        if let Some(id) = reference.parse::<Id>().ok().filter(Id::is_keystone_id) {
            // An id is not looked up, because Keystone's public endpoint often hides other projects, even from a
            // service user.
            return Ok(Some(id));
        }
        let mut found = self.projects_named(reference, &["auth", "projects"]).await?;
        if found.is_empty() {
            found = self.projects_named(reference, &["projects"]).await?;
        }
        match found.as_slice() {
            [only] => Ok(Some(only.clone())),
            _ => {
                let cause = format!("this user sees {} projects with the id or name {reference:?}", found.len());
                Err(project.place.problem(cause, "Give an id from `openstack project list`").into())
            }
        }
    }

    async fn projects_named(&self, reference: &str, path: &[&str]) -> Result<Vec<Id>, Error> {
        #[derive(Deserialize)]
        struct Listing {
            projects: Vec<crate::api::neutron::Identity>,
        }
        let projects = match self.call(&KEYSTONE, &Call::get(path, &[])).await {
            Err(error) if error.has_status(StatusCode::FORBIDDEN) => Vec::new(),
            reply => reply?.json::<Listing>()?.projects,
        };
        let matching = projects.into_iter().filter(|one| one.name == reference || one.id.as_str() == reference);
        Ok(matching.map(|one| one.id).collect())
    }
}

fn fingerprint(cloud: &Cloud) -> String {
    let (Credentials::Password { password: secret, .. }
    | Credentials::Token(secret)
    | Credentials::ApplicationCredential { secret, .. }
    | Credentials::NamedApplicationCredential { secret, .. }) = &cloud.credentials.value;
    let pair = cloud.client_certificate.iter().flat_map(|it| [it.certificate.clone(), it.key.clone()]);
    let files = cloud.ca_file.clone().transpose().into_iter().chain(pair);
    let contents = Vec::from_iter(files.map(|file| read_credential_file(&file.value, &file.place).ok()));
    let Cloud { auth_url, credentials, scope, region, interface, insecure, timeout, .. } = cloud;
    let values = (&auth_url.value, &credentials.value, scope, &region.value, interface.value, insecure, timeout);
    strong_digest(&json!([format!("{values:?}"), secret.expose_secret(), contents]))
}

fn versioned(mut url: Url, version: &str) -> Url {
    let base = url.path().trim_end_matches('/');
    let unversioned = base.strip_suffix("/v2.0").or(base.strip_suffix("/v2")).or(base.strip_suffix("/v1"));
    let path = format!("{}/{version}", unversioned.unwrap_or(base));
    url.set_path(&path);
    url
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_version_appears_once_whatever_the_catalog_says() {
        for (listed, used) in [
            ("http://n:9696", "http://n:9696/v2.0"),
            ("http://n:9696/v2.0/", "http://n:9696/v2.0"),
            ("https://cloud/networking/", "https://cloud/networking/v2.0"),
        ] {
            assert_eq!(versioned(listed.parse().unwrap(), "v2.0").as_str(), used);
        }
    }
}
