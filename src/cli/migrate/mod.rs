//! `kuryrctl migrate`: from the Python Kuryr or the last release, and back to the Python Kuryr.

mod back;
mod changes;
mod check;
mod obstacles;
mod plan;
mod quota;

pub use self::back::Back;
pub use self::check::Check;
