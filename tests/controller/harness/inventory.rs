//! Finds what the controller has leaked or made twice.

use std::collections::{BTreeMap, BTreeSet};

use super::json::without_ids;
use super::{Json, Value, World};

const COLLECTIONS: [&str; 14] = [
    "ports",
    "trunks",
    "networks",
    "subnets",
    "security-groups",
    "floatingips",
    "qos/policies",
    "loadbalancers",
    "listeners",
    "pools",
    "members",
    "healthmonitors",
    "l7policies",
    "secrets",
];
const CUSTOM_RESOURCES: [&str; 6] =
    ["kuryrports", "kuryrloadbalancers", "kuryrnetworks", "kuryrnetworkpolicies", "kuryringresses", "kuryrnodes"];
/// The kinds of owner that a mark names by UID.
const OWNERS_BY_UID: [(&str, &str); 4] =
    [("pod", "pods"), ("service", "services"), ("namespace", "namespaces"), ("ingress", "ingressclasses")];

/// It is shorter than the collector's grace period, so the collector cannot hide a reconciler's leak.
pub(super) const BEFORE_THE_COLLECTOR: u64 = 50;

/// How many of each thing there are in OpenStack and among our custom resources. It leaves ids out, so two runs of a
/// scenario have equal inventories. It also leaves out pools and the ports that they list, whose number varies.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Inventory(BTreeMap<String, isize>);

impl Inventory {
    fn differences_from(&self, expected: &Self) -> Vec<String> {
        let mut surplus = self.0.clone();
        expected.0.iter().for_each(|(thing, count)| *surplus.entry(thing.clone()).or_default() -= count);
        surplus
            .into_iter()
            .filter(|(_, count)| *count != 0)
            .map(|(thing, count)| format!("{count:+} {thing}"))
            .collect()
    }
}

/// Everything in OpenStack, each with the name of its collection.
struct Resources(Vec<(&'static str, Value)>);

impl World {
    pub fn inventory(&self) -> Inventory {
        self.inventory_of(&self.resources())
    }

    /// The collection and id of everything in OpenStack, for a test that nothing at all was created or deleted.
    pub fn resource_ids(&self) -> BTreeSet<String> {
        let id = |resource: &Value| resource.get("id").unwrap_or(&resource["secret_ref"]).text().to_owned();
        self.resources().0.iter().map(|(collection, resource)| format!("{collection} {}", id(resource))).collect()
    }

    /// Waits until the controller has settled, and no resource with this cluster's mark has lost its owner.
    #[track_caller]
    pub fn await_no_orphans(&self) {
        self.settle_until(BEFORE_THE_COLLECTOR, || none(self.orphans(&self.resources())));
    }

    /// Like [`Self::await_no_orphans`], and the inventory must be this one.
    #[track_caller]
    pub fn await_inventory(&self, expected: &Inventory) {
        self.await_inventory_within(BEFORE_THE_COLLECTOR, expected);
    }

    /// Like [`Self::await_inventory`], with a limit in seconds that can leave time for the collector.
    #[track_caller]
    pub fn await_inventory_within(&self, seconds: u64, expected: &Inventory) {
        self.settle_until(seconds, || {
            let resources = self.resources();
            none([self.inventory_of(&resources).differences_from(expected), self.orphans(&resources)].concat())
        });
    }

    /// A collection that this cloud lacks has nothing in it.
    fn resources(&self) -> Resources {
        let mut resources = Vec::new();
        for collection in COLLECTIONS {
            if collection != "qos/policies" || self.cloud.list("extensions").iter().any(|it| it["alias"] == "qos") {
                resources.extend(self.cloud.list(collection).into_iter().map(|resource| (collection, resource)));
            }
        }
        // Neutron gives a project this group when it is first used.
        resources.retain(|(collection, resource)| *collection != "security-groups" || resource["name"] != "default");
        Resources(resources)
    }

    fn inventory_of(&self, resources: &Resources) -> Inventory {
        let pooled = self.pooled_ports();
        let mut things = Vec::new();
        for (collection, resource) in &resources.0 {
            if !resource["id"].as_str().is_some_and(|id| pooled.contains(id)) {
                things.push(describe(collection, resource));
            }
        }
        for resource in CUSTOM_RESOURCES {
            things.extend(self.kube.list(resource).iter().map(|object| format!("{resource} {}", object.key())));
        }
        let mut inventory = Inventory::default();
        things.into_iter().for_each(|thing| *inventory.0.entry(thing).or_default() += 1);
        inventory
    }

    /// Also names the ports that a pool lists although they do not exist.
    fn orphans(&self, resources: &Resources) -> Vec<String> {
        let mut owners = BTreeSet::from_iter(self.kube.list("nodes").iter().map(|it| format!("node={}", it.name())));
        for (kind, resource) in OWNERS_BY_UID {
            owners.extend(self.kube.list(resource).iter().map(|owner| format!("{kind}={}", owner.uid())));
        }
        let in_kuryr_ports = Value::from(self.kube.list("kuryrports")).to_string();
        let prefix = self.description_for("");
        let mut pooled = self.pooled_ports();
        let mut problems = Vec::new();
        for (collection, resource) in &resources.0 {
            let is_pooled = *collection == "ports" && pooled.remove(resource.id());
            let mark = resource.get("description").unwrap_or(&resource["name"]).as_str().unwrap_or_default();
            let Some(owner) = mark.strip_prefix(&prefix).and_then(|rest| rest.split(' ').next()) else { continue };
            let is_wanted = match (*collection, owner.split('=').next()) {
                ("ports", Some("pod" | "pool")) => is_pooled || in_kuryr_ports.contains(resource.id()),
                // These are shared or outlast their pods, so only the inventory can tell whether they should be gone.
                (_, Some("group" | "bandwidth" | "ordinal")) => true,
                _ => owners.contains(owner),
            };
            if !is_wanted {
                problems.push(format!("orphan in {collection}: {} of {owner}", resource["id"]));
            }
        }
        problems.extend(pooled.iter().map(|port| format!("a pool lists the port {port}, which does not exist")));
        problems
    }
}

fn none(problems: Vec<String>) -> Result<(), String> {
    if problems.is_empty() { Ok(()) } else { Err(format!("something is leaked, missing or doubled: {problems:#?}")) }
}

/// Lists are counted, so that a rule or an address pair that is left over shows.
fn describe(collection: &str, resource: &Value) -> String {
    let mut words = vec![collection.to_owned()];
    for field in ["name", "description", "device_owner"] {
        words.extend(resource[field].as_str().filter(|text| !text.is_empty()).map(Into::into));
    }
    for list in ["security_group_rules", "rules", "allowed_address_pairs", "tags"] {
        let count = resource[list].items().len();
        words.extend((count > 0).then(|| format!("{count} {list}")));
    }
    without_ids(&words.join(", "))
}
