//! Decides which Neutron ports belong to Kuryr, and so may be deleted.

use crate::api::kuryr_port::KuryrPort;
use crate::api::mark::{ClusterId, Mark, Owner};
use crate::api::neutron::{POD_DEVICE_OWNERS, POOL_PORT_NAME, Port, PortOwnership, SUBPORT_OWNER};
use crate::api::plug::Plug;

/// Whether `port` belongs to `kuryr_port`, and is deleted with it.
///
/// The Python Kuryr set no mark, so an unmarked port counts if the KuryrPort lists it and it has a device owner that
/// Kuryr uses. Being listed is not enough, because anybody who can write a KuryrPort could list the port of a VM or of
/// another pod.
pub fn is_owned_by(port: &Port, kuryr_port: &KuryrPort, cluster: &ClusterId) -> bool {
    match port.mark() {
        Some(mark) => {
            port.is_for_pods()
                && mark == Mark { cluster: cluster.to_string(), owner: Owner::Pod(kuryr_port.spec.pod_uid.to_string()) }
        }
        None if cluster.is_copy => false,
        None if port.device_owner == SUBPORT_OWNER => {
            kuryr_port.readable_vifs().any(|(_, vif)| vif.port == port.id && matches!(vif.plug, Plug::Vlan(_)))
        }
        None => port.is_for_pods() && kuryr_port.ports().any(|id| id == port.id),
    }
}

/// Whether the pod of `kuryr_port` uses `port` without owning it, because the port is lasting or borrowed.
pub fn outlives_pod(port: &Port, kuryr_port: &KuryrPort, cluster: &str) -> bool {
    let mark = Some(Mark { cluster: cluster.into(), owner: kuryr_port.primary_owner() });
    if kuryr_port.pod_options().lasting { port.is_for_pods() && port.mark() == mark } else { port.borrower() == mark }
}

/// Whether a port on a node's trunk looks like one from the Python Kuryr's pools. A subport that an operator created is
/// expected to have a name.
pub fn is_python_pool_subport(port: &Port, tags: &[String]) -> bool {
    port.description.is_empty()
        && (port.name.is_empty() || port.name == POOL_PORT_NAME)
        && tags.iter().all(|tag| port.tags.contains(tag))
}

/// Whether the port looks like one from the Python Kuryr's pools. Only its host and the custom resources can tell which
/// cluster it belongs to.
pub fn is_python_pool_port(port: &PortOwnership, tags: &[String]) -> bool {
    POD_DEVICE_OWNERS.contains(&&*port.device_owner)
        && port.description.is_empty()
        && tags.iter().all(|tag| port.tags.contains(tag))
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::testing::{cluster, kuryr_port_with, pod, port, vif};

    fn marked(id: &str, cluster: &str, uid: &str) -> Port {
        Port { description: format!("kuryr cluster={cluster} pod={uid}"), ..port(id) }
    }

    #[test]
    fn a_kuryr_port_owns_its_marked_and_its_inherited_ports() {
        let kuryr_port = kuryr_port_with(&pod("a"), vif());
        assert!(is_owned_by(&marked("twin", "us", "a"), &kuryr_port, &cluster("us")));
        assert!(is_owned_by(&port(vif().port.as_str()), &kuryr_port, &cluster("us")));
        assert!(!is_owned_by(&port("unnamed"), &kuryr_port, &cluster("us")));
    }

    #[test]
    fn a_copy_of_the_cluster_owns_no_inherited_port() {
        let kuryr_port = kuryr_port_with(&pod("a"), vif());
        let copy = ClusterId::new("copy", Some("us"));
        assert!(!is_owned_by(&port(vif().port.as_str()), &kuryr_port, &copy));
        assert!(is_owned_by(&marked("own", "copy", "a"), &kuryr_port, &copy));
    }

    #[test]
    fn naming_somebody_elses_port_does_not_delete_it() {
        let kuryr_port = kuryr_port_with(&pod("a"), vif());
        let named = vif().port;
        assert!(!is_owned_by(&marked(named.as_str(), "us", "b"), &kuryr_port, &cluster("us")));
        assert!(!is_owned_by(&marked(named.as_str(), "them", "a"), &kuryr_port, &cluster("us")));
        assert!(!is_owned_by(
            &Port { device_owner: "compute:nova".into(), ..port(named.as_str()) },
            &kuryr_port,
            &cluster("us")
        ));
    }

    #[test]
    fn a_subport_is_ours_only_if_its_mark_or_its_kuryr_port_says_that_it_is_one() {
        use crate::testing::{kuryr_port_with, pod, port, vif};
        let is_owned = |description: &str, owner: &str, plug: Plug| {
            let port =
                Port { description: description.into(), device_owner: owner.into(), ..port(vif().port.as_str()) };
            is_owned_by(&port, &kuryr_port_with(&pod("u"), crate::api::vif::Vif { plug, ..vif() }), &cluster("c"))
        };
        let nested = "kuryr cluster=c pod=u parent=vm";
        let plain = "kuryr cluster=c pod=u";
        assert!(
            is_owned(nested, SUBPORT_OWNER, Plug::Vlan(1))
                && is_owned(nested, "", Plug::Vlan(1))
                && is_owned("", SUBPORT_OWNER, Plug::Vlan(1))
        );
        assert!(!is_owned(nested, "compute:nova", Plug::Vlan(1)) && !is_owned("", "", Plug::Vlan(1)));
        assert!(!is_owned(plain, SUBPORT_OWNER, vif().plug) && !is_owned("", SUBPORT_OWNER, vif().plug));
    }

    #[test]
    fn a_borrowed_or_lasting_port_is_never_owned_by_its_pod() {
        let mut kuryr_port = kuryr_port_with(&pod("uid"), vif());
        let named = port(vif().port.as_str());
        let device_owner = crate::api::neutron::BORROWED_DEVICE_OWNER.into();
        let borrowed = Port { device_owner, device_id: "kuryr cluster=us pod=uid".into(), ..named.clone() };
        let lasting = Port { description: "kuryr cluster=us ordinal=default/web".into(), ..named };
        let ownership = |kuryr_port: &KuryrPort, port| {
            (is_owned_by(port, kuryr_port, &cluster("us")), outlives_pod(port, kuryr_port, "us"))
        };
        assert_eq!(
            [ownership(&kuryr_port, &borrowed), ownership(&kuryr_port, &lasting)],
            [(false, true), (false, false)]
        );
        assert!(
            !outlives_pod(&borrowed, &kuryr_port, "them")
                && !outlives_pod(&borrowed, &kuryr_port_with(&pod("next"), vif()), "us")
        );
        kuryr_port.set_pod_options(crate::api::pod_options::PodOptionsStatus { lasting: true, ..Default::default() });
        assert_eq!(
            [ownership(&kuryr_port, &borrowed), ownership(&kuryr_port, &lasting)],
            [(false, false), (false, true)]
        );
    }
}
