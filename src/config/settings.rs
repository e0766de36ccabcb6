//! The checked, typed settings that the programs run on.

use std::net::SocketAddr;
use std::path::PathBuf;
use std::time::Duration;

use secrecy::SecretString;

use super::Located;
use crate::api::Id;
use crate::api::kuryr_cluster::LoadBalancerUse;
use crate::api::plug::Driver;
use crate::api::service::Protocol;

#[derive(Clone, Debug)]
pub struct ControllerSettings {
    pub logging: Logging,
    pub kubernetes: Kubernetes,
    pub cloud: Cloud,
    pub pods: Pods,
    pub drivers: Drivers,
    pub pools: Pools,
    pub services: Services,
    pub ingress: Ingress,
    pub enforce_policies: bool,
    /// The controller shares the work with the other controllers (active-active), instead of leading alone.
    pub all_active: bool,
    /// How often to look for changes that somebody else has made in OpenStack.
    pub drift_interval: Duration,
    pub projects: Projects,
    pub grants: Grants,
    pub collector: Collector,
    /// If this is `None`, the UID of the `kube-system` namespace is used.
    pub cluster_id: Option<String>,
    pub ports: ListenPorts,
}

#[derive(Clone, Debug)]
pub struct DaemonSettings {
    pub logging: Logging,
    pub kubernetes: Kubernetes,
    /// The node's name in Kubernetes, in lower case.
    pub node_name: Located<String>,
    /// If this is `None`, the daemon detects the name.
    pub neutron_host: Located<Option<String>>,
    /// There is at least one address, and they are tried in order.
    pub ovsdb: Located<Vec<OvsdbAddress>>,
    pub bridge: Located<String>,
    /// The VM's interface, on a nested node. If this is `None`, the daemon detects it.
    pub parent_link: Located<Option<String>>,
    pub sockets: Sockets,
    pub mtu_limit: Option<u32>,
    /// How long a CNI ADD waits for the pod's port.
    pub port_timeout: Duration,
    /// This replaces `/proc` in the path of a network namespace.
    pub host_proc: Option<PathBuf>,
    /// The directory of the CNI socket and of the daemon's list of attachments.
    pub run_dir: Located<PathBuf>,
    /// If this is `None`, no CNI configuration is written.
    pub cni_conf_dir: Located<Option<PathBuf>>,
    /// The loopback address on which to serve the Python Kuryr's CNI plugin, if that is turned on.
    pub old_shim: Option<Located<SocketAddr>>,
    /// The limit for the node's Service table.
    pub max_backends: usize,
    pub ports: ListenPorts,
}

/// The directories of vhost-user sockets.
#[derive(Clone, Debug)]
pub struct Sockets {
    pub for_pods: PathBuf,
    pub of_switch: PathBuf,
}

/// The TCP ports on which a service serves its health checks and metrics.
#[derive(Clone, Debug)]
pub struct ListenPorts {
    pub health: Located<u16>,
    /// With 0, no metrics are served.
    pub metrics: Located<u16>,
}

#[derive(Clone, Debug)]
pub struct Logging {
    pub debug: bool,
    pub file: Located<Option<PathBuf>>,
    /// Log to standard error even if there is a log file.
    pub stderr: bool,
    pub journal: bool,
    pub json: bool,
    /// A `strftime` pattern that jiff accepts.
    pub date_format: String,
}

#[derive(Clone, Debug)]
pub struct Kubernetes {
    pub access: ApiAccess,
    pub connect_timeout: Duration,
    /// The timeout of a request. It is also how long one watch request lasts.
    pub read_timeout: Duration,
    pub use_events: bool,
}

#[derive(Clone, Debug)]
pub enum ApiAccess {
    Kubeconfig(Located<PathBuf>),
    Direct(Box<DirectAccess>),
    /// Kubelet's credentials fetch tokens of the node's ServiceAccount. `node` is used if they name no node themselves.
    Kubelet {
        kubeconfig: Located<PathBuf>,
        node: String,
    },
}

/// Access to the API server without a kubeconfig. A default file that does not exist is `None`. A token and a client
/// certificate are never both present.
#[derive(Clone, Debug)]
pub struct DirectAccess {
    pub url: Located<String>,
    pub token_file: Located<Option<PathBuf>>,
    pub client_certificate: Option<ClientCertificate>,
    pub ca_file: Located<Option<PathBuf>>,
    pub verify_server: bool,
}

#[derive(Clone, Debug)]
pub struct ClientCertificate {
    pub certificate: Located<PathBuf>,
    /// If no key file is configured, this is the certificate's own file.
    pub key: Located<PathBuf>,
}

/// How to reach Keystone and log in.
#[derive(Clone, Debug)]
pub struct Cloud {
    pub auth_url: Located<String>,
    /// The place is that of the option which holds the secret.
    pub credentials: Located<Credentials>,
    /// This is always `None` with an application credential.
    pub scope: Option<Scope>,
    pub region: Located<Option<String>>,
    pub interface: Located<Interface>,
    pub ca_file: Located<Option<PathBuf>>,
    pub client_certificate: Option<ClientCertificate>,
    pub insecure: bool,
    pub timeout: Duration,
}

#[derive(Clone, Debug)]
pub enum Credentials {
    Password { user: Identity, password: SecretString },
    Token(SecretString),
    ApplicationCredential { id: String, secret: SecretString },
    NamedApplicationCredential { name: String, user: Identity, secret: SecretString },
}

/// A user or a project.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Identity {
    Id(String),
    Name { name: String, domain: Domain },
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Domain {
    Id(String),
    Name(String),
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Scope {
    Project(Identity),
    Domain(Domain),
    Trust(String),
    System,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Interface {
    Public,
    Internal,
    Admin,
}

/// The settings for pods' ports. Each OpenStack resource is given by id or by name.
#[derive(Clone, Debug)]
pub struct Pods {
    /// If this is `None`, the project that the credentials are scoped to is used.
    pub project: Located<Option<String>>,
    /// There are one or two subnets. With `per_namespace`, there may be none.
    pub subnets: Located<Vec<String>>,
    /// There is at least one security group.
    pub security_groups: Located<Vec<String>>,
    /// The bridge for ports whose binding names none.
    pub bridge: String,
    pub mtu_limit: Located<Option<u32>>,
    pub resource_tags: Vec<String>,
    pub name_ports: bool,
    pub node_subnets: Located<Vec<String>>,
    /// Each namespace has its own network, which is attached to `router` and has a subnet from each of `subnet_pools`.
    pub per_namespace: bool,
    pub router: Located<Option<String>>,
    pub subnet_pools: Located<Vec<String>>,
}

/// How pods are attached.
#[derive(Clone, Debug)]
pub struct Drivers {
    pub default: Driver,
    /// A label on a Node may override `default`.
    pub by_label: bool,
    pub pooled: Vec<Driver>,
    /// How many times to try one change to a parent port's allowed address pairs.
    pub attempts: u32,
    /// If this is `None`, pods have only one interface.
    pub further: Option<FurtherNetworks>,
}

impl Drivers {
    pub fn may_nest(&self) -> bool {
        self.by_label || self.default.is_nested()
    }
}

#[derive(Clone, Debug)]
pub struct FurtherNetworks {
    pub prefix: String,
    /// Pairs of a `driverType`, in lower case, and its subnet.
    pub subnets: Vec<(String, String)>,
}

/// The OpenStack resources and names that the pods, Services and Ingresses of each namespace may use.
#[derive(Clone, Debug, Default)]
pub struct Grants {
    pub subnets: GrantList,
    pub security_groups: GrantList,
    pub ports: GrantList,
    pub external_networks: GrantList,
    pub floating_ips: GrantList,
    pub certificates: GrantList,
    pub qos_policies: GrantList,
    pub dns_names: GrantList,
    pub lasting_addresses: GrantList,
    pub node_addresses: GrantList,
    pub shared_hosts: GrantList,
}

#[derive(Clone, Debug, Default)]
pub struct GrantList {
    pub option: &'static str,
    /// Pairs of a namespace pattern and a pattern for what it may use. Each pattern has at most one `*`.
    pub items: Vec<(String, String)>,
}

/// Which kinds of resources are created in the project that their namespace's annotation names.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Projects {
    pub of_pods: bool,
    pub of_services: bool,
    pub of_networks: bool,
    pub of_policies: bool,
    /// The ids of the projects that a namespace may name, in addition to Kuryr's own.
    pub allowed: Vec<String>,
    pub allows_any: bool,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Pools {
    pub enabled: bool,
    /// `min` and `max` count idle ports. Without a minimum, the pools share the cluster's budget.
    pub min: Option<usize>,
    pub max: Option<usize>,
    pub batch: usize,
    pub reserve: usize,
    pub check_after: Duration,
    pub idle_time: Duration,
}

#[derive(Clone, Debug)]
pub struct Collector {
    pub interval: Duration,
    pub grace: Duration,
    pub max_deletions: usize,
}

#[derive(Clone, Debug)]
pub struct Services {
    /// Services get load balancers.
    pub enabled: bool,
    /// There are at most two subnets, and there may be none.
    pub subnets: Located<Vec<String>>,
    pub external_network: Located<Option<String>>,
    pub external_subnet: Located<Option<String>>,
    pub connect_nodes: bool,
    pub socket_hooks: bool,
    /// The ports that pods may call on every node, besides those that Kubernetes knows of.
    pub extra_host_ports: Vec<(Protocol, u16)>,
    /// If this is `None`, pods use kube-proxy only for calls that neither the socket hooks nor Octavia serve.
    pub kube_proxy: Option<bool>,
    pub balancers: Balancers,
}

impl Services {
    /// Returns which Services get a load balancer while the handler is enabled.
    pub fn load_balancer_use(&self) -> LoadBalancerUse {
        if self.balancers.for_all_services { LoadBalancerUse::All } else { LoadBalancerUse::OnRequest }
    }
}

#[derive(Clone, Debug)]
pub struct Ingress {
    pub enabled: bool,
    /// If this is `None`, Amphora is used.
    pub provider: Option<String>,
    /// If this is `None`, the Service subnet is used.
    pub subnet: Located<Option<String>>,
    pub main_class: Option<String>,
    /// An existing load balancer for the main class.
    pub balancer: Option<Id>,
}

impl Ingress {
    pub fn is_main(&self, class: &str) -> bool {
        self.main_class.as_deref() == Some(class)
    }
}

#[derive(Clone, Debug)]
pub struct Balancers {
    pub for_all_services: bool,
    /// If `provider` or `algorithm` is `None`, one that suits the cloud is chosen.
    pub provider: Located<Option<String>>,
    pub algorithm: Located<Option<&'static str>>,
    pub members_on_own_subnet: bool,
    /// `client_timeout` and `member_timeout` are in milliseconds.
    pub client_timeout: Option<u32>,
    pub member_timeout: Option<u32>,
    pub nodes_as_members: bool,
    pub require_class: bool,
    /// The `--cluster-name` of the cloud-provider-openstack whose Services are taken over.
    pub cloud_provider_cluster: Option<String>,
    pub activation_timeout: Duration,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub enum OvsdbAddress {
    Unix(PathBuf),
    Tcp(SocketAddr),
}
