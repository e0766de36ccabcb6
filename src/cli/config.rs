//! `kuryrctl config check`: shows what a service would make of a configuration.

use std::io::{self, Write};
use std::process::ExitCode;

use super::counted;
use crate::config::{self, EXIT_BAD_CONFIG, Effective, Report, Role, Sources};

/// A longer setting pushes its own origin to the right, and not everyone's.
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

pub fn check(args: &Check) -> ExitCode {
    // The verdict is in the exit code, so a closed stream, as under `| head`, is no failure.
    let report = match config::inspect(&args.sources, args.role) {
        Ok((role, report)) => {
            let _ = write_settings(&mut io::stdout().lock(), role, args.role.is_none(), &report.effective);
            report
        }
        Err(error) => Report { errors: vec![error], ..Report::default() },
    };
    let mut stderr = io::stderr().lock();
    let _ = report.write_problems(&mut stderr).and_then(|()| writeln!(stderr, "{}", verdict(&report)));
    if report.errors.is_empty() { ExitCode::SUCCESS } else { ExitCode::from(EXIT_BAD_CONFIG) }
}

fn write_settings(out: &mut impl Write, role: Role, inferred: bool, settings: &[Effective]) -> io::Result<()> {
    let hint = match role {
        _ if !inferred => "",
        Role::Controller => " For a node, add --role daemon.",
        Role::Daemon => " For the controller, add --role controller.",
    };
    writeln!(out, "# Checked for {}.{hint}", role.program())?;
    let assignment = |setting: &Effective| format!("{} = {}", setting.place.option, setting.shown);
    let column = settings.iter().map(|setting| assignment(setting).len()).max().unwrap_or(0).min(MAX_COLUMN);
    let mut settings: Vec<_> = settings.iter().collect();
    settings.sort_by_key(|setting| (&setting.place.section, setting.place.option));
    let mut section = "";
    for setting in settings {
        if section != setting.place.section {
            section = &setting.place.section;
            writeln!(out, "\n[{section}]")?;
        }
        writeln!(out, "{:column$}  # {}", assignment(setting), setting.place.origin)?;
    }
    writeln!(out)?;
    out.flush()
}

fn verdict(report: &Report) -> String {
    let warnings = counted(report.warnings.len(), "warning");
    match report.errors.len() {
        0 => format!("The configuration is valid, with {warnings}."),
        errors => format!("The configuration is not valid: {}, {warnings}.", counted(errors, "error")),
    }
}
