//! `kuryrctl manifests`.

use super::Failure;
use crate::kubernetes::manifests::{DEFINITIONS, RBAC};

#[derive(clap::Args)]
pub struct Manifests {
    /// Leave out the definitions, which kuryr-controller then installs itself
    #[arg(long)]
    rbac_only: bool,
}

impl Manifests {
    pub fn run(&self) -> Result<(), Failure> {
        let definitions = if self.rbac_only { &[] } else { DEFINITIONS };
        super::print(&[definitions, &[RBAC]].concat().join("---\n"))
    }
}
