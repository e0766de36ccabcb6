//! Maintains the nftables table that forwards NodePorts, external IPs, relays and the calls of load balancers.

use std::collections::BTreeMap;
use std::convert::Infallible;
use std::net::SocketAddr;
use std::sync::Arc;
use std::time::Duration;

use futures::{StreamExt, stream};
use jiff::Timestamp;
use tokio::time::sleep;
use tracing::warn;

use super::ServiceAgent;
use super::replies::PreparedPods;
use crate::api::ObjectKey;
use crate::api::nftables::Table;
use crate::api::service::Protocol;
use crate::datapath::nft::ManagedTable;
use crate::datapath::{Error, netfilter, own_addresses};
use crate::features::services::plan::proxy::forwarding::{
    Forwarding, ServiceForwarding, client_keeping_ports, through_load_balancers,
};
use crate::features::services::plan::proxy::nftables::{TABLE, table};
use crate::features::services::plan::proxy::udp::UdpTargets;
use crate::features::services::plan::proxy::view::ClusterView;
use crate::runtime::changes;
use crate::shared::node::kube_proxy::KubeProxy;

/// Nothing notifies us when a firewall manager flushes our table.
const POLL_INTERVAL: Duration = Duration::from_secs(4);

/// What the table is made from.
pub enum Source {
    /// The node cannot serve Services itself.
    LoadBalancers,
    /// Each Service has its creation time, because the oldest wins a conflict.
    Services(Arc<ClusterView>, BTreeMap<ObjectKey, (Option<Timestamp>, ServiceForwarding)>),
}

struct Applied {
    table: ManagedTable,
    udp: UdpTargets,
    /// The UDP translations that the kernel's tracked connections agree with.
    tracked_udp: UdpTargets,
    has_warned_of_udp: bool,
    is_removed: bool,
}

impl ServiceAgent {
    pub(super) fn set_forwarding(
        &self,
        view: &Arc<ClusterView>,
        planned: Vec<(&ObjectKey, Option<ServiceForwarding>)>,
    ) {
        self.forwarding.send_if_modified(|source| {
            let (mut is_changed, mut services) = match source.take() {
                Some(Source::Services(known, services)) => (!Arc::ptr_eq(&known, view), services),
                _ => (true, BTreeMap::new()),
            };
            for (key, forwarding) in planned {
                let created = || Some(self.caches.services.get(key)?.metadata.creation_timestamp.as_ref()?.0);
                let new = forwarding.map(|forwarding| (created(), forwarding));
                is_changed |= services.remove(key) != new;
                services.extend(new.map(|new| (key.clone(), new)));
            }
            *source = Some(Source::Services(view.clone(), services));
            is_changed
        });
    }

    pub(super) async fn run_forwarding(&self) -> Infallible {
        let context = &self.context;
        let is_fallback =
            move |(): &()| std::future::ready(matches!(*self.forwarding.borrow(), Some(Source::LoadBalancers)));
        let mut changes = stream::select_all([
            changes(self.forwarding.subscribe()).boxed(),
            changes(context.kube_proxy.subscribe()).boxed(),
            context.nodes.changes().boxed(),
            context.load_balancers.changes().filter(is_fallback).boxed(),
        ]);
        let (udp, tracked_udp) = Default::default();
        let mut applied =
            Applied { table: ManagedTable::new(TABLE), udp, tracked_udp, has_warned_of_udp: false, is_removed: false };
        let mut sandboxes = context.sandbox_added.subscribe();
        let mut prepared = PreparedPods::default();
        let mut keeping_clients = Vec::new();
        loop {
            let mut has_changed = tokio::select! {
                _ = changes.next() => true,
                _ = sandboxes.changed() => false,
                () = sleep(POLL_INTERVAL) => false,
            };
            let ready = self.prepare_pods(&mut prepared).await;
            has_changed |= std::mem::replace(&mut keeping_clients, ready) != keeping_clients;
            let spec = context.own_node().map(|node| (node.spec.node_interface.is_some(), node.spec.disconnected));
            let outcome = match spec {
                Some((false, true)) => applied.remove().await,
                Some((true, _)) if has_changed && let Some((table, udp)) = self.wanted_table(&keeping_clients) => {
                    applied.set(table, udp).await
                }
                _ => applied.repair().await,
            };
            if applied.table.is_set() || spec.is_some_and(|(is_connected, _)| !is_connected) {
                context.node_ports_written.notify_one();
            }
            let error = outcome.err().map(|error| format!("The node's NodePorts are out of date. {error}."));
            self.forwarding_error.send_if_modified(|known| std::mem::replace(known, error.clone()) != error);
        }
    }

    async fn prepare_pods(&self, prepared: &mut PreparedPods) -> Vec<(SocketAddr, Protocol)> {
        let (ports, view) = match &*self.forwarding.borrow() {
            Some(Source::Services(view, services)) => {
                (client_keeping_ports(view, services.values().map(|(_, it)| it)), view.clone())
            }
            _ => return Vec::new(),
        };
        let Some(interface) = &view.interface else { return Vec::new() };
        prepared.prepare(&self.context, interface, ports).await
    }

    /// Returns `None` until all that the table depends on is known.
    fn wanted_table(&self, keeping_clients: &[(SocketAddr, Protocol)]) -> Option<(Table, UdpTargets)> {
        // A stopped kube-proxy would never open a new NodePort, so our translations take over from its rules.
        let has_kube_proxy = (*self.context.kube_proxy.borrow())? == KubeProxy::Running;
        let node = self.context.own_node()?;
        let subnets = node.spec.node_interface.as_ref().map_or(&[][..], |interface| &interface.subnets);
        match self.forwarding.borrow().as_ref()? {
            Source::Services(view, services) => {
                let mut services =
                    Vec::from_iter(services.values().filter(|(_, it)| !has_kube_proxy || it.membership.is_some()));
                services.sort_by_key(|(created, _)| *created);
                let off_nodes = view.api_servers.iter().copied().filter(|it| !view.node_addresses.contains(it));
                Some(table(&Forwarding {
                    relays: &view.relays,
                    own_ports: &view.own_ports,
                    subnets,
                    has_kube_proxy,
                    services: services.into_iter().map(|(_, service)| service).collect(),
                    keeping_clients,
                    client_ranges: view.interface.as_ref().map_or(&[], |interface| &interface.client_ranges),
                    api_servers: &Vec::from_iter(off_nodes),
                    ranges: &Vec::from_iter(view.interface.iter().flat_map(|interface| interface.ranges())),
                }))
            }
            Source::LoadBalancers => {
                let mut kuryr_lbs = Some(&self.context.load_balancers).filter(|it| it.has_synced())?.all();
                kuryr_lbs.sort_by_key(|it| (it.metadata.creation_timestamp.clone(), it.key()));
                let specs = Vec::from_iter(kuryr_lbs.iter().filter(|it| !it.is_terminating()).map(|it| &it.spec));
                let (relays, services) = &through_load_balancers(&self.context.settings.node_name.value, &specs);
                Some(table(&Forwarding {
                    relays,
                    own_ports: relays,
                    subnets,
                    has_kube_proxy,
                    services: services.iter().collect(),
                    ..Forwarding::default()
                }))
            }
        }
    }
}

impl Applied {
    async fn set(&mut self, table: Table, udp: UdpTargets) -> Result<(), Error> {
        self.table.set(table);
        self.udp = udp;
        self.is_removed = false;
        self.repair().await
    }

    async fn repair(&mut self) -> Result<(), Error> {
        // Connections that began while the table was damaged may not have been translated.
        if self.table.apply().await? {
            self.tracked_udp = UdpTargets::default();
        }
        self.delete_stale_udp().await;
        Ok(())
    }

    async fn remove(&mut self) -> Result<(), Error> {
        if !self.is_removed {
            self.table.remove().await?;
            self.udp = UdpTargets::default();
            self.is_removed = true;
        }
        self.repair().await
    }

    /// Deletes the tracked UDP connections that a changed translation has made stale. A failure affects few clients, so
    /// it is only logged. The next pass tries again.
    async fn delete_stale_udp(&mut self) {
        if self.udp == self.tracked_udp {
            return;
        }
        let before = self.tracked_udp.clone();
        let now = self.udp.clone();
        let own = own_addresses();
        match netfilter::delete_stale_udp(move |connection| now.makes_stale(&before, connection, &own)).await {
            Ok(()) => {
                self.tracked_udp = self.udp.clone();
                self.has_warned_of_udp = false;
            }
            Err(error) if !std::mem::replace(&mut self.has_warned_of_udp, true) => {
                warn!("UDP clients that keep their source port may get no reply from a NodePort. {error}.");
            }
            Err(_) => {}
        }
    }
}
