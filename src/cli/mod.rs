//! `kuryrctl`, the operator's command. This file parses the command line, and runs the module of the chosen subcommand.

mod access;
mod admin_context;
mod bootstrap;
mod config;
mod connectivity;
mod doctor;
mod explain;
mod gc;
mod manifests;
mod manual;
mod migrate;
mod output;
mod policy;
mod pool;
mod probe;
mod reload;
mod rights;
mod status;
mod uninstall;

use std::io;
use std::io::Write;
use std::process::ExitCode;
use std::time::Duration;

use clap::{Parser, Subcommand};
use jiff::SignedDuration;

use self::output::Format;

type Failure = Box<dyn std::error::Error>;
type Outcome = Result<ExitCode, Failure>;

const SUCCESS: Outcome = Ok(ExitCode::SUCCESS);
const EXIT_CODES: &str = "Exit code: 0 if all is well, 3 if a check ran and its answer is no, 78 if `config check` finds \
                          an error, 1 if the command failed, 2 if it was written wrongly.";

/// Sets up and checks Kuryr
#[derive(Parser)]
#[command(name = "kuryrctl", version, after_help = EXIT_CODES)]
struct Arguments {
    #[command(subcommand)]
    command: Command,
    /// With json, standard output is one object
    #[arg(long, short, global = true, value_enum, default_value_t, value_name = "FORMAT")]
    output: Format,
}

#[derive(Subcommand)]
enum Command {
    /// Prepare OpenStack and Kubernetes, and write the controller's and the nodes' files. It uses what exists
    Bootstrap(Box<bootstrap::Bootstrap>),
    /// Check everything that this machine's service depends on, and say how to fix what is wrong
    Doctor(doctor::Doctor),
    /// Show the controller, nodes, pools, load balancers, free quota and what is stuck
    Status(status::Status),
    /// Follow a pod, Service, Ingress or NetworkPolicy into OpenStack, and mark the link that is broken
    Explain(explain::Explain),
    /// Start test pods, and show which connections pass
    Connectivity(connectivity::Connectivity),
    /// Work with kuryr.conf
    #[command(subcommand)]
    Config(ConfigCommand),
    /// List this cluster's orphaned resources in OpenStack, and delete them on request
    Gc(gc::Gc),
    /// Print the custom resource definitions, the roles and the admission policies, for `kubectl apply -f -`
    Manifests(manifests::Manifests),
    /// Check an upgrade, take over from the Python Kuryr, or go back to it
    #[command(subcommand)]
    Migrate(MigrateCommand),
    /// Work with NetworkPolicies
    #[command(subcommand)]
    Policy(PolicyCommand),
    /// Show, fill and drain the pools of warm ports
    Pool(pool::Pool),
    /// Delete all that this cluster has in OpenStack, and Kuryr's custom resources and finalizers. Pods lose their
    /// network
    Uninstall(uninstall::Uninstall),
    /// Have a running service read its settings again, as `systemctl reload` does
    Reload(reload::Reload),
    /// Print the completion script for a shell
    Completion(manual::Completion),
    /// Write the man pages into a directory
    Man(manual::Pages),
}

#[derive(Subcommand)]
enum MigrateCommand {
    /// Say which objects an upgrade or a takeover will affect, and what must be done first. Changes nothing
    Check(migrate::Check),
    /// Leave the cluster as the Python Kuryr expects it. Running pods keep their network
    Back(migrate::Back),
}

#[derive(Subcommand)]
enum ConfigCommand {
    /// Print the effective settings with secrets masked, and fail if they have an error
    Check(config::Check),
}

#[derive(Subcommand)]
enum PolicyCommand {
    /// Say whether a connection is allowed, and which policy decides
    Check(policy::Check),
}

pub fn main() -> ExitCode {
    let Arguments { command, output } = Arguments::parse();
    output::begin(output);
    let outcome = tokio::runtime::Builder::new_current_thread().enable_all().build().map_err(Failure::from);
    let outcome = outcome.and_then(|runtime| {
        let outcome = runtime.block_on(command.run());
        // A DNS lookup that hangs must not delay the exit.
        runtime.shutdown_background();
        outcome
    });
    if let Err(failure) = &outcome {
        output::set_json_key("error", failure.to_string());
    }
    let written = output::end().map_err(|error| format!("Cannot write: {error}").into());
    outcome.and_then(|code| written.map(|()| code)).unwrap_or_else(|failure| {
        let _ = writeln!(io::stderr(), "kuryrctl: {failure}");
        ExitCode::FAILURE
    })
}

impl Command {
    async fn run(&self) -> Outcome {
        match self {
            Self::Bootstrap(bootstrap) => bootstrap.run().await,
            Self::Connectivity(connectivity) => connectivity.run().await,
            Self::Doctor(doctor) => doctor.run().await,
            Self::Explain(explain) => explain.run().await,
            Self::Status(status) => status.run().await,
            Self::Completion(completion) => completion.run(),
            Self::Config(ConfigCommand::Check(check)) => check.run(),
            Self::Gc(gc) => gc.run().await,
            Self::Man(pages) => pages.run(),
            Self::Manifests(manifests) => manifests.run(),
            Self::Migrate(MigrateCommand::Check(check)) => check.run().await,
            Self::Migrate(MigrateCommand::Back(back)) => back.run().await,
            Self::Policy(PolicyCommand::Check(check)) => check.run().await,
            Self::Pool(pool) => pool.run().await,
            Self::Reload(reload) => reload.run().await,
            Self::Uninstall(uninstall) => uninstall.run().await,
        }
    }
}

/// Returns the exit code of a check that has run: 0 if its answer is yes, and 3 if it is no.
fn check_outcome(is_yes: bool) -> Outcome {
    if is_yes { SUCCESS } else { Ok(3.into()) }
}

fn duration(text: &str) -> Result<Duration, String> {
    let days = text.strip_suffix('d').and_then(|days| days.parse::<u16>().ok()).map(|it| i64::from(it) * 24);
    let parsed = days.map(SignedDuration::from_hours).or(text.parse().ok()).and_then(|it| Duration::try_from(it).ok());
    parsed
        .filter(|it| it.as_secs() <= 366 * 86_400)
        .ok_or_else(|| "write it like 90s, 30m, 2h or 7d, up to a year".into())
}
