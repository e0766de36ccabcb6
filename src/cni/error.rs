//! CNI's errors.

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
    /// For STATUS: no ADD can succeed, but running pods are fine.
    Unavailable = 50,
    /// Ours: the kernel or Open vSwitch refused.
    Datapath = 100,
    /// Ours: CHECK found a difference.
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
