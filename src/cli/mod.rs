//! `kuryrctl`: the operator's command.

mod config;
mod manifests;

use std::process::ExitCode;

use clap::{Parser, Subcommand};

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
}

#[derive(Subcommand)]
enum ConfigCommand {
    /// Print the effective settings with secrets masked, and fail if they have an error
    Check(config::Check),
}

pub fn main() -> ExitCode {
    match Arguments::parse().command {
        Command::Config(ConfigCommand::Check(arguments)) => config::check(&arguments),
        Command::Manifests(arguments) => manifests::print(&arguments),
    }
}
