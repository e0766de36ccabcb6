//! Lets a node join by itself: kubelet's credentials fetch a token of the node's own ServiceAccount.
//!
//! Kubernetes gives a kubelet only tokens that are bound to its pods. The request therefore impersonates the
//! ServiceAccount, which the node's Role allows for that one account. The token is kept only in memory, because another
//! can be fetched at any time.

use std::time::Duration;

use http::HeaderValue;
use kube::{Client, Config};
use secrecy::ExposeSecret;
use serde_json::Value;
use tokio::sync::Mutex;
use tokio::time::Instant;
use tracing::debug;

use super::token::Token;
use super::{Error, accounts, admin, expiry};

const KUBELET_USER_PREFIX: &str = "system:node:";
/// This is the least that Kubernetes grants. A longer token would not bridge an outage, because a node that cannot ask for
/// another cannot make any other call either.
const LIFETIME: Duration = Duration::from_secs(600);
/// After a failed renewal, the old token is used for this long before the next attempt.
const RETRY_INTERVAL: Duration = Duration::from_secs(10);

pub fn kubelet_user(node: &str) -> String {
    format!("{KUBELET_USER_PREFIX}{node}")
}

/// Returns the node that a kubelet's client certificate was issued for.
pub fn node_of(certificate: &[u8]) -> Option<String> {
    expiry::common_name(certificate)?.strip_prefix(KUBELET_USER_PREFIX).map(Into::into)
}

/// Takes kubelet's credentials out of `config`, and returns a configuration that uses them only to act as the node's
/// ServiceAccount.
pub fn take_kubelets_credentials(config: &mut Config, node: &str) -> Config {
    let mut of_kubelet = config.clone();
    config.auth_info = Default::default();
    of_kubelet.auth_info.impersonate = Some(format!("system:serviceaccount:{}:{node}", accounts::NODES_NAMESPACE));
    of_kubelet
}

pub struct NodeToken {
    node: String,
    /// A client for the configuration that [`take_kubelets_credentials`] returns.
    kubelet: Client,
    current: Mutex<Option<Issued>>,
}

struct Issued {
    header: HeaderValue,
    renew_at: Instant,
    ends_at: Instant,
}

impl NodeToken {
    pub fn new(node: String, kubelet: Client) -> Self {
        Self { node, kubelet, current: Mutex::default() }
    }

    /// Returns the value of the `Authorization` header, after fetching a token if one is due.
    pub async fn header(&self) -> Result<HeaderValue, kube::Error> {
        let mut current = self.current.lock().await;
        if let Some(issued) = current.as_ref().filter(|issued| Instant::now() < issued.renew_at) {
            return Ok(issued.header.clone());
        }
        match (self.fetch().await, current.as_mut().filter(|issued| Instant::now() < issued.ends_at)) {
            (Ok(issued), _) => Ok(current.insert(issued).header.clone()),
            (Err(error), Some(old)) => {
                debug!("The token of node {} is not renewed yet. {error}", self.node);
                old.renew_at = Instant::now() + RETRY_INTERVAL;
                Ok(old.header.clone())
            }
            (Err(error), None) => Err(error),
        }
    }

    /// Drops a token that the API server has refused. That happens when the Node has been deleted, or when the machine
    /// was paused for longer than the token lasts.
    pub async fn forget(&self, refused: &HeaderValue) -> kube::Error {
        self.current.lock().await.take_if(|issued| issued.header == refused);
        wrapped(Error::NodeTokenEnded(self.node.clone()))
    }

    async fn fetch(&self) -> Result<Issued, kube::Error> {
        let began = Instant::now();
        let request = admin::token_request(&accounts::key_of(&self.node), LIFETIME, None);
        let reply = self.kubelet.request::<Value>(request.map_err(kube::Error::BuildRequest)?).await;
        let reply = reply.map_err(|error| match error {
            kube::Error::Api(status) if status.code == 401 => wrapped(Error::KubeletUnauthorized),
            kube::Error::Api(status) if [403, 404].contains(&status.code) => {
                wrapped(Error::NoNodeAccount(self.node.clone()))
            }
            error => error,
        })?;
        let issued = reply["status"]["token"].as_str().and_then(Token::parse).and_then(|token| {
            let mut header = HeaderValue::try_from(format!("Bearer {}", token.secret.expose_secret())).ok()?;
            header.set_sensitive(true);
            // The times are counted from the request, because this machine's clock may differ from the API server's.
            let lifetime = token.lifetime().unsigned_abs().min(LIFETIME);
            Some(Issued { header, renew_at: began + lifetime / 2, ends_at: began + lifetime })
        });
        issued.ok_or_else(|| wrapped(Error::from_status(502, "it gave no token")))
    }
}

/// Carries our error through kube's client, from which [`unwrapped`] takes it again.
fn wrapped(error: Error) -> kube::Error {
    kube::Error::Service(error.into())
}

pub fn unwrapped(error: &kube::Error) -> Option<Error> {
    if let kube::Error::Service(inner) = error { inner.downcast_ref().cloned() } else { None }
}

#[cfg(test)]
mod tests {
    use std::sync::Arc;
    use std::sync::atomic::{AtomicU16, Ordering};

    use kube::client::Body;
    use serde_json::json;
    use tokio::time::advance;

    use super::*;
    use crate::clients::kubernetes::token::tests::token;

    /// Returns a node whose API server answers with `status`, and grants a different ten-minute token each time.
    fn node(status: &Arc<AtomicU16>) -> NodeToken {
        let status = status.clone();
        let mut issued = 0;
        let answer = move |request: http::Request<Body>| {
            assert_eq!(request.uri().path(), "/api/v1/namespaces/kuryr-nodes/serviceaccounts/node1/token");
            issued += 1;
            let code = status.load(Ordering::Relaxed);
            let body = match code {
                201 => json!({"status": {"token": token(issued, issued + 600).secret.expose_secret()}}),
                _ => json!({"status": "Failure", "code": code, "message": "no", "reason": ""}),
            };
            std::future::ready(http::Response::builder().status(code).body(Body::from(body.to_string().into_bytes())))
        };
        NodeToken::new("node1".into(), Client::new(tower::service_fn(answer), "default"))
    }

    #[tokio::test(start_paused = true)]
    async fn a_token_is_renewed_half_way_and_outlasts_failed_renewals_until_it_ends() {
        let status = Arc::new(AtomicU16::new(201));
        let node = node(&status);
        let first = node.header().await.unwrap();
        advance(Duration::from_secs(299)).await;
        assert_eq!(node.header().await.unwrap(), first);
        advance(Duration::from_secs(1)).await;
        let second = node.header().await.unwrap();
        assert_ne!(second, first);

        status.store(500, Ordering::Relaxed);
        advance(Duration::from_secs(580)).await;
        assert_eq!(node.header().await.unwrap(), second);
        advance(Duration::from_secs(20)).await;
        assert!(node.header().await.is_err());
    }

    #[tokio::test]
    async fn a_refused_token_is_replaced_once() {
        let node = node(&Arc::new(AtomicU16::new(201)));
        let first = node.header().await.unwrap();
        node.forget(&first).await;
        let second = node.header().await.unwrap();
        node.forget(&first).await;
        assert!(second != first && node.header().await.unwrap() == second);
    }

    #[tokio::test]
    async fn a_missing_account_is_not_mistaken_for_a_missing_object() {
        for (status, remedy) in [(401, "kubelet's credentials"), (403, "kuryr-controller"), (404, "kuryr-controller")] {
            let error = unwrapped(&node(&Arc::new(AtomicU16::new(status))).header().await.unwrap_err()).unwrap();
            assert!(!error.is_outdated() && error.to_string().contains(remedy), "{error}");
        }
    }

    #[test]
    fn the_calls_that_follow_carry_nothing_of_kubelets() {
        let mut config = Config::new("https://api".parse().unwrap());
        config.auth_info.client_key = Some("kubelet.key".into());
        let of_kubelet = take_kubelets_credentials(&mut config, "node1").auth_info;
        assert_eq!(of_kubelet.impersonate.unwrap(), "system:serviceaccount:kuryr-nodes:node1");
        assert!(of_kubelet.client_key.is_some() && config.auth_info.client_key.is_none());
    }
}
