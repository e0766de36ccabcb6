//! Checks that Kuryr's OpenStack user may do what the settings need, and says which features it must do without.

use std::collections::BTreeSet;
use std::sync::Arc;

use crate::api::Id;
use crate::api::findings::Verdict::{Failed, Ok as Passed, Skipped, Warning};
use crate::api::findings::{Finding, Verdict, listed};
use crate::api::neutron::Subnet;
use crate::api::plug::Driver;
use crate::cli::rights::has_right;
use crate::clients::openstack::{Error, Neutron, Session};
use crate::shared::plan::rights::Right;

const SUBJECT: &str = "OpenStack rights";

/// What decides which rights a cluster needs.
pub struct Usage {
    pub drivers: BTreeSet<Driver>,
    pub pod_subnet: Option<Subnet>,
    /// The networks of the nodes that are VMs.
    pub vm_networks: BTreeSet<Id>,
    pub connects_nodes: bool,
    pub serves_services: bool,
}

/// A failure means that no pod starts, and a warning that a feature which is turned on does not work. A right that only
/// a pod's annotation needs is merely named.
fn needed_rights(usage: &Usage, extensions: &BTreeSet<String>, has_octavia: bool) -> Vec<(Right, Verdict)> {
    let uses = |driver| usage.drivers.contains(&driver);
    let has = |alias| extensions.contains(alias);
    let of_pairs = if uses(Driver::NestedMacvlan) { Failed } else { Warning };
    let rights = [
        (Right::BindPorts, Failed, uses(Driver::NeutronVif)),
        (Right::CreateTrunks, Warning, uses(Driver::NestedVlan) && has("trunk")),
        (
            Right::AllowAddressPairs,
            of_pairs,
            (of_pairs == Failed || usage.connects_nodes) && has("allowed-address-pairs"),
        ),
        (Right::UseOctavia, Warning, usage.serves_services && has_octavia),
        (Right::ChooseAddresses, Skipped, usage.pod_subnet.is_some()),
        (Right::CreateQosPolicies, Skipped, has("qos")),
    ];
    rights.into_iter().filter_map(|(right, verdict, is_needed)| is_needed.then_some((right, verdict))).collect()
}

/// Returns a finding for each right that is missing, after one for those that are there.
pub async fn check(session: &Arc<Session>, usage: &Usage) -> Result<Vec<Finding>, Error> {
    let neutron = Neutron::new(session.clone());
    let mut vm_subnets: Vec<Subnet> = neutron.list_any("network_id", &Vec::from_iter(&usage.vm_networks)).await?;
    vm_subnets.sort_by(|a, b| a.network_id.cmp(&b.network_id));
    vm_subnets.dedup_by(|a, b| a.network_id == b.network_id);
    let mut held = Vec::new();
    let mut found = Vec::new();
    for (right, verdict) in needed_rights(usage, &neutron.extensions().await?, session.has_octavia().await?) {
        let subnets = match right {
            Right::AllowAddressPairs => vm_subnets.iter().map(Some).collect(),
            _ => vec![usage.pod_subnet.as_ref()],
        };
        for subnet in subnets {
            match has_right(session, right, subnet).await {
                Ok(true) => held.push(right.action()),
                Ok(false) => found.push(verdict.on(SUBJECT, right.lacking())),
                Err(error) => {
                    found.push(Skipped.on(SUBJECT, format!("Whether it may {} is not known. {error}", right.action())))
                }
            }
        }
    }
    held.dedup();
    found.dedup();
    let passed = (!held.is_empty()).then(|| Passed.on(SUBJECT, format!("it may {}", listed(held))));
    Ok(passed.into_iter().chain(found).collect())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_a_right_without_which_no_pod_starts_is_a_failure() {
        let extensions = ["trunk", "allowed-address-pairs", "qos"].map(String::from).into();
        let failures = |driver| {
            let usage = Usage {
                drivers: [driver].into(),
                pod_subnet: None,
                vm_networks: BTreeSet::new(),
                connects_nodes: true,
                serves_services: true,
            };
            let rights = needed_rights(&usage, &extensions, true).into_iter();
            Vec::from_iter(rights.filter_map(|(right, verdict)| (verdict == Failed).then_some(right)))
        };
        assert_eq!(failures(Driver::NeutronVif), [Right::BindPorts]);
        assert_eq!(failures(Driver::NestedVlan), []);
        assert_eq!(failures(Driver::NestedMacvlan), [Right::AllowAddressPairs]);
    }
}
