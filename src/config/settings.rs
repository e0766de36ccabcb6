//! The checked, typed settings that the programs run on.

use std::net::SocketAddr;
use std::path::PathBuf;
use std::time::Duration;

use secrecy::SecretString;

use super::Located;

#[derive(Clone, Debug)]
pub struct ControllerSettings {
    pub logging: Logging,
    pub kubernetes: Kubernetes,
    pub cloud: Cloud,
    pub pods: Pods,
    pub services: Services,
    /// `[kubernetes] cluster_id`, new. Up to 64 of `A-Za-z0-9._-`. Unset: the UID of `kube-system`.
    pub cluster_id: Option<String>,
    pub health_port: Located<u16>,
}

#[derive(Clone, Debug)]
pub struct DaemonSettings {
    pub logging: Logging,
    pub kubernetes: Kubernetes,
    /// `[cni_daemon] node_name` (new), else `$KUBERNETES_NODE_NAME`, else the host name; lower case.
    pub node_name: Located<String>,
    /// `[cni_daemon] neutron_host`, new. Unset: the daemon finds it out.
    pub neutron_host: Located<Option<String>>,
    /// Tried in order. Unset: `/run/openvswitch/db.sock`, then upstream's `127.0.0.1:6640`.
    pub ovsdb: Located<Vec<OvsdbAddress>>,
    /// `[neutron_defaults] ovs_bridge`, else `br-int`.
    pub bridge: Located<String>,
    /// `[neutron_defaults] network_device_mtu`; 0 is `None`.
    pub mtu_limit: Option<u32>,
    /// `[cni_daemon] vif_annotation_timeout`.
    pub port_timeout: Duration,
    /// `[cni_daemon] netns_proc_dir`, if `docker_mode` is on.
    pub host_proc: Option<PathBuf>,
    /// `[cni_daemon] run_dir`, new, `/run/kuryr`: holds the CNI socket and the record of attachments.
    pub run_dir: Located<PathBuf>,
    /// `[cni_daemon] cni_conf_dir`, new, `/etc/cni/net.d`; empty is `None`: write no CNI configuration.
    pub cni_conf_dir: Located<Option<PathBuf>>,
    pub health_port: Located<u16>,
}

#[derive(Clone, Debug)]
pub struct Logging {
    pub debug: bool,
    /// `log_file` and `log_dir` combined as oslo.log does.
    pub file: Located<Option<PathBuf>>,
    /// `use_stderr`: log there even beside a file.
    pub stderr: bool,
    /// `use_journal` or `use_syslog`.
    pub journal: bool,
    pub json: bool,
    /// A `strftime` pattern.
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
    /// `[kubernetes] kubeconfig`, new. It wins over the other options.
    Kubeconfig(Located<PathBuf>),
    Direct(Box<DirectAccess>),
}

/// `api_root`, or the in-cluster address if that is empty. A default file that does not exist is `None`.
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

/// `[neutron]`, or the section that its `auth_section` names.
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
    /// 60 s if unset.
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
    /// Unset: the project that the credentials are scoped to.
    pub project: Located<Option<String>>,
    /// One or two.
    pub subnets: Located<Vec<String>>,
    /// At least one.
    pub security_groups: Located<Vec<String>>,
    /// `ovs_bridge`, else `br-int`: for ports whose binding names no bridge.
    pub bridge: String,
    /// `network_device_mtu`; 0 is `None`.
    pub mtu_limit: Located<Option<u32>>,
    pub resource_tags: Vec<String>,
    /// `port_debug`.
    pub name_ports: bool,
    /// `[namespace_subnet] pod_router`.
    pub router: Located<Option<String>>,
}

#[derive(Clone, Debug)]
pub struct Services {
    /// None, one or two.
    pub subnets: Located<Vec<String>>,
    pub external_network: Located<Option<String>>,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub enum OvsdbAddress {
    Unix(PathBuf),
    Tcp(SocketAddr),
}
