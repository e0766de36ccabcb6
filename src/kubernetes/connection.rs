//! The connection to the API server. It is made anew whenever a token, certificate or kubeconfig file changes.

use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use jiff::{SignedDuration, Timestamp};
use kube::client::Body;
use kube::config::{KubeConfigOptions, Kubeconfig};
use kube::{Client, Config};
use secrecy::ExposeSecret;
use tokio::sync::Mutex;
use tracing::{info, warn};

use super::expiry::expiry_of;
use super::token::{Token, Tokens};
use super::{Error, token_store};
use crate::config::{ApiAccess, DirectAccess, Kubernetes, Located, Place, Problem};
use crate::runtime::{is_untrusted_certificate, lock, read_credential_file, root_cause};

pub struct Connection {
    settings: std::sync::Mutex<Arc<Kubernetes>>,
    pub address: String,
    current: Mutex<Current>,
}

#[derive(Clone)]
struct Current {
    client: Client,
    lease_client: Client,
    origin: Origin,
    files: Vec<(PathBuf, Stamp)>,
}

/// Each has connections of its own, so that a renewal never waits for a handshake behind a flood of work.
#[derive(Clone, Copy)]
pub enum Lane {
    Work,
    Lease,
}

/// What a client was made from.
#[derive(Clone)]
pub struct Origin {
    pub url: String,
    /// In DER.
    pub authorities: Vec<Vec<u8>>,
    pub is_verified: bool,
    /// Of the credentials in use.
    pub expiry: Option<Timestamp>,
    /// `None` for credentials that we do not renew.
    pub(super) tokens: Option<Tokens>,
}

impl Origin {
    /// `None` until the service has renewed the configured token once.
    pub fn next_renewal(&self) -> Option<Timestamp> {
        self.tokens.as_ref()?.next_renewal()
    }

    /// A service takes a moment to notice that a renewal is due.
    pub fn is_renewed_in_time(&self, now: Timestamp) -> bool {
        self.next_renewal().is_some_and(|due| due.duration_until(now) < SignedDuration::from_mins(1))
    }

    pub fn with_url(self, url: String) -> Self {
        Self { url, ..self }
    }
}

/// Changes when a file is rewritten or replaced.
type Stamp = Option<(u64, i64, i64)>;

fn stamp(path: &Path) -> Stamp {
    path.metadata().ok().map(|file| (file.ino(), file.ctime(), file.ctime_nsec()))
}

/// The files that a client was made from, each stamped before it was read.
#[derive(Default)]
struct Sources(Vec<(PathBuf, Stamp)>);

impl Sources {
    fn read(&mut self, path: &Path, place: &Place) -> Result<Vec<u8>, Problem> {
        self.0.push((path.into(), stamp(path)));
        read_credential_file(path, place)
    }

    /// The stored token may not exist yet, and its arrival counts as a change.
    fn tokens(&mut self, configured: Token) -> Tokens {
        let path = token_store::path_for(&configured);
        self.0.push((path.clone(), stamp(&path)));
        Tokens { stored: token_store::read(&path).filter(|stored| stored.account == configured.account), configured }
    }

    /// For a file that kube reads by itself, and would not name in its error.
    fn pass_on(&mut self, file: &Located<PathBuf>) -> Result<Option<String>, Problem> {
        self.read(&file.value, &file.place)?;
        Ok(Some(file.value.to_string_lossy().into_owned()))
    }

    fn token(&mut self, path: &Path, place: &Place) -> Result<secrecy::SecretString, Problem> {
        let content = self.read(path, place)?;
        let token = content.trim_ascii();
        if token.is_empty() || !token.iter().all(u8::is_ascii_graphic) {
            return Err(place.problem(format!("{} holds no token", path.display()), "Put the token alone in it"));
        }
        Ok(String::from_utf8_lossy(token).into_owned().into())
    }
}

impl Connection {
    pub async fn open(settings: Kubernetes) -> Result<Arc<Self>, Problem> {
        let (current, address) = connect(&settings).await?;
        Ok(Arc::new(Self { settings: Arc::new(settings).into(), address, current: Mutex::new(current) }))
    }

    fn settings(&self) -> Arc<Kubernetes> {
        lock(&self.settings).clone()
    }

    pub async fn origin(&self) -> Origin {
        self.fresh(|it| it.origin.clone()).await
    }

    /// A change in a file's content needs no reload, and does not count.
    pub async fn has_sources_of(&self, other: &Self) -> bool {
        let sources = |Current { files, origin, .. }: &Current| {
            (Vec::from_iter(files.iter().map(|(path, _)| path.clone())), origin.url.clone(), origin.is_verified)
        };
        self.fresh(sources).await == other.fresh(sources).await
    }

    pub async fn take_credentials_of(&self, other: &Self) {
        let (theirs, access) = (other.fresh(Current::clone).await, other.settings().access.clone());
        *self.current.lock().await = theirs;
        let settings = Kubernetes { access, ..Kubernetes::clone(&self.settings()) };
        *lock(&self.settings) = settings.into();
    }

    /// A client that outlives changes of credentials, and whose every request has a deadline for the first byte.
    pub fn client(self: Arc<Self>, lane: Lane) -> Client {
        let send = move |request: http::Request<Body>| {
            let this = self.clone();
            async move {
                let of_lane = |it: &Current| match lane {
                    Lane::Work => it.client.clone(),
                    Lane::Lease => it.lease_client.clone(),
                };
                let sent = async { this.fresh(of_lane).await.send(request).await };
                tokio::time::timeout(this.settings().read_timeout, sent)
                    .await
                    .map_err(|elapsed| kube::Error::Service(elapsed.into()))?
            }
        };
        Client::new(tower::service_fn(send), "default")
    }

    async fn fresh<T>(&self, read: impl FnOnce(&Current) -> T) -> T {
        let mut current = self.current.lock().await;
        if current.files.iter().any(|(path, known)| stamp(path) != *known) {
            current.files.iter_mut().for_each(|(path, known)| *known = stamp(path));
            match connect(&self.settings()).await {
                Ok((fresh, _)) => {
                    info!("The Kubernetes credentials have changed; using the new ones");
                    *current = fresh;
                }
                // A certificate and its key are not replaced in the same instant.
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
        let cause = root_cause(error);
        if !is_untrusted_certificate(&cause) {
            return self.unreachable(cause);
        }
        let settings = self.settings();
        let place = match &settings.access {
            ApiAccess::Kubeconfig(file) => &file.place,
            ApiAccess::Direct(direct) => &direct.ca_file.place,
        };
        let cause = format!("the certificate of {} is not signed by an authority that we trust", self.address);
        place.problem(cause, "Give the cluster's CA certificate").into()
    }

    fn node_with_unexpired_token(&self) -> Option<String> {
        let current = self.current.try_lock().ok()?;
        let token = current.origin.tokens.as_ref()?.in_use();
        token.node().filter(|_| Timestamp::now() < token.end).map(Into::into)
    }

    pub fn unreachable(&self, cause: String) -> Error {
        Error::Unreachable { address: self.address.clone(), cause }
    }
}

async fn connect(settings: &Kubernetes) -> Result<(Current, String), Problem> {
    let mut sources = Sources::default();
    let (mut config, place) = match &settings.access {
        ApiAccess::Kubeconfig(file) => (from_kubeconfig(file, &mut sources).await?, &file.place),
        ApiAccess::Direct(direct) => {
            let certificate = direct.client_certificate.as_ref().map(|files| &files.certificate.place);
            (from_options(direct, &mut sources)?, certificate.unwrap_or(&direct.ca_file.place))
        }
    };
    let configured = config.auth_info.token.as_ref().and_then(|token| Token::parse(token.expose_secret()));
    let tokens = configured.map(|configured| sources.tokens(configured));
    if let Some(tokens) = &tokens {
        config.auth_info.token = Some(tokens.in_use().secret.clone());
    }
    config.connect_timeout = Some(settings.connect_timeout);
    // We back off object by object. kube's own retries would only hide a failure for minutes.
    config.default_retry = false;
    let url = &config.cluster_url;
    let port = url.port().map(|port| format!(":{port}")).unwrap_or_default();
    let address = format!("{}{port}", url.host().unwrap_or_default());
    let certificate =
        config.auth_info.client_certificate.as_ref().map(|path| read_credential_file(path.as_ref(), place));
    let origin = Origin {
        url: url.to_string().trim_end_matches('/').into(),
        authorities: config.root_cert.clone().unwrap_or_default(),
        is_verified: !config.accept_invalid_certs,
        expiry: expiry_of(&config.auth_info, certificate.transpose()?.as_deref()),
        tokens,
    };
    let client = || {
        Client::try_from(config.clone()).map_err(|error| {
            let cause = format!("the credentials cannot be used: {}", root_cause(&error));
            place.problem(cause, "Check that the certificates and the key are in PEM format and belong together")
        })
    };
    Ok((Current { client: client()?, lease_client: client()?, origin, files: sources.0 }, address))
}

fn from_options(direct: &DirectAccess, sources: &mut Sources) -> Result<Config, Problem> {
    let url =
        direct.url.value.parse().map_err(|_| direct.url.place.problem("it is not a URL", "Write https://HOST:PORT"))?;
    let mut config = Config::new(url);
    config.accept_invalid_certs = !direct.verify_server;
    if let Some(path) = direct.ca_file.value.as_ref().filter(|_| direct.verify_server) {
        let place = &direct.ca_file.place;
        let pem = sources.read(path, place)?;
        let authorities = pem::parse_many(pem).unwrap_or_default().into_iter().filter(|pem| pem.tag() == "CERTIFICATE");
        let authorities: Vec<_> = authorities.map(pem::Pem::into_contents).collect();
        if authorities.is_empty() {
            return Err(place.problem(format!("{} holds no certificate", path.display()), "Name a file in PEM format"));
        }
        config.root_cert = Some(authorities);
    }
    if let Some(path) = &direct.token_file.value {
        config.auth_info.token = Some(sources.token(path, &direct.token_file.place)?);
    }
    if let Some(files) = &direct.client_certificate {
        config.auth_info.client_certificate = sources.pass_on(&files.certificate)?;
        config.auth_info.client_key = sources.pass_on(&files.key)?;
    }
    Ok(config)
}

async fn from_kubeconfig(file: &Located<PathBuf>, sources: &mut Sources) -> Result<Config, Problem> {
    let Located { value: path, place } = file;
    sources.read(path, place)?;
    let cure = format!("Check it with `kubectl --kubeconfig {} get nodes`", path.display());
    // The parser's message is left out, because it quotes the file and so perhaps a key.
    let kubeconfig = Kubeconfig::read_from(path).map_err(|_| place.problem("the file is not a kubeconfig", &cure))?;
    let mut config = Config::from_custom_kubeconfig(kubeconfig, &KubeConfigOptions::default())
        .await
        .map_err(|error| place.problem(error, &cure))?;
    if config.accept_invalid_certs {
        let cause = "it has insecure-skip-tls-verify, so anyone on the network can pose as the API server";
        warn!("{}", place.problem(cause, "Give it the cluster's certificate-authority instead"));
    }
    let auth = &mut config.auth_info;
    for named in [&auth.client_certificate, &auth.client_key].into_iter().flatten() {
        sources.read(Path::new(named), place)?;
    }
    if let Some(named) = auth.token_file.take() {
        auth.token = Some(sources.token(Path::new(&named), place)?);
    }
    Ok(config)
}
