//! The CNI wire format, and the shim (`kuryr-cni`) that forwards each call to the daemon.
//!
//! The shim sends a [`Request`] as one line of JSON over the daemon's Unix socket, and gets a [`Response`] back in the
//! same way. It keeps the socket open in between, so if the runtime kills the shim, the daemon notices and cancels the
//! call.

mod call;
mod error;
pub mod result;
pub mod shim;

pub use self::call::{Call, PodIdentity, Request, Verb};
pub use self::error::{Code, Error};

pub const PLUGIN_TYPE: &str = "kuryr-cni";
pub const DEFAULT_RUN_DIR: &str = "/run/kuryr";
pub const SOCKET_NAME: &str = "cni.sock";
/// The name of a file beside the socket. The daemon touches it every second for as long as it can serve an ADD.
pub const HEARTBEAT_NAME: &str = "heartbeat";
/// The size limit of a network configuration. A GC call that lists a thousand attachments takes about a tenth of it.
pub const MAX_CONFIG_SIZE: usize = 1 << 20;
/// The size limit of a request or a response.
pub const MAX_MESSAGE_SIZE: usize = 2 * MAX_CONFIG_SIZE;

/// What the shim prints: a result, nothing, or an error.
pub type Response = Result<Option<serde_json::Value>, Error>;
