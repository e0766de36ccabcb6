//! Builds each service's settings from the options. After an error, these functions continue with a placeholder so that
//! all errors are found, and the caller discards the result.

mod cloud;
mod drivers;
mod grants;
mod handlers;
mod kubernetes;
mod logging;
mod network;
pub mod node;
mod pools;
mod services;

pub use self::cloud::cloud;
pub use self::kubernetes::kubernetes;
pub use self::node::{daemon, valid_node_name};
use super::options::network::neutron_defaults;
use super::options::node::{health_server, prometheus_exporter};
use super::options::{Opt, Role, collector, neutron};
use super::reader::Reader;
use super::store::Store;
use super::{ClientCertificate, Collector, ControllerSettings, Kubernetes, ListenPorts, options};

pub fn controller(reader: &mut Reader) -> ControllerSettings {
    let features = handlers::enabled_features(reader);
    let pod_drivers = drivers::drivers(reader);
    let kubernetes = kubernetes::kubernetes(reader, None);
    let cloud = cloud::cloud(reader);
    let pods = network::pods(reader);
    let settings = ControllerSettings {
        kubernetes,
        cluster_id: kubernetes::cluster_id(reader),
        cloud,
        pools: pools::pools(reader, &pod_drivers),
        drivers: pod_drivers,
        services: services::services(reader, features.services, &pods),
        pods,
        ingress: services::ingress(reader, features.ingress),
        enforce_policies: features.policies,
        all_active: handlers::are_all_active(reader),
        drift_interval: reader.seconds(options::octavia::DRIFT_INTERVAL),
        projects: handlers::projects(reader),
        grants: grants::grants(reader),
        collector: Collector {
            interval: reader.seconds(collector::INTERVAL),
            grace: reader.seconds(collector::GRACE_PERIOD),
            max_deletions: reader.number(collector::MAX_DELETIONS).value as usize,
        },
        ports: ListenPorts {
            health: reader.port(health_server::PORT),
            metrics: reader.port(prometheus_exporter::CONTROLLER_PORT),
        },
        logging: logging::logging(reader, Role::Controller),
    };
    network::check_nodes(reader, &settings);
    settings
}

pub fn any_kubernetes(reader: &mut Reader) -> Kubernetes {
    let is_node = likely_role(&reader.store) == Role::Daemon;
    let access = if is_node { node::own_access(reader) } else { None };
    kubernetes::kubernetes(reader, access)
}

/// A configuration is meant for a controller if it sets the OpenStack login, or the pods' subnet, security groups or
/// project.
pub fn likely_role(store: &Store) -> Role {
    let placement = [neutron_defaults::POD_SUBNET, neutron_defaults::POD_SECURITY_GROUPS, neutron_defaults::PROJECT];
    let login = options::all().filter(|opt| opt.is_login).chain([neutron::AUTH_SECTION, neutron::CLOUDS_FILE]);
    if login.chain(placement).any(|opt| store.is_set(opt)) { Role::Controller } else { Role::Daemon }
}

fn client_certificate(reader: &mut Reader, certificate: &Opt, key: &Opt) -> Option<ClientCertificate> {
    let Some(file) = reader.file(certificate).transpose() else {
        reader.warn_if_set(&[key], &format!("{} is not set", certificate.name));
        return None;
    };
    let key = reader.file(key).transpose().unwrap_or_else(|| file.clone());
    Some(ClientCertificate { certificate: file, key })
}
