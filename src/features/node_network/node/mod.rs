//! Connects the node to the pod network, and maintains its firewall and its pods' routes to kube-proxy.
//!
//! `link` sets up the interface and its routes.

mod link;

use std::collections::HashSet;
use std::convert::Infallible;
use std::time::Duration;

use crate::api::Object;
use futures::{StreamExt, stream};
use serde_json::json;
use tokio::time::{Instant, sleep, timeout};
use tracing::{debug, info, warn};

use super::plan::{BRIDGE_LINK, LINK, firewall, routes, switch_port};
use crate::api::attachment::{Attachment, AttachmentKey};
use crate::api::kuryr_node::{KuryrNode, NodeInterface, NodeInterfaceKind, NodeInterfaceReport};
use crate::api::plug::Devices;
use crate::api::vif::Route;
use crate::api::wiring::mtu;
use crate::cni;
use crate::datapath::nft::ManagedTable;
use crate::datapath::ovsdb::{Device, Switch};
use crate::datapath::{Error, exists, hybrid, sandbox, veth};
use crate::runtime::changes;
use crate::shared::node::NodeContext;
use crate::shared::node::kube_proxy::KubeProxy;

/// A pass runs at least this often, because nothing notifies us when a firewall manager flushes our table.
const POLL_INTERVAL: Duration = Duration::from_secs(4);
/// The link is set up again this often, because we are not notified when somebody removes an address or a route.
const LINK_RESYNC_INTERVAL: Duration = Duration::from_secs(30);
/// How long the first pass waits for the table of NodePorts, which a node that lacks its Services cannot write.
const NODE_PORTS_TIMEOUT: Duration = Duration::from_secs(10);
/// Lets a burst of changes be handled in one pass.
const DEBOUNCE: Duration = Duration::from_millis(100);

/// What earlier passes have applied to the node, so that the next pass need not repeat it.
struct AppliedState {
    link: Option<(NodeInterface, Instant)>,
    firewall: ManagedTable,
    /// The Service routes that every pod has, except for the pods in `unrouted`.
    pod_routes: Option<Vec<Route>>,
    unrouted: HashSet<AttachmentKey>,
}

pub struct NodeInterfaceAgent<'a> {
    pub context: &'a NodeContext,
}

impl NodeInterfaceAgent<'_> {
    pub async fn run(&self) -> Infallible {
        self.context.nodes.wait_until_synced().await;
        // Release 11.0.0 kept the NodePorts in our table, so they must be in their own before ours is rewritten.
        let _ = timeout(NODE_PORTS_TIMEOUT, self.context.node_ports_written.notified()).await;
        let mut changes =
            stream::select(self.context.nodes.changes(), changes(self.context.kube_proxy.subscribe())).boxed();
        let mut state = AppliedState::default();
        loop {
            tokio::select! {
                _ = timeout(POLL_INTERVAL, changes.next()) => {}
                () = self.context.pod_routes_outdated.notified() => state.pod_routes = None,
            }
            sleep(DEBOUNCE).await;
            // Pods can reach the node even while Open vSwitch's database is down, so the table is repaired then too.
            while timeout(DEBOUNCE, self.context.wait_for_ovsdb()).await.is_err() {
                if let Err(error) = state.firewall.apply().await {
                    debug!("The node's table is not repaired yet. {error}");
                }
                let _ = timeout(POLL_INTERVAL, self.context.wait_for_ovsdb()).await;
            }
            let Some(node) = self.context.own_node() else { continue };
            let mut report = NodeInterfaceReport { error: None, ..node.status.node_interface.clone() };
            if let Some(kube_proxy) = node.spec.node_interface.as_ref().and(*self.context.kube_proxy.borrow()) {
                report.kube_proxy = kube_proxy != KubeProxy::Absent;
            }
            let outcome = match &node.spec.node_interface {
                Some(wanted) if wanted.kind == NodeInterfaceKind::Parent => {
                    self.connect_nested(wanted, &mut state, &mut report).await
                }
                Some(wanted) => self.connect(wanted, &mut state, &mut report).await,
                None if node.spec.disconnected => self.disconnect(&mut state, &mut report).await,
                None => continue,
            };
            if let Err(error) = outcome {
                let message = format!("The node is not on the pod network as it should be. {error}.");
                self.context.events.warn(node.reference(), "NodeNotConnected", message, None);
                report.error = Some(error.to_string());
                state.link = None;
            }
            self.route_pods(&mut state).await;
            self.report_node_interface(&node, report).await;
        }
    }

    async fn connect(
        &self,
        wanted: &NodeInterface,
        state: &mut AppliedState,
        report: &mut NodeInterfaceReport,
    ) -> Result<(), Error> {
        let bridge_port = switch_port(wanted);
        let row = |switch: &Switch| switch.interface_named(&bridge_port.name).and_then(|(_, row)| row.port.clone());
        let is_plugged = self.context.ovsdb.read(row).is_none_or(|port| port.as_deref() == Some(wanted.port.as_str()))
            && exists(LINK);
        if !is_plugged {
            report.port = None;
            link::check_routes(wanted.clone()).await?;
        }
        // The firewall is set before the link exists, so that the node is never open to the pods.
        state.firewall.set(firewall::table(wanted));
        state.firewall.apply().await?;
        if !is_plugged {
            self.remove_link().await?;
            // The port on the bridge survives a reboot, although the link does not.
            self.context.ovsdb.unplug(&bridge_port.name).await?;
        }
        if !is_plugged || state.is_link_due(wanted) {
            let mtu = mtu(wanted.mtu, self.context.settings.mtu_limit);
            let software_checksums = self.context.needs_software_checksums(&wanted.bridge);
            link::set_up(wanted.clone(), mtu, software_checksums).await?;
            if wanted.kind == NodeInterfaceKind::Hybrid {
                hybrid::bridge(Devices::of(&wanted.port), mtu, software_checksums).await?;
            }
            state.link = Some((wanted.clone(), Instant::now()));
        }
        if !is_plugged {
            let label = ("kuryr-node", &*self.context.settings.node_name.value);
            self.context.ovsdb.plug(&bridge_port, Device::Link, &wanted.port, wanted.mac, label).await?;
            info!(port = %wanted.port, "The node is on the pod network as {LINK}, with port {}", wanted.port);
        }
        // If the port is not bound, reporting no port makes the controller check Neutron at once, and move the relays
        // to other nodes.
        self.context.ovsdb.await_binding(&bridge_port.name, &wanted.port).await.inspect_err(|_| report.port = None)?;
        report.port = Some(wanted.port.to_string());
        Ok(())
    }

    async fn connect_nested(
        &self,
        wanted: &NodeInterface,
        state: &mut AppliedState,
        report: &mut NodeInterfaceReport,
    ) -> Result<(), Error> {
        let parent = self.context.parent_link().await?;
        if exists(LINK) {
            self.remove_link().await?;
        }
        state.firewall.set(firewall::nested_table(wanted, parent.index()));
        state.firewall.apply().await?;
        if state.is_link_due(wanted) {
            link::set_up_nested(wanted.clone(), parent).await?;
            state.link = Some((wanted.clone(), Instant::now()));
        }
        report.port = Some(wanted.port.to_string());
        Ok(())
    }

    /// Removes the node's link, whichever kind it is and whichever Neutron port it belongs to.
    async fn remove_link(&self) -> Result<(), Error> {
        if !self.context.is_nested() || self.context.ovsdb.read(|_| ()).is_some() {
            self.context.ovsdb.unplug(BRIDGE_LINK).await?;
        }
        if let Some(tap) = link::current_veth_peer().await?.filter(|name| name.starts_with("tap")) {
            veth::delete(tap.clone()).await?;
            self.context.ovsdb.unplug(&Devices::from_device_name(&tap).switch_end).await?;
            hybrid::delete(Devices::from_device_name(&tap)).await?;
        }
        link::remove().await
    }

    async fn disconnect(&self, state: &mut AppliedState, report: &mut NodeInterfaceReport) -> Result<(), Error> {
        if *report != NodeInterfaceReport::default() || state.firewall.is_set() || exists(LINK) {
            self.remove_link().await?;
            state.firewall.remove().await?;
            *state = AppliedState::default();
            *report = NodeInterfaceReport::default();
            info!("The node has left the pod network");
        }
        Ok(())
    }

    /// Updates the Service routes of the running pods, because kube-proxy may start after them. A pod whose update
    /// fails is tried again in each pass.
    async fn route_pods(&self, state: &mut AppliedState) {
        let wanted = pod_routes(self.context);
        let failed_before = std::mem::take(&mut state.unrouted);
        let is_change = state.pod_routes.as_ref() != Some(&wanted);
        let is_due = |it: &Attachment| {
            it.complete && it.takes_service_routes() && (is_change || failed_before.contains(&it.key))
        };
        for attachment in self.context.attachments.all().into_iter().filter(is_due) {
            if let Err(error) = self.route_pod(&attachment, &wanted).await
                && self.context.is_alive(&attachment)
            {
                let object = &attachment.pod;
                if !failed_before.contains(&attachment.key) {
                    warn!(%object, "Pod {object} has outdated routes to Services, until a later attempt succeeds. {error}.");
                }
                state.unrouted.insert(attachment.key);
            }
        }
        state.pod_routes = Some(wanted);
    }

    async fn route_pod(&self, attachment: &Attachment, routes: &[Route]) -> Result<(), cni::Error> {
        let netns = self.context.open_netns(&attachment.netns)?;
        Ok(sandbox::set_service_routes(netns, attachment.key.interface.clone(), routes.to_vec()).await?)
    }

    async fn report_node_interface(&self, node: &KuryrNode, report: NodeInterfaceReport) {
        if report != node.status.node_interface {
            match self.context.cluster.set_status(&self.context.node_key(), json!({"uplink": report})).await {
                Ok(written) => self.context.nodes.catch_up_with(&written).await,
                Err(error) => debug!("The state of the node's port is not reported yet. {error}"),
            }
        }
    }
}

impl Default for AppliedState {
    fn default() -> Self {
        Self { link: None, firewall: ManagedTable::new(firewall::TABLE), pod_routes: None, unrouted: HashSet::new() }
    }
}

impl AppliedState {
    fn is_link_due(&self, wanted: &NodeInterface) -> bool {
        self.link.as_ref().is_none_or(|(set_up, at)| set_up != wanted || at.elapsed() > LINK_RESYNC_INTERVAL)
    }
}

/// Returns the Service routes that the node's pods should have now.
pub fn pod_routes(context: &NodeContext) -> Vec<Route> {
    routes::of_pods(context.own_node().as_ref().and_then(|node| node.spec.node_interface.as_ref()))
}
