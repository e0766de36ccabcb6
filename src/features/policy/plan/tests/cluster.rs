//! Generates small random clusters, in which selectors, ranges and ports often overlap.

use std::net::IpAddr;
use std::sync::Arc;

use serde::de::DeserializeOwned;
use serde_json::{Value, json};

use crate::api::neutron::{Direction, Family, Rule};
use crate::features::policy::plan::original_groups::OriginalGroups;
use crate::features::policy::plan::{Environment, Snapshot};
use crate::testing::id;

const NAMESPACES: [&str; 3] = ["x", "y", "z"];
pub const PORTS: [u16; 4] = [80, 81, 82, 443];
pub const PROTOCOLS: [&str; 5] = ["TCP", "TCP", "TCP", "UDP", "SCTP"];
pub const EXTERNAL_ADDRESSES: [&str; 4] = ["10.0.0.77", "198.51.100.7", "fd00::77", "2001:db8::7"];
pub const NODES: [(&str, [&str; 2]); 2] =
    [("node1", ["10.0.0.200", "fd00::200"]), ("node2", ["10.0.0.202", "fd00::202"])];
/// The id of the only group in `pod_security_groups`.
pub const ORIGINAL_GROUP: &str = "usual";
pub const FORWARDING_ADDRESSES: [&str; 2] = ["10.0.0.201", "fd00::201"];
/// The ranges for an `ipBlock`, each with the exceptions that it may have.
const BLOCKS: [(&str, &[&str]); 7] = [
    ("0.0.0.0/0", &["10.0.0.0/30", "10.0.0.4/31", "10.96.0.0/16", "198.51.100.0/24"]),
    ("10.0.0.0/8", &["10.0.0.0/24", "10.0.0.2/31", "10.96.0.1/32"]),
    ("10.0.0.0/29", &["10.0.0.1/32", "10.0.0.4/30", "10.0.0.5/32"]),
    ("10.96.0.0/16", &["10.96.0.2/32"]),
    ("198.51.100.0/24", &["198.51.100.0/29"]),
    ("::/0", &["8000::/1", "2000::/3"]),
    ("fd00::/118", &["fd00::2/127", "fd00::4/126"]),
];

/// A seeded random number generator, with the SplitMix64 algorithm.
pub struct Rng(pub u64);

impl Rng {
    pub fn below(&mut self, bound: usize) -> usize {
        self.0 = self.0.wrapping_add(0x9e37_79b9_7f4a_7c15);
        let mixed = (self.0 ^ (self.0 >> 30)).wrapping_mul(0xbf58_476d_1ce4_e5b9);
        let mixed = (mixed ^ (mixed >> 27)).wrapping_mul(0x94d0_49bb_1331_11eb);
        ((mixed ^ (mixed >> 31)) % bound as u64) as usize
    }

    pub fn one_in(&mut self, count: usize) -> bool {
        self.below(count) == 0
    }

    pub fn pick<T: Copy>(&mut self, all: &[T]) -> T {
        all[self.below(all.len())]
    }

    fn up_to(&mut self, most: usize, mut make: impl FnMut(&mut Self) -> Value) -> Value {
        (0..self.below(most + 1)).map(|_| make(self)).collect()
    }

    fn labels(&mut self) -> Value {
        let values = ["app", "tier"].map(|key| (key, self.pick(&["a", "b", ""])));
        Value::from_iter(values.into_iter().filter(|(_, value)| !value.is_empty()))
    }

    fn selector(&mut self) -> Value {
        let expression = |rng: &mut Self| {
            let operator = rng.pick(&["In", "NotIn", "Exists", "DoesNotExist"]);
            let values = operator.ends_with("In").then(|| rng.pick(&[&["a"][..], &["b"], &["a", "b"]]));
            json!({"key": rng.pick(&["app", "tier"]), "operator": operator, "values": values})
        };
        match self.below(6) {
            0 | 1 => json!({}),
            2 | 3 => json!({"matchLabels": self.labels()}),
            4 => json!({"matchExpressions": self.up_to(2, expression)}),
            _ => json!({"matchLabels": self.labels(), "matchExpressions": [expression(self)]}),
        }
    }

    fn peer(&mut self) -> Value {
        match self.below(5) {
            0 => json!({"podSelector": self.selector()}),
            1 => json!({"namespaceSelector": self.selector()}),
            2 => json!({"namespaceSelector": self.selector(), "podSelector": self.selector()}),
            _ => {
                let (cidr, exceptions) = self.pick(&BLOCKS);
                json!({"ipBlock": {"cidr": cidr, "except": self.up_to(2, |rng| rng.pick(exceptions).into())}})
            }
        }
    }

    fn port(&mut self) -> Value {
        let protocol = Some(self.pick(&PROTOCOLS)).filter(|_| !self.one_in(4));
        match self.below(6) {
            0 => json!({"protocol": protocol}),
            1 => json!({"protocol": protocol, "port": self.pick(&[1, 80, 81]), "endPort": self.pick(&[81, 82, 65535])}),
            2 | 3 => json!({"protocol": protocol, "port": self.pick(&["http", "admin"])}),
            _ => json!({"protocol": protocol, "port": self.pick(&PORTS)}),
        }
    }

    fn policy_spec(&mut self) -> Value {
        let mut rules = |peers: &str| {
            self.up_to(2, |rng| json!({peers: rng.up_to(2, Self::peer), "ports": rng.up_to(2, Self::port)}))
        };
        let ingress = rules("from");
        let egress = rules("to");
        let types = self.pick(&[&[][..], &["Ingress"], &["Egress"], &["Ingress", "Egress"]]);
        json!({"podSelector": self.selector(), "policyTypes": types, "ingress": ingress, "egress": egress})
    }
}

#[derive(Clone, Debug, Default)]
pub struct TestCluster {
    pub namespaces: Vec<Value>,
    pub pods: Vec<Value>,
    pub services: Vec<Value>,
    pub policies: Vec<Value>,
    made: usize,
}

pub fn read<T: DeserializeOwned>(objects: &[Value]) -> Vec<T> {
    objects.iter().map(|object| T::deserialize(object).unwrap()).collect()
}

pub fn address(text: &str) -> IpAddr {
    text.parse().unwrap()
}

pub fn any_address(direction: Direction) -> Vec<Rule> {
    Family::BOTH.map(|family| Rule::any(direction, family)).into()
}

pub fn environment() -> Environment {
    let allow_all = [Direction::Ingress, Direction::Egress].map(any_address).concat();
    Environment {
        families: Family::BOTH.into(),
        nodes: NODES.map(|(name, own)| (name.into(), own.map(|it| address(it).into()).into())).into(),
        original_groups: OriginalGroups {
            configured: vec![id(ORIGINAL_GROUP)],
            rules: [(id(ORIGINAL_GROUP), Some(allow_all))].into(),
        },
        forwarding_addresses: FORWARDING_ADDRESSES.map(|it| address(it).into()).into(),
        cluster_ips: ["10.96.0.0/17", "fd00:96::/112"].map(|it| it.parse().unwrap()).into(),
        nodes_without_hooks: NODES.map(|(name, _)| name.into()).into(),
        ..Environment::default()
    }
}

impl TestCluster {
    pub fn empty() -> Self {
        Self { namespaces: NAMESPACES.map(|name| json!({"metadata": {"name": name}})).into(), ..Self::default() }
    }

    pub fn random(rng: &mut Rng) -> Self {
        let mut cluster = Self::empty();
        cluster.namespaces.iter_mut().for_each(|it| it["metadata"]["labels"] = rng.labels());
        (0..3 + rng.below(4)).for_each(|_| cluster.add_random_pod(rng));
        (0..rng.below(4)).for_each(|_| cluster.add_random_service(rng));
        (0..1 + rng.below(5)).for_each(|_| cluster.add_policy(rng.pick(&NAMESPACES), rng.policy_spec()));
        cluster
    }

    fn metadata(&mut self, namespace: &str) -> Value {
        self.made += 1;
        json!({"namespace": namespace, "name": format!("n{}", self.made), "uid": format!("u{}", self.made), "generation": 1})
    }

    pub fn add_policy(&mut self, namespace: &str, spec: Value) {
        let metadata = self.metadata(namespace);
        self.policies.push(json!({"metadata": metadata, "spec": spec}));
    }

    pub fn add_pod(&mut self, namespace: &str, labels: Value, ports: Value) {
        let mut metadata = self.metadata(namespace);
        metadata["labels"] = labels;
        let addresses = json!([{"ip": format!("10.0.0.{}", self.made)}, {"ip": format!("fd00::{}", self.made)}]);
        let spec = json!({"nodeName": NODES[self.pods.len() % 2].0, "containers": [{"name": "main", "ports": ports}]});
        self.pods.push(json!({"metadata": metadata, "spec": spec, "status": {"podIPs": addresses}}));
    }

    pub fn add_service(&mut self, namespace: &str, selector: Value, port: Value) {
        let metadata = self.metadata(namespace);
        let number = self.services.len() + 1;
        let cluster_ips = [format!("10.96.0.{number}"), format!("fd00:96::{number}")];
        let spec = json!({"type": "ClusterIP", "clusterIPs": cluster_ips, "selector": selector, "ports": [port]});
        self.services.push(json!({"metadata": metadata, "spec": spec}));
    }

    fn add_random_pod(&mut self, rng: &mut Rng) {
        let port = |rng: &mut Rng| {
            let name = rng.pick(&["http", "admin"]);
            json!({"name": name, "protocol": rng.pick(&PROTOCOLS), "containerPort": rng.pick(&PORTS)})
        };
        self.add_pod(rng.pick(&NAMESPACES), rng.labels(), rng.up_to(3, port));
    }

    fn add_random_service(&mut self, rng: &mut Rng) {
        let target = if rng.one_in(3) { json!("http") } else { json!(rng.pick(&PORTS)) };
        let port = json!({"protocol": rng.pick(&PROTOCOLS), "port": rng.pick(&PORTS), "targetPort": target});
        self.add_service(rng.pick(&NAMESPACES), json!({"app": rng.pick(&["a", "b"])}), port);
    }

    /// Makes one random change, such as a single write to the API server would.
    pub fn change(&mut self, rng: &mut Rng) {
        let pod = rng.below(self.pods.len());
        let policy = rng.below(self.policies.len());
        match rng.below(10) {
            0 => self.add_random_pod(rng),
            1 if self.pods.len() > 2 => drop(self.pods.remove(pod)),
            2 => self.pods[pod]["metadata"]["labels"] = rng.labels(),
            3 => self.namespaces[rng.below(NAMESPACES.len())]["metadata"]["labels"] = rng.labels(),
            4 => self.add_random_service(rng),
            5 => self.add_policy(rng.pick(&NAMESPACES), rng.policy_spec()),
            6 if self.policies.len() > 1 => drop(self.policies.remove(policy)),
            kind => {
                let policy = &mut self.policies[policy];
                let mut spec = rng.policy_spec();
                if kind != 7 {
                    spec["podSelector"] = policy["spec"]["podSelector"].take();
                }
                policy["spec"] = spec;
                policy["metadata"]["generation"] = (policy["metadata"]["generation"].as_i64().unwrap() + 1).into();
            }
        }
    }

    pub fn snapshot(&self) -> Snapshot {
        fn shared<T: DeserializeOwned>(objects: &[Value]) -> Vec<Arc<T>> {
            read(objects).into_iter().map(Arc::new).collect()
        }
        Snapshot {
            policies: shared(&self.policies),
            namespaces: shared(&self.namespaces),
            pods: shared(&self.pods),
            services: shared(&self.services),
            ..Snapshot::default()
        }
    }
}
