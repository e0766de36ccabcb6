//! Follows a new port until it carries traffic, and steps in when it does not.

use std::time::Duration;

use kube::Resource;
use tokio::time::Instant;

use super::PodReconciler;
use super::error::{PodCause, PodError};
use crate::api::kuryr_port::KuryrPort;
use crate::api::pod::Pod;
use crate::api::vif::Vif;
use crate::framework::queue::Outcome;
use crate::runtime::lock;
use crate::shared::ports::controller::error::PortCause;
use crate::shared::ports::plan::activation::{Decision, Stuck, TIMEOUT, judge, judge_nested};
use crate::shared::ports::plan::ownership::{goes_with, outlasts};

#[derive(Clone, Copy)]
pub struct Wait {
    since: Instant,
    rebinds: u32,
}

impl PodReconciler<'_> {
    pub(super) async fn activate(&self, pod: &Pod, record: &KuryrPort, vif: &Vif) -> Result<Outcome, PodError> {
        let neutron = &self.clients.neutron;
        let key = pod.key();
        let host = self.binder.neutron_host(&pod.spec.node_name);
        let wait = *lock(&self.activating).entry(key.clone()).or_insert(Wait { since: Instant::now(), rebinds: 0 });
        let verdict = if pod.has_network() {
            // The node has seen the port work. Whatever Neutron's status says, a running pod is left alone.
            Decision::Active
        } else if let Some(rest) = TIMEOUT.checked_sub(wait.since.elapsed()).filter(|_| vif.active) {
            // It has worked before, so Neutron is asked only if the pod is slow to start on it.
            Decision::LookAgainIn(rest)
        } else {
            let Some(port) = self.binder.lookups.look_up(&vif.port).await else { return Ok(Outcome::Failed) };
            // In a copy of a cluster the record names the original's port, which must not be bound here.
            let cluster = &self.clients.cluster_id;
            let port = port?.filter(|port| goes_with(port, record, cluster) || outlasts(port, record, cluster));
            match vif.plug.is_nested() {
                true => judge_nested(port.as_ref(), &vif.plug, wait.since.elapsed(), wait.rebinds),
                false => judge(port.as_ref(), &host, wait.since.elapsed(), wait.rebinds),
            }
        };
        let tell = |error: PodError| {
            self.clients.events.warn(pod.object_ref(&()), error.reason(), error.to_string(), None);
        };
        match verdict {
            Decision::LookAgainIn(rest) => return Ok(Outcome::AgainIn(rest)),
            Decision::Active if vif.active => return Ok(Outcome::AgainIn(TIMEOUT)),
            Decision::Active => {
                let mut wanted = record.clone();
                wanted.set_active(&vif.port);
                self.binder.write_status(record, &wanted).await?;
            }
            Decision::ParentIsDown => {
                tell(PodError::Other(PodCause::Port(PortCause::SubportDown {
                    port: vif.port.clone(),
                    waited: wait.since.elapsed().as_secs(),
                })));
                lock(&self.activating).insert(key, Wait { since: Instant::now(), rebinds: wait.rebinds + 1 });
                return Ok(Outcome::AgainIn(Duration::ZERO));
            }
            Decision::Replace => {
                lock(&self.activating).remove(&key);
                tell(PodError::Other(PodCause::Vanished(vif.port.clone())));
                // What remains could not be told from another's once the record has stopped naming it.
                if !record.status.vifs.further.is_empty() || vif.plug.is_nested() {
                    self.ports.discard(record, self.ports.ports_of(record).await?).await?;
                }
                self.binder.forget_vifs(record).await?;
            }
            Decision::Rebind(stuck) => {
                if stuck != Stuck::NotBoundHere {
                    let port = vif.port.clone();
                    let host = host.clone();
                    let waited = wait.since.elapsed().as_secs();
                    tell(PodError::Other(PodCause::StaysDown {
                        port,
                        host,
                        waited,
                        disabled: stuck == Stuck::Disabled,
                    }));
                    // Naming the same host again would change nothing.
                    neutron.bind_port(&vif.port, "").await?;
                }
                let rebinds = wait.rebinds + u32::from(stuck != Stuck::NotBoundHere);
                lock(&self.activating).insert(key, Wait { since: Instant::now(), rebinds });
                self.binder
                    .require_bound(&pod.spec.node_name, &neutron.bind_port(&vif.port, &host).await?, &host)
                    .await?;
                return Ok(Outcome::AgainIn(Duration::ZERO));
            }
        }
        Ok(Outcome::Done)
    }
}
