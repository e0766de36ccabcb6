//! Reads, writes and removes the counter that reveals a restored etcd, in both Kubernetes and OpenStack.

use serde_json::json;

use super::{Error, Inventory};
use crate::api::Id;
use crate::api::restore_counter::{ANNOTATION, AddressScope, Counter, CounterLease};
use crate::shared::restore_counter::controller::StoredCounters;
use crate::shared::restore_counter::plan::Counters;

impl Inventory<'_> {
    pub async fn counters(&self) -> Result<StoredCounters, Error> {
        StoredCounters::read(self.cluster, self.cluster_id, self.neutron, self.defaults.project.as_ref()).await
    }

    /// Writes each of the two counters only if it differs from the stored one.
    pub async fn store_counters(&self, stored: &StoredCounters, wanted: &Counters) -> Result<(), Error> {
        if let Some(counter) = wanted.kubernetes.as_ref().filter(|_| wanted.kubernetes != stored.counters.kubernetes) {
            self.store_in_kubernetes(stored.lease.as_ref(), counter).await?;
        }
        if let Some(counter) = wanted.openstack.as_ref().filter(|_| wanted.openstack != stored.counters.openstack) {
            self.store_in_openstack(stored.scopes.last(), counter).await?;
        }
        Ok(())
    }

    async fn store_in_kubernetes(&self, lease: Option<&CounterLease>, counter: &Counter) -> Result<(), Error> {
        let changes = json!({"metadata": {"annotations": {ANNOTATION: counter.to_string()}}});
        match lease {
            Some(lease) => self.cluster.update(lease, changes).await?,
            None => self.cluster.create(&CounterLease::new(counter, self.cluster_id)).await?,
        };
        Ok(())
    }

    async fn store_in_openstack(&self, scope: Option<&Id>, counter: &Counter) -> Result<(), Error> {
        let name = counter.scope_name(self.cluster_id);
        if let Some(id) = scope {
            return Ok(self.neutron.rename_address_scope(id, &name).await?);
        }
        let mut fields = json!({"name": name, "ip_version": 4});
        self.defaults.project.iter().for_each(|id| fields["project_id"] = json!(id));
        self.neutron.create::<AddressScope>(fields).await?;
        Ok(())
    }

    /// Copies OpenStack's counter to Kubernetes if it is ahead. This is called when an operator has confirmed that the
    /// resources which Kubernetes does not know may be deleted.
    pub async fn catch_up_with_openstack(&self) -> Result<(), Error> {
        let stored = self.counters().await?;
        match stored.counters.openstack.as_ref().filter(|_| stored.counters.is_openstack_ahead()) {
            Some(counter) => self.store_in_kubernetes(stored.lease.as_ref(), counter).await,
            None => Ok(()),
        }
    }

    /// OpenStack's counter is removed first, so that a failure in between does not look like a restore.
    pub async fn remove_counters(&self) -> Result<(), Error> {
        let StoredCounters { lease, scopes, .. } = self.counters().await?;
        for id in &scopes {
            self.neutron.delete::<AddressScope>(id).await?;
        }
        if let Some(lease) = &lease {
            self.cluster.delete(lease).await?;
        }
        Ok(())
    }
}
