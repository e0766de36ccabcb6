//! Runs the real controller against in-memory Kubernetes and OpenStack, on a paused clock.
//!
//! A test is an ordinary synchronous function that owns a [`World`]. Time passes, and the controller runs, only while
//! the test waits in a method such as [`World::until`]. Whatever it does between two waits happens in one instant.
//!
//! The harness uses only the controller's entry point and the JSON of the two APIs, so that the tests do not depend on
//! how the controller is built.

mod api;
mod cluster;
mod conf;
mod controller;
mod inventory;
mod json;
mod log;
mod manifest;
mod matrix;
mod namespace;
mod queries;
mod waiting;
mod world;

pub use serde_json::{Value, json};
pub use stand_ins::openstack::{Options as CloudOptions, Release};

pub use self::api::{Fault, Mark, Request};
pub use self::conf::{ACTIVE_ACTIVE, NO_POOLS, PER_NAMESPACE, PODS_AND_SERVICES, PODS_ONLY, SMALL_POOLS, TAGGED};
pub use self::controller::Controller;
pub use self::inventory::Inventory;
pub use self::json::{Json, ids};
pub use self::manifest::Manifest;
pub(crate) use self::matrix::fault_matrix;
pub use self::matrix::{Matrix, Scenario};
pub use self::namespace::Namespace;
pub use self::world::World;
