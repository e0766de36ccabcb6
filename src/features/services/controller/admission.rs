//! Maintains the ConfigMap that tells the admission policy `kuryr-external-ips` which addresses a Service may name.
//!
//! The policy could read the Nodes directly, but the API server would then evaluate it once for each Node.

use std::collections::BTreeMap;
use std::convert::Infallible;
use std::net::IpAddr;
use std::time::Duration;

use futures::{StreamExt, stream};
use ipnet::IpNet;
use k8s_openapi::api::core::v1::ConfigMap;
use serde_json::json;

use crate::api::ObjectKey;
use crate::clients::kubernetes::accounts::NODES_NAMESPACE;
use crate::clients::openstack::none_if_misconfigured;
use crate::features::services::plan::admission::{config_map_data, may_run_kube_proxy};
use crate::features::services::plan::external_ips::{API_SERVICE, api_servers};
use crate::framework::error::ReconcileError;
use crate::runtime::{Backoff, Health, await_change};
use crate::shared::context::Context;

/// Even if no node changes, we must notice a new API server, and restore the ConfigMap if someone edits or deletes it.
const RESYNC_INTERVAL: Duration = Duration::from_secs(60);
const SUBJECT: &str = "Publishing the cluster's addresses for the admission policy";

pub async fn run_address_publisher(context: &Context) -> Infallible {
    // Failures are logged but do not affect `/ready`, because no pod depends on this.
    let log = Health::default();
    let mut backoff = Backoff::default();
    let service_cidrs = await_service_ranges(context).await;
    let desired_data = |api_servers: &[IpAddr]| {
        let ranges = [&context.topology.defaults().pod_ranges()[..], &service_cidrs].concat();
        let hosts = context.caches.hosts();
        let nodes = context.caches.kuryr_nodes.all();
        let reports = Vec::from_iter(nodes.iter().map(|node| &node.status.node_interface));
        let addresses = hosts.addresses().chain(api_servers.iter().copied());
        config_map_data(addresses, &ranges, &context.settings.grants, may_run_kube_proxy(&reports))
    };
    let mut changes = stream::select(context.caches.nodes.changes(), context.caches.kuryr_nodes.changes()).boxed();
    loop {
        let pass = async {
            context.caches.endpoint_slices.wait_until_synced().await;
            let servers = api_servers(context.caches.endpoint_slices.by_index(API_SERVICE).iter().map(|it| &**it));
            let data = desired_data(&servers);
            write_config_map(context, &data).await.map(|()| (servers, data))
        };
        let outcome = pass.await;
        log.note(SUBJECT, outcome.as_ref().err());
        let Ok((servers, data)) = outcome else {
            backoff.sleep().await;
            continue;
        };
        backoff = Backoff::default();
        await_change(&mut changes, RESYNC_INTERVAL, || desired_data(&servers) != data).await;
    }
}

/// Returns the subnets of cluster IPs. It tries again until OpenStack and Kubernetes have both answered.
pub(super) async fn await_service_ranges(context: &Context) -> Vec<IpNet> {
    let log = Health::default();
    let mut backoff = Backoff::default();
    let fetch = async || {
        let subnets = none_if_misconfigured(context.topology.service_subnets().await)?;
        let published = context.clients.kubernetes.service_ranges().await?;
        Ok::<_, ReconcileError>(subnets.iter().map(|subnet| subnet.cidr).chain(published).collect())
    };
    loop {
        match fetch().await {
            Ok(ranges) => return ranges,
            Err(error) => log.failing("Looking up the subnets of cluster IPs", error),
        }
        backoff.sleep().await;
    }
}

async fn write_config_map(context: &Context, data: &BTreeMap<String, String>) -> Result<(), ReconcileError> {
    let key = ObjectKey { namespace: NODES_NAMESPACE.into(), name: "reserved-addresses".into() };
    let stored = context.clients.kubernetes.get::<ConfigMap>(&key).await?;
    if stored.is_none_or(|stored| stored.data.unwrap_or_default() != *data) {
        context
            .clients
            .kubernetes
            .apply::<ConfigMap>(&key, json!({"metadata": {"name": key.name}, "data": data}))
            .await?;
    }
    Ok(())
}
