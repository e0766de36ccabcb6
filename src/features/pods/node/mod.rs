//! Plugs pods' ports into their sandboxes on CNI ADD, and takes them out again.

mod add;
mod cleanup;
mod pod_port;
mod recall;
mod takeover;
mod unplug;

use crate::shared::node::NodeContext;

pub struct PodAgent<'a> {
    pub context: &'a NodeContext,
}
