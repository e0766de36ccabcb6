//! The driver `nested-vlan`. A pod's port is a subport on the trunk of its node's VM.

use super::PortBinder;
use super::error::PortError;
use super::parent_ports::attach_subports;
use crate::api::neutron::Port;
use crate::api::plug::{Parent, Plug};

impl PortBinder<'_> {
    pub(super) async fn add_to_trunk(&self, parent: &Parent, ports: &[&Port]) -> Result<Vec<Plug>, PortError> {
        let ids = Vec::from_iter(ports.iter().map(|port| &port.id));
        Ok(attach_subports(&self.clients.neutron, &parent.port, &ids).await??.into_iter().map(Plug::Vlan).collect())
    }
}
