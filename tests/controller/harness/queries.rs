//! What a test asks about the whole cluster.

use std::collections::{BTreeMap, BTreeSet};

use super::{Json, Value, World};

impl World {
    pub fn cluster_id(&self) -> String {
        self.kube.get("namespaces", "kube-system").unwrap().uid().into()
    }

    /// The description that marks a resource as this cluster's. `owner` is like `pod=UID` or `pool=NAME`.
    pub fn description_for(&self, owner: &str) -> String {
        format!("kuryr cluster={} {owner}", self.cluster_id())
    }

    /// The ports of pods and pools, whichever cluster they belong to. Subports are not among them.
    pub fn pod_ports(&self) -> Vec<Value> {
        self.cloud.list("ports?device_owner=compute:kuryr")
    }

    /// The KuryrPortPool of a node that has exactly one.
    #[track_caller]
    pub fn pool(&self, node: &str) -> Value {
        let mut pools = self.kube.list("kuryrportpools");
        pools.retain(|pool| pool["spec"]["nodeName"] == node);
        assert_eq!(pools.len(), 1, "node {node} should have one pool");
        pools.remove(0)
    }

    /// The ids of the ports that the pools list, whether they are idle or in use.
    pub fn pooled_ports(&self) -> BTreeSet<String> {
        let pools = self.kube.list("kuryrportpools");
        pools.iter().flat_map(|pool| pool["spec"]["ports"].entries()).map(|(port, _)| port.clone()).collect()
    }

    /// Waits until there are this many pools, and each has the idle ports that it wants and none in between.
    #[track_caller]
    pub fn await_full_pools(&self, count: usize) {
        let is_full = |pool: &Value| {
            let number = |field: &str| pool["status"][field].as_u64().unwrap_or(0) as usize;
            let idle = number("ready") + number("unchecked");
            let listed = pool["spec"]["ports"].entries().count();
            number("wanted") > 0 && idle >= number("wanted") && idle + number("inUse") == listed
        };
        self.until(&format!("{count} full pools"), || {
            let pools = self.kube.list("kuryrportpools");
            pools.len() == count && pools.iter().all(is_full)
        });
    }

    /// The security groups that enforce NetworkPolicies, by what follows `group=policy/` in their marks.
    pub fn policy_groups(&self) -> BTreeMap<String, Value> {
        let by_purpose = |group: Value| {
            let purpose = group["description"].text().split_once("group=policy/")?.1.to_owned();
            Some((purpose, group))
        };
        self.cloud.list("security-groups").into_iter().filter_map(by_purpose).collect()
    }
}
