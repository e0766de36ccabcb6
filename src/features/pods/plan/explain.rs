//! Produces the findings of `kuryrctl explain pod`. It follows a pod to its KuryrPort, its Neutron ports and their
//! interfaces on the node.

use ipnet::IpNet;

use super::options::explain;
use super::options::request::parse_request;
use crate::api::Id;
use crate::api::event::Warning;
use crate::api::findings::Verdict::{Failed, Ok as Passed, Skipped};
use crate::api::findings::{Finding, HAS_OVN_FLOWS, HealthResponse, Verdict, listed, quoted};
use crate::api::kuryr_node::KuryrNode;
use crate::api::kuryr_port::{KuryrPort, PRIMARY};
use crate::api::namespace::Namespace;
use crate::api::neutron::{AddressPair, FloatingIp, Port};
use crate::api::plug::Plug;
use crate::api::pod::Pod;
use crate::api::vif::Vif;
use crate::shared::plan::explain::{FetchResult, kubectl, missing};

/// Everything that was fetched about one pod.
pub struct PodResources<'a> {
    pub pod: &'a Pod,
    /// The pod's namespace, whose annotations are defaults for the pod's. It is empty if it could not be read.
    pub namespace: Namespace,
    pub warning: Option<&'a Warning>,
    pub node: Option<KuryrNode>,
    pub kuryr_port: Option<KuryrPort>,
    /// The port that the node has given the pod, if the pod has no KuryrPort for it yet.
    pub unrecorded_port: Option<Id>,
    /// The ports that the KuryrPort names, and the node's parent port if the node is nested.
    pub ports: FetchResult<Vec<Port>>,
    /// The floating IPs on the first interface's port, if the pod has asked for one.
    pub floating_ips: Vec<FloatingIp>,
    /// The daemon's answer about each port of the KuryrPort, in the same order.
    pub interfaces: Vec<HealthResponse>,
}

impl PodResources<'_> {
    pub fn findings(&self) -> Vec<Finding> {
        let pod = self.pod;
        let node = &self.pod.spec.node_name;
        let state = match () {
            () if pod.spec.host_network => "it has its node's own network, and no port".into(),
            () if node.is_empty() => "it has no node yet, and so no port".into(),
            () if !pod.needs_port() => "it has finished, and needs no port".into(),
            () => format!("{} on {node}", pod.status.phase),
        };
        let mut findings = vec![Passed.on("Pod", state).with_command(kubectl("describe", "pod", &pod.key()))];
        if !pod.needs_port() {
            return findings;
        }
        let host = self.node.as_ref().map(|it| it.status.host.neutron_host.as_str()).filter(|it| !it.is_empty());
        let nesting = self.node.as_ref().and_then(|node| node.spec.nesting.as_ref());
        findings.push(match host {
            Some(_) if nesting.is_some() => {
                let parent = nesting
                    .iter()
                    .map(|it| it.usable_parent().map(|vm| format!("a VM with port {}, for {}", vm.port, it.driver)));
                Finding::of("Node", parent.collect::<Result<String, _>>())
                    .with_command(format!("kubectl get kuryrnode {node} -o yaml"))
            }
            Some(host) => Passed
                .on("Node", format!("Neutron knows it as {host}"))
                .with_command(format!("openstack network agent list --host {}", quoted(host))),
            None => {
                Failed.on("Node", format!("kuryr-daemon on {node} has never reported. Run `kuryrctl doctor` there."))
            }
        });
        let kuryr_port = self.kuryr_port.as_ref().filter(|kuryr_port| kuryr_port.is_for(pod));
        let shown = |finding: Finding| finding.with_command(kubectl("get", "kuryrport", &pod.key()));
        if let Some(reason) = kuryr_port.and_then(KuryrPort::unusable_reason) {
            findings.push(shown(Failed.on("KuryrPort", format!("It cannot be read: {reason}. Delete the pod."))));
            return findings;
        }
        let Some(kuryr_port) = kuryr_port.filter(|kuryr_port| !kuryr_port.status.vifs.is_empty()) else {
            let advice = "Check that kuryr-controller runs.";
            findings.push(shown(match &self.unrecorded_port {
                Some(port) => Verdict::Warning.on(
                    "KuryrPort",
                    format!(
                        "The node has given the pod port {port}, and the controller has yet to record that. {advice}"
                    ),
                ),
                None => missing("KuryrPort", "The pod has no port yet", self.warning, advice),
            }));
            return findings;
        };
        let pool = kuryr_port.claim().map(|(pool, _)| format!(", from the pool {pool}")).unwrap_or_default();
        let addresses = listed(kuryr_port.readable_vifs().flat_map(|(_, vif)| vif.addresses()));
        findings.push(shown(Passed.on("KuryrPort", format!("{addresses}{pool}"))));
        if kuryr_port.spec.temporary_filter.is_some() {
            let detail =
                "The node restricts the pod until Neutron has changed its groups. If that lasts, check Neutron.";
            findings.push(shown(Verdict::Warning.on("Temporary filter", detail)));
        }

        let before = findings.len();
        for ((name, vif), answer) in kuryr_port.readable_vifs().zip(&self.interfaces) {
            let subject = |label: &str| if name == PRIMARY { label.to_owned() } else { format!("{label} of {name}") };
            let (kind, command) = match vif.plug.switch_port(&vif.port) {
                Some(switch_port) => ("OVS interface", format!("ovs-vsctl list interface {}", switch_port.name)),
                None => ("Interface", "ip -all netns exec ip -d link".into()),
            };
            let port = self.port(&vif.port);
            let interface = match port {
                // The daemon's advice would be about the node, where nothing is wrong.
                Ok(None) => Skipped.on(subject(kind), "it cannot work without its Neutron port"),
                _ => answer.clone().into_finding(&subject(kind), "kuryr-daemon"),
            };
            let finding = self.port_finding(&subject("Neutron port"), vif, host, answer);
            findings.push(finding.with_command(format!("openstack port show {}", vif.port)));
            if let Ok(Some(port)) = port
                && name == PRIMARY
            {
                findings.extend(explain::findings(kuryr_port, port, &self.floating_ips));
            }
            findings.extend(self.parent_finding(&subject("VM's port"), vif));
            findings.push(interface.with_command(format!("{command}  # on {node}")));
        }
        let request = parse_request(pod, &self.namespace).ok();
        findings.extend(request.and_then(|request| explain::bandwidth_finding(kuryr_port, &request)));
        if !findings[before..].iter().any(Finding::has_failed) && !pod.has_network() {
            let cause = self.warning.map_or("It may be under way.", |it| &it.message);
            let verdict = if self.warning.is_some() { Failed } else { Skipped };
            findings.push(verdict.on("Sandbox", format!("kubelet has made none. {cause}")));
        }
        findings
    }

    /// Returns `None` if the port has been deleted, and the reason if Neutron could not be asked.
    fn port(&self, id: &Id) -> Result<Option<&Port>, &String> {
        self.ports.as_ref().map(|ports| ports.iter().find(|port| port.id == *id))
    }

    fn parent_finding(&self, subject: &str, vif: &Vif) -> Option<Finding> {
        let id = &self.node.as_ref()?.parent().filter(|_| vif.plug.is_nested())?.port;
        let parent = self.port(id).ok()?;
        let is_allowed = |parent: &Port, address: IpNet| {
            let wanted = AddressPair { ip_address: address.addr().to_string(), mac_address: Some(vif.mac) };
            parent.allowed_address_pairs.contains(&wanted)
        };
        let again = "Delete the pod, and it gets a new port.";
        let finding = match (parent, &vif.plug) {
            (None, _) => Failed.on(subject, format!("{id} has been deleted. Give the node's VM a port.")),
            (Some(parent), Plug::Vlan(vlan)) => match &parent.trunk_details {
                Some(trunk) if trunk.vlan_of(&vif.port) == Some(*vlan) => {
                    Passed.on(subject, format!("its trunk {} has the port as VLAN {vlan}", trunk.trunk_id))
                }
                _ => Failed.on(subject, format!("Its trunk does not have the port as VLAN {vlan}. {again}")),
            },
            (Some(parent), _) if vif.addresses().all(|address| is_allowed(parent, address)) => {
                Passed.on(subject, "it may send from the pod's addresses, and only its own security groups apply")
            }
            (Some(_), _) => Failed.on(subject, format!("Its allowed address pairs lack the pod's. {again}")),
        };
        Some(finding.with_command(format!("openstack port show {id}")))
    }

    fn port_finding(&self, subject: &str, vif: &Vif, host: Option<&str>, interface: &HealthResponse) -> Finding {
        let (id, port) = match self.port(&vif.port) {
            Err(why) => return Skipped.on(subject, why),
            Ok(None) => {
                return Failed
                    .on(subject, format!("{} has been deleted. Delete the pod, and it gets a new one.", vif.port));
            }
            Ok(Some(port)) => (&port.id, port),
        };
        let has = |address| port.fixed_ips.iter().any(|ip| ip.ip_address == address);
        let groups = self.kuryr_port.as_ref().and_then(|it| it.status.security_groups.as_deref());
        let is_further = self.kuryr_port.iter().flat_map(KuryrPort::further_vifs).any(|(_, it)| it.port == vif.port);
        let may_lack_groups =
            is_further || self.kuryr_port.as_ref().is_some_and(|it| it.pod_options().class.unfiltered);
        let is_unplugged = matches!(interface, HealthResponse::Unhealthy(_) | HealthResponse::Down);
        let has_flows = matches!(interface, HealthResponse::Healthy(state) if state.ends_with(HAS_OVN_FLOWS));
        let problem = match () {
            () if !port.admin_state_up => format!("It is disabled. Run `openstack port set --enable {id}`."),
            () if !vif.plug.is_nested() && host.is_some_and(|host| !port.is_bound_to(host)) => {
                format!(
                    "It is not bound to the node: its host is {:?}, as {}. Run `kuryrctl doctor`.",
                    port.host, port.vif_type
                )
            }
            () if (vif.plug != (Plug::Macvlan {}) && vif.mac != port.mac_address)
                || !vif.addresses().all(|it| has(it.addr())) =>
            {
                "Somebody has changed its addresses. Delete the pod, and it gets a new one.".into()
            }
            () if vif.plug == (Plug::Macvlan {}) => {
                return Passed.on(subject, format!("{id} reserves the pod's addresses"));
            }
            () if (!may_lack_groups || port.has_port_security())
                && groups.is_some_and(|groups| !port.has_security_groups(groups)) =>
            {
                format!(
                    "Its security groups should be {}. The controller puts them back.",
                    listed(groups.unwrap_or_default())
                )
            }
            // The unplugged interface is the cause, and its own finding reports that.
            () if !port.is_active() && is_unplugged => return Skipped.on(subject, format!("{id} is {}", port.status)),
            () if !port.is_active() && has_flows => {
                return Passed.on(subject, format!("{id} has OVN's flows, though Neutron still shows {}", port.status));
            }
            () if !port.is_active() => {
                format!("It is {}. Check ovn-controller or Neutron's agent on the node.", port.status)
            }
            () if !port.has_port_security() => {
                return Passed.on(subject, format!("{id} is ACTIVE, and nothing filters it"));
            }
            () => {
                return Passed.on(subject, format!("{id} is ACTIVE, in the groups {}", listed(&port.security_groups)));
            }
        };
        Failed.on(subject, problem)
    }
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;
    use crate::api::neutron::FixedIp;
    use crate::shared::plan::explain::broken;
    use crate::shared::ports::plan::nesting::pairs_for;
    use crate::testing;

    fn findings_after(damage: impl FnOnce(&mut PodResources<'_>, &mut Port)) -> Vec<Finding> {
        let mut pod = testing::pod("uid");
        let vif = testing::vif();
        let mut node = KuryrNode::default();
        (pod.status.address, node.status.host.neutron_host) = ("10.0.0.5".parse().ok(), "host".into());
        let fixed_ips =
            vif.addresses().map(|it| FixedIp { subnet_id: testing::id("s"), ip_address: it.addr() }).collect();
        let status = "ACTIVE".into();
        let host = "host".into();
        let vif_type = "ovs".into();
        let mut port =
            Port { mac_address: vif.mac, fixed_ips, status, host, vif_type, ..testing::port(vif.port.as_str()) };
        let kuryr_port = Some(testing::kuryr_port_with(&pod, vif));
        let interfaces = vec![HealthResponse::Healthy(String::new())];
        let ports = Ok(Vec::new());
        let floating_ips = Vec::new();
        let mut resources = PodResources {
            pod: &pod,
            namespace: Namespace::default(),
            warning: None,
            node: Some(node),
            kuryr_port,
            unrecorded_port: None,
            ports,
            floating_ips,
            interfaces,
        };
        damage(&mut resources, &mut port);
        resources.ports.as_mut().unwrap().push(port);
        resources.findings()
    }

    #[test]
    fn only_the_root_cause_is_marked_as_failed() {
        assert_eq!(broken(&findings_after(|_, _| ())), [""; 0]);
        assert_eq!(broken(&findings_after(|resources, _| resources.kuryr_port = None)), ["KuryrPort"]);
        assert_eq!(broken(&findings_after(|_, port| port.host = "other".into())), ["Neutron port"]);
        assert_eq!(broken(&findings_after(|_, port| port.fixed_ips.clear())), ["Neutron port"]);
        let unplugged = findings_after(|resources, port| {
            (resources.interfaces[0], port.status) = (HealthResponse::Unhealthy("gone".into()), "DOWN".into())
        });
        assert_eq!(broken(&unplugged), ["OVS interface"]);
        let deleted = findings_after(|resources, port| {
            (resources.interfaces[0], port.id) = (HealthResponse::Unhealthy("no flows".into()), testing::id("other"))
        });
        assert_eq!(broken(&deleted), ["Neutron port"]);
    }

    #[test]
    fn a_port_that_only_the_node_knows_of_is_a_warning() {
        let findings = findings_after(|resources, port| {
            (resources.kuryr_port, resources.unrecorded_port) = (None, Some(port.id.clone()))
        });
        let last = findings.last().unwrap();
        assert_eq!((broken(&findings), last.verdict), (vec![], Verdict::Warning));
        assert!(last.detail.contains(testing::vif().port.as_str()));
    }

    #[test]
    fn a_port_that_is_down_is_no_failure_once_ovn_has_its_flows() {
        let findings = |state: &str| {
            findings_after(|resources, port| {
                (resources.interfaces[0], port.status) = (HealthResponse::Healthy(state.into()), "DOWN".into())
            })
        };
        assert_eq!(broken(&findings("tap1 is attached, and has OVN's flows")), [""; 0]);
        assert_eq!(broken(&findings("tap1 is attached")), ["Neutron port"]);
    }

    #[test]
    fn a_nested_port_is_followed_to_its_parent() {
        let findings = |plug: Plug, vlan_on_trunk: u16, has_pair: bool| {
            findings_after(|resources, port| {
                let vif = Vif { plug, ..testing::vif() };
                let mut parent = testing::port("vm-port");
                let subport = json!({"port_id": vif.port, "segmentation_id": vlan_on_trunk});
                parent.trunk_details = testing::from(json!({"trunk_id": "t", "sub_ports": [subport]}));
                parent.allowed_address_pairs.extend(pairs_for(port, vif.mac).filter(|_| has_pair));
                (resources.kuryr_port, resources.node) =
                    (Some(testing::kuryr_port_with(resources.pod, vif)), Some(testing::nested_node()));
                (resources.ports, port.host) = (Ok(vec![parent]), String::new());
            })
        };
        assert_eq!(broken(&findings(Plug::Vlan(7), 7, false)), [""; 0]);
        assert_eq!(broken(&findings(Plug::Vlan(7), 8, false)), ["VM's port"]);
        assert_eq!(broken(&findings(Plug::Macvlan {}, 0, true)), [""; 0]);
        assert_eq!(broken(&findings(Plug::Macvlan {}, 0, false)), ["VM's port"]);
    }
}
