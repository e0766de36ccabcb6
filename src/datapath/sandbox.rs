//! Configures and checks the addresses and routes of an interface inside a sandbox, whatever kind of link it is.

use std::net::{IpAddr, UdpSocket};
use std::time::Duration;

use futures::TryStreamExt;
use rtnetlink::LinkUnspec;
use rtnetlink::packet_route::neighbour::{NeighbourAddress, NeighbourAttribute, NeighbourMessage, NeighbourState};
use tokio::time::{Instant, sleep};

use super::links::{Link, Links, set_ipv6_disabled, to_io_error};
use super::netns::{Netns, on_throwaway_thread};
use super::routes::MAIN_TABLE;
use super::{Doing, Error};
use crate::api::Mac;
use crate::api::attachment::Wiring;
use crate::api::vif::Route;
use crate::api::wiring::source_routes;

/// Once the pause between probes has grown to this, we force a new ARP or neighbour request for each probe. The kernel
/// would send only one a second.
const GATEWAY_PROBE_INTERVAL: Duration = Duration::from_millis(50);
const DISCARD_PORT: u16 = 9;

/// Brings the link up with its addresses and routes. Returns the routes that were added; existing ones are left alone.
pub(super) async fn configure(pod: &Links, name: &str, wiring: &Wiring) -> Result<Vec<Route>, Error> {
    if wiring.addresses.iter().any(|address| address.address.addr().is_ipv6()) {
        set_ipv6_disabled(name, false)
            .doing(format!("turn on IPv6 on the pod's {name}, whose MTU is {}", wiring.mtu))?;
    }
    let link = pod.require(name).await?;
    let bring_up = async || pod.bring_up(&link).await.doing(format!("bring up the pod's {name}"));
    // An ipvlan announces its addresses only as it comes up, so it gets them first.
    if !link.is_ipvlan {
        bring_up().await?;
    }
    for address in wiring.addresses.iter().map(|address| address.address) {
        pod.add_address(&link, address).await.doing(format!("give the pod the address {address}"))?;
    }
    if link.is_ipvlan {
        bring_up().await?;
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

/// Replaces the pod's routes to kube-proxy. They change while the pod runs, so they are not part of its [`Wiring`].
pub async fn set_service_routes(netns: Netns, name: String, mut routes: Vec<Route>) -> Result<(), Error> {
    on_throwaway_thread(async move |thread| {
        thread.enter(&netns)?;
        let pod = Links::open(&thread)?;
        let link = pod.require(&name).await?;
        let addresses = pod.addresses(&link).await.doing("list the pod's addresses")?;
        // A pod that started before `pod_subnet` changed is not on the same subnet as the node's port.
        routes.retain(|route| route.gateway.is_some_and(|hop| addresses.iter().any(|subnet| subnet.contains(&hop))));
        pod.set_own_routes(&link, MAIN_TABLE, &routes, None).await.doing("route the pod to kube-proxy")
    })
    .await
}

/// Makes packets from a further interface's addresses leave through that interface.
pub async fn route_by_source(netns: Netns, name: String, wiring: Wiring) -> Result<(), Error> {
    on_throwaway_thread(async move |thread| {
        thread.enter(&netns)?;
        let pod = Links::open(&thread)?;
        let sources = Vec::from_iter(wiring.addresses.iter().map(|it| it.address.addr()));
        let routed = pod.route_sources(&pod.require(&name).await?, &sources, &source_routes(&wiring)).await;
        routed.doing(format!("route what the pod sends from {name}"))
    })
    .await
}

/// Sends a gratuitous ARP and a neighbour advertisement.
pub async fn announce_addresses(netns: Netns, name: String, mac: Mac) -> Result<(), Error> {
    on_throwaway_thread(async move |thread| {
        thread.enter(&netns)?;
        announce_on_link(&Links::open(&thread)?, &name, mac).await
    })
    .await
}

/// Sets the link's MAC address to its current value, which makes the kernel announce its addresses. That way the daemon
/// needs no raw socket. The kernel also flushes all neighbour entries, including permanent ones.
pub(super) async fn announce_on_link(pod: &Links, name: &str, mac: Mac) -> Result<(), Error> {
    enable_announcements(name)?;
    let same = LinkUnspec::new_with_index(pod.require(name).await?.index).address(mac.0.into());
    pod.change(same.build()).await.doing(format!("announce the addresses of {name}")).map(drop)
}

/// Makes the kernel announce the link's addresses whenever the link comes up or gets a MAC address.
pub(super) fn enable_announcements(name: &str) -> Result<(), Error> {
    // This fails harmlessly if the kernel has no IPv6.
    let _ = std::fs::write(format!("/proc/sys/net/ipv6/conf/{name}/ndisc_notify"), "1");
    std::fs::write(format!("/proc/sys/net/ipv4/conf/{name}/arp_notify"), "1")
        .doing(format!("announce the addresses of {name}"))
}

/// Returns whether the gateway answers ARP or neighbour discovery within `timeout`, which shows that the port carries
/// traffic.
pub async fn probe_gateway(
    netns: Netns,
    name: String,
    own: IpAddr,
    gateway: IpAddr,
    timeout: Duration,
) -> Result<bool, Error> {
    on_throwaway_thread(async move |thread| {
        thread.enter(&netns)?;
        let pod = Links::open(&thread)?;
        let began = Instant::now();
        let link = pod.require(&name).await?;
        let socket = UdpSocket::bind((own, 0)).doing("call the gateway")?;
        let mut pause = Duration::from_millis(2);
        while began.elapsed() < timeout {
            let _ = socket.send_to(&[], (gateway, DISCARD_PORT));
            sleep(pause).await;
            match neighbour(&pod, &link, gateway).await? {
                Some(entry) if entry.header.state == NeighbourState::Reachable => return Ok(true),
                // Deleting the entry makes the kernel ask again. But a reply that arrives while there is no entry is
                // dropped, so the pause grows to give a slow gateway time.
                Some(entry) if pause >= GATEWAY_PROBE_INTERVAL => drop(pod.0.neighbours().del(entry).execute().await),
                _ => {}
            }
            pause = (pause * 3 / 2).min(Duration::from_secs(1));
        }
        Ok(false)
    })
    .await
}

async fn neighbour(pod: &Links, link: &Link, address: IpAddr) -> Result<Option<NeighbourMessage>, Error> {
    let wanted = NeighbourAttribute::Destination(match address {
        IpAddr::V4(address) => NeighbourAddress::Inet(address),
        IpAddr::V6(address) => NeighbourAddress::Inet6(address),
    });
    let all: Vec<_> = pod
        .0
        .neighbours()
        .get()
        .execute()
        .try_collect()
        .await
        .map_err(to_io_error)
        .doing("list the pod's neighbours")?;
    Ok(all.into_iter().find(|entry| entry.header.ifindex == link.index && entry.attributes.contains(&wanted)))
}

/// Fails with the first difference between `wiring` and the sandbox's actual state.
pub async fn verify(netns: Netns, name: String, wiring: Wiring) -> Result<(), Error> {
    on_throwaway_thread(async move |thread| {
        let require_up = async |links: &Links, name: &str| match links.require(name).await? {
            link if link.is_up => Ok(link),
            _ => Err(Error(format!("Link {name} is down"))),
        };
        if wiring.plug.has_veth() {
            require_up(&Links::open(&thread)?, &wiring.port.tap_name()).await?;
        }
        thread.enter(&netns)?;
        let pod = Links::open(&thread)?;
        let addresses = pod.addresses(&require_up(&pod, &name).await?).await.doing("list the pod's addresses")?;
        if let Some(missing) = wiring.addresses.iter().find(|wanted| !addresses.contains(&wanted.address)) {
            return Err(Error(format!("The pod's {name} lacks the address {}", missing.address)));
        }
        let routes = pod.routes_besides(None).await.doing("list the pod's routes")?;
        match wiring.routes.iter().find(|wanted| routes.iter().all(|route| route.destination != wanted.destination)) {
            Some(missing) => Err(Error(format!("The pod lacks the route to {}", missing.destination))),
            None => Ok(()),
        }
    })
    .await
}
