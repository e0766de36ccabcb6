//! Finds out whether the node has kube-proxy. It is known by its rules, which only root can make.

use std::net::Ipv4Addr;
use std::time::Duration;

use tokio::net::TcpStream;
use tokio::time::{Instant, timeout};

use crate::datapath::{Error, netfilter};

/// Of its health check and of its metrics.
const PORTS: [u16; 2] = [10256, 10249];
const CONNECT_TIMEOUT: Duration = Duration::from_millis(100);
/// Longer than a restart takes.
const GRACE: Duration = Duration::from_secs(60);

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum KubeProxy {
    Absent,
    Running,
    /// Its iptables rules have outlasted it. They go on working, but no longer follow the Services.
    Stopped,
}

#[derive(Default)]
pub struct Lookout {
    /// When kube-proxy last answered.
    heard: Option<Instant>,
}

impl Lookout {
    pub async fn look(&mut self) -> Result<KubeProxy, Error> {
        // Its nftables table refuses what others translate to a cluster IP, so nobody can take over from that.
        if netfilter::has_chain("kube-proxy", "services").await? {
            return Ok(KubeProxy::Running);
        }
        // The modes iptables and IPVS both make this chain.
        let has_rules = netfilter::has_chain("nat", "KUBE-SERVICES").await?;
        Ok(self.judge(has_rules, has_rules && answers().await, Instant::now()))
    }

    fn judge(&mut self, has_rules: bool, answers: bool, now: Instant) -> KubeProxy {
        if answers {
            self.heard = Some(now);
        }
        match self.heard {
            _ if !has_rules => KubeProxy::Absent,
            Some(heard) if now - heard < GRACE => KubeProxy::Running,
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
    fn only_rules_make_a_kube_proxy_and_a_minute_of_silence_a_stopped_one() {
        let mut lookout = Lookout::default();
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
            assert_eq!(lookout.judge(has_rules, answers, began + Duration::from_secs(second)), expected, "{second}");
        }
    }
}
