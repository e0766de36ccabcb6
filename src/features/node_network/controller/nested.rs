//! Connects a nested node. Its VM is on Neutron already, so it needs only forwarding addresses, which let policies tell
//! forwarded traffic from the node's own.

use tracing::info;

use super::NodeNetwork;
use crate::api::Id;
use crate::api::kuryr_node::{KuryrNode, NodeInterface};
use crate::api::mark::Owner;
use crate::api::neutron::{Direction, Family, Port, PortRange, Rule, SecurityGroupRule, Subnet};
use crate::features::node_network::plan::port::{forwarding_port, nested_node_interface};
use crate::shared::ports::controller::error::PortError;
use crate::shared::ports::controller::parent_ports::{UnusableParent, allow_pairs};
use crate::shared::ports::plan::nesting::pairs_for;

impl NodeNetwork<'_> {
    /// `ports` are the Neutron ports that have this node's mark.
    pub(super) async fn connect_nested_node(
        &self,
        node: &KuryrNode,
        ports: Vec<&Port>,
        group: &Id,
    ) -> Result<(), PortError> {
        let neutron = &self.clients.neutron;
        let settings = self.settings;
        let name = node.name();
        let id = self.binder.parent_of(name).await?.port;
        let parent = neutron.port(&id).await?.ok_or(UnusableParent::Gone(id))?;
        let mut subnets: Vec<Subnet> =
            neutron.list_any("id", &Vec::from_iter(parent.fixed_ips.iter().map(|ip| &ip.subnet_id))).await?;
        let families = self.topology.defaults().families();
        subnets.retain(|subnet| families.contains(&Family::of(subnet.cidr.addr())));
        subnets.sort_by_key(|subnet| subnet.cidr);
        subnets.dedup_by_key(|subnet| Family::of(subnet.cidr.addr()));

        let fits = |port: &Port| {
            port.parent().as_ref() == Some(&parent.id) && nested_node_interface(&parent, port, &subnets).is_some()
        };
        let port = match self.keep_one_node_port(node, ports, fits).await? {
            Some(port) => port.clone(),
            None => {
                let mark = self.clients.mark(Owner::Node(name.into()));
                let defaults = self.topology.defaults();
                neutron
                    .create_port(&forwarding_port(&parent, &subnets, &mark, defaults.project.as_ref(), group))
                    .await?
            }
        };
        self.binder.tag(&port).await?;
        let pairs = Vec::from_iter(pairs_for(&port, parent.mac_address));
        allow_pairs(neutron, &parent.id, &pairs, settings.drivers.attempts).await??;
        let node_ports = self.open_ports_of(&parent).await?;
        let interface = nested_node_interface(&parent, &port, &subnets).map(|it| NodeInterface { node_ports, ..it });
        if self.set_node_interface(node, interface).await? {
            info!(port = %port.id, "Node {name} forwards from the addresses of port {}", port.id);
        }
        Ok(())
    }

    /// Returns the ports on which a VM admits everybody. Its security groups are the operator's, so we only read them.
    async fn open_ports_of(&self, parent: &Port) -> Result<Vec<PortRange>, PortError> {
        if !parent.has_port_security() {
            return Ok(PortRange::open_to_all(&Family::BOTH.map(|family| Rule::any(Direction::Ingress, family))));
        }
        let rules: Vec<SecurityGroupRule> =
            self.clients.neutron.list_any("security_group_id", &parent.security_groups).await?;
        Ok(PortRange::open_to_all(rules.iter().map(|it| &it.rule)))
    }
}
