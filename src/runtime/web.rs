//! The HTTP servers for a service's health and its metrics.

use std::collections::VecDeque;
use std::convert::Infallible;
use std::io;
use std::net::{IpAddr, Ipv4Addr, Ipv6Addr};
use std::sync::{Arc, OnceLock};
use std::time::Duration;

use axum::Router;
use axum::extract::Path;
use axum::http::StatusCode;
use axum::http::header::CONTENT_TYPE;
use axum::routing::get;
use axum::serve::Listener;
use hyper::server::conn::http1;
use hyper_util::rt::{TokioIo, TokioTimer};
use hyper_util::service::TowerToHyperService;
use tokio::io::{AsyncRead, AsyncWrite};
use tokio::net::TcpListener;
use tokio::sync::{broadcast, mpsc};
use tokio::time::{sleep, timeout};
use tokio_util::task::AbortOnDropHandle;
use tracing::warn;

use super::{Failure, Health, metrics};
use crate::api::Id;
use crate::config::{Located, Problem};

/// How long a scrape waits for gauges to be refreshed. After that it gets their last values.
const GAUGE_TIMEOUT: Duration = Duration::from_secs(3);
const REBIND_INTERVAL: Duration = Duration::from_secs(5);
const MAX_CONNECTIONS: usize = 64;
const REQUEST_TIMEOUT: Duration = Duration::from_secs(5);
const MAX_REQUEST_HEAD_SIZE: usize = 32 << 10;

/// The open connections of a port that anybody may call, oldest first. Their number is limited, because they could
/// otherwise use up the file descriptors that the service needs for its work.
#[derive(Default)]
pub struct Connections(VecDeque<AbortOnDropHandle<hyper::Result<()>>>);

impl Connections {
    /// Answers one request in the background. At the limit, the oldest connection is closed, so that idle connections
    /// cannot lock out a probe.
    pub async fn answer(&mut self, stream: impl AsyncRead + AsyncWrite + Unpin + Send + 'static, routes: &Router) {
        self.0.retain(|connection| !connection.is_finished());
        if self.0.len() == MAX_CONNECTIONS {
            self.0.pop_front();
        }
        let connection = http1::Builder::new()
            .timer(TokioTimer::new())
            .header_read_timeout(REQUEST_TIMEOUT)
            .max_buf_size(MAX_REQUEST_HEAD_SIZE)
            .keep_alive(false)
            .serve_connection(TokioIo::new(stream), TowerToHyperService::new(routes.clone()));
        self.0.push_back(AbortOnDropHandle::new(tokio::spawn(connection)));
        // Yielding lets the oldest connection close and the new one be read, even while more wait to be accepted.
        tokio::task::yield_now().await;
    }
}

async fn serve(mut listener: TcpListener, routes: Router) -> Infallible {
    let mut connections = Connections::default();
    loop {
        let (stream, _) = Listener::accept(&mut listener).await;
        connections.answer(stream, &routes).await;
    }
}

/// Notifies subscribers of each Prometheus scrape, so that gauges are computed only when somebody reads them. The
/// scrape waits until every subscriber has dropped the sender that it received.
#[derive(Clone)]
pub struct Scrapes(broadcast::Sender<mpsc::Sender<Infallible>>);

impl Default for Scrapes {
    fn default() -> Self {
        Self(broadcast::Sender::new(1))
    }
}

impl Scrapes {
    pub async fn run_on_each(&self, mut refresh: impl AsyncFnMut()) -> Infallible {
        let mut scrapes = self.0.subscribe();
        loop {
            if let Ok(_scrape_guard) = scrapes.recv().await {
                refresh().await;
            }
        }
    }

    async fn refresh(&self) {
        let (guard, mut released) = mpsc::channel(1);
        drop(self.0.send(guard));
        let _ = timeout(GAUGE_TIMEOUT, released.recv()).await;
    }
}

type InspectFn = dyn Fn(&str, &Id) -> Option<Result<String, String>> + Send + Sync;

/// Says what this node has of a port or a Service, for `kuryrctl explain` on another machine. Only the daemon sets a
/// handler, which is given the kind of object and its id.
#[derive(Clone, Default)]
pub struct Inspector(Arc<OnceLock<Box<InspectFn>>>);

impl Inspector {
    pub fn set_handler(&self, inspect: impl Fn(&str, &Id) -> Option<Result<String, String>> + Send + Sync + 'static) {
        let _ = self.0.set(Box::new(inspect));
    }

    fn answer(&self, (kind, id): (String, String)) -> (StatusCode, String) {
        match self.0.get().zip(id.parse().ok()).and_then(|(inspect, id)| inspect(&kind, &id)) {
            Some(Ok(state)) => (StatusCode::OK, state),
            Some(Err(error)) => (StatusCode::INTERNAL_SERVER_ERROR, error),
            None => (StatusCode::NOT_FOUND, String::new()),
        }
    }
}

/// Listens on every address of the machine.
pub async fn bind(port: u16) -> io::Result<TcpListener> {
    let bind = |address: IpAddr| TcpListener::bind((address, port));
    match bind(Ipv6Addr::UNSPECIFIED.into()).await {
        // Fall back to IPv4, because the host may have IPv6 turned off.
        Err(error) if error.kind() != io::ErrorKind::AddrInUse => bind(Ipv4Addr::UNSPECIFIED.into()).await,
        outcome => outcome,
    }
}

async fn listen(port: &Located<u16>) -> Result<TcpListener, Problem> {
    bind(port.value).await.map_err(|error| {
        let cause = format!("cannot listen on port {}: {error}", port.value);
        port.place.problem(cause, "Stop what uses it, or choose another port")
    })
}

/// Binds the health port, and returns the future that serves it.
pub async fn health_server(
    port: &Located<u16>,
    health: &Health,
    inspector: Inspector,
) -> Result<impl Future + use<>, Failure> {
    let listener = listen(port).await.map_err(|problem| Failure::Other(problem.to_string()))?;
    let status_source = health.clone();
    let health = health.clone();
    let ready = async move || match health.error() {
        None => (StatusCode::OK, "ok".to_owned()),
        Some(error) => (StatusCode::INTERNAL_SERVER_ERROR, error),
    };
    let routes = Router::new()
        .route("/ready", get(ready))
        // `/alive` only shows that the process answers, because a restart fixes nothing that `/ready` reports.
        .route("/alive", get(async || "ok"))
        .route("/{kind}/{id}", get(async move |Path(object)| inspector.answer(object)))
        .route("/status", get(async move || status_source.status_line()));
    Ok(serve(listener, routes))
}

/// Serves `/metrics`. If the port is in use, this keeps retrying and does not fail, because pods do not need metrics.
pub async fn serve_metrics(port: Located<u16>, health: Health, scrapes: Scrapes) -> Infallible {
    if port.value == 0 {
        return std::future::pending().await;
    }
    let scrape = async move || {
        scrapes.refresh().await;
        metrics::READY.of([]).set(health.error().is_none().into());
        ([(CONTENT_TYPE, "text/plain; version=0.0.4; charset=utf-8")], metrics::render())
    };
    let routes = Router::new().route("/metrics", get(scrape));
    let mut has_warned = false;
    loop {
        match listen(&port).await {
            Ok(listener) => return serve(listener, routes).await,
            Err(problem) if !std::mem::replace(&mut has_warned, true) => warn!("There are no metrics. {problem}"),
            Err(_) => {}
        }
        sleep(REBIND_INTERVAL).await;
    }
}

#[cfg(test)]
mod tests {
    use std::cell::Cell;

    use futures::FutureExt;
    use tokio::io::{AsyncReadExt, AsyncWriteExt, DuplexStream, duplex};
    use tokio::time::Instant;

    use super::*;

    async fn connect(connections: &mut Connections, request: &str) -> DuplexStream {
        let (mut client, server) = duplex(1024);
        client.write_all(request.as_bytes()).await.unwrap();
        connections.answer(server, &Router::new().route("/alive", get(async || "ok"))).await;
        client
    }

    async fn reply(mut client: DuplexStream) -> String {
        let mut text = String::new();
        client.read_to_string(&mut text).await.unwrap();
        text
    }

    #[tokio::test(start_paused = true)]
    async fn the_oldest_connections_make_room_and_a_probe_is_answered() {
        let mut connections = Connections::default();
        let mut idle = Vec::new();
        for _ in 0..100 {
            idle.push(connect(&mut connections, "").await);
        }
        let open = Vec::from_iter((0..100).filter(|n| idle[*n].read_u8().now_or_never().is_none()));
        assert_eq!(open, Vec::from_iter(36..100));
        let answer = reply(connect(&mut connections, "GET /alive HTTP/1.1\r\n\r\n").await).await;
        assert!(answer.starts_with("HTTP/1.1 200") && answer.ends_with("ok"), "{answer}");
    }

    #[tokio::test(start_paused = true)]
    async fn a_connection_without_a_whole_request_is_closed_after_five_seconds() {
        for request in ["", "GET /alive HT"] {
            let mut connections = Connections::default();
            let began = Instant::now();
            reply(connect(&mut connections, request).await).await;
            assert_eq!(began.elapsed().as_secs(), 5);
        }
    }

    #[tokio::test(start_paused = true)]
    async fn a_scrape_waits_for_gauges_but_not_for_long() {
        for (takes, waited, refreshed) in [(1, 1, true), (60, GAUGE_TIMEOUT.as_secs(), false)] {
            let scrapes = Scrapes::default();
            let is_done = Cell::new(false);
            let began = Instant::now();
            let slow = async || {
                sleep(Duration::from_secs(takes)).await;
                is_done.set(true);
            };
            tokio::select! {
                biased;
                never = scrapes.run_on_each(slow) => match never {},
                () = scrapes.refresh() => assert_eq!((began.elapsed().as_secs(), is_done.get()), (waited, refreshed)),
            }
        }
        let began = Instant::now();
        Scrapes::default().refresh().await;
        assert_eq!(began.elapsed(), Duration::ZERO);
    }
}
