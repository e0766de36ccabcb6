//! The driver `nested-vlan`. A pod's port is a subport on the trunk of its node's VM.

use super::PortBinder;
use super::error::PortError;
use super::parent_ports::attach_subports;
use crate::api::mark::Owner;
use crate::api::neutron::Port;
use crate::api::plug::{Parent, Plug};

impl PortBinder<'_> {
    pub(super) async fn add_to_trunk(
        &self,
        node: &str,
        parent: &Parent,
        ports: &[&Port],
    ) -> Result<Vec<Plug>, PortError> {
        let ids = Vec::from_iter(ports.iter().map(|port| &port.id));
        let mark = self.clients.mark(Owner::Node(node.into()));
        let vlans = attach_subports(&self.clients.neutron, &parent.port, &mark, &ids).await??;
        Ok(vlans.into_iter().map(Plug::Vlan).collect())
    }
}
