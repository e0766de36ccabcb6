//! From a Service to the calls that make its load balancer.
//!
//! [`wanted`] plans the whole tree from the Service, its slices and the [`capabilities`]. [`steps`] holds that against what
//! Octavia has and names the next call. Whoever makes the call looks again and asks again, so changes merge.

pub mod admission;
pub mod capabilities;
pub mod explain;
mod exposure;
pub mod external_ips;
mod members;
pub mod ownership;
pub mod record;
pub mod repairs;
pub mod requests;
mod size;
pub mod steps;
pub mod takeover;
#[cfg(test)]
mod tests;
pub mod udp_flows;
pub mod upgrade;
pub mod wanted;
