//! Finds the networks that somebody has changed, and those of ours that no record leads to.

use std::collections::{HashMap, HashSet};
use std::convert::Infallible;
use std::time::Duration;

use tokio::time::{sleep, timeout};
use tracing::warn;

use super::{Networks, Setback};
use crate::model::kuryr_network::KuryrNetwork;
use crate::model::namespace::Namespace;
use crate::model::neutron::{Network, Port};
use crate::model::pod_network::PodNetwork;
use crate::plan::networks::{Tenant, namespace_of, tenant};
use crate::plan::projects::Asset;

const DELETIONS_PER_SWEEP: usize = 10;
const SOON: Duration = Duration::from_secs(5);

impl Networks<'_> {
    pub async fn tend(&self) -> Infallible {
        let interval = self.context.settings.services.balancers.drift_interval;
        let mut is_due = self.context.settings.pods.per_namespace;
        loop {
            let is_done = !is_due
                || self
                    .sweep()
                    .await
                    .inspect_err(|it| warn!("Namespaces' networks were not checked. {it}"))
                    .unwrap_or(true);
            sleep(SOON).await;
            let is_asked = !is_done || timeout(interval, self.sweep_now.notified()).await.is_ok();
            is_due = is_asked || self.context.settings.pods.per_namespace;
        }
    }

    /// False if a network is to go and cannot yet.
    async fn sweep(&self) -> Result<bool, Setback> {
        let (context, project) = (self.context, self.context.project_filter(Asset::Network));
        // From before the lists, so that whatever a record names is older than they are.
        let records = context.networks.all();
        let found: Vec<Network> =
            context.neutron.list(project.as_deref().map(|id| ("project_id", id)).as_slice()).await?;
        if let Some(site) = &context.topology.site().namespaces {
            let interfaces: Vec<Port> = context.neutron.list(&[("device_id", site.router.as_str())]).await?;
            let routed: HashSet<_> =
                interfaces.iter().flat_map(|port| &port.fixed_ips).map(|ip| &ip.subnet_id).collect();
            let networks = records.iter().flat_map(|record| &record.status.network);
            let is_unsound = |it: &&PodNetwork| {
                it.subnets.len() < site.pools.len() || it.subnets.iter().any(|subnet| !routed.contains(&subnet.id))
            };
            networks.filter(is_unsound).for_each(|network| self.doubt(&network.id));
        }
        let mut strays: Vec<_> = found.iter().filter(|it| namespace_of(it, &context.cluster_id).is_some()).collect();
        strays.retain(|network| context.networks.in_group(network.identity.id.as_str()).is_empty());
        if strays.is_empty() {
            return Ok(true);
        }
        // The caches may lag. A record is written before its network is made, so lists after Neutron's have it.
        let (records, namespaces) =
            tokio::try_join!(context.cluster.list::<KuryrNetwork>(), context.cluster.list::<Namespace>())?;
        let names: HashMap<_, _> = namespaces.iter().map(|namespace| (namespace.uid(), namespace)).collect();
        let mut is_done = true;
        for network in strays.into_iter().take(DELETIONS_PER_SWEEP) {
            let (id, owner) = (&network.identity.id, namespace_of(network, &context.cluster_id).unwrap_or_default());
            let namespace = names.get(owner.as_str());
            let record = namespace.and_then(|it| records.iter().find(|record| record.namespace() == it.name()));
            let is_wanted = match (namespace, record) {
                (_, Some(record)) => record.status.net_id.as_ref().is_none_or(|recorded| recorded == id),
                // Its pods may run on it yet, and the next one takes it up again.
                (Some(namespace), None) => !namespace.is_terminating(),
                (None, None) => false,
            };
            if !is_wanted {
                let ports = self.ports_on(id).await?;
                // An active port is plugged into something: a sandbox that is still ending, or a pod of a cloned cluster.
                let is_in_use =
                    ports.iter().any(|port| port.is_active() && tenant(port, &context.cluster_id) == Tenant::Ours);
                if is_in_use || self.has_pools(id) {
                    is_done = false;
                } else if let Err(setback) = self.tear_down(id, ports).await {
                    warn!("Network {id} belongs to no namespace, and is not deleted yet. {setback}");
                }
            }
        }
        Ok(is_done)
    }
}
