//! Creates ipvlans, which take the place of macvlans where pods must share the VM's MAC address. The kernel allows only
//! one of the two kinds on a parent.

use nix::errno::Errno;
use rtnetlink::packet_route::link::IpVlanMode;
use rtnetlink::{LinkIpVlan, LinkMessageBuilder, LinkUnspec};

use super::links::{Link, Links};
use super::nested::ParentLink;
use super::netns::on_throwaway_thread;
use super::{Doing, Error};
use crate::api::plug::{IPVLAN_LINK, MACVLAN_LINK};

const STRICT: &str = "1";
const LOOSE: &str = "2";

pub(super) fn ipvlan(name: &str) -> LinkMessageBuilder<LinkIpVlan> {
    LinkMessageBuilder::<LinkIpVlan>::new(name).mode(IpVlanMode::L2)
}

/// Asks for an ipvlan without a parent. A kernel that has the module calls that invalid, and any other unsupported.
pub async fn is_supported() -> bool {
    let ask = async |thread| Ok(Links::open(&thread)?.add(ipvlan("kuryr-probe").build()).await);
    matches!(on_throwaway_thread(ask).await, Ok(Err(error)) if error.raw_os_error() == Some(Errno::EINVAL as i32))
}

/// Returns the ipvlan through which the node sends to its pods. What they send to the node arrives on the parent.
pub(super) async fn ensure_node_link(host: &Links, parent: &ParentLink) -> Result<Link, Error> {
    if let Some(macvlan) = host.find(MACVLAN_LINK).await? {
        host.delete(&macvlan).await.doing(format!("delete {MACVLAN_LINK}"))?;
    }
    if host.find(IPVLAN_LINK).await?.is_none() {
        let added = host.add(ipvlan(IPVLAN_LINK).link(parent.index()).build()).await;
        if added.as_ref().is_err_and(|error| error.raw_os_error() == Some(Errno::EBUSY as i32)) {
            return Err(Error(format!(
                "{} can have no ipvlan while it has a macvlan. If that lasts, find the macvlan with `ip -all netns \
                 exec ip -d link`, and delete its pod",
                parent.name()
            )));
        }
        added.doing(format!("create {IPVLAN_LINK} on {}, which takes the kernel module ipvlan", parent.name()))?;
    }
    loosen_reverse_path_filter(parent.name())?;
    let link = super::macvlan::bring_up_node_link(host, IPVLAN_LINK).await?;
    // A pod's ARP reply would arrive on the parent. Without ARP, the link sends to its own MAC address, as pods need.
    let without_arp = LinkUnspec::new_with_index(link.index).arp(false);
    host.change(without_arp.build()).await.doing(format!("turn off ARP on {IPVLAN_LINK}"))?;
    Ok(link)
}

/// A strict filter would drop the pods' packets, because the route back to them is through another link.
fn loosen_reverse_path_filter(parent: &str) -> Result<(), Error> {
    let path = |link: &str| format!("/proc/sys/net/ipv4/conf/{link}/rp_filter");
    // The kernel applies the higher of the two values.
    let values = ["all", parent].map(|link| std::fs::read_to_string(path(link)).unwrap_or_default());
    if values.iter().map(|value| value.trim()).max() == Some(STRICT) {
        std::fs::write(path(parent), LOOSE).doing(format!("set rp_filter to {LOOSE} on {parent}"))?;
    }
    Ok(())
}
