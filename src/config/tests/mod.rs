//! Tests the parts of `config` that do no I/O. `tests/config.rs` covers real files, flags and credentials.

mod generated;
mod oslo;
mod problems;
mod properties;
mod settings;

use super::inputs::{Inputs, Layer};
use super::load::evaluate;
use super::{ControllerSettings, DaemonSettings, Problem, Report, Role, resolve};

const NODE: &str = "[kubernetes]\napi_root = http://api.test:8080\n";
const PLACEMENT: &str = "[neutron_defaults]\npod_subnet = pods\npod_security_groups = open\n";
const KEYSTONE: &str = "[neutron]\nauth_url = http://keystone.test/v3\n";
const USER: &str = "[neutron]\nusername = kuryr\nuser_domain_id = default\n";
const PASSWORD: &str = "[neutron]\npassword = hunter2\n";

/// The last file is `kuryr.conf`, and any before it are `base.conf`.
fn files(texts: &[&str]) -> Inputs {
    let layer = |(index, text): (usize, &&str)| {
        let path = if index + 1 == texts.len() { "kuryr.conf" } else { "base.conf" };
        Layer::File { path: path.into(), bytes: text.as_bytes().to_vec() }
    };
    Inputs { layers: texts.iter().enumerate().map(layer).collect(), host_name: "Node-1".into(), ..Inputs::default() }
}

/// Returns a valid configuration for both services, with `text` as its last file.
fn valid_and(text: &str) -> Inputs {
    files(&[NODE, PLACEMENT, KEYSTONE, USER, PASSWORD, text])
}

/// Returns whether each of these is on: Services, policies, Ingresses, pools, further networks and the nodes' own
/// ports.
fn features(settings: &ControllerSettings) -> [bool; 6] {
    let ControllerSettings { services, enforce_policies, ingress, pools, drivers, .. } = settings;
    let has_further_networks = drivers.further.is_some();
    [services.enabled, *enforce_policies, ingress.enabled, pools.enabled, has_further_networks, services.connect_nodes]
}

impl Inputs {
    fn with(mut self, variable: &str, value: &str) -> Self {
        self.environment.insert(variable.into(), value.into());
        self
    }

    fn report(&self, role: Role) -> Report {
        match role {
            Role::Controller => evaluate(self, role, resolve::controller).1,
            Role::Daemon => evaluate(self, role, resolve::daemon).1,
        }
    }

    #[track_caller]
    fn controller(&self) -> ControllerSettings {
        let (settings, report) = evaluate(self, Role::Controller, resolve::controller);
        assert_eq!(report.errors, []);
        settings.unwrap()
    }

    #[track_caller]
    fn daemon(&self) -> DaemonSettings {
        let (settings, report) = evaluate(self, Role::Daemon, resolve::daemon);
        assert_eq!(report.errors, []);
        settings.unwrap()
    }
}

/// Asserts that there is exactly one problem, and that its message contains each of `parts`.
#[track_caller]
fn assert_one(problems: &[Problem], parts: &[&str]) {
    let [problem] = problems else { panic!("expected one problem with {parts:?}, got {problems:#?}") };
    assert!(parts.iter().all(|part| problem.to_string().contains(part)), "expected {parts:?} in: {problem}");
}
