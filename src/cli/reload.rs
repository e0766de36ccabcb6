//! `kuryrctl reload`, which is what `systemctl reload` runs.

use super::output::print_line;
use super::{Outcome, SUCCESS};
use crate::config::StoredSecrets;
use crate::runtime::reload::request_reload;

#[derive(clap::Args)]
pub struct Reload {
    /// The process id of kuryr-controller or kuryr-daemon
    pid: u32,
}

impl Reload {
    pub async fn run(&self) -> Outcome {
        let unanswered = |error| format!("Process {} cannot be asked: {error}. Give a Kuryr service's PID", self.pid);
        print_line(request_reload(self.pid, &StoredSecrets::read()).await.map_err(unanswered)??);
        SUCCESS
    }
}
