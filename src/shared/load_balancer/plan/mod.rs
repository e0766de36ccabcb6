//! Decisions about load balancers, as pure functions.

pub mod endpoints;
pub mod explain;
pub mod provider;
pub mod requests;
pub mod waiting;
