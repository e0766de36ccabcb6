//! `nested-macvlan`: a port only reserves its addresses, and the VM's own port is allowed to send from them.

use crate::controller::ports::{Ports, Trouble};

use crate::model::neutron::Port;
use crate::model::plug::{Parent, Plug};

use crate::plan::nesting::{counterpart, pairs_for};

impl Ports<'_> {
    pub(super) async fn pair_with(&self, parent: &Parent, ports: &[&Port]) -> Result<Vec<Plug>, Trouble> {
        let pairs = Vec::from_iter(ports.iter().flat_map(|port| pairs_for(port, counterpart(port.mac_address))));
        self.context.neutron.allow_pairs(&parent.port, &pairs, self.context.settings.drivers.attempts).await??;
        Ok(vec![Plug::Macvlan {}; ports.len()])
    }
}
