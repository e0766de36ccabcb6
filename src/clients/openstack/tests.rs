//! Tests a whole session against a stand-in cloud on loopback.

use std::io::{Read, Write};
use std::sync::{Arc, Mutex};
use std::time::Duration;

use axum::extract::{Request, State};
use axum::response::{IntoResponse, Response};
use futures::FutureExt;
use reqwest::{Method, StatusCode};
use rustls::pki_types::pem::PemObject;
use rustls::pki_types::{CertificateDer, PrivateKeyDer};
use serde_json::json;
use tokio::net::TcpListener;
use tokio::time::Instant;

use super::http::Http;
use super::session::{Call, NEUTRON, OCTAVIA, Service};
use super::{Error, Neutron, Session};
use crate::config::{Cloud, Credentials, Domain, Identity, Scope};
use crate::runtime::tls::tests::{ITS_KEY, SELF_SIGNED};
use crate::runtime::{Transport, crypto_provider, lock};
use crate::testing::{controller_settings, located};

/// The stand-in's tokens last five minutes. By our own clock, they expired long ago.
struct StandIn {
    url: String,
    requests: Mutex<Vec<String>>,
}

async fn answer(State(cloud): State<Arc<StandIn>>, request: Request) -> Response {
    let path = request.uri().path();
    lock(&cloud.requests).push(format!("{} {path}", request.method()));
    match path {
        "/v3/auth/tokens" => {
            let endpoints = json!([{"interface": "public", "region": "one", "url": cloud.url}]);
            let catalog = ["network", "load-balancer"].map(|kind| json!({"type": kind, "endpoints": endpoints}));
            let token =
                json!({"issued_at": "2001-01-01T10:00:00Z", "expires_at": "2001-01-01T10:05:00Z", "catalog": catalog});
            ([("x-subject-token", "t")], json!({"token": token}).to_string()).into_response()
        }
        "/v2.0/limited" => (StatusCode::TOO_MANY_REQUESTS, [("retry-after", "1")]).into_response(),
        _ => "{}".into_response(),
    }
}

fn cloud_at(url: &str) -> Cloud {
    let named = |name: &str| Identity::Name { name: name.into(), domain: Domain::Name("Default".into()) };
    Cloud {
        auth_url: located(url.into()),
        credentials: located(Credentials::Password { user: named("kuryr"), password: "p".into() }),
        scope: Some(Scope::Project(named("pods"))),
        ..controller_settings().cloud
    }
}

async fn start() -> (Arc<StandIn>, Arc<Session>) {
    let listener = TcpListener::bind("127.0.0.1:0").await.unwrap();
    let url = format!("http://{}", listener.local_addr().unwrap());
    let session = Session::new(cloud_at(&url)).unwrap();
    let cloud = Arc::new(StandIn { url, requests: Mutex::default() });
    tokio::spawn(axum::serve(listener, axum::Router::new().fallback(answer).with_state(cloud.clone())).into_future());
    (cloud, session)
}

async fn call(session: &Session, service: &Service, method: Method, path: &str) -> Result<(), Error> {
    session.call(service, Call::write(method, &Vec::from_iter(path.split('/')), None)).await.map(drop)
}

#[tokio::test]
async fn one_login_serves_for_most_of_a_short_tokens_life() {
    let (cloud, session) = start().await;
    let logins_after = async |seconds| {
        tokio::time::pause();
        tokio::time::advance(Duration::from_secs(seconds)).await;
        tokio::time::resume();
        call(&session, &NEUTRON, Method::GET, "ports").await.unwrap();
        lock(&cloud.requests).iter().filter(|request| request.ends_with("/tokens")).count()
    };
    assert_eq!([logins_after(0).await, logins_after(0).await, logins_after(150).await], [1, 1, 1]);
    assert_eq!([logins_after(100).await, logins_after(0).await], [2, 2]);
}

#[tokio::test]
async fn a_rate_limit_is_an_outage_that_did_nothing_and_the_next_call_waits() {
    let (_, session) = start().await;
    let began = Instant::now();
    let error = call(&session, &NEUTRON, Method::POST, "limited").await.unwrap_err();
    assert_eq!((error.is_outage(), error.has_unknown_outcome()), (true, false));
    call(&session, &NEUTRON, Method::GET, "ports").await.unwrap();
    assert!(began.elapsed() >= Duration::from_secs(1));
}

#[tokio::test]
async fn a_load_balancer_is_created_only_after_urgent_work_but_loses_a_member_meanwhile() {
    let (cloud, session) = start().await;
    let neutron = Neutron::new(session.clone());
    let (finish, finished) = tokio::sync::oneshot::channel();
    let mut urgent = Box::pin(neutron.urgently(async {
        finished.await.unwrap();
        call(&session, &NEUTRON, Method::PUT, "ports/p").await
    }));
    assert!((&mut urgent).now_or_never().is_none());
    let others = async {
        call(&session, &OCTAVIA, Method::GET, "lbaas/pools").await?;
        call(&session, &OCTAVIA, Method::DELETE, "lbaas/pools/p/members/m").await?;
        finish.send(()).unwrap();
        Ok(())
    };
    tokio::try_join!(call(&session, &OCTAVIA, Method::POST, "lbaas/loadbalancers"), others, urgent).unwrap();
    assert_eq!(
        lock(&cloud.requests)[1..],
        [
            "GET /v2/lbaas/pools",
            "DELETE /v2/lbaas/pools/p/members/m",
            "PUT /v2.0/ports/p",
            "POST /v2/lbaas/loadbalancers"
        ]
    );
}

#[test]
fn a_write_to_a_security_group_waits_a_little_for_urgent_work_and_a_pods_port_does_not() {
    let waits = |method, path| Call::write(method, &[path], None).max_delay(&NEUTRON).as_secs();
    assert_eq!([waits(Method::POST, "security-groups"), waits(Method::DELETE, "security-group-rules")], [1, 1]);
    assert_eq!([waits(Method::GET, "security-groups"), waits(Method::POST, "ports")], [0, 0]);
}

/// Calls a server that presents the certificate [`SELF_SIGNED`].
async fn call_over_tls(is_in_cafile: bool, insecure: bool) -> Result<(), Error> {
    let certificate = CertificateDer::from_pem_slice(SELF_SIGNED.as_bytes());
    let key = PrivateKeyDer::from_pem_slice(ITS_KEY.as_bytes());
    let config = rustls::ServerConfig::builder_with_provider(crypto_provider()).with_safe_default_protocol_versions();
    let config =
        config.unwrap().with_no_client_auth().with_single_cert(vec![certificate.unwrap()], key.unwrap()).unwrap();
    let listener = std::net::TcpListener::bind("127.0.0.1:0").unwrap();
    let url = format!("https://{}", listener.local_addr().unwrap());
    std::thread::spawn(move || {
        let connection = rustls::ServerConnection::new(Arc::new(config)).unwrap();
        let mut stream = rustls::StreamOwned::new(connection, listener.accept()?.0);
        let _request = stream.read(&mut [0; 4096])?;
        stream.write_all(b"HTTP/1.1 204 No Content\r\n\r\n")
    });
    let file = tempfile::NamedTempFile::new().unwrap();
    std::fs::write(&file, SELF_SIGNED).unwrap();
    let ca_file = located(is_in_cafile.then(|| file.path().into()));
    let http = Http::new(&Cloud { ca_file, insecure, ..cloud_at(&url) }, Transport::Network)?;
    http.send("Keystone", http.client.get(&url)).await.map(drop)
}

#[tokio::test]
async fn a_self_signed_server_is_trusted_if_cafile_has_its_certificate() {
    call_over_tls(true, false).await.unwrap();
    call_over_tls(false, true).await.unwrap();
    let refusal = call_over_tls(false, false).await.unwrap_err().to_string();
    assert!(refusal.ends_with("or the server's own if that is self-signed."), "{refusal}");
}
