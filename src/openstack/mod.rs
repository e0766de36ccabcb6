//! Keystone, Neutron, Octavia and Barbican: typed calls with deadlines, and errors that say what to do.

mod account;
mod allowance;
mod barbican;
mod error;
mod finder;
mod floating;
mod http;
mod keystone;
mod listing;
mod loans;
mod login;
mod neutron;
mod octavia;
mod parents;
mod pauses;
mod qos;
mod session;
#[cfg(test)]
mod tests;
mod tls;
mod urgency;

pub use account::Account;
pub use barbican::Barbican;
pub use error::{Error, Refusal, none_if_misconfigured};
pub use finder::{Finder, find_site};
pub use keystone::Keystone;
pub use login::Grant;
pub use neutron::Neutron;
pub use octavia::Octavia;
pub use parents::Unfit;
pub use session::Session;
