//! The Neutron ports of pods, and the options that a pod can set by annotation.

pub mod controller;
pub mod node;
pub mod plan;
