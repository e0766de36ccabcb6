//! Identifiers that are validated when they are parsed, so that they are safe in a URL, a file name or a link name.

use std::fmt;
use std::str::FromStr;

use kube::api::ObjectMeta;
use serde::{Deserialize, Serialize};

use super::SharedStr;

/// The id of an OpenStack resource: 1 to 64 letters, digits, `-` or `_`.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
#[serde(try_from = "String")]
pub struct Id(SharedStr);

impl Id {
    pub fn as_str(&self) -> &str {
        &self.0
    }

    /// Whether it has the form of an id that Keystone generates, and so is not a name.
    pub fn is_keystone_id(&self) -> bool {
        self.0.len() >= 32 && self.0.bytes().all(|byte| byte.is_ascii_hexdigit() || byte == b'-')
    }

    /// Returns the name of the host end of this port's veth. Nova names the tap device of a VM in the same way.
    pub fn tap_name(&self) -> String {
        "tap".chars().chain(self.0.chars().take(11)).collect()
    }

    /// Returns the name of the pod's end of the veth while it waits on the node. Network managers and kubelet ignore
    /// names that start with `veth`.
    pub fn parked_name(&self) -> String {
        "veth".chars().chain(self.0.chars().take(11)).collect()
    }
}

impl TryFrom<String> for Id {
    type Error = String;

    fn try_from(text: String) -> Result<Self, String> {
        let plain = text.bytes().all(|byte| byte.is_ascii_alphanumeric() || byte == b'-' || byte == b'_');
        if plain && (1..=64).contains(&text.len()) {
            Ok(Self(text.into()))
        } else {
            Err(format!("{text:?} is not an id"))
        }
    }
}

impl FromStr for Id {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        text.to_owned().try_into()
    }
}

impl AsRef<str> for Id {
    fn as_ref(&self) -> &str {
        &self.0
    }
}

impl fmt::Display for Id {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.0)
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(try_from = "String", into = "String")]
pub struct Mac(pub [u8; 6]);

impl TryFrom<String> for Mac {
    type Error = String;

    fn try_from(text: String) -> Result<Self, String> {
        let octet = |part: &str| {
            let hex = part.len() == 2 && part.bytes().all(|byte| byte.is_ascii_hexdigit());
            u8::from_str_radix(part, 16).ok().filter(|_| hex)
        };
        let octets: Option<Vec<u8>> = text.split(':').map(octet).collect();
        octets.and_then(|all| all.try_into().ok()).map(Self).ok_or_else(|| format!("{text:?} is not a MAC address"))
    }
}

impl From<Mac> for String {
    fn from(mac: Mac) -> Self {
        mac.to_string()
    }
}

impl fmt::Display for Mac {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.0.map(|octet| format!("{octet:02x}")).join(":"))
    }
}

/// Whether `name` could be the name of a Kubernetes object, and so is safe in a URL and in a field selector.
pub fn is_object_name(name: &str) -> bool {
    let is_plain = |byte: u8| byte.is_ascii_lowercase() || byte.is_ascii_digit() || b".-".contains(&byte);
    name.len() <= 253 && name.starts_with(char::is_alphanumeric) && name.bytes().all(is_plain)
}

/// Whether Linux accepts `name` as the name of a link, and it is safe in a path.
pub fn is_link_name(name: &str) -> bool {
    (1..=15).contains(&name.len())
        && !matches!(name, "." | ".." | "all" | "default")
        && name.bytes().all(|byte| byte.is_ascii_graphic() && !b"/:%".contains(&byte))
}

/// The namespace and name of a Kubernetes object. A pod and its KuryrPort have the same key. The namespace of a
/// cluster-scoped object is empty.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
pub struct ObjectKey {
    pub namespace: String,
    pub name: String,
}

impl ObjectKey {
    pub fn of(metadata: &ObjectMeta) -> Self {
        Self {
            namespace: metadata.namespace.clone().unwrap_or_default(),
            name: metadata.name.clone().unwrap_or_default(),
        }
    }

    /// Parses `namespace/name`.
    pub fn parse(text: &str) -> Option<Self> {
        let (namespace, name) = text.split_once('/').filter(|(_, name)| !name.is_empty())?;
        Some(Self { namespace: namespace.into(), name: name.into() })
    }

    pub fn cluster_wide(name: &str) -> Self {
        Self { namespace: String::new(), name: name.to_owned() }
    }
}

impl fmt::Display for ObjectKey {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        if self.namespace.is_empty() { f.write_str(&self.name) } else { write!(f, "{}/{}", self.namespace, self.name) }
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    #[test]
    fn the_tap_name_is_eleven_characters_of_the_id() {
        let id: Id = "367ec972-1547-4db2-b00c-d36420310963".parse().unwrap();
        assert_eq!(id.tap_name(), "tap367ec972-15");
    }

    #[test]
    fn an_id_cannot_leave_its_place_in_a_url() {
        for text in ["", "..", "a/b", "a?b", "a b", "é", &"a".repeat(65)] {
            assert!(text.parse::<Id>().is_err(), "{text}");
        }
    }

    #[test]
    fn a_mac_is_six_pairs_of_hex_digits() {
        for text in ["", "fa:16:3e:00:00", "fa:16:3e:00:00:01:02", "fa:16:3e:00:00:+1", "fa:16:3e:0:0:1"] {
            assert!(Mac::try_from(text.to_owned()).is_err(), "{text}");
        }
    }

    proptest! {
        #![proptest_config(crate::testing::seeded())]

        #[test]
        fn a_mac_survives_printing(octets: [u8; 6]) {
            prop_assert_eq!(Mac::try_from(Mac(octets).to_string()), Ok(Mac(octets)));
        }
    }
}
