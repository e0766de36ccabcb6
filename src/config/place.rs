//! Where a value came from, so that a complaint about it can say where to look.

use std::fmt;
use std::path::PathBuf;

/// `EX_CONFIG` of sysexits.h. The units list it in `RestartPreventExitStatus=`.
pub const EXIT_BAD_CONFIG: u8 = 78;

#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Origin {
    Default,
    File { path: PathBuf, line: usize },
    Environment(String),
}

/// An option, and the source of its value.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Place {
    pub section: String,
    pub option: &'static str,
    pub origin: Origin,
}

impl Place {
    pub fn problem(&self, cause: impl fmt::Display, cure: impl fmt::Display) -> Problem {
        Problem(format!("{self}: {cause}. {cure}."))
    }
}

impl fmt::Display for Place {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match &self.origin {
            Origin::Default => {}
            Origin::File { path, line } => write!(f, "{}:{line}: ", path.display())?,
            Origin::Environment(name) => write!(f, "${name}: ")?,
        }
        write!(f, "[{}] {}", self.section, self.option)
    }
}

/// A value that can turn out wrong only when it is used, such as a file name or a subnet.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Located<T> {
    pub value: T,
    pub place: Place,
}

/// Something wrong with the configuration: its place, the cause and the cure.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
#[error("{0}")]
pub struct Problem(String);
