//! Agents, the binding of ports to their hosts, and the status that follows from what those hosts have plugged.

use serde_json::{Value, json};

use super::{amend, ports};
use crate::openstack::cloud::Cloud;
use crate::openstack::fields::Fields;
use crate::openstack::kind::Kind;
use crate::openstack::{Backend, Plugging};

pub fn add_agent(cloud: &mut Cloud, host: &str, plugging: Plugging) {
    let (agent_type, binary) = match cloud.options.backend {
        Backend::Ovn => ("OVN Controller agent", "ovn-controller"),
        Backend::Ovs => ("Open vSwitch agent", "neutron-openvswitch-agent"),
    };
    let id = cloud.store.ids_with(Kind::Agent, "host", host).pop().unwrap_or_else(|| cloud.store.new_id());
    let agent = json!({
        "id": id, "host": host, "alive": true, "admin_state_up": true, "agent_type": agent_type, "binary": binary,
        "_is_hybrid": plugging == Plugging::Hybrid, "_is_vhost_user": plugging == Plugging::VhostUser,
    });
    cloud.store.put(Kind::Agent, agent);
}

/// Sets the fields that say whether and how the port is bound. A failure is no error of the call.
pub(super) fn bind(cloud: &Cloud, port: &mut Value) {
    let host = port.text("binding:host_id");
    let is_bindable = port["binding:vnic_type"] == "normal";
    let agent = cloud.store.with(Kind::Agent, "host", host).find(|agent| agent.is("alive") && is_bindable);
    let (vif_type, details) = match agent {
        None if host.is_empty() => ("unbound", json!({})),
        None => ("binding_failed", json!({})),
        Some(agent) if agent.is("_is_vhost_user") => {
            let socket = format!("/var/run/openvswitch/vhu{}", &port.id()[..11]);
            let mut details = vif_details(cloud, agent);
            details.merge(json!({"vhostuser_mode": "server", "vhostuser_ovs_plug": true, "vhostuser_socket": socket}));
            ("vhostuser", details)
        }
        Some(agent) => ("ovs", vif_details(cloud, agent)),
    };
    let status = match port.text("device_owner") {
        ports::ROUTER_INTERFACE | ports::ROUTER_GATEWAY => "ACTIVE",
        ports::FLOATING_IP => "N/A",
        _ => "DOWN",
    };
    port.merge(json!({"binding:vif_type": vif_type, "binding:vif_details": details, "status": status}));
}

fn vif_details(cloud: &Cloud, agent: &Value) -> Value {
    let mut details = json!({"port_filter": true, "connectivity": "l2", "bridge_name": "br-int"});
    if cloud.options.backend == Backend::Ovs || agent.is("_is_hybrid") {
        details["ovs_hybrid_plug"] = agent["_is_hybrid"].clone();
    }
    details
}

pub(super) fn is_bound(port: &Value) -> bool {
    !["unbound", "binding_failed"].contains(&port.text("binding:vif_type"))
}

pub fn set_plugged(cloud: &mut Cloud, port: &str, host: &str, is_plugged: bool) {
    let pair = (port.to_owned(), host.to_owned());
    match is_plugged {
        true => cloud.neutron.plugged.insert(pair),
        false => cloud.neutron.plugged.remove(&pair),
    };
    refresh_status(cloud, port);
}

/// Brings the status of a port up to date, and that of its trunk and subports, if the port exists.
pub(super) fn refresh_status(cloud: &mut Cloud, id: &str) {
    let Ok(port) = cloud.store.get(Kind::Port, id) else { return };
    if port.text("device_owner").starts_with("network:") {
        return;
    }
    let is_carried = match port.optional("_trunk_id") {
        Some(trunk) => {
            let parent =
                cloud.store.get(Kind::Trunk, trunk).and_then(|it| cloud.store.get(Kind::Port, it.text("port_id")));
            parent.is_ok_and(|parent| parent["status"] == "ACTIVE")
        }
        None => is_bound(port) && cloud.neutron.plugged.contains(&(id.into(), port.text("binding:host_id").into())),
    };
    let status = json!({"status": if is_carried && port.is("admin_state_up") { "ACTIVE" } else { "DOWN" }});
    let trunk = port["trunk_details"].clone();
    // Under OVN, a trunk is ACTIVE whatever its parent is.
    if let Some(id) = trunk.optional("trunk_id").filter(|_| cloud.options.backend == Backend::Ovs) {
        amend(cloud, Kind::Trunk, id, status.clone()).expect("a parent port's trunk exists");
    }
    amend(cloud, Kind::Port, id, status).expect("the port has just been read");
    for subport in trunk.items("sub_ports") {
        refresh_status(cloud, subport.text("port_id"));
    }
}
