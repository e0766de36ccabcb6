//! Detects whether kube-proxy runs on the node. It is recognised by its netfilter rules, which only root can create.

use std::convert::Infallible;
use std::net::Ipv4Addr;
use std::time::Duration;

use tokio::net::TcpStream;
use tokio::sync::watch;
use tokio::time::{Instant, sleep, timeout};
use tracing::debug;

use crate::datapath::{Error, netfilter};

/// The ports of kube-proxy's health check and of its metrics.
const PORTS: [u16; 2] = [10256, 10249];
/// Nothing notifies us when kube-proxy starts or stops.
const POLL_INTERVAL: Duration = Duration::from_secs(4);
const CONNECT_TIMEOUT: Duration = Duration::from_millis(100);
/// kube-proxy counts as stopped once it has not answered for this long, which is longer than a restart takes.
const RESTART_GRACE_PERIOD: Duration = Duration::from_secs(60);

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum KubeProxy {
    Absent,
    Running,
    /// kube-proxy has stopped, but its iptables rules remain. They still work, but no longer follow the Services.
    Stopped,
}

/// Keeps `state` up to date. It is `None` until the first check has ended.
pub async fn run_detection(state: &watch::Sender<Option<KubeProxy>>) -> Infallible {
    let mut detector = KubeProxyDetector::default();
    loop {
        let found = detector.detect().await.inspect_err(|error| debug!("kube-proxy is not looked for. {error}"));
        // A kernel without nftables has no kube-proxy that we could find.
        let found = found.ok().or(*state.borrow()).or(Some(KubeProxy::Absent));
        state.send_if_modified(|known| std::mem::replace(known, found) != found);
        sleep(POLL_INTERVAL).await;
    }
}

#[derive(Default)]
struct KubeProxyDetector {
    /// When kube-proxy last answered.
    last_answer: Option<Instant>,
}

impl KubeProxyDetector {
    async fn detect(&mut self) -> Result<KubeProxy, Error> {
        // kube-proxy's nftables table rejects packets that others translate to a cluster IP. We cannot take over while
        // that table exists, so it counts as a running kube-proxy.
        if netfilter::has_chain("kube-proxy", "services").await? {
            return Ok(KubeProxy::Running);
        }
        // Both the iptables mode and the IPVS mode create this chain.
        let has_rules = netfilter::has_chain("nat", "KUBE-SERVICES").await?;
        Ok(self.evaluate(has_rules, has_rules && answers().await, Instant::now()))
    }

    fn evaluate(&mut self, has_rules: bool, answers: bool, now: Instant) -> KubeProxy {
        if answers {
            self.last_answer = Some(now);
        }
        match self.last_answer {
            _ if !has_rules => KubeProxy::Absent,
            Some(at) if now - at < RESTART_GRACE_PERIOD => KubeProxy::Running,
            _ => KubeProxy::Stopped,
        }
    }
}

async fn answers() -> bool {
    for port in PORTS {
        if let Ok(Ok(_)) = timeout(CONNECT_TIMEOUT, TcpStream::connect((Ipv4Addr::LOCALHOST, port))).await {
            return true;
        }
    }
    false
}

#[cfg(test)]
mod tests {
    use super::KubeProxy::{Absent, Running, Stopped};
    use super::*;

    #[test]
    fn kube_proxy_is_detected_by_its_rules_and_counts_as_stopped_after_a_minute_of_silence() {
        let mut detector = KubeProxyDetector::default();
        let began = Instant::now();
        for (second, has_rules, answers, expected) in [
            (0, true, false, Stopped),
            (1, false, true, Absent),
            (50, true, true, Running),
            (109, true, false, Running),
            (110, true, false, Stopped),
            (111, true, true, Running),
            (112, false, false, Absent),
        ] {
            assert_eq!(
                detector.evaluate(has_rules, answers, began + Duration::from_secs(second)),
                expected,
                "{second}"
            );
        }
    }
}
