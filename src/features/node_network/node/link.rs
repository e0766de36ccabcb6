//! Creates and removes the veth that connects the node to the pod network, with its addresses, routes and sysctls.

use std::path::Path;

use ipnet::IpNet;
use rtnetlink::LinkUnspec;

use crate::api::kuryr_node::NodeInterface;
use crate::datapath::links::Links;
use crate::datapath::nested::ParentLink;
use crate::datapath::netns::on_throwaway_thread;
use crate::datapath::routes::MAIN_TABLE;
use crate::datapath::{Doing, Error, offload, veth};
use crate::features::node_network::plan::{BRIDGE_LINK, LINK, REPLY_MARK, REPLY_TABLE, routes, veth_peer};

/// Fails if the node has a route of its own that overlaps ours.
pub async fn check_routes(node_interface: NodeInterface) -> Result<(), Error> {
    on_throwaway_thread(async move |thread| {
        let host = Links::open(&thread)?;
        let ours = host.find(LINK).await?;
        match routes::find_conflict(
            &node_interface,
            &host.routes_besides(ours.as_ref()).await.doing("list the node's routes")?,
        ) {
            Some((range, route)) => Err(Error(format!(
                "The node's route to {route} overlaps {range}. Remove that route, or give the cluster other ranges"
            ))),
            None => Ok(()),
        }
    })
    .await
}

/// Creates whatever is missing of the link, its addresses and its routes. The caller must have removed any link that
/// belongs to another port.
pub async fn set_up(node_interface: NodeInterface, mtu: u32, software_checksums: bool) -> Result<(), Error> {
    on_throwaway_thread(async move |thread| {
        let host = Links::open(&thread)?;
        let peer = veth_peer(&node_interface);
        if host.find(&peer).await?.is_none() {
            let own_end = LinkUnspec::new_with_name(LINK).address(node_interface.mac.0.into()).mtu(mtu);
            if !veth::create(&host, &peer, own_end, mtu).await? {
                return Err(Error(format!("The node has a link named {LINK} that is not ours")));
            }
        }
        for name in [&peer, LINK] {
            let link = host.require(name).await?;
            if link.mtu != Some(mtu) {
                host.change(LinkUnspec::new_with_index(link.index).mtu(mtu).build()).await.doing("set the MTU")?;
            }
            if software_checksums {
                offload::disable_tx_checksum(name).doing(format!("turn off TX offload on {name}"))?;
            }
        }
        set_sysctls(&node_interface)?;
        let link = host.require(LINK).await?;
        host.bring_up(&link).await.doing(format!("bring up {LINK}"))?;
        for subnet in &node_interface.subnets {
            let own = IpNet::new(subnet.address, subnet.cidr.prefix_len()).doing("use the node's address")?;
            for address in [own, subnet.forwarding_address.into()] {
                host.add_address(&link, address).await.doing(format!("give {LINK} the address {address}"))?;
            }
            host.route_marked(own.addr().is_ipv4(), REPLY_MARK, REPLY_TABLE).await.doing("add a routing rule")?;
        }
        let existing = host.routes_besides(Some(&link)).await.doing("list the node's routes")?;
        let wanted = [routes::of_node(&node_interface), routes::to_chosen(&node_interface, &existing)].concat();
        host.set_own_routes(&link, MAIN_TABLE, &wanted, None).await.doing("route the Service range")?;
        host.set_own_routes(&link, REPLY_TABLE, &routes::of_replies(&node_interface), None).await.doing("route replies")
    })
    .await
}

/// A nested node already has its own addresses and routes, so this only turns forwarding on and adds the forwarding
/// addresses.
pub async fn set_up_nested(node_interface: NodeInterface, parent: ParentLink) -> Result<(), Error> {
    on_throwaway_thread(async move |thread| {
        let addresses = Vec::from_iter(node_interface.subnets.iter().map(|subnet| subnet.forwarding_address));
        for address in &addresses {
            if address.is_ipv4() { write_sysctl("ipv4/ip_forward", "1")? } else { forward_ipv6()? }
        }
        let given = Links::open(&thread)?.set_marked_addresses(Some((&parent.0, &addresses))).await;
        given.doing(format!("give {} the addresses to forward from", parent.name()))
    })
    .await
}

/// Returns the name of the current veth peer of the node's link, whichever Neutron port it belongs to.
pub async fn current_veth_peer() -> Result<Option<String>, Error> {
    on_throwaway_thread(async |thread| {
        let own = Links::open(&thread)?.find(LINK).await?.filter(|link| link.is_veth);
        Ok(own.and_then(|link| nix::net::if_::if_indextoname(link.peer?).ok()?.into_string().ok()))
    })
    .await
}

/// Removes the link, the forwarding addresses and the routing rules. IP forwarding stays on, because something else may
/// depend on it by now.
pub async fn remove() -> Result<(), Error> {
    veth::delete(BRIDGE_LINK.into()).await?;
    on_throwaway_thread(async |thread| {
        let host = Links::open(&thread)?;
        host.set_marked_addresses(None).await.doing("remove the addresses to forward from")?;
        host.unroute_marked(REPLY_MARK, REPLY_TABLE).await.doing("remove a routing rule")
    })
    .await
}

fn set_sysctls(node_interface: &NodeInterface) -> Result<(), Error> {
    // The router's advertisements must not give the node a default route. The error is ignored because this fails on a
    // node without IPv6.
    let _ = write_sysctl(&format!("ipv6/conf/{LINK}/accept_ra"), "0");
    for subnet in &node_interface.subnets {
        if subnet.address.is_ipv4() {
            // Reverse path filtering must be loose. A client that calls a floating IP arrives on this link, although
            // the node's route to that client leads elsewhere. A node without a default route has a way back only in
            // the routing table that the packet's mark selects.
            write_sysctl(&format!("ipv4/conf/{LINK}/rp_filter"), "2")?;
            write_sysctl(&format!("ipv4/conf/{LINK}/src_valid_mark"), "1")?;
            write_sysctl("ipv4/ip_forward", "1")?;
        } else {
            write_sysctl(&format!("ipv6/conf/{LINK}/disable_ipv6"), "0")?;
            forward_ipv6()?;
        }
    }
    Ok(())
}

/// Turns on IPv6 forwarding. A host that forwards ignores router advertisements unless `accept_ra` is 2, so that is set
/// first. Otherwise the node would lose its default route.
fn forward_ipv6() -> Result<(), Error> {
    const FORWARDING: &str = "ipv6/conf/all/forwarding";
    if read_sysctl(FORWARDING)? == "0" {
        for link in std::fs::read_dir("/proc/sys/net/ipv6/conf").doing("list the links")?.flatten() {
            let setting = format!("ipv6/conf/{}/accept_ra", link.file_name().display());
            if read_sysctl(&setting).is_ok_and(|value| value == "1") {
                write_sysctl(&setting, "2")?;
            }
        }
    }
    write_sysctl(FORWARDING, "1")
}

fn read_sysctl(setting: &str) -> Result<String, Error> {
    let text = std::fs::read_to_string(Path::new("/proc/sys/net").join(setting));
    Ok(text.doing(format!("read the sysctl net/{setting}"))?.trim().into())
}

/// Writes a sysctl only if its value differs, because `/proc/sys` may be read-only.
fn write_sysctl(setting: &str, value: &str) -> Result<(), Error> {
    if read_sysctl(setting)? == value {
        return Ok(());
    }
    std::fs::write(Path::new("/proc/sys/net").join(setting), value)
        .doing(format!("set the sysctl net/{setting} to {value}"))
}
