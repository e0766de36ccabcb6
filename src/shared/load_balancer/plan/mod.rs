//! Pure functions that both Services and Ingresses use to plan their load balancers.

pub mod endpoints;
pub mod explain;
pub mod provider;
pub mod requests;
pub mod waiting;
