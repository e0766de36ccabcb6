//! Finds and deletes orphans: resources in OpenStack that carry this cluster's mark, and that Kubernetes no longer needs.

pub mod collector;
pub mod inventory;
pub mod plan;
