//! The interfaces in `status.vifs` of a KuryrPort, including entries that cannot be parsed.

use std::collections::BTreeMap;

use serde::{Deserialize, Deserializer, Serialize, Serializer};
use serde_json::{Value, json};

use super::kuryr_port::PRIMARY;
use super::vif::Vif;
use super::{Id, os_vif};

/// The interfaces are stored as one map. In memory the primary interface is kept apart, because most pods have no
/// other, and a `BTreeMap` with one entry allocates room for eleven.
#[derive(Clone, Debug, Default, PartialEq, Deserialize)]
#[serde(from = "BTreeMap<String, Interface>")]
pub struct Interfaces {
    pub first: Option<Interface>,
    pub further: BTreeMap<String, Interface>,
}

impl From<BTreeMap<String, Interface>> for Interfaces {
    fn from(mut all: BTreeMap<String, Interface>) -> Self {
        // The rest is collected into a new map, because a map that has become empty keeps its allocation.
        Self { first: all.remove(PRIMARY), further: all.into_iter().collect() }
    }
}

impl Serialize for Interfaces {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        serializer.collect_map(self.iter())
    }
}

impl Interfaces {
    pub fn is_empty(&self) -> bool {
        self.first.is_none() && self.further.is_empty()
    }

    pub fn get(&self, name: &str) -> Option<&Interface> {
        if name == PRIMARY { self.first.as_ref() } else { self.further.get(name) }
    }

    /// Iterates in the order in which the interfaces are plugged, which starts with the primary one.
    pub fn iter(&self) -> impl Iterator<Item = (&str, &Interface)> {
        let further = self.further.iter().map(|(name, interface)| (name.as_str(), interface));
        self.first.iter().map(|first| (PRIMARY, first)).chain(further)
    }
}

#[derive(Clone, Debug, PartialEq)]
pub enum Interface {
    Readable {
        default: bool,
        vif: Vif,
        /// The NetworkAttachmentDefinition that a further interface was made from.
        definition: Option<Box<str>>,
    },
    /// An entry that cannot be parsed. It is kept unchanged, so that writing the KuryrPort back loses nothing.
    Unreadable { stored: Box<Value>, reason: String },
}

impl<'de> Deserialize<'de> for Interface {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        let stored = Value::deserialize(deserializer)?;
        Ok(match os_vif::decode(&stored["vif"]) {
            Ok(vif) => Self::Readable {
                default: stored["default"] == true,
                vif,
                definition: stored["definition"].as_str().map(Into::into),
            },
            Err(reason) => Self::Unreadable { stored: stored.into(), reason },
        })
    }
}

impl Serialize for Interface {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        match self {
            Self::Readable { default, vif, definition } => {
                let mut stored = json!({"default": default, "vif": os_vif::encode(vif)});
                definition.iter().for_each(|name| stored["definition"] = json!(name));
                stored.serialize(serializer)
            }
            Self::Unreadable { stored, .. } => stored.serialize(serializer),
        }
    }
}

impl Interface {
    pub(super) fn port(&self) -> Option<Id> {
        match self {
            Self::Readable { vif, .. } => Some(vif.port.clone()),
            Self::Unreadable { stored, .. } => os_vif::port_of(&stored["vif"]),
        }
    }

    pub(super) fn vif(&self) -> Result<&Vif, &str> {
        match self {
            Self::Readable { vif, .. } => Ok(vif),
            Self::Unreadable { reason, .. } => Err(reason),
        }
    }
}
