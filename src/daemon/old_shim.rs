//! Serves the HTTP interface of the Python Kuryr's daemon, for a node that still has the Python `kuryr-cni`.

use std::io;
use std::net::{IpAddr, SocketAddr};
use std::sync::Arc;

use axum::Router;
use axum::body::{Body, to_bytes};
use axum::http::{StatusCode, header};
use axum::routing::post;
use axum::serve::Listener;
use serde_json::{Value, json};
use tokio::net::{TcpListener, TcpStream};
use tokio_util::sync::CancellationToken;
use tokio_util::task::TaskTracker;
use tracing::{info, warn};

use super::server::dispatch;
use crate::cni::{Code, Error, MAX_MESSAGE_SIZE, Request};
use crate::config::Located;
use crate::runtime::Failure;
use crate::runtime::web::Connections;
use crate::shared::node::NodeContext;

pub struct OldShim {
    listener: TcpListener,
    address: SocketAddr,
    /// Connections from users other than root. They only get an error.
    refused: Connections,
}

#[derive(Clone)]
struct CallHandler {
    context: Arc<NodeContext>,
    calls: TaskTracker,
    cancellation: CancellationToken,
}

impl OldShim {
    pub async fn listen(Located { value: address, place }: &Located<SocketAddr>) -> Result<Self, Failure> {
        let listener = TcpListener::bind(address).await.map_err(|error| {
            let cause = format!("cannot listen on {address}: {error}");
            Failure::Other(place.problem(cause, "Stop the Python Kuryr's daemon").to_string())
        })?;
        info!("Serving the Python Kuryr's plugin on {address}");
        Ok(Self { listener, address: *address, refused: Connections::default() })
    }

    pub async fn serve(
        self,
        context: Arc<NodeContext>,
        calls: TaskTracker,
        cancellation: CancellationToken,
        stopping: CancellationToken,
    ) {
        let handler = CallHandler { context, calls, cancellation: cancellation.clone() };
        let route = |command| {
            let handler = handler.clone();
            post(async move |body: Body| {
                let (status, body) = handler.answer(command, body).await.unwrap_or_else(error_response);
                (status, [(header::CONTENT_TYPE, "application/json")], body)
            })
        };
        let routes = Router::new().route("/addNetwork", route("ADD")).route("/delNetwork", route("DEL"));
        let server = axum::serve(self, routes);
        cancellation.run_until_cancelled(server.with_graceful_shutdown(stopping.cancelled_owned()).into_future()).await;
    }
}

/// This listener yields only root's connections.
impl Listener for OldShim {
    type Io = TcpStream;
    type Addr = SocketAddr;

    async fn accept(&mut self) -> (TcpStream, SocketAddr) {
        let refuse = Router::new().fallback(async || {
            warn!("Refused a CNI call from a user other than root");
            let (_, body) = error_response(Code::Io.because("Only root may call kuryr-daemon"));
            (StatusCode::FORBIDDEN, [(header::CONTENT_TYPE, "application/json")], body)
        });
        loop {
            let (stream, peer) = Listener::accept(&mut self.listener).await;
            let table = if peer.is_ipv4() { "/proc/self/net/tcp" } else { "/proc/self/net/tcp6" };
            if is_owned_by_root(&tokio::fs::read_to_string(table).await.unwrap_or_default(), peer, self.address) {
                return (stream, peer);
            }
            self.refused.answer(stream, &refuse).await;
        }
    }

    fn local_addr(&self) -> io::Result<SocketAddr> {
        Ok(self.address)
    }
}

impl CallHandler {
    async fn answer(&self, command: &str, body: Body) -> Result<(StatusCode, String), Error> {
        let body =
            to_bytes(body, MAX_MESSAGE_SIZE).await.map_err(|_| Code::BadConfig.because("The call is over 2 MiB"))?;
        let request = Request::from_old_shim(command, &body)?;
        // If the caller hangs up, this future is dropped. The call runs in a task of its own and is only cancelled
        // through its token, so that it can undo its work.
        let context = self.context.clone();
        let cancellation = self.cancellation.child_token();
        let _on_hang_up = cancellation.clone().drop_guard();
        let call = self.calls.spawn(async move { dispatch(&context, &request, &cancellation).await });
        Ok(match call.await.map_err(|error| Code::Io.because(error))?? {
            Some((_, vif)) => (StatusCode::ACCEPTED, vif.to_os_vif().to_string()),
            None => (StatusCode::NO_CONTENT, String::new()),
        })
    }
}

fn error_response(Error { code, msg }: Error) -> (StatusCode, String) {
    let is_any = |codes: &[Code]| codes.iter().any(|it| *it as u32 == code);
    let status = match () {
        () if is_any(&[Code::BadEnvironment, Code::BadConfig, Code::Decoding, Code::BadNetns]) => {
            StatusCode::BAD_REQUEST
        }
        () if is_any(&[Code::UnknownContainer]) => StatusCode::GONE,
        () if is_any(&[Code::TryAgain]) => StatusCode::GATEWAY_TIMEOUT,
        () => StatusCode::INTERNAL_SERVER_ERROR,
    };
    (status, Value::to_string(&json!({"code": code, "msg": msg, "details": ""})))
}

/// Returns whether the kernel's `table` of TCP sockets shows the caller's socket as root's. The socket must still be
/// open, because the table shows every closed socket as root's.
fn is_owned_by_root(table: &str, caller: SocketAddr, server: SocketAddr) -> bool {
    const ESTABLISHED: &str = "01";
    let as_in_table = |address: SocketAddr| {
        let octets = match address.ip() {
            IpAddr::V4(ip) => ip.octets().to_vec(),
            IpAddr::V6(ip) => ip.octets().to_vec(),
        };
        let words = octets.as_chunks().0.iter().map(|word| format!("{:08X}", u32::from_ne_bytes(*word)));
        format!("{}:{:04X}", String::from_iter(words), address.port())
    };
    let caller = as_in_table(caller);
    let server = as_in_table(server);
    table.lines().any(|line| {
        matches!(Vec::from_iter(line.split_whitespace())[..],
            [_, local, remote, ESTABLISHED, _, _, _, "0", _, inode, ..]
                if local == caller && remote == server && inode != "0")
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_an_open_socket_that_root_owns_is_admitted() {
        let loopback = format!("{:08X}", u32::from_ne_bytes([127, 0, 0, 1]));
        let admits = |state: &str, uid: u32, inode: u32| {
            let line = format!("7: {loopback}:9C40 {loopback}:13AC {state} 0:0 00:0 00000000 {uid} 0 {inode} 1");
            is_owned_by_root(&line, ([127, 0, 0, 1], 40000).into(), ([127, 0, 0, 1], 5036).into())
        };
        assert_eq!(
            [admits("01", 0, 5), admits("01", 1000, 5), admits("05", 0, 0), admits("01", 0, 0)],
            [true, false, false, false]
        );
    }
}
