//! Checks that each API server can reach pods, as webhooks and aggregated APIs need.

use futures::future::join_all;

use crate::api::findings::Verdict::{Failed, Ok as Passed, Skipped, Warning};
use crate::api::findings::{Finding, HealthResponse};
use crate::api::hosts::Hosts;
use crate::api::kuryr_cluster::KuryrCluster;
use crate::api::kuryr_node::KuryrNode;
use crate::api::service::EndpointSlice;
use crate::cli::probe::Prober;
use crate::clients::kubernetes::Cluster;
use crate::config::DaemonSettings;
use crate::features::services::node::is_api_server_only;
use crate::features::services::plan::external_ips::api_servers;
use crate::features::services::plan::proxy::api_server::is_on_neutron;

/// The default of `[cni_health_server] port`, for when no node has reported its own.
const HEALTH_PORT: u16 = 8090;

pub async fn is_here_without_a_node(settings: &DaemonSettings) -> bool {
    let Ok(cluster) = Cluster::new(&settings.kubernetes).await else { return false };
    matches!(is_api_server_only(&cluster, &settings.node_name.value).await, Ok(Some(_)))
}

/// Returns nothing if no node is on the pod network, because then there is no way to offer.
pub async fn check(cluster: &Cluster, prober: &Prober) -> Vec<Finding> {
    let listed = tokio::try_join!(
        cluster.list_where::<EndpointSlice>("default", ""),
        cluster.list_if_defined::<KuryrNode>(),
        cluster.list_if_defined::<KuryrCluster>()
    );
    let Ok((slices, nodes, clusters)) = listed else { return Vec::new() };
    let connected = Vec::from_iter(nodes.iter().filter(|node| node.spec.node_interface.is_some()));
    let Some(port) = connected.first().map(|node| node.status.host.health_port.unwrap_or(HEALTH_PORT)) else {
        return Vec::new();
    };
    let hosts = Hosts::of_kuryr_nodes(connected.iter().copied());
    let ranges = clusters.first().map_or(&[][..], |it| &it.spec.ranges);
    let finding = async |address| {
        let subject = format!("API server {address}");
        if let Some(node) = hosts.owner_of(address) {
            return Passed.on(subject, format!("it reaches pods as node {node}"));
        }
        match prober.probe(address, port, "ready").await {
            HealthResponse::Healthy(_) => Passed.on(subject, "kuryr-daemon connects it to pods"),
            HealthResponse::Unhealthy(cause) => Failed.on(subject, cause),
            _ if is_on_neutron(address, &connected, ranges) => Passed.on(subject, "it reaches pods through Neutron"),
            HealthResponse::Unknown(why) => Skipped.on(subject, format!("its way to pods is not checked: {why}")),
            HealthResponse::Down => Warning.on(
                subject,
                "It is on no node, so it cannot call webhooks or aggregated APIs in pods. Install kuryr-daemon on its \
                 machine, and run `systemctl enable --now kuryr-daemon` there.",
            ),
        }
    };
    join_all(api_servers(slices.iter()).into_iter().map(finding)).await
}
