//! `kuryrctl config check`: shows the settings that a service would use, and their errors and warnings.

use std::io;
use std::io::Write;

use serde_json::json;

use super::output::{set_json_key, text};
use super::{Outcome, SUCCESS};
use crate::api::findings::counted;
use crate::config;
use crate::config::{EXIT_BAD_CONFIG, Effective, Problem, Report, Role, Sources};

/// The widest that the column of settings gets. A longer setting pushes only its own origin to the right.
const MAX_COLUMN: usize = 56;

/// Print the effective settings, with secrets masked, and what is wrong with them
#[derive(Debug, clap::Args)]
pub struct Check {
    #[command(flatten)]
    sources: Sources,
    /// The service to check for [default: the controller if there is an OpenStack login or a pod subnet]
    #[arg(long, value_enum)]
    role: Option<Role>,
}

impl Check {
    pub fn run(&self) -> Outcome {
        let report = match config::inspect(&self.sources, self.role) {
            Ok((role, report)) => {
                show_settings(role, self.role.is_none(), &report.effective);
                report
            }
            Err(error) => Report { errors: vec![error], ..Report::default() },
        };
        for (name, problems) in [("errors", &report.errors), ("warnings", &report.warnings)] {
            set_json_key(name, Vec::from_iter(problems.iter().map(Problem::to_string)));
        }
        // A failure to write is ignored, because the exit code gives the result too.
        let mut stderr = io::stderr().lock();
        let _ = report.write_problems(&mut stderr).and_then(|()| writeln!(stderr, "{}", verdict(&report)));
        if report.errors.is_empty() { SUCCESS } else { Ok(EXIT_BAD_CONFIG.into()) }
    }
}

fn show_settings(role: Role, inferred: bool, settings: &[Effective]) {
    let object = |Effective { place, shown, .. }: &Effective| {
        let origin = place.origin.to_string();
        json!({"section": place.section, "option": place.option, "value": shown, "origin": origin})
    };
    set_json_key("program", role.program());
    set_json_key("settings", Vec::from_iter(settings.iter().map(object)));
    let hint = match role {
        _ if !inferred => "",
        Role::Controller => " For a node, add --role daemon.",
        Role::Daemon => " For the controller, add --role controller.",
    };
    text(format_args!("# Checked for {}.{hint}\n", role.program()));
    let assignment = |setting: &Effective| format!("{} = {}", setting.place.option, setting.shown);
    let column = settings.iter().map(|setting| assignment(setting).len()).max().unwrap_or(0).min(MAX_COLUMN);
    let mut settings: Vec<_> = settings.iter().collect();
    settings.sort_by_key(|setting| (&setting.place.section, setting.place.option));
    let mut section = "";
    for setting in settings {
        if section != setting.place.section {
            section = &setting.place.section;
            text(format_args!("\n[{section}]\n"));
        }
        text(format_args!("{:column$}  # {}\n", assignment(setting), setting.place.origin));
    }
    text("\n");
}

fn verdict(report: &Report) -> String {
    let warnings = counted(report.warnings.len(), "warning");
    match report.errors.len() {
        0 => format!("The configuration is valid, with {warnings}."),
        errors => format!("The configuration is not valid: {}, {warnings}.", counted(errors, "error")),
    }
}
