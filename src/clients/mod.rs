//! Typed clients for the Kubernetes and OpenStack APIs. What to read and write is decided by their callers.

pub mod kubernetes;
pub mod openstack;
