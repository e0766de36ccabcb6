//! `kuryrctl manifests`.

use std::io::{self, Write};
use std::process::ExitCode;

use crate::kubernetes::manifests::{DEFINITIONS, RBAC};

#[derive(clap::Args)]
pub struct Manifests {
    /// Leave out the definitions, which kuryr-controller then installs itself
    #[arg(long)]
    rbac_only: bool,
}

pub fn print(arguments: &Manifests) -> ExitCode {
    let definitions = if arguments.rbac_only { &[] } else { DEFINITIONS };
    match io::stdout().write_all([definitions, &[RBAC]].concat().join("---\n").as_bytes()) {
        Err(error) if error.kind() != io::ErrorKind::BrokenPipe => {
            eprintln!("kuryrctl: cannot write the manifests: {error}");
            ExitCode::FAILURE
        }
        _ => ExitCode::SUCCESS,
    }
}
