//! Waits for a pod's port to become ACTIVE, and rebinds or replaces the port if it does not.

use std::time::Duration;

use crate::api::Object;
use tokio::time::Instant;

use super::PodReconciler;
use super::error::{PodCause, PodError};
use crate::api::kuryr_port::KuryrPort;
use crate::api::pod::Pod;
use crate::api::vif::Vif;
use crate::framework::queue::Outcome;
use crate::runtime::lock;
use crate::shared::ports::controller::error::PortCause;
use crate::shared::ports::plan::activation::{Decision, Stuck, TIMEOUT, evaluate_nested_port, evaluate_port};
use crate::shared::ports::plan::ownership::{is_owned_by, outlives_pod};

/// How long a pod has waited since its port was last bound, and how often that wait has timed out.
#[derive(Clone, Copy)]
pub struct Activation {
    since: Instant,
    rebinds: u32,
}

impl PodReconciler<'_> {
    pub(super) async fn activate(&self, pod: &Pod, kuryr_port: &KuryrPort, vif: &Vif) -> Result<Outcome, PodError> {
        let neutron = &self.clients.neutron;
        let key = pod.key();
        let host = self.binder.neutron_host(&pod.spec.node_name);
        let wait =
            *lock(&self.activating).entry(key.clone()).or_insert(Activation { since: Instant::now(), rebinds: 0 });
        let decision = if pod.has_network() {
            // The pod runs, so the node has seen the port work. It is left alone whatever Neutron's status says.
            Decision::Active
        } else if let Some(remaining) = TIMEOUT.checked_sub(wait.since.elapsed()).filter(|_| vif.active) {
            // The port has been ACTIVE before, so Neutron is asked only if the pod is slow to start on it.
            Decision::PollAfter(remaining)
        } else {
            let Some(port) = self.binder.lookups.look_up(&vif.port).await else { return Ok(Outcome::Failed) };
            // In a copy of a cluster, the KuryrPort names the original cluster's port, which must not be bound here.
            let cluster = &self.clients.cluster_id;
            let port =
                port?.filter(|port| is_owned_by(port, kuryr_port, cluster) || outlives_pod(port, kuryr_port, cluster));
            match vif.plug.is_nested() {
                true => evaluate_nested_port(port.as_ref(), &vif.plug, wait.since.elapsed(), wait.rebinds),
                false => evaluate_port(port.as_ref(), &host, wait.since.elapsed(), wait.rebinds),
            }
        };
        let emit_event = |error: PodError| {
            self.clients.events.warn(pod.reference(), error.reason(), error.to_string(), None);
        };
        match decision {
            Decision::PollAfter(remaining) => return Ok(Outcome::RequeueAfter(remaining)),
            Decision::Active if vif.active => return Ok(Outcome::RequeueAfter(TIMEOUT)),
            Decision::Active => {
                let mut wanted = kuryr_port.clone();
                wanted.set_active(&vif.port);
                self.binder.write_status(kuryr_port, &wanted).await?;
            }
            Decision::ParentIsDown => {
                emit_event(PodError::Other(PodCause::Port(PortCause::SubportDown {
                    port: vif.port.clone(),
                    waited: wait.since.elapsed().as_secs(),
                })));
                lock(&self.activating).insert(key, Activation { since: Instant::now(), rebinds: wait.rebinds + 1 });
                return Ok(Outcome::RequeueAfter(Duration::ZERO));
            }
            Decision::Replace => {
                lock(&self.activating).remove(&key);
                emit_event(PodError::Other(PodCause::Vanished(vif.port.clone())));
                // Delete the remaining ports first. Once the KuryrPort no longer names them, they might not be
                // recognised as this pod's.
                if !kuryr_port.status.vifs.further.is_empty() || vif.plug.is_nested() {
                    self.ports.delete(kuryr_port, self.ports.ports_of(kuryr_port).await?).await?;
                }
                self.binder.clear_vifs(kuryr_port).await?;
            }
            Decision::Rebind(stuck) => {
                if stuck != Stuck::NotBoundHere {
                    let port = vif.port.clone();
                    let host = host.clone();
                    let waited = wait.since.elapsed().as_secs();
                    emit_event(PodError::Other(PodCause::StaysDown {
                        port,
                        host,
                        waited,
                        disabled: stuck == Stuck::Disabled,
                    }));
                    // Unbind first, because setting the same host again would change nothing.
                    neutron.bind_port(&vif.port, "").await?;
                }
                let rebinds = wait.rebinds + u32::from(stuck != Stuck::NotBoundHere);
                lock(&self.activating).insert(key, Activation { since: Instant::now(), rebinds });
                self.binder
                    .require_bound(&pod.spec.node_name, &neutron.bind_port(&vif.port, &host).await?, &host)
                    .await?;
                return Ok(Outcome::RequeueAfter(Duration::ZERO));
            }
        }
        Ok(Outcome::Done)
    }
}
