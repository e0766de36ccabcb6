//! Chooses how requests reach Kubernetes and OpenStack: over the network, or through a handler in the same process.

use std::io;
use std::sync::Arc;

use axum::body::Body;
use futures::future::BoxFuture;
use http::{Request, Response};

/// Answers requests without a socket. The error `ConnectionRefused` means that the request was not sent. Any other
/// error means that its outcome is unknown.
pub type Handler = Arc<dyn Fn(Request<Body>) -> BoxFuture<'static, io::Result<Response<Body>>> + Send + Sync>;

#[derive(Clone)]
pub enum Transport {
    Network,
    /// This is for `tests/controller/`, which pauses the clock. A paused clock would skip ahead while a socket waits.
    InProcess(Handler),
}
