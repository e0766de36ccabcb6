//! Builds the result of ADD in the caller's version of CNI, and reads it back for CHECK.

use ipnet::IpNet;
use serde_json::{Map, Value, json};

use super::{Call, Code, Error};
use crate::api::attachment::{Attachment, Wiring};

/// Adds our interfaces, addresses and routes to what earlier plugins of the chain have reported.
pub fn render(call: &Call, attachments: &[Attachment]) -> Value {
    let mut result = call.previous_result.as_ref().and_then(Value::as_object).cloned().unwrap_or_default();
    attachments.iter().for_each(|attachment| add_interface(&mut result, call, attachment));
    result.insert("cniVersion".into(), call.version.into());
    result.into()
}

fn add_interface(result: &mut Map<String, Value>, call: &Call, attachment: &Attachment) {
    let wiring = &attachment.wiring;
    let mut inside =
        json!({"name": attachment.interface(), "mac": wiring.mac, "sandbox": attachment.netns.to_string_lossy()});
    if call.version >= "1.1.0" {
        inside["mtu"] = wiring.mtu.into();
    }
    // The host's end of the veth pair is listed because the bandwidth plugin shapes traffic on it.
    let outside = wiring.plug.has_veth().then(|| json!({"name": wiring.port.tap_name()}));
    let index = extend(result, "interfaces", outside.into_iter().chain([inside])) - 1;
    let addresses = wiring.addresses.iter().map(|address| {
        let family = (call.version < "1.0.0").then(|| if address.address.addr().is_ipv4() { "4" } else { "6" });
        without_nulls(
            json!({"version": family, "address": address.address, "gateway": address.gateway, "interface": index}),
        )
    });
    extend(result, "ips", addresses);
    let routes =
        wiring.routes.iter().map(|route| without_nulls(json!({"dst": route.destination, "gw": route.gateway})));
    extend(result, "routes", routes);
    if !wiring.nameservers.is_empty() && result.get("dns").is_none_or(|dns| dns["nameservers"].is_null()) {
        result.insert("dns".into(), json!({"nameservers": wiring.nameservers}));
    }
}

/// Returns the wiring that CHECK must find in the sandbox. A later plugin may have removed some of our routes, so only
/// the routes that `previous_result` still lists are expected.
pub fn expected(previous_result: Option<&Value>, mut wiring: Wiring) -> Result<Wiring, Error> {
    let Some(result) = previous_result else { return Ok(wiring) };
    let listed = |list: &str, field: &str, wanted: IpNet| {
        let mut entries = result[list].as_array().into_iter().flatten();
        entries.any(|entry| entry[field].as_str().and_then(|text| text.parse().ok()) == Some(wanted))
    };
    if let Some(missing) = wiring.addresses.iter().find(|ours| !listed("ips", "address", ours.address)) {
        return Err(Code::Broken.because(format!("prevResult lacks the port's address {}", missing.address)));
    }
    wiring.routes.retain(|route| listed("routes", "dst", route.destination));
    Ok(wiring)
}

/// Appends `items` to the list under `key`, and returns the list's new length.
fn extend(result: &mut Map<String, Value>, key: &str, items: impl IntoIterator<Item = Value>) -> usize {
    let mut list = result.get(key).and_then(Value::as_array).cloned().unwrap_or_default();
    list.extend(items);
    let length = list.len();
    result.insert(key.into(), list.into());
    length
}

fn without_nulls(mut object: Value) -> Value {
    if let Some(fields) = object.as_object_mut() {
        fields.retain(|_, value| !value.is_null());
    }
    object
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::api::attachment::{AttachmentKey, Sandbox};
    use crate::api::kuryr_port::KuryrPort;
    use crate::api::plug::Plug;
    use crate::api::vif::Vif;
    use crate::api::wiring::attachments;
    use crate::cni::Verb;

    fn wiring() -> Wiring {
        crate::api::wiring::wiring(&crate::testing::vif(), None)
    }

    fn rendered_of(kuryr_port: &KuryrPort, version: &'static str, previous_result: Option<Value>) -> Value {
        let call = Call { version, network: "kuryr".into(), previous_result, verb: Verb::Status };
        let key = AttachmentKey { container_id: "c".into(), interface: "eth0".into() };
        render(&call, &attachments(kuryr_port, &Sandbox { key, netns: "/run/netns/a".into() }, "kuryr", None))
    }

    fn rendered(version: &'static str, previous_result: Option<Value>) -> Value {
        rendered_of(&crate::testing::python_kuryr_port(), version, previous_result)
    }

    #[test]
    fn a_further_interface_has_its_addresses_and_no_default_route() {
        let mut kuryr_port = crate::testing::python_kuryr_port();
        let subport = Vif { plug: Plug::Vlan(7), ..crate::testing::vif() };
        kuryr_port.set_further_vif("data", subport, &kuryr_port.key());
        let result = rendered_of(&kuryr_port, "1.0.0", None);
        let each = |list: &str, field: &str| {
            Value::from_iter(result[list].as_array().unwrap().iter().map(|it| it[field].clone()))
        };
        assert_eq!(each("interfaces", "name"), json!([wiring().port.tap_name(), "eth0", "data"]));
        assert_eq!((each("ips", "interface"), each("routes", "dst")), (json!([1, 2]), json!(["0.0.0.0/0"])));
    }

    #[test]
    fn an_old_result_names_the_ip_version() {
        assert_eq!(
            rendered("0.3.1", None),
            json!({
                "cniVersion": "0.3.1",
                "interfaces": [
                    {"name": "tap367ec972-15"},
                    {"name": "eth0", "mac": "fa:16:3e:18:eb:da", "sandbox": "/run/netns/a"},
                ],
                "ips": [{"version": "4", "address": "10.244.1.160/16", "gateway": "10.244.0.1", "interface": 1}],
                "routes": [{"dst": "0.0.0.0/0", "gw": "10.244.0.1"}],
            })
        );
    }

    #[test]
    fn in_a_chain_the_earlier_result_is_extended() {
        let earlier = json!({"interfaces": [{"name": "lo"}], "ips": [{"address": "127.0.0.1/8", "interface": 0}]});
        let result = rendered("1.1.0", Some(earlier.clone()));
        assert_eq!(result["interfaces"][2]["mtu"], 1442);
        assert_eq!(
            result["ips"],
            json!([earlier["ips"][0], {"address": "10.244.1.160/16", "gateway": "10.244.0.1", "interface": 2}])
        );
    }

    #[test]
    fn check_requires_our_address_but_not_a_dropped_route() {
        let mut result = rendered("1.0.0", None);
        assert_eq!(expected(Some(&result), wiring()), Ok(wiring()));
        result["routes"] = json!([]);
        assert_eq!(expected(Some(&result), wiring()).unwrap().routes, []);
        result["ips"][0]["address"] = json!("10.244.9.9/16");
        assert_eq!(expected(Some(&result), wiring()).unwrap_err().code, 101);
    }
}
