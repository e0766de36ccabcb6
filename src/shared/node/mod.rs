//! The state that the features share in the daemon: the caches, the connection to Open vSwitch, and the stored list of
//! what is plugged.
//!
//! `plugs.rs` plugs and unplugs ports, and `state_store.rs` keeps that list in files. `kube_proxy.rs` finds out
//! whether kube-proxy runs.

pub mod kube_proxy;
mod plugs;
pub mod state_store;

use std::sync::Arc;

use futures::StreamExt;
use tokio::sync::{Notify, watch};

use self::kube_proxy::KubeProxy;
use self::state_store::StateStore;
use crate::api::ObjectKey;
use crate::api::attachment::{Attachment, AttachmentKey, Slot};
use crate::api::kuryr_load_balancer::KuryrLoadBalancer;
use crate::api::kuryr_node::KuryrNode;
use crate::api::kuryr_port::KuryrPort;
use crate::api::kuryr_port_pool::KuryrPortPool;
use crate::api::network_policy::NetworkPolicy;
use crate::clients::kubernetes::{Cache, Cluster, Events};
use crate::config::DaemonSettings;
use crate::datapath::bpf::Mounts;
use crate::datapath::ovsdb::Ovsdb;
use crate::runtime::KeyedMutex;

pub const NO_OVSDB: &str = "kuryr-daemon has no connection to Open vSwitch's database";

pub struct NodeContext {
    pub settings: DaemonSettings,
    pub cluster: Cluster,
    pub events: Events,
    /// The KuryrPorts of this node's pods.
    pub ports: Cache<KuryrPort>,
    pub pools: Cache<KuryrPortPool>,
    /// The policies of all namespaces, because any of them can make a pod on this node a peer.
    pub policies: Cache<NetworkPolicy>,
    /// The cache holds only this node's KuryrNode.
    pub nodes: Cache<KuryrNode>,
    /// The KuryrLoadBalancers that are labelled for the nodes.
    pub load_balancers: Cache<KuryrLoadBalancer>,
    pub ovsdb: Ovsdb,
    pub kube_proxy: watch::Sender<Option<KubeProxy>>,
    /// Is notified when the table of NodePorts is up to date.
    pub node_ports_written: Notify,
    pub attachments: StateStore<Attachment>,
    pub slots: StateStore<Slot>,
    /// Is notified when an ADD or DEL has finished with a link, because the link's pool may then have work to do.
    pub link_freed: Notify,
    /// Is notified when an ADD has succeeded.
    pub sandbox_added: watch::Sender<()>,
    /// Is notified when the routes to kube-proxy have changed during an ADD.
    pub pod_routes_outdated: Notify,
    /// A task that needs both a sandbox lock and a link lock must take the sandbox lock first.
    pub sandbox_locks: KeyedMutex<AttachmentKey>,
    /// The key is the name of the link's host end.
    pub link_locks: KeyedMutex<String>,
}

impl NodeContext {
    pub fn node_key(&self) -> ObjectKey {
        ObjectKey::cluster_wide(&self.settings.node_name.value)
    }

    pub fn mounts(&self) -> Mounts {
        Mounts::new(self.settings.host_proc.as_deref())
    }

    pub fn own_node(&self) -> Option<Arc<KuryrNode>> {
        self.nodes.get(&self.node_key())
    }

    /// Returns the KuryrPort that names the attachment's port. A pod whose port the daemon has chosen has none at
    /// first.
    pub fn kuryr_port_of(&self, attachment: &Attachment) -> Option<Arc<KuryrPort>> {
        self.ports.get(&attachment.pod).filter(|it| it.ports().any(|port| port == attachment.wiring.port))
    }

    /// Whether this node is nested. The controller decides that, so that a node's own kuryr.conf does not have to say
    /// it.
    pub fn is_nested(&self) -> bool {
        self.own_node().is_some_and(|node| node.spec.nesting.is_some())
    }

    /// Waits until Open vSwitch's database is connected, or until the node turns out to be nested and needs none.
    pub async fn wait_for_ovsdb(&self) {
        let mut changes = self.nodes.changes().boxed();
        tokio::select! {
            () = self.ovsdb.until(|_| Some(())) => {}
            () = async { while !self.is_nested() { changes.next().await; } } => {}
        }
    }

    pub fn missing_bridge(&self) -> Option<String> {
        let problem = self.ovsdb.read(|switch| switch.pod_bridge(&self.settings.bridge).err())?;
        problem.filter(|_| !self.is_nested()).map(|problem| problem.to_string())
    }

    /// Returns why no ADD can succeed at the moment, if that is so.
    pub fn not_ready_reason(&self) -> Option<String> {
        if self.ovsdb.read(|_| ()).is_none() && !self.is_nested() {
            Some(NO_OVSDB.into())
        } else if !self.ports.has_synced() {
            Some("kuryr-daemon has not been able to list KuryrPorts. See `systemctl status kuryr-daemon`".into())
        } else {
            self.missing_bridge()
        }
    }
}
