//! Pools of warm ports, from which a pod starts with no call to OpenStack.

pub mod controller;
pub mod node;
pub mod plan;
