//! The last stage of a CNI ADD, which waits until a plugged port carries traffic.

use std::time::Duration;

use tokio::time::timeout;

use super::{AddCall, AssignedPorts, unless_cancelled};
use crate::api::Id;
use crate::api::attachment::{Attachment, Wiring};
use crate::cni::{Code, Error};
use crate::datapath::ovsdb::Switch;
use crate::datapath::sandbox;

/// A subnet can have a gateway address without a router, so the pod starts after this time even if the gateway has not
/// answered.
const GATEWAY_TIMEOUT: Duration = Duration::from_secs(10);

impl AddCall<'_> {
    /// Waits until the KuryrPort shows the port as ACTIVE, and fails if the controller withdraws the port. Without
    /// `accept_active`, it waits only for that failure.
    async fn await_neutron(&mut self, port: &Id, assigned: &AssignedPorts, accept_active: bool) -> Result<(), Error> {
        if assigned.is_chosen_by_node {
            // The node chooses only ports that have been ACTIVE, and a KuryrPort may still name another port.
            return if accept_active { Ok(()) } else { std::future::pending().await };
        }
        let settled =
            self.watch.until(|kuryr_port| match kuryr_port.readable_vifs().find(|(_, vif)| vif.port == *port) {
                Some((_, vif)) => (accept_active && vif.active).then_some(Ok(())),
                None => Some(Err(Code::TryAgain.because(format!("kuryr-controller has withdrawn port {port}")))),
            });
        settled.await?
    }

    /// Waits until a nested port works. OVN reports a subport ACTIVE before the hypervisor has its flows, so this also
    /// waits for an answer from the gateway.
    pub(super) async fn await_hypervisor(
        &mut self,
        attachment: &Attachment,
        assigned: &AssignedPorts,
    ) -> Result<(), Error> {
        let port_timeout = self.context.settings.port_timeout;
        let Wiring { port, addresses, .. } = &attachment.wiring;
        unless_cancelled(self.cancellations, timeout(port_timeout, self.await_neutron(port, assigned, true)))
            .await?
            .unwrap_or_else(|_| {
                let advice = "Check kuryr-controller, the node's trunk, and Neutron's agent on its hypervisor";
                let cause =
                    format!("Port {port} is not ACTIVE {} s after it was plugged. {advice}.", port_timeout.as_secs());
                Err(self.timed_out("CNITimedOutWaitingForActiveVIFs", cause))
            })?;
        let mut gateways = addresses.iter().filter_map(|it| Some((it.address.addr(), it.gateway?)));
        let Some((own, gateway)) = gateways.next().filter(|_| attachment.further.is_none()) else { return Ok(()) };
        let name = attachment.interface().into();
        let probe = sandbox::probe_gateway(self.netns.clone(), name, own, gateway, GATEWAY_TIMEOUT);
        if !unless_cancelled(self.cancellations, probe).await?? {
            let message = format!(
                "The gateway {gateway} does not answer on port {port}, so the pod may have no network. Check that its \
                 subnet has a router, and run `kuryrctl explain pod {}`.",
                attachment.pod
            );
            self.context.events.warn(self.watch.reference(), "GatewaySilent", message, None);
        }
        Ok(())
    }

    /// Waits until Open vSwitch has attached the port, and OVN or Neutron's agent has set it up.
    pub(super) async fn await_switch(&mut self, row: &str, port: &Id, assigned: &AssignedPorts) -> Result<(), Error> {
        let ovsdb = &self.context.ovsdb;
        let port_timeout = self.context.settings.port_timeout;
        let cancellations = self.cancellations;
        let attached = ovsdb.until(|switch| {
            let interface = switch.interface_row(row)?;
            match &interface.error {
                Some(error) => Some(Err(Code::Datapath.because(format!("Open vSwitch cannot use the port: {error}")))),
                None => interface.attached.then(|| Ok(switch.runs_ovn())),
            }
        });
        let installed = ovsdb.until(|switch| switch.interface_row(row)?.ovn_installed.then_some(()));
        let flowing = async {
            // With OVN, the KuryrPort's `active` may date from an earlier sandbox. The switch's own `ovn-installed` is
            // more reliable, and comes sooner.
            let trust_neutron = !attached.await?;
            tokio::select! {
                () = installed => Ok(()),
                settled = self.await_neutron(port, assigned, trust_neutron) => settled,
            }
        };
        unless_cancelled(cancellations, timeout(port_timeout, flowing)).await?.unwrap_or_else(|_| {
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
                port_timeout.as_secs()
            );
            assigned.give_up_on(self.context, port)?;
            Err(self.timed_out("CNITimedOutWaitingForActiveVIFs", cause))
        })
    }
}
