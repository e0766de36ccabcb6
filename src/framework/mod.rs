//! What every reconciler is built on: work queues, caches, the Lease, shards, errors and the resync timer.

pub mod caches;
pub mod clients;
pub mod election;
pub mod error;
pub mod queue;
pub mod resync;
pub mod shards;
pub mod wakeups;
pub mod woken;
