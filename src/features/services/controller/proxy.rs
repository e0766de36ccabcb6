//! Tells the daemons what they need to know to serve Services: the cluster's settings in the KuryrCluster, and the
//! facts about each node in its KuryrNode. None of this waits for Octavia.

use std::convert::Infallible;
use std::net::IpAddr;
use std::time::Duration;

use futures::{StreamExt, stream};
use ipnet::IpNet;
use kube::api::{ObjectMeta, Patch};
use serde_json::json;
use tokio::time::{Instant, sleep};

use super::admission::await_service_ranges;
use crate::api::ObjectKey;
use crate::api::kuryr_cluster::{AddressGrants, KuryrCluster, KuryrClusterSpec, LoadBalancerUse};
use crate::api::kuryr_node::{HostSpec, KuryrNode};
use crate::clients::kubernetes::Error;
use crate::features::services::plan::proxy::hosts::{Inputs, host_specs};
use crate::framework::caches::Caches;
use crate::runtime::{Backoff, Health};
use crate::shared::context::Context;

const SUBJECT: &str = "Telling the nodes how to serve Services";
const OLD_DEFINITION: &str = "the definition of KuryrNode lacks `spec.host`. Apply `kuryrctl manifests`";
/// Lets a burst of changes be handled in one pass.
const DEBOUNCE: Duration = Duration::from_millis(100);
const MAX_CONCURRENT_NODES: usize = 4;

pub async fn run_publisher(context: &Context) -> Infallible {
    let caches = &context.caches;
    // Failures are logged but do not affect `/ready`, because pods start without this.
    let log = Health::default();
    let service_ranges = await_service_ranges(context).await;
    tokio::join!(
        caches.services.wait_until_synced(),
        caches.endpoint_slices.wait_until_synced(),
        caches.kuryr_clusters.wait_until_synced()
    );
    let mut changes = stream::select_all([
        caches.nodes.changes().boxed(),
        caches.kuryr_nodes.changes().boxed(),
        caches.pods.changes().boxed(),
        caches.services.changes().boxed(),
        caches.endpoint_slices.changes().boxed(),
        caches.kuryr_clusters.changes().boxed(),
        caches.kuryr_load_balancers.changes().boxed(),
        caches.kuryr_ingresses.changes().boxed(),
    ])
    .ready_chunks(16);
    let mut backoff = Backoff::default();
    loop {
        let began = Instant::now();
        let hosts = outdated_hosts(context);
        let cluster = cluster_spec(context, &service_ranges);
        // Planning goes through every pod and endpoint, so it is given at most a fiftieth of the time.
        let pause = DEBOUNCE.max(began.elapsed() * 50);
        // The KuryrCluster comes last, because the daemons rely on the KuryrNodes as soon as it exists.
        let outcome = async {
            write_hosts(context, hosts).await?;
            write_cluster(context, cluster).await
        }
        .await;
        log.note(SUBJECT, outcome.as_ref().err());
        if outcome.is_err() {
            backoff.sleep().await;
            continue;
        }
        backoff = Backoff::default();
        sleep(pause).await;
        changes.next().await;
    }
}

fn outdated_hosts(Context { caches, settings, topology, .. }: &Context) -> Vec<(ObjectKey, HostSpec)> {
    let mut specs = host_specs(&Inputs {
        nodes: &caches.nodes.all(),
        hosts: &caches.hosts(),
        pods: &caches.pods.all(),
        services: &caches.services.all(),
        slices: &caches.endpoint_slices.all(),
        pod_ranges: &topology.defaults().pod_ranges(),
        extra_ports: &settings.services.extra_host_ports,
    });
    let outdated = caches.kuryr_nodes.all().into_iter().filter_map(|node| {
        let spec = specs.remove(node.name()).filter(|spec| node.spec.host.as_ref() != Some(spec))?;
        Some((ObjectKey::of(&node.metadata), spec))
    });
    outdated.collect()
}

/// Carries on after a failure, and returns the first error.
async fn write_hosts(
    Context { caches, clients, .. }: &Context,
    hosts: Vec<(ObjectKey, HostSpec)>,
) -> Result<(), Error> {
    let write = async |(key, host): (ObjectKey, HostSpec)| {
        match clients.kubernetes.patch::<KuryrNode>(&key, Patch::Merge(json!({"spec": {"host": host}}))).await {
            Err(Error::NotFound(_)) => {}
            Ok(written) if written.spec.host.is_none() => {
                return Err(Error::Refused { code: 422, message: OLD_DEFINITION.into() });
            }
            written => caches.kuryr_nodes.catch_up_with(&written?).await,
        }
        Ok(())
    };
    let outcomes: Vec<_> = stream::iter(hosts).map(write).buffer_unordered(MAX_CONCURRENT_NODES).collect().await;
    outcomes.into_iter().collect()
}

fn cluster_spec(Context { caches, settings, topology, .. }: &Context, service_ranges: &[IpNet]) -> KuryrClusterSpec {
    let has_octavia = caches.kuryr_load_balancers.all().iter().any(|it| it.load_balancer_id().is_some());
    KuryrClusterSpec {
        socket_hooks: settings.services.socket_hooks,
        prefer_kube_proxy: settings.services.kube_proxy == Some(true),
        load_balancers: if settings.services.enabled && has_octavia {
            settings.services.load_balancer_use()
        } else {
            LoadBalancerUse::None
        },
        ranges: [&topology.defaults().pod_ranges()[..], service_ranges].concat(),
        floating_ips: floating_ips(caches).map(|(address, namespace)| (address.to_string(), namespace)).collect(),
        grants: AddressGrants {
            node_addresses: settings.grants.node_addresses.items.clone(),
            floating_ips: settings.grants.floating_ips.items.clone(),
        },
    }
}

/// Returns each floating IP that the cluster uses, with its namespace. That of an IngressClass has none.
pub(super) fn floating_ips(caches: &Caches) -> impl Iterator<Item = (IpAddr, String)> {
    let balancers = caches.kuryr_load_balancers.all().into_iter();
    let ports = caches.kuryr_ports.all().into_iter();
    let classes = caches.kuryr_ingresses.all().into_iter();
    let of_services = balancers.filter_map(|it| Some((it.own_floating_ip()?.ip_addr, it.key().namespace)));
    let of_pods = ports.filter_map(|it| Some((it.pod_options().floating_ip.as_ref()?.address, it.key().namespace)));
    of_services
        .chain(of_pods)
        .chain(classes.filter_map(|it| Some((it.status.public_ip.as_ref()?.ip_addr, String::new()))))
}

async fn write_cluster(Context { caches, clients, .. }: &Context, spec: KuryrClusterSpec) -> Result<(), Error> {
    let key = KuryrCluster::key();
    let written = match caches.kuryr_clusters.get(&key) {
        Some(stored) if stored.spec == spec => return Ok(()),
        // A merge would keep the floating IPs that are gone.
        Some(_) => clients.kubernetes.json_patch(&key, json!([{"op": "add", "path": "/spec", "value": spec}])).await?,
        None => {
            let metadata = ObjectMeta { name: Some(key.name), ..ObjectMeta::default() };
            clients.kubernetes.create(&KuryrCluster { metadata, spec }).await?
        }
    };
    caches.kuryr_clusters.catch_up_with(&written).await;
    Ok(())
}
