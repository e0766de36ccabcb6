//! Plugs and unplugs a port on the node, for each kind of [`Plug`]. The rest of the daemon leaves the differences
//! between them to this file.
//!
//! A port may only be plugged or unplugged while its lock in `link_locks` is held.

use std::path::{Path, PathBuf};
use std::sync::Arc;

use tracing::{info, warn};

use super::NodeContext;
use crate::api::attachment::{Attachment, AttachmentKey, PodEnd, Wiring};
use crate::api::kuryr_port::KuryrPort;
use crate::api::plug::{Devices, MACVLAN_LINK, Plug, SocketMode, SwitchPort};
use crate::api::pod_network::Binding;
use crate::api::vif::Route;
use crate::api::{Id, Mac};
use crate::cni::{Code, Error};
use crate::datapath;
use crate::datapath::nested::ParentLink;
use crate::datapath::netns::Netns;
use crate::datapath::ovsdb::{Device, Switch, UnplugOutcome};
use crate::datapath::{exists, hybrid, macvlan, nested, sandbox, veth, vhostuser, vlan};

impl NodeContext {
    pub async fn parent_link(&self) -> Result<ParentLink, datapath::Error> {
        let mac = self.own_node().and_then(|node| Some(node.parent()?.mac));
        ParentLink::find(self.settings.parent_link.clone(), mac).await
    }

    /// Returns the MAC address for this interface. That of the VIF is outdated if the pod is older than its node's
    /// switch to ipvlan.
    pub fn mac_for(&self, wiring: &Wiring) -> Mac {
        let shared = self.own_node().and_then(|node| node.shared_mac());
        shared.filter(|_| wiring.plug == (Plug::Macvlan {})).unwrap_or(wiring.mac)
    }

    /// Returns true also if the connection to Open vSwitch has just been lost, because software checksums work on every
    /// bridge.
    pub fn needs_software_checksums(&self, bridge: &str) -> bool {
        self.ovsdb.read(|switch| switch.needs_software_checksums(bridge)) != Some(false)
    }

    /// Sets up every part of a pooled port that does not need a pod.
    pub async fn park(&self, port: &Id, binding: &Binding, mtu: u32, pool: &str) -> Result<(), Error> {
        if binding.plug.has_veth() {
            veth::park(port.clone(), binding.mac, mtu).await?;
        }
        self.add_to_switch(port, binding.mac, &binding.plug, mtu, ("kuryr-pool", pool)).await.map(drop)
    }

    /// Unplugs any old attachment that still uses the VLAN id of `wanted`. The id can be reused as soon as its port is
    /// deleted, which may happen before that port's sandbox is removed.
    pub async fn free_vlan(&self, wanted: &Wiring) -> Result<(), Error> {
        let has_same_vlan = |it: &Attachment| {
            matches!(it.wiring.plug, Plug::Vlan(_)) && it.wiring.plug == wanted.plug && it.wiring.port != wanted.port
        };
        for old in self.attachments.all().into_iter().filter(has_same_vlan) {
            let is_named = |kuryr_port: Arc<KuryrPort>| kuryr_port.ports().any(|port| port == old.wiring.port);
            if !self.ports.has_synced() || self.ports.get(&old.pod).is_some_and(is_named) {
                let place = wanted.plug.describe(&wanted.port);
                return Err(
                    Code::TryAgain.because(format!("Pod {} is still {place}. If that stays so, delete it", old.pod))
                );
            }
            self.detach_one(&old).await?;
        }
        Ok(())
    }

    /// Gives the sandbox its interface, unless the port is a vhost-user socket. Returns the routes that were added.
    pub async fn attach_to_sandbox(
        &self,
        netns: &Netns,
        attachment: &Attachment,
        is_parked: bool,
    ) -> Result<Vec<Route>, Error> {
        let name = attachment.interface().to_owned();
        let wiring = attachment.wiring.clone();
        let routes = match &attachment.wiring.plug {
            Plug::Veth(bridge) | Plug::Hybrid(bridge) => {
                let source = if is_parked { veth::Source::Parked } else { veth::Source::New };
                veth::attach(netns.clone(), name, wiring, source, self.needs_software_checksums(bridge)).await?
            }
            Plug::Vlan(id) => vlan::attach(self.parent_link().await?, *id, netns.clone(), name, wiring).await?,
            Plug::Macvlan {} => {
                let _guard = self.link_locks.lock(&MACVLAN_LINK.into()).await;
                macvlan::attach(self.parent_link().await?, netns.clone(), name, wiring).await?
            }
            Plug::VhostUser { .. } => return Ok(wiring.routes),
        };
        if let Some(name) = &attachment.further {
            sandbox::route_by_source(netns.clone(), name.clone(), attachment.wiring.clone()).await?;
        }
        Ok(routes)
    }

    /// Adds the port to Open vSwitch, and returns the UUID of its Interface row. Returns `None` for a nested port.
    pub async fn add_to_switch(
        &self,
        port: &Id,
        mac: Mac,
        plug: &Plug,
        mtu: u32,
        label: (&str, &str),
    ) -> Result<Option<String>, Error> {
        let Some(place) = plug.switch_port(port) else { return Ok(None) };
        let device = match plug {
            Plug::VhostUser { mode: SocketMode::Client, .. } => Device::ServedSocket { mtu },
            Plug::VhostUser { .. } => Device::SocketAt { path: self.settings.sockets.for_pods.join(&place.name), mtu },
            _ => Device::Link,
        };
        if let Plug::Hybrid(bridge) = plug {
            hybrid::bridge(Devices::of(port), mtu, self.needs_software_checksums(bridge)).await?;
        }
        Ok(Some(self.ovsdb.plug(&place, device, port, mac, label).await?))
    }

    /// Announces the pod's addresses to its neighbours. A pod can ask for an address that another pod has just
    /// released, and the neighbours would keep using the old MAC address for most of a minute.
    pub async fn announce_addresses(&self, netns: &Netns, attachment: &Attachment) {
        let name = attachment.interface().into();
        let Wiring { mac, plug, .. } = &attachment.wiring;
        // A vhost-user socket has no link, and a macvlan was announced when it was attached.
        if !matches!(plug, Plug::VhostUser { .. } | Plug::Macvlan {})
            && let Err(error) = sandbox::announce_addresses(netns.clone(), name, *mac).await
        {
            warn!("The neighbours of pod {} may be slow to find it: {error}", attachment.pod);
        }
    }

    /// Makes a vhost-user socket available to the pod. This is the last step of an ADD, once the port carries traffic.
    pub fn publish_socket(&self, attachment: &Attachment) -> Result<(), Error> {
        match attachment.wiring.plug {
            Plug::VhostUser { mode, .. } => Ok(vhostuser::publish(attachment, mode, &self.settings.sockets)?),
            _ => Ok(()),
        }
    }

    /// Removes all that exists of the port with this tap name, even if no attachment is stored for it. The stored
    /// attachment is removed last, so that the call can be retried after a failure.
    pub async fn unplug(&self, tap: &str) -> Result<(), Error> {
        let attachment = self.attachments.of_link(tap);
        match attachment.as_ref().map(|it| (it, &it.wiring.plug)) {
            Some((attachment, Plug::Vlan(_) | Plug::Macvlan {})) => self.unplug_nested(attachment).await?,
            Some((attachment, Plug::VhostUser { .. })) => {
                vhostuser::unpublish(attachment, &self.settings.sockets)?;
                self.remove_from_switch(tap, Some(&attachment.wiring)).await?;
            }
            None if self.is_nested() && self.ovsdb.read(|_| ()).is_none() => {}
            _ => self.remove_from_switch(tap, attachment.as_ref().map(|it| &it.wiring)).await?,
        }
        self.attachments.remove(tap)
    }

    pub async fn unplug_nested(&self, attachment: &Attachment) -> Result<(), Error> {
        let Wiring { port, plug, addresses, .. } = &attachment.wiring;
        // If the network namespace is gone, the kernel has already deleted its links.
        if let Ok(netns) = self.open_netns(&attachment.netns) {
            nested::delete(netns, attachment.interface().into(), attachment.wiring.clone()).await?;
        }
        if *plug == (Plug::Macvlan {}) {
            let _guard = self.link_locks.lock(&MACVLAN_LINK.into()).await;
            let is_another = |it: &Attachment| it.wiring.plug == *plug && it.wiring.port != *port;
            match self.attachments.all().iter().any(is_another) {
                true => macvlan::unroute(addresses.iter().map(|it| it.address.addr()).collect()).await?,
                false => macvlan::delete_nodes_link().await?,
            }
        }
        Ok(())
    }

    async fn remove_from_switch(&self, tap: &str, wiring: Option<&Wiring>) -> Result<(), Error> {
        let devices = Devices::from_device_name(tap);
        let recorded =
            wiring.and_then(|wiring| wiring.plug.switch_port(&wiring.port)).map(|SwitchPort { name, .. }| name);
        let seen = || self.ovsdb.read(|switch| Some(switch.interface_of(&devices)?.1.name.clone())).flatten();
        let name = recorded.or_else(seen).unwrap_or_else(|| tap.into());
        if self.ovsdb.unplug(&name).await? == UnplugOutcome::Foreign {
            return Ok(());
        }
        if exists(tap) {
            veth::delete(tap.into()).await?;
        }
        vhostuser::remove_socket(&devices.socket, &self.settings.sockets)?;
        Ok(hybrid::delete(devices).await?)
    }

    /// Fails with the first difference between the attachment and the actual state of the node.
    pub async fn verify(&self, netns: Netns, attachment: &Attachment) -> Result<(), datapath::Error> {
        let wiring = &attachment.wiring;
        if let Some(place) = wiring.plug.switch_port(&wiring.port) {
            self.ovsdb.verify(&wiring.port, &place).await?;
        }
        match wiring.plug {
            Plug::VhostUser { .. } => vhostuser::verify(attachment, &self.settings.sockets),
            _ => sandbox::verify(netns, attachment.interface().into(), wiring.clone()).await,
        }
    }

    /// Whether the attachment's sandbox still exists. A veth is deleted together with the sandbox, so it gives the
    /// answer even if the path of the network namespace no longer does.
    pub fn is_alive(&self, attachment: &Attachment) -> bool {
        match attachment.wiring.plug.has_veth() {
            true => exists(&attachment.wiring.port.tap_name()),
            false => self.open_netns(&attachment.netns).is_ok(),
        }
    }

    /// Returns where the pod's end of a pooled port is. `plug` is the one that the pool lists for the port.
    pub fn pod_end(&self, port: &Id, plug: Option<&Plug>, switch: Option<&Switch>) -> PodEnd {
        let devices = Devices::of(port);
        let if_on_switch = || {
            if switch.is_some_and(|it| it.interface_of(&devices).is_some()) { PodEnd::Parked } else { PodEnd::Absent }
        };
        match plug {
            _ if self.attachments.has_link(&devices.tap) => PodEnd::InSandbox,
            Some(Plug::Vlan(_) | Plug::Macvlan {}) => PodEnd::Parked,
            Some(Plug::VhostUser { .. }) => if_on_switch(),
            _ if exists(&port.parked_name()) => if_on_switch(),
            // The stored attachment has been lost, but the pod's end is in some network namespace.
            _ if exists(&devices.tap) => PodEnd::InSandbox,
            _ => PodEnd::Absent,
        }
    }

    /// Unplugs all interfaces of a sandbox, whose lock the caller must hold. It continues after a failure, and returns
    /// the first error.
    pub async fn detach(&self, key: &AttachmentKey) -> Result<(), Error> {
        let mut outcome = Ok(());
        for attachment in self.attachments.of_sandbox(key).iter().rev() {
            outcome = outcome.and(self.detach_one(attachment).await);
        }
        outcome
    }

    pub async fn detach_one(&self, attachment: &Attachment) -> Result<(), Error> {
        let Attachment { wiring: Wiring { port, .. }, pod: object, key, .. } = attachment;
        let tap = port.tap_name();
        let _guard = self.link_locks.lock(&tap).await;
        // A newer sandbox may have taken the port over while we waited.
        if self.attachments.of_link(&tap).is_some_and(|holder| holder.key == *key) {
            self.unplug(&tap).await?;
            info!(%object, %port, "Pod {object} is unplugged ({})", attachment.interface_key());
        }
        Ok(())
    }

    pub fn open_netns(&self, path: &Path) -> Result<Netns, Error> {
        let seen_from_here: PathBuf = match (&self.settings.host_proc, path.strip_prefix("/proc")) {
            (Some(host_proc), Ok(rest)) => host_proc.join(rest),
            _ => path.into(),
        };
        Netns::open(&seen_from_here).map_err(|error| Code::BadNetns.because(error))
    }
}

impl From<datapath::Error> for Error {
    fn from(error: datapath::Error) -> Self {
        Code::Datapath.because(error)
    }
}
