//! The errors that can occur with a namespace's network, and the reasons and remedies in their Events.

use super::tear_down::ForeignPort;
use crate::clients::openstack;
use crate::framework::error::{Cause, ReconcileError, diagnose_neutron};

pub type NetworkError = ReconcileError<ForeignPort>;

impl Cause for ForeignPort {
    fn reason(&self) -> &'static str {
        "NetworkInUse"
    }

    fn diagnose(error: &openstack::Error) -> (&'static str, String) {
        match error.refusal().map_or("", |refusal| &refusal.kind) {
            "SubnetAllocationError" | "SubnetPoolQuotaExceeded" => (
                "SubnetPoolFull",
                "Add a prefix to pod_subnet_pool with `openstack subnet pool set --pool-prefix`.".into(),
            ),
            "NoNetworkAvailable" => {
                ("NeutronRefused", "Widen the range of tenant segments in Neutron's ML2 settings.".into())
            }
            _ => diagnose_neutron(error),
        }
    }
}
