//! A veth from the node into a sandbox.

use std::net::IpAddr;

use rtnetlink::packet_route::link::{InfoData, InfoVeth};
use rtnetlink::{LinkUnspec, LinkVeth};

use super::links::Links;
use super::netns::{Netns, on_throwaway_thread};
use super::{Doing, Error, offload};
use crate::model::attachment::Wiring;
use crate::model::vif::Route;

/// Makes the veth and sets up the pod's end. Returns the routes that were added: one that exists is left alone.
///
/// `software_checksums` is for a userspace bridge that would not complete offloaded ones.
pub async fn create(netns: Netns, name: String, wiring: Wiring, software_checksums: bool) -> Result<Vec<Route>, Error> {
    on_throwaway_thread(async move |thread| {
        let (host, tap) = (Links::open(&thread)?, wiring.port.tap_name());
        // Made in place. Moving a link into a namespace afterwards takes twenty times as long.
        let inside = LinkUnspec::new_with_name(&name).address(wiring.mac.0.into()).mtu(wiring.mtu);
        let peer = InfoVeth::Peer(inside.setns_by_fd(netns.raw_fd()).build());
        // A userspace bridge copies packets from the host end, so the node's own stack sees them too. It must not
        // answer, or the pod would have a way to the node that no security group covers.
        let pair = LinkVeth::new(&tap, &name).set_info_data(InfoData::Veth(peer)).mtu(wiring.mtu).arp(false);
        if !host.add(pair.build()).await.doing(format!("create the veth {tap}"))? {
            return Err(Error(match host.find(&tap).await? {
                Some(_) => format!("The node has a link named {tap} that is not ours"),
                None => format!("The pod has an interface named {name} already"),
            }));
        }
        // It fails where IPv6 is absent, which serves as well.
        let _ = set_ipv6_disabled(&tap, true);
        let stop_offloading = |link: &str| match software_checksums {
            true => offload::disable_tx_checksum(link).doing(format!("turn off TX offload on {link}")),
            false => Ok(()),
        };
        stop_offloading(&tap)?;
        host.bring_up(&host.require(&tap).await?).await.doing(format!("bring up {tap}"))?;

        thread.enter(&netns)?;
        stop_offloading(&name)?;
        configure(&Links::open(&thread)?, &name, &wiring).await
    })
    .await
}

async fn configure(pod: &Links, name: &str, wiring: &Wiring) -> Result<Vec<Route>, Error> {
    if wiring.addresses.iter().any(|address| address.address.addr().is_ipv6()) {
        set_ipv6_disabled(name, false)
            .doing(format!("turn on IPv6 on the pod's {name}, whose MTU is {}", wiring.mtu))?;
    }
    let link = pod.require(name).await?;
    pod.bring_up(&link).await.doing(format!("bring up the pod's {name}"))?;
    for address in wiring.addresses.iter().map(|address| address.address) {
        pod.add_address(&link, address).await.doing(format!("give the pod the address {address}"))?;
    }
    let on_subnet = |gateway: IpAddr| wiring.addresses.iter().any(|address| address.address.contains(&gateway));
    let mut added = Vec::new();
    for route in &wiring.routes {
        let off_subnet = route.gateway.is_some_and(|gateway| !on_subnet(gateway));
        if pod.add_route(&link, route, off_subnet).await.doing(format!("add the route to {}", route.destination))? {
            added.push(route.clone());
        }
    }
    Ok(added)
}

/// In the current thread's namespace. It writes only if it must, since `/proc/sys` may be read-only.
fn set_ipv6_disabled(link: &str, disabled: bool) -> std::io::Result<()> {
    let (path, wanted) = (format!("/proc/sys/net/ipv6/conf/{link}/disable_ipv6"), if disabled { "1" } else { "0" });
    if std::fs::read_to_string(&path)?.trim() == wanted { Ok(()) } else { std::fs::write(path, wanted) }
}

/// Deleting the host end takes the pod's with it, so no namespace is entered. A link that is no veth is a VM's.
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

pub fn exists(tap: &str) -> bool {
    nix::net::if_::if_nametoindex(tap) != Err(nix::errno::Errno::ENODEV)
}

/// Fails with the first difference between `wiring` and what is there.
pub async fn verify(netns: Netns, name: String, wiring: Wiring) -> Result<(), Error> {
    on_throwaway_thread(async move |thread| {
        let require_up = async |links: &Links, name: &str| match links.require(name).await? {
            link if link.is_up => Ok(link),
            _ => Err(Error(format!("Link {name} is down"))),
        };
        require_up(&Links::open(&thread)?, &wiring.port.tap_name()).await?;
        thread.enter(&netns)?;
        let pod = Links::open(&thread)?;
        let addresses = pod.addresses(&require_up(&pod, &name).await?).await.doing("list the pod's addresses")?;
        if let Some(missing) = wiring.addresses.iter().find(|wanted| !addresses.contains(&wanted.address)) {
            return Err(Error(format!("The pod's {name} lacks the address {}", missing.address)));
        }
        let destinations = pod.route_destinations().await.doing("list the pod's routes")?;
        match wiring.routes.iter().find(|wanted| !destinations.contains(&wanted.destination)) {
            Some(missing) => Err(Error(format!("The pod lacks the route to {}", missing.destination))),
            None => Ok(()),
        }
    })
    .await
}
