//! Advances the counter that reveals a restored etcd. It is kept in both Kubernetes and OpenStack, and goes up whenever
//! the cluster gains or loses something that must not be deleted as an orphan after a restore.

use std::collections::BTreeSet;
use std::convert::Infallible;

use futures::{StreamExt, stream};
use serde_json::json;
use tracing::warn;

use super::inventory;
use crate::api::kuryr_load_balancer::PublicIp;
use crate::api::{Id, digest};
use crate::gc::inventory::Error;
use crate::runtime::{Backoff, Health, await_change};
use crate::shared::context::Context;
use crate::shared::restore_counter::plan::OPENSTACK_IS_AHEAD;

pub async fn run_counter(context: &Context) -> Infallible {
    tokio::join!(
        context.caches.kuryr_load_balancers.wait_until_synced(),
        context.caches.kuryr_ingresses.wait_until_synced()
    );
    let mut changes = stream::select_all([
        context.caches.kuryr_load_balancers.changes().boxed(),
        context.caches.kuryr_ingresses.changes().boxed(),
        context.caches.kuryr_networks.changes().boxed(),
        context.caches.kuryr_ports.changes().boxed(),
        context.caches.nodes.changes().boxed(),
    ]);
    let log = Health::default();
    let mut backoff = Backoff::default();
    let mut was_ahead = false;
    loop {
        let counted = digest_of(context);
        let outcome = update_counters(context, &counted).await;
        log.note("Saving the restore counter", outcome.as_ref().err());
        let Ok(is_ahead) = outcome else {
            backoff.sleep().await;
            continue;
        };
        if is_ahead && !was_ahead {
            warn!("{OPENSTACK_IS_AHEAD}");
            context.wakeups.orphan_suspected.notify_one();
        }
        backoff = Backoff::default();
        was_ahead = is_ahead;
        // This also wakes at intervals without a change, so that a counter that somebody has deleted is put back.
        await_change(&mut changes, context.settings.collector.interval, || digest_of(context) != counted).await;
    }
}

/// Updates both counters for this digest. Returns whether OpenStack's counter is ahead of the one in Kubernetes.
async fn update_counters(context: &Context, digest: &str) -> Result<bool, Error> {
    let inventory = inventory(context);
    let stored = inventory.counters().await?;
    inventory.store_counters(&stored, &stored.counters.advanced(digest)).await?;
    Ok(stored.counters.is_openstack_ahead())
}

/// Returns a digest of the objects and resources that the counter tracks. A pod without options is left out, because
/// nothing of it must be kept once it is gone, and its start must not cost an extra call.
fn digest_of(context: &Context) -> String {
    let services = context.caches.kuryr_load_balancers.all();
    let classes = context.caches.kuryr_ingresses.all();
    let networks = context.caches.kuryr_networks.all();
    let pods = context.caches.kuryr_ports.all();
    let nodes = context.caches.nodes.all();
    let owners = (services.iter().map(|it| &it.metadata))
        .chain(classes.iter().map(|it| &it.metadata))
        .chain(networks.iter().map(|it| &it.metadata))
        .chain(nodes.iter().map(|it| &it.metadata));
    let with_options = pods.iter().filter(|it| it.status.pod_options.is_some()).map(|it| it.metadata.uid());
    let load_balancers =
        services.iter().filter_map(|it| it.load_balancer_id()).chain(classes.iter().flat_map(|it| &it.status.balancer));
    let floating_ips = (services.iter().flat_map(|it| &it.status.public_ip))
        .chain(classes.iter().flat_map(|it| &it.status.public_ip))
        .map(|PublicIp { ip_id, .. }| ip_id);
    let ids = owners
        .filter_map(|it| it.uid.as_deref())
        .chain(with_options)
        .chain(load_balancers.chain(floating_ips).map(Id::as_str));
    digest(&json!(BTreeSet::from_iter(ids)))
}
