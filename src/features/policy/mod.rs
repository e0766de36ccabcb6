//! Enforces NetworkPolicies with Neutron security groups. In this module, "group" always means a security group.

pub mod controller;
pub mod node;
pub mod plan;
