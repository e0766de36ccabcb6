//! One JSON-RPC connection to ovsdb-server (RFC 7047). It carries a monitor, transactions and keepalive echoes.

use std::collections::HashMap;
use std::convert::Infallible;
use std::io;
use std::time::Duration;

use futures::StreamExt;
use serde_json::{Value, json};
use tokio::io::{AsyncRead, AsyncWrite, AsyncWriteExt};
use tokio::net::{TcpStream, UnixStream};
use tokio::sync::{mpsc, oneshot, watch};
use tokio::time::{Instant, sleep_until, timeout};
use tokio_util::codec::FramedRead;

use super::Switch;
use super::framing::Framing;
use crate::config::OvsdbAddress;

const DATABASE: &str = "Open_vSwitch";
/// After this long without a message, we send an echo. After as long again, we consider the server dead.
const INACTIVITY_TIMEOUT: Duration = Duration::from_secs(10);

pub struct Transaction {
    pub operations: Vec<Value>,
    pub reply: oneshot::Sender<Value>,
}

pub trait Socket: AsyncRead + AsyncWrite + Unpin + Send {}
impl<T: AsyncRead + AsyncWrite + Unpin + Send> Socket for T {}

/// Connects to the first of `addresses` that accepts. If none does, returns the error of each.
pub async fn connect(addresses: &[OvsdbAddress]) -> Result<Box<dyn Socket>, String> {
    let mut failures = Vec::new();
    for address in addresses {
        let attempt = async {
            io::Result::<Box<dyn Socket>>::Ok(match address {
                OvsdbAddress::Unix(path) => Box::new(UnixStream::connect(path).await?),
                OvsdbAddress::Tcp(address) => {
                    let stream = TcpStream::connect(address).await?;
                    stream.set_nodelay(true)?;
                    Box::new(stream)
                }
            })
        };
        let error = match timeout(INACTIVITY_TIMEOUT, attempt).await.map_err(io::Error::from).flatten() {
            Ok(socket) => return Ok(socket),
            Err(error) => error,
        };
        failures.push(match address {
            OvsdbAddress::Unix(path) => format!("unix:{}: {error}", path.display()),
            OvsdbAddress::Tcp(address) => format!("tcp:{address}: {error}"),
        });
    }
    Err(failures.join("; "))
}

/// Serves the connection until it fails. Transactions that are still waiting for a reply then get none.
pub async fn serve(
    socket: Box<dyn Socket>,
    switch: &watch::Sender<Option<Switch>>,
    transactions: &mut mpsc::Receiver<Transaction>,
) -> io::Result<Infallible> {
    let (reader, mut writer) = tokio::io::split(socket);
    let mut messages = FramedRead::new(reader, Framing::default());
    let mut send =
        async |message: Value| timeout(INACTIVITY_TIMEOUT, writer.write_all(message.to_string().as_bytes())).await?;
    send(json!({"id": "monitor", "method": "monitor", "params": [DATABASE, null, Switch::monitored_columns()]}))
        .await?;
    let mut pending = HashMap::<u64, oneshot::Sender<Value>>::new();
    let mut last_id = 0;
    let mut deadline = Instant::now() + INACTIVITY_TIMEOUT;
    let mut probed = false;
    loop {
        let mut message = tokio::select! {
            message = messages.next() => message.ok_or_else(|| io::Error::other("it closed the connection"))??,
            Some(Transaction { operations, reply }) = transactions.recv() => {
                // A transaction is skipped if its caller has given up, because the caller may have undone the rest of
                // its work.
                if !reply.is_closed() {
                    last_id += 1;
                    pending.insert(last_id, reply);
                    let params: Vec<_> = [DATABASE.into()].into_iter().chain(operations).collect();
                    send(json!({"id": last_id, "method": "transact", "params": params})).await?;
                }
                continue;
            }
            () = sleep_until(deadline) => {
                if std::mem::replace(&mut probed, true) {
                    return Err(io::Error::other("it does not answer"));
                }
                deadline = Instant::now() + INACTIVITY_TIMEOUT;
                send(json!({"id": "echo", "method": "echo", "params": []})).await?;
                continue;
            }
        };
        deadline = Instant::now() + INACTIVITY_TIMEOUT;
        probed = false;
        match message["method"].as_str() {
            Some("echo") => send(json!({"id": message["id"], "result": message["params"], "error": null})).await?,
            Some("update") => {
                switch.send_modify(|switch| switch.iter_mut().for_each(|it| it.apply(&message["params"][1])))
            }
            Some(_) => {}
            None if !message["error"].is_null() => {
                return Err(io::Error::other(format!("it said {}", message["error"])));
            }
            None if message["id"] == "monitor" => {
                switch.send_modify(|switch| switch.insert(Switch::default()).apply(&message["result"]));
            }
            None => {
                if let Some(reply) = message["id"].as_u64().and_then(|id| pending.remove(&id)) {
                    let _ = reply.send(message["result"].take());
                }
            }
        }
    }
}
