//! NetworkPolicies, enforced as security groups.

pub mod controller;
pub mod plan;
