//! Implements Ingresses and OpenShift Routes as L7 policies on an Octavia load balancer.

pub mod controller;
pub mod plan;
