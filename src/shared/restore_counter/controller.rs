//! Reads the counter from Kubernetes and from OpenStack.

use super::plan::Counters;
use crate::api::Id;
use crate::api::restore_counter::{AddressScope, CounterLease};
use crate::clients::kubernetes::Cluster;
use crate::clients::openstack::Neutron;
use crate::clients::{kubernetes, openstack};

/// The objects that hold the counter, as they were read.
pub struct StoredCounters {
    pub counters: Counters,
    pub lease: Option<CounterLease>,
    /// The address scopes, with the highest counter last. There are several if the reply to a create call was lost.
    pub scopes: Vec<Id>,
}

impl StoredCounters {
    /// Reads both counters. `project` is the project of the pods.
    pub async fn read<E>(cluster: &Cluster, id: &str, neutron: &Neutron, project: Option<&Id>) -> Result<Self, E>
    where
        E: From<openstack::Error> + From<kubernetes::Error>,
    {
        let filter = project.map(|id| ("project_id", id.as_str()));
        // OpenStack is read first and written last, so a concurrent write cannot make OpenStack seem to be ahead.
        let listed: Vec<AddressScope> = neutron.list_if_supported(filter.as_slice()).await?;
        let lease = cluster.get::<CounterLease>(&CounterLease::key()).await?;
        let mut ours = Vec::from_iter(listed.into_iter().filter_map(|it| Some((it.counter(id)?, it.id))));
        ours.sort_by_key(|(counter, id)| (counter.number, id.clone()));
        let (mut in_openstack, scopes): (Vec<_>, _) = ours.into_iter().unzip();
        let kubernetes = lease.as_ref().and_then(CounterLease::counter);
        Ok(Self { counters: Counters { kubernetes, openstack: in_openstack.pop() }, lease, scopes })
    }
}
