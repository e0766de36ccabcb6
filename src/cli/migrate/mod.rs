//! `kuryrctl migrate`: checks a takeover from the Python Kuryr or from cloud-provider-openstack, or an upgrade from
//! the last release. It also prepares the way back to the Python Kuryr.

mod back;
mod changes;
mod check;
mod obstacles;
mod plan;
mod published;
mod quota;

pub use self::back::Back;
pub use self::check::Check;
