//! The socket on which `kuryrctl reload` asks a service to read its settings again.
//!
//! SIGHUP reloads too, but its sender gets no answer, and it cannot pass on the secrets that only root may read.

use std::io;
use std::os::linux::net::SocketAddrExt;
use std::os::unix::fs::MetadataExt;
use std::os::unix::net as blocking;
use std::time::Duration;

use serde::Serialize;
use serde::de::DeserializeOwned;
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::net::{UnixListener, UnixStream};
use tokio::time::{sleep, timeout};
use tracing::warn;

use crate::config::StoredSecrets;

const MAX_MESSAGE_SIZE: u64 = 1 << 20;
const REQUEST_TIMEOUT: Duration = Duration::from_secs(5);
/// This is longer than the time that a service may take to try new credentials.
const ANSWER_TIMEOUT: Duration = Duration::from_secs(45);

/// The message for the operator, whether the reload succeeded or failed.
pub type Reply = Result<String, String>;

/// Returns an abstract socket address, which needs no directory. It includes the PID namespace, because containers on
/// the host's network share abstract names but can have the same PIDs.
fn address(pid: u32) -> io::Result<blocking::SocketAddr> {
    let namespace = std::fs::metadata("/proc/self/ns/pid")?.ino();
    blocking::SocketAddr::from_abstract_name(format!("kuryr/{namespace}/{pid}"))
}

async fn send(stream: &mut UnixStream, message: &impl Serialize) -> io::Result<()> {
    stream.write_all(&serde_json::to_vec(message)?).await?;
    stream.shutdown().await
}

async fn receive<T: DeserializeOwned>(stream: &mut UnixStream, time_limit: Duration) -> io::Result<T> {
    let mut bytes = Vec::new();
    timeout(time_limit, stream.take(MAX_MESSAGE_SIZE).read_to_end(&mut bytes)).await??;
    // The parser's error is dropped, because it could quote a secret.
    serde_json::from_slice(&bytes).map_err(|_| io::Error::other("it gave no answer. It answers only root"))
}

pub async fn request_reload(pid: u32, secrets: &StoredSecrets) -> io::Result<Reply> {
    let stream = blocking::UnixStream::connect_addr(&address(pid)?)?;
    stream.set_nonblocking(true)?;
    let mut stream = UnixStream::from_std(stream)?;
    // Any process can bind an abstract name, so the peer is checked before it gets the secrets.
    if stream.peer_cred()?.pid() != i32::try_from(pid).ok() {
        return Err(io::Error::other("another process has taken its socket"));
    }
    send(&mut stream, secrets).await?;
    receive(&mut stream, ANSWER_TIMEOUT).await
}

pub(super) struct Listener(Option<UnixListener>);

pub(super) struct ReloadClient(UnixStream);

impl Listener {
    pub fn open() -> Self {
        let bind = || {
            let listener = blocking::UnixListener::bind_addr(&address(std::process::id())?)?;
            listener.set_nonblocking(true)?;
            UnixListener::from_std(listener)
        };
        Self(bind().inspect_err(|error| warn!("Only SIGHUP can reload this process: {error}")).ok())
    }

    pub async fn next(&self) -> (ReloadClient, StoredSecrets) {
        let Some(listener) = &self.0 else { return std::future::pending().await };
        loop {
            let Ok((mut stream, _)) = listener.accept().await else {
                sleep(Duration::from_secs(1)).await;
                continue;
            };
            let may_reload = |uid| uid == 0 || uid == nix::unistd::geteuid().as_raw();
            if stream.peer_cred().is_ok_and(|peer| may_reload(peer.uid()))
                && let Ok(secrets) = receive(&mut stream, REQUEST_TIMEOUT).await
            {
                return (ReloadClient(stream), secrets);
            }
        }
    }
}

impl ReloadClient {
    pub async fn answer(mut self, reply: &Reply) {
        // A failure to answer is ignored, because the reply is in the log too.
        let _ = timeout(REQUEST_TIMEOUT, send(&mut self.0, reply)).await;
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[tokio::test]
    async fn the_reply_comes_back_and_an_impostor_gets_no_secrets() {
        let listener = Listener::open();
        let secrets = StoredSecrets::default();
        let serve = async { listener.next().await.0.answer(&Err("no".into())).await };
        let (reply, ()) = tokio::join!(request_reload(std::process::id(), &secrets), serve);
        assert_eq!(reply.unwrap(), Err("no".into()));

        let other = u32::MAX - std::process::id();
        let _impostor = blocking::UnixListener::bind_addr(&address(other).unwrap()).unwrap();
        assert!(request_reload(other, &secrets).await.unwrap_err().to_string().contains("another process"));
    }
}
