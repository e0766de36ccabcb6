//! Decides whether a pod may borrow an existing Neutron port, and captures the port's original state so that it can be
//! restored.

use super::OptionError;
use super::request::PORT;
use crate::api::Id;
use crate::api::mark::Mark;
use crate::api::neutron::Port;
use crate::api::pod_options::BorrowedPort;

/// Returns the port's original state, or why the pod cannot borrow it. `mark` is the pod's mark, and `recorded` is the
/// original state that an earlier attempt stored in the KuryrPort.
pub fn plan_borrowing(
    port: &Port,
    floating_ips: Vec<Id>,
    mark: &Mark,
    recorded: Option<&BorrowedPort>,
) -> Result<BorrowedPort, OptionError> {
    let id = &port.id;
    let is_ours = port.borrower().as_ref() == Some(mark);
    if let Some(recorded) = recorded.filter(|borrowed_port| is_ours && borrowed_port.port == *id) {
        return Ok(recorded.clone());
    }
    if let Some(why) = why_unusable(port) {
        return Err(OptionError::invalid(PORT, why));
    }
    if let Some(why) = why_in_use(port).filter(|_| !is_ours) {
        return Err(OptionError::PortInUse { port: id.clone(), why });
    }
    let mut security_groups = port.security_groups.clone();
    security_groups.sort();
    Ok(BorrowedPort {
        port: id.clone(),
        host: if is_ours { String::new() } else { port.host.clone() },
        security_groups,
        qos_policy: port.qos_policy_id.clone(),
        dns_name: port.dns_name.clone(),
        floating_ips,
    })
}

fn why_unusable(port: &Port) -> Option<String> {
    let id = &port.id;
    Some(match () {
        () if port.mark().is_some() => format!("port {id} is Kuryr's. Make one with `openstack port create`"),
        () if port.fixed_ips.is_empty() => format!("port {id} has no address. Run `openstack port set --fixed-ip`"),
        () if !port.admin_state_up => format!("port {id} is disabled. Run `openstack port set --enable {id}`"),
        () if !["", "normal"].contains(&&*port.vnic_type) => {
            format!("port {id} is of the kind {:.30}. Choose one with the vnic type normal", port.vnic_type)
        }
        () if port.trunk_details.is_some() => format!("port {id} is the parent of a trunk. Choose another"),
        () => return None,
    })
}

fn why_in_use(port: &Port) -> Option<String> {
    Some(match () {
        () if port.borrower().is_some() => "another pod has it, or that pod's node has yet to let it go".into(),
        () if !port.device_owner.is_empty() || !port.device_id.is_empty() => {
            format!("it belongs to {:.64} {:.64}. Detach it from that", port.device_owner, port.device_id)
        }
        () if port.is_active() && !port.host.is_empty() => format!("it is plugged in on {:.64}. Unplug it", port.host),
        () => return None,
    })
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::api::neutron::BORROWED_DEVICE_OWNER;
    use crate::testing::{id, port};

    fn mark(uid: &str) -> Mark {
        Mark::parse(&format!("kuryr cluster=c pod={uid}")).unwrap()
    }

    fn free() -> Port {
        Port { device_owner: String::new(), security_groups: vec![id("b"), id("a")], ..port("p") }
    }

    fn borrowed_by(uid: &str) -> Port {
        let device_owner = BORROWED_DEVICE_OWNER.into();
        let device_id = mark(uid).to_string();
        Port { device_owner, device_id, host: "node2".into(), ..port("p") }
    }

    #[test]
    fn kuryrs_own_changes_are_never_stored_as_the_original_state() {
        let found = plan_borrowing(&free(), vec![id("ip")], &mark("me"), None).unwrap();
        assert_eq!((&*found.host, &found.security_groups), ("node1", &vec![id("a"), id("b")]));
        assert_eq!(plan_borrowing(&borrowed_by("me"), Vec::new(), &mark("me"), Some(&found)), Ok(found.clone()));
        // Until the pod has taken the port, its owner may still change it.
        let changed = Port { dns_name: "db".into(), ..free() };
        assert_eq!(plan_borrowing(&changed, Vec::new(), &mark("me"), Some(&found)).unwrap().dns_name, "db");
    }

    #[test]
    fn only_a_free_port_that_can_work_is_borrowed() {
        let reason = |port: Port| plan_borrowing(&port, Vec::new(), &mark("me"), None).unwrap_err().reason();
        let taken = [
            borrowed_by("other"),
            Port { device_owner: "compute:nova".into(), ..free() },
            Port { device_id: "vm".into(), ..free() },
            Port { status: "ACTIVE".into(), ..free() },
        ];
        assert_eq!(taken.map(reason), ["PortInUse"; 4]);
        let unfit = [
            Port { description: mark("other").to_string(), ..free() },
            Port { fixed_ips: Vec::new(), ..free() },
            Port { admin_state_up: false, ..free() },
            Port { vnic_type: "direct".into(), ..free() },
        ];
        assert_eq!(unfit.map(reason), ["InvalidAnnotation"; 4]);
    }
}
