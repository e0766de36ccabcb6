//! The connection to the API server. It is rebuilt whenever a token, certificate or kubeconfig file changes.

use std::sync::Arc;

use http::StatusCode;
use http::header::AUTHORIZATION;
use jiff::{SignedDuration, Timestamp};
use kube::Client;
use kube::client::Body;
use tokio::sync::Mutex;
use tracing::{info, warn};

use super::credential_files::{CredentialFiles, client_certificate};
use super::expiry::expiry_of;
use super::joining::NodeToken;
use super::token::Tokens;
use super::{Error, joining, proxy, transport};
use crate::config::{ApiAccess, Kubernetes, Problem, environment};
use crate::runtime::{Transport, clock, is_untrusted_certificate, lock, root_cause};

pub struct Connection {
    settings: std::sync::Mutex<Arc<Kubernetes>>,
    /// The API server's address as messages show it, with the proxy if there is one.
    pub address: String,
    pub transport: Transport,
    current: Mutex<Clients>,
}

#[derive(Clone)]
struct Clients {
    client: Client,
    lease_client: Client,
    /// If this is set, the clients have no credentials, and each request carries this token.
    node_token: Option<Arc<NodeToken>>,
    info: ConnectionInfo,
    files: CredentialFiles,
}

/// Each client has its own connections, so that a Lease renewal never waits for a TLS handshake behind other work.
#[derive(Clone, Copy)]
pub enum ClientKind {
    Work,
    Lease,
}

/// The server and the credentials that a client was built with.
#[derive(Clone)]
pub struct ConnectionInfo {
    pub url: String,
    /// The trusted CA certificates, in DER format.
    pub authorities: Vec<Vec<u8>>,
    pub is_verified: bool,
    /// When the credentials in use expire.
    pub expiry: Option<Timestamp>,
    /// This is `None` for credentials that we do not renew.
    pub(super) tokens: Option<Tokens>,
    /// The node for which kubelet's credentials fetch the tokens, if they do.
    pub joins_as: Option<String>,
}

impl ConnectionInfo {
    /// Returns `None` until the service has renewed the configured token once.
    pub fn next_renewal(&self) -> Option<Timestamp> {
        self.tokens.as_ref()?.next_renewal()
    }

    /// Returns false if the token has never been renewed, or if a renewal is a minute overdue. The minute gives the
    /// service time to notice that one is due.
    pub fn is_renewed_in_time(&self, now: Timestamp) -> bool {
        self.next_renewal().is_some_and(|due| due.duration_until(now) < SignedDuration::from_mins(1))
    }

    pub fn with_url(self, url: String) -> Self {
        Self { url, ..self }
    }
}

impl Connection {
    pub fn open(settings: Kubernetes, transport: Transport) -> Result<Arc<Self>, Problem> {
        let (current, address) = connect(&settings, &transport)?;
        Ok(Arc::new(Self { settings: Arc::new(settings).into(), address, transport, current: Mutex::new(current) }))
    }

    fn settings(&self) -> Arc<Kubernetes> {
        lock(&self.settings).clone()
    }

    pub async fn info(&self) -> ConnectionInfo {
        self.with_current(|it| it.info.clone()).await
    }

    /// Returns whether both connections use the same files, URL and verification. The files' contents are not compared,
    /// because a change to them is picked up without a reload.
    pub async fn has_same_files(&self, other: &Self) -> bool {
        let sources = |Clients { files: sources, info: origin, .. }: &Clients| {
            (sources.paths(), origin.url.clone(), origin.is_verified)
        };
        self.with_current(sources).await == other.with_current(sources).await
    }

    pub async fn take_credentials_of(&self, other: &Self) {
        let theirs = other.with_current(Clients::clone).await;
        let access = other.settings().access.clone();
        *self.current.lock().await = theirs;
        let settings = Kubernetes { access, ..Kubernetes::clone(&self.settings()) };
        *lock(&self.settings) = settings.into();
    }

    /// Returns a client that always uses the current credentials. Each request times out if the response does not begin
    /// in time.
    pub fn client(self: Arc<Self>, kind: ClientKind) -> Client {
        let send = move |mut request: http::Request<Body>| {
            let this = self.clone();
            async move {
                let pick = |it: &Clients| match kind {
                    ClientKind::Work => (it.client.clone(), it.node_token.clone()),
                    ClientKind::Lease => (it.lease_client.clone(), it.node_token.clone()),
                };
                let sent = async {
                    let (client, node_token) = this.with_current(pick).await;
                    let Some(node_token) = node_token else { return client.send(request).await };
                    let header = node_token.header().await?;
                    request.headers_mut().insert(AUTHORIZATION, header.clone());
                    match client.send(request).await? {
                        reply if reply.status() == StatusCode::UNAUTHORIZED => Err(node_token.forget(&header).await),
                        reply => Ok(reply),
                    }
                };
                tokio::time::timeout(this.settings().read_timeout, sent)
                    .await
                    .map_err(|elapsed| kube::Error::Service(elapsed.into()))?
            }
        };
        Client::new(tower::service_fn(send), "default")
    }

    /// Calls `read` on the current clients, after rebuilding them if a credential file has changed.
    async fn with_current<T>(&self, read: impl FnOnce(&Clients) -> T) -> T {
        let mut current = self.current.lock().await;
        if current.files.have_changed() {
            match connect(&self.settings(), &self.transport) {
                Ok((rebuilt, _)) => {
                    info!("The Kubernetes credentials have changed; using the new ones");
                    *current = rebuilt;
                }
                // A certificate and its key are not replaced at the same instant, so they may briefly not match.
                Err(problem) => warn!("Keeping the earlier Kubernetes credentials. {problem}"),
            }
        }
        read(&current)
    }

    pub fn explain(&self, error: &kube::Error) -> Error {
        if let kube::Error::Api(status) = error {
            return match Error::from_status(status.code, &status.message) {
                Error::Unauthorized => {
                    self.node_with_unexpired_token().map_or(Error::Unauthorized, Error::NodeTokenRevoked)
                }
                error => error,
            };
        }
        if let Some(error) = joining::unwrapped(error) {
            return error;
        }
        let cause = root_cause(error);
        if is_untrusted_certificate(&cause) {
            return self.untrusted().into();
        }
        match cause.strip_prefix("invalid peer certificate: ") {
            Some(reason) => Error::BadCertificate { address: self.address.clone(), flaw: reason.into() },
            None => self.unreachable(cause),
        }
    }

    fn untrusted(&self) -> Problem {
        let cause = format!("the certificate of {} is not signed by an authority that we trust", self.address);
        match &self.settings().access {
            ApiAccess::Kubeconfig(file) | ApiAccess::Kubelet { kubeconfig: file, .. } => {
                file.place.problem(cause, "Give it the cluster's certificate-authority")
            }
            ApiAccess::Direct(direct) => {
                let remedy =
                    "Name a file with the cluster's CA certificate, such as kubeadm's /etc/kubernetes/pki/ca.crt";
                direct.ca_file.place.problem(cause, remedy)
            }
        }
    }

    fn node_with_unexpired_token(&self) -> Option<String> {
        let current = self.current.try_lock().ok()?;
        let token = current.info.tokens.as_ref()?.in_use();
        token.node().filter(|_| clock::now() < token.expires_at).map(Into::into)
    }

    pub fn unreachable(&self, cause: String) -> Error {
        Error::Unreachable { address: self.address.clone(), cause }
    }
}

/// Leaves out the user and the password that a URL may hold.
fn host_and_port(url: &http::Uri) -> String {
    let port = url.port().map(|port| format!(":{port}")).unwrap_or_default();
    format!("{}{port}", url.host().unwrap_or_default())
}

fn connect(settings: &Kubernetes, transport: &Transport) -> Result<(Clients, String), Problem> {
    let mut sources = CredentialFiles::default();
    let ((mut config, proxy_url), place) = match &settings.access {
        ApiAccess::Kubeconfig(file) | ApiAccess::Kubelet { kubeconfig: file, .. } => {
            (sources.read_kubeconfig(file)?, &file.place)
        }
        ApiAccess::Direct(direct) => {
            let certificate = direct.client_certificate.as_ref().map(|files| &files.certificate.place);
            ((sources.read_options(direct)?, None), certificate.unwrap_or(&direct.ca_file.place))
        }
    };
    config.connect_timeout = Some(settings.connect_timeout);
    let mut certificate = client_certificate(&config.auth_info, place)?;
    let joining = if let ApiAccess::Kubelet { node, .. } = &settings.access {
        let node = certificate.take().as_deref().and_then(joining::node_of).unwrap_or_else(|| node.clone());
        Some((joining::take_kubelets_credentials(&mut config, &node), node))
    } else {
        None
    };
    let tokens = sources.read_stored_token(&config.auth_info);
    if let Some(tokens) = &tokens {
        config.auth_info.token = Some(tokens.in_use().secret.clone());
    }
    let url = &config.cluster_url;
    let proxy = proxy::choose(url, proxy_url.as_deref(), &environment())?;
    let address = match &proxy {
        Some(proxy) => format!("{} (through the proxy {})", host_and_port(url), host_and_port(proxy.uri())),
        None => host_and_port(url),
    };
    let origin = ConnectionInfo {
        url: url.to_string().trim_end_matches('/').into(),
        authorities: config.root_cert.clone().unwrap_or_default(),
        is_verified: !config.accept_invalid_certs,
        expiry: expiry_of(&config.auth_info, certificate.as_deref()),
        tokens,
        joins_as: joining.as_ref().map(|(_, node)| node.clone()),
    };
    let client = |config| match transport {
        Transport::InProcess(handler) => Ok(transport::in_process(handler.clone(), config)),
        Transport::Network => transport::client(config, proxy.as_ref()).map_err(|error| {
            let cause = format!("the credentials cannot be used: {}", root_cause(&*error));
            place.problem(cause, "Check that the certificates and the key are in PEM format and belong together")
        }),
    };
    let node_token = match &joining {
        Some((of_kubelet, node)) => Some(Arc::new(NodeToken::new(node.clone(), client(of_kubelet)?))),
        None => None,
    };
    Ok((
        Clients { client: client(&config)?, lease_client: client(&config)?, node_token, info: origin, files: sources },
        address,
    ))
}
