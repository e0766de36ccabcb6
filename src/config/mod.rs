//! `kuryr.conf` in the oslo dialect, and the settings that each program takes from it.

mod place;
mod settings;

pub use place::*;
pub use settings::*;
