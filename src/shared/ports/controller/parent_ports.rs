//! Changes the port of a nested node's VM: its trunk and that trunk's subports, and its allowed address pairs.
//!
//! Each change starts by reading the port from Neutron. Nothing is cached, so nothing can be out of date.

use std::collections::BTreeSet;

use reqwest::{Method, StatusCode};
use serde_json::{Value, json};
use tracing::info;

use crate::api::mark::Mark;
use crate::api::neutron::{AddressPair, MAX_NAME_LENGTH, Port, Subport, Trunk, TrunkDetails};
use crate::api::{Id, Mac};
use crate::clients::openstack::{Error, Neutron};
use crate::runtime::lock;
use crate::shared::plan::rights::Right;
use crate::shared::ports::plan::nesting::{
    macs_of_macvlan, new_subports, pairs_with_other_macs, with_pairs, with_shared_mac, without_pairs,
};

/// How many times a removal or a change to a trunk is tried if it conflicts with somebody else's change.
const ATTEMPTS: u32 = 3;

pub const NO_TRUNK_EXTENSION: &str = "Neutron lacks the extension trunk, without which pods on a VM cannot have ports and \
    security groups of their own. The cloud's administrator can add trunk to service_plugins. Until then, nested-macvlan \
    runs a few pods on each VM, without NetworkPolicies.";

/// Why no more ports can be attached to a parent port.
#[derive(Clone, Debug, thiserror::Error)]
pub enum UnusableParent {
    #[error(
        "The node's port {0} has been deleted in Neutron. If its VM has another now, the controller will find that soon."
    )]
    Gone(Id),
    #[error("The node's port {0} belongs to no VM, so it gets no trunk. If its VM has been deleted, delete the Node.")]
    NoVm(Id),
    #[error(
        "The node's port {0} has no trunk, and Neutron makes none while its VM runs, as is usual under ML2/OVS. Boot \
         the VM on a port that has one: set `trunk: true` in Cluster API, or run `openstack network trunk create \
         --parent-port PORT NAME` first."
    )]
    TrunkTooLate(Id),
    #[error("{NO_TRUNK_EXTENSION}")]
    NoTrunkExtension,
    #[error("The node's port {0} has no trunk. {lacking}", lacking = Right::CreateTrunks.lacking())]
    TrunkForbidden(Id),
    #[error("Trunk {0} has no free VLAN id. Run fewer pods on the node, or lower [vif_pool] ports_pool_max.")]
    NoVlan(Id),
    #[error(
        "The node's port {0} has no port security, and so can have no address pairs, without which OVN sends it \
         nothing for other addresses. Run `openstack port set --enable-port-security --security-group GROUP {0}`."
    )]
    NoPairs(Id),
    #[error(
        "Since release 28, Neutron lets pods on the node's port {0} send only with that port's MAC address, which \
         takes an ipvlan. Upgrade kuryr-daemon on the node, and check that its kernel has the module ipvlan."
    )]
    NoIpvlan(Id),
}

/// Whether Neutron has refused a port because one of its pairs has another MAC address.
pub fn is_refused_for_mac(error: &Error) -> bool {
    error.is_kind("InvalidVirtualMACAddress")
}

fn is_concurrent_change(error: &Error) -> bool {
    error.has_status(StatusCode::PRECONDITION_FAILED)
        || ["DuplicateSubPort", "TrunkPortInUse", "SubPortNotFound"].iter().any(|it| error.is_kind(it))
}

/// Reads the parent port and passes it to `change`, and repeats both after a conflict. Returns `None` if the parent has
/// been deleted.
async fn change_parent<T>(
    neutron: &Neutron,
    id: &Id,
    attempts: u32,
    change: impl AsyncFn(Port) -> Result<T, Error>,
) -> Result<Option<T>, Error> {
    let _guard = neutron.parent_locks.lock(id).await;
    let mut attempt = 1;
    loop {
        let Some(parent) = neutron.port(id).await? else { return Ok(None) };
        match change(parent).await {
            Err(error) if is_concurrent_change(&error) && attempt < attempts => attempt += 1,
            outcome => return outcome.map(Some),
        }
    }
}

/// Creates a trunk for a port that has none. `node` is the mark of the port's node.
pub async fn create_trunk(
    neutron: &Neutron,
    parent: &Port,
    node: &Mark,
) -> Result<Result<TrunkDetails, UnusableParent>, Error> {
    let id = parent.id.clone();
    if parent.device_id.is_empty() {
        return Ok(Err(UnusableParent::NoVm(id)));
    }
    let name = String::from_iter(format!("kuryr-{}", node.owner.id()).chars().take(MAX_NAME_LENGTH));
    let fields = json!({"name": name, "description": node.to_string(), "port_id": id, "project_id": parent.project_id});
    Ok(match neutron.create::<Trunk>(fields).await {
        Ok(trunk) => {
            info!("Created trunk {} on port {id} of node {}", trunk.id, node.owner.id());
            Ok(TrunkDetails { trunk_id: trunk.id, sub_ports: Vec::new() })
        }
        Err(error) if error.is_kind("PortNotFound") => Err(UnusableParent::Gone(id)),
        Err(error) if error.is_not_found() => Err(UnusableParent::NoTrunkExtension),
        Err(error) if error.has_status(StatusCode::FORBIDDEN) => Err(UnusableParent::TrunkForbidden(id)),
        // Neutron gives the same answer if another controller has just created the trunk.
        Err(error) if error.is_kind("ParentPortInUse") => {
            neutron.port(&id).await?.and_then(|port| port.trunk_details).ok_or(UnusableParent::TrunkTooLate(id))
        }
        Err(error) => return Err(error),
    })
}

/// Adds the ports that are not on the trunk yet, in a single call, after creating the trunk if there is none. Returns
/// the VLAN id of each of `ports`.
pub async fn attach_subports(
    neutron: &Neutron,
    parent: &Id,
    node: &Mark,
    ports: &[&Id],
) -> Result<Result<Vec<u16>, UnusableParent>, Error> {
    let attach = async |port: Port| {
        let mut trunk = match port.trunk_details {
            Some(trunk) => trunk,
            None => match create_trunk(neutron, &port, node).await? {
                Ok(trunk) => trunk,
                Err(unusable) => return Ok(Err(unusable)),
            },
        };
        let Some(new) = new_subports(&trunk, ports) else { return Ok(Err(UnusableParent::NoVlan(trunk.trunk_id))) };
        let entry = |Subport { port_id, segmentation_id }: &Subport| {
            json!({
                "port_id": port_id, "segmentation_type": "vlan", "segmentation_id": segmentation_id,
            })
        };
        change_trunk(neutron, &trunk.trunk_id, "add_subports", new.iter().map(entry).collect()).await?;
        trunk.sub_ports.extend(new);
        Ok(Ok(ports.iter().filter_map(|port| trunk.vlan_of(port)).collect()))
    };
    Ok(change_parent(neutron, parent, ATTEMPTS, attach)
        .await?
        .unwrap_or_else(|| Err(UnusableParent::Gone(parent.clone()))))
}

pub async fn allow_pairs(
    neutron: &Neutron,
    parent: &Id,
    pairs: &[AddressPair],
    attempts: u32,
) -> Result<Result<(), UnusableParent>, Error> {
    let allow = async |port: Port| match port.has_port_security() {
        true => set_pairs(neutron, &port, with_pairs(&port, pairs)).await.map(Ok),
        false => Ok(Err(UnusableParent::NoPairs(port.id))),
    };
    Ok(change_parent(neutron, parent, attempts, allow)
        .await?
        .unwrap_or_else(|| Err(UnusableParent::Gone(parent.clone()))))
}

/// Gives the parent's MAC address to the pairs of all macvlans, in one call because Neutron refuses a port on which any
/// is left. `known` are MAC addresses of pods, whose ports may have been deleted.
pub async fn share_mac(neutron: &Neutron, parent: &Id, known: &[Mac]) -> Result<(), Error> {
    let share = async |port: Port| {
        let mut ours = known.to_vec();
        for (address, _) in pairs_with_other_macs(&port).filter(|(_, mac)| !known.contains(mac)) {
            let filters = [("network_id", port.network_id.as_str()), ("fixed_ips", &format!("ip_address={address}"))];
            ours.extend(neutron.list(&filters).await?.iter().flat_map(macs_of_macvlan));
        }
        set_pairs(neutron, &port, with_shared_mac(&port, &ours)).await
    };
    change_parent(neutron, parent, ATTEMPTS, share).await.map(drop)
}

/// Detaches the nested ports among `ports` from their parents, and makes no call if there are none. A port that is
/// already detached is skipped.
pub async fn detach_from_parents(neutron: &Neutron, ports: &[&Port]) -> Result<(), Error> {
    for parent in BTreeSet::from_iter(ports.iter().filter_map(|port| port.parent())) {
        let own = Vec::from_iter(ports.iter().copied().filter(|port| port.parent().as_ref() == Some(&parent)));
        let remove = async |port: Port| {
            if let Some(trunk) = &port.trunk_details {
                let attached = own.iter().filter(|it| trunk.vlan_of(&it.id).is_some());
                let entries = attached.map(|it| json!({"port_id": it.id})).collect();
                change_trunk(neutron, &trunk.trunk_id, "remove_subports", entries).await?;
            }
            set_pairs(neutron, &port, without_pairs(&port, &own)).await
        };
        let outcome = change_parent(neutron, &parent, ATTEMPTS, remove).await;
        // The pairs that are in the way may be those of running pods, so changing them is left to `PortBinder`.
        if outcome.as_ref().is_err_and(is_refused_for_mac) {
            lock(&neutron.blocked_parents).insert(parent.clone());
        }
        outcome?;
    }
    Ok(())
}

/// Deletes Kuryr's own ports, after detaching the nested ones from their parents.
pub async fn delete_ports(neutron: &Neutron, ports: &[&Port]) -> Result<(), Error> {
    detach_from_parents(neutron, ports).await?;
    for port in ports {
        neutron.delete_port(&port.id).await?;
    }
    Ok(())
}

async fn change_trunk(neutron: &Neutron, trunk: &Id, action: &str, subports: Vec<Value>) -> Result<(), Error> {
    if !subports.is_empty() {
        neutron.write(Method::PUT, &["trunks", trunk.as_str(), action], Some(json!({"sub_ports": subports}))).await?;
    }
    Ok(())
}

/// Neutron replaces the whole list. The call therefore names the revision that was read, so that it cannot undo a
/// change made since.
async fn set_pairs(neutron: &Neutron, parent: &Port, pairs: Vec<AddressPair>) -> Result<(), Error> {
    if pairs != parent.allowed_address_pairs {
        neutron.update_port_at(&parent.id, parent.revision_number, json!({"allowed_address_pairs": pairs})).await?;
    }
    Ok(())
}
