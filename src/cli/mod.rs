//! `kuryrctl`: the operator's command.

mod config;
mod deputy;
mod gc;
mod manifests;
mod migrate;
mod policy;
mod pool;
mod uninstall;

use std::io::{self, Write};
use std::path::{Path, PathBuf};
use std::process::ExitCode;
use std::time::Duration;

use clap::{Parser, Subcommand};

use crate::config::{ApiAccess, Kubernetes, Located, Origin, Place, load_daemon};
use crate::kubernetes::Cluster;

type Failure = Box<dyn std::error::Error>;

/// The exit code of a check that ran, and whose answer is no.
const NO: u8 = 3;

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
    /// List what this cluster has in OpenStack and nothing accounts for, and delete it when told to
    Gc(gc::Gc),
    /// Print the custom resource definitions, the roles and the admission policies, for `kubectl apply -f -`
    Manifests(manifests::Manifests),
    /// Take over from the Python Kuryr, or go back to it
    #[command(subcommand)]
    Migrate(MigrateCommand),
    /// Work with NetworkPolicies
    #[command(subcommand)]
    Policy(PolicyCommand),
    /// Show, fill and drain the pools of warm ports
    Pool(pool::Pool),
    /// Delete all that this cluster has in OpenStack, and Kuryr's records and finalizers. Pods lose their network
    Uninstall(uninstall::Uninstall),
}

#[derive(Subcommand)]
enum MigrateCommand {
    /// Say what a takeover will adopt, what traffic it will stop and what quota it needs. Changes nothing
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
    let success = |()| ExitCode::SUCCESS;
    let outcome = match Arguments::parse().command {
        Command::Config(ConfigCommand::Check(arguments)) => return config::check(&arguments),
        Command::Gc(gc) => block_on(gc.run()).map(success),
        Command::Manifests(manifests) => manifests.run().map(success),
        Command::Migrate(MigrateCommand::Check(check)) => block_on(check.run()),
        Command::Migrate(MigrateCommand::Back(back)) => block_on(back.run()).map(success),
        Command::Policy(PolicyCommand::Check(check)) => block_on(check.run()),
        Command::Pool(pool) => block_on(pool.run()).map(success),
        Command::Uninstall(uninstall) => block_on(uninstall.run()).map(success),
    };
    outcome.unwrap_or_else(|failure| {
        let _ = writeln!(io::stderr(), "kuryrctl: {failure}");
        ExitCode::FAILURE
    })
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
        Some(file) => access_by(file),
        // Any kuryr.conf is a valid one for a node, which needs nothing but the way to Kubernetes.
        None => {
            let loaded = load_daemon(["kuryrctl".into()]).map_err(|error| format!("Pass --kubeconfig. {error}"))?;
            loaded.settings.kubernetes
        }
    };
    Ok(Cluster::new(&settings).await?)
}

fn access_by(kubeconfig: PathBuf) -> Kubernetes {
    let place = Place { section: "kubernetes".into(), option: "kubeconfig", origin: Origin::Default };
    let (access, timeout) = (ApiAccess::Kubeconfig(Located { value: kubeconfig, place }), Duration::from_secs(30));
    Kubernetes { access, connect_timeout: timeout, read_timeout: timeout, use_events: false }
}

fn counted(count: usize, noun: impl std::fmt::Display) -> String {
    format!("{count} {noun}{}", if count == 1 { "" } else { "s" })
}

fn say(line: impl std::fmt::Display) -> Result<(), Failure> {
    print(&format!("{line}\n"))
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
