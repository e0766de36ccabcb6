//! Produces the findings of `kuryrctl explain pod` about the pod's options.

use super::request::Request;
use crate::api::findings::Verdict::{Failed, Ok as Passed, Warning};
use crate::api::findings::{Finding, listed};
use crate::api::kuryr_port::KuryrPort;
use crate::api::neutron::{FloatingIp, Port};
use crate::api::pod_options::Bandwidth;

/// Compares each option with Neutron. `port` is the first interface's port, and `floating_ips` are attached to it.
pub fn findings(kuryr_port: &KuryrPort, port: &Port, floating_ips: &[FloatingIp]) -> Vec<Finding> {
    let pod_options = kuryr_port.pod_options();
    let id = &port.id;
    let mut findings = Vec::new();
    let repair = |option: &str, value: &str| format!("Run `openstack port set --{option} {value} {id}`.");
    if pod_options.lasting {
        findings.push(Passed.on("Lasting address", "the port stays with this ordinal until that is scaled away"));
    }
    if pod_options.borrowed_port.is_some() {
        findings.push(match port.borrower() {
            Some(mark) if mark.owner == kuryr_port.primary_owner() => {
                Passed.on("Borrowed port", "it is handed back as it was found")
            }
            _ => Failed.on("Borrowed port", "Somebody has taken it from the pod. Delete the pod."),
        });
    } else if let Some(first) = pod_options.subnets.first() {
        let way = if pod_options.class.routed {
            "on the pods' router"
        } else {
            "not on the pods' router, which Services need"
        };
        let detail = format!("{}, {way}", listed(pod_options.subnets.iter().map(|subnet| subnet.cidr)));
        findings.push(Passed.on("Chosen subnet", detail).with_command(format!("openstack subnet show {}", first.id)));
    }
    if let Some(ip) = &pod_options.floating_ip {
        let finding = match floating_ips.iter().any(|found| found.id == ip.id) {
            true => Passed.on("Floating IP", ip.address),
            false => Failed.on(
                "Floating IP",
                format!(
                    "{0} is detached or deleted. Delete the pod, or run `openstack floating ip set --port {id} {0}`.",
                    ip.address
                ),
            ),
        };
        findings.push(finding.with_command(format!("openstack floating ip show {}", ip.id)));
    }
    if let Some(policy) = &pod_options.qos_policy {
        let finding = match port.qos_policy_id.as_ref() == Some(policy) {
            true => Passed.on("QoS policy", policy),
            false => {
                Failed.on("QoS policy", format!("The port has lost it. {}", repair("qos-policy", policy.as_str())))
            }
        };
        findings.push(finding.with_command(format!("openstack network qos policy show {policy}")));
    }
    if !pod_options.dns_name.is_empty() {
        findings.push(match port.dns_name == pod_options.dns_name {
            true => Passed.on("DNS name", &pod_options.dns_name),
            false => {
                Failed.on("DNS name", format!("The port has lost it. {}", repair("dns-name", &pod_options.dns_name)))
            }
        });
    }
    findings
}

/// Warns about a bandwidth limit that the pod runs without. Its Event is not enough, because Events expire.
pub fn bandwidth_finding(kuryr_port: &KuryrPort, request: &Request) -> Option<Finding> {
    let is_limited = kuryr_port.pod_options().qos_policy.is_some();
    let detail = "The pod's bandwidth annotations have no effect. They are read only when a pod starts, and the Event \
                  BandwidthNotLimited says if Kuryr could not apply them then.";
    (request.bandwidth != Bandwidth::default() && !is_limited).then(|| Warning.on("Bandwidth", detail))
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;
    use crate::api::neutron::BORROWED_DEVICE_OWNER;
    use crate::shared::plan::explain::broken;
    use crate::testing::{from, id, kuryr_port_with_options, port, python_kuryr_port};

    #[test]
    fn each_option_is_compared_with_neutron() {
        let device_owner = BORROWED_DEVICE_OWNER.into();
        let device_id = "kuryr cluster=c pod=uid".into();
        let intact =
            Port { device_owner, device_id, qos_policy_id: Some(id("gold")), dns_name: "db".into(), ..port("lent") };
        let attached = [from(json!({"id": "ip", "floating_ip_address": "203.0.113.9", "port_id": "lent"}))];
        let observed = findings(&kuryr_port_with_options(), &intact, &attached);
        assert_eq!((observed.len(), broken(&observed)), (4, vec![]));
        let observed = findings(&kuryr_port_with_options(), &port("lent"), &[]);
        assert_eq!(broken(&observed), ["Borrowed port", "Floating IP", "QoS policy", "DNS name"]);
        assert!(findings(&python_kuryr_port(), &intact, &attached).is_empty());
    }

    #[test]
    fn a_bandwidth_limit_without_its_qos_policy_gets_a_warning() {
        let limit = Request { bandwidth: Bandwidth { ingress: Some(1000), egress: None }, ..Request::default() };
        assert_eq!(bandwidth_finding(&python_kuryr_port(), &Request::default()), None);
        assert_eq!(bandwidth_finding(&kuryr_port_with_options(), &limit), None);
        assert_eq!(bandwidth_finding(&python_kuryr_port(), &limit).map(|it| it.verdict), Some(Warning));
    }
}
