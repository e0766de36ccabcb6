//! Guesses on which nodes the pods that are about to be created or scheduled will need ports.

use std::collections::BTreeMap;
use std::sync::Arc;

use crate::api::pod::Pod;

/// With up to this many nodes, even a single pod is worth a port on each of them.
const FEW_NODES: usize = 4;

/// Merges the pods that will have the same class, and adds up their numbers. The smallest numbers come first.
pub fn merge_alike(upcoming: impl Iterator<Item = (Arc<Pod>, usize)>) -> Vec<(Arc<Pod>, usize)> {
    let mut merged = BTreeMap::new();
    for (pod, count) in upcoming.filter(|(pod, _)| !pod.spec.host_network) {
        let traits = (pod.namespace(), &*pod.metadata.annotations, &pod.spec.named_ports, &pod.spec.node_name);
        let key = (pod.labels.to_map(), format!("{traits:?}"));
        let (_, total) = merged.entry(key).or_insert((pod, 0usize));
        *total = total.saturating_add(count);
    }
    let mut merged = Vec::from_iter(merged.into_values());
    merged.sort_by_key(|(_, count)| *count);
    merged
}

/// Returns the nodes that should have ports ready for `count` such pods, and how many each. The scheduler spreads pods
/// evenly, but where there are far more nodes than pods, most of the ports would be made in vain.
pub fn expected_nodes<'a>(pod: &Pod, count: usize, schedulable: &'a [String]) -> (&'a [String], usize) {
    let nodes = match schedulable.iter().position(|name| pod.spec.node_name == *name) {
        Some(index) => &schedulable[index..=index],
        None if pod.spec.node_name.is_empty() && schedulable.len() <= FEW_NODES.max(count.saturating_mul(2)) => {
            schedulable
        }
        None => &[],
    };
    (nodes, count.div_ceil(nodes.len().max(1)))
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;
    use crate::testing::from;

    fn pod(app: &str, node: &str) -> Arc<Pod> {
        Arc::new(from(json!({"metadata": {"labels": {"app": app}}, "spec": {"nodeName": node}})))
    }

    #[test]
    fn pods_with_the_same_labels_are_counted_together() {
        let merged = merge_alike([(pod("web", ""), 1), (pod("db", ""), 1), (pod("web", ""), 7)].into_iter());
        assert_eq!(
            Vec::from_iter(merged.iter().map(|(pod, n)| (pod.labels.get("app").unwrap(), *n))),
            [("db", 1), ("web", 8)]
        );
    }

    #[test]
    fn ports_are_made_ahead_only_where_pods_are_likely_to_land() {
        let expected = |node, count, nodes: usize| {
            let names = Vec::from_iter((0..nodes).map(|number| format!("n{number}")));
            let (nodes, each) = expected_nodes(&pod("web", node), count, &names);
            (nodes.len(), each * usize::from(!nodes.is_empty()))
        };
        assert_eq!([expected("", 1, 2), expected("", 25, 2), expected("", 60, 100)], [(2, 1), (2, 13), (100, 1)]);
        assert_eq!([expected("", 3, 100), expected("n7", 3, 100), expected("gone", 3, 2)], [(0, 0), (1, 3), (0, 0)]);
    }
}
