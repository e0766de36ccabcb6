//! CNI ADD: wait for the pod's port, plug it, and answer once traffic can flow.

use std::path::{Path, PathBuf};

use serde_json::Value;
use tokio::time::{Instant, timeout};
use tokio_util::sync::CancellationToken;
use tracing::{info, warn};

use super::Daemon;
use super::pod_port::PodPort;
use crate::cni::{Call, Code, Error, PodIdentity, Sandbox, result};
use crate::datapath::netns::Netns;
use crate::datapath::ovsdb::Switch;
use crate::datapath::{self, veth};
use crate::model::attachment::Attachment;
use crate::model::vif::Vif;
use crate::plan::wiring::wiring;

impl From<datapath::Error> for Error {
    fn from(error: datapath::Error) -> Self {
        Code::Datapath.because(error)
    }
}

/// One ADD under way.
struct Adding<'a> {
    daemon: &'a Daemon,
    port: PodPort<'a>,
    netns: Netns,
    /// Only waits are cut short by these. A change to the node is always finished, and then undone.
    give_up: [&'a CancellationToken; 2],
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
    ) -> Result<Value, Error> {
        let began = Instant::now();
        let netns = self.open_netns(&sandbox.netns)?;
        let turn = self.sandbox_turns.take(&sandbox.key).await;
        let mut adding =
            Adding { daemon: self, port: PodPort::follow(self, pod), netns, give_up: [give_up, &turn.overtaken] };
        let vif = adding.await_vif().await?;
        let wanted = Attachment {
            key: sandbox.key.clone(),
            cni_network: call.network.clone(),
            pod: pod.key.clone(),
            netns: sandbox.netns.clone(),
            wiring: wiring(&vif, self.settings.mtu_limit),
            complete: false,
        };
        let Attachment { wiring, key, pod: object, .. } = adding.attach(wanted, &vif).await?;
        let (port, tap) = (&wiring.port, wiring.port.tap_name());
        info!(%object, %port, "Pod {object} is on {} as {tap} ({key}), after {:.0?}", wiring.bridge, began.elapsed());
        Ok(result::render(call, &key.interface, &sandbox.netns, &wiring))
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
    async fn await_vif(&mut self) -> Result<Vif, Error> {
        let patience = self.daemon.settings.port_timeout;
        let found = unless_cancelled(self.give_up, timeout(patience, self.port.until(|vif| vif.cloned()))).await?;
        found.unwrap_or_else(|_| {
            let advice = match &self.port.api_trouble {
                Some(trouble) => trouble.to_string(),
                None if self.port.has_record() => "kuryr-controller is trying; its Events on the pod say more.".into(),
                None => format!(
                    "Check that kuryr-controller runs, and that this node is called {} in Kubernetes.",
                    self.daemon.settings.node_name.value
                ),
            };
            let cause = format!("The pod has no Neutron port after {} s. {advice}", patience.as_secs());
            Err(self.timed_out("CNITimeoutKuryrPortRegistry", cause))
        })
    }

    async fn attach(&mut self, wanted: Attachment, vif: &Vif) -> Result<Attachment, Error> {
        let (daemon, tap) = (self.daemon, wanted.wiring.port.tap_name());
        // An attempt that a crash cut short may have left this sandbox on a port that has been replaced since.
        if daemon.record.of_sandbox(&wanted.key).is_some_and(|earlier| earlier.wiring.port != vif.port) {
            daemon.detach(&wanted.key).await?;
        }
        let _turn = unless_cancelled(self.give_up, daemon.link_turns.take(&tap)).await?;
        if let Some(holder) = daemon.record.of_link(&tap).filter(|holder| holder.complete) {
            if holder.key == wanted.key {
                // The runtime, or the shim, never got our answer.
                if daemon.verify(self.netns.clone(), &holder.key, holder.wiring.clone()).await.is_ok() {
                    return Ok(holder);
                }
            } else if veth::exists(&tap) && daemon.open_netns(&holder.netns).is_ok() {
                // A runtime ends one sandbox before it starts the next, so this call is the latecomer.
                let cause =
                    format!("Port {} is in use as {}. If that sandbox is dead, delete the pod", vif.port, holder.key);
                return Err(Code::TryAgain.because(cause));
            }
        }
        daemon.unplug(&tap).await?;
        let plugged = self.plug(wanted, vif).await;
        if plugged.is_err()
            && let Err(error) = daemon.unplug(&tap).await
        {
            warn!("{tap} is left for the runtime's DEL to remove: {error}");
        }
        plugged
    }

    async fn plug(&mut self, mut attachment: Attachment, vif: &Vif) -> Result<Attachment, Error> {
        let Daemon { ovsdb, record, .. } = self.daemon;
        let wiring = attachment.wiring.clone();
        let software_checksums = ovsdb.read(|switch| switch.needs_software_checksums(&wiring.bridge));
        record.write(&attachment)?;
        let name = attachment.key.interface.clone();
        // If the connection has just been lost, software checksums are the choice that works on every bridge.
        attachment.wiring.routes =
            veth::create(self.netns.clone(), name, wiring, software_checksums != Some(false)).await?;
        let row = ovsdb.plug(&attachment.wiring, &attachment.pod).await?;
        self.await_traffic(&row, vif).await?;
        attachment.complete = true;
        record.write(&attachment)?;
        Ok(attachment)
    }

    async fn await_traffic(&mut self, row: &str, plugged: &Vif) -> Result<(), Error> {
        let (ovsdb, patience, port) = (&self.daemon.ovsdb, self.daemon.settings.port_timeout, &plugged.port);
        let attached = ovsdb.until(|switch| {
            let interface = switch.interface_row(row)?;
            match &interface.error {
                Some(error) => Some(Err(Code::Datapath.because(format!("Open vSwitch cannot use the veth: {error}")))),
                None => interface.attached.then(|| Ok(switch.runs_ovn())),
            }
        });
        let installed = ovsdb.until(|switch| switch.interface_row(row)?.ovn_installed.then_some(()));
        let flowing = async {
            // On OVN an `active` may date from an earlier sandbox, and the switch itself knows better and sooner.
            let trust_neutron = !attached.await?;
            let settled = self.port.until(|vif| match vif.filter(|vif| vif.port == *port) {
                Some(vif) => (trust_neutron && vif.active).then_some(Ok(())),
                None => Some(Err(Code::TryAgain.because(format!("kuryr-controller has withdrawn port {port}")))),
            });
            tokio::select! {
                () = installed => Ok(()),
                settled = settled => settled?,
            }
        };
        unless_cancelled(self.give_up, timeout(patience, flowing)).await?.unwrap_or_else(|_| {
            let diagnose = |switch: &Switch| match switch.interface_row(row) {
                Some(interface) if !interface.attached => "Open vSwitch has not attached it. Check ovs-vswitchd",
                Some(_) if switch.runs_ovn() => {
                    "OVN has not installed it. Check that Neutron has the port, and ovn-controller"
                }
                Some(_) => "Neutron has not reported it ACTIVE. Check kuryr-controller, and the Open vSwitch agent",
                None => "Something has taken it off the bridge. Check what else manages Open vSwitch",
            };
            let advice = ovsdb.read(diagnose).unwrap_or("ovsdb-server does not answer. Check Open vSwitch");
            let cause = format!(
                "Port {port} carries no traffic {} s after it was plugged. {advice} on this node.",
                patience.as_secs()
            );
            Err(self.timed_out("CNITimedOutWaitingForActiveVIFs", cause))
        })
    }

    fn timed_out(&self, reason: &'static str, cause: String) -> Error {
        self.daemon.events.warn(self.port.reference(), reason, cause.clone(), None);
        Code::TryAgain.because(cause)
    }
}
