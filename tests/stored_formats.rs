//! Every file in `tests/fixtures/` opens whole.

use std::path::Path;

use kuryr::api::attachment::{Attachment, Slot};
use kuryr::api::kuryr_cluster::KuryrCluster;
use kuryr::api::kuryr_ingress::KuryrIngress;
use kuryr::api::kuryr_load_balancer::KuryrLoadBalancer;
use kuryr::api::kuryr_network::KuryrNetwork;
use kuryr::api::kuryr_network_policy::KuryrNetworkPolicy;
use kuryr::api::kuryr_node::KuryrNode;
use kuryr::api::kuryr_port::KuryrPort;
use kuryr::api::kuryr_port_pool::KuryrPortPool;
use kuryr::api::kuryr_security_group::KuryrSecurityGroup;
use kuryr::api::mark::Mark;
use kuryr::api::membership::Membership;
use kuryr::api::restore_counter::{AddressScope, CounterLease};
use kuryr::api::udp_flows::Flows;
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};
use serde_json::{Value, json};

#[cfg(test)]
mod formats {
    use super::*;

    /// Notes of the Python Kuryr's to itself, from which it decides nothing that it cannot find again.
    const NOT_KEPT: [&str; 5] = ["versioned_object.changes", "targetRef", "conditions", "nsLabels", "populated"];

    /// The first value of `stored` that `read` lacks or has otherwise.
    fn loss(stored: &Value, read: &Value, path: &str) -> Option<String> {
        match stored {
            Value::Object(fields) => fields
                .iter()
                .filter(|(name, _)| {
                    !["apiVersion", "kind"].contains(&name.as_str()) && !NOT_KEPT.contains(&name.as_str())
                })
                .find_map(|(name, value)| loss(value, &read[name], &format!("{path}/{name}"))),
            Value::Array(items) => {
                items.iter().enumerate().find_map(|(at, it)| loss(it, &read[at], &format!("{path}/{at}")))
            }
            _ => (stored != read).then(|| format!("{path}: {stored} became {read}")),
        }
    }

    fn reread<T: DeserializeOwned + Serialize>(stored: &Value) -> Value {
        json!(T::deserialize(stored).unwrap())
    }

    fn check(format: &str, stored: &Value) -> Option<String> {
        let read = match format {
            "attachment" => reread::<Attachment>(stored),
            "slot" => reread::<Slot>(stored),
            "udp-flows" => reread::<Vec<Flows>>(stored),
            "kuryrloadbalancer" => reread::<KuryrLoadBalancer>(stored),
            "kuryrcluster" => reread::<KuryrCluster>(stored),
            "kuryringress" => reread::<KuryrIngress>(stored),
            "kuryrsecuritygroup" => reread::<KuryrSecurityGroup>(stored),
            "roster" => reread::<Membership>(stored),
            "kuryrnetwork" => reread::<KuryrNetwork>(stored),
            "kuryrnode" => reread::<KuryrNode>(stored),
            "kuryrportpool" => reread::<KuryrPortPool>(stored),
            "kuryrport" => {
                let record: KuryrPort = serde_json::from_value(stored.clone()).unwrap();
                // One that has only chosen so far has no interface.
                let has_vif = record.primary_vif().unwrap().is_some();
                assert!(has_vif == (stored["status"]["vifs"] != json!({})) && record.unusable_reason().is_none());
                json!(record)
            }
            "counter" => {
                let lease = CounterLease::deserialize(&stored["lease"]).unwrap();
                let scope = AddressScope::deserialize(&stored["addressScope"]).unwrap();
                let name = scope.counter("c1").unwrap().scope_name("c1");
                let lease = CounterLease::new(&lease.counter().unwrap(), lease.first_cluster_id().unwrap());
                json!({"lease": lease, "addressScope": {"id": scope.id, "name": name}})
            }
            "marks" => {
                let again =
                    |text: &str| json!(Mark::parse(text).map(|it| it.description(Mark::parent_in(text).as_ref())));
                stored.as_array().unwrap().iter().map(|text| again(text.as_str().unwrap())).collect()
            }
            // It is a report, and is written anew from its policy. Only what leads to the groups is read.
            "kuryrnetworkpolicy" => {
                let KuryrNetworkPolicy { status, .. } = serde_json::from_value(stored.clone()).unwrap();
                assert_eq!(status.groups.len(), stored["status"]["groups"].as_array().map_or(0, Vec::len));
                return loss(&stored["status"]["securityGroupId"], &json!(status.security_group_id.unwrap()), "");
            }
            other => panic!("nothing reads the format {other}"),
        };
        loss(stored, &read, "")
    }

    #[test]
    fn every_fixture_opens_whole() {
        let files = Path::new(env!("CARGO_MANIFEST_DIR")).join("tests/fixtures").read_dir().unwrap();
        let mut outcomes = Vec::new();
        for path in files.map(|file| file.unwrap().path()).filter(|path| path.extension().unwrap() == "json") {
            let name = path.file_prefix().unwrap().to_str().unwrap().to_owned();
            let stored = std::fs::read_to_string(&path).unwrap().parse().unwrap();
            outcomes.push((check(name.trim_start_matches("python-"), &stored), name));
        }
        assert!(outcomes.len() >= 14 && outcomes.iter().all(|(loss, _)| loss.is_none()), "{outcomes:#?}");
    }
}
