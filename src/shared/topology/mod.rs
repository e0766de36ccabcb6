//! The project, networks, subnets and security groups that `kuryr.conf` names.

pub mod controller;
pub mod plan;
