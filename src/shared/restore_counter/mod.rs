//! A counter that is kept in both Kubernetes and OpenStack. If OpenStack's is higher, etcd has been restored.

pub mod controller;
pub mod plan;
