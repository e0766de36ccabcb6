//! Handles a CNI ADD. It chooses the pod's port or waits for the controller's choice, plugs either all ports or none,
//! and answers once traffic can flow.

mod choice;
mod traffic;

use std::sync::Arc;

use tokio::time::{Instant, timeout};
use tokio_util::sync::CancellationToken;
use tracing::{info, warn};

use self::choice::choose_port;
use super::PodAgent;
use super::kuryr_port_watch::KuryrPortWatch;
use crate::api::Id;
use crate::api::attachment::{Attachment, PodEnd, Sandbox, Slot, SlotState, Wiring};
use crate::api::kuryr_port::KuryrPort;
use crate::api::kuryr_port_pool::Claim;
use crate::api::plug::Devices;
use crate::api::vif::Vif;
use crate::api::wiring::attachments;
use crate::cni::{Call, Code, Error, PodIdentity};
use crate::datapath::netns::Netns;
use crate::datapath::ovsdb::Switch;
use crate::datapath::sandbox;
use crate::features::node_network::node::pod_routes;
use crate::features::pools::node::PoolAgent;
use crate::features::services::node::clients;
use crate::runtime::metrics;
use crate::shared::node::NodeContext;

const CHECK_CONTROLLER: &str = "Check that kuryr-controller runs. If it does, its Events on the pod say more.";

/// The ports that a pod's KuryrPort names, or will name.
struct AssignedPorts {
    kuryr_port: Arc<KuryrPort>,
    /// Whether the node has chosen the port, so that the KuryrPort exists only here.
    is_chosen_by_node: bool,
    /// The VIF of the first interface.
    vif: Vif,
    /// The claim on the first interface's port, if that is from a pool.
    claim: Option<Claim>,
}

impl AssignedPorts {
    fn of(kuryr_port: Arc<KuryrPort>, is_chosen_by_node: bool) -> Option<Self> {
        let vif = kuryr_port.primary_vif().ok()??.clone();
        let claim = kuryr_port.claim().map(|(_, claim)| claim);
        Some(Self { kuryr_port, is_chosen_by_node, vif, claim })
    }

    /// If the pod holds another port than its KuryrPort names, the controller is about to record that other port.
    fn is_valid(&self, context: &NodeContext) -> bool {
        let (pools, uid) = (PoolAgent { context }, &self.kuryr_port.spec.pod_uid);
        self.claim.as_ref().is_none_or(|claim| pools.accepts_claim(claim, uid))
            && pools.held_by(uid).is_none_or(|(_, held)| held.port == self.vif.port)
            && PodAgent { context }.may_plug(&self.kuryr_port)
    }

    fn claim_on(&self, port: &Id) -> Option<&Claim> {
        self.claim.as_ref().filter(|claim| claim.port == *port)
    }

    /// Stores that the pod holds this port, if it is from a pool.
    fn hold(&self, context: &NodeContext, port: &Id) -> Result<(), Error> {
        let held = |claim| Slot::held(claim, &self.kuryr_port.spec.pod_uid, self.kuryr_port.key());
        self.claim_on(port).map_or(Ok(()), |claim| context.slots.write(&held(claim)))
    }

    /// Marks a pooled port as spent, so that the node refuses the claim and the pod gets another port.
    fn give_up_on(&self, context: &NodeContext, port: &Id) -> Result<(), Error> {
        let spent = |claim: &Claim| Slot::new(port, claim.generation, SlotState::Spent);
        self.claim_on(port).map_or(Ok(()), |claim| context.slots.write(&spent(claim)))
    }
}

/// The state of one CNI ADD that is in progress.
struct AddCall<'a> {
    context: &'a NodeContext,
    pod: &'a PodIdentity,
    watch: KuryrPortWatch<'a>,
    netns: Netns,
    /// These tokens interrupt only waits. A change to the node always runs to its end, and is then undone.
    cancellations: [&'a CancellationToken; 2],
    phase_began: Instant,
}

async fn unless_cancelled<T>(tokens: [&CancellationToken; 2], wait: impl Future<Output = T>) -> Result<T, Error> {
    let outcome = tokens[0].run_until_cancelled(tokens[1].run_until_cancelled(wait)).await.flatten();
    outcome.ok_or_else(|| Code::TryAgain.because("The call was withdrawn, or overtaken by another for this sandbox"))
}

impl PodAgent<'_> {
    pub async fn add(
        &self,
        call: &Call,
        sandbox: &Sandbox,
        pod: &PodIdentity,
        cancel: &CancellationToken,
    ) -> Result<(Vec<Attachment>, Vif), Error> {
        let began = Instant::now();
        let netns = self.context.open_netns(&sandbox.netns)?;
        let sandbox_lock = self.context.sandbox_locks.lock(&sandbox.key).await;
        let watch = KuryrPortWatch::new(self.context, pod);
        let cancellations = [cancel, &sandbox_lock.superseded];
        let mut add_call = AddCall { context: self.context, pod, watch, netns, cancellations, phase_began: began };
        let (attached, vif) = loop {
            let assigned = add_call.await_ports().await?;
            add_call.end_phase("port");
            let mut wanted = attachments(&assigned.kuryr_port, sandbox, &call.network, self.context.settings.mtu_limit);
            wanted.iter_mut().for_each(|attachment| attachment.chosen_by_node = assigned.is_chosen_by_node);
            if let Some(attached) = add_call.attach_all(wanted, &assigned).await? {
                break (attached, assigned.vif);
            }
        };
        for attachment @ Attachment { wiring: Wiring { port, plug, .. }, pod: object, .. } in &attached {
            info!(%object, %port, "Pod {object} is {} ({}), after {:.0?}", plug.describe(port), attachment.interface_key(), began.elapsed());
        }
        Ok((attached, vif))
    }
}

impl AddCall<'_> {
    fn end_phase(&mut self, phase: &str) {
        let began = std::mem::replace(&mut self.phase_began, Instant::now());
        metrics::POD_START_SECONDS.of([phase]).observe(began.elapsed().as_secs_f64());
    }

    /// Waits until the KuryrPort names ports that this node accepts, or the node has chosen a port itself. A refused
    /// claim is reported in the pool's status, so that the controller withdraws it.
    async fn await_ports(&mut self) -> Result<AssignedPorts, Error> {
        let context = self.context;
        let port_timeout = self.context.settings.port_timeout;
        let from_controller = self
            .watch
            .until(|kuryr_port| AssignedPorts::of(kuryr_port.clone(), false).filter(|it| it.is_valid(context)));
        let mut wait_reason = None;
        let assignment = async {
            tokio::select! {
                biased;
                assigned = from_controller => assigned,
                chosen = choose_port(context, self.pod, &mut wait_reason) => AssignedPorts::of(Arc::new(chosen?), true)
                    .ok_or_else(|| Code::Datapath.because("The chosen port cannot be plugged")),
            }
        };
        let found = unless_cancelled(self.cancellations, timeout(port_timeout, assignment)).await?;
        found.unwrap_or_else(|_| {
            let advice = match (&self.watch.api_error, wait_reason) {
                (Some(error), _) => error.to_string(),
                _ if self.watch.has_kuryr_port() => format!("It waits for Neutron to create one. {CHECK_CONTROLLER}"),
                (_, Some(reason)) => format!("{reason}. {CHECK_CONTROLLER}"),
                _ if context.pools.count() > 0 => {
                    format!("It waits for the controller to give it a port of the node's pools. {CHECK_CONTROLLER}")
                }
                _ => format!(
                    "Check that kuryr-controller runs, and that this node is called {} in Kubernetes.",
                    self.context.settings.node_name.value
                ),
            };
            let cause = format!("The pod has no Neutron port after {} s. {advice}", port_timeout.as_secs());
            Err(self.timed_out("CNITimeoutKuryrPortRegistry", cause))
        })
    }

    /// Attaches all interfaces or none. Returns `None` if the ports are no longer valid for this pod, for example
    /// because another pod got one first.
    async fn attach_all(
        &mut self,
        wanted: Vec<Attachment>,
        assigned: &AssignedPorts,
    ) -> Result<Option<Vec<Attachment>>, Error> {
        let context = self.context;
        let mut attached = Vec::new();
        // An earlier attempt that was interrupted by a crash may have left this sandbox on a port that has been
        // replaced since.
        for earlier in wanted.iter().take(1).flat_map(|first| context.attachments.of_sandbox(&first.key)) {
            if wanted.iter().all(|it| it.wiring.port != earlier.wiring.port) {
                context.detach_one(&earlier).await?;
            }
        }
        for next in wanted {
            let key = next.key.clone();
            match self.attach(next, assigned).await {
                Ok(Some(attachment)) => attached.push(attachment),
                failed => {
                    if !attached.is_empty()
                        && let Err(error) = context.detach(&key).await
                    {
                        warn!("The other interfaces beside {key} are left for the runtime's DEL to remove: {error}");
                    }
                    return failed.map(|_| None);
                }
            }
        }
        Ok(Some(attached))
    }

    async fn attach(&mut self, wanted: Attachment, assigned: &AssignedPorts) -> Result<Option<Attachment>, Error> {
        let context = self.context;
        let port = &wanted.wiring.port.clone();
        let tap = port.tap_name();
        context.free_vlan(&wanted.wiring).await?;
        let _guard = unless_cancelled(self.cancellations, context.link_locks.lock(&tap)).await?;
        if !assigned.is_valid(context) {
            return Ok(None);
        }
        if let Some(holder) = context.attachments.of_link(&tap).filter(|holder| holder.complete) {
            if holder.key == wanted.key {
                // This is a repeated call, because the runtime or the CNI plugin never got the first answer.
                if context.verify(self.netns.clone(), &holder).await.is_ok() {
                    return Ok(Some(holder));
                }
            } else if context.is_alive(&holder) && context.open_netns(&holder.netns).is_ok() {
                // A runtime ends one sandbox before it starts the next, so this call is the stale one.
                let cause = format!("Port {port} is in use as {}. If that sandbox is dead, delete the pod", holder.key);
                return Err(Code::TryAgain.because(cause));
            }
        }
        let parked_row = |switch: &Switch| {
            let end = assigned.claim_on(port).map(|_| context.pod_end(port, Some(&wanted.wiring.plug), Some(switch)));
            switch
                .interface_of(&Devices::of(port))
                .filter(|_| end == Some(PodEnd::Parked))
                .map(|(row, _)| row.to_owned())
        };
        let parked_row = context.ovsdb.read(parked_row).flatten();
        assigned.hold(context, port)?;
        if parked_row.is_none() {
            context.unplug(&tap).await?;
        }
        let plugged = self.plug(wanted, assigned, parked_row).await;
        if plugged.is_err()
            && let Err(error) = context.unplug(&tap).await
        {
            warn!("{tap} is left for the runtime's DEL to remove: {error}");
        }
        plugged.map(Some)
    }

    async fn plug(
        &mut self,
        mut attachment: Attachment,
        assigned: &AssignedPorts,
        parked_row: Option<String>,
    ) -> Result<Attachment, Error> {
        let context = self.context;
        attachment.wiring.mac = context.mac_for(&attachment.wiring);
        let Wiring { port, mac, plug, mtu, .. } = &attachment.wiring.clone();
        context.attachments.write(&attachment)?;
        attachment.wiring.routes = context.attach_to_sandbox(&self.netns, &attachment, parked_row.is_some()).await?;
        let service_routes = pod_routes(context);
        if !service_routes.is_empty() && attachment.takes_service_routes() {
            sandbox::set_service_routes(self.netns.clone(), attachment.key.interface.clone(), service_routes.clone())
                .await?;
        }
        if attachment.further.is_none() {
            clients::add_pod(context, &self.netns, assigned.kuryr_port.spec.hook_bypass).await?;
        }
        let row = match parked_row {
            Some(row) => Some(row),
            None => context.add_to_switch(port, *mac, plug, *mtu, ("kuryr-pod", &attachment.pod.to_string())).await?,
        };
        self.end_phase("plug");
        match row {
            Some(row) => self.await_switch(&row, port, assigned).await?,
            None => self.await_hypervisor(&attachment, assigned).await?,
        }
        self.end_phase("traffic");
        if assigned.claim_on(port).is_none() {
            context.announce_addresses(&self.netns, &attachment).await;
        }
        context.publish_socket(&attachment)?;
        attachment.complete = true;
        context.attachments.write(&attachment)?;
        context.sandbox_added.send_replace(());
        if service_routes != pod_routes(context) {
            context.pod_routes_outdated.notify_one();
        }
        Ok(attachment)
    }

    fn timed_out(&self, reason: &'static str, cause: String) -> Error {
        self.context.events.warn(self.watch.reference(), reason, cause.clone(), None);
        Code::TryAgain.because(cause)
    }
}
