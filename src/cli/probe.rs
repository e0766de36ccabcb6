//! Queries a running service on its health port.

use std::net::{IpAddr, Ipv4Addr, SocketAddr};
use std::time::Duration;

use reqwest::{Client, StatusCode};

use crate::api::findings::HealthResponse;
use crate::api::kuryr_node::KuryrNode;
use crate::runtime::root_cause;

const TIMEOUT: Duration = Duration::from_secs(3);
const MAX_ANSWER_SIZE: usize = 2000;

pub struct Prober(Client);

impl Prober {
    pub fn new() -> Result<Self, reqwest::Error> {
        let builder = Client::builder().no_proxy().timeout(TIMEOUT).tls_built_in_root_certs(false);
        builder.redirect(reqwest::redirect::Policy::none()).build().map(Self)
    }

    pub async fn probe(&self, address: impl Into<IpAddr>, port: u16, path: &str) -> HealthResponse {
        let address = SocketAddr::new(address.into(), port);
        let mut reply = match self.0.get(format!("http://{address}/{path}")).send().await {
            Ok(reply) => reply,
            Err(error) if root_cause(&error).starts_with("Connection refused") => return HealthResponse::Down,
            Err(error) => return HealthResponse::Unknown(format!("{address} gives no answer: {}", root_cause(&error))),
        };
        let body = reply.chunk().await.ok().flatten().unwrap_or_default();
        let text = String::from_utf8_lossy(&body[..body.len().min(MAX_ANSWER_SIZE)]).into_owned();
        match reply.status() {
            StatusCode::OK => HealthResponse::Healthy(text),
            StatusCode::INTERNAL_SERVER_ERROR => HealthResponse::Unhealthy(text),
            other => HealthResponse::Unknown(format!("{address} answers {other}")),
        }
    }

    /// Returns the status line of a service on this machine, or the reason why it is not ready.
    pub async fn probe_local(&self, port: u16) -> HealthResponse {
        match self.probe(Ipv4Addr::LOCALHOST, port, "ready").await {
            HealthResponse::Healthy(_) => self.probe(Ipv4Addr::LOCALHOST, port, "status").await,
            other => other,
        }
    }

    pub async fn probe_daemon(
        &self,
        address: Option<&IpAddr>,
        kuryr_node: Option<&KuryrNode>,
        path: &str,
    ) -> HealthResponse {
        match address.zip(kuryr_node.and_then(|it| it.status.host.health_port)) {
            Some((address, port)) => self.probe(*address, port, path).await,
            None => HealthResponse::Unknown("its daemon has reported no address to ask".into()),
        }
    }
}
