//! `kuryrctl migrate`: from the Python Kuryr, and back.

mod back;
mod check;
mod obstacles;
mod quota;

pub use back::Back;
pub use check::Check;
