//! Typed clients for Keystone, Neutron, Octavia and Barbican. Every call has a timeout, and errors say what to do.
//!
//! Each client sends its calls through the shared `session`, which limits and counts them. The session's `account` logs
//! in and finds the endpoint, and `http` sends the request.

mod account;
mod barbican;
mod concurrency_limit;
pub mod error;
mod http;
mod keystone;
mod listing;
mod login;
pub mod neutron;
pub mod octavia;
mod pauses;
pub mod qos;
mod session;
#[cfg(test)]
mod tests;
mod tls;
mod urgency;

pub use self::account::Account;
pub use self::barbican::Barbican;
pub use self::error::{Error, Refusal, none_if_misconfigured};
pub use self::keystone::Keystone;
pub use self::login::AuthToken;
pub use self::neutron::Neutron;
pub use self::octavia::Octavia;
pub use self::session::Session;
