//! What a plan cannot do, for the Events of the object that asked for it.

use std::collections::{BTreeMap, BTreeSet};

use serde::Serialize;

const MOST_PER_REASON: usize = 10;

/// The words of one Event.
#[derive(Clone, Debug, PartialEq)]
pub struct Complaint {
    pub reason: &'static str,
    pub message: String,
}

/// By reason.
#[derive(Clone, Debug, Default, PartialEq, Serialize)]
pub struct Notices(BTreeMap<&'static str, BTreeSet<String>>);

impl Notices {
    /// Which ones are kept does not depend on the order in which they come.
    pub fn add(&mut self, reason: &'static str, text: impl Into<String>) {
        let texts = self.0.entry(reason).or_default();
        texts.insert(text.into());
        if texts.len() > MOST_PER_REASON {
            texts.pop_last();
        }
    }

    pub fn iter(&self) -> impl Iterator<Item = (&'static str, String)> {
        self.0.iter().map(|(reason, texts)| (*reason, Vec::from_iter(texts.iter().map(String::as_str)).join(" ")))
    }
}
