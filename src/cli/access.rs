//! Connects to Kubernetes for the commands that only read, or that leave their changes to the controller.

use std::path::{Path, PathBuf};
use std::time::Duration;

use nix::unistd::geteuid;

use super::Failure;
use crate::api::event::{WARNINGS, Warnings};
use crate::api::findings::{Finding, Verdict, listed};
use crate::clients::kubernetes::Cluster;
use crate::config::{
    ApiAccess, ControllerSettings, Kubernetes, Located, Origin, Place, Sources, examine, load_kubernetes,
};

const API_TIMEOUT: Duration = Duration::from_secs(30);

#[derive(clap::Args)]
pub struct Kubeconfig {
    /// Default: $KUBECONFIG, ~/.kube/config, or else the credentials in kuryr.conf
    #[arg(long, global = true, value_name = "FILE")]
    kubeconfig: Option<PathBuf>,
}

impl Kubeconfig {
    /// Connects with the operator's kubeconfig if there is one, and otherwise with the credentials in `kuryr.conf`.
    pub async fn connect(&self, sources: &Sources) -> Result<Cluster, Failure> {
        let settings = match self.kubeconfig.clone().or_else(default_kubeconfig) {
            Some(file) => kubeconfig_settings(&file),
            None => load_kubernetes(sources).map_err(|error| format!("Pass --kubeconfig. {error}"))?,
        };
        Ok(Cluster::new(&settings).await?)
    }
}

/// Returns the kubeconfig that kubectl would use.
pub fn default_kubeconfig() -> Option<PathBuf> {
    let listed = std::env::var_os("KUBECONFIG").into_iter().flat_map(|all| Vec::from_iter(std::env::split_paths(&all)));
    listed.chain(std::env::home_dir().map(|home| home.join(".kube/config"))).find(|path| path.exists())
}

pub fn kubeconfig_settings(kubeconfig: &Path) -> Kubernetes {
    let place = Place::outside_the_file(Origin::Default, "The kubeconfig");
    let access = ApiAccess::Kubeconfig(Located { value: kubeconfig.into(), place });
    Kubernetes { access, connect_timeout: API_TIMEOUT, read_timeout: API_TIMEOUT, use_events: false }
}

/// Lists the warning Events of a namespace, or of all namespaces if `namespace` is empty. Errors are ignored, because
/// the Events only add detail to a command's output.
pub async fn warnings(cluster: &Cluster, namespace: &str) -> Warnings {
    cluster.list_where(namespace, WARNINGS).await.unwrap_or_default().into()
}

/// Loads the controller's settings, for a command that also works without OpenStack. If they cannot be loaded, the
/// finding says why.
pub fn controller_settings(sources: &Sources) -> Result<ControllerSettings, Finding> {
    match examine(sources, None, false).ok().and_then(|found| found.controller) {
        Some((Some(settings), _)) => Ok(settings),
        Some((None, report)) if geteuid().is_root() => {
            Err(Verdict::Failed.on("kuryr.conf", listed(report.errors.first())))
        }
        _ => Err(Verdict::Skipped.on("OpenStack", "it takes the controller's kuryr.conf; see --config-file")),
    }
}
