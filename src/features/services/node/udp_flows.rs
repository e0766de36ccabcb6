//! Has Open vSwitch forget the UDP flows that a change to a load balancer has stranded.

use std::collections::BTreeSet;
use std::convert::Infallible;
use std::path::Path;
use std::time::Duration;

use futures::StreamExt;
use tokio::time::{Instant, sleep, timeout};
use tracing::{debug, warn};

use crate::api::udp_flows::Flows;
use crate::config::OvsdbAddress;
use crate::datapath::conntrack;
use crate::features::services::plan::udp_flows::{possible, stale};
use crate::runtime::replace_file;
use crate::shared::node::NodeContext;

/// Octavia reports a member before ovn-controller here has its flows, and nothing says when it has. A flow that is
/// forgotten too early comes back as it was, so it is forgotten again for a while.
const REPEAT_FOR: Duration = Duration::from_secs(5);
const PAUSE: Duration = Duration::from_secs(1);
/// In `run_dir`, so that a change is noticed even if the daemon was down for it.
const FILE_NAME: &str = "udp-flows.json";

pub struct UdpFlowAgent<'a> {
    pub context: &'a NodeContext,
}

impl UdpFlowAgent<'_> {
    pub async fn run(&self) -> Infallible {
        self.context.balancers.filled().await;
        let file = self.context.settings.run_dir.value.join(FILE_NAME);
        let mut known: BTreeSet<Flows> =
            serde_json::from_slice(&std::fs::read(&file).unwrap_or_default()).unwrap_or_default();
        let mut changes = self.context.balancers.changes().boxed();
        let mut due = Vec::new();
        let mut told = None;
        loop {
            let _ = timeout(if due.is_empty() { Duration::MAX } else { Duration::ZERO }, changes.next()).await;
            let now = possible(self.context.balancers.all().iter().map(|record| &**record));
            due.retain(|(flows, since): &(Flows, Instant)| since.elapsed() < REPEAT_FOR && !now.contains(flows));
            if now != known {
                due.extend(stale(&known, &now).into_iter().map(|flows| (flows, Instant::now())));
                known = now;
                if let Err(error) = replace_file(&file, serde_json::json!(known).to_string().as_bytes()) {
                    debug!("{} is not written: {error}", file.display());
                }
            }
            // Only OVN balances on the client's node.
            let on_ovn =
                self.context
                    .ovsdb
                    .until(|it| {
                        Some(it.runs_ovn().then(|| {
                            it.pod_bridge(&self.context.settings.bridge).is_ok_and(|name| it.is_userspace(name))
                        }))
                    })
                    .await;
            if let Some(is_userspace) = on_ovn.filter(|_| !due.is_empty()) {
                let flows = due.iter().map(|(flows, _)| flows);
                let error =
                    conntrack::forget(self.ovs_run_dir(), is_userspace, flows).await.err().map(|it| it.to_string());
                if let Some(error) = error.as_ref().filter(|_| error != told) {
                    warn!("UDP clients that keep their source port may stay with a backend that has left. {error}.");
                }
                told = error;
            }
            sleep(PAUSE).await;
        }
    }

    fn ovs_run_dir(&self) -> &Path {
        let beside_database = self.context.settings.ovsdb.value.iter().find_map(|address| match address {
            OvsdbAddress::Unix(socket) => socket.parent(),
            OvsdbAddress::Tcp(_) => None,
        });
        beside_database.unwrap_or(Path::new("/run/openvswitch"))
    }
}
