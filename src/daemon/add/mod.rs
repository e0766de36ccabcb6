//! CNI ADD: wait for the pod's ports, plug all of them or none, and answer once traffic can flow.

mod traffic;

use std::path::{Path, PathBuf};
use std::sync::Arc;

use tokio::time::{Instant, timeout};
use tokio_util::sync::CancellationToken;
use tracing::{info, warn};

use super::Daemon;
use super::pod_port::PodPort;
use crate::cni::{Call, Code, Error, PodIdentity};
use crate::datapath::netns::Netns;
use crate::datapath::ovsdb::Switch;
use crate::datapath::{self, sandbox};
use crate::model::Id;
use crate::model::attachment::Sandbox;
use crate::model::attachment::{Attachment, Slot, SlotState, Wiring};
use crate::model::kuryr_port::KuryrPort;
use crate::model::plug::Devices;
use crate::model::pool::Claim;
use crate::model::vif::Vif;
use crate::plan::pools::node::PodEnd;
use crate::plan::wiring::attachments;
use crate::runtime::metrics;

impl From<datapath::Error> for Error {
    fn from(error: datapath::Error) -> Self {
        Code::Datapath.because(error)
    }
}

/// The ports that a pod's KuryrPort names.
struct Offer {
    record: Arc<KuryrPort>,
    /// The first interface's.
    vif: Vif,
    /// If that is from a pool.
    claim: Option<Claim>,
}

impl Offer {
    fn stands(&self, daemon: &Daemon) -> bool {
        self.claim.as_ref().is_none_or(|claim| daemon.may_hold(claim, &self.record.spec.pod_uid))
            && daemon.may_plug(&self.record)
    }

    fn claim_on(&self, port: &Id) -> Option<&Claim> {
        self.claim.as_ref().filter(|claim| claim.port == *port)
    }

    fn note(&self, daemon: &Daemon, port: &Id, state: SlotState) -> Result<(), Error> {
        let Some(Claim { port, generation }) = self.claim_on(port).cloned() else { return Ok(()) };
        daemon.slots.write(&Slot { port, generation, state })
    }
}

/// One ADD under way.
struct Adding<'a> {
    daemon: &'a Daemon,
    port: PodPort<'a>,
    netns: Netns,
    /// Only waits are cut short by these. A change to the node is always finished, and then undone.
    give_up: [&'a CancellationToken; 2],
    phase_began: Instant,
}

async fn unless_cancelled<T>(tokens: [&CancellationToken; 2], wait: impl Future<Output = T>) -> Result<T, Error> {
    let outcome = tokens[0].run_until_cancelled(tokens[1].run_until_cancelled(wait)).await.flatten();
    outcome.ok_or_else(|| Code::TryAgain.because("The call was withdrawn, or overtaken by another for this sandbox"))
}

impl Daemon {
    pub(super) async fn add(
        &self,
        call: &Call,
        sandbox: &Sandbox,
        pod: &PodIdentity,
        give_up: &CancellationToken,
    ) -> Result<(Vec<Attachment>, Vif), Error> {
        let began = Instant::now();
        let netns = self.open_netns(&sandbox.netns)?;
        let turn = self.sandbox_turns.take(&sandbox.key).await;
        let (port, give_up) = (PodPort::follow(self, pod), [give_up, &turn.overtaken]);
        let mut adding = Adding { daemon: self, port, netns, give_up, phase_began: began };
        let (attached, vif) = loop {
            let offer = adding.await_offer().await?;
            adding.end_phase("port");
            let wanted = attachments(&offer.record, sandbox, &call.network, self.settings.mtu_limit);
            if let Some(attached) = adding.attach_all(wanted, &offer).await? {
                break (attached, offer.vif);
            }
        };
        for attachment @ Attachment { wiring: Wiring { port, plug, .. }, pod: object, .. } in &attached {
            info!(%object, %port, "Pod {object} is {} ({}), after {:.0?}", plug.describe(port), attachment.place(), began.elapsed());
        }
        Ok((attached, vif))
    }

    pub(super) fn open_netns(&self, path: &Path) -> Result<Netns, Error> {
        let seen_from_here: PathBuf = match (&self.settings.host_proc, path.strip_prefix("/proc")) {
            (Some(host_proc), Ok(rest)) => host_proc.join(rest),
            _ => path.into(),
        };
        Netns::open(&seen_from_here).map_err(|error| Code::BadNetns.because(error))
    }
}

impl Adding<'_> {
    fn end_phase(&mut self, phase: &str) {
        let began = std::mem::replace(&mut self.phase_began, Instant::now());
        metrics::POD_START_SECONDS.of([phase]).observe(began.elapsed().as_secs_f64());
    }

    /// A claim that we refuse is reported to the controller, which then offers another port.
    async fn await_offer(&mut self) -> Result<Offer, Error> {
        let (daemon, patience) = (self.daemon, self.daemon.settings.port_timeout);
        let offered = self.port.until(|record| {
            let (vif, claim) = (record.primary_vif().ok()??.clone(), record.claim().map(|(_, claim)| claim));
            Some(Offer { record: record.clone(), vif, claim }).filter(|it| it.stands(daemon))
        });
        let found = unless_cancelled(self.give_up, timeout(patience, offered)).await?;
        found.unwrap_or_else(|_| {
            let advice = match &self.port.api_trouble {
                Some(trouble) => trouble.to_string(),
                None if self.port.has_record() => {
                    "It waits for Neutron to create one. Check that kuryr-controller runs; its Events on the pod say more.".into()
                }
                None if daemon.pools.count() > 0 => "It waits for a port of the node's pools, or for its network or \
                    security groups. Check that kuryr-controller runs; its Events on the pod say which."
                    .into(),
                None => format!(
                    "Check that kuryr-controller runs, and that this node is called {} in Kubernetes.",
                    self.daemon.settings.node_name.value
                ),
            };
            let cause = format!("The pod has no Neutron port after {} s. {advice}", patience.as_secs());
            Err(self.timed_out("CNITimeoutKuryrPortRegistry", cause))
        })
    }

    /// `None` if another pod has got the port first.
    async fn attach_all(&mut self, wanted: Vec<Attachment>, offer: &Offer) -> Result<Option<Vec<Attachment>>, Error> {
        let (daemon, mut attached) = (self.daemon, Vec::new());
        // An attempt that a crash cut short may have left this sandbox on a port that has been replaced since.
        for earlier in wanted.iter().take(1).flat_map(|first| daemon.attachments.of_sandbox(&first.key)) {
            if wanted.iter().all(|it| it.wiring.port != earlier.wiring.port) {
                daemon.detach_one(&earlier).await?;
            }
        }
        for next in wanted {
            let key = next.key.clone();
            match self.attach(next, offer).await {
                Ok(Some(attachment)) => attached.push(attachment),
                failed => {
                    if !attached.is_empty()
                        && let Err(error) = daemon.detach(&key).await
                    {
                        warn!("The other interfaces beside {key} are left for the runtime's DEL to remove: {error}");
                    }
                    return failed.map(|_| None);
                }
            }
        }
        Ok(Some(attached))
    }

    async fn attach(&mut self, wanted: Attachment, offer: &Offer) -> Result<Option<Attachment>, Error> {
        let (daemon, port) = (self.daemon, &wanted.wiring.port.clone());
        let tap = port.tap_name();
        daemon.free_vlan(&wanted.wiring).await?;
        let _turn = unless_cancelled(self.give_up, daemon.link_turns.take(&tap)).await?;
        if !offer.stands(daemon) {
            return Ok(None);
        }
        if let Some(holder) = daemon.attachments.of_link(&tap).filter(|holder| holder.complete) {
            if holder.key == wanted.key {
                // The runtime, or the shim, never got our answer.
                if daemon.verify(self.netns.clone(), &holder).await.is_ok() {
                    return Ok(Some(holder));
                }
            } else if daemon.is_alive(&holder) && daemon.open_netns(&holder.netns).is_ok() {
                // A runtime ends one sandbox before it starts the next, so this call is the latecomer.
                let cause = format!("Port {port} is in use as {}. If that sandbox is dead, delete the pod", holder.key);
                return Err(Code::TryAgain.because(cause));
            }
        }
        let parked_row = |switch: &Switch| {
            let end = offer.claim_on(port).map(|_| daemon.pod_end(port, Some(&wanted.wiring.plug), Some(switch)));
            switch
                .interface_of(&Devices::of(port))
                .filter(|_| end == Some(PodEnd::Parked))
                .map(|(row, _)| row.to_owned())
        };
        let parked_row = daemon.ovsdb.read(parked_row).flatten();
        offer.note(daemon, port, SlotState::Held(offer.record.spec.pod_uid.clone()))?;
        if parked_row.is_none() {
            daemon.unplug(&tap).await?;
        }
        let plugged = self.plug(wanted, offer, parked_row).await;
        if plugged.is_err()
            && let Err(error) = daemon.unplug(&tap).await
        {
            warn!("{tap} is left for the runtime's DEL to remove: {error}");
        }
        plugged.map(Some)
    }

    async fn plug(
        &mut self,
        mut attachment: Attachment,
        offer: &Offer,
        parked_row: Option<String>,
    ) -> Result<Attachment, Error> {
        let (daemon, Wiring { port, mac, plug, mtu, .. }) = (self.daemon, &attachment.wiring.clone());
        daemon.attachments.write(&attachment)?;
        attachment.wiring.routes = daemon.enter_sandbox(&self.netns, &attachment, parked_row.is_some()).await?;
        let service_routes = daemon.pod_routes();
        if !service_routes.is_empty() && attachment.takes_service_routes() {
            sandbox::set_service_routes(self.netns.clone(), attachment.key.interface.clone(), service_routes.clone())
                .await?;
        }
        let row = match parked_row {
            Some(row) => Some(row),
            None => daemon.join_switch(port, *mac, plug, *mtu, ("kuryr-pod", &attachment.pod.to_string())).await?,
        };
        self.end_phase("plug");
        match row {
            Some(row) => self.await_switch(&row, port, offer).await?,
            None => self.await_hypervisor(&attachment).await?,
        }
        self.end_phase("traffic");
        if offer.claim_on(port).is_none() {
            daemon.announce_addresses(&self.netns, &attachment).await;
        }
        daemon.hand_over(&attachment)?;
        attachment.complete = true;
        daemon.attachments.write(&attachment)?;
        if service_routes != daemon.pod_routes() {
            daemon.pod_routes_outdated.notify_one();
        }
        Ok(attachment)
    }

    fn timed_out(&self, reason: &'static str, cause: String) -> Error {
        self.daemon.events.warn(self.port.reference(), reason, cause.clone(), None);
        Code::TryAgain.because(cause)
    }
}
