//! Records the steps that a run has taken, or would take in a dry run, and prints them as a table.

use std::fmt::Display;

use crate::api::Id;
use crate::api::findings::Verdict;
use crate::cli::output::{Progress, cell, table};

#[derive(Clone, Copy, PartialEq, serde::Serialize)]
#[serde(rename_all = "lowercase")]
pub enum Action {
    Keep,
    Create,
    Update,
    Skip,
}

pub struct Journal {
    /// This is false in a dry run.
    pub is_real: bool,
    steps: Vec<(Action, &'static str, String, String)>,
    progress: Progress,
}

impl Journal {
    pub fn new(is_real: bool) -> Self {
        let progress = Progress::on_a_terminal("Looking at what is there");
        Self { is_real, steps: Vec::new(), progress }
    }

    pub fn note(&mut self, action: Action, what: &'static str, name: impl Display, detail: impl Display) {
        let step = (action, what, name.to_string(), detail.to_string());
        // A file may be written twice in one run, but it is listed only once.
        if what != "file" || !self.steps.iter().any(|earlier| (earlier.1, &earlier.2) == (what, &step.2)) {
            self.steps.push(step);
        }
    }

    /// Records a change, and makes it by awaiting `work`. A dry run skips `work` and returns `None`.
    pub async fn change<T, E>(
        &mut self,
        (action, what, name): (Action, &'static str, &str),
        detail: impl Display,
        work: impl Future<Output = Result<T, E>>,
    ) -> Result<Option<T>, String>
    where
        E: Display,
    {
        let mut outcome = None;
        if self.is_real {
            self.progress.show(format_args!("Setting up {what} {name}"));
            outcome = Some(work.await.map_err(|error| format!("Cannot set up {what} {name}. {error}"))?);
        }
        self.note(action, what, name, detail);
        Ok(outcome)
    }

    pub fn count_created(&self, what: &str) -> usize {
        self.steps.iter().filter(|step| (step.0, step.1) == (Action::Create, what)).count()
    }

    pub fn print(self) {
        drop(self.progress);
        let row = |(action, what, name, detail)| {
            let verdict = match action {
                Action::Keep => Verdict::Skipped,
                Action::Create | Action::Update => Verdict::Ok,
                Action::Skip => Verdict::Warning,
            };
            [cell(action).coloured(verdict), cell(what), cell(name), cell(detail)]
        };
        table("steps", ["ACTION", "WHAT", "NAME", "DETAIL"], self.steps.into_iter().map(row));
    }
}

/// An OpenStack resource's id. It is `None` in a dry run if the resource does not exist yet.
pub type PlannedId = Option<Id>;

pub fn id_or_placeholder(id: &PlannedId) -> &str {
    id.as_ref().map_or("to-be-made", Id::as_str)
}
