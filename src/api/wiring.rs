//! Derives the addresses, routes and MTU of a pod's interface from its VIF.

use super::attachment::{Address, Attachment, Sandbox, Wiring};
use super::kuryr_port::{KuryrPort, PRIMARY};
use super::neutron::Family;
use super::vif::{Route, Vif};

const ETHERNET_MTU: u32 = 1500;

pub fn mtu(of_network: Option<u32>, limit: Option<u32>) -> u32 {
    [of_network, limit].into_iter().flatten().min().unwrap_or(ETHERNET_MTU)
}

pub fn wiring(vif: &Vif, mtu_limit: Option<u32>) -> Wiring {
    let mut wiring = Wiring {
        port: vif.port.clone(),
        mac: vif.mac,
        plug: vif.plug.clone(),
        mtu: mtu(vif.network.mtu, mtu_limit),
        addresses: Vec::new(),
        routes: Vec::new(),
        nameservers: Vec::new(),
    };
    for subnet in vif.network.subnets.iter().filter(|subnet| vif.addresses_in(subnet).next().is_some()) {
        let gateway = subnet.gateway;
        wiring.addresses.extend(vif.addresses_in(subnet).map(|address| Address { address, gateway }));
        wiring.nameservers.extend(&subnet.dns);
        // The subnet's host routes come first, so that a default route among them wins over the gateway, as it does
        // with DHCP.
        let default =
            gateway.map(|gateway| Route { destination: Family::of(gateway).all_addresses(), gateway: Some(gateway) });
        for route in subnet.routes.iter().chain(&default) {
            let destination = route.destination.trunc();
            if wiring.routes.iter().all(|known| known.destination != destination) {
                // Neutron represents an on-link route with the next hop 0.0.0.0.
                wiring.routes.push(Route { destination, gateway: route.gateway.filter(|hop| !hop.is_unspecified()) });
            }
        }
    }
    wiring
}

/// Returns the attachments that the sandbox needs for the ports of `kuryr_port`, starting with the primary interface.
pub fn attachments(
    kuryr_port: &KuryrPort,
    sandbox: &Sandbox,
    cni_network: &str,
    mtu_limit: Option<u32>,
) -> Vec<Attachment> {
    let attachment = |(name, vif): (&str, &Vif)| Attachment {
        key: sandbox.key.clone(),
        further: (name != PRIMARY).then(|| name.into()),
        cni_network: cni_network.into(),
        pod: kuryr_port.key(),
        netns: sandbox.netns.clone(),
        wiring: if name == PRIMARY { wiring(vif, mtu_limit) } else { further_wiring(vif, mtu_limit) },
        complete: false,
        chosen_by_node: false,
        hook_bypass: kuryr_port.spec.hook_bypass,
    };
    kuryr_port.readable_vifs().map(attachment).collect()
}

/// Leaves out the default route and the name servers, which only the primary interface has.
fn further_wiring(vif: &Vif, mtu_limit: Option<u32>) -> Wiring {
    let mut wiring = Wiring { nameservers: Vec::new(), ..wiring(vif, mtu_limit) };
    wiring.routes.retain(|route| route.destination.prefix_len() > 0);
    wiring
}

/// Returns the routes for traffic that a pod sends from the address of a further interface. Port security would drop
/// that traffic on any other interface.
pub fn source_routes(wiring: &Wiring) -> Vec<Route> {
    let on_link = wiring.addresses.iter().map(|it| Route { destination: it.address.trunc(), gateway: None });
    let gateways = wiring.addresses.iter().filter_map(|it| it.gateway);
    let defaults = gateways.map(|hop| Route { destination: Family::of(hop).all_addresses(), gateway: Some(hop) });
    on_link.chain(wiring.routes.iter().cloned()).chain(defaults).collect()
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;
    use crate::testing::{from, vif};

    #[test]
    fn the_gateway_becomes_the_default_route() {
        let wiring = wiring(&vif(), None);
        assert_eq!(json!(wiring.addresses), json!([{"address": "10.244.1.160/16", "gateway": "10.244.0.1"}]));
        assert_eq!(json!(wiring.routes), json!([{"destination": "0.0.0.0/0", "gateway": "10.244.0.1"}]));
    }

    fn vif_with_subnet(change: impl FnOnce(&mut crate::api::vif::VifSubnet)) -> Vif {
        let mut network = (*vif().network).clone();
        change(&mut network.subnets[0]);
        Vif { network: network.into(), ..vif() }
    }

    #[test]
    fn a_subnet_with_no_gateway_has_no_default_route() {
        let vif = vif_with_subnet(|subnet| subnet.gateway = None);
        assert_eq!(wiring(&vif, None).routes, []);
    }

    #[test]
    fn host_routes_win_and_may_be_on_link() {
        let routes = from(json!([
            {"destination": "0.0.0.0/0", "gateway": "10.244.0.9"},
            {"destination": "192.168.1.7/24", "gateway": "0.0.0.0"},
        ]));
        let vif = vif_with_subnet(|subnet| subnet.routes = routes);
        assert_eq!(
            json!(wiring(&vif, None).routes),
            json!([
                {"destination": "0.0.0.0/0", "gateway": "10.244.0.9"},
                {"destination": "192.168.1.0/24", "gateway": null},
            ])
        );
    }

    #[test]
    fn the_nodes_limit_can_only_lower_the_mtu() {
        assert_eq!([None, Some(1400), Some(9000)].map(|limit| wiring(&vif(), limit).mtu), [1442, 1400, 1442]);
    }
}
