//! `kuryrctl manifests`.

use super::Failure;
use crate::kubernetes::manifests::{ADMISSION, DEFINITIONS, RBAC};

#[derive(clap::Args)]
pub struct Manifests {
    /// Leave out the definitions, which kuryr-controller then installs itself
    #[arg(long)]
    rbac_only: bool,
    /// Leave out the admission policies, which need Kubernetes 1.30
    #[arg(long)]
    no_admission_policies: bool,
}

impl Manifests {
    pub fn run(&self) -> Result<(), Failure> {
        let definitions = if self.rbac_only { &[] } else { DEFINITIONS };
        let admission: &[&str] = if self.no_admission_policies { &[] } else { &[ADMISSION] };
        super::print(&[definitions, &[RBAC], admission].concat().join("---\n"))
    }
}
