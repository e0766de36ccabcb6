//! The error codes of CNI, and the error that the plugin prints.

use serde::{Deserialize, Serialize};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Code {
    IncompatibleVersion = 1,
    UnknownContainer = 3,
    BadEnvironment = 4,
    Io = 5,
    Decoding = 6,
    BadConfig = 7,
    BadNetns = 8,
    TryAgain = 11,
    /// STATUS returns this when no ADD can succeed, but running pods are not affected.
    Unavailable = 50,
    /// The kernel or Open vSwitch refused an operation. This code is Kuryr's own.
    Datapath = 100,
    /// CHECK found that the sandbox is not as it was set up. This code is Kuryr's own.
    Broken = 101,
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize, thiserror::Error)]
#[error("{msg}")]
pub struct Error {
    pub code: u32,
    pub msg: String,
}

impl Code {
    pub fn because(self, cause: impl ToString) -> Error {
        Error { code: self as u32, msg: cause.to_string() }
    }
}
