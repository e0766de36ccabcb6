//! Decides whether the pod of a sandbox that is waiting in a CNI ADD still needs a network.

use crate::api::pod::Pod;

#[derive(Debug, PartialEq, Eq, thiserror::Error)]
pub enum Abandoned {
    #[error("it has been deleted")]
    Deleted,
    #[error("it has been replaced by another pod of that name")]
    Replaced,
    #[error("it has finished")]
    Finished,
}

/// Returns the pod that the sandbox belongs to, or why it no longer needs a network. `runtime_uid` is `K8S_POD_UID`,
/// which old runtimes do not pass.
pub fn owner<'a>(pod: Option<&'a Pod>, runtime_uid: Option<&str>) -> Result<&'a Pod, Abandoned> {
    match pod {
        None => Err(Abandoned::Deleted),
        Some(pod) if runtime_uid.is_some_and(|uid| uid != pod.uid() && Some(uid) != pod.static_uid()) => {
            Err(Abandoned::Replaced)
        }
        Some(pod) if pod.is_terminating() => Err(Abandoned::Deleted),
        Some(pod) if pod.is_finished() => Err(Abandoned::Finished),
        Some(pod) => Ok(pod),
    }
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;
    use crate::testing::{from, pod};

    #[test]
    fn a_sandbox_belongs_to_the_pod_with_its_uid() {
        let pod = pod("a");
        assert_eq!(owner(Some(&pod), Some("a")), Ok(&pod));
        assert_eq!(owner(Some(&pod), None), Ok(&pod));
        assert_eq!(owner(Some(&pod), Some("predecessor")), Err(Abandoned::Replaced));
        assert_eq!(owner(None, Some("a")), Err(Abandoned::Deleted));
    }

    #[test]
    fn a_static_pods_sandbox_belongs_to_its_mirror() {
        let mirror = from(json!({"metadata": {"uid": "a", "annotations": {"kubernetes.io/config.mirror": "hash"}}}));
        assert_eq!(owner(Some(&mirror), Some("hash")), Ok(&mirror));
    }

    #[test]
    fn nobody_waits_for_a_terminating_pod() {
        let pod = from(json!({"metadata": {"uid": "a", "deletionTimestamp": "2026-01-01T00:00:00Z"}}));
        assert_eq!(owner(Some(&pod), Some("a")), Err(Abandoned::Deleted));
    }
}
