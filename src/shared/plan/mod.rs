//! Pure functions that several features' planners share.

pub mod explain;
pub mod grants;
pub mod rights;
pub mod upgrade;
