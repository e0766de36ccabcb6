//! Builds a Service's KuryrLoadBalancer, in a format that the Python Kuryr can still take over.

use std::collections::BTreeMap;
use std::net::IpAddr;

use kube::api::ObjectMeta;
use serde_json::{Value, json};

use super::desired::DesiredLoadBalancer;
use super::size::{MAX_PORTS, limit_status};
use crate::api::kuryr_load_balancer::{
    FINALIZER, KuryrLoadBalancer, KuryrLoadBalancerSpec, KuryrLoadBalancerStatus, ListenerEntry, LoadBalancerEntry,
    MemberEntry, NODES_LABEL, PoolEntry, PortSpec, Slice, SliceEndpoint, SlicePort,
};
use crate::api::octavia::LoadBalancerTree;
use crate::api::service::Service;
use crate::api::{Id, owned_by};

pub fn metadata(service: &Service, spec: &KuryrLoadBalancerSpec) -> ObjectMeta {
    let key = service.key();
    ObjectMeta {
        namespace: Some(key.namespace),
        name: Some(key.name),
        labels: Some(labels(spec)),
        finalizers: Some(vec![FINALIZER.into()]),
        owner_references: owned_by(service),
        ..ObjectMeta::default()
    }
}

pub fn labels(spec: &KuryrLoadBalancerSpec) -> BTreeMap<String, String> {
    [(NODES_LABEL.into(), spec.concerns_nodes().to_string())].into()
}

/// Returns the merge patch that gives a KuryrLoadBalancer this spec and status.
pub fn patch(spec: &KuryrLoadBalancerSpec, status: &KuryrLoadBalancerStatus) -> Value {
    let mut patch = json!({"metadata": {"labels": labels(spec)}, "spec": spec, "status": status});
    // These fields are not serialized when they are empty, but a merge patch needs a null to remove an old value.
    let in_spec = ["nodeAddresses", "keepsClients", "changesTraffic"].map(|field| ("spec", field));
    let in_status =
        ["moreMembers", "floatingIpDetached", "floatingIpShared", "hostname"].map(|field| ("status", field));
    for (part, field) in in_spec.into_iter().chain(in_status) {
        patch[part][field] = patch[part][field].take();
    }
    patch
}

fn id_or_empty(id: Option<&Id>) -> String {
    id.map(Id::to_string).unwrap_or_default()
}

pub fn spec(service: &Service, desired: &DesiredLoadBalancer, pod_groups: &[Id]) -> KuryrLoadBalancerSpec {
    let mut ports = Vec::new();
    let mut slices = Vec::new();
    for port in service.spec.ports.iter().take(MAX_PORTS) {
        let name = Some(port.name.clone()).filter(|name| !name.is_empty());
        let protocol = port.protocol;
        let listener = desired.listeners.iter().find(|it| (it.protocol, it.port) == (protocol, port.port));
        let mut by_number = BTreeMap::<_, Vec<_>>::new();
        for target in listener.iter().flat_map(|listener| listener.members.keys()) {
            by_number.entry(target.port()).or_default().push(SliceEndpoint { addresses: [target.ip()].into() });
        }
        let slice =
            |(port, endpoints)| Slice { ports: vec![SlicePort { name: name.clone(), port, protocol }], endpoints };
        slices.extend(by_number.into_iter().map(slice));
        let target_port = port.target_port.as_str().map_or_else(|| port.target_port.to_string(), Into::into);
        ports.push(PortSpec { name, port: port.port, protocol, target_port, node_port: port.node_port });
    }
    let settings = desired.listeners.iter().find_map(|listener| listener.settings.clone()).unwrap_or_default();
    KuryrLoadBalancerSpec {
        ip: desired.vips.first().map(|vip| vip.ip_address),
        lb_ip: service.spec.load_balancer_ip.parse::<IpAddr>().ok().map(|address| address.to_string()),
        r#type: service.spec.r#type.clone(),
        provider: desired.provider.name.clone(),
        project_id: id_or_empty(desired.project.as_ref()),
        subnet_id: id_or_empty(desired.vips.first().map(|vip| &vip.subnet_id)),
        security_groups_ids: pod_groups.iter().map(Id::to_string).collect(),
        timeout_client_data: settings.client_timeout.unwrap_or_default().into(),
        timeout_member_data: settings.member_timeout.unwrap_or_default().into(),
        ports,
        slices,
        service_uid: service.uid().into(),
        cluster_ips: desired.vips.iter().map(|vip| vip.ip_address).collect(),
        external_ips: desired.external_ips.clone(),
        node_addresses: desired.node_addresses.clone(),
        relays: desired.relays.clone(),
        keeps_clients: desired.keeps_clients,
        changes_traffic: desired.changes_traffic,
    }
}

/// Builds the status from what Octavia has. It keeps the floating IP and host name of `earlier`, and leaves `settled`
/// unset.
pub fn status(
    desired: &DesiredLoadBalancer,
    tree: Option<&LoadBalancerTree>,
    earlier: Option<&KuryrLoadBalancer>,
) -> KuryrLoadBalancerStatus {
    let mut status = KuryrLoadBalancerStatus {
        public_ip: earlier.and_then(|kuryr_lb| kuryr_lb.status.public_ip.clone()),
        is_detached: earlier.is_some_and(|kuryr_lb| kuryr_lb.status.is_detached),
        is_shared: earlier.is_some_and(|kuryr_lb| kuryr_lb.status.is_shared),
        hostname: earlier.and_then(|kuryr_lb| kuryr_lb.status.hostname.clone()),
        notices: desired.notices.iter().map(|(_, message)| message).collect(),
        ..KuryrLoadBalancerStatus::default()
    };
    let Some(LoadBalancerTree { load_balancer: balancer, listeners, pools }) = tree else { return status };
    let id = &balancer.id;
    let project = &balancer.project_id;
    status.loadbalancer = Some(LoadBalancerEntry {
        id: id.clone(),
        ip: balancer.vip_address.map(|address| address.to_string()).unwrap_or_default(),
        name: balancer.name.clone(),
        port_id: id_or_empty(balancer.vip_port_id.as_ref()),
        project_id: project.clone(),
        provider: balancer.provider.clone(),
        security_groups: Vec::new(),
        subnet_id: id_or_empty(balancer.vip_subnet_id.as_ref()),
    });
    status.listeners.extend(listeners.iter().map(|listener| ListenerEntry {
        id: listener.id.clone(),
        loadbalancer_id: id.clone(),
        name: listener.name.clone(),
        port: listener.protocol_port,
        project_id: project.clone(),
        protocol: listener.protocol.clone(),
    }));
    for pool in pools {
        let listener = listeners.iter().find(|listener| listener.default_pool_id.as_ref() == Some(&pool.id));
        status.pools.push(PoolEntry {
            id: pool.id.clone(),
            listener_id: id_or_empty(listener.map(|listener| &listener.id)),
            loadbalancer_id: id.clone(),
            name: pool.name.clone(),
            project_id: project.clone(),
            protocol: pool.protocol.clone(),
        });
        status.members.extend(pool.members.iter().map(|member| MemberEntry {
            id: member.id.clone(),
            ip: member.address,
            name: member.name.clone(),
            pool_id: pool.id.clone(),
            port: member.protocol_port,
            project_id: project.clone().into(),
            subnet_id: id_or_empty(member.subnet_id.as_ref()).into(),
        }));
    }
    // Octavia sorts by creation time, which is not unique. Sorting by id keeps the status the same between reads.
    status.listeners.sort_by(|a, b| a.id.cmp(&b.id));
    status.pools.sort_by(|a, b| a.id.cmp(&b.id));
    status.members.sort_by(|a, b| a.id.cmp(&b.id));
    limit_status(&mut status);
    status
}
