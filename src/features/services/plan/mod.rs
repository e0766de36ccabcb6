//! Plans how Services are served, in pure functions. [`proxy`] plans for the nodes, and the rest for Octavia.
//!
//! [`desired`] computes the whole load balancer from the Service, its EndpointSlices and the cloud's [`capabilities`],
//! with the help of `members`, `exposure`, [`external_ips`] and `size`. [`steps`] compares that with what Octavia has
//! and picks the next call, [`requests`] builds the request, and [`repairs`] limits how often broken parts are
//! replaced. The controller plans again after every call, so changes that arrive in the meantime are merged.
//!
//! [`kuryr_load_balancer`] builds the custom resource, [`ownership`] recognises our load balancers, and [`takeover`]
//! handles those of the Python Kuryr. [`admission`] serves the admission policy, [`udp_flows`] serves the daemon, and
//! [`explain`] and [`upgrade`] serve `kuryrctl`.

pub mod admission;
mod annotations;
pub mod capabilities;
pub mod desired;
pub mod explain;
mod exposure;
pub mod external_ips;
pub mod kuryr_load_balancer;
mod members;
pub mod notices;
pub mod ownership;
pub mod proxy;
pub mod repairs;
pub mod requests;
mod size;
pub mod steps;
pub mod takeover;
#[cfg(test)]
mod tests;
pub mod udp_flows;
pub mod upgrade;
