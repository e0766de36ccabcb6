//! `kuryr-daemon`: answers CNI calls on one node. It has no OpenStack credentials.

mod add;
pub mod cni_conf;
mod firewall;
mod inherited;
mod kube_proxy;
mod old_shim;
mod plugs;
mod pod_port;
mod recall;
mod record;
mod report;
mod server;
mod tidy;
mod udp_flows;
mod unplug;
mod uplink;
mod warm;

use std::convert::Infallible;
use std::ffi::OsString;
use std::fs::File;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::{Duration, SystemTime};

use futures::StreamExt;
use kube::runtime::watcher;
use tokio::sync::{Notify, watch};
use tokio::time::{sleep, timeout};
use tracing::{debug, info, warn};

use self::record::Record;
pub use self::report::unknown_node;
use self::server::Server;

use crate::cni::HEARTBEAT_NAME;
use crate::config::{DaemonSettings, ListenPorts, LoadError, Loaded, Logging, StoredSecrets, load_daemon};
use crate::datapath::is_up;
use crate::datapath::ovsdb::Ovsdb;
use crate::kubernetes::{Cache, Cluster, Events};
use crate::model::attachment::{Attachment, AttachmentKey, Slot};
use crate::model::kuryr_balancer::{KuryrLoadBalancer, NODES_LABEL};
use crate::model::kuryr_node::KuryrNode;
use crate::model::kuryr_port::{KuryrPort, NODE_LABEL, node_label};
use crate::model::plug::Devices;
use crate::model::pool::KuryrPortPool;
use crate::model::{Id, ObjectKey};
use crate::plan::findings::counted;
use crate::runtime::{Failure, Health, Process, Service, Turns, metrics};

const NO_OVSDB: &str = "kuryr-daemon has no connection to Open vSwitch's database";

/// How long a new node waits to hear that it is nested, before it complains that it has no Open vSwitch.
const TOLD_OF_NESTING: Duration = Duration::from_secs(2);
const HEARTBEAT_EVERY: Duration = Duration::from_secs(1);

struct Daemon {
    settings: DaemonSettings,
    cluster: Cluster,
    events: Events,
    /// The KuryrPorts of this node's pods.
    ports: Cache<KuryrPort>,
    pools: Cache<KuryrPortPool>,
    /// This node's alone.
    nodes: Cache<KuryrNode>,
    /// Those that nodes have work for.
    balancers: Cache<KuryrLoadBalancer>,
    ovsdb: Ovsdb,
    attachments: Record<Attachment>,
    slots: Record<Slot>,
    /// An ADD or DEL is done with a link, so its pool may have work for it.
    link_freed: Notify,
    /// The routes to kube-proxy changed during an ADD.
    pod_routes_outdated: Notify,
    /// Until the controller knows our name in Neutron, it may bind ports to a wrong one.
    has_reported: AtomicBool,
    /// Whoever needs both takes the sandbox's turn first.
    sandbox_turns: Turns<AttachmentKey>,
    /// By the name of the link's host end.
    link_turns: Turns<String>,
}

impl Service for DaemonSettings {
    const NAME: &str = "kuryr-daemon";

    fn load(args: &[OsString], _: &StoredSecrets) -> Result<Loaded<Self>, LoadError> {
        load_daemon(args)
    }

    fn logging(&self) -> &Logging {
        &self.logging
    }

    fn ports(&self) -> &ListenPorts {
        &self.ports
    }

    async fn run(
        self,
        Process { health, stopping, scrapes, interfaces, reloads }: Process<Self>,
    ) -> Result<(), Failure> {
        let cluster = Cluster::new(&self.kubernetes).await?;
        // The socket is opened before anything is waited for: DEL needs neither Kubernetes nor the controller.
        let server = Server::listen(&self.run_dir, self.old_shim.as_ref()).await?;
        let needs_switch = watch::Sender::new(false);
        let daemon = Arc::new(Daemon {
            attachments: Record::open(&self.run_dir)?,
            slots: Record::open(&self.run_dir)?,
            link_freed: Notify::new(),
            pod_routes_outdated: Notify::new(),
            nodes: Cache::new("The watch of this node's KuryrNode"),
            balancers: Cache::new("The watch of KuryrLoadBalancers"),
            pools: Cache::new("The watch of KuryrPortPools"),
            events: Events::new(self.kubernetes.use_events, Self::NAME, Some(&self.node_name.value)),
            ports: Cache::new("The watch of KuryrPorts"),
            ovsdb: Ovsdb::start(self.ovsdb.clone(), health.clone(), needs_switch.subscribe()),
            has_reported: AtomicBool::new(false),
            sandbox_turns: Turns::default(),
            link_turns: Turns::default(),
            cluster,
            settings: self,
        });
        let inspected = Arc::downgrade(&daemon);
        interfaces.answer_with(move |port| inspected.upgrade().ok_or("kuryr-daemon is stopping")?.state_of(port));
        let here = format!("{NODE_LABEL}={}", node_label(&daemon.settings.node_name.value));
        let here = watcher::Config::default().labels(&here);
        let own = watcher::Config::default().fields(&format!("metadata.name={}", daemon.settings.node_name.value));
        let for_nodes = watcher::Config::default().labels(&format!("{NODES_LABEL}=true"));
        tokio::select! {
            () = server.serve(&daemon, &stopping) => Ok(()),
            never = daemon.ports.follow(&daemon.cluster, here.clone(), &health, |_| ()) => match never {},
            never = daemon.pools.follow(&daemon.cluster, here, &health, |_| ()) => match never {},
            never = daemon.nodes.follow(&daemon.cluster, own, &health, |_| ()) => match never {},
            never = daemon.balancers.follow(&daemon.cluster, for_nodes, &health, |_| ()) => match never {},
            never = daemon.events.deliver(&daemon.cluster) => match never {},
            never = daemon.follow_need_of_switch(&needs_switch) => match never {},
            never = daemon.keep_uplink() => match never {},
            never = daemon.keep_udp_flows_fresh() => match never {},
            never = daemon.keep_warm(&health) => match never {},
            never = daemon.keep_reporting(&health) => match never {},
            never = daemon.keep_tidy() => match never {},
            never = daemon.keep_letting_go(&health) => match never {},
            never = daemon.announce(&health) => match never {},
            never = daemon.keep_heartbeat() => match never {},
            never = daemon.cluster.keep_renewing_token() => match never {},
            never = daemon.cluster.keep_showing_expiry(&scrapes) => match never {},
            never = reloads.follow(async |settings| daemon.reload(settings).await) => match never {},
        }
    }
}

impl Daemon {
    async fn reload(&self, settings: DaemonSettings) -> Result<(), String> {
        if let Some(other) = self.cluster.try_instead(&settings.kubernetes).await.map_err(|it| it.to_string())? {
            self.cluster.take_credentials_of(&other).await;
        }
        Ok(())
    }

    fn node_key(&self) -> ObjectKey {
        ObjectKey::cluster_wide(&self.settings.node_name.value)
    }

    fn own_node(&self) -> Option<Arc<KuryrNode>> {
        self.nodes.get(&self.node_key())
    }

    /// The controller decides that, so that a node's own kuryr.conf need not say it.
    fn is_nested(&self) -> bool {
        self.own_node().is_some_and(|node| node.spec.nesting.is_some())
    }

    async fn follow_need_of_switch(&self, is_needed: &watch::Sender<bool>) -> Infallible {
        let mut changes = self.nodes.changes().boxed();
        let _ = timeout(TOLD_OF_NESTING, async { while !self.is_nested() && changes.next().await.is_some() {} }).await;
        loop {
            is_needed.send_replace(!self.is_nested());
            changes.next().await;
        }
    }

    /// Waits for the connection to Open vSwitch, on a node that has one.
    async fn await_switch(&self) {
        let mut changes = self.nodes.changes().boxed();
        tokio::select! {
            () = self.ovsdb.until(|_| Some(())) => {}
            () = async { while !self.is_nested() { changes.next().await; } } => {}
        }
    }

    /// In words, for `kuryrctl explain`.
    fn state_of(&self, port: &Id) -> Result<String, String> {
        let is_on_switch = self.ovsdb.read(|switch| switch.interface_of(&Devices::of(port)).is_some()) == Some(true);
        match self.attachments.of_link(&port.tap_name()).filter(|it| it.wiring.plug.is_nested()) {
            Some(it) if self.is_alive(&it) => Ok(format!("{} is {}", it.interface(), it.wiring.plug.describe(port))),
            None if self.is_inherited_nested(port) => Ok("kuryr-daemon did not plug it, and cannot see it".into()),
            _ if self.is_nested() && !is_on_switch => {
                Err("The node has no link for it. Delete the pod, and it is plugged afresh".into())
            }
            _ => self.ovsdb.read(|switch| switch.state_of(port, is_up)).unwrap_or_else(|| Err(NO_OVSDB.into())),
        }
    }

    fn missing_bridge(&self) -> Option<String> {
        let problem = self.ovsdb.read(|switch| switch.pod_bridge(&self.settings.bridge).err())?;
        problem.filter(|_| !self.is_nested()).map(|problem| problem.to_string())
    }

    /// Why no ADD can succeed now.
    fn obstacle(&self) -> Option<String> {
        if self.ovsdb.read(|_| ()).is_none() && !self.is_nested() {
            Some(NO_OVSDB.into())
        } else if !self.ports.is_filled() {
            Some("kuryr-daemon has not been able to list KuryrPorts. See `systemctl status kuryr-daemon`".into())
        } else {
            self.missing_bridge()
        }
    }

    /// By this the plugin tells a restart, of the daemon or of Open vSwitch, from an obstacle that lasts.
    async fn keep_heartbeat(&self) -> Infallible {
        let file = self.settings.run_dir.value.join(HEARTBEAT_NAME);
        loop {
            if self.obstacle().is_none()
                && let Err(error) = File::create(&file).and_then(|file| file.set_modified(SystemTime::now()))
            {
                debug!("{} is not written: {error}", file.display());
            }
            sleep(HEARTBEAT_EVERY).await;
        }
    }

    /// Tells systemd how we are, and the container runtime, once we can serve, that we exist.
    async fn announce(&self, health: &Health) -> Infallible {
        let (node, mut announced, mut written_for) = (&self.settings.node_name.value, false, None);
        loop {
            health.note("The bridge", self.missing_bridge());
            // Without the node's own port, what portmap translates would have no way to the pod.
            let wants_portmap = self.own_node().map(|node| node.spec.uplink.is_some());
            let chain = wants_portmap.map(|wanted| wanted.then(cni_conf::has_portmap));
            if chain.is_some()
                && chain != written_for
                && self.has_reported.load(Ordering::Relaxed)
                && self.obstacle().is_none()
            {
                let (directory, run_dir) = (&self.settings.cni_conf_dir, &self.settings.run_dir.value);
                let installed = cni_conf::install(directory, run_dir, chain == Some(Some(true)));
                if installed.is_ok() {
                    written_for = chain;
                    if chain == Some(Some(false)) {
                        warn!(
                            "hostPort has no effect on this node. Install the portmap plugin beside the loopback plugin."
                        );
                    }
                    if !std::mem::replace(&mut announced, true) {
                        info!("Serving node {node}");
                    }
                }
                health.note("Writing the CNI configuration", installed.err());
            }
            if announced {
                let pods = self.attachments.count_pods();
                health.serving(format!("Serving {} on node {node}", counted(pods, "pod")));
                metrics::ATTACHED_PODS.of([]).set(metrics::count(pods));
            }
            sleep(Duration::from_millis(if announced { 2000 } else { 50 })).await;
        }
    }
}
