//! `kuryrctl`: the operator's command.

mod config;
mod manifests;
mod policy;
mod pool;

use std::io::{self, Write};
use std::path::{Path, PathBuf};
use std::process::ExitCode;
use std::time::Duration;

use clap::{Parser, Subcommand};

use crate::config::{ApiAccess, Kubernetes, Located, Origin, Place, load_daemon};
use crate::kubernetes::Cluster;

type Failure = Box<dyn std::error::Error>;

/// Sets up and checks Kuryr.
#[derive(Parser)]
#[command(name = "kuryrctl", version)]
struct Arguments {
    #[command(subcommand)]
    command: Command,
}

#[derive(Subcommand)]
enum Command {
    /// Work with kuryr.conf
    #[command(subcommand)]
    Config(ConfigCommand),
    /// Print the custom resource definitions and the roles, for `kubectl apply -f -`
    Manifests(manifests::Manifests),
    /// Work with NetworkPolicies
    #[command(subcommand)]
    Policy(PolicyCommand),
    /// Show, fill and drain the pools of warm ports
    Pool(pool::Pool),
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
    let outcome = match Arguments::parse().command {
        Command::Config(ConfigCommand::Check(arguments)) => return config::check(&arguments),
        Command::Manifests(manifests) => manifests.run(),
        Command::Policy(PolicyCommand::Check(check)) => match block_on(check.run()) {
            Ok(code) => return code,
            Err(failure) => Err(failure),
        },
        Command::Pool(pool) => block_on(pool.run()),
    };
    let Err(failure) = outcome else { return ExitCode::SUCCESS };
    let _ = writeln!(io::stderr(), "kuryrctl: {failure}");
    ExitCode::FAILURE
}

fn block_on<T>(command: impl Future<Output = Result<T, Failure>>) -> Result<T, Failure> {
    tokio::runtime::Builder::new_current_thread().enable_all().build()?.block_on(command)
}

/// With the operator's own credentials where there are any, and else with this machine's service's.
async fn connect(kubeconfig: Option<&Path>) -> Result<Cluster, Failure> {
    let listed =
        std::env::var_os("KUBECONFIG").into_iter().flat_map(|all| std::env::split_paths(&all).collect::<Vec<_>>());
    let usual = listed.chain(std::env::home_dir().map(|home| home.join(".kube/config"))).find(|path| path.exists());
    let settings = match kubeconfig.map(PathBuf::from).or(usual) {
        Some(value) => {
            let place = Place { section: "kubernetes".into(), option: "kubeconfig", origin: Origin::Default };
            let timeout = Duration::from_secs(30);
            let access = ApiAccess::Kubeconfig(Located { value, place });
            Kubernetes { access, connect_timeout: timeout, read_timeout: timeout, use_events: false }
        }
        // Any kuryr.conf is a valid one for a node, which needs nothing but the way to Kubernetes.
        None => {
            let loaded = load_daemon(["kuryrctl".into()]).map_err(|error| format!("Pass --kubeconfig. {error}"))?;
            loaded.settings.kubernetes
        }
    };
    Ok(Cluster::new(&settings).await?)
}

/// A reader that has seen enough, such as `head`, is no failure.
fn print(text: &str) -> Result<(), Failure> {
    match io::stdout().write_all(text.as_bytes()) {
        Err(error) if error.kind() != io::ErrorKind::BrokenPipe => Err(format!("Cannot write: {error}").into()),
        _ => Ok(()),
    }
}

fn table<const N: usize>(head: [&str; N], rows: impl Iterator<Item = [String; N]>) -> String {
    let rows: Vec<_> = [head.map(String::from)].into_iter().chain(rows).collect();
    let widths: [usize; N] =
        std::array::from_fn(|at| rows.iter().map(|row| row[at].chars().count()).max().unwrap_or(0));
    let line = |row: &[String; N]| {
        let cells: Vec<_> = row.iter().zip(widths).map(|(cell, width)| format!("{cell:width$}")).collect();
        format!("{}\n", cells.join("   ").trim_end())
    };
    rows.iter().map(line).collect()
}

#[cfg(test)]
mod tests {
    #[test]
    fn columns_line_up() {
        let rows = [["node-1".into(), "5".into()], ["n".into(), String::new()]];
        assert_eq!(super::table(["NODE", "READY"], rows.into_iter()), "NODE     READY\nnode-1   5\nn\n");
    }
}
