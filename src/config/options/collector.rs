//! `[collector]`: the deletion of orphans, which are OpenStack resources that nothing in Kubernetes accounts for.

use super::{Kind, Opt, option, seconds};

section! {
    "collector";

    /// How often, in seconds, the controller compares this cluster's resources in OpenStack with Kubernetes. A resource
    /// that nothing in Kubernetes accounts for is an orphan.
    INTERVAL = seconds("interval", "600").controller();
    /// How many seconds a resource must have been an orphan before the controller deletes it.
    GRACE_PERIOD = seconds("grace_period", "60").controller();
    /// The largest number of orphans that the controller deletes in one pass. With 0, it deletes none, and you delete
    /// them with `kuryrctl gc`.
    MAX_DELETIONS = option("max_deletions", Kind::Number { min: 0, max: 100_000 }).default("100").controller();
}
