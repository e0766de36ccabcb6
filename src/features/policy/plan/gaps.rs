//! Interfaces that no security group filters, and on which no NetworkPolicy can hold.

use crate::api::kuryr_port::{KuryrPort, PRIMARY};
use crate::api::plug::Plug;

/// Why no policy holds on one of the pod's interfaces, and the cure.
pub fn gap_in_policies(record: &KuryrPort) -> Option<String> {
    record.readable_vifs().find_map(|(name, vif)| match record.definition_of(name) {
        _ if vif.plug == (Plug::Macvlan {}) => Some(
            "With nested-macvlan, only the security groups of the node's VM apply. \
             Run such pods on nodes with nested-vlan."
                .into(),
        ),
        None if name == PRIMARY && record.choices().class.unfiltered => Some(
            "The pod's network or port has no port security, so nothing filters there. \
             Turn that on, or keep such pods off it."
                .into(),
        ),
        Some(definition) if !vif.filtered => Some(format!(
            "The network of {definition} has no port security, so nothing filters there. \
             Turn that on, or keep such pods off it."
        )),
        _ => None,
    })
}
