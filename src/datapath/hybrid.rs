//! The hybrid plug of ML2/OVS: a Linux bridge between a port's veth and Open vSwitch, on which iptables filters.

use rtnetlink::{LinkBridge, LinkUnspec};

use super::links::{Links, exists, set_ipv6_disabled};
use super::netns::on_throwaway_thread;
use super::{Doing, Error, offload, veth};
use crate::api::plug::Devices;

/// Connects the existing `tap` through a Linux bridge to a new veth, whose far end goes into Open vSwitch. Devices that
/// already exist are kept.
pub async fn bridge(devices: Devices, mtu: u32, software_checksums: bool) -> Result<(), Error> {
    on_throwaway_thread(async move |thread| {
        let host = Links::open(&thread)?;
        let Devices { tap, linux_bridge, linux_bridge_end, switch_end, .. } = &devices;
        // A bridge with two ports needs no MAC learning. ARP is off because the node must not answer here, behind the
        // filter.
        let bridge = LinkBridge::new(linux_bridge).down().ageing_time(0).forward_delay(0).mcast_snooping(false);
        let bridge = bridge.nf_call_iptables(true).nf_call_ip6tables(true).arp(false);
        host.add(bridge.build()).await.doing(format!("create the bridge {linux_bridge}"))?;
        if !exists(switch_end) {
            veth::create(&host, switch_end, LinkUnspec::new_with_name(linux_bridge_end).arp(false), mtu).await?;
        }
        let controller = host.require(linux_bridge).await?.index;
        for name in [switch_end, linux_bridge_end, tap, linux_bridge] {
            let _ = set_ipv6_disabled(name, true);
            let change = LinkUnspec::new_with_index(host.require(name).await?.index).mtu(mtu).up();
            let change = if [linux_bridge_end, tap].contains(&name) { change.controller(controller) } else { change };
            host.change(change.build()).await.doing(format!("set up {name}"))?;
            if software_checksums {
                offload::disable_tx_checksum(name).doing(format!("turn off TX offload on {name}"))?;
            }
        }
        Ok(())
    })
    .await
}

pub fn is_present(devices: &Devices) -> bool {
    exists(&devices.linux_bridge) || exists(&devices.switch_end)
}

/// The caller has already removed the port's own veth. So if the tap still exists, it belongs to a VM, and its bridge
/// is kept.
pub async fn delete(devices: Devices) -> Result<(), Error> {
    if !is_present(&devices) || exists(&devices.tap) {
        return Ok(());
    }
    on_throwaway_thread(async move |thread| {
        let host = Links::open(&thread)?;
        for name in [&devices.switch_end, &devices.linux_bridge] {
            if let Some(link) = host.find(name).await? {
                host.delete(&link).await.doing(format!("delete {name}"))?;
            }
        }
        Ok(())
    })
    .await
}
