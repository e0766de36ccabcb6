//! `kuryrctl bootstrap`: prepares OpenStack and Kubernetes, and writes the services' files.
//!
//! The whole sequence runs twice. The first run is a dry run, so that a failure that can be foreseen changes nothing.

mod access;
mod caller;
mod config_map;
mod files;
mod identity;
mod journal;
mod network;
mod openstack;
mod plan;
mod quotas;
pub mod removal;
mod rights;
mod vms;

use std::path::PathBuf;
use std::time::Duration;

use ipnet::IpNet;

use self::files::{ETC, Files};
use self::journal::Journal;
use super::output::{print_line, set_json_key};
use super::{Failure, Outcome, SUCCESS, duration};
use crate::api::is_object_name;
use crate::api::kuryr_node::Node;
use crate::clients::kubernetes::Cluster;
use crate::config::options::kubernetes::CLUSTER_ID;
use crate::config::options::neutron_defaults::POD_SUBNET;
use crate::config::{Cloud, valid_node_name};

const OPENSTACK: &str = "OpenStack (each by id or name; the default is what kuryr.conf has, or else a new one)";
const CREDENTIALS: &str = "Kubernetes credentials";
const SETUP: &str = "setup";

#[derive(clap::Args)]
#[command(group = clap::ArgGroup::new(SETUP).multiple(true).conflicts_with_all(["node", "renew"]))]
pub struct Bootstrap {
    /// An administrator's or a tenant's login, such as keystonerc_admin [default: --os-cloud, $OS_CLOUD or the OS_ variables]
    #[arg(long, value_name = "FILE")]
    openrc: Option<PathBuf>,
    /// An administrator's or a tenant's login in clouds.yaml
    #[arg(long, value_name = "NAME", conflicts_with = "openrc")]
    os_cloud: Option<String>,
    /// A cluster administrator's kubeconfig [default: $KUBECONFIG, ~/.kube/config or /etc/kubernetes/admin.conf]
    #[arg(long, value_name = "FILE")]
    kubeconfig: Option<PathBuf>,
    /// Say what would be done, and change nothing
    #[arg(long)]
    dry_run: bool,
    /// Write the files into this directory, to be copied to /etc/kuryr
    #[arg(long, value_name = "DIR", default_value = ETC)]
    directory: PathBuf,
    /// Fill in the manifests in --directory, for `kubectl apply -k`
    #[arg(long, requires = "directory", conflicts_with_all = ["node", "renew"])]
    in_pods: bool,
    /// Log in as the kuryr.conf in --directory does, and store the options that it lacks in this ConfigMap of
    /// kube-system. The Helm chart does this
    #[arg(long, value_name = "NAME", value_parser = object_name, requires = "directory")]
    #[arg(conflicts_with_all = ["in_pods", "node", "renew", "openrc", "os_cloud"])]
    config_map: Option<String>,
    /// Go on without the admission policies, which need Kubernetes 1.30
    #[arg(long)]
    no_admission_policies: bool,

    /// The project of the pods' ports [new: kuryr]
    #[arg(long, help_heading = OPENSTACK, group = SETUP)]
    project: Option<String>,
    /// The controller's user [new: kuryr]
    #[arg(long, help_heading = OPENSTACK, group = SETUP)]
    user: Option<String>,
    /// The domain of the project and the user
    #[arg(long, help_heading = OPENSTACK, group = SETUP)]
    domain: Option<String>,
    /// The user's roles [default: the fewest that are enough, and never admin]
    #[arg(long, value_delimiter = ',', help_heading = OPENSTACK, group = SETUP)]
    role: Vec<String>,
    /// Give an existing user a new password
    #[arg(long, help_heading = OPENSTACK, group = SETUP)]
    reset_password: bool,
    /// The pods' subnets, one for each IP family
    #[arg(long, value_name = "SUBNET", value_delimiter = ',', help_heading = OPENSTACK, group = SETUP)]
    pod_subnet: Vec<String>,
    /// The range of a new pod subnet [default: 10.244.0.0/16, and fd00:244::/64 if the cluster has IPv6]
    #[arg(long, value_name = "CIDR", value_delimiter = ',', help_heading = OPENSTACK, group = SETUP)]
    #[arg(conflicts_with = "pod_subnet")]
    pod_range: Vec<IpNet>,
    /// The Services' subnets, one for each IP family
    #[arg(long, value_name = "SUBNET", value_delimiter = ',', help_heading = OPENSTACK, group = SETUP)]
    service_subnet: Vec<String>,
    /// The range of the cluster IPs [default: what Kubernetes reports]
    #[arg(long, value_name = "CIDR", value_delimiter = ',', help_heading = OPENSTACK, group = SETUP)]
    service_range: Vec<IpNet>,
    /// Attach the subnets to this router
    #[arg(long, help_heading = OPENSTACK, group = SETUP)]
    router: Option<String>,
    /// The network for the router's gateway and for floating IPs [default: the cloud's only external network]
    #[arg(long, value_name = "NETWORK", help_heading = OPENSTACK, group = SETUP)]
    external_network: Option<String>,
    /// The security groups of pods that no NetworkPolicy selects
    #[arg(long, value_name = "GROUP", value_delimiter = ',', help_heading = OPENSTACK, group = SETUP)]
    security_group: Vec<String>,
    /// Let a new security group admit only these ranges and the cluster [default: all, on a new pod network]
    #[arg(long, value_name = "CIDR", value_delimiter = ',', help_heading = OPENSTACK, group = SETUP)]
    #[arg(conflicts_with = "security_group")]
    admit: Vec<IpNet>,

    /// Only issue new credentials for this node; may be repeated. Needs no OpenStack login
    #[arg(long, value_name = "NAME", value_parser = node_name, help_heading = CREDENTIALS)]
    node: Vec<String>,
    /// Only issue new credentials for the controller and every node. Needs no OpenStack login
    #[arg(long, conflicts_with = "node", help_heading = CREDENTIALS)]
    renew: bool,
    /// How long each token lasts; a service renews its own after a fifth of that
    #[arg(long, value_name = "TIME", default_value = "365d", value_parser = lifetime, help_heading = CREDENTIALS)]
    valid_for: Duration,
    /// The API server, as the nodes reach it [default: as before, or else as in the kubeconfig]
    #[arg(long, value_name = "URL", value_parser = api_root, help_heading = CREDENTIALS)]
    api_root: Option<String>,
}

fn node_name(text: &str) -> Result<String, String> {
    valid_node_name(text).map_err(|_| "write it as `kubectl get nodes` shows it".into())
}

fn object_name(text: &str) -> Result<String, String> {
    is_object_name(text).then(|| text.into()).ok_or_else(|| "use lower-case letters, digits, hyphens and dots".into())
}

fn lifetime(text: &str) -> Result<Duration, String> {
    Some(duration(text)?).filter(|it| it.as_secs() >= 600).ok_or_else(|| "Kubernetes takes no less than 10m".into())
}

fn api_root(text: &str) -> Result<String, String> {
    let url = reqwest::Url::parse(text).ok().filter(|url| url.scheme() == "https");
    url.map(|url| url.as_str().trim_end_matches('/').into())
        .ok_or_else(|| "write it like https://192.0.2.10:6443".into())
}

/// The state of one run through the sequence.
struct Run<'a> {
    args: &'a Bootstrap,
    cluster: &'a Cluster,
    cluster_id: &'a str,
    nodes: &'a [Node],
    own_node: Option<String>,
    journal: Journal,
    files: Files,
}

impl Bootstrap {
    fn is_only_for_credentials(&self) -> bool {
        self.renew || !self.node.is_empty()
    }

    pub async fn run(&self) -> Outcome {
        let given = Files::open(self)?;
        let (cloud, cluster) = caller::logins(self, &given.conf).await?;
        let earlier = match &self.config_map {
            Some(name) => Some(config_map::read(&cluster, name).await?),
            None => None,
        };
        let cluster_id = &cluster.id(given.conf.get(CLUSTER_ID).as_deref()).await?;
        let nodes = cluster.list().await?;
        let mut next_steps = String::new();
        for is_real in [false, true].into_iter().filter(|is_real| !(*is_real && self.dry_run)) {
            let journal = Journal::new(is_real);
            let mut files = given.clone();
            if let Some(earlier) = &earlier {
                files.conf = config_map::with_earlier_decisions(&files.conf, earlier)?;
            }
            let was_configured = files.conf.get(POD_SUBNET).is_some();
            let own_node = access::own_node(self, &nodes, &files);
            let mut run = Run { args: self, cluster: &cluster, cluster_id, nodes: &nodes, own_node, journal, files };
            let outcome = run.run_steps(cloud.as_ref()).await;
            next_steps = run.next_steps(was_configured);
            if is_real || (self.dry_run && outcome.is_ok()) {
                run.journal.print();
            }
            let advice = if is_real { "Once that is fixed, run this again." } else { "Nothing was changed." };
            outcome.map_err(|failure| format!("{}. {advice}", failure.to_string().trim_end_matches('.')))?;
        }
        set_json_key("dry_run", self.dry_run);
        print_line(format!("\n{next_steps}"));
        SUCCESS
    }
}

impl Run<'_> {
    async fn run_steps(&mut self, caller: Option<&Cloud>) -> Result<(), Failure> {
        if let Some(caller) = caller {
            self.prepare_openstack(caller).await?;
            if let Some(name) = &self.args.config_map {
                return self.save_config_map(name).await;
            }
            self.install_manifests().await?;
        }
        self.ensure_credentials().await?;
        self.files.save(&mut self.journal)
    }

    fn next_steps(&self, was_configured: bool) -> String {
        let args = self.args;
        let directory = self.files.directory.display();
        let here = self.own_node.as_ref().filter(|own| args.node.is_empty() || args.node.contains(own));
        let copy = format!("copy {directory}/nodes/NODE/* to its {ETC}");
        let others = if here.is_some() { "each other node" } else { "each node" };
        if args.dry_run {
            return "This was a dry run: nothing was changed.".into();
        } else if args.config_map.is_some() {
            return "OpenStack is ready for the controller.".into();
        } else if args.in_pods {
            return format!("Next: kubectl apply -k {directory}");
        } else if args.is_only_for_credentials() {
            return format!("For {others}, {copy}. Where the daemon runs, node.kubeconfig is enough, with no restart.");
        }
        let verb = if was_configured && self.files.has_changed() { "restart" } else { "enable --now" };
        let start = format!("systemctl {verb} kuryr-controller{}", if here.is_some() { " kuryr-daemon" } else { "" });
        let staged = format!("copy the files in {directory} to {ETC}, for the group kuryr to read; then ");
        format!(
            "Next:\n  {}{start}\n  On {others}, systemctl enable --now kuryr-daemon; it joins with kubelet's credentials\n  \
             Check with `kuryrctl doctor` and `kuryrctl connectivity`.",
            if self.files.are_for_this_machine() { "Here, ".into() } else { format!("For the controller, {staged}") }
        )
    }
}
