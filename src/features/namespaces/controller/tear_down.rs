//! Deletes a namespace's network in Neutron. This is used both when the namespace is deleted and when the network is an
//! orphan.

use crate::api::Id;
use crate::api::mark::Mark;
use crate::api::neutron::{Network, Port};
use crate::clients::openstack;
use crate::clients::openstack::Neutron;
use crate::features::namespaces::plan::{PortKind, classify_port};
use crate::shared::ports::controller::parent_ports::delete_ports;

#[derive(Debug, thiserror::Error)]
#[error("Network {network} is not deleted, since port {port} ({owner:?}) on it is not Kuryr's. Delete that port.")]
pub struct ForeignPort {
    network: Id,
    port: Id,
    owner: String,
}

/// Deletes Kuryr's ports on the network, its router interfaces, and then the network with its subnets. Stops with
/// `Ok(Err(..))` if somebody else has a port on it.
pub async fn tear_down(
    neutron: &Neutron,
    network: &Id,
    cluster: &str,
) -> Result<Result<(), ForeignPort>, openstack::Error> {
    let Some(found) = neutron.list_any::<Network>("id", &[network]).await?.pop() else { return Ok(Ok(())) };
    let is_inherited = Mark::parse(&found.description).is_none();
    let ports: Vec<Port> = neutron.list(&[("network_id", network.as_str())]).await?;
    let ports_of_kind =
        |kind: PortKind| ports.iter().filter(move |port| classify_port(port, cluster, is_inherited) == kind);
    delete_ports(neutron, &Vec::from_iter(ports_of_kind(PortKind::Ours))).await?;
    // Stop before removing the router interfaces, so that a VM on the network keeps its connectivity.
    if let Some(port) = ports_of_kind(PortKind::Foreign).next() {
        return Ok(Err(ForeignPort {
            network: network.clone(),
            port: port.id.clone(),
            owner: port.device_owner.clone(),
        }));
    }
    for port in ports_of_kind(PortKind::RouterInterface) {
        neutron.remove_router_interface(port).await?;
    }
    neutron.delete::<Network>(network).await.map(Ok)
}
