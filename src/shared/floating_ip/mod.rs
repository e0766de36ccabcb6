//! The floating IPs of pods, Services and IngressClasses.

pub mod controller;
pub mod plan;
