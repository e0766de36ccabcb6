//! Compares the counters in Kubernetes and OpenStack, to decide whether Kubernetes knows about everything that this
//! cluster has created in OpenStack.

use crate::api::restore_counter::Counter;

pub const OPENSTACK_IS_AHEAD: &str = "OpenStack's counter for this cluster is ahead of Kubernetes' own: etcd has been \
    restored from a snapshot, or another cluster has the same id. What looks like an orphan may be in use. Give a copy \
    its own [kubernetes] cluster_id. After a restore, look through `kuryrctl gc` and confirm with \
    `kuryrctl gc --delete`.";

#[derive(Clone, Debug, Default, PartialEq)]
pub struct Counters {
    pub kubernetes: Option<Counter>,
    pub openstack: Option<Counter>,
}

impl Counters {
    /// Whether OpenStack has a counter that this etcd never had. Kubernetes is written first, so the cluster's own
    /// updates never cause this.
    pub fn is_openstack_ahead(&self) -> bool {
        self.openstack.as_ref().is_some_and(|theirs| {
            self.kubernetes.as_ref().is_none_or(|ours| ours.number <= theirs.number && ours != theirs)
        })
    }

    /// Returns why the collector must not delete anything, if that is so.
    pub fn reason_not_to_delete(&self) -> Option<&'static str> {
        match self.openstack {
            None => Some("OpenStack has no counter for this cluster yet, so a restored etcd would go unnoticed."),
            Some(_) => self.is_openstack_ahead().then_some(OPENSTACK_IS_AHEAD),
        }
    }

    /// Returns the values that both counters should have, now that the cluster's resources have this `digest`.
    pub fn advanced(&self, digest: &str) -> Self {
        let next = |last: &Option<Counter>| {
            let number = last.as_ref().map_or(1, |it| it.number.saturating_add(u64::from(it.digest != digest)));
            Some(Counter { number, digest: digest.into() })
        };
        if self.is_openstack_ahead() {
            // The counter in Kubernetes stays, because catching up would hide the problem. The one in OpenStack
            // advances. That also stops the collector of another cluster with the same id, which would mistake our
            // resources for orphans.
            Self { kubernetes: self.kubernetes.clone(), openstack: next(&self.openstack) }
        } else {
            Self { kubernetes: next(&self.kubernetes), openstack: next(&self.kubernetes) }
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn after(digests: &[&str], counters: Counters) -> Counters {
        digests.iter().fold(counters, |counters, digest| counters.advanced(digest))
    }

    #[test]
    fn a_cluster_that_counts_alone_may_delete_and_a_restart_changes_nothing() {
        assert!(Counters::default().reason_not_to_delete().is_some());
        let counters = after(&["a", "b"], Counters::default());
        assert_eq!((counters.reason_not_to_delete(), counters.advanced("b")), (None, counters.clone()));
        let crashed = Counters { openstack: counters.openstack.clone(), ..counters.advanced("c") };
        assert_eq!((crashed.reason_not_to_delete(), crashed.advanced("c")), (None, counters.advanced("c")));
    }

    #[test]
    fn a_snapshot_from_one_change_ago_stays_behind_however_much_follows() {
        let snapshot = after(&["a"], Counters::default());
        for kubernetes in [snapshot.kubernetes.clone(), None] {
            let restored = Counters { kubernetes, ..snapshot.advanced("b") };
            for later in [&[][..], &["a"], &["a", "b", "c", "d"]] {
                assert_eq!(after(later, restored.clone()).reason_not_to_delete(), Some(OPENSTACK_IS_AHEAD));
            }
        }
    }

    #[test]
    fn two_clusters_with_one_id_stop_each_other() {
        let common = after(&["a"], Counters::default());
        let first = common.advanced("b");
        let second = Counters { openstack: first.openstack.clone(), ..common.clone() }.advanced("c");
        assert!(second.is_openstack_ahead());
        assert!(Counters { openstack: second.openstack, ..first.clone() }.is_openstack_ahead());
        let overwritten = Counters { openstack: common.advanced("c").openstack, ..first };
        assert!(overwritten.is_openstack_ahead());
    }
}
