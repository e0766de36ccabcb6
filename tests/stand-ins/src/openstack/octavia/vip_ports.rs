//! The ports in Neutron that hold a load balancer's addresses.

use serde_json::{Value, json};

use super::{invalid, providers};
use crate::openstack::call::{Caller, Refusal, Result};
use crate::openstack::cloud::Cloud;
use crate::openstack::fields::{Fields, fill};
use crate::openstack::kind::Kind;
use crate::openstack::neutron::{ports, quotas};
use crate::openstack::options::OctaviaRelease;

/// Finds or creates the ports, and fills in the VIP fields of a new load balancer.
pub fn provide(cloud: &mut Cloud, row: &mut Value) -> Result<()> {
    let named_port = row.optional("vip_port_id").is_some();
    if named_port {
        read_named_port(cloud, row)?;
    }
    let requests = requests(cloud, row)?;
    row["_own_port_ids"] = json!([]);
    if named_port && row["provider"] != providers::OVN {
        return if requests.len() > 1 {
            Err(Refusal::not_imitated("additional_vips with vip_port_id"))
        } else {
            Ok(())
        };
    }
    let id = row.id().to_owned();
    let mut held = Vec::new();
    if row["provider"] == providers::OVN {
        let served = if cloud.options.octavia_release == OctaviaRelease::Oldest { 1 } else { requests.len() };
        for (index, request) in requests.iter().enumerate().take(served) {
            let name =
                if index == 0 { format!("ovn-lb-vip-{id}") } else { format!("ovn-lb-vip-additional-{index}-{id}") };
            held.push(create(cloud, row, json!({"name": name, "fixed_ips": [request]}))?);
        }
    } else {
        let fields = json!({
            "name": format!("octavia-lb-{id}"), "fixed_ips": requests, "admin_state_up": false,
            "device_owner": "Octavia", "device_id": format!("lb-{id}"), "security_groups": [],
        });
        held = vec![create(cloud, row, fields)?; requests.len()];
    }
    let mut vips = Vec::new();
    for (request, port) in requests.iter().zip(&held) {
        let on_subnet = |ip: &&Value| ip["subnet_id"] == request["subnet_id"];
        let mut vip =
            cloud.store.get(Kind::Port, port)?.items("fixed_ips").iter().find(on_subnet).cloned().unwrap_or_default();
        vip["port_id"] = port.as_str().into();
        vips.push(vip);
    }
    // Octavia lists an address that the provider has ignored, too.
    vips.extend(requests.into_iter().skip(held.len()));
    let first = vips.remove(0);
    row.merge(json!({
        "vip_address": first["ip_address"], "vip_port_id": first["port_id"], "additional_vips": vips,
        "_own_port_ids": held,
    }));
    Ok(())
}

/// Deletes the ports that Octavia has created. A port that the create call named stays.
pub fn delete(cloud: &mut Cloud, row: &Value) {
    for id in row.items("_own_port_ids").iter().filter_map(Value::as_str) {
        // Octavia carries on if the port is gone already.
        let _ = ports::delete(cloud, id);
    }
}

fn read_named_port(cloud: &Cloud, row: &mut Value) -> Result<()> {
    let port = look_up(cloud, Kind::Port, row.text("vip_port_id"))?;
    if let Some(device) = port.optional("device_id") {
        return Err(invalid(format!("Port {} is already used by device {device} ", port.id())));
    }
    let is_meant = |ip: &&Value| match (row.optional("vip_subnet_id"), row.optional("vip_address")) {
        (Some(subnet), _) => ip["subnet_id"] == subnet,
        (None, Some(address)) => ip["ip_address"] == address,
        (None, None) => port.items("fixed_ips").len() == 1,
    };
    let ip = port.items("fixed_ips").iter().find(is_meant);
    let ip =
        ip.ok_or_else(|| invalid("No VIP address found on the specified VIP port within the specified subnet."))?;
    row.merge(json!({"vip_address": ip["ip_address"], "vip_subnet_id": ip["subnet_id"]}));
    Ok(())
}

/// Each VIP as an entry of `fixed_ips`. This also sets `vip_network_id`.
fn requests(cloud: &Cloud, row: &mut Value) -> Result<Vec<Value>> {
    let Some(subnet) = row.optional("vip_subnet_id") else {
        return Err(invalid("VIP must contain one of: vip_port_id, vip_network_id, vip_subnet_id."));
    };
    let network = &look_up(cloud, Kind::Subnet, subnet)?["network_id"];
    let first = json!({"subnet_id": subnet, "ip_address": row["vip_address"]});
    let mut requests = Vec::<Value>::new();
    for vip in [&first].into_iter().chain(row.items("additional_vips")) {
        fill(json!({"subnet_id": null, "ip_address": null}), vip)?;
        if look_up(cloud, Kind::Subnet, vip.text("subnet_id"))?["network_id"] != *network {
            return Err(invalid("All VIP subnets must belong to the same network."));
        }
        if requests.iter().any(|other| other["subnet_id"] == vip["subnet_id"]) {
            return Err(invalid("Duplicate VIP subnet(s) specified. Only one IP can be bound per subnet."));
        }
        requests.push(if vip["ip_address"].is_null() { json!({"subnet_id": vip["subnet_id"]}) } else { vip.clone() });
    }
    row["vip_network_id"] = network.clone();
    Ok(requests)
}

/// What Neutron lacks is a mistake in the request, and so gets 400 and not 404.
pub fn look_up<'a>(cloud: &'a Cloud, kind: Kind, id: &str) -> Result<&'a Value> {
    cloud.store.get(kind, id).map_err(|_| Refusal::untyped(400, format!("{} {id} not found.", kind.noun())))
}

/// Amphora passes on the status and the words of Neutron's refusal. The OVN provider passes on only the words.
fn create(cloud: &mut Cloud, row: &Value, mut fields: Value) -> Result<String> {
    let project = row.text("project_id");
    fields["network_id"] = row["vip_network_id"].clone();
    let created = quotas::check(cloud, project, Kind::Port, 1)
        .and_then(|()| ports::create(cloud, &Caller::admin_of(project), &fields));
    created.map_err(|refusal| match row.text("provider") {
        providers::OVN => Refusal::untyped(500, format!("Provider 'ovn' reports error: {}", refusal.message)),
        _ => Refusal::untyped(refusal.status, refusal.message),
    })
}
