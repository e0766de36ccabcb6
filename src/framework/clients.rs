//! The controller's clients for Kubernetes and OpenStack.

use crate::api::mark::{ClusterId, Mark, Owner};
use crate::clients::kubernetes::{Cluster, Events};
use crate::clients::openstack::{Barbican, Neutron, Octavia};

pub struct Clients {
    /// The cluster id is part of the mark on everything that we create in OpenStack.
    pub cluster_id: ClusterId,
    pub kubernetes: Cluster,
    pub events: Events,
    pub neutron: Neutron,
    pub octavia: Octavia,
    pub barbican: Barbican,
}

impl Clients {
    pub fn mark(&self, owner: Owner) -> Mark {
        Mark { cluster: self.cluster_id.to_string(), owner }
    }
}
