//! The decisions about warm ports, as pure functions. `docs/protocols.md` describes the protocol.
//!
//! On the controller's side, [`class`] says which pool serves a pod, and [`port_state`] picks one of its ports.
//! [`sizing`] says how large a pool should be, and [`changes`] which ports to create, retire or delete. [`inspection`]
//! finds ports that somebody has modified.
//!
//! The controller decides from caches that may be stale, and two controllers may run at once. The daemon ([`node`])
//! therefore has the last word, and decides from its own state on disk. It gives each generation of a port to only one
//! pod, and agrees to a port's deletion only when no sandbox has the port.

pub mod changes;
pub mod class;
pub mod inspection;
pub mod node;
pub mod port_state;
#[cfg(test)]
mod simulation;
pub mod sizing;
