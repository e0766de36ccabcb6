//! Creates and deletes the veth pair that connects a sandbox to the node.

use rtnetlink::packet_route::link::{InfoData, InfoVeth};
use rtnetlink::{LinkMessageBuilder, LinkUnspec, LinkVeth};

use super::links::{Links, set_ipv6_disabled};
use super::netns::{Netns, on_throwaway_thread};
use super::sandbox::configure;
use super::{Doing, Error, offload};
use crate::api::attachment::Wiring;
use crate::api::vif::Route;
use crate::api::{Id, Mac};

/// Where the pod's end of the veth comes from.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Source {
    New,
    Parked,
}

/// Gives the sandbox its interface. Returns the routes that were added; existing ones are left alone.
///
/// Set `software_checksums` for a userspace bridge, which would not complete offloaded checksums.
pub async fn attach(
    netns: Netns,
    name: String,
    wiring: Wiring,
    source: Source,
    software_checksums: bool,
) -> Result<Vec<Route>, Error> {
    on_throwaway_thread(async move |thread| {
        let host = Links::open(&thread)?;
        let tap = wiring.port.tap_name();
        let inside = LinkUnspec::new_with_name(&name).address(wiring.mac.0.into()).mtu(wiring.mtu);
        let inside = inside.setns_by_fd(netns.raw_fd());
        let name_was_free = match source {
            Source::New => create(&host, &tap, inside, wiring.mtu).await?,
            Source::Parked => {
                let near = host.require(&tap).await?;
                let parked = host.require(&wiring.port.parked_name()).await?;
                if near.mtu != Some(wiring.mtu) {
                    let resized = LinkUnspec::new_with_index(near.index).mtu(wiring.mtu).build();
                    host.change(resized).await.doing(format!("set the MTU of {tap}"))?;
                }
                host.change(inside.index(parked.index).build()).await.doing("move the veth into the pod")?
            }
        };
        if !name_was_free {
            return Err(Error(format!("The pod has an interface named {name} already")));
        }
        let stop_offloading = |link: &str| match software_checksums {
            true => offload::disable_tx_checksum(link).doing(format!("turn off TX offload on {link}")),
            false => Ok(()),
        };
        stop_offloading(&tap)?;
        thread.enter(&netns)?;
        stop_offloading(&name)?;
        configure(&Links::open(&thread)?, &name, &wiring).await
    })
    .await
}

/// Creates a veth for a warm port. Its far end waits on the node, down and without an address, until a pod takes it. A
/// namespace of our own would be tidier, but it would vanish when the daemon stops, and take every warm port with it.
pub async fn park(port: Id, mac: Mac, mtu: u32) -> Result<(), Error> {
    on_throwaway_thread(async move |thread| {
        let far_end = LinkUnspec::new_with_name(&port.parked_name()).address(mac.0.into()).mtu(mtu);
        match create(&Links::open(&thread)?, &port.tap_name(), far_end, mtu).await? {
            true => Ok(()),
            false => Err(Error(format!("The node has a link named {} that is not ours", port.parked_name()))),
        }
    })
    .await
}

/// Returns false if the far end's name is already taken.
pub async fn create(host: &Links, tap: &str, far_end: LinkMessageBuilder<LinkUnspec>, mtu: u32) -> Result<bool, Error> {
    // A userspace bridge copies packets from the host end, so the node's own network stack sees them too. The node must
    // not answer, or the pod would have a path to it that no security group filters.
    let pair =
        LinkVeth::new(tap, "").set_info_data(InfoData::Veth(InfoVeth::Peer(far_end.build()))).mtu(mtu).arp(false);
    if !host.add(pair.build()).await.doing(format!("create the veth {tap}"))? {
        return match host.find(tap).await? {
            Some(_) => Err(Error(format!("The node has a link named {tap} that is not ours"))),
            None => Ok(false),
        };
    }
    // This fails if the kernel has no IPv6, which has the same effect.
    let _ = set_ipv6_disabled(tap, true);
    host.bring_up(&host.require(tap).await?).await.doing(format!("bring up {tap}"))?;
    Ok(true)
}

/// Deleting the host end also deletes the pod's end, so we need not enter the sandbox. A link that is not a veth
/// belongs to a VM, and is left alone.
pub async fn delete(tap: String) -> Result<(), Error> {
    on_throwaway_thread(async move |thread| {
        let host = Links::open(&thread)?;
        match host.find(&tap).await? {
            Some(link) if link.is_veth => host.delete(&link).await.doing(format!("delete {tap}")),
            _ => Ok(()),
        }
    })
    .await
}

/// Returns the name of the host end of the sandbox's veth `name`. It changes nothing in the sandbox.
pub async fn host_end(netns: Netns, name: String) -> Result<Option<String>, Error> {
    let inside = on_throwaway_thread(async move |thread| {
        thread.enter(&netns)?;
        Links::open(&thread)?.find(&name).await
    });
    let peer = inside.await?.filter(|link| link.is_veth).and_then(|link| link.peer);
    Ok(peer.and_then(|index| nix::net::if_::if_indextoname(index).ok()?.into_string().ok()))
}
