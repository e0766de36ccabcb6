//! `kuryr-daemon`, which answers the CNI calls on one node. It has no OpenStack credentials.
//!
//! This file starts the watches and each feature's `node` half. `identity` connects to Kubernetes, `server` and
//! `old_shim` accept the CNI calls, `cni_conf` writes the CNI configuration, and `report` writes the node's KuryrNode.

pub mod cni_conf;
pub mod identity;
mod old_shim;
mod report;
mod server;

use std::convert::Infallible;
use std::ffi::OsString;
use std::fs::File;
use std::net::IpAddr;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::{Duration, SystemTime};

use futures::StreamExt;
use kube::runtime::watcher;
use tokio::sync::{Notify, watch};
use tokio::time::{sleep, timeout};
use tracing::{debug, info, warn};

pub use self::report::unknown_node;
use self::server::Server;
use crate::api::Id;
use crate::api::findings::counted;
use crate::api::kuryr_load_balancer::NODES_LABEL;
use crate::api::kuryr_port::{NODE_LABEL, node_label};
use crate::api::plug::Devices;
use crate::clients::kubernetes::{Cache, Events};
use crate::cni::HEARTBEAT_NAME;
use crate::config::{DaemonSettings, ListenPorts, LoadError, Loaded, Logging, StoredSecrets, load_daemon};
use crate::datapath::is_up;
use crate::datapath::ovsdb::Ovsdb;
use crate::features::node_network::node::NodeInterfaceAgent;
use crate::features::pods::node::PodAgent;
use crate::features::policy::node::run_temporary_filters;
use crate::features::pools::node::PoolAgent;
use crate::features::services::node::udp_flows::UdpFlowAgent;
use crate::features::services::node::{ServiceAgent, is_api_server_only, serve_api_server};
use crate::runtime::{Backoff, Failure, Health, KeyedMutex, Process, Service, metrics};
use crate::shared::node::state_store::StateStore;
use crate::shared::node::{NO_OVSDB, NodeContext, kube_proxy};

/// How long the daemon waits at start-up for its KuryrNode to say that the node is nested. After that it reports an
/// error if there is no Open vSwitch.
const NESTING_TIMEOUT: Duration = Duration::from_secs(2);
const HEARTBEAT_INTERVAL: Duration = Duration::from_secs(1);

struct Daemon {
    context: Arc<NodeContext>,
    services: ServiceAgent,
    /// Whether the KuryrNode has this node's host name in Neutron. Until then, the controller may bind ports to the
    /// wrong host.
    has_reported: AtomicBool,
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
        mut self,
        Process { health, stopping, scrapes, inspector, reloads }: Process<Self>,
    ) -> Result<(), Failure> {
        let connected = stopping.run_until_cancelled(identity::connect(&mut self, &health)).await;
        let Some(cluster) = connected.transpose()? else { return Ok(()) };
        // The socket is opened before we wait for any answer, because DEL needs neither Kubernetes nor the controller.
        let server = Server::listen(&self.run_dir, self.old_shim.as_ref()).await?;
        let needs_ovs = watch::Sender::new(false);
        let context = Arc::new(NodeContext {
            attachments: StateStore::open(&self.run_dir)?,
            slots: StateStore::open(&self.run_dir)?,
            link_freed: Notify::new(),
            pod_routes_outdated: Notify::new(),
            kube_proxy: watch::Sender::new(None),
            node_ports_written: Notify::new(),
            sandbox_added: watch::Sender::default(),
            nodes: Cache::new("The watch of this node's KuryrNode"),
            load_balancers: Cache::new("The watch of KuryrLoadBalancers"),
            pools: Cache::new("The watch of KuryrPortPools"),
            policies: Cache::new("The watch of NetworkPolicies"),
            events: Events::new(self.kubernetes.use_events, Self::NAME, Some(&self.node_name.value)),
            ports: Cache::new("The watch of KuryrPorts"),
            ovsdb: Ovsdb::start(self.ovsdb.clone(), health.clone(), needs_ovs.subscribe()),
            sandbox_locks: KeyedMutex::default(),
            link_locks: KeyedMutex::default(),
            cluster,
            settings: self,
        });
        let daemon = Arc::new(Daemon {
            context: context.clone(),
            services: ServiceAgent::new(context.clone()),
            has_reported: AtomicBool::new(false),
        });
        let node_interface = NodeInterfaceAgent { context: &context };
        let udp_flows = UdpFlowAgent { context: &context };
        let pools = PoolAgent { context: &context };
        let pods = PodAgent { context: &context };
        let inspected = Arc::downgrade(&daemon);
        inspector.set_handler(move |kind, id| match kind {
            "interface" => Some(inspected.upgrade()?.describe_port(id)),
            "service" => Some(inspected.upgrade()?.services.describe_service(id.as_str())),
            _ => None,
        });
        let on_this_node = format!("{NODE_LABEL}={}", node_label(&context.settings.node_name.value));
        let on_this_node = watcher::Config::default().labels(&on_this_node);
        let own_node =
            watcher::Config::default().fields(&format!("metadata.name={}", context.settings.node_name.value));
        let for_nodes = watcher::Config::default().labels(&format!("{NODES_LABEL}=true"));
        let balancer_changed = |kuryr_lb: &_| daemon.services.load_balancer_changed(kuryr_lb);
        // Without the policies the daemon leaves every choice of port to the controller, so it is still ready.
        let of_policies = Health::default();
        let serve_node = Box::pin(async {
            tokio::select! {
                () = server.serve(&context, &stopping) => None,
                address = daemon.wait_until_no_node() => Some(address),
                never = context.ports.run_watch(&context.cluster, on_this_node.clone(), &health, |_| ()) => match never {},
                never = context.pools.run_watch(&context.cluster, on_this_node, &health, |_| ()) => match never {},
                never = context.policies.run_watch(&context.cluster, watcher::Config::default(), &of_policies, |_| ()) => match never {},
                never = context.nodes.run_watch(&context.cluster, own_node, &health, |_| ()) => match never {},
                never = context.load_balancers.run_watch(&context.cluster, for_nodes, &health, balancer_changed) => match never {},
                never = daemon.run_ovs_requirement_updates(&needs_ovs) => match never {},
                never = node_interface.run() => match never {},
                never = kube_proxy::run_detection(&context.kube_proxy) => match never {},
                never = Box::pin(daemon.services.run(&health)) => match never {},
                never = Box::pin(run_temporary_filters(&context)) => match never {},
                never = udp_flows.run() => match never {},
                never = pools.run(&health) => match never {},
                never = daemon.run_reports(&health) => match never {},
                never = pods.run_cleanup() => match never {},
                never = pods.run_recalls(&health) => match never {},
                never = Box::pin(pods.run_switch_to_ipvlan(&health)) => match never {},
                never = daemon.run_readiness_updates(&health) => match never {},
                never = daemon.run_heartbeat() => match never {},
            }
        });
        let serve = async {
            let Some(address) = serve_node.await else { return Ok(()) };
            needs_ovs.send_replace(false);
            health.forget_all();
            match stopping.run_until_cancelled(Box::pin(serve_api_server(context.clone(), address, &health))).await {
                None => Ok(()),
                Some(Ok(())) => Err(Failure::Other("This machine has become a node. Start kuryr-daemon again.".into())),
                Some(Err(error)) => Err(Failure::Other(error.to_string())),
            }
        };
        tokio::select! {
            outcome = serve => outcome,
            never = context.events.run_sender(&context.cluster) => match never {},
            never = context.cluster.run_token_renewal() => match never {},
            never = context.cluster.run_expiry_gauge(&scrapes) => match never {},
            never = reloads.run(async |settings| daemon.reload(settings).await) => match never {},
        }
    }
}

impl Daemon {
    async fn reload(&self, settings: DaemonSettings) -> Result<(), String> {
        if let Some(other) =
            self.context.cluster.connect_if_changed(&settings.kubernetes).await.map_err(|it| it.to_string())?
        {
            self.context.cluster.take_credentials_of(&other).await;
        }
        Ok(())
    }

    /// Returns the API server's address once it is clear that this machine has one, and is no node.
    async fn wait_until_no_node(&self) -> IpAddr {
        self.context.nodes.wait_until_synced().await;
        let mut backoff = Backoff::default();
        while self.context.own_node().is_none() {
            if let Ok(Some(address)) =
                is_api_server_only(&self.context.cluster, &self.context.settings.node_name.value).await
            {
                return address;
            }
            backoff.sleep().await;
        }
        std::future::pending().await
    }

    /// Tells the OVSDB client whether this node needs Open vSwitch. A nested node does not.
    async fn run_ovs_requirement_updates(&self, is_needed: &watch::Sender<bool>) -> Infallible {
        let mut changes = self.context.nodes.changes().boxed();
        let _ =
            timeout(NESTING_TIMEOUT, async { while !self.context.is_nested() && changes.next().await.is_some() {} })
                .await;
        loop {
            is_needed.send_replace(!self.context.is_nested());
            changes.next().await;
        }
    }

    /// Describes how a port is plugged on this node, for `kuryrctl explain`.
    fn describe_port(&self, port: &Id) -> Result<String, String> {
        let is_on_switch =
            self.context.ovsdb.read(|switch| switch.interface_of(&Devices::of(port)).is_some()) == Some(true);
        match self.context.attachments.of_link(&port.tap_name()).filter(|it| it.wiring.plug.is_nested()) {
            Some(it) if self.context.is_alive(&it) => {
                Ok(format!("{} is {}", it.interface(), it.wiring.plug.describe(port)))
            }
            None if (PodAgent { context: &self.context }).is_inherited_nested(port) => {
                Ok("kuryr-daemon did not plug it, and cannot see it".into())
            }
            _ if self.context.is_nested() && !is_on_switch => {
                Err("The node has no link for it. Delete the pod, and it is plugged afresh".into())
            }
            _ => self.context.ovsdb.read(|switch| switch.state_of(port, is_up)).unwrap_or_else(|| Err(NO_OVSDB.into())),
        }
    }

    /// Touches the heartbeat file while an ADD can succeed. From the file's age, the shim can tell a lasting failure
    /// from a restart of the daemon or of Open vSwitch.
    async fn run_heartbeat(&self) -> Infallible {
        let file = self.context.settings.run_dir.value.join(HEARTBEAT_NAME);
        loop {
            if self.context.not_ready_reason().is_none()
                && let Err(error) = File::create(&file).and_then(|file| file.set_modified(SystemTime::now()))
            {
                debug!("{} is not written: {error}", file.display());
            }
            sleep(HEARTBEAT_INTERVAL).await;
        }
    }

    /// Writes the CNI configuration once the daemon can serve pods, which makes the node Ready. It also keeps the
    /// status line and the gauge of attached pods up to date.
    async fn run_readiness_updates(&self, health: &Health) -> Infallible {
        let node = &self.context.settings.node_name.value;
        let mut is_serving = false;
        let mut installed_chain = None;
        loop {
            health.note("The bridge", self.context.missing_bridge());
            // Without the node's own port, the traffic that portmap translates would have no route to the pod.
            let wants_portmap = self.context.own_node().map(|node| node.spec.node_interface.is_some());
            let chain = wants_portmap.map(|wanted| wanted.then(cni_conf::has_portmap));
            if chain.is_some()
                && chain != installed_chain
                && self.has_reported.load(Ordering::Relaxed)
                && self.context.not_ready_reason().is_none()
            {
                let directory = &self.context.settings.cni_conf_dir;
                let run_dir = &self.context.settings.run_dir.value;
                let installed = cni_conf::install(directory, run_dir, chain == Some(Some(true)));
                if installed.is_ok() {
                    installed_chain = chain;
                    if chain == Some(Some(false)) {
                        warn!(
                            "hostPort has no effect on this node. Install the portmap plugin beside the loopback plugin."
                        );
                    }
                    if !std::mem::replace(&mut is_serving, true) {
                        info!("Serving node {node}");
                    }
                }
                health.note("Writing the CNI configuration", installed.err());
            }
            if is_serving {
                let pods = self.context.attachments.count_pods();
                health.serving(format!("Serving {} on node {node}", counted(pods, "pod")));
                metrics::ATTACHED_PODS.of([]).set(metrics::count(pods));
            }
            sleep(Duration::from_millis(if is_serving { 2000 } else { 50 })).await;
        }
    }
}
