//! A CNI call, both as the shim receives it ([`Request`]) and after it has been parsed and validated ([`Call`]).

use serde::{Deserialize, Serialize};
use serde_json::Value;

use super::{Code, Error};
use crate::api::attachment::{AttachmentKey, Sandbox};
use crate::api::{ObjectKey, is_link_name};

/// The supported versions of the CNI specification, oldest first.
pub const VERSIONS: [&str; 5] = ["0.3.0", "0.3.1", "0.4.0", "1.0.0", "1.1.0"];

/// The plugin's environment and standard input. They are passed on unchanged, so that during an upgrade the previous
/// release's shim works with the new daemon.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct Request {
    pub command: String,
    pub container_id: String,
    pub netns: String,
    pub interface: String,
    pub args: String,
    pub config: Value,
}

#[derive(Debug, PartialEq)]
pub struct Call {
    pub version: &'static str,
    pub network: String,
    pub previous_result: Option<Value>,
    pub verb: Verb,
}

#[derive(Debug, PartialEq)]
pub enum Verb {
    Add(Sandbox, PodIdentity),
    /// DEL carries no network namespace, so that the daemon cannot act in one by mistake.
    Del(AttachmentKey),
    Check(Sandbox),
    /// Holds the valid attachments, if the runtime lists any. An empty list counts as no list, because CRI-O sends one
    /// to every network but its default one, even if that network has pods.
    Gc(Option<Vec<AttachmentKey>>),
    Status,
}

#[derive(Clone, Debug, PartialEq)]
pub struct PodIdentity {
    pub key: ObjectKey,
    /// Old container runtimes do not pass the pod's UID.
    pub uid: Option<String>,
}

impl Request {
    /// Reads the JSON that the Python Kuryr's plugin posts. That plugin builds the CNI result itself, so any supported
    /// `cniVersion` will do here.
    pub fn from_old_shim(command: &str, body: &[u8]) -> Result<Self, Error> {
        let posted: Value = serde_json::from_slice(body)
            .map_err(|error| Code::Decoding.because(format!("kuryr-daemon cannot read the call: {error}")))?;
        let text = |name: &str| posted[name].as_str().unwrap_or_default().to_owned();
        Ok(Self {
            command: command.into(),
            container_id: text("CNI_CONTAINERID"),
            netns: text("CNI_NETNS"),
            interface: text("CNI_IFNAME"),
            args: text("CNI_ARGS"),
            config: serde_json::json!({"cniVersion": "0.3.1", "name": posted["config_kuryr"]["name"]}),
        })
    }

    pub fn parse(&self) -> Result<Call, Error> {
        let (verb, since) = match self.command.as_str() {
            "ADD" => (Verb::Add(self.sandbox()?, self.pod()?), "0.3.0"),
            "DEL" => (Verb::Del(self.key()?), "0.3.0"),
            "CHECK" => (Verb::Check(self.sandbox()?), "0.4.0"),
            "GC" => (Verb::Gc(self.valid_attachments()?), "1.1.0"),
            "STATUS" => (Verb::Status, "1.1.0"),
            other => return Err(Code::BadEnvironment.because(format!("CNI_COMMAND {other:?} is no CNI command"))),
        };
        let asked = &self.config["cniVersion"];
        let usable: Vec<_> = VERSIONS.into_iter().filter(|version| *version >= since).collect();
        let Some(version) = usable.iter().find(|version| asked == **version) else {
            let command = &self.command;
            let usable = usable.join(", ");
            let cause =
                format!("cniVersion is {asked}, and {command} needs one of {usable}. Change the CNI configuration");
            return Err(Code::IncompatibleVersion.because(cause));
        };
        let previous_result = match &self.config["prevResult"] {
            Value::Null => None,
            result if result.is_object() => Some(result.clone()),
            _ => return Err(Code::BadConfig.because("prevResult is not an object")),
        };
        Ok(Call { version, network: self.config["name"].as_str().unwrap_or_default().into(), previous_result, verb })
    }

    /// Returns the sandbox and its pod if the request names both. In a DEL, a runtime may leave them out.
    pub fn sandbox_and_pod(&self) -> Option<(Sandbox, PodIdentity)> {
        self.sandbox().ok().zip(self.pod().ok())
    }

    fn key(&self) -> Result<AttachmentKey, Error> {
        Ok(AttachmentKey {
            container_id: checked("CNI_CONTAINERID", &self.container_id, is_name(&self.container_id))?,
            interface: checked("CNI_IFNAME", &self.interface, is_link_name(&self.interface))?,
        })
    }

    fn sandbox(&self) -> Result<Sandbox, Error> {
        Ok(Sandbox { key: self.key()?, netns: checked("CNI_NETNS", &self.netns, self.netns.starts_with('/'))?.into() })
    }

    fn pod(&self) -> Result<PodIdentity, Error> {
        let argument = |name: &str| {
            let mut pairs = self.args.split(';').filter_map(|pair| pair.split_once('='));
            pairs.find(|(key, _)| *key == name).map_or("", |(_, value)| value)
        };
        let required = |name: &str| checked(&format!("{name} in CNI_ARGS"), argument(name), is_name(argument(name)));
        Ok(PodIdentity {
            key: ObjectKey { namespace: required("K8S_POD_NAMESPACE")?, name: required("K8S_POD_NAME")? },
            uid: Some(argument("K8S_POD_UID")).filter(|uid| !uid.is_empty()).map(Into::into),
        })
    }

    fn valid_attachments(&self) -> Result<Option<Vec<AttachmentKey>>, Error> {
        #[derive(Deserialize)]
        struct Valid {
            #[serde(rename = "containerID")]
            container_id: String,
            ifname: String,
        }
        // The specification once gave the second key by mistake, and some runtimes still use it.
        let keys = ["cni.dev/valid-attachments", "cni.dev/attachments"];
        let Some(listed) = keys.into_iter().find_map(|key| self.config.get(key)) else { return Ok(None) };
        // Go writes an empty list as null.
        let listed = Option::<Vec<Valid>>::deserialize(listed)
            .map_err(|error| Code::BadConfig.because(format!("The list of valid attachments is malformed: {error}")))?;
        let key = |valid: Valid| AttachmentKey { container_id: valid.container_id, interface: valid.ifname };
        Ok(listed.filter(|all| !all.is_empty()).map(|all| all.into_iter().map(key).collect()))
    }
}

fn is_name(text: &str) -> bool {
    text.len() <= 253
        && text.starts_with(|first: char| first.is_ascii_alphanumeric())
        && text.bytes().all(|byte| byte.is_ascii_alphanumeric() || b"_.-".contains(&byte))
}

fn checked(variable: &str, value: &str, valid: bool) -> Result<String, Error> {
    match (valid, value) {
        (true, _) => Ok(value.into()),
        (false, "") => Err(Code::BadEnvironment.because(format!("{variable} is missing"))),
        (false, _) => Err(Code::BadEnvironment.because(format!("{variable} is not valid: {value:.300?}"))),
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;
    use serde_json::json;

    use super::*;
    use crate::testing;

    fn request(command: &str, config: Value) -> Request {
        Request {
            command: command.into(),
            container_id: "c1".into(),
            netns: "/run/netns/a".into(),
            interface: "net7".into(),
            args: "IgnoreUnknown=1;K8S_POD_NAME=web;junk;K8S_POD_NAMESPACE=default".into(),
            config,
        }
    }

    fn code(request: Request) -> u32 {
        request.parse().unwrap_err().code
    }

    #[test]
    fn add_finds_its_pod_without_a_uid_and_keeps_the_interface_name() {
        let call = request("ADD", json!({"cniVersion": "0.3.1", "name": "kuryr", "debug": true})).parse().unwrap();
        let Verb::Add(sandbox, pod) = call.verb else { panic!("{call:?}") };
        assert_eq!((pod.key.to_string().as_str(), pod.uid), ("default/web", None));
        assert_eq!((sandbox.key.interface.as_str(), call.version), ("net7", "0.3.1"));
    }

    #[test]
    fn del_needs_neither_a_namespace_nor_a_pod() {
        let bare =
            Request { netns: String::new(), args: String::new(), ..request("DEL", json!({"cniVersion": "1.0.0"})) };
        assert!(matches!(bare.parse().unwrap().verb, Verb::Del(_)));
        assert_eq!(code(Request { command: "ADD".into(), ..bare }), 4);
    }

    #[test]
    fn each_verb_needs_the_version_that_introduced_it() {
        for (command, version) in [("ADD", "0.2.0"), ("ADD", "2.0.0"), ("CHECK", "0.3.1"), ("GC", "1.0.0")] {
            assert_eq!(code(request(command, json!({"cniVersion": version}))), 1, "{command} {version}");
        }
    }

    #[test]
    fn names_that_are_unsafe_in_a_path_or_too_long_are_refused() {
        let good = request("ADD", json!({"cniVersion": "1.1.0"}));
        assert_eq!(code(Request { container_id: "../x".into(), ..good.clone() }), 4);
        assert_eq!(code(Request { interface: "sixteen-letters0".into(), ..good.clone() }), 4);
        assert_eq!(code(Request { args: "K8S_POD_NAMESPACE=a;K8S_POD_NAME=b/exec".into(), ..good }), 4);
    }

    #[test]
    fn gc_treats_a_null_or_empty_list_as_no_list() {
        let valid =
            |key: &str, list: Value| request("GC", json!({"cniVersion": "1.1.0", key: list})).parse().unwrap().verb;
        let one = vec![AttachmentKey { container_id: "c".into(), interface: "eth0".into() }];
        assert_eq!(valid("cni.dev/attachments", json!([{"containerID": "c", "ifname": "eth0"}])), Verb::Gc(Some(one)));
        assert_eq!(valid("cni.dev/valid-attachments", Value::Null), Verb::Gc(None));
        assert_eq!(valid("cni.dev/valid-attachments", json!([])), Verb::Gc(None));
        assert_eq!(valid("unrelated", Value::Null), Verb::Gc(None));
    }

    proptest! {
        #![proptest_config(testing::seeded())]

        #[test]
        fn whatever_is_accepted_is_safe_to_use(
            command in "ADD|DEL|CHECK|GC|STATUS|.{0,4}",
            interface in "[ -~]{0,17}",
            name in "[a-z/.?;=]{0,6}",
            config in testing::damaged(json!({
                "cniVersion": "1.1.0", "name": "n", "prevResult": {"ips": []},
                "cni.dev/valid-attachments": [{"containerID": "c", "ifname": "i"}],
            })),
        ) {
            let args = format!("K8S_POD_NAMESPACE=a;K8S_POD_NAME={name}");
            match (Request { interface, args, ..request(&command, config) }).parse() {
                Ok(Call { verb: Verb::Add(sandbox, pod), .. }) => {
                    prop_assert!(sandbox.key.interface.len() < 16 && !sandbox.key.interface.contains(['/', ' ']));
                    prop_assert!(!pod.key.name.contains(['/', '?']) && !pod.key.name.starts_with('.'));
                }
                Ok(call) => prop_assert!(VERSIONS.contains(&call.version)),
                Err(error) => prop_assert!([1, 4, 7].contains(&error.code)),
            }
        }
    }
}
