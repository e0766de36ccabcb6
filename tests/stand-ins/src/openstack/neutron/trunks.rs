//! Trunks and their subports.

use serde_json::{Value, json};

use super::{amend, binding, invalid_input, new_row, policy, revise};
use crate::openstack::Backend;
use crate::openstack::call::{Caller, Refusal, Result};
use crate::openstack::cloud::Cloud;
use crate::openstack::fields::{Fields, fill};
use crate::openstack::kind::Kind;

pub fn create(cloud: &mut Cloud, caller: &Caller, given: &Value) -> Result<String> {
    let mut trunk = new_row(cloud, caller, json!({"name": "", "port_id": null, "sub_ports": []}), given)?;
    let parent = policy::visible(cloud, caller, Kind::Port, given.text("port_id"))?;
    check_is_on_no_trunk(parent)?;
    if is_frozen(cloud, parent) {
        return Err(parent_in_use(parent.id()));
    }
    trunk.merge(json!({"status": "ACTIVE", "admin_state_up": true, "sub_ports": []}));
    let id = cloud.store.put(Kind::Trunk, trunk);
    add_subports(cloud, &id, given.items("sub_ports"))?;
    Ok(id)
}

pub fn delete(cloud: &mut Cloud, id: &str) -> Result<()> {
    let trunk = cloud.store.get(Kind::Trunk, id)?.clone();
    if is_frozen(cloud, cloud.store.get(Kind::Port, trunk.text("port_id"))?) {
        return Err(Refusal::new(409, "TrunkInUse", format!("Trunk {id} is currently in use.")));
    }
    remove_subports(cloud, id, trunk.items("sub_ports"))?;
    cloud.store.edit(Kind::Port, trunk.text("port_id"))?["trunk_details"] = Value::Null;
    cloud.store.remove(Kind::Trunk, id).map(drop)
}

pub fn add_subports(cloud: &mut Cloud, id: &str, requests: &[Value]) -> Result<()> {
    for request in requests {
        let entry = fill(json!({"port_id": null, "segmentation_type": null, "segmentation_id": null}), request)?;
        let trunk = cloud.store.get(Kind::Trunk, id)?;
        let parent = cloud.store.get(Kind::Port, trunk.text("port_id"))?;
        check_subport(cloud, trunk, parent, &entry)?;
        let mut fields = json!({"_trunk_id": id, "device_owner": "trunk:subport", "binding:vif_type": "ovs"});
        match cloud.options.backend {
            Backend::Ovn => {
                fields["binding:profile"] = json!({"parent_name": parent["id"], "tag": entry["segmentation_id"]})
            }
            Backend::Ovs => fields["binding:host_id"] = parent["binding:host_id"].clone(),
        }
        amend(cloud, Kind::Port, entry.text("port_id"), fields)?;
        revise(cloud, Kind::Trunk, id)?.items_mut("sub_ports").push(entry);
    }
    show_on_parent(cloud, id)
}

pub fn remove_subports(cloud: &mut Cloud, id: &str, requests: &[Value]) -> Result<()> {
    for port in requests.iter().map(|request| request.text("port_id")) {
        let entries = revise(cloud, Kind::Trunk, id)?.items_mut("sub_ports");
        let Some(index) = entries.iter().position(|entry| entry["port_id"] == port) else {
            return Err(Refusal::new(
                404,
                "SubPortNotFound",
                format!("SubPort {port} on trunk {id} could not be found."),
            ));
        };
        entries.remove(index);
        let mut fields = json!({
            "_trunk_id": null, "device_owner": "", "status": "DOWN",
            "binding:vif_type": "unbound", "binding:profile": {},
        });
        if cloud.options.backend == Backend::Ovs {
            fields["binding:host_id"] = "".into();
        }
        amend(cloud, Kind::Port, port, fields)?;
    }
    show_on_parent(cloud, id)
}

/// Under ML2/OVS, a port that is bound can neither become a parent nor cease to be one.
fn is_frozen(cloud: &Cloud, parent: &Value) -> bool {
    cloud.options.backend == Backend::Ovs && parent.optional("binding:host_id").is_some()
}

fn parent_in_use(port: &str) -> Refusal {
    let message = format!("Port {port} is currently in use and is not eligible for use as a parent port.");
    Refusal::new(409, "ParentPortInUse", message)
}

fn check_is_on_no_trunk(port: &Value) -> Result<()> {
    if port.optional("_trunk_id").is_some() {
        return Err(Refusal::new(409, "TrunkPortInUse", format!("Port {} is in use by another trunk.", port.id())));
    }
    if port["trunk_details"].is_null() { Ok(()) } else { Err(parent_in_use(port.id())) }
}

fn check_subport(cloud: &Cloud, trunk: &Value, parent: &Value, entry: &Value) -> Result<()> {
    let port = cloud.store.get(Kind::Port, entry.text("port_id"))?;
    let id = port.id();
    let vlan = entry["segmentation_id"].as_u64().filter(|vlan| (1..=4094).contains(vlan));
    let vlan = vlan.filter(|_| entry["segmentation_type"] == "vlan");
    let vlan = vlan.ok_or_else(|| invalid_input("Segmentation ID is not in range"))?;
    let mtu = |port: &Value| cloud.store.get(Kind::Network, port.text("network_id")).map(|it| it["mtu"].as_u64());
    if let Some((own, trunks)) = mtu(port)?.zip(mtu(parent)?).filter(|(own, trunks)| own > trunks) {
        let message =
            format!("MTU {own} of subport {id} cannot be greater than MTU {trunks} of trunk {}.", parent.id());
        return Err(Refusal::new(409, "SubPortMtuGreaterThanTrunkPortMtu", message));
    }
    if id == parent.id() {
        return Err(parent_in_use(id));
    }
    check_is_on_no_trunk(port)?;
    if let Some(device) = port.optional("device_id") {
        let message = format!(
            "Unable to complete operation on port {id} for network {}. Port already has an attached device {device}.",
            port.text("network_id")
        );
        return Err(Refusal::new(409, "PortInUse", message));
    }
    if trunk.items("sub_ports").iter().any(|other| other["segmentation_id"] == vlan) {
        let message =
            format!("segmentation_type vlan and segmentation_id {vlan} already in use on trunk {}.", trunk.id());
        return Err(Refusal::new(409, "DuplicateSubPort", message));
    }
    Ok(())
}

fn show_on_parent(cloud: &mut Cloud, id: &str) -> Result<()> {
    let trunk = cloud.store.get(Kind::Trunk, id)?;
    let parent = trunk.text("port_id").to_owned();
    let details = json!({"trunk_id": id, "sub_ports": trunk["sub_ports"]});
    cloud.store.edit(Kind::Port, &parent)?["trunk_details"] = details;
    binding::refresh_status(cloud, &parent);
    Ok(())
}
