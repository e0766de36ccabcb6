//! Gives an API server that is on no node its way to pods and cluster IPs, for webhooks and aggregated APIs.
//!
//! On such a machine the daemon attaches the socket hooks, and routes the pod network through one of the nodes.

use std::net::IpAddr;
use std::sync::{Arc, Mutex};
use std::time::Duration;

use ipnet::IpNet;
use tokio::net::TcpStream;
use tokio::time::{sleep, timeout};
use tracing::info;

use super::ServiceAgent;
use crate::api::ObjectKey;
use crate::api::kuryr_cluster::KuryrCluster;
use crate::api::kuryr_node::{Node, NodeInterface, NodeInterfaceKind};
use crate::api::service::EndpointSlice;
use crate::clients::kubernetes;
use crate::clients::kubernetes::Cluster;
use crate::datapath::links::Links;
use crate::datapath::netns::on_throwaway_thread;
use crate::datapath::routes::MAIN_TABLE;
use crate::datapath::{Doing, Error, link_with, own_addresses};
use crate::features::node_network::plan::routes::through_node;
use crate::features::services::plan::external_ips::api_servers;
use crate::features::services::plan::proxy::api_server::{Gateway, gateways, is_on_neutron};
use crate::runtime::{Health, lock};
use crate::shared::node::NodeContext;

const CHECK_INTERVAL: Duration = Duration::from_secs(2);
/// This leaves time for one lost SYN to be sent again.
const PROBE_TIMEOUT: Duration = Duration::from_secs(2);

/// Returns the API server's address, if this machine has one and the cluster has no Node called `name`.
pub async fn is_api_server_only(cluster: &Cluster, name: &str) -> Result<Option<IpAddr>, kubernetes::Error> {
    if cluster.get::<Node>(&ObjectKey::cluster_wide(name)).await?.is_some() {
        return Ok(None);
    }
    let own = own_addresses();
    let slices: Vec<EndpointSlice> = cluster.list_where("default", "").await?;
    Ok(api_servers(slices.iter()).into_iter().find(|address| own.contains(address)))
}

/// Runs until the machine has become a node, and then removes its routes, which would conflict with the node's own.
pub async fn serve_api_server(context: Arc<NodeContext>, address: IpAddr, health: &Health) -> Result<(), Error> {
    let agent = ServiceAgent { stand_in: Some(Mutex::default()), ..ServiceAgent::new(context.clone()) };
    let keep_routes = async {
        let mut current = None;
        while !matches!(context.cluster.get::<Node>(&context.node_key()).await, Ok(Some(_))) {
            if agent.caches.nodes.has_synced() {
                health.note("The API server's way to pods", agent.connect(address, &mut current, health).await.err());
            }
            health.note("Serving cluster IPs", agent.report.borrow().as_ref().and_then(|it| it.error.as_ref()));
            sleep(CHECK_INTERVAL).await;
        }
    };
    tokio::select! {
        never = agent.run_watches(health) => match never {},
        never = agent.run_passes() => match never {},
        never = agent.run_udp_reconnects() => match never {},
        () = keep_routes => set_routes(address, None).await,
    }
}

impl ServiceAgent {
    async fn connect(&self, address: IpAddr, current: &mut Option<Gateway>, health: &Health) -> Result<(), Error> {
        let all = self.caches.nodes.all();
        let nodes = Vec::from_iter(all.iter().map(|node| &**node));
        let cluster = self.caches.cluster.get(&KuryrCluster::key()).unwrap_or_default();
        let name = &self.context.settings.node_name.value;
        let summary = format!("The cluster has no node {name}, so only the API server is served");
        if is_on_neutron(address, &nodes, &cluster.spec.ranges) {
            let any = nodes.iter().filter_map(|node| node.spec.node_interface.clone()).min_by_key(|it| it.port.clone());
            self.set_stand_in(any.map(|it| NodeInterface { kind: NodeInterfaceKind::Parent, ..it }));
            health.serving(format!("{summary}. It reaches pods by its own routes"));
            return Ok(());
        }
        let subnet = subnet_of(address).await?;
        for gateway in gateways(&nodes, subnet, current.as_ref().map(|it| it.node.as_str())) {
            if answers(&gateway).await {
                set_routes(address, Some(gateway.clone())).await?;
                if current.as_ref().is_none_or(|it| it.node != gateway.node) {
                    info!("The API server reaches pods through node {}", gateway.node);
                }
                health.serving(format!("{summary}. It reaches pods through node {}", gateway.node));
                self.set_stand_in(Some(gateway.interface.clone()));
                *current = Some(gateway);
                return Ok(());
            }
        }
        health.serving(summary.clone());
        Err(Error(format!(
            "{summary}, and no connected node in {} answers to forward its calls to pods. Start kuryr-daemon on such a \
             node, or make this machine a node",
            subnet.trunc()
        )))
    }

    /// The machine has the same routes as the node that it goes through, and so is planned for as if it had that port.
    fn set_stand_in(&self, interface: Option<NodeInterface>) {
        if let Some(mut stand_in) = self.stand_in.as_ref().map(lock).filter(|it| it.spec.node_interface != interface) {
            Arc::make_mut(&mut stand_in).spec.node_interface = interface;
            self.view_changed();
        }
    }
}

/// A refusal counts as an answer, because the node goes on forwarding while its daemon restarts.
async fn answers(gateway: &Gateway) -> bool {
    match timeout(PROBE_TIMEOUT, TcpStream::connect((gateway.address, gateway.health_port))).await {
        Ok(Err(error)) => error.kind() == std::io::ErrorKind::ConnectionRefused,
        outcome => outcome.is_ok(),
    }
}

fn link_of(address: IpAddr) -> Result<String, Error> {
    link_with(address).ok_or_else(|| {
        Error(format!("This machine no longer has the API server's address {address}. Restart kuryr-daemon"))
    })
}

async fn subnet_of(address: IpAddr) -> Result<IpNet, Error> {
    on_throwaway_thread(async move |thread| {
        let host = Links::open(&thread)?;
        let subnets = host.addresses(&host.require(&link_of(address)?).await?).await.doing("list the addresses")?;
        Ok(subnets
            .into_iter()
            .filter(|it| it.contains(&address))
            .min_by_key(IpNet::prefix_len)
            .unwrap_or(address.into()))
    })
    .await
}

/// The nodes forward only what comes from an API server's address, so that is the routes' source.
async fn set_routes(address: IpAddr, gateway: Option<Gateway>) -> Result<(), Error> {
    on_throwaway_thread(async move |thread| {
        let host = Links::open(&thread)?;
        let link = host.require(&link_of(address)?).await?;
        let existing = host.foreign_routes().await.doing("list the routes")?;
        let routes = gateway.map(|it| through_node(&it.interface, it.address, &existing)).unwrap_or_default();
        host.set_own_routes(&link, MAIN_TABLE, &routes, Some(address)).await.doing("route the pod network")
    })
    .await
}
