//! Warm ports: both sides of the protocol that `docs/pools.md` describes.
//!
//! The controller chooses ([`ledger`], [`upkeep`]) from caches that may lag, and two may run at once. The daemon
//! ([`node`]) has the last word, from its own record: a generation of a port serves one pod, and a port is given up
//! for deletion only when no sandbox has it.

pub mod class;
pub mod inspection;
pub mod ledger;
pub mod node;
#[cfg(test)]
mod simulation;
pub mod sizing;
pub mod upkeep;
