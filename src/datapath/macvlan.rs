//! Gives a sandbox a macvlan on the VM's interface, and routes traffic between the node and that sandbox.
//!
//! A parent interface cannot talk to its own macvlans, but they can talk to each other. So the node gets a macvlan too,
//! which has no address. All of this holds for ipvlans too, which a sandbox gets if its MAC address is the VM's.

use std::net::IpAddr;

use rtnetlink::packet_route::link::MacVlanMode;
use rtnetlink::{LinkMacVlan, LinkMessageBuilder};

use super::ipvlan::{self, ipvlan};
use super::links::{Link, Links, to_io_error};
use super::nested::ParentLink;
use super::netns::{Netns, on_throwaway_thread};
use super::sandbox::{announce_on_link, configure, enable_announcements};
use super::{Doing, Error};
use crate::api::Mac;
use crate::api::attachment::Wiring;
use crate::api::plug::{IPVLAN_LINK, MACVLAN_LINK};
use crate::api::vif::Route;

const NODE_LINKS: [&str; 2] = [MACVLAN_LINK, IPVLAN_LINK];

fn macvlan(name: &str) -> LinkMessageBuilder<LinkMacVlan> {
    LinkMessageBuilder::<LinkMacVlan>::new(name).mode(MacVlanMode::Bridge)
}

/// Returns the routes that were added.
pub async fn attach(parent: ParentLink, netns: Netns, name: String, wiring: Wiring) -> Result<Vec<Route>, Error> {
    on_throwaway_thread(async move |thread| {
        let host = Links::open(&thread)?;
        let is_ipvlan = parent.0.mac == Some(wiring.mac);
        let (node_link, node_mac) = match is_ipvlan {
            true => (ipvlan::ensure_node_link(&host, &parent).await?, wiring.mac),
            false => (ensure_node_link(&host, &parent).await?, node_link_mac(&parent)),
        };
        let own_addresses = host.addresses(&parent.0).await;
        let mut own_addresses = own_addresses.doing("list the node's addresses")?;
        own_addresses.retain(|it| !matches!(it.addr(), IpAddr::V6(address) if address.is_unicast_link_local()));
        let is_created = match is_ipvlan {
            true => parent.create_child_link(&thread, ipvlan(&name), (&netns, &name), &wiring).await?,
            false => parent.create_child_link(&thread, macvlan(&name), (&netns, &name), &wiring).await?,
        };
        if !is_created {
            return Err(Error(format!("The pod has an interface named {} already", wiring.port.tap_name())));
        }
        let pod = Links::open(&thread)?;
        // If announcing fails, the pod still works, though slowly at first.
        let _ = enable_announcements(&name);
        let routes = configure(&pod, &name, &wiring).await?;
        let inside = pod.require(&name).await?;
        if !is_ipvlan {
            // This must come first, because it flushes the neighbour entries that are added below.
            let _ = announce_on_link(&pod, &name, wiring.mac).await;
        }

        for address in wiring.addresses.iter().map(|it| it.address.addr()) {
            let node_addresses =
                Vec::from_iter(own_addresses.iter().map(|it| it.addr()).filter(|it| it.is_ipv4() == address.is_ipv4()));
            for node in &node_addresses {
                // Without a static entry, Neutron's switch would answer for the node with the parent's MAC address.
                let neighbour = pod.0.neighbours().add(inside.index, *node).link_layer_address(&node_mac.0);
                neighbour
                    .replace()
                    .execute()
                    .await
                    .map_err(to_io_error)
                    .doing("add the node to the pod's neighbour table")?;
                pod.route_host(&inside, *node, None).await.doing("route the pod to its node")?;
            }
            // The source must be an address with a subnet. The kernel lists the newest IPv6 address first, and that may
            // be our forwarding address, which has none.
            let has_subnet = |node: &&IpAddr| {
                own_addresses.iter().any(|it| it.addr() == **node && it.prefix_len() < it.max_prefix_len())
            };
            let source = node_addresses.iter().find(has_subnet).or(node_addresses.first()).copied();
            host.route_host(&node_link, address, source).await.doing("route the node to the pod")?;
        }
        Ok(routes)
    })
    .await
}

/// Returns the parent's MAC address with a locally administered prefix. It must be the same each time that the link is
/// created, because pods have static neighbour entries for it.
fn node_link_mac(parent: &ParentLink) -> Mac {
    let mut mac = parent.0.mac.unwrap_or(Mac([0; 6]));
    mac.0[0] = if mac.0[0] == 0x0e { 0x0a } else { 0x0e };
    mac
}

async fn ensure_node_link(host: &Links, parent: &ParentLink) -> Result<Link, Error> {
    let wanted = macvlan(MACVLAN_LINK).link(parent.index()).address(node_link_mac(parent).0.into());
    if host.find(MACVLAN_LINK).await?.is_none() {
        let creating = format!("create {MACVLAN_LINK} on {}, which takes the kernel module macvlan", parent.name());
        host.add(wanted.build()).await.doing(creating)?;
    }
    bring_up_node_link(host, MACVLAN_LINK).await
}

pub(super) async fn bring_up_node_link(host: &Links, name: &str) -> Result<Link, Error> {
    // Router advertisements must not give the node an address or a route on this link. The write fails harmlessly if
    // the kernel has no IPv6.
    let _ = std::fs::write(format!("/proc/sys/net/ipv6/conf/{name}/accept_ra"), "0");
    let link = host.require(name).await?;
    host.bring_up(&link).await.doing(format!("bring up {name}"))?;
    Ok(link)
}

/// Removes the node's routes to these addresses, because the next pod that gets them may be on another node.
pub async fn unroute(addresses: Vec<IpAddr>) -> Result<(), Error> {
    on_throwaway_thread(async move |thread| {
        let host = Links::open(&thread)?;
        for name in NODE_LINKS {
            let Some(node_link) = host.find(name).await? else { continue };
            for address in &addresses {
                host.unroute_host(&node_link, *address).await.doing(format!("remove the route to {address}"))?;
            }
        }
        Ok(())
    })
    .await
}

pub async fn delete_nodes_link() -> Result<(), Error> {
    on_throwaway_thread(async |thread| {
        let host = Links::open(&thread)?;
        for name in NODE_LINKS {
            let Some(link) = host.find(name).await? else { continue };
            host.delete(&link).await.doing(format!("delete {name}"))?;
        }
        Ok(())
    })
    .await
}
