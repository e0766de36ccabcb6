//! Decides when the trunk that Kuryr made for a node may be deleted.

use crate::api::Id;
use crate::api::kuryr_node::{KuryrNode, Node};
use crate::api::neutron::Port;
use crate::api::plug::Driver;

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum TrunkNeed {
    Needed,
    /// The node is not Ready, which may be because its VM has been deleted.
    NeededIfTheVmExists,
    /// The node is drained or gone. A pod that comes to a drained node gets a new trunk.
    Unneeded,
}

/// Returns the node's port, if its driver needs a trunk.
pub fn vlan_parent(kuryr_node: &KuryrNode) -> Option<&Id> {
    let nesting = kuryr_node.spec.nesting.as_ref().filter(|nesting| nesting.driver == Driver::NestedVlan)?;
    Some(&nesting.parent.as_ref()?.port)
}

/// `node` is `None` if it has been deleted, or has another port or driver by now.
pub fn need_of(node: Option<&Node>, has_pods: impl FnOnce() -> bool) -> TrunkNeed {
    match node {
        None => TrunkNeed::Unneeded,
        Some(node) if node.is_unschedulable() && !has_pods() => TrunkNeed::Unneeded,
        Some(node) if node.is_ready => TrunkNeed::Needed,
        Some(_) => TrunkNeed::NeededIfTheVmExists,
    }
}

/// While the VM exists, a trunk with subports stays. Its pods outlive a Node that is deleted and registered again, and
/// a subport may be somebody else's.
pub fn may_delete(need: TrunkNeed, parent: &Port) -> bool {
    let is_idle = |has_no_subports| need == TrunkNeed::Unneeded && has_no_subports;
    parent.trunk_details.as_ref().is_some_and(|it| parent.device_id.is_empty() || is_idle(it.sub_ports.is_empty()))
}
