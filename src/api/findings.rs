//! The results of the checks that `kuryrctl` runs, and helpers that format them.

use std::fmt::Display;

use serde::Serialize;

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize)]
#[serde(rename_all = "lowercase")]
pub enum Verdict {
    Ok,
    /// The check cannot be done from where `kuryrctl` runs.
    Skipped,
    Warning,
    Failed,
}

#[derive(Clone, Debug, PartialEq, Serialize)]
pub struct Finding {
    pub verdict: Verdict,
    pub subject: String,
    /// What was found. For a problem, this gives the cause and the remedy.
    pub detail: String,
    /// Commands with which the operator can inspect the subject.
    pub commands: Vec<String>,
}

impl Verdict {
    pub fn label(self) -> &'static str {
        match self {
            Self::Ok => "ok",
            Self::Skipped => "--",
            Self::Warning => "warn",
            Self::Failed => "FAIL",
        }
    }

    pub fn on(self, subject: impl Display, detail: impl Display) -> Finding {
        Finding { verdict: self, subject: subject.to_string(), detail: detail.to_string(), commands: Vec::new() }
    }
}

impl Finding {
    pub fn of(subject: impl Display, outcome: Result<impl Display, impl Display>) -> Self {
        match outcome {
            Ok(detail) => Verdict::Ok.on(subject, detail),
            Err(cause) => Verdict::Failed.on(subject, cause),
        }
    }

    pub fn with_command(mut self, command: impl Display) -> Self {
        self.commands.push(command.to_string());
        self
    }

    pub fn has_failed(&self) -> bool {
        self.verdict == Verdict::Failed
    }
}

pub fn counted(count: usize, noun: impl Display) -> String {
    format!("{count} {noun}{}", if count == 1 { "" } else { "s" })
}

/// Joins the items with commas. After the first ten, it ends with a count such as "and 3 more".
pub fn listed(items: impl IntoIterator<Item = impl Display>) -> String {
    const SHOWN: usize = 10;
    let mut items = Vec::from_iter(items.into_iter().map(|item| item.to_string()));
    let rest = items.len().checked_sub(SHOWN).filter(|more| *more > 0).map(|more| format!(" and {more} more"));
    items.truncate(SHOWN);
    items.join(", ") + &rest.unwrap_or_default()
}

/// Quotes `word` if necessary, so that it stays one argument when a command is pasted into a shell.
pub fn quoted(word: &str) -> String {
    let is_plain = !word.is_empty() && word.bytes().all(|it| it.is_ascii_alphanumeric() || b"-_.:/".contains(&it));
    if is_plain { word.into() } else { format!("'{}'", word.replace('\'', r"'\''")) }
}

/// The daemon ends its report on an interface with this text if OVN has installed the flows for it.
pub const HAS_OVN_FLOWS: &str = ", and has OVN's flows";

/// The response of the controller or a daemon on its health port.
#[derive(Clone, Debug, PartialEq)]
pub enum HealthResponse {
    Healthy(String),
    Unhealthy(String),
    /// The host is reachable, but nothing listens on the port.
    Down,
    Unknown(String),
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_long_list_is_cut_and_an_odd_word_is_quoted() {
        assert_eq!(listed(1..=2), "1, 2");
        assert!(listed(1..=13).ends_with("9, 10 and 3 more"));
        assert_eq!([quoted("node1.test"), quoted("a'; rm")], ["node1.test", r"'a'\''; rm'"]);
    }
}
