//! Builds the HTTP stack for the API server: TCP, an optional proxy, TLS and the credentials.
//!
//! kube can build this itself, but then accepts neither our certificate verifier nor a password for a SOCKS proxy.

use std::sync::Arc;

use http::Uri;
use hyper::rt::{Read, Write};
use hyper_rustls::{FixedServerNameResolver, HttpsConnectorBuilder};
use hyper_timeout::TimeoutConnector;
use hyper_util::client::legacy::connect::proxy::{SocksV5, Tunnel};
use hyper_util::client::legacy::connect::{Connection, HttpConnector};
use hyper_util::client::proxy::matcher::Intercept;
use hyper_util::rt::{TokioExecutor, TokioTimer};
use kube::client::{Body, ConfigExt};
use kube::{Client, Config};
use rustls::ClientConfig;
use tower::{BoxError, Service, ServiceBuilder};

use crate::runtime::{Handler, Verifier};

/// Each connection that has carried a large list keeps a buffer of this size. It also limits the head of a reply.
const MAX_READ_BUFFER: usize = 64 * 1024;

/// The client never retries. The reconcilers back off for each object, and retries here would only hide a failure for
/// minutes.
pub fn client(config: &Config, proxy: Option<&Intercept>) -> Result<Client, BoxError> {
    let tls = tls(config)?;
    let mut tcp = HttpConnector::new();
    tcp.enforce_http(false);
    let Some(proxy) = proxy else { return client_over(tcp, tls, config) };
    if matches!(proxy.uri().scheme_str(), Some("socks5" | "socks5h")) {
        let mut socks = SocksV5::new(proxy.uri().clone(), tcp);
        if let Some((user, password)) = proxy.raw_auth() {
            socks = socks.with_auth(user.into(), password.into());
        }
        return client_over(socks, tls, config);
    }
    // Like kubectl, we trust the same authorities for the proxy as for the API server.
    let to_proxy = HttpsConnectorBuilder::new().with_tls_config(tls.clone()).https_or_http().enable_http1();
    let mut tunnel = Tunnel::new(proxy.uri().clone(), to_proxy.wrap_connector(tcp));
    if let Some(header) = proxy.basic_auth() {
        tunnel = tunnel.with_auth(header.clone());
    }
    client_over(tunnel, tls, config)
}

pub fn in_process(handler: Handler, config: &Config) -> Client {
    let send = move |request: http::Request<Body>| handler(request.map(axum::body::Body::new));
    Client::new(ServiceBuilder::new().layer(config.base_uri_layer()).service_fn(send), "default")
}

fn tls(config: &Config) -> Result<ClientConfig, BoxError> {
    let trusted = match &config.root_cert {
        Some(authorities) => authorities.iter().cloned().map(Into::into).collect(),
        None => rustls_native_certs::load_native_certs().certs,
    };
    // We need only the client certificate from kube, so it is given no CA certificates to load.
    let mut without_authorities = config.clone();
    without_authorities.root_cert = Some(Vec::new());
    let mut tls = without_authorities.rustls_client_config()?;
    tls.dangerous().set_certificate_verifier(Arc::new(Verifier::new(trusted, config.accept_invalid_certs)));
    Ok(tls)
}

fn client_over<C>(connector: C, tls: ClientConfig, config: &Config) -> Result<Client, BoxError>
where
    C: Service<Uri> + Clone + Send + Sync + 'static,
    C::Response: Connection + Read + Write + Send + Unpin + 'static,
    C::Future: Send + 'static,
    C::Error: Into<BoxError>,
{
    let mut https = HttpsConnectorBuilder::new().with_tls_config(tls).https_or_http();
    if let Some(name) = &config.tls_server_name {
        https = https.with_server_name_resolver(FixedServerNameResolver::new(name.clone().try_into()?));
    }
    let mut connector = TimeoutConnector::new(https.enable_http1().wrap_connector(connector));
    connector.set_connect_timeout(config.connect_timeout);
    connector.set_write_timeout(config.write_timeout);
    let mut pool = hyper_util::client::legacy::Builder::new(TokioExecutor::new());
    pool.http1_max_buf_size(MAX_READ_BUFFER);
    let service = ServiceBuilder::new()
        .layer(config.base_uri_layer())
        .option_layer(config.auth_layer()?)
        .layer(config.extra_headers_layer()?)
        .map_err(BoxError::from)
        .service(pool.pool_timer(TokioTimer::new()).build::<_, Body>(connector));
    Ok(Client::new(service, "default"))
}
