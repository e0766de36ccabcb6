//! `kuryrctl manifests`: prints the CustomResourceDefinitions, the roles and the admission policies.

use super::output::{set_json_key, text};
use super::{Outcome, SUCCESS};
use crate::clients::kubernetes::manifests::{ADMISSION, DEFINITIONS, RBAC, objects};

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
    pub fn run(&self) -> Outcome {
        let definitions = if self.rbac_only { &[] } else { DEFINITIONS };
        let admission: &[&str] = if self.no_admission_policies { &[] } else { &[ADMISSION] };
        let files = [definitions, &[RBAC], admission].concat();
        text(files.join("---\n"));
        set_json_key("apiVersion", "v1");
        set_json_key("kind", "List");
        set_json_key("items", Vec::from_iter(files.into_iter().flat_map(objects)));
        SUCCESS
    }
}
