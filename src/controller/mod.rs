//! `kuryr-controller`: makes Neutron and Octavia match Kubernetes. The only service with OpenStack credentials.

mod balancers;
mod collector;
mod context;
mod networks;
mod policies;
mod ports;
mod queue;
mod setback;
mod term;
mod topology;
mod watches;

use tracing::{info, warn};

use self::context::Context;
use crate::config::{ControllerSettings, Located, Logging};
use crate::kubernetes::{Election, Interrupted};
use crate::runtime::{Failure, Health, Process, Service};

impl Service for ControllerSettings {
    const NAME: &str = "kuryr-controller";

    fn logging(&self) -> &Logging {
        &self.logging
    }

    fn health_port(&self) -> &Located<u16> {
        &self.health_port
    }

    async fn run(self, Process { health, stopping }: Process) -> Result<(), Failure> {
        let Some(context) = stopping.run_until_cancelled(Context::gather(self, &health)).await else { return Ok(()) };
        let context = &context?;
        let election = Election::new(&context.cluster, &health, Some(context.settings.health_port.value));
        let terms = async {
            while let Some(outcome) = stopping.run_until_cancelled(stand_by(context, &election, &health)).await {
                if outcome.is_ok() {
                    info!("Leading as {}", election.identity());
                    if election.while_leading(term::lead(context, &health, &stopping)).await.is_some() {
                        break;
                    }
                    warn!("The Lease was not renewed in time, so this controller has stopped writing and stands by");
                    health.serving("Standing by".into());
                }
                context.distrust_caches().await;
            }
            election.resign().await;
        };
        tokio::select! {
            () = terms => Ok(()),
            never = context.topology.follow(context, &health) => match never {},
        }
    }
}

/// Keeps the caches current until the Lease is ours. One that is still listing leaves it to one that is ready.
async fn stand_by(context: &Context, election: &Election, health: &Health) -> Result<(), Interrupted> {
    let campaign = async {
        context.filled().await;
        election.win(|leader| health.serving(format!("Standing by; {leader:.200} leads"))).await
    };
    tokio::select! {
        outcome = campaign => outcome,
        never = context.watch(health, None) => match never {},
    }
}
