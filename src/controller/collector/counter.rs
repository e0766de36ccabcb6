//! Counts, in Kubernetes and in OpenStack, whenever the cluster gains or loses something that a restore must not cost.

use std::collections::BTreeSet;
use std::convert::Infallible;

use futures::{StreamExt, stream};
use serde_json::json;
use tracing::warn;

use crate::controller::Context;
use crate::estate::Error;
use crate::model::kuryr_balancer::PublicIp;
use crate::model::{Id, digest};
use crate::plan::estate::counter::OPENSTACK_IS_AHEAD;
use crate::runtime::{Backoff, Health, await_change};

pub async fn keep_counting(context: &Context) -> Infallible {
    tokio::join!(context.balancer_records.filled(), context.ingress_records.filled());
    let mut changes = stream::select_all([
        context.balancer_records.changes().boxed(),
        context.ingress_records.changes().boxed(),
        context.network_records.changes().boxed(),
        context.port_records.changes().boxed(),
        context.kube_nodes.changes().boxed(),
    ]);
    let (log, mut backoff, mut was_ahead) = (Health::default(), Backoff::default(), false);
    loop {
        let counted = digest_of(context);
        let outcome = count(context, &counted).await;
        log.note("Storing the counter that reveals a restored etcd", outcome.as_ref().err());
        let Ok(is_ahead) = outcome else {
            backoff.sleep().await;
            continue;
        };
        if is_ahead && !was_ahead {
            warn!("{OPENSTACK_IS_AHEAD}");
            context.orphan_suspected.notify_one();
        }
        (backoff, was_ahead) = (Backoff::default(), is_ahead);
        // With no change, this still puts back a counter that somebody has deleted.
        await_change(&mut changes, context.settings.collector.interval, || digest_of(context) != counted).await;
    }
}

/// Returns whether OpenStack is ahead.
async fn count(context: &Context, digest: &str) -> Result<bool, Error> {
    let estate = context.estate();
    let stored = estate.counters().await?;
    estate.store_counters(&stored, &stored.counters.counting(digest)).await?;
    Ok(stored.counters.is_openstack_ahead())
}

/// An ordinary pod is left out. It has nothing to keep once it is gone, and its start must not cost a call.
fn digest_of(context: &Context) -> String {
    let (services, classes) = (context.balancer_records.all(), context.ingress_records.all());
    let (networks, pods, nodes) = (context.network_records.all(), context.port_records.all(), context.kube_nodes.all());
    let owners = (services.iter().map(|it| &it.metadata))
        .chain(classes.iter().map(|it| &it.metadata))
        .chain(networks.iter().map(|it| &it.metadata))
        .chain(pods.iter().filter(|it| it.status.choices.is_some()).map(|it| &it.metadata))
        .chain(nodes.iter().map(|it| &it.metadata));
    let balancers =
        services.iter().filter_map(|it| it.balancer_id()).chain(classes.iter().flat_map(|it| &it.status.balancer));
    let floating_ips = (services.iter().flat_map(|it| &it.status.public_ip))
        .chain(classes.iter().flat_map(|it| &it.status.public_ip))
        .map(|PublicIp { ip_id, .. }| ip_id);
    let ids = owners.filter_map(|it| it.uid.as_deref()).chain(balancers.chain(floating_ips).map(Id::as_str));
    digest(&json!(BTreeSet::from_iter(ids)))
}
