//! Sample objects and property-test settings that unit tests share.

use proptest::prelude::*;
use proptest::test_runner::{Config, RngSeed};
use serde::de::DeserializeOwned;
use serde_json::{Value, json};

use crate::api::kuryr_port::KuryrPort;
use crate::api::kuryr_port_pool::{Claim, KuryrPortPool, PoolPort, PoolStatus};
use crate::api::mark::ClusterId;
use crate::api::neutron::Port;
use crate::api::pod::Pod;
use crate::api::pod_network::PodNetwork;
use crate::api::vif::Vif;
use crate::api::{CompactMeta, Id};
use crate::config::{Located, Origin, Place, Pools};
use crate::features::pools::plan::port_state::PortState;

/// A KuryrPort exactly as the Python Kuryr 10.0.0 stored it.
pub const PYTHON_KURYRPORT: &str = include_str!("../tests/fixtures/python-kuryrport.json");

pub const STORED_POOL: &str = include_str!("../tests/fixtures/kuryrportpool.json");

pub const STORED_HOST: &str = include_str!("../tests/fixtures/kuryrnode.2.json");
pub const STORED_NODE: &str = include_str!("../tests/fixtures/kuryrnode.json");
pub const STORED_LOAD_BALANCER: &str = include_str!("../tests/fixtures/kuryrloadbalancer.json");
pub const STORED_NETWORK: &str = include_str!("../tests/fixtures/kuryrnetwork.json");
pub const STORED_POLICY: &str = include_str!("../tests/fixtures/kuryrnetworkpolicy.json");
/// A KuryrLoadBalancer in the Python Kuryr's format.
pub const PYTHON_LOAD_BALANCER: &str = include_str!("../tests/fixtures/python-kuryrloadbalancer.json");

pub fn seeded() -> Config {
    Config { rng_seed: RngSeed::Fixed(0x6b75_7279), failure_persistence: None, cases: 512, ..Config::default() }
}

pub fn from<T: DeserializeOwned>(value: Value) -> T {
    serde_json::from_value(value).unwrap()
}

pub fn any_json() -> impl Strategy<Value = Value> {
    let leaf = prop_oneof![
        Just(Value::Null),
        any::<bool>().prop_map(Value::from),
        any::<i64>().prop_map(Value::from),
        r#"[ -~é{}\[\]"\\]{0,12}"#.prop_map(Value::from),
    ];
    leaf.prop_recursive(3, 24, 4, |inner| {
        prop_oneof![
            prop::collection::vec(inner.clone(), 0..4).prop_map(Value::from),
            prop::collection::btree_map(r#"[a-z}"]{0,4}"#, inner, 0..4).prop_map(|map| json!(map)),
        ]
    })
}

/// Generates copies of `document` in which one value, at any depth, is replaced by arbitrary JSON.
pub fn damaged(document: Value) -> impl Strategy<Value = Value> {
    fn pointers(value: &Value, path: String, found: &mut Vec<String>) {
        match value {
            Value::Object(map) => map.iter().for_each(|(key, inner)| {
                pointers(inner, format!("{path}/{}", key.replace('/', "~1")), found);
            }),
            Value::Array(list) => {
                list.iter().enumerate().for_each(|(index, inner)| pointers(inner, format!("{path}/{index}"), found));
            }
            _ => {}
        }
        found.push(path);
    }
    let mut all = Vec::new();
    pointers(&document, String::new(), &mut all);
    (prop::sample::select(all), any_json()).prop_map(move |(pointer, junk)| {
        let mut document = document.clone();
        *document.pointer_mut(&pointer).unwrap() = junk;
        document
    })
}

pub fn python_kuryr_port() -> KuryrPort {
    serde_json::from_str(PYTHON_KURYRPORT).unwrap()
}

pub fn vif() -> Vif {
    python_kuryr_port().primary_vif().unwrap().unwrap().clone()
}

/// Returns the pod `default/web`, which is scheduled on `node1` and not yet running.
pub fn pod(uid: &str) -> Pod {
    from(json!({"metadata": {"namespace": "default", "name": "web", "uid": uid}, "spec": {"nodeName": "node1"}}))
}

pub fn kuryr_port_with(pod: &Pod, vif: Vif) -> KuryrPort {
    let mut kuryr_port = KuryrPort::for_pod(pod);
    kuryr_port.set_primary_vif(Some(vif));
    kuryr_port
}

/// Returns a port that is bound to `node1` and not yet plugged.
pub fn port(id: &str) -> Port {
    from(json!({
        "id": id, "network_id": "net", "mac_address": "fa:16:3e:00:00:01", "status": "DOWN", "admin_state_up": true,
        "device_owner": "compute:kuryr", "binding:host_id": "node1", "binding:vif_type": "ovs",
        "binding:vif_details": {"port_filter": true},
        "fixed_ips": [{"subnet_id": "v4", "ip_address": "10.244.0.5"}, {"subnet_id": "v6", "ip_address": "fd00::5"}],
    }))
}

pub fn located<T>(value: T) -> Located<T> {
    Located { value, place: Place { section: "section".into(), option: "option", origin: Origin::Default } }
}

pub fn id(text: &str) -> Id {
    text.parse().unwrap()
}

fn stored_pool() -> &'static KuryrPortPool {
    static POOL: std::sync::LazyLock<KuryrPortPool> = std::sync::LazyLock::new(|| from(STORED_POOL.parse().unwrap()));
    &POOL
}

/// Returns a dual-stack network with the subnets in which [`port`] has its addresses.
pub fn network() -> PodNetwork {
    stored_pool().spec.network.clone().unwrap()
}

/// Returns a pool on OVN whose ports are all in generation 1. The unchecked ones were last used by the namespace
/// `shop`.
pub fn pool_of(ports: &[(&str, PortState)]) -> KuryrPortPool {
    let mut pool = KuryrPortPool { status: PoolStatus::default(), ..stored_pool().clone() };
    let template = std::mem::take(&mut pool.spec.ports).remove(&id("used")).unwrap();
    for (port, state) in ports {
        let last_namespace = template.last_namespace.clone().filter(|_| *state == PortState::Unchecked);
        let retire = matches!(state, PortState::Retiring | PortState::Retired);
        pool.spec.ports.insert(id(port), PoolPort { generation: 1, last_namespace, retire, ..template.clone() });
        if !matches!(state, PortState::Warming | PortState::Retiring) {
            pool.status.report.ports.insert(id(port), 1);
        }
    }
    pool
}

pub fn claiming(pool: &KuryrPortPool, uid: &str, port: &str) -> KuryrPort {
    let claim = Claim { port: id(port), generation: pool.spec.ports[&id(port)].generation };
    KuryrPort::for_pod(&pod(uid)).with_pooled_port(pool, &network(), &claim).unwrap()
}

/// Returns the default pool settings.
pub fn pool_settings() -> Pools {
    let seconds = std::time::Duration::from_secs;
    Pools {
        enabled: true,
        min: None,
        max: None,
        batch: 10,
        reserve: 32,
        check_after: seconds(20),
        idle_time: seconds(300),
    }
}

/// Returns the settings of a `kuryr.conf` that sets only the required options.
pub fn controller_settings() -> crate::config::ControllerSettings {
    let mut file = tempfile::NamedTempFile::new().unwrap();
    let text = "[kubernetes]\napi_root = http://k\n[neutron]\nauth_url = http://o\ntoken = t\n\
                [neutron_defaults]\npod_subnet = s\npod_security_groups = g";
    std::io::Write::write_all(&mut file, text.as_bytes()).unwrap();
    let args = ["kuryr-controller".into(), "--config-file".into(), file.path().into()];
    crate::config::load_controller(&args, &Default::default()).unwrap().settings
}

pub fn nested_node() -> crate::api::kuryr_node::KuryrNode {
    serde_json::from_str(include_str!("../tests/fixtures/kuryrnode.nested.json")).unwrap()
}

pub fn pool_of_every_plug() -> KuryrPortPool {
    serde_json::from_str(include_str!("../tests/fixtures/kuryrportpool.plugs.json")).unwrap()
}

/// Returns the KuryrPort of `shop/db-0`, which is borrowing the port `lent` and has no VIF yet.
pub fn kuryr_port_with_options() -> KuryrPort {
    serde_json::from_str(include_str!("../tests/fixtures/kuryrport.choices.json")).unwrap()
}

pub fn cluster(id: &str) -> ClusterId {
    ClusterId::new(id, None)
}

pub fn rename(metadata: &mut CompactMeta, name: &str) {
    *metadata = kube::api::ObjectMeta { name: Some(name.into()), ..metadata.clone().into() }.into();
}
