//! Keystone and Neutron: typed calls with deadlines, and errors that say what to do.

mod error;
mod http;
mod login;
mod neutron;
mod session;

pub use error::{Error, Refusal};
pub use neutron::Neutron;
pub use session::Session;
