//! The controller's side of each way to attach a pod: what makes a new port usable on its node.

mod host;
mod macvlan;
mod parents;
mod vlan;

pub(super) use self::parents::Parents;
use super::{Ports, Trouble};
use crate::model::neutron::Port;
use crate::model::plug::{Driver, Plug};
use crate::model::pod_network::Binding;
use crate::plan::nesting::driver_of;
use crate::plan::pod_network::{Anchor, binding};

impl Ports<'_> {
    pub(super) fn driver_of(&self, node: &str) -> Result<Driver, Trouble> {
        let settings = &self.context.settings.drivers;
        match self.context.kube_node(node) {
            Some(node) => Ok(driver_of(&node, settings)?),
            None if settings.by_label => {
                Err(Trouble::NoParent(format!("Kubernetes has no node {node}, whose label would name its driver.")))
            }
            None => Ok(settings.default),
        }
    }

    pub(super) async fn anchor(&self, node: &str, driver: Driver) -> Result<Anchor, Trouble> {
        match driver.is_nested() {
            true => Ok(Anchor::nested(driver, self.parent_of(node).await?)),
            false => Ok(Anchor::Host(self.neutron_host(node))),
        }
    }

    /// Does what remains to be done for ports that were made for this anchor, and says how the node is to plug each.
    /// It may be repeated. After the outer error, that is worth while.
    pub(super) async fn fasten(
        &self,
        node: &str,
        anchor: &Anchor,
        ports: &[&Port],
    ) -> Result<Vec<Result<Binding, Trouble>>, Trouble> {
        if ports.is_empty() {
            return Ok(Vec::new());
        }
        let nested = |plugs: Result<Vec<Plug>, Trouble>| {
            let plugs = plugs.inspect_err(|trouble| self.parents.doubt_after(node, trouble))?;
            Ok::<_, Trouble>(Vec::from_iter(plugs.into_iter().map(Ok)))
        };
        let plugs = match anchor {
            Anchor::Host(host) => self.plug_on_host(node, host, ports).await,
            Anchor::Trunk(parent) => nested(self.put_on_trunk(parent, ports).await)?,
            Anchor::AddressPairs(parent) => nested(self.pair_with(parent, ports).await)?,
        };
        Ok(ports.iter().zip(plugs).map(|(port, plug)| Ok(binding(port, plug?))).collect())
    }
}
