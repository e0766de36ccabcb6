//! The driver `nested-macvlan`. A pod's port only reserves its addresses, and the VM's own port is allowed to send from
//! them.

use super::PortBinder;
use super::error::PortError;
use super::parent_ports::allow_pairs;
use crate::api::neutron::Port;
use crate::api::plug::{Parent, Plug};
use crate::shared::ports::plan::nesting::{counterpart_mac, pairs_for};

impl PortBinder<'_> {
    pub(super) async fn add_address_pairs(&self, parent: &Parent, ports: &[&Port]) -> Result<Vec<Plug>, PortError> {
        let pairs = Vec::from_iter(ports.iter().flat_map(|port| pairs_for(port, counterpart_mac(port.mac_address))));
        allow_pairs(&self.clients.neutron, &parent.port, &pairs, self.settings.drivers.attempts).await??;
        Ok(vec![Plug::Macvlan {}; ports.len()])
    }
}
