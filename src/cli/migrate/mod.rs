//! `kuryrctl migrate`: checks a takeover from the Python Kuryr or an upgrade from the last release, and prepares the
//! way back to the Python Kuryr.

mod back;
mod changes;
mod check;
mod obstacles;
mod plan;
mod quota;

pub use self::back::Back;
pub use self::check::Check;
