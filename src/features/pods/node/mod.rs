//! The daemon's half of the pods feature, which plugs ports into sandboxes and unplugs them again.
//!
//! `add` handles CNI ADD, and waits for the pod's KuryrPort through `kuryr_port_watch`. `unplug` handles DEL, CHECK and
//! GC, and `takeover` extends those to sandboxes that the Python Kuryr plugged. `cleanup`, `recall` and
//! `shared_mac` run in the background.

mod add;
mod cleanup;
mod kuryr_port_watch;
mod recall;
mod shared_mac;
mod takeover;
mod unplug;

use crate::shared::node::NodeContext;

/// Handles the CNI calls for the pods on this node, and cleans up after them.
pub struct PodAgent<'a> {
    pub context: &'a NodeContext,
}
