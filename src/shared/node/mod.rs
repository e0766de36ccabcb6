//! What the features' node halves share: the node's caches, its Open vSwitch database, and its record of what is plugged.

mod plugs;
pub mod record;

use std::sync::Arc;

use futures::StreamExt;
use tokio::sync::Notify;

use self::record::Record;
use crate::api::ObjectKey;
use crate::api::attachment::{Attachment, AttachmentKey, Slot};
use crate::api::kuryr_load_balancer::KuryrLoadBalancer;
use crate::api::kuryr_node::KuryrNode;
use crate::api::kuryr_port::KuryrPort;
use crate::api::kuryr_port_pool::KuryrPortPool;
use crate::clients::kubernetes::{Cache, Cluster, Events};
use crate::config::DaemonSettings;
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
    /// This node's alone.
    pub nodes: Cache<KuryrNode>,
    /// Those that nodes have work for.
    pub balancers: Cache<KuryrLoadBalancer>,
    pub ovsdb: Ovsdb,
    pub attachments: Record<Attachment>,
    pub slots: Record<Slot>,
    /// An ADD or DEL is done with a link, so its pool may have work for it.
    pub link_freed: Notify,
    /// The routes to kube-proxy changed during an ADD.
    pub pod_routes_outdated: Notify,
    /// Whoever needs both takes the sandbox's turn first.
    pub sandbox_locks: KeyedMutex<AttachmentKey>,
    /// By the name of the link's host end.
    pub link_locks: KeyedMutex<String>,
}

impl NodeContext {
    pub fn node_key(&self) -> ObjectKey {
        ObjectKey::cluster_wide(&self.settings.node_name.value)
    }

    pub fn own_node(&self) -> Option<Arc<KuryrNode>> {
        self.nodes.get(&self.node_key())
    }

    /// The controller decides that, so that a node's own kuryr.conf need not say it.
    pub fn is_nested(&self) -> bool {
        self.own_node().is_some_and(|node| node.spec.nesting.is_some())
    }

    /// Waits for the connection to Open vSwitch, on a node that has one.
    pub async fn await_switch(&self) {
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

    /// Why no ADD can succeed now.
    pub fn obstacle(&self) -> Option<String> {
        if self.ovsdb.read(|_| ()).is_none() && !self.is_nested() {
            Some(NO_OVSDB.into())
        } else if !self.ports.is_filled() {
            Some("kuryr-daemon has not been able to list KuryrPorts. See `systemctl status kuryr-daemon`".into())
        } else {
            self.missing_bridge()
        }
    }
}
