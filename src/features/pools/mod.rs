//! Pools of warm ports. These are created and plugged in advance, so that a pod starts without a call to OpenStack.

pub mod controller;
pub mod node;
pub mod plan;
