//! Serves the Unix socket that the shim calls, and dispatches each CNI call. Only root can reach the socket.

use std::fs;
use std::fs::{DirBuilder, File, Permissions};
use std::net::SocketAddr;
use std::os::unix::fs::{DirBuilderExt, PermissionsExt};
use std::path::PathBuf;
use std::sync::Arc;
use std::time::Duration;

use tokio::io::{AsyncBufReadExt, AsyncReadExt, AsyncWriteExt, BufReader};
use tokio::net::{UnixListener, UnixStream};
use tokio::time::{Instant, sleep, timeout};
use tokio_util::sync::CancellationToken;
use tokio_util::task::TaskTracker;
use tracing::{debug, warn};

use super::old_shim::OldShim;
use crate::api::vif::Vif;
use crate::cni::{Code, Error, MAX_MESSAGE_SIZE, Request, Response, SOCKET_NAME, Verb, result};
use crate::config::Located;
use crate::features::pods::node::PodAgent;
use crate::runtime::{Failure, metrics};
use crate::shared::node::NodeContext;

const REQUEST_TIMEOUT: Duration = Duration::from_secs(10);
/// How long running calls may go on when the daemon stops. Then they are cancelled, and the shim repeats them with the
/// next daemon.
const STOP_GRACE_PERIOD: Duration = Duration::from_secs(2);

pub struct Server {
    listener: UnixListener,
    old_shim: Option<OldShim>,
    /// We hold a lock on this file, so that a second daemon cannot replace our socket.
    lock_file: File,
}

impl Server {
    pub async fn listen(run_dir: &Located<PathBuf>, old_shim: Option<&Located<SocketAddr>>) -> Result<Self, Failure> {
        let Located { value: directory, place } = run_dir;
        let unusable =
            |error| place.problem(format!("cannot use {}: {error}", directory.display()), "Run kuryr-daemon as root");
        DirBuilder::new().recursive(true).mode(0o700).create(directory).map_err(unusable)?;
        let lock = File::create(directory.join("daemon.lock")).map_err(unusable)?;
        if lock.try_lock().is_err() {
            return Err(Failure::Other(format!("Another kuryr-daemon uses {}. Stop it first.", directory.display())));
        }
        let socket = directory.join(SOCKET_NAME);
        let _ = fs::remove_file(&socket);
        let listener = UnixListener::bind(&socket).map_err(unusable)?;
        fs::set_permissions(&socket, Permissions::from_mode(0o600)).map_err(unusable)?;
        let old_shim = match old_shim {
            Some(address) => Some(OldShim::listen(address).await?),
            None => None,
        };
        Ok(Self { listener, old_shim, lock_file: lock })
    }

    pub async fn serve(self, context: &Arc<NodeContext>, stopping: &CancellationToken) {
        let calls = TaskTracker::new();
        let cancellation = CancellationToken::new();
        if let Some(old_shim) = self.old_shim {
            calls.spawn(old_shim.serve(context.clone(), calls.clone(), cancellation.clone(), stopping.clone()));
        }
        while let Some(accepted) = stopping.run_until_cancelled(self.listener.accept()).await {
            match accepted {
                Ok((stream, _)) => {
                    drop(calls.spawn(handle_connection(context.clone(), stream, cancellation.child_token())))
                }
                Err(error) => {
                    warn!("Cannot accept a CNI call: {error}");
                    sleep(Duration::from_secs(1)).await;
                }
            }
        }
        drop(self.listener);
        calls.close();
        let _ = timeout(STOP_GRACE_PERIOD, calls.wait()).await;
        cancellation.cancel();
        calls.wait().await;
        drop(self.lock_file);
    }
}

async fn handle_connection(context: Arc<NodeContext>, stream: UnixStream, cancellation: CancellationToken) {
    // The socket's mode also allows only root, but it is set a moment after the socket appears.
    if !stream.peer_cred().is_ok_and(|peer| peer.uid() == 0) {
        return warn!("Refused a CNI call from a user other than root");
    }
    let (reader, mut writer) = stream.into_split();
    let mut reader = BufReader::new(reader.take(MAX_MESSAGE_SIZE as u64));
    let mut line = Vec::new();
    let _ = timeout(REQUEST_TIMEOUT, reader.read_until(b'\n', &mut line)).await;
    let response: Response = match serde_json::from_slice::<Request>(&line) {
        _ if line.len() >= MAX_MESSAGE_SIZE => Err(Code::BadConfig.because("The call is over 2 MiB")),
        Err(error) => Err(Code::Decoding.because(format!("kuryr-daemon cannot read the call: {error}"))),
        Ok(request) => {
            // If the shim hangs up, the call is cancelled through its token and not dropped, so that it can undo its
            // work.
            let notice_hang_up = async {
                let _ = reader.read_u8().await;
                cancellation.cancel();
                std::future::pending().await
            };
            tokio::select! {
                outcome = dispatch(&context, &request, &cancellation) => {
                    outcome.map(|added| added.map(|(result, _)| result))
                }
                never = notice_hang_up => never,
            }
        }
    };
    // A cancelled call gets no answer, so that the shim retries it and reaches the next daemon.
    if response.is_err() && cancellation.is_cancelled() {
        return;
    }
    if let Err(error) = writer.write_all(format!("{}\n", serde_json::json!(response)).as_bytes()).await {
        debug!("The shim left before its answer: {error}");
    }
}

/// Runs one CNI call. For an ADD, it returns the CNI result and the VIF of the first interface.
pub(super) async fn dispatch(
    context: &NodeContext,
    request: &Request,
    cancellation: &CancellationToken,
) -> Result<Option<(serde_json::Value, Vif)>, Error> {
    let call = request.parse()?;
    debug!("CNI {} of container {:?} with {:?}", request.command, request.container_id, request.args);
    let pods = PodAgent { context };
    let nothing = |()| None;
    let began = Instant::now();
    let response = match &call.verb {
        Verb::Add(sandbox, pod) => pods
            .add(&call, sandbox, pod, cancellation)
            .await
            .map(|(attachments, vif)| Some((result::render(&call, &attachments), vif))),
        Verb::Del(key) => pods.del(key).await.and(pods.del_inherited(request).await).map(nothing),
        Verb::Check(sandbox) => pods.check(&call, sandbox, request).await.map(nothing),
        Verb::Gc(valid) => pods.collect_garbage(&call.network, valid.as_deref()).await.map(nothing),
        Verb::Status => {
            return context.not_ready_reason().map_or(Ok(None), |cause| Err(Code::Unavailable.because(cause)));
        }
    };
    context.link_freed.notify_one();
    // The label is spelt as the Python Kuryr spelt it. The command is safe to use as a label, because parsing has
    // limited it to a few values.
    let error = if response.is_err() { "True" } else { "False" };
    metrics::CNI_SECONDS.of([&request.command, error]).observe(began.elapsed().as_secs_f64());
    response.inspect_err(|error| {
        let subject = match &call.verb {
            Verb::Add(_, pod) => format!("pod {}", pod.key),
            _ => format!("sandbox {:.12}", request.container_id),
        };
        warn!(code = error.code, "CNI {} failed for {subject}: {error}", request.command);
    })
}
