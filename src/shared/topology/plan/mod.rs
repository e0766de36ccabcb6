//! Pure decisions about the configuration. `resources.rs` checks the resources that `kuryr.conf` names, and
//! `projects.rs` chooses the project of a namespace.

pub mod projects;
pub mod resources;
