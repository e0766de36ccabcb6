//! The checked, typed settings that the programs run on.

use std::net::SocketAddr;
use std::path::PathBuf;
use std::time::Duration;

use secrecy::SecretString;

use super::Located;
use crate::api::Id;
use crate::api::plug::Driver;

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
    /// It shares the work with the other controllers, and does not lead alone.
    pub all_active: bool,
    /// Between searches for what somebody has changed in OpenStack.
    pub drift_interval: Duration,
    pub projects: Projects,
    pub grants: Grants,
    pub collector: Collector,
    /// `None`: the UID of `kube-system`.
    pub cluster_id: Option<String>,
    pub ports: ListenPorts,
}

#[derive(Clone, Debug)]
pub struct DaemonSettings {
    pub logging: Logging,
    pub kubernetes: Kubernetes,
    /// In lower case.
    pub node_name: Located<String>,
    /// `None`: the daemon finds it out.
    pub neutron_host: Located<Option<String>>,
    /// At least one, to be tried in order.
    pub ovsdb: Located<Vec<OvsdbAddress>>,
    pub bridge: Located<String>,
    /// On a nested node. `None`: the daemon finds it out.
    pub parent_link: Located<Option<String>>,
    pub sockets: Sockets,
    pub mtu_limit: Option<u32>,
    /// How long a CNI ADD waits for the pod's port.
    pub port_timeout: Duration,
    /// Stands for `/proc` in the path of a network namespace.
    pub host_proc: Option<PathBuf>,
    /// Holds the CNI socket and the record of attachments.
    pub run_dir: Located<PathBuf>,
    /// `None`: write no CNI configuration.
    pub cni_conf_dir: Located<Option<PathBuf>>,
    /// Where to answer the Python Kuryr's plugin, on loopback.
    pub old_shim: Option<Located<SocketAddr>>,
    pub ports: ListenPorts,
}

/// The directories of vhost-user sockets.
#[derive(Clone, Debug)]
pub struct Sockets {
    pub for_pods: PathBuf,
    pub of_switch: PathBuf,
}

/// Where a service answers questions about itself.
#[derive(Clone, Debug)]
pub struct ListenPorts {
    pub health: Located<u16>,
    /// 0: nowhere.
    pub metrics: Located<u16>,
}

#[derive(Clone, Debug)]
pub struct Logging {
    pub debug: bool,
    pub file: Located<Option<PathBuf>>,
    /// Log there even beside a file.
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
    /// The deadline of a request, and how long one watch request lasts.
    pub read_timeout: Duration,
    pub use_events: bool,
}

#[derive(Clone, Debug)]
pub enum ApiAccess {
    Kubeconfig(Located<PathBuf>),
    Direct(Box<DirectAccess>),
}

/// A default file that does not exist is `None`. There is a token or a client certificate, never both.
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
    /// The certificate's own file if no key file is named.
    pub key: Located<PathBuf>,
}

/// How to reach Keystone and log in.
#[derive(Clone, Debug)]
pub struct Cloud {
    pub auth_url: Located<String>,
    /// Placed at the option that holds the secret.
    pub credentials: Located<Credentials>,
    /// Always `None` with an application credential.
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

/// Each reference to an OpenStack resource is an id or a name.
#[derive(Clone, Debug)]
pub struct Pods {
    /// `None`: the project that the credentials are scoped to.
    pub project: Located<Option<String>>,
    /// One or two. With `per_namespace` there may be none.
    pub subnets: Located<Vec<String>>,
    /// At least one.
    pub security_groups: Located<Vec<String>>,
    /// For ports whose binding names no bridge.
    pub bridge: String,
    pub mtu_limit: Located<Option<u32>>,
    pub resource_tags: Vec<String>,
    pub name_ports: bool,
    pub node_subnets: Located<Vec<String>>,
    /// Each namespace has a network, on `router` and with a subnet from each of `subnet_pools`.
    pub per_namespace: bool,
    pub router: Located<Option<String>>,
    pub subnet_pools: Located<Vec<String>>,
}

/// How pods are attached.
#[derive(Clone, Debug)]
pub struct Drivers {
    pub default: Driver,
    /// A Node's label overrides that.
    pub by_label: bool,
    pub pooled: Vec<Driver>,
    /// At one change of a parent's address pairs.
    pub attempts: u32,
    /// `None`: pods have one interface.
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
    /// By `driverType`, in lower case.
    pub subnets: Vec<(String, String)>,
}

/// What the pods, Services and Ingresses of each namespace may name.
#[derive(Clone, Debug, Default)]
pub struct Grants {
    pub subnets: GrantList,
    pub security_groups: GrantList,
    pub ports: GrantList,
    pub external_networks: GrantList,
    pub floating_ips: GrantList,
    pub qos_policies: GrantList,
    pub dns_names: GrantList,
    pub lasting_addresses: GrantList,
    pub node_addresses: GrantList,
    pub shared_hosts: GrantList,
}

#[derive(Clone, Debug, Default)]
pub struct GrantList {
    pub option: &'static str,
    /// Namespaces, and what they may use. Each has at most one `*`.
    pub items: Vec<(String, String)>,
}

/// What goes into the project that its namespace names.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Projects {
    pub of_pods: bool,
    pub of_services: bool,
    pub of_networks: bool,
    pub of_policies: bool,
    /// By id, beside Kuryr's own.
    pub allowed: Vec<String>,
    pub allows_any: bool,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Pools {
    pub enabled: bool,
    /// Of idle ports, as is `max`.
    pub min: usize,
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
    /// Services are to get load balancers.
    pub enabled: bool,
    /// None, one or two.
    pub subnets: Located<Vec<String>>,
    pub external_network: Located<Option<String>>,
    pub external_subnet: Located<Option<String>>,
    pub connect_nodes: bool,
    /// `None`: only where Octavia does not serve Services.
    pub kube_proxy: Option<bool>,
    pub balancers: Balancers,
}

#[derive(Clone, Debug)]
pub struct Ingress {
    pub enabled: bool,
    /// `None`: Amphora.
    pub provider: Option<String>,
    /// `None`: that of Services.
    pub subnet: Located<Option<String>>,
    pub main_class: Option<String>,
    /// An existing one, for the main class.
    pub balancer: Option<Id>,
}

impl Ingress {
    pub fn is_main(&self, class: &str) -> bool {
        self.main_class.as_deref() == Some(class)
    }
}

#[derive(Clone, Debug)]
pub struct Balancers {
    /// `None`: whichever suits the cloud, as with `algorithm`.
    pub provider: Located<Option<String>>,
    pub algorithm: Located<Option<&'static str>>,
    pub members_on_own_subnet: bool,
    /// In milliseconds, as is `member_timeout`.
    pub client_timeout: Option<u32>,
    pub member_timeout: Option<u32>,
    pub require_class: bool,
    pub patience: Duration,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub enum OvsdbAddress {
    Unix(PathBuf),
    Tcp(SocketAddr),
}
