//! `[collector]`: the search for what nothing in Kubernetes accounts for.

use super::{Kind, Opt, option, seconds};

section! {
    "collector";

    /// Seconds between comparisons of all that this cluster has in OpenStack with Kubernetes.
    INTERVAL = seconds("interval", "600").controller();
    /// Seconds for which a resource must have been an orphan before it is deleted.
    GRACE_PERIOD = seconds("grace_period", "60").controller();
    /// The most orphans that one pass deletes. With 0 they are left to `kuryrctl gc`.
    MAX_DELETIONS = option("max_deletions", Kind::Number { min: 0, max: 100_000 }).default("100").controller();
}
