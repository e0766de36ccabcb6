//! The warnings about what a planner could not do. They become Events on the object that asked for it.

use std::collections::{BTreeMap, BTreeSet};

use serde::Serialize;

/// A Service may have nearly this many annotations that have no effect, and each must be named.
const MAX_PER_REASON: usize = 30;

/// The reason and the message of one Event.
#[derive(Clone, Debug, PartialEq)]
pub struct WarningEvent {
    pub reason: &'static str,
    pub message: String,
}

/// The messages for one object, grouped by the reason of their Event.
#[derive(Clone, Debug, Default, PartialEq, Serialize)]
pub struct Notices(BTreeMap<&'static str, BTreeSet<String>>);

impl Notices {
    /// Adds a message. If a reason has too many, the first ones in sorted order are kept, so that the result does not
    /// depend on the order of the calls.
    pub fn add(&mut self, reason: &'static str, text: impl Into<String>) {
        let texts = self.0.entry(reason).or_default();
        texts.insert(text.into());
        if texts.len() > MAX_PER_REASON {
            texts.pop_last();
        }
    }

    /// Adds the message that an annotation has no effect. `why` is the cause and the remedy, without the last full
    /// stop.
    pub fn add_about(&mut self, reason: &'static str, annotation: &str, why: &str) {
        self.add(reason, format!("The annotation {annotation} is ignored: {why}."));
    }

    pub fn merge(&mut self, other: Self) {
        other.0.into_iter().for_each(|(reason, texts)| texts.into_iter().for_each(|text| self.add(reason, text)));
    }

    pub fn iter(&self) -> impl Iterator<Item = (&'static str, String)> {
        self.0.iter().map(|(reason, texts)| (*reason, Vec::from_iter(texts.iter().map(String::as_str)).join(" ")))
    }
}
