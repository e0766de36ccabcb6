//! The StatefulSet controller, with the pod management policy `Parallel` and the update strategy `OnDelete`.

use stand_ins::kubernetes::Kubernetes;

use super::{is_owned_by, owner_reference};
use crate::harness::{Json, json};

pub fn reconcile(kube: &Kubernetes) {
    for set in kube.list("statefulsets") {
        let namespace = set["metadata"]["namespace"].text();
        if set.is_terminating() || kube.get("namespaces", namespace).is_none_or(|it| it.is_terminating()) {
            continue;
        }
        let replicas = set["spec"]["replicas"].as_u64().unwrap_or(1);
        let names = Vec::from_iter((0..replicas).map(|ordinal| format!("{}-{ordinal}", set.name())));
        for pod in kube.list("pods") {
            if is_owned_by(&pod, &set) && !pod.is_terminating() && !names.iter().any(|name| name == pod.name()) {
                kube.delete("pods", &pod.key());
            }
        }
        for name in names.iter().filter(|name| kube.get("pods", &format!("{namespace}/{name}")).is_none()) {
            let mut pod = set["spec"]["template"].clone();
            pod["kind"] = json!("Pod");
            pod["metadata"]["namespace"] = json!(namespace);
            pod["metadata"]["name"] = json!(name);
            pod["metadata"]["labels"]["statefulset.kubernetes.io/pod-name"] = json!(name);
            pod["metadata"]["ownerReferences"] = json!([owner_reference(&set)]);
            kube.create(pod);
        }
    }
}
