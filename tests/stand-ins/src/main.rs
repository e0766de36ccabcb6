//! Serves one stand-in on a loopback port, for the contract tests in `tests/e2e/contracts/`.
//!
//! It prints one line of JSON with its URL and ids, and exits when its standard input closes.

use std::io;
use std::process::ExitCode;
use std::time::Duration;

use axum::Router;
use axum::extract::Request;
use serde_json::{Value, json};
use stand_ins::kubernetes::Kubernetes;
use stand_ins::openstack::{OctaviaRelease, OpenStack, Options};
use tokio::net::TcpListener;

const USAGE: &str = "Usage: stand-ins openstack [amphora|oldest|newest]
       stand-ins kubernetes

OpenStack has ML2/OVN and Octavia's OVN provider. With `amphora` it has ML2/OVS, Amphora and Barbican.
With `oldest` or `newest`, Octavia behaves as in a lab with that LAB_RELEASE.";

#[tokio::main(flavor = "current_thread")]
async fn main() -> io::Result<ExitCode> {
    let listener = TcpListener::bind("127.0.0.1:0").await?;
    let url = format!("http://{}", listener.local_addr()?);
    let arguments = Vec::from_iter(std::env::args().skip(1));
    let (router, ids) = match Vec::from_iter(arguments.iter().map(String::as_str))[..] {
        ["openstack"] => openstack(&url, Options::default()),
        ["openstack", "amphora"] => openstack(&url, Options::amphora()),
        ["openstack", "oldest"] => openstack(&url, Options::with_octavia(OctaviaRelease::Oldest)),
        ["openstack", "newest"] => openstack(&url, Options::with_octavia(OctaviaRelease::Newest)),
        ["kubernetes"] => kubernetes(),
        _ => {
            eprintln!("{USAGE}");
            return Ok(ExitCode::from(2));
        }
    };
    println!("{}", json!({"url": url, "ids": ids}));
    let mut input = tokio::io::stdin();
    let mut nowhere = tokio::io::sink();
    tokio::select! {
        served = axum::serve(listener, router).into_future() => served?,
        read = tokio::io::copy(&mut input, &mut nowhere) => drop(read?),
    }
    Ok(ExitCode::SUCCESS)
}

fn kubernetes() -> (Router, Value) {
    let api = Kubernetes::new();
    (Router::new().fallback(move |request: Request| async move { api.handle(request).await }), json!({}))
}

/// The ids have the names that they have in the lab's `ids.env`.
fn openstack(url: &str, options: Options) -> (Router, Value) {
    let cloud = OpenStack::new(url, options);
    // This clock is not paused, so the tests really wait for each write.
    cloud.set_provisioning_time(Duration::from_millis(200));
    let ids = cloud.ids();
    let ids = json!({
        "PROJECT": ids.project,
        "POD_NETWORK": ids.pod_network,
        "POD_SUBNET": ids.pod_subnet,
        "POD_SUBNET_V6": ids.pod_subnet_v6,
        "SERVICE_SUBNET": ids.service_subnet,
        "SERVICE_SUBNET_V6": ids.service_subnet_v6,
        "PUBLIC_NETWORK": ids.public_network,
        "ROUTER": ids.router,
        "SUBNET_POOL": ids.subnet_pool,
        "POD_SECURITY_GROUP": ids.pod_security_group,
    });
    (Router::new().fallback(move |request: Request| async move { cloud.handle(request).await }), ids)
}
