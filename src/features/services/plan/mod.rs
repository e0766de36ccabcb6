//! Plans how Services are served, in pure functions. [`proxy`] plans for the nodes, and the rest for Octavia.
//!
//! [`desired`] computes the whole load balancer from the Service, its EndpointSlices and the cloud's [`capabilities`],
//! with the help of [`annotations`], [`node_members`], `members`, [`exposure`], [`external_ips`] and `size`.
//! [`sharing`] then merges the plans of Services with the same floating IP. [`steps`] compares the result with what
//! Octavia has and picks the next call, [`batches`] may widen that to several members, [`requests`] builds the request,
//! and [`repairs`] limits how often broken parts are replaced. The controller plans again after every call, so changes
//! that arrive in the meantime are merged.
//!
//! [`floating_source`] picks the network of a floating IP, [`status`] says what the Service's status shows,
//! [`draining`] keeps the connections of removed members open, and [`cloud_provider`] recognises what
//! cloud-provider-openstack has left.
//!
//! [`kuryr_load_balancer`] builds the custom resource, [`ownership`] recognises our load balancers, and [`takeover`]
//! handles those of the Python Kuryr. [`admission`] serves the admission policy, [`udp_flows`] serves the daemon, and
//! [`explain`], [`upgrade`] and [`moving_over`] serve `kuryrctl`.

pub mod admission;
pub mod annotations;
pub mod batches;
pub mod capabilities;
pub mod cloud_provider;
pub mod desired;
pub mod draining;
pub mod explain;
pub mod exposure;
pub mod external_ips;
pub mod floating_source;
pub mod kuryr_load_balancer;
mod members;
pub mod moving_over;
pub mod node_members;
pub mod notices;
pub mod ownership;
pub mod proxy;
pub mod repairs;
pub mod requests;
pub mod sharing;
mod size;
pub mod status;
pub mod steps;
pub mod takeover;
#[cfg(test)]
mod tests;
pub mod udp_flows;
pub mod upgrade;
