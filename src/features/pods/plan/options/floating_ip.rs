//! Decides which floating IP a pod gets, and which ones are deleted or detached.

use std::net::IpAddr;

use super::OptionError;
use super::request::FLOATING_NETWORK;
use crate::api::Id;
use crate::api::neutron::FloatingIp;
use crate::api::pod_options::{BorrowedPort, FLOATING_IP, PodFloatingIp, PodOptionsStatus};

#[derive(Clone, Debug, PartialEq)]
pub enum FloatingIpSource {
    /// Kuryr allocates a floating IP from this external network.
    New(Id),
    /// The pod uses a floating IP that the user has allocated.
    Existing(PodFloatingIp),
}

pub fn status_entry(ip: &FloatingIp) -> PodFloatingIp {
    PodFloatingIp { id: ip.id.clone(), address: ip.floating_ip_address }
}

/// Picks the user's floating IP from `found`, which holds every floating IP that has this address.
pub fn existing_floating_ip(found: &[FloatingIp], address: IpAddr) -> Result<&FloatingIp, OptionError> {
    Err(OptionError::NoFloatingIp(match found {
        [ip] if ip.mark().is_none() => return Ok(ip),
        [_] => format!("{address} is Kuryr's, for another pod, a Service or an IngressClass. Choose another"),
        [] => format!("Neutron has none with the address {address}. Run `openstack floating ip create`"),
        _ => format!("several networks have one with the address {address}. Choose another"),
    }))
}

pub fn require_free(ip: &FloatingIp, port: &Id) -> Result<(), OptionError> {
    match ip.port_id.as_ref().filter(|other| *other != port) {
        None => Ok(()),
        Some(other) => Err(OptionError::NoFloatingIp(format!(
            "{} is attached to port {other}. The pod waits until it is detached",
            ip.floating_ip_address
        ))),
    }
}

/// Fails if the borrowed port already has a different floating IP, because Neutron allows only one for each fixed
/// address.
pub fn require_no_other_floating_ip(found: &BorrowedPort, wanted: &FloatingIpSource) -> Result<(), OptionError> {
    let key = match wanted {
        _ if found.floating_ips.is_empty() => return Ok(()),
        FloatingIpSource::Existing(ip) if found.floating_ips.contains(&ip.id) => return Ok(()),
        FloatingIpSource::Existing(_) => FLOATING_IP,
        FloatingIpSource::New(_) => FLOATING_NETWORK,
    };
    Err(OptionError::invalid(
        key,
        format!("port {} has a floating IP already. Leave the annotation empty on the pod", found.port),
    ))
}

/// Splits the floating IPs that have the pod's mark into the one to keep, if the pod wants one from `network`, and
/// those to delete. One that is attached to a port outside `ports` is in use by somebody else, and is left alone.
pub fn split_surplus<'a>(
    marked: &'a [FloatingIp],
    ports: &[&Id],
    network: Option<&Id>,
) -> (Option<&'a FloatingIp>, Vec<&'a FloatingIp>) {
    let mut ours = Vec::from_iter(marked.iter().filter(|ip| ip.port_id.as_ref().is_none_or(|it| ports.contains(&it))));
    ours.sort_by_key(|ip| ip.port_id.is_none());
    let kept = ours.iter().position(|ip| network.is_some() && ip.floating_network_id.as_ref() == network);
    (kept.map(|at| ours.remove(at)), ours)
}

/// Returns the user's floating IP that must be detached when the pod ends. One that was already on the borrowed port
/// stays attached, and is not returned.
pub fn borrowed_floating_ip(pod_options: &PodOptionsStatus) -> Option<&Id> {
    let id = &pod_options.floating_ip.as_ref().filter(|_| pod_options.floating_network.is_none())?.id;
    pod_options.borrowed_port.iter().all(|borrowed_port| !borrowed_port.floating_ips.contains(id)).then_some(id)
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;
    use crate::testing::{from, id};

    fn ip(name: &str, network: &str, port: Option<&str>) -> FloatingIp {
        from(json!({"id": name, "floating_ip_address": "203.0.113.9", "floating_network_id": network, "port_id": port}))
    }

    #[test]
    fn the_attached_floating_ip_is_kept_and_one_used_elsewhere_is_left_alone() {
        let marked =
            [ip("spare", "a", None), ip("used", "a", Some("p")), ip("old", "b", None), ip("vms", "a", Some("vm"))];
        let sorted = |network: Option<&str>| {
            let (kept, surplus) = split_surplus(&marked, &[&id("p")], network.map(id).as_ref());
            (kept.map(|it| it.id.as_str()), Vec::from_iter(surplus.iter().map(|it| it.id.as_str())))
        };
        assert_eq!(sorted(Some("a")), (Some("used"), vec!["spare", "old"]));
        assert_eq!(sorted(None), (None, vec!["used", "spare", "old"]));
    }

    #[test]
    fn a_users_floating_ip_is_never_taken_from_another_owner() {
        let free = ip("ip", "a", None);
        let address = [203, 0, 113, 9].into();
        assert!(existing_floating_ip(std::slice::from_ref(&free), address).is_ok());
        let of_a_service = FloatingIp { description: "kuryr cluster=c service=s".into(), ..free.clone() };
        for found in [vec![], vec![of_a_service], vec![free.clone(), free]] {
            assert!(existing_floating_ip(&found, address).is_err());
        }
        let is_free = |port| require_free(&ip("ip", "a", port), &id("p")).is_ok();
        assert_eq!([None, Some("p"), Some("vm")].map(is_free), [true, true, false]);
    }

    #[test]
    fn a_floating_ip_that_came_with_a_borrowed_port_stays_attached() {
        let pod_options = |found: &[&str]| -> PodOptionsStatus {
            let borrowed_port =
                json!({"port": "p", "host": "", "securityGroups": [], "dnsName": "", "floatingIps": found});
            from(json!({"loan": borrowed_port, "floatingIp": {"id": "ip", "address": "203.0.113.9"}}))
        };
        assert_eq!(borrowed_floating_ip(&pod_options(&[])), Some(&id("ip")));
        assert_eq!(borrowed_floating_ip(&pod_options(&["ip"])), None);
        let own = FloatingIpSource::Existing(pod_options(&[]).floating_ip.unwrap());
        let fits =
            |found, wanted| require_no_other_floating_ip(&pod_options(found).borrowed_port.unwrap(), wanted).is_ok();
        let new = FloatingIpSource::New(id("public"));
        assert_eq!(
            [fits(&[], &new), fits(&["ip"], &own), fits(&["ip"], &new), fits(&["other"], &own)],
            [true, true, false, false]
        );
    }
}
