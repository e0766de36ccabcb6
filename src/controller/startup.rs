//! Waits for Kubernetes and OpenStack, and builds what the reconcilers share.

use std::sync::Arc;

use super::reloadable::Reloadable;
use crate::api::mark::ClusterId;
use crate::clients::kubernetes;
use crate::clients::kubernetes::{Cluster, Events, manifests};
use crate::clients::openstack::{Barbican, Neutron, Octavia};
use crate::config::{ControllerSettings, Problem};
use crate::framework::caches::Caches;
use crate::framework::clients::Clients;
use crate::framework::shards::Shards;
use crate::framework::wakeups::Wakeups;
use crate::runtime::{Backoff, Health, Service as _};
use crate::shared::context::Context;
use crate::shared::topology::controller::Topology;

/// Retries for as long as Kubernetes or OpenStack is down. It fails only if the configuration does not fit them.
pub async fn build_context(
    settings: ControllerSettings,
    reloadable: &Reloadable,
    health: &Health,
) -> Result<Context, Problem> {
    let settings = Arc::new(settings);
    let session = &reloadable.session;
    let (topology, cluster_id) = tokio::try_join!(
        Topology::discover(session, &reloadable.cluster, &settings, health),
        prepare_cluster(&reloadable.cluster, &settings, health),
    )?;
    let clients = Clients {
        cluster_id,
        kubernetes: reloadable.cluster.clone(),
        events: Events::new(settings.kubernetes.use_events, ControllerSettings::NAME, None),
        neutron: Neutron::new(session.clone()),
        octavia: Octavia::new(session.clone()),
        barbican: Barbican::new(session.clone()),
    };
    Ok(Context {
        settings,
        pool_settings: reloadable.pools.subscribe(),
        clients,
        caches: Caches::new(),
        wakeups: Wakeups::default(),
        shards: Shards::new(session.clone()),
        topology,
    })
}

/// Installs our CustomResourceDefinitions, and returns the cluster's id.
async fn prepare_cluster(
    cluster: &Cluster,
    settings: &ControllerSettings,
    health: &Health,
) -> Result<ClusterId, Problem> {
    const SUBJECT: &str = "The Kubernetes API";
    let attempt = async || {
        let id = cluster.id(settings.cluster_id.as_deref()).await?;
        manifests::install_definitions(cluster, settings.drivers.further.is_some()).await.map(|()| id)
    };
    let mut backoff = Backoff::default();
    loop {
        match attempt().await {
            Ok(id) => {
                health.working(SUBJECT);
                return Ok(id);
            }
            Err(kubernetes::Error::Config(problem)) => return Err(problem),
            Err(error) => health.failing(SUBJECT, error),
        }
        backoff.sleep().await;
    }
}
