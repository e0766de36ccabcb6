//! The calls that we make to Barbican.

use std::sync::Arc;
use std::time::Duration;

use base64::Engine;
use base64::prelude::BASE64_STANDARD;
use reqwest::Method;
use secrecy::{ExposeSecret, SecretSlice};
use serde::Deserialize;
use serde_json::json;
use tokio::time::timeout;

use super::session::{BARBICAN, Call};
use super::{Error, Session};
use crate::api::Id;
use crate::api::barbican::StoredCertificate;
use crate::api::mark::{Mark, Owner};

/// Barbican's default limit.
const PAGE_SIZE: &str = "100";
/// A search gets a short timeout, because it counts against the small limit on concurrent calls that Barbican shares
/// with Octavia.
const TIMEOUT: Duration = Duration::from_secs(20);

#[derive(Clone)]
pub struct Barbican(Arc<Session>);

#[derive(Deserialize)]
struct Secret {
    secret_ref: String,
    name: Option<String>,
}

impl Barbican {
    pub fn new(session: Arc<Session>) -> Self {
        Self(session)
    }

    pub async fn certificates(&self, mark: &Mark) -> Result<Vec<StoredCertificate>, Error> {
        Ok(self.search(mark).await?.into_iter().filter(|it| it.mark == *mark).collect())
    }

    pub async fn certificates_of_cluster(&self, cluster: &str) -> Result<Vec<StoredCertificate>, Error> {
        let any_class = Mark { cluster: cluster.into(), owner: Owner::Ingress("%".into()) };
        Ok(self.search(&any_class).await?.into_iter().filter(|it| it.mark.cluster == cluster).collect())
    }

    /// Barbican compares names with SQL's LIKE, so this may find more than was asked for.
    async fn search(&self, mark: &Mark) -> Result<Vec<StoredCertificate>, Error> {
        let timed_out =
            Error::NoAnswer { service: BARBICAN.name, cause: format!("timed out after {} s", TIMEOUT.as_secs()) };
        timeout(TIMEOUT, self.list(mark)).await.unwrap_or(Err(timed_out))
    }

    async fn list(&self, mark: &Mark) -> Result<Vec<StoredCertificate>, Error> {
        #[derive(Deserialize)]
        struct Page {
            secrets: Vec<Secret>,
            next: Option<String>,
        }
        let pattern = StoredCertificate::name(mark, "%");
        let mut all = Vec::<Secret>::new();
        loop {
            let query = [("name", &*pattern), ("limit", PAGE_SIZE), ("offset", &all.len().to_string())];
            let reply = self.0.call(&BARBICAN, Call::get(&["secrets"], &query)).await?;
            let page: Page = reply.json()?;
            let is_last = page.next.is_none() || page.secrets.is_empty();
            all.extend(page.secrets);
            if is_last {
                let parsed = all.iter().filter_map(|it| StoredCertificate::parse(it.name.as_ref()?, &it.secret_ref));
                return Ok(parsed.collect());
            }
        }
    }

    pub async fn store(&self, mark: &Mark, digest: &str, pkcs12: &SecretSlice<u8>) -> Result<StoredCertificate, Error> {
        let name = StoredCertificate::name(mark, digest);
        let body = json!({
            "name": name, "secret_type": "opaque", "payload": BASE64_STANDARD.encode(pkcs12.expose_secret()),
            "payload_content_type": "application/octet-stream", "payload_content_encoding": "base64",
        });
        let reply = self.0.call(&BARBICAN, Call::write(Method::POST, &["secrets"], Some(body))).await?;
        StoredCertificate::parse(&name, &reply.json::<Secret>()?.secret_ref)
            .ok_or_else(|| reply.unusable("it names no secret"))
    }

    /// Succeeds if the secret is already gone.
    pub async fn delete(&self, id: &Id) -> Result<(), Error> {
        match self.0.call(&BARBICAN, Call::write(Method::DELETE, &["secrets", id.as_str()], None)).await {
            Err(error) if error.is_not_found() => Ok(()),
            outcome => outcome.map(drop),
        }
    }
}
