//! What `kuryrctl` has found out about one thing.

use std::fmt::Display;

use serde::Serialize;

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize)]
#[serde(rename_all = "lowercase")]
pub enum Verdict {
    Ok,
    /// It cannot be told from here.
    Skipped,
    Warning,
    Failed,
}

#[derive(Clone, Debug, PartialEq, Serialize)]
pub struct Finding {
    pub verdict: Verdict,
    pub subject: String,
    /// Where something is wrong, its cause and its cure.
    pub detail: String,
    /// They show the thing itself.
    pub commands: Vec<String>,
}

impl Verdict {
    pub fn mark(self) -> &'static str {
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

    pub fn shown_by(mut self, command: impl Display) -> Self {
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

/// Such as "a, b and 3 more".
pub fn listed(items: impl IntoIterator<Item = impl Display>) -> String {
    const SHOWN: usize = 10;
    let mut items = Vec::from_iter(items.into_iter().map(|item| item.to_string()));
    let rest = items.len().checked_sub(SHOWN).filter(|more| *more > 0).map(|more| format!(" and {more} more"));
    items.truncate(SHOWN);
    items.join(", ") + &rest.unwrap_or_default()
}

/// As one word of a command that somebody may paste into a shell.
pub fn quoted(word: &str) -> String {
    let is_plain = !word.is_empty() && word.bytes().all(|it| it.is_ascii_alphanumeric() || b"-_.:/".contains(&it));
    if is_plain { word.into() } else { format!("'{}'", word.replace('\'', r"'\''")) }
}

/// How the daemon's answer ends for an interface that OVN carries traffic for.
pub const HAS_OVN_FLOWS: &str = ", and has OVN's flows";

/// What a service says on its health port.
#[derive(Clone, Debug, PartialEq)]
pub enum Answer {
    Well(String),
    Ill(String),
    /// Its machine is there, and nothing listens.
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
