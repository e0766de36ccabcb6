//! Which Neutron ports are ours to delete.

use crate::api::kuryr_port::KuryrPort;
use crate::api::mark::{ClusterId, Mark, Owner};
use crate::api::neutron::{POD_DEVICE_OWNER, POOL_PORT_NAME, Port, PortOwnership, SUBPORT_OWNER};
use crate::api::plug::Plug;

/// Whether `port` goes with `record`.
///
/// The Python Kuryr left no mark, so an unmarked port goes if the record names it. A record alone is not enough:
/// whoever can write one could name a VM's port, or another pod's.
pub fn goes_with(port: &Port, record: &KuryrPort, cluster: &ClusterId) -> bool {
    match port.mark() {
        Some(mark) => {
            port.is_for_pods()
                && mark == Mark { cluster: cluster.to_string(), owner: Owner::Pod(record.spec.pod_uid.clone()) }
        }
        None if cluster.is_copy => false,
        None if port.device_owner == SUBPORT_OWNER => {
            record.readable_vifs().any(|(_, vif)| vif.port == port.id && matches!(vif.plug, Plug::Vlan(_)))
        }
        None => port.is_for_pods() && record.ports().any(|id| id == port.id),
    }
}

/// Whether `port` serves the pod of `record`, and yet does not go with it: it is its ordinal's, or borrowed.
pub fn outlasts(port: &Port, record: &KuryrPort, cluster: &str) -> bool {
    let mark = Some(Mark { cluster: cluster.into(), owner: record.first_owner() });
    if record.choices().lasting { port.is_for_pods() && port.mark() == mark } else { port.borrower() == mark }
}

/// Whether a port on a node's trunk looks like one of the Python Kuryr's pools. An operator's own has a name.
pub fn is_idle_subport(port: &Port, tags: &[String]) -> bool {
    port.description.is_empty()
        && (port.name.is_empty() || port.name == POOL_PORT_NAME)
        && tags.iter().all(|tag| port.tags.contains(tag))
}

/// Whether it looks like a port of the Python Kuryr's pools. Whose, only its host and the records tell.
pub fn is_left_idle(port: &PortOwnership, tags: &[String]) -> bool {
    port.device_owner == POD_DEVICE_OWNER
        && port.description.is_empty()
        && tags.iter().all(|tag| port.tags.contains(tag))
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::testing::{cluster, pod, port, record_with, vif};

    fn marked(id: &str, cluster: &str, uid: &str) -> Port {
        Port { description: format!("kuryr cluster={cluster} pod={uid}"), ..port(id) }
    }

    #[test]
    fn a_record_takes_its_marked_and_its_inherited_ports_with_it() {
        let record = record_with(&pod("a"), vif());
        assert!(goes_with(&marked("twin", "us", "a"), &record, &cluster("us")));
        assert!(goes_with(&port(vif().port.as_str()), &record, &cluster("us")));
        assert!(!goes_with(&port("unnamed"), &record, &cluster("us")));
    }

    #[test]
    fn a_copy_of_the_cluster_takes_no_inherited_port_with_it() {
        let record = record_with(&pod("a"), vif());
        let copy = ClusterId::new("copy", Some("us"));
        assert!(!goes_with(&port(vif().port.as_str()), &record, &copy));
        assert!(goes_with(&marked("own", "copy", "a"), &record, &copy));
    }

    #[test]
    fn naming_somebody_elses_port_does_not_delete_it() {
        let record = record_with(&pod("a"), vif());
        let named = vif().port;
        assert!(!goes_with(&marked(named.as_str(), "us", "b"), &record, &cluster("us")));
        assert!(!goes_with(&marked(named.as_str(), "them", "a"), &record, &cluster("us")));
        assert!(!goes_with(
            &Port { device_owner: "compute:nova".into(), ..port(named.as_str()) },
            &record,
            &cluster("us")
        ));
    }

    #[test]
    fn a_subport_is_ours_only_if_its_mark_or_its_record_says_that_it_is_one() {
        use crate::testing::{pod, port, record_with, vif};
        let goes = |description: &str, owner: &str, plug: Plug| {
            let port =
                Port { description: description.into(), device_owner: owner.into(), ..port(vif().port.as_str()) };
            goes_with(&port, &record_with(&pod("u"), crate::api::vif::Vif { plug, ..vif() }), &cluster("c"))
        };
        let nested = "kuryr cluster=c pod=u parent=vm";
        let plain = "kuryr cluster=c pod=u";
        assert!(
            goes(nested, SUBPORT_OWNER, Plug::Vlan(1))
                && goes(nested, "", Plug::Vlan(1))
                && goes("", SUBPORT_OWNER, Plug::Vlan(1))
        );
        assert!(!goes(nested, "compute:nova", Plug::Vlan(1)) && !goes("", "", Plug::Vlan(1)));
        assert!(!goes(plain, SUBPORT_OWNER, vif().plug) && !goes("", SUBPORT_OWNER, vif().plug));
    }

    #[test]
    fn a_port_that_is_borrowed_or_lasts_never_goes_with_its_pod() {
        let mut record = record_with(&pod("uid"), vif());
        let named = port(vif().port.as_str());
        let device_owner = crate::api::neutron::BORROWED_DEVICE_OWNER.into();
        let borrowed = Port { device_owner, device_id: "kuryr cluster=us pod=uid".into(), ..named.clone() };
        let lasting = Port { description: "kuryr cluster=us ordinal=default/web".into(), ..named };
        let standing =
            |record: &KuryrPort, port| (goes_with(port, record, &cluster("us")), outlasts(port, record, "us"));
        assert_eq!([standing(&record, &borrowed), standing(&record, &lasting)], [(false, true), (false, false)]);
        assert!(!outlasts(&borrowed, &record, "them") && !outlasts(&borrowed, &record_with(&pod("next"), vif()), "us"));
        record.set_choices(crate::api::pod_options::Choices { lasting: true, ..Default::default() });
        assert_eq!([standing(&record, &borrowed), standing(&record, &lasting)], [(false, false), (false, true)]);
    }
}
