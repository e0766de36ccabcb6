//! A Neutron network for each namespace.

pub mod controller;
pub mod plan;
