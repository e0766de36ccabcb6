//! The links for what a pod has chosen by its annotations.

use crate::api::findings::Verdict::{Failed, Ok as Well};
use crate::api::findings::{Finding, listed};
use crate::api::kuryr_port::KuryrPort;
use crate::api::neutron::{FloatingIp, Port};

/// `port` is the first interface's, and `floating_ips` are those attached to it.
pub fn links(record: &KuryrPort, port: &Port, floating_ips: &[FloatingIp]) -> Vec<Finding> {
    let choices = record.choices();
    let id = &port.id;
    let mut links = Vec::new();
    let repair = |option: &str, value: &str| format!("Run `openstack port set --{option} {value} {id}`.");
    if choices.lasting {
        links.push(Well.on("Lasting address", "the port stays with this ordinal until that is scaled away"));
    }
    if choices.borrowed_port.is_some() {
        links.push(match port.borrower() {
            Some(mark) if mark.owner == record.first_owner() => {
                Well.on("Borrowed port", "it is handed back as it was found")
            }
            _ => Failed.on("Borrowed port", "Somebody has taken it from the pod. Delete the pod."),
        });
    } else if let Some(first) = choices.subnets.first() {
        let way =
            if choices.class.routed { "on the pods' router" } else { "not on the pods' router, which Services need" };
        let detail = format!("{}, {way}", listed(choices.subnets.iter().map(|subnet| subnet.cidr)));
        links.push(Well.on("Chosen subnet", detail).shown_by(format!("openstack subnet show {}", first.id)));
    }
    if let Some(ip) = &choices.floating_ip {
        let link = match floating_ips.iter().any(|found| found.id == ip.id) {
            true => Well.on("Floating IP", ip.address),
            false => Failed.on(
                "Floating IP",
                format!(
                    "{0} is detached or deleted. Delete the pod, or run `openstack floating ip set --port {id} {0}`.",
                    ip.address
                ),
            ),
        };
        links.push(link.shown_by(format!("openstack floating ip show {}", ip.id)));
    }
    if let Some(policy) = &choices.qos_policy {
        let link = match port.qos_policy_id.as_ref() == Some(policy) {
            true => Well.on("QoS policy", policy),
            false => {
                Failed.on("QoS policy", format!("The port has lost it. {}", repair("qos-policy", policy.as_str())))
            }
        };
        links.push(link.shown_by(format!("openstack network qos policy show {policy}")));
    }
    if !choices.dns_name.is_empty() {
        links.push(match port.dns_name == choices.dns_name {
            true => Well.on("DNS name", &choices.dns_name),
            false => Failed.on("DNS name", format!("The port has lost it. {}", repair("dns-name", &choices.dns_name))),
        });
    }
    links
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;
    use crate::api::neutron::BORROWED_DEVICE_OWNER;
    use crate::shared::plan::explain::broken;
    use crate::testing::{from, id, port, python_record, record_with_choices};

    #[test]
    fn each_choice_is_held_against_neutron() {
        let device_owner = BORROWED_DEVICE_OWNER.into();
        let device_id = "kuryr cluster=c pod=uid".into();
        let whole =
            Port { device_owner, device_id, qos_policy_id: Some(id("gold")), dns_name: "db".into(), ..port("lent") };
        let attached = [from(json!({"id": "ip", "floating_ip_address": "203.0.113.9", "port_id": "lent"}))];
        let chain = links(&record_with_choices(), &whole, &attached);
        assert_eq!((chain.len(), broken(&chain)), (4, vec![]));
        let chain = links(&record_with_choices(), &port("lent"), &[]);
        assert_eq!(broken(&chain), ["Borrowed port", "Floating IP", "QoS policy", "DNS name"]);
        assert!(links(&python_record(), &whole, &attached).is_empty());
    }
}
