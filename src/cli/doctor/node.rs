//! Checks what the daemon needs from its node.

use std::path::Path;
use std::time::Duration;

use tokio::sync::watch;
use tokio::time::timeout;

use super::plan;
use super::plan::Tunnel;
use crate::api::findings::Finding;
use crate::api::findings::Verdict::{Failed, Ok as Passed, Skipped};
use crate::api::kuryr_cluster::KuryrCluster;
use crate::api::kuryr_node::{KuryrNode, Nesting, Node};
use crate::api::kuryr_port::KuryrPort;
use crate::api::{ObjectKey, wiring};
use crate::clients::kubernetes::Cluster;
use crate::cni::PLUGIN_TYPE;
use crate::config::{DaemonSettings, read_text};
use crate::daemon::cni_conf::{configurations, directories_with};
use crate::datapath::bpf::Mounts;
use crate::datapath::nested::ParentLink;
use crate::datapath::ovsdb::Ovsdb;
use crate::datapath::{bpf, link_with, nft};
use crate::runtime::Health;

const OVSDB_TIMEOUT: Duration = Duration::from_secs(2);

pub async fn check(settings: &DaemonSettings, cluster: Option<&Cluster>, found: &mut Vec<Finding>) {
    let name = &settings.node_name;
    let mut kuryr_node = None;
    let mut mtu = None;
    if let Some(cluster) = cluster {
        let key = ObjectKey::cluster_wide(&name.value);
        found.push(match cluster.get::<Node>(&key).await {
            Ok(Some(_)) => Passed.on("Node", &key),
            Ok(None) => Failed.on("Node", crate::daemon::unknown_node(name)),
            Err(error) => Failed.on("Node", error),
        });
        kuryr_node = cluster.get_by_list::<KuryrNode>(&key).await.ok().flatten();
        mtu = kuryr_node.as_ref().and_then(|it| it.spec.node_interface.as_ref()?.mtu);
        if mtu.is_none() {
            let kuryr_ports = cluster.list::<KuryrPort>().await.unwrap_or_default();
            let here = kuryr_ports.iter().filter(|it| it.spec.pod_node_name == name.value);
            mtu = here.filter_map(|it| it.primary_vif().ok()??.network.mtu).max();
        }
    }
    let mtu = mtu.map(|mtu| wiring::mtu(Some(mtu), settings.mtu_limit));
    match kuryr_node.as_ref().and_then(|it| it.spec.nesting.as_ref()) {
        Some(nesting) => check_parent(settings, nesting, mtu, found).await,
        None => check_switch(settings, mtu, found).await,
    }
    found.push(match &settings.cni_conf_dir.value {
        Some(directory) => {
            let first = configurations(directory).into_iter().next().map(|(path, _)| path);
            let text = first.as_ref().and_then(|path| read_text(path).ok()?).unwrap_or_default();
            plan::cni_directory(directory, first.as_deref().map(|path| (path, text.as_str())), PLUGIN_TYPE)
        }
        None => Skipped.on("CNI directory", "cni_conf_dir is empty, so the configuration is yours"),
    });
    found.push(plan::plugin(&directories_with(PLUGIN_TYPE), &directories_with("loopback")));
    let wanted = match cluster {
        Some(cluster) => cluster.get_by_list::<KuryrCluster>(&KuryrCluster::key()).await.ok().flatten(),
        None => None,
    };
    found.push(match wanted.is_some_and(|it| !it.spec.socket_hooks) {
        true => Skipped.on("Socket hooks", "[kubernetes] socket_hooks is off"),
        false => socket_hooks(settings, kuryr_node.as_ref()),
    });
    if let Some(kuryr_node) = kuryr_node.filter(|it| it.spec.node_interface.is_some()) {
        found.push(match (nft::tables().await, kuryr_node.status.node_interface.error) {
            (Err(error), _) => Failed.on("Node's own port", error),
            (_, Some(error)) => Failed.on("Node's own port", error),
            (_, None) => Passed.on("Node's own port", kuryr_node.status.node_interface.port.unwrap_or_default()),
        });
    }
}

/// The daemon's own report counts too, because its unit or container may forbid what the kernel allows.
pub fn socket_hooks(settings: &DaemonSettings, kuryr_node: Option<&KuryrNode>) -> Finding {
    let reported = kuryr_node.and_then(|node| node.status.services.as_ref()?.error.clone());
    let checked = bpf::check_kernel(&Mounts::new(settings.host_proc.as_deref()));
    let checked =
        checked.map_err(|error| format!("{error}. To do without them, set [kubernetes] socket_hooks = false."));
    Finding::of("Socket hooks", checked.and(reported.map_or(Ok("the kernel accepts them"), Err)))
}

async fn check_parent(settings: &DaemonSettings, nesting: &Nesting, mtu: Option<u32>, found: &mut Vec<Finding>) {
    let parent = nesting.usable_parent();
    found.push(Finding::of("VM's port", parent.map(|parent| format!("{}, for {}", parent.port, nesting.driver))));
    let Some(parent) = &nesting.parent else { return };
    let link = ParentLink::find(settings.parent_link.clone(), Some(parent.mac)).await;
    let link = link.and_then(|link| link.check_mtu(mtu.unwrap_or_default()).map(|()| link.name().to_owned()));
    found.push(Finding::of("VM's interface", link.map_err(|error| format!("{error}."))));
}

async fn check_switch(settings: &DaemonSettings, mtu: Option<u32>, found: &mut Vec<Finding>) {
    let health = Health::unlogged();
    health.serving(String::new());
    let ovsdb = Ovsdb::start(settings.ovsdb.clone(), health.clone(), watch::channel(true).1);
    let Ok(switch) = timeout(OVSDB_TIMEOUT, ovsdb.until(|switch| Some(switch.clone()))).await else {
        let silent = || "ovsdb-server does not answer. Restart Open vSwitch.".into();
        return found.push(Failed.on("OVSDB", health.error().unwrap_or_else(silent)));
    };
    found.push(Passed.on("OVSDB", "it answers"));
    found.push(Finding::of("Bridge", switch.pod_bridge(&settings.bridge)));
    let agent = if switch.runs_ovn() { "ovn-controller" } else { "neutron-openvswitch-agent" };
    found.push(match is_running(agent, settings.host_proc.as_deref().unwrap_or(Path::new("/proc"))) {
        true => Passed.on("Neutron's agent", agent),
        false => Failed.on("Neutron's agent", format!("{agent} does not run, so no port gets its flows. Start it.")),
    });
    let tunnels = ovsdb.tunnels().await.unwrap_or_default().into_iter().filter_map(|(kind, source)| {
        let link = link_with(source)?;
        let link_mtu = std::fs::read_to_string(format!("/sys/class/net/{link}/mtu")).ok()?.trim().parse().ok()?;
        Some(Tunnel { kind, source, link, link_mtu })
    });
    found.push(plan::underlay_mtu(mtu, &Vec::from_iter(tunnels)));
}

/// Looks for the program in the command lines of all processes, because its systemd unit and PID file differ between
/// distributions and containers.
fn is_running(program: &str, proc: &Path) -> bool {
    let has_it = |line: Vec<u8>| plan::program_of(&String::from_utf8_lossy(&line)) == Some(program);
    let processes = std::fs::read_dir(proc).into_iter().flatten().flatten();
    processes.filter_map(|process| std::fs::read(process.path().join("cmdline")).ok()).any(has_it)
}
