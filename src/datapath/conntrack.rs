//! Flushes entries from Open vSwitch's connection tracking, through the control socket of ovs-vswitchd.

use std::net::SocketAddr;
use std::path::Path;
use std::time::Duration;

use futures::StreamExt;
use serde_json::json;
use tokio::io::AsyncWriteExt;
use tokio::net::UnixStream;
use tokio_util::codec::FramedRead;

use super::ovsdb::Framing;
use super::{Doing, Error};
use crate::api::udp_flows::Flows;

const TIMEOUT: Duration = Duration::from_secs(15);

fn tuple(end: &str, address: SocketAddr) -> String {
    let family = if address.is_ipv4() { "nw" } else { "ipv6" };
    format!("ct_{family}_{end}={},ct_tp_{end}={},ct_nw_proto=17", address.ip(), address.port())
}

/// Flushes the tracked connections of these UDP flows. `run_dir` is Open vSwitch's run directory. Matching on part of a
/// tuple needs Open vSwitch 3.1. If a request is refused, the others are still sent, and the first error is returned.
pub async fn flush(run_dir: &Path, is_userspace: bool, flows: impl Iterator<Item = &Flows>) -> Result<(), Error> {
    let pid_file = run_dir.join("ovs-vswitchd.pid");
    let pid = std::fs::read_to_string(&pid_file).doing(format!("read {}", pid_file.display()))?;
    let socket = run_dir.join(format!("ovs-vswitchd.{}.ctl", pid.trim().parse::<u32>().doing("read a process id")?));
    let (replies, mut requests) =
        UnixStream::connect(&socket).await.doing(format!("open {}", socket.display()))?.into_split();
    let mut replies = FramedRead::new(replies, Framing::default());
    let datapath = if is_userspace { "netdev@ovs-netdev" } else { "system@ovs-system" };
    let mut refusal_of = async |params: &[&str]| {
        let request = json!({"id": 0, "method": "dpctl/flush-conntrack", "params": params});
        requests.write_all(request.to_string().as_bytes()).await.doing("write to ovs-vswitchd")?;
        let reply = tokio::time::timeout(TIMEOUT, replies.next()).await.ok().flatten();
        let reply = reply.ok_or("it does not answer").doing("reach ovs-vswitchd")?.doing("read from ovs-vswitchd")?;
        Ok::<_, Error>(reply["error"].as_str().map(|error| error.lines().next().unwrap_or_default().to_owned()))
    };
    let mut outcome = Ok(());
    for Flows { service, member } in flows {
        let params = [datapath, &tuple("dst", *service), &tuple("src", *member)];
        let mut refusal = refusal_of(&params).await?;
        // Open vSwitch 3.1.0 takes the datapath's name for a tuple. Without the name, it flushes its only datapath.
        if refusal.as_ref().is_some_and(|cause| cause.contains(datapath)) {
            refusal = refusal_of(&params[1..]).await?;
        }
        if let Some(cause) = refusal {
            outcome = outcome.and(Err(Error(format!("ovs-vswitchd refused: {cause}"))));
        }
    }
    outcome
}
