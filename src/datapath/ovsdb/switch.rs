//! Our copy of the rows that we need from the `Open_vSwitch` database. A monitor keeps it current.

use std::collections::{BTreeMap, HashMap};

use serde_json::{Value, json};

use crate::api::Id;
use crate::api::findings::HAS_OVN_FLOWS;
use crate::api::plug::Devices;
use crate::config::{Located, Origin, Problem};

type Map = BTreeMap<String, String>;

/// This marks our interfaces in `external_ids:vm-uuid`, where Nova puts an instance's id. The Python Kuryr wrote the
/// same value.
pub(super) const OUR_VM_UUID: &str = "kuryr";

#[derive(Clone, Debug, Default, PartialEq)]
pub struct Switch {
    external_ids: Map,
    other_config: Map,
    /// A client raises `next_cfg` with its change, and ovs-vswitchd copies it to `cur_cfg` when that has taken effect.
    pub(super) next_cfg: i64,
    pub(super) cur_cfg: i64,
    /// Bridges and interfaces are keyed by the UUID of their row.
    bridges: HashMap<String, Bridge>,
    interfaces: HashMap<String, Interface>,
}

#[derive(Clone, Debug, PartialEq)]
struct Bridge {
    name: String,
    userspace: bool,
    external_ids: Map,
}

#[derive(Clone, Debug, PartialEq)]
pub struct Interface {
    pub name: String,
    /// The id of the Neutron port, from `external_ids:iface-id`.
    pub port: Option<String>,
    pub is_ours: bool,
    /// ovs-vswitchd has opened the device.
    pub attached: bool,
    /// The reason why ovs-vswitchd could not open the device.
    pub error: Option<String>,
    /// ovn-controller has installed the interface's flows.
    pub ovn_installed: bool,
}

impl Switch {
    pub(super) fn monitored_columns() -> Value {
        json!({
            "Open_vSwitch": {"columns": ["external_ids", "other_config", "next_cfg", "cur_cfg"]},
            "Bridge": {"columns": ["name", "datapath_type", "external_ids"]},
            "Interface": {"columns": ["name", "external_ids", "ofport", "error"]},
        })
    }

    /// Applies a monitor's first reply or a later update. Both contain the whole of each changed row.
    pub(crate) fn apply(&mut self, tables: &Value) {
        let rows = |table: &str| tables[table].as_object().into_iter().flatten();
        for row in rows("Open_vSwitch").filter_map(|(_, change)| change.get("new")) {
            self.external_ids = map(&row["external_ids"]);
            self.other_config = map(&row["other_config"]);
            [self.next_cfg, self.cur_cfg] = ["next_cfg", "cur_cfg"].map(|column| row[column].as_i64().unwrap_or(0));
        }
        for (uuid, change) in rows("Bridge") {
            let bridge = |row: &Value| Bridge {
                name: name(row),
                userspace: row["datapath_type"] == "netdev",
                external_ids: map(&row["external_ids"]),
            };
            update(&mut self.bridges, uuid, change.get("new").map(bridge));
        }
        for (uuid, change) in rows("Interface") {
            update(&mut self.interfaces, uuid, change.get("new").map(interface));
        }
    }

    pub fn runs_ovn(&self) -> bool {
        self.external_ids.contains_key("ovn-remote")
    }

    /// Returns the host name that is configured for this OVN chassis. Without one, ovn-controller uses the system's.
    pub fn ovn_hostname(&self) -> Option<&str> {
        let per_chassis =
            self.external_ids.get("system-id").and_then(|id| self.external_ids.get(&format!("hostname-{id}")));
        per_chassis.or(self.external_ids.get("hostname")).map(String::as_str).filter(|name| !name.is_empty())
    }

    /// Returns the bridge on which we expect pods, and fails if it is missing. A port's own binding may name another.
    pub fn pod_bridge<'a>(&'a self, option: &'a Located<String>) -> Result<&'a str, Problem> {
        let ovn_bridge = self.external_ids.get("ovn-bridge").filter(|_| option.place.origin == Origin::Default);
        let name = ovn_bridge.unwrap_or(&option.value);
        let remedy = "Start ovn-controller or the Open vSwitch agent, which make it, or correct the name";
        let missing = || option.place.problem(format!("Open vSwitch has no bridge {name}"), remedy);
        self.has_bridge(name).then_some(name.as_str()).ok_or_else(missing)
    }

    /// Describes the state of the port's interface for `kuryrctl explain`. If something is wrong, the error has a
    /// remedy.
    pub fn state_of(&self, port: &Id, is_up: impl Fn(&str) -> bool) -> Result<String, String> {
        let devices = Devices::of(port);
        let remedy = "Delete the pod, and it is plugged afresh";
        let row = self.interface_of(&devices).map(|(_, row)| row);
        let tap = row.map_or(&devices.tap, |row| &row.name);
        let down = devices.links_behind(tap).into_iter().find(|link| !is_up(link)).unwrap_or_default();
        match row {
            None => Err(format!("Open vSwitch has no {tap}. {remedy}")),
            Some(row) if row.port.as_deref() != Some(port.as_str()) => {
                Err(format!("{tap} has another iface-id. {remedy}"))
            }
            Some(Interface { attached: false, error, .. }) => {
                Err(format!("{tap} is not attached: {}. {remedy}", error.as_deref().unwrap_or("no reason given")))
            }
            Some(_) if !down.is_empty() => Err(format!("{down} is down. Run `ip link set {down} up` on the node")),
            Some(row) if self.runs_ovn() && !row.ovn_installed => {
                Err(format!("OVN has installed no flows for {tap}. Check ovn-controller on the node"))
            }
            Some(_) => Ok(format!("{tap} is attached{}", if self.runs_ovn() { HAS_OVN_FLOWS } else { "" })),
        }
    }

    pub fn has_bridge(&self, name: &str) -> bool {
        self.bridges.values().any(|bridge| bridge.name == name)
    }

    pub fn is_userspace(&self, bridge: &str) -> bool {
        self.bridges.values().any(|candidate| candidate.name == bridge && candidate.userspace)
    }

    /// The userspace datapath completes offloaded checksums only with TSO on. Otherwise TCP fails, while ping works.
    pub fn needs_software_checksums(&self, bridge: &str) -> bool {
        self.is_userspace(bridge)
            && self.other_config.get("userspace-tso-enable").is_none_or(|enabled| enabled != "true")
    }

    pub fn interface_row(&self, uuid: &str) -> Option<&Interface> {
        self.interfaces.get(uuid)
    }

    /// Returns the interface with that name, and the UUID of its row.
    pub fn interface_named(&self, name: &str) -> Option<(&str, &Interface)> {
        self.interfaces.iter().find(|(_, row)| row.name == name).map(|(uuid, row)| (uuid.as_str(), row))
    }

    /// Returns whichever of a port's devices is on a bridge, and the UUID of its row.
    pub fn interface_of(&self, devices: &Devices) -> Option<(&str, &Interface)> {
        devices.on_switch().into_iter().find_map(|name| self.interface_named(name))
    }

    /// ovn-controller records each port's conntrack zone on the bridge, and removes the entry after it has flushed the
    /// zone.
    pub fn tracks_connections_of(&self, port: &Id) -> bool {
        let key = format!("ct-zone-{port}");
        self.bridges.values().any(|bridge| bridge.external_ids.contains_key(&key))
    }

    pub fn interfaces(&self) -> impl Iterator<Item = &Interface> {
        self.interfaces.values()
    }
}

fn update<T>(table: &mut HashMap<String, T>, uuid: &str, row: Option<T>) {
    match row {
        Some(row) => table.insert(uuid.into(), row),
        None => table.remove(uuid),
    };
}

pub(super) fn interface(row: &Value) -> Interface {
    let mut ids = map(&row["external_ids"]);
    Interface {
        name: name(row),
        port: ids.remove("iface-id"),
        is_ours: ids.get("vm-uuid").is_some_and(|owner| owner == OUR_VM_UUID),
        attached: optional(&row["ofport"]).as_i64().is_some_and(|number| number > 0),
        error: optional(&row["error"]).as_str().map(Into::into),
        ovn_installed: ids.get("ovn-installed").is_some_and(|installed| installed == "true"),
    }
}

fn name(row: &Value) -> String {
    row["name"].as_str().unwrap_or_default().into()
}

/// OVSDB writes an optional value as a set of zero or one items, and may write a set of one as the bare item.
fn optional(value: &Value) -> &Value {
    if value[0] == "set" { &value[1][0] } else { value }
}

pub(super) fn map(value: &Value) -> Map {
    let pairs = value[1].as_array().into_iter().flatten();
    pairs.filter_map(|pair| Some((pair[0].as_str()?.into(), pair[1].as_str()?.into()))).collect()
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;
    use crate::testing;

    fn first_reply() -> Value {
        json!({
            "Open_vSwitch": {"r": {"new": {
                "external_ids": ["map", [["hostname", "n.example.org"], ["ovn-remote", "tcp:c:6642"]]],
                "other_config": ["map", []],
            }}},
            "Bridge": {"b": {"new": {"name": "br-int", "datapath_type": "netdev"}}},
            "Interface": {"i": {"new": {
                "name": "tap1", "ofport": ["set", []], "error": ["set", []],
                "external_ids": ["map", [["iface-id", "p"], ["vm-uuid", "kuryr"]]],
            }}},
        })
    }

    fn switch() -> Switch {
        let mut switch = Switch::default();
        switch.apply(&first_reply());
        switch
    }

    #[test]
    fn an_interface_is_followed_from_insertion_to_removal() {
        let mut switch = switch();
        let pending = switch.interface_row("i").unwrap();
        assert!(pending.is_ours && !pending.attached && !pending.ovn_installed && pending.error.is_none());
        let row = json!({"name": "tap1", "ofport": 7, "external_ids": ["map", [["ovn-installed", "true"]]]});
        switch.apply(&json!({"Interface": {"i": {"old": {}, "new": row}}}));
        assert!(switch.interface_row("i").is_some_and(|plugged| plugged.attached && plugged.ovn_installed));
        switch.apply(&json!({"Interface": {"i": {"old": {}}}}));
        assert_eq!(switch.interface_row("i"), None);
    }

    #[test]
    fn only_a_userspace_bridge_without_tso_needs_software_checksums() {
        let mut with_tso = switch();
        let mut kernel = switch();
        let root = json!({"other_config": ["map", [["userspace-tso-enable", "true"]]]});
        with_tso.apply(&json!({"Open_vSwitch": {"r": {"new": root}}}));
        kernel.apply(&json!({"Bridge": {"b": {"new": {"name": "br-int", "datapath_type": ""}}}}));
        assert_eq!(
            [switch(), with_tso, kernel].map(|one| one.needs_software_checksums("br-int")),
            [true, false, false]
        );
    }

    proptest! {
        #![proptest_config(testing::seeded())]

        #[test]
        fn applying_any_update_twice_changes_no_more_than_once(update in testing::damaged(first_reply())) {
            let mut once = switch();
            once.apply(&update);
            let mut twice = once.clone();
            twice.apply(&update);
            prop_assert_eq!(once, twice);
        }
    }
}
