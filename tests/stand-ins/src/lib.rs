//! In-memory imitations of the Kubernetes API and of OpenStack, against which `tests/controller/` runs the controller.
//!
//! They open no socket and take all their time from tokio's clock, so a test can pause that clock. The contract tests
//! in `tests/e2e/contracts/` run against both these and the real services, which keeps the two alike.

pub mod kubernetes;
pub mod openstack;
