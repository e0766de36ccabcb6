//! Finds the pod interfaces that no security group filters, and on which NetworkPolicies therefore have no effect.

use crate::api::kuryr_port::{KuryrPort, PRIMARY};
use crate::api::plug::Plug;

/// If policies have no effect on one of the pod's interfaces, this returns the reason and the remedy.
pub fn enforcement_gap(kuryr_port: &KuryrPort) -> Option<String> {
    kuryr_port.readable_vifs().find_map(|(name, vif)| match kuryr_port.definition_of(name) {
        _ if vif.plug == (Plug::Macvlan {}) => Some(
            "With nested-macvlan, only the security groups of the node's VM apply. \
             Run such pods on nodes with nested-vlan."
                .into(),
        ),
        None if name == PRIMARY && kuryr_port.pod_options().class.unfiltered => Some(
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
