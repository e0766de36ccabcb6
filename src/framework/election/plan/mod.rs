//! Pure decisions of the election. `lease.rs` decides when the Lease may be taken, and `membership.rs` divides the
//! shards.

pub mod lease;
pub mod membership;
