//! The controller's `kuryr.conf`: the shipped file, what `kuryrctl bootstrap` adds to it, and a test's own options.

use std::collections::BTreeMap;
use std::io::Write;
use std::sync::Mutex;

use kuryr::config::{ControllerSettings, StoredSecrets, load_controller};

use super::api::{KUBERNETES_URL, OPENSTACK_URL};

/// Each pod waits for Neutron to create its port.
pub const NO_POOLS: &str = "[kubernetes]\nvif_pool_driver = noop\n";

/// Each node has two warm ports.
pub const SMALL_POOLS: &str = "[kubernetes]
vif_pool_driver = neutron
[vif_pool]
ports_pool_min = 2
ports_pool_batch = 2
";

/// Pods get ports without a pool, and every other feature is off.
pub const PODS_ONLY: &str = "[kubernetes]
enabled_handlers = vif
vif_pool_driver = noop
pod_security_groups_driver = default
connect_nodes = false
";

/// Like [`PODS_ONLY`], but Services get load balancers and nodes get ports of their own.
pub const PODS_AND_SERVICES: &str = "[kubernetes]
enabled_handlers = vif,service
vif_pool_driver = noop
pod_security_groups_driver = default
connect_nodes = true
";

/// Each namespace gets a network of its own.
pub const PER_NAMESPACE: &str = "[kubernetes]
pod_subnets_driver = namespace
[namespace_subnet]
pod_router = kuryr
pod_subnet_pool = namespaces,namespaces-v6
";

pub const ACTIVE_ACTIVE: &str = "[kubernetes]\ncontroller_ha = active-active\n";

/// Tags take a second call after each create, which gives a fault one more place to strike.
pub const TAGGED: &str = "[neutron_defaults]\nresource_tags = k8s\n";

/// Without this, each world would take seconds to fill its pools. The tests in `pools/budget.rs` unset it again.
const POOLS_OF_FIVE: &str = "[vif_pool]\nports_pool_min = 5\n";

const ROOT: &str = env!("CARGO_MANIFEST_DIR");

/// The empty files and `cafile` keep the controller from reading the credentials and certificates of the machine. No
/// request uses TLS, so any certificate will do.
fn bootstrapped() -> String {
    format!(
        "[kubernetes]
api_root = {KUBERNETES_URL}
token_file =
ssl_ca_crt_file =
[neutron]
auth_url = {OPENSTACK_URL}/identity/v3
username = kuryr
password = kuryr
user_domain_name = Default
project_name = kuryr
project_domain_name = Default
cafile = {ROOT}/tests/controller/harness/ca.pem
[neutron_defaults]
project = kuryr
pod_subnet = pod,pod-v6
pod_security_groups = kuryr-sg
service_subnet = service,service-v6
external_svc_net = public-net
"
    )
}

/// Where an option is set more than once, the last value wins.
pub fn load(options: &str) -> Result<ControllerSettings, String> {
    // Most starts have the options of an earlier one, and an unoptimised build is slow to parse the shipped file.
    static LOADED: Mutex<BTreeMap<String, ControllerSettings>> = Mutex::new(BTreeMap::new());
    if let Some(settings) = LOADED.lock().unwrap().get(options) {
        return Ok(settings.clone());
    }
    let settings = read(options)?;
    LOADED.lock().unwrap().insert(options.into(), settings.clone());
    Ok(settings)
}

fn read(options: &str) -> Result<ControllerSettings, String> {
    for (name, _) in std::env::vars_os() {
        let name = name.to_string_lossy();
        assert!(!(name.starts_with("OS_") && name.contains("__")), "unset {name}, which would override kuryr.conf");
    }
    let mut file = tempfile::NamedTempFile::new().unwrap();
    file.write_all(format!("{}{POOLS_OF_FIVE}{options}\n", bootstrapped()).as_bytes()).unwrap();
    let arguments = [
        "kuryr-controller".into(),
        format!("--config-file={ROOT}/etc/kuryr/kuryr.conf").into(),
        format!("--config-file={}", file.path().display()).into(),
    ];
    let loaded = load_controller(&arguments, &StoredSecrets::default());
    loaded.map(|loaded| loaded.settings).map_err(|error| error.to_string())
}
