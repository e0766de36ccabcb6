//! Pure decisions about ports.
//!
//! `pod_network.rs` builds the request for a port and reads the reply, `nesting.rs` adds what nested nodes need, and
//! `activation.rs` decides about a port that is not active yet. `ownership.rs` says which ports may be deleted,
//! `trunks.rs` which trunks may, and `held_addresses.rs` which addresses may not be reused. `room.rs` says whether a
//! subnet can safely take a batch of ports.

pub mod activation;
pub mod held_addresses;
pub mod nesting;
pub mod ownership;
pub mod pod_network;
pub mod room;
pub mod trunks;
