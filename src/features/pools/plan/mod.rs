//! The decisions about warm ports, as pure functions. `docs/protocols.md` describes the protocol.
//!
//! On the controller's side, [`class`] says which pool serves a pod, and [`port_state`] what each of its ports is
//! doing. [`sizing`] says how large a pool should be, [`look_ahead`] which pods are about to need it, and [`changes`]
//! which ports to create, retire or delete. [`jobs`] says which of a pool's calls to Neutron may run at the same time,
//! and [`inspection`] finds ports that somebody has modified.
//!
//! The daemon ([`node`]) gives a pod a port from a pool whose [`offer`] fits that pod. The controller picks a port for
//! any other pod, but it decides from caches that may be stale, and two controllers may run at once. The daemon
//! therefore has the last word, and decides from its own state on disk. It gives each generation of a port to only one
//! pod, and agrees to a port's deletion only when no sandbox has the port.

pub mod changes;
pub mod class;
pub mod inspection;
pub mod jobs;
pub mod look_ahead;
pub mod node;
pub mod offer;
pub mod port_state;
#[cfg(test)]
mod simulation;
pub mod sizing;
