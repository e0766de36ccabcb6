//! Reads the settings of the node daemon.

use std::net::SocketAddr;
use std::path::PathBuf;

use super::{kubernetes, logging, network};
use crate::api::is_link_name;
use crate::config::options::Role;
use crate::config::options::node::{
    binding, cni_daemon as opt, cni_health_server, os_vif_ovs, prometheus_exporter, vhostuser,
};
use crate::config::reader::Reader;
use crate::config::value::InvalidValue;
use crate::config::{ApiAccess, DaemonSettings, ListenPorts, Located, Origin, Sockets, value};

const NODE_NAME_VARIABLE: &str = "KUBERNETES_NODE_NAME";
const MAX_NODE_NAME_CHARS: usize = 253;

pub fn daemon(reader: &mut Reader) -> DaemonSettings {
    let access = own_access(reader);
    DaemonSettings {
        kubernetes: kubernetes::kubernetes(reader, access),
        node_name: node_name(reader),
        neutron_host: reader.text(opt::NEUTRON_HOST),
        port_timeout: reader.seconds(opt::PORT_TIMEOUT),
        host_proc: host_proc(reader),
        run_dir: reader.or_default(opt::RUN_DIR, absolute),
        cni_conf_dir: reader.optional(opt::CNI_CONF_DIR, absolute),
        ovsdb: reader.or_default(os_vif_ovs::OVSDB_CONNECTION, |text| match value::list(text).as_slice() {
            [] => value::ovsdb_address(text).map(|address| vec![address]),
            items => items.iter().map(|item| value::ovsdb_address(item)).collect(),
        }),
        bridge: network::bridge(reader),
        parent_link: reader.optional(binding::LINK, |name| match is_link_name(name) {
            true => Ok(name.to_owned()),
            false => {
                Err(InvalidValue::new("no interface can have this name", "Take one from \"ip link\", or unset it"))
            }
        }),
        sockets: Sockets {
            for_pods: reader.or_default(vhostuser::MOUNT_POINT, absolute).value,
            of_switch: reader.or_default(vhostuser::SWITCH_PATH, absolute).value,
        },
        mtu_limit: network::mtu_limit(reader).value,
        old_shim: old_shim(reader),
        max_backends: reader.number(opt::MAX_BACKENDS).value as usize,
        ports: ListenPorts {
            health: reader.port(cni_health_server::PORT),
            metrics: reader.port(prometheus_exporter::DAEMON_PORT),
        },
        logging: logging::logging(reader, Role::Daemon),
    }
}

/// Returns the access to the API server that is for the daemon alone, if there is one.
pub fn own_access(reader: &mut Reader) -> Option<ApiAccess> {
    if let Some(kubeconfig) = reader.file(opt::KUBECONFIG).transpose() {
        reader.warn_if_set(&[opt::KUBELET_KUBECONFIG], "kubeconfig is set");
        return Some(ApiAccess::Kubeconfig(kubeconfig));
    }
    if !reader.store.is_set(opt::KUBELET_KUBECONFIG) && kubernetes::is_access_given(reader) {
        return None;
    }
    // The file need not exist, because a machine's image is made before the machine joins a cluster.
    let kubeconfig = reader.path(opt::KUBELET_KUBECONFIG).transpose()?;
    Some(ApiAccess::Kubelet { kubeconfig, node: node_name(reader).value })
}

fn node_name(reader: &mut Reader) -> Located<String> {
    let mut name = reader.optional(opt::NODE_NAME, valid_node_name);
    if name.value.is_none() && !reader.has_error(&name.place) {
        let (origin, text) = match reader.inputs().variable(NODE_NAME_VARIABLE) {
            Some(text) => (Origin::Environment(NODE_NAME_VARIABLE.to_owned()), text),
            None => (Origin::Default, reader.inputs().host_name.as_str()),
        };
        name = reader.substitute(opt::NODE_NAME, origin, &text.to_lowercase(), |text| valid_node_name(text).map(Some));
    }
    name.map(Option::unwrap_or_default)
}

pub fn valid_node_name(name: &str) -> Result<String, InvalidValue> {
    let allowed = |c: char| c.is_ascii_alphanumeric() || c == '-' || c == '.';
    if name.len() <= MAX_NODE_NAME_CHARS && name.chars().all(allowed) && !name.split('.').any(str::is_empty) {
        return Ok(name.to_ascii_lowercase());
    }
    Err(InvalidValue::new("no node can have this name", "Set it to the name that \"kubectl get nodes\" shows"))
}

fn host_proc(reader: &mut Reader) -> Option<PathBuf> {
    if reader.switch(opt::DOCKER_MODE) {
        return reader.optional(opt::NETNS_PROC_DIR, absolute).value;
    }
    reader.warn_if_set(&[opt::NETNS_PROC_DIR], "docker_mode is off");
    None
}

fn old_shim(reader: &mut Reader) -> Option<Located<SocketAddr>> {
    if !reader.switch(opt::SERVE_OLD_SHIM) {
        if reader.text(opt::BIND_ADDRESS).value.is_some_and(|text| Some(&*text) != opt::BIND_ADDRESS.default) {
            reader.warn_if_set(&[opt::BIND_ADDRESS], "serve_old_shim is off");
        }
        return None;
    }
    let on_loopback = |text: &str| {
        let address = text.replacen("localhost:", "127.0.0.1:", 1).parse::<SocketAddr>().ok();
        let refusal = || InvalidValue::new("it is no loopback address with a port", "Write it like 127.0.0.1:5036");
        address.filter(|it| it.ip().is_loopback() && it.port() > 0).map(Some).ok_or_else(refusal)
    };
    reader.or_default(opt::BIND_ADDRESS, on_loopback).transpose()
}

fn absolute(path: &str) -> Result<PathBuf, InvalidValue> {
    match path.starts_with('/') {
        true => Ok(path.into()),
        false => Err(InvalidValue::new("the path is not absolute", "Start it with /")),
    }
}
