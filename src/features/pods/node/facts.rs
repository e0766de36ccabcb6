//! Reads from the API server what the node must know to choose a pod's port.
//!
//! The pod's KuryrPort, its namespace and the list of that namespace's policies are always read after the pod has been
//! bound to the node. So the choice accounts for every policy that existed before the pod, however far a watch lags.
//! The reads usually happen while kubelet is still preparing the sandbox, so that the ADD need not wait for them.

use std::collections::HashSet;
use std::convert::Infallible;
use std::sync::Arc;
use std::time::Duration;

use futures::StreamExt;
use tokio::time::Instant;
use tracing::debug;

use super::PodAgent;
use crate::api::ObjectKey;
use crate::api::kuryr_port::KuryrPort;
use crate::api::namespace::Namespace;
use crate::api::network_policy::NetworkPolicy;
use crate::api::pod::Pod;
use crate::clients::kubernetes::Error;
use crate::cni::PodIdentity;
use crate::features::pods::plan::sandbox::owner;
use crate::features::pools::node::PoolAgent;
use crate::runtime::lock;
use crate::shared::node::PodFacts;

/// Facts are read again when they are older than this.
pub const FACTS_LIFETIME: Duration = Duration::from_secs(2);

impl PodAgent<'_> {
    /// Reads the facts once for each pod that is bound to this node and has no sandbox yet. It reads for one pod at a
    /// time, so that it never holds up the reads of an ADD.
    pub async fn run_read_ahead(&self) -> Infallible {
        let context = self.context;
        let mut changes = context.pending_pods.changes().boxed();
        let mut seen = HashSet::<String>::new();
        loop {
            changes.next().await;
            let mut pods = context.pending_pods.all();
            pods.retain(|pod| pod.needs_port() && !pod.has_network());
            let before = std::mem::replace(&mut seen, pods.iter().map(|pod| pod.uid().into()).collect());
            lock(&context.facts_read_ahead).retain(|uid, _| seen.contains(uid));
            for pod in pods.iter().filter(|pod| !before.contains(pod.uid()) && PoolAgent { context }.has_offers()) {
                match self.read_facts(&pod.key()).await {
                    Ok(facts) => lock(&context.facts_read_ahead).extend(facts.map(|it| (pod.uid().into(), it))),
                    Err(error) => debug!("The facts about pod {} are left for its ADD to read. {error}", pod.key()),
                }
            }
        }
    }

    /// Returns the pod and what has been read ahead about it, if that is fresh. Only an ADD's first attempt may use this,
    /// because a later one must not go back to older facts than it has seen.
    pub(super) fn take_facts_read_ahead(&self, identity: &PodIdentity) -> Option<(Arc<Pod>, PodFacts)> {
        // Without the UID, the watch might still show an earlier pod of this name.
        identity.uid.as_ref()?;
        let pod = self.context.pending_pods.get(&identity.key).filter(|pod| self.is_ours(pod, identity))?;
        let facts = lock(&self.context.facts_read_ahead).remove(pod.uid())?;
        (facts.read_at.elapsed() < FACTS_LIFETIME).then_some((pod, facts))
    }

    /// Returns `None` if the pod needs no network from this node.
    pub(super) async fn read_pod_and_facts(
        &self,
        identity: &PodIdentity,
    ) -> Result<Option<(Arc<Pod>, PodFacts)>, Error> {
        let key = &identity.key;
        let (pod, facts) = tokio::try_join!(self.context.cluster.get::<Pod>(key), self.read_facts(key))?;
        Ok(pod.filter(|pod| self.is_ours(pod, identity)).map(Arc::new).zip(facts))
    }

    fn is_ours(&self, pod: &Pod, identity: &PodIdentity) -> bool {
        owner(Some(pod), identity.uid.as_deref()).is_ok()
            && pod.needs_port()
            && pod.spec.node_name == self.context.settings.node_name.value
    }

    /// Returns `None` if the pod's namespace is gone.
    async fn read_facts(&self, pod: &ObjectKey) -> Result<Option<PodFacts>, Error> {
        let cluster = &self.context.cluster;
        let read_at = Instant::now();
        let namespace = ObjectKey::cluster_wide(&pod.namespace);
        let (kuryr_port, namespace, policies) = tokio::try_join!(
            cluster.get::<KuryrPort>(pod),
            cluster.get::<Namespace>(&namespace),
            cluster.list_metadata::<NetworkPolicy>(&pod.namespace)
        )?;
        Ok(namespace.map(|namespace| PodFacts { kuryr_port, namespace, policies, read_at }))
    }
}
