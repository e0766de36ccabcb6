//! Who may hold the Lease and each shard, as pure functions.

pub mod lease;
pub mod membership;
