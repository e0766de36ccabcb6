//! `kuryrctl migrate`: from the Python Kuryr or the last release, and back to the Python Kuryr.

mod back;
mod changes;
mod check;
mod obstacles;
mod quota;

pub use back::Back;
pub use check::Check;
