//! `nested-macvlan`: a port only reserves its addresses, and the VM's own port is allowed to send from them.

use kube::Resource;

use crate::controller::ports::{Ports, Trouble};
use crate::model::kuryr_port::KuryrPort;
use crate::model::neutron::Port;
use crate::model::plug::{Parent, Plug};
use crate::model::pod::Pod;
use crate::plan::nesting::{UNFILTERED, counterpart, is_unfiltered, pairs_for};

impl Ports<'_> {
    pub(super) async fn pair_with(&self, parent: &Parent, ports: &[&Port]) -> Result<Vec<Plug>, Trouble> {
        let pairs = Vec::from_iter(ports.iter().flat_map(|port| pairs_for(port, counterpart(port.mac_address))));
        self.context.neutron.allow_pairs(&parent.port, &pairs, self.context.settings.drivers.attempts).await??;
        Ok(vec![Plug::Macvlan {}; ports.len()])
    }

    /// Tells a pod on a macvlan, and each policy that selects it, that the policy does nothing there.
    pub(in crate::controller::ports) fn warn_of_idle_policies(&self, pod: &Pod, record: &KuryrPort) {
        if !is_unfiltered(record) || !self.policies.are_enforced() {
            return;
        }
        let warn = |about, message| self.context.events.warn(about, "PolicyNotEnforced", message, None);
        let policies = self.context.policies.in_group(pod.namespace());
        let mut selecting = policies.iter().filter(|policy| policy.selector.matches(&pod.labels)).peekable();
        if selecting.peek().is_some() {
            warn(pod.object_ref(&()), format!("NetworkPolicies select the pod, and are not enforced. {UNFILTERED}"));
        }
        for policy in selecting {
            warn(policy.object_ref(&()), format!("It is not enforced on some of its pods. {UNFILTERED}"));
        }
    }
}
