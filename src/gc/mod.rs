//! Finds and deletes orphans, which are this cluster's resources in OpenStack that Kubernetes no longer needs.
//!
//! `inventory` lists and deletes resources, `plan` decides which are orphans, and `collector` runs the two in the
//! controller.

pub mod collector;
pub mod inventory;
pub mod plan;
