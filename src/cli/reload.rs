//! `kuryrctl reload`, which is what `systemctl reload` runs.

use super::output::say;
use super::{Outcome, YES};
use crate::config::StoredSecrets;
use crate::runtime::reload::ask;

#[derive(clap::Args)]
pub struct Reload {
    /// The process id of kuryr-controller or kuryr-daemon
    pid: u32,
}

impl Reload {
    pub async fn run(&self) -> Outcome {
        let unanswered = |error| format!("Process {} cannot be asked: {error}. Give a Kuryr service's PID", self.pid);
        say(ask(self.pid, &StoredSecrets::read()).await.map_err(unanswered)??);
        YES
    }
}
