//! Records where a value came from, so that a message about it can tell the operator where to look.

use std::fmt;
use std::path::PathBuf;

/// This is `EX_CONFIG` from sysexits.h. The systemd units list it in `RestartPreventExitStatus=`.
pub const EXIT_BAD_CONFIG: u8 = 78;

#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Origin {
    Default,
    File {
        path: PathBuf,
        line: usize,
    },
    Environment(String),
    Flag(&'static str),
    Credential(&'static str),
    /// Any other source, such as an `openrc` file.
    Other(String),
}

impl fmt::Display for Origin {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Default => write!(f, "default"),
            Self::File { path, line } => write!(f, "{}:{line}", path.display()),
            Self::Environment(name) => write!(f, "${name}"),
            Self::Flag(name) => write!(f, "--{name}"),
            Self::Credential(name) => write!(f, "systemd credential {name}"),
            Self::Other(name) => f.write_str(name),
        }
    }
}

/// An option, and the source of its value.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Place {
    pub section: String,
    pub option: &'static str,
    pub origin: Origin,
}

impl Place {
    /// Returns the place of a value that is not an option of `kuryr.conf`.
    pub fn outside_the_file(origin: Origin, name: &'static str) -> Self {
        Self { section: String::new(), option: name, origin }
    }

    pub fn problem(&self, cause: impl fmt::Display, remedy: impl fmt::Display) -> Problem {
        Problem::new(self, cause, remedy)
    }
}

impl fmt::Display for Place {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        if self.origin != Origin::Default {
            write!(f, "{}: ", self.origin)?;
        }
        if !self.section.is_empty() {
            write!(f, "[{}] ", self.section)?;
        }
        f.write_str(self.option)
    }
}

/// A value with its place. It is for values that may turn out to be wrong only when they are used, such as a file name
/// or a subnet.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Located<T> {
    pub value: T,
    pub place: Place,
}

impl<T> Located<T> {
    pub fn map<U>(self, convert: impl FnOnce(T) -> U) -> Located<U> {
        Located { value: convert(self.value), place: self.place }
    }
}

impl<T> Located<Option<T>> {
    pub fn transpose(self) -> Option<Located<T>> {
        Some(Located { value: self.value?, place: self.place })
    }
}

/// A message about a mistake in the configuration. It gives the place, the cause and the remedy.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
#[error("{0}")]
pub struct Problem(String);

impl Problem {
    pub fn new(place: impl fmt::Display, cause: impl fmt::Display, remedy: impl fmt::Display) -> Self {
        Self(format!("{place}: {cause}. {remedy}."))
    }
}
