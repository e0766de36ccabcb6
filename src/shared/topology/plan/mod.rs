//! Decisions about the configured resources and about projects, as pure functions.

pub mod projects;
pub mod resources;
