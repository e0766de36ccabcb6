//! Restores a borrowed port when its pod has ended. The collector uses this too.

use serde_json::json;

use crate::api::Id;
use crate::api::mark::Mark;
use crate::api::neutron::{Port, SecurityGroup};
use crate::api::pod_options::BorrowedPort;
use crate::api::qos::QosPolicy;
use crate::clients::openstack::{Error, Neutron};
use crate::features::pods::plan::options::PortAttributes;
use crate::features::pods::plan::port_spec::attribute_updates;

/// Restores the port to its `original` state, leaving out any security group or QoS policy that has been deleted since.
/// If the original state is unknown, it removes only what Kuryr added.
pub async fn restore_port(neutron: &Neutron, port: &Port, original: Option<&BorrowedPort>) -> Result<(), Error> {
    let (host, groups, policy, dns_name) = match original.filter(|borrowed_port| borrowed_port.port == port.id) {
        Some(borrowed_port) => {
            (&*borrowed_port.host, &borrowed_port.security_groups, &borrowed_port.qos_policy, &borrowed_port.dns_name)
        }
        None => ("", &port.security_groups, &port.qos_policy_id, &port.dns_name),
    };
    let (groups, qos_policy) = without_kuryr_resources(neutron, groups, policy.as_ref()).await?;
    let mut changes = json!(attribute_updates(
        port,
        &PortAttributes { qos_policy, dns_name: dns_name.clone(), ..PortAttributes::default() }
    ));
    changes["device_owner"] = json!("");
    changes["device_id"] = json!("");
    changes["binding:host_id"] = json!(host);
    if port.has_port_security() {
        changes["security_groups"] = json!(groups);
    }
    neutron.update_port(&port.id, changes).await.map(drop)
}

/// Keeps only the security groups and the QoS policy that still exist and that Kuryr did not create. The security
/// groups are returned sorted.
pub async fn without_kuryr_resources(
    neutron: &Neutron,
    groups: &[Id],
    policy: Option<&Id>,
) -> Result<(Vec<Id>, Option<Id>), Error> {
    let unless_ours = |id: Id, description: &str| Mark::parse(description).is_none().then_some(id);
    let groups = neutron.list_any::<SecurityGroup>("id", groups).await?.into_iter();
    let mut groups = Vec::from_iter(groups.filter_map(|it| unless_ours(it.identity.id, &it.description)));
    groups.sort();
    let policy = neutron.list_any::<QosPolicy>("id", policy.as_slice()).await?.pop();
    Ok((groups, policy.and_then(|it| unless_ours(it.identity.id, &it.description))))
}
