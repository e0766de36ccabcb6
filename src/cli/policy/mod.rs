//! `kuryrctl policy check`: says whether NetworkPolicies allow a connection, and which of them decides.

mod describe;
mod resolve;

use clap::ArgAction::Set;

use self::resolve::{Name, Port, Resolver};
use super::access::Kubeconfig;
use super::output::{cell, print_line, table};
use super::{Outcome, check_outcome};
use crate::api::findings::Verdict;
use crate::api::kuryr_network_policy::KuryrNetworkPolicy;
use crate::api::kuryr_port::KuryrPort;
use crate::config::Sources;
use crate::features::policy::plan::evaluator::Evaluator;
use crate::features::policy::plan::gaps::enforcement_gap;

#[derive(clap::Args)]
#[command(
    after_help = "Each argument may be a list with commas. Exit code: 0 if all is allowed, 3 if not, 1 or 2 on an error."
)]
pub struct Check {
    /// NAMESPACE/POD, an address, `node` for the called pod's own node, or `hidden` for an outside client behind a
    /// NodePort
    #[arg(required = true, value_delimiter = ',', num_args = 1, action = Set)]
    from: Vec<Name>,
    /// NAMESPACE/POD, service/NAMESPACE/NAME or an address
    #[arg(required = true, value_delimiter = ',', num_args = 1, action = Set)]
    to: Vec<Name>,
    /// Such as 80, 53/udp or 9/sctp
    #[arg(required = true, value_delimiter = ',', num_args = 1, action = Set)]
    port: Vec<Port>,
    /// Check IPv6 where both ends have both IP families
    #[arg(short = '6', long)]
    ipv6: bool,
    #[command(flatten)]
    kubeconfig: Kubeconfig,
}

impl Check {
    pub async fn run(&self) -> Outcome {
        let cluster = self.kubeconfig.connect(&Sources::default()).await?;
        let (policies, namespaces, resolver) = tokio::try_join!(
            cluster.list(),
            cluster.list(),
            Resolver::fetch(&cluster, self.from.iter().chain(&self.to))
        )?;
        let kuryr_policies = cluster.list_if_defined::<KuryrNetworkPolicy>().await?;
        let evaluator = Evaluator { policies: &policies, namespaces: &namespaces };
        let mut rows = Vec::new();
        let mut judgements = Vec::new();
        for (from, to) in self.from.iter().flat_map(|from| self.to.iter().map(move |to| (from, to))) {
            for port in &self.port {
                for (callee, connection) in resolver.connections(from, to, port, self.ipv6)? {
                    let judgement = evaluator.evaluate(&connection);
                    let [outcome, egress, ingress] = describe::outcome_and_reasons(&judgement);
                    let outcome =
                        cell(outcome).coloured(if judgement.allows() { Verdict::Ok } else { Verdict::Failed });
                    rows.push([
                        cell(from.to_string()),
                        cell(callee),
                        cell(port.to_string()),
                        outcome,
                        cell(egress),
                        cell(ingress),
                    ]);
                    judgements.push(judgement);
                }
            }
        }
        table("connections", ["FROM", "TO", "PORT", "VERDICT", "EGRESS", "INGRESS"], rows);
        describe::caveats(&judgements, &kuryr_policies).iter().for_each(|caveat| print_line(format!("\n{caveat}")));
        for end in self.from.iter().chain(&self.to) {
            let Name::Pod(pod) = end else { continue };
            // An error is ignored, so that a user who may not read KuryrPorts still gets the verdicts.
            let kuryr_port = cluster.get_by_list::<KuryrPort>(pod).await.ok().flatten();
            if let Some(gap) = kuryr_port.as_ref().and_then(enforcement_gap) {
                print_line(format!("\nThe verdicts on {pod} may not hold. {gap}"));
            }
        }
        check_outcome(judgements.iter().all(|judgement| judgement.allows()))
    }
}
