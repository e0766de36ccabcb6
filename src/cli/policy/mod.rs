//! `kuryrctl policy check`: whether NetworkPolicies allow a connection, and which of them decides.

mod ends;
mod words;

use std::path::PathBuf;
use std::process::ExitCode;

use clap::ArgAction::Set;

use self::ends::{Cast, Name, Port};
use super::{Failure, NO, connect, print, table};
use crate::model::kuryr_policy::KuryrNetworkPolicy;
use crate::plan::verdict::Judge;

#[derive(clap::Args)]
#[command(
    after_help = "Each argument may be a list with commas. Exit code: 0 if all is allowed, 3 if not, 1 or 2 on an error."
)]
pub struct Check {
    /// NAMESPACE/POD, an address, `node` for a node's own traffic, or `hidden` for a client behind a NodePort, a
    /// hostPort or kube-proxy
    #[arg(required = true, value_delimiter = ',', num_args = 1, action = Set)]
    from: Vec<Name>,
    /// NAMESPACE/POD, service/NAMESPACE/NAME or an address
    #[arg(required = true, value_delimiter = ',', num_args = 1, action = Set)]
    to: Vec<Name>,
    /// Such as 80, 53/udp or 9/sctp
    #[arg(required = true, value_delimiter = ',', num_args = 1, action = Set)]
    port: Vec<Port>,
    /// Where both ends have both families
    #[arg(short = '6', long)]
    ipv6: bool,
    /// Default: $KUBECONFIG, ~/.kube/config, or else the credentials in /etc/kuryr/kuryr.conf
    #[arg(long, value_name = "FILE")]
    kubeconfig: Option<PathBuf>,
}

impl Check {
    pub async fn run(&self) -> Result<ExitCode, Failure> {
        let cluster = connect(self.kubeconfig.as_deref()).await?;
        let (policies, namespaces, cast) =
            tokio::try_join!(cluster.list(), cluster.list(), Cast::gather(&cluster, self.from.iter().chain(&self.to)))?;
        let records = cluster.list_if_defined::<KuryrNetworkPolicy>().await?;
        let (judge, mut rows, mut verdicts) =
            (Judge { policies: &policies, namespaces: &namespaces }, Vec::new(), Vec::new());
        for (from, to) in self.from.iter().flat_map(|from| self.to.iter().map(move |to| (from, to))) {
            for port in &self.port {
                for (callee, connection) in cast.connections(from, to, port, self.ipv6)? {
                    let verdict = judge.verdict(&connection);
                    let [outcome, egress, ingress] = words::of(&verdict);
                    rows.push([from.to_string(), callee, port.to_string(), outcome, egress, ingress]);
                    verdicts.push(verdict);
                }
            }
        }
        print(&table(["FROM", "TO", "PORT", "VERDICT", "EGRESS", "INGRESS"], rows.into_iter()))?;
        print(&words::caveats(&verdicts, &records))?;
        Ok(if verdicts.iter().all(|verdict| verdict.allows()) { ExitCode::SUCCESS } else { NO.into() })
    }
}
