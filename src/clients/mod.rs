//! Typed calls to the APIs of Kubernetes and OpenStack. They decide nothing.

pub mod kubernetes;
pub mod openstack;
