//! Tests of the real controller against in-memory Kubernetes and OpenStack. `harness/mod.rs` explains how they run.

#![allow(clippy::unwrap_used, clippy::expect_used, clippy::panic)]

mod harness;

mod gc;
mod high_availability;
mod ingress;
mod namespaces;
mod node_network;
mod operations;
mod pods;
mod policy;
mod pools;
mod security;
mod services;
