//! How `kuryrctl migrate check` describes the effect of an upgrade on one object.

use serde::Serialize;

use crate::api::ObjectKey;

/// An object that works today and will work differently.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize)]
pub struct Change {
    /// Its kind and name, such as `Service shop/web`.
    pub object: String,
    /// What changes. This and `remedy` are each a sentence without the final full stop.
    pub effect: String,
    #[serde(rename = "cure")]
    pub remedy: String,
}

impl Change {
    pub fn new(kind: &str, key: &ObjectKey, effect: impl Into<String>, remedy: impl Into<String>) -> Self {
        Self { object: format!("{kind} {key}"), effect: effect.into(), remedy: remedy.into() }
    }
}
