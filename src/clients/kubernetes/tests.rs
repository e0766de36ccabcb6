//! Tests the client against a server on loopback, which has a self-signed certificate like those of
//! `openssl req -x509`.

use std::io::{BufRead, BufReader, Read, Write};
use std::net::{SocketAddr, TcpListener};
use std::sync::Arc;
use std::thread::JoinHandle;

use clap::Parser;
use rustls::pki_types::pem::PemObject;
use rustls::pki_types::{CertificateDer, PrivateKeyDer};
use rustls::{ServerConfig, ServerConnection, StreamOwned};
use serde_json::{Value, json};

use super::Cluster;
use crate::config::{Sources, load_kubernetes};
use crate::runtime::crypto_provider;
use crate::runtime::tls::tests::{ITS_KEY, SELF_SIGNED};

const BEARER: &str = "authorization: Bearer the-token";

#[derive(Parser)]
struct CommandLine {
    #[command(flatten)]
    sources: Sources,
}

fn head_of(stream: impl Read) -> String {
    let lines = BufReader::new(stream).lines().map_while(Result::ok);
    Vec::from_iter(lines.take_while(|line| !line.is_empty())).join("\n")
}

/// Starts a server that answers one request and returns the headers that it received. As a proxy, it also plays the
/// server at the far end of the tunnel.
fn server(is_proxy: bool) -> (SocketAddr, JoinHandle<String>) {
    let chain = vec![CertificateDer::from_pem_slice(SELF_SIGNED.as_bytes()).unwrap()];
    let key = PrivateKeyDer::from_pem_slice(ITS_KEY.as_bytes()).unwrap();
    let tls = Arc::new(
        ServerConfig::builder_with_provider(crypto_provider())
            .with_safe_default_protocol_versions()
            .unwrap()
            .with_no_client_auth()
            .with_single_cert(chain, key)
            .unwrap(),
    );
    let listener = TcpListener::bind("127.0.0.1:0").unwrap();
    let address = listener.local_addr().unwrap();
    let serve = move || {
        let mut tcp = listener.accept().unwrap().0;
        let mut received = String::new();
        if is_proxy {
            received = head_of(&mut tcp) + "\n";
            tcp.write_all(b"HTTP/1.1 200 OK\r\n\r\n").unwrap();
        }
        let mut stream = StreamOwned::new(ServerConnection::new(tls).unwrap(), tcp);
        received += &head_of(&mut stream);
        let _ = stream.write_all(b"HTTP/1.1 200 OK\r\nContent-Length: 16\r\n\r\n{\"metadata\": {}}");
        received
    };
    (address, std::thread::spawn(serve))
}

/// Gets a Node. `DIR` in the options stands for a directory that holds `token`, `ca.crt` and a `kubeconfig` for
/// `cluster`.
async fn call(options: &str, cluster: Value) -> Result<(), String> {
    let kubeconfig = json!({
        "clusters": [{"name": "c", "cluster": cluster}],
        "users": [{"name": "u", "user": {"tokenFile": "token"}}],
        "contexts": [{"name": "c", "context": {"cluster": "c", "user": "u"}}],
        "current-context": "c",
    });
    let directory = tempfile::tempdir().unwrap();
    let name = directory.path().to_str().unwrap();
    let conf = format!("[kubernetes]\n{options}\n").replace("DIR", name);
    let kubeconfig = kubeconfig.to_string();
    for (file, text) in [("token", "the-token"), ("ca.crt", SELF_SIGNED), ("kubeconfig", &kubeconfig), ("conf", &conf)]
    {
        std::fs::write(directory.path().join(file), text).unwrap();
    }
    let sources = CommandLine::parse_from(["kuryrctl", "--config-file", &format!("{name}/conf")]).sources;
    let cluster = Cluster::new(&load_kubernetes(&sources).unwrap()).await.unwrap();
    cluster.check_credentials().await.map_err(|error| error.to_string())
}

/// Returns the outcome, and whether the server received the token.
async fn call_directly(more: &str) -> (Result<(), String>, bool) {
    let (address, received) = server(false);
    let outcome = call(&format!("api_root = https://{address}\ntoken_file = DIR/token\n{more}"), json!({})).await;
    (outcome, tokio::task::spawn_blocking(|| received.join().unwrap()).await.unwrap().contains(BEARER))
}

#[tokio::test]
async fn by_default_the_token_goes_only_to_a_server_that_is_verified() {
    let (outcome, has_token) = call_directly("").await;
    assert!(!has_token);
    let refusal = outcome.unwrap_err();
    assert!(refusal.contains("ssl_ca_crt_file") && refusal.contains("not signed by an authority"), "{refusal}");
    assert_eq!(call_directly("ssl_verify_server_crt = false").await, (Ok(()), true));
}

#[tokio::test]
async fn a_self_signed_server_is_accepted_if_the_ca_file_holds_its_certificate() {
    assert_eq!(call_directly("ssl_ca_crt_file = DIR/ca.crt\nssl_verify_server_crt = true").await, (Ok(()), true));
}

#[tokio::test]
async fn a_certificate_for_another_name_is_refused_with_the_cause() {
    let url = format!("https://{}", server(false).0);
    let cluster = json!({"server": url, "certificate-authority": "ca.crt", "tls-server-name": "api.test"});
    let refusal = call("kubeconfig = DIR/kubeconfig", cluster).await.unwrap_err();
    assert!(refusal.contains("not valid for name \"api.test\"") && refusal.contains("Use a name"), "{refusal}");
}

#[tokio::test]
async fn a_kubeconfigs_proxy_gets_its_password_and_tunnels_the_call() {
    let (address, received) = server(true);
    let proxy = format!("http://me:p%40ss@{address}");
    let cluster = json!({"server": "https://127.0.0.1:1", "certificate-authority": "ca.crt", "proxy-url": proxy});
    assert_eq!(call("kubeconfig = DIR/kubeconfig", cluster).await, Ok(()));
    let received = received.join().unwrap();
    assert!(
        received.starts_with("CONNECT 127.0.0.1:1 ")
            && received.contains("Basic bWU6cEBzcw==")
            && received.contains(BEARER)
    );
}

#[tokio::test]
async fn a_proxy_that_hangs_up_is_named_without_its_password() {
    let listener = TcpListener::bind("127.0.0.1:0").unwrap();
    let address = listener.local_addr().unwrap();
    std::thread::spawn(move || drop(listener.accept()));
    let cluster = json!({"server": "https://127.0.0.1:1", "proxy-url": format!("socks5://me:secret@{address}")});
    let failure = call("kubeconfig = DIR/kubeconfig", cluster).await.unwrap_err();
    assert!(failure.contains(&format!("(through the proxy {address})")) && !failure.contains("secret"), "{failure}");
}
