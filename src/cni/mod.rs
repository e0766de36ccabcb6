//! The CNI wire format, and the shim that carries a call to the daemon.
//!
//! The shim sends one line of JSON, a [`Request`], over the daemon's Unix socket, and gets one line back, a
//! [`Response`]. It keeps the socket open meanwhile: when the runtime kills it, the daemon sees that and gives up.

mod call;
mod error;
pub mod result;
pub mod shim;

pub use self::call::{Call, PodIdentity, Request, Verb};
pub use self::error::{Code, Error};

pub const PLUGIN_TYPE: &str = "kuryr-cni";
pub const DEFAULT_RUN_DIR: &str = "/run/kuryr";
pub const SOCKET_NAME: &str = "cni.sock";
/// A file beside the socket, which the daemon touches every second while it can serve an ADD.
pub const HEARTBEAT_NAME: &str = "heartbeat";
/// Of a network configuration. A GC call that lists a thousand attachments is a tenth of it.
pub const LARGEST_CONFIG: usize = 1 << 20;
/// Of a request or a response.
pub const LARGEST_MESSAGE: usize = 2 * LARGEST_CONFIG;

/// What the shim prints: a result, nothing, or an error.
pub type Response = Result<Option<serde_json::Value>, Error>;
