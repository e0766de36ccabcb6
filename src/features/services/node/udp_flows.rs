//! Flushes the UDP conntrack entries of Open vSwitch that became stale when a load balancer's members changed.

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
use crate::features::services::plan::udp_flows::{possible_flows, stale_flows};
use crate::runtime::replace_file;
use crate::shared::node::NodeContext;

/// Octavia reports a change of members before the local ovn-controller has applied it, and nothing tells us when it
/// has. An entry that is flushed too early comes back unchanged, so we keep flushing it for this long.
const FLUSH_REPEAT_PERIOD: Duration = Duration::from_secs(5);
const FLUSH_INTERVAL: Duration = Duration::from_secs(1);
/// This file in `run_dir` holds the last known flows, so that we also notice changes made while the daemon was down.
const FILE_NAME: &str = "udp-flows.json";

pub struct UdpFlowAgent<'a> {
    pub context: &'a NodeContext,
}

impl UdpFlowAgent<'_> {
    pub async fn run(&self) -> Infallible {
        self.context.load_balancers.wait_until_synced().await;
        let file = self.context.settings.run_dir.value.join(FILE_NAME);
        let mut known: BTreeSet<Flows> =
            serde_json::from_slice(&std::fs::read(&file).unwrap_or_default()).unwrap_or_default();
        let mut changes = self.context.load_balancers.changes().boxed();
        let mut due = Vec::new();
        let mut last_error = None;
        loop {
            let _ = timeout(if due.is_empty() { Duration::MAX } else { Duration::ZERO }, changes.next()).await;
            let current = possible_flows(self.context.load_balancers.all().iter().map(|kuryr_lb| &**kuryr_lb));
            due.retain(|(flows, since): &(Flows, Instant)| {
                since.elapsed() < FLUSH_REPEAT_PERIOD && !current.contains(flows)
            });
            if current != known {
                due.extend(stale_flows(&known, &current).into_iter().map(|flows| (flows, Instant::now())));
                known = current;
                if let Err(error) = replace_file(&file, serde_json::json!(known).to_string().as_bytes()) {
                    debug!("{} is not written: {error}", file.display());
                }
            }
            // Only OVN does the load balancing on the client's node, so there is nothing to flush without it.
            let bridge = &self.context.settings.bridge;
            let on_ovn = self
                .context
                .ovsdb
                .until(|it| Some(it.runs_ovn().then(|| it.pod_bridge(bridge).is_ok_and(|name| it.is_userspace(name)))))
                .await;
            if let Some(is_userspace) = on_ovn.filter(|_| !due.is_empty()) {
                let flows = due.iter().map(|(flows, _)| flows);
                let error =
                    conntrack::flush(self.ovs_run_dir(), is_userspace, flows).await.err().map(|it| it.to_string());
                if let Some(error) = error.as_ref().filter(|_| error != last_error) {
                    warn!("UDP clients that keep their source port may stay with a backend that has left. {error}.");
                }
                last_error = error;
            }
            sleep(FLUSH_INTERVAL).await;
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
