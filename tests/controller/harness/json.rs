//! Short ways to read the JSON of both APIs.

use std::collections::BTreeSet;
use std::sync::LazyLock;

use regex::Regex;
use serde_json::Value;

pub trait Json {
    /// Panics if this is not a string, so that a misspelt field cannot pass for an empty one.
    fn text(&self) -> &str;
    /// The items of a list. Kubernetes leaves an empty list out, so a missing one has no items.
    fn items(&self) -> &[Value];
    /// The items of a list of strings.
    fn texts(&self) -> Vec<&str>;
    /// The keys and values of a map. A missing one has none.
    fn entries(&self) -> impl Iterator<Item = (&String, &Value)>;
    /// The id of an OpenStack resource.
    fn id(&self) -> &str;
    /// The name of a Kubernetes object.
    fn name(&self) -> &str;
    /// The UID of a Kubernetes object.
    fn uid(&self) -> &str;
    /// `namespace/name`, or just the name of a cluster-wide Kubernetes object.
    fn key(&self) -> String;
    /// Whether the deletion of a Kubernetes object has begun.
    fn is_terminating(&self) -> bool;
}

impl Json for Value {
    #[track_caller]
    fn text(&self) -> &str {
        match self {
            Self::String(text) => text,
            other => panic!("{other} is not a string"),
        }
    }

    fn items(&self) -> &[Value] {
        self.as_array().map_or(&[], Vec::as_slice)
    }

    fn texts(&self) -> Vec<&str> {
        self.items().iter().map(Json::text).collect()
    }

    fn entries(&self) -> impl Iterator<Item = (&String, &Value)> {
        self.as_object().into_iter().flatten()
    }

    #[track_caller]
    fn id(&self) -> &str {
        self["id"].text()
    }

    #[track_caller]
    fn name(&self) -> &str {
        self["metadata"]["name"].text()
    }

    #[track_caller]
    fn uid(&self) -> &str {
        self["metadata"]["uid"].text()
    }

    fn key(&self) -> String {
        match self["metadata"]["namespace"].as_str() {
            Some(namespace) => format!("{namespace}/{}", self.name()),
            None => self.name().into(),
        }
    }

    fn is_terminating(&self) -> bool {
        !self["metadata"]["deletionTimestamp"].is_null()
    }
}

/// The ids of OpenStack resources, in a form that can be compared whatever their order.
pub fn ids(resources: &[Value]) -> BTreeSet<String> {
    resources.iter().map(|resource| resource.id().to_owned()).collect()
}

/// Replaces each UUID and digest with `*`, because they differ from one run of a scenario to the next.
pub fn without_ids(text: &str) -> String {
    static ID: LazyLock<Regex> = LazyLock::new(|| Regex::new("[0-9a-f]{8}-[0-9a-f-]{27}|[0-9a-f]{10,}").unwrap());
    ID.replace_all(text, "*").into_owned()
}
