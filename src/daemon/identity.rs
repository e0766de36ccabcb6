//! Connects the daemon to Kubernetes, and settles which node it serves.

use std::time::Duration;

use tokio::time::sleep;

use crate::clients::kubernetes::Cluster;
use crate::config::{ApiAccess, DaemonSettings, Origin, Problem};
use crate::runtime::Health;

const POLL_INTERVAL: Duration = Duration::from_secs(1);

/// Waits for kubelet's credentials if the node joins with those, because the daemon may start before `kubeadm join`.
pub(super) async fn connect(settings: &mut DaemonSettings, health: &Health) -> Result<Cluster, Problem> {
    const SUBJECT: &str = "Reading kubelet's credentials";
    let cluster = loop {
        match Cluster::new(&settings.kubernetes).await {
            Err(problem) if matches!(settings.kubernetes.access, ApiAccess::Kubelet { .. }) => {
                health.failing(SUBJECT, format!("Waiting for this machine to join a cluster. {problem}"));
                sleep(POLL_INTERVAL).await;
            }
            outcome => break outcome?,
        }
    };
    health.working(SUBJECT);
    take_kubelets_node_name(settings, &cluster).await?;
    Ok(cluster)
}

/// One `kuryr.conf` serves many nodes, so it cannot name a Node that is not named after its host. Kubelet's certificate
/// does.
pub async fn take_kubelets_node_name(settings: &mut DaemonSettings, cluster: &Cluster) -> Result<(), Problem> {
    let name = &mut settings.node_name;
    match cluster.connection_info().await.joins_as {
        Some(of_kubelet) if name.place.origin == Origin::Default => name.value = of_kubelet,
        Some(of_kubelet) if of_kubelet != name.value => {
            let cause = format!("it is {}, but kubelet's credentials are those of node {of_kubelet}", name.value);
            return Err(name.place.problem(cause, "Remove it"));
        }
        _ => {}
    }
    Ok(())
}
