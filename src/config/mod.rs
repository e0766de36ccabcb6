//! Reads `kuryr.conf`, in the dialect of oslo.config, into the settings of each program.
//!
//! `load` has the entry points. `flags` and `inputs` gather the command line, the files and the environment. The rest
//! is pure: `syntax` splits a file into entries, `store` picks the entry that wins, and `substitute` and `value` turn
//! it into a typed value. `resolve` builds the settings through a `reader`, which collects every problem instead of
//! stopping at the first. `audit` warns about entries that have no effect.
//!
//! `options` declares each option once. `draft` edits a file, and `client_login` reads a login in the
//! formats of the `openstack` client.

mod audit;
mod client_login;
mod draft;
mod flags;
mod inputs;
mod load;
pub mod options;
mod place;
mod reader;
mod resolve;
mod settings;
mod store;
mod substitute;
mod syntax;
#[cfg(test)]
mod tests;
mod value;

pub use self::client_login::ClientLogin;
pub use self::draft::{Draft, SHIPPED_FILE};
pub use self::flags::{Sources, command};
pub use self::inputs::{StoredSecrets, environment, read_text};
#[cfg(any(test, feature = "fuzz"))]
pub use self::load::problems_in;
pub use self::load::{
    Examination, LoadError, Loaded, examine, inspect, load_as_controller, load_controller, load_daemon, load_kubernetes,
};
pub use self::options::Role;
pub use self::place::*;
pub use self::reader::{Effective, Report, needing_restart};
pub use self::resolve::valid_node_name;
pub use self::settings::*;
pub use self::value::{InvalidValue, nearest};
