//! Resolves the arguments of `kuryrctl policy check` to the connections that they stand for.

use std::fmt;
use std::net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr};
use std::str::FromStr;

use k8s_openapi::api::core::v1::Pod;

use crate::api::ObjectKey;
use crate::api::kuryr_node::{KuryrNode, NodeInterfaceSubnet};
use crate::api::service::{EndpointSlice, Protocol, Service};
use crate::clients::kubernetes::{Cluster, Error};
use crate::features::policy::plan::evaluator::{Connection, Endpoint, node_of};

#[derive(Clone, Debug, PartialEq)]
pub enum Name {
    Pod(ObjectKey),
    Service(ObjectKey),
    Address(IpAddr),
    Node,
    Hidden,
}

impl FromStr for Name {
    type Err = &'static str;

    fn from_str(text: &str) -> Result<Self, Self::Err> {
        let key = |namespace: &str, name: &str| ObjectKey { namespace: namespace.into(), name: name.into() };
        match Vec::from_iter(text.split('/'))[..] {
            ["node"] => Some(Self::Node),
            ["hidden"] => Some(Self::Hidden),
            [address] => address.parse().ok().map(Self::Address),
            ref parts if parts.iter().any(|part| part.is_empty()) => None,
            ["pod", namespace, name] | [namespace, name] => Some(Self::Pod(key(namespace, name))),
            ["service" | "svc", namespace, name] => Some(Self::Service(key(namespace, name))),
            _ => None,
        }
        .ok_or("write NAMESPACE/POD or an address; for FROM also `node` or `hidden`, and for TO service/NAMESPACE/NAME")
    }
}

impl fmt::Display for Name {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Pod(key) => key.fmt(f),
            Self::Service(key) => write!(f, "service/{key}"),
            Self::Address(address) => address.fmt(f),
            Self::Node => f.write_str("node"),
            Self::Hidden => f.write_str("hidden"),
        }
    }
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Port(u16, Protocol);

impl FromStr for Port {
    type Err = &'static str;

    fn from_str(text: &str) -> Result<Self, Self::Err> {
        let (number, protocol) = text.split_once('/').unwrap_or((text, "tcp"));
        let protocol = serde_json::from_value(protocol.to_ascii_uppercase().into()).ok();
        let port = number.parse().ok().filter(|number| *number > 0).zip(protocol);
        port.map(|(number, protocol)| Self(number, protocol))
            .ok_or("write it like 80, 53/udp or 9/sctp, from 1 to 65535")
    }
}

impl fmt::Display for Port {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}/{}", self.0, self.1.lower_case())
    }
}

/// The Kubernetes objects that a [`Name`] can refer to.
#[derive(Default)]
pub struct Resolver {
    pods: Vec<Pod>,
    services: Vec<Service>,
    slices: Vec<EndpointSlice>,
    nodes: Vec<KuryrNode>,
}

fn addresses(pod: &Pod) -> impl Iterator<Item = IpAddr> {
    pod.status.iter().flat_map(|status| status.pod_ips.iter().flatten()).filter_map(|it| it.ip.parse().ok())
}

fn is_on_host(pod: &Pod) -> bool {
    pod.spec.as_ref().is_some_and(|spec| spec.host_network == Some(true))
}

fn subnets(node: &KuryrNode) -> impl Iterator<Item = &NodeInterfaceSubnet> {
    node.spec.node_interface.iter().flat_map(|node_interface| &node_interface.subnets)
}

impl Resolver {
    pub async fn fetch(cluster: &Cluster, names: impl Iterator<Item = &Name>) -> Result<Self, Error> {
        let mut resolver = Self::default();
        for name in names {
            match name {
                Name::Pod(key) => resolver.pods.extend(cluster.get(key).await?),
                Name::Service(_) | Name::Address(_) => {
                    let (pods, services, slices, nodes) =
                        tokio::try_join!(cluster.list(), cluster.list(), cluster.list(), cluster.list())?;
                    return Ok(Self { pods, services, slices, nodes });
                }
                Name::Node | Name::Hidden => {}
            }
        }
        if resolver.pods.iter().any(is_on_host) {
            resolver.nodes = cluster.list().await?;
        }
        Ok(resolver)
    }

    /// Returns the connections from `from` to `to`, each with a label for its destination. A Service gives one
    /// connection for each backend.
    pub fn connections(
        &self,
        from: &Name,
        to: &Name,
        port: &Port,
        ipv6: bool,
    ) -> Result<Vec<(String, Connection<'_>)>, String> {
        let caller = self.addresses(from)?;
        let callee = self.addresses(to)?;
        let has = |addresses: &[IpAddr], v6| addresses.is_empty() || addresses.iter().any(|it| it.is_ipv6() == v6);
        let is_v6 = [ipv6, !ipv6].into_iter().find(|v6| has(&caller, *v6) && has(&callee, *v6));
        let is_v6 = is_v6.ok_or_else(|| format!("{from} and {to} have no address family in common"))?;
        let of_family = |addresses: &[IpAddr]| addresses.iter().copied().find(|it| it.is_ipv6() == is_v6);
        let from = match from {
            Name::Pod(key) => self.caller(self.pod(key)?, of_family(&caller))?,
            Name::Address(address) => self.node_at(*address).unwrap_or_else(|| self.at(*address)),
            Name::Node => Endpoint::OwnNode,
            Name::Hidden => {
                Endpoint::Hidden(if is_v6 { Ipv6Addr::UNSPECIFIED.into() } else { Ipv4Addr::UNSPECIFIED.into() })
            }
            Name::Service(_) => return Err(format!("{from} makes no calls. Name one of its pods as FROM.")),
        };
        let connection = |to, number| Connection {
            from,
            to,
            protocol: port.1.name(),
            port: number,
            is_untranslated: false,
            seen_as: None,
        };
        let to_backend =
            |backend: SocketAddr| (self.backend_label(to, backend), connection(self.at(backend.ip()), backend.port()));
        // The node sends a pod's call to a NodePort or a `hostPort` straight to the pod behind it.
        let called_node = match (from, to) {
            (Endpoint::Pod(..), Name::Address(address)) => self.node_listing(*address).zip(Some(*address)),
            _ => None,
        };
        if let Some((node, address)) = called_node
            && let Some(mapped) =
                node.pod_ports().find(|it| it.address == (address, port.0).into() && it.protocol == port.1)
        {
            return Ok(vec![to_backend(mapped.via)]);
        }
        let behind_node_port = called_node.and_then(|_| self.with_node_port(port));
        let is_meant = |service: &&Service| match to {
            Name::Address(address) => {
                // Several Services may share a floating IP.
                let has_port = service.spec.ports.iter().any(|it| Port(it.port, it.protocol) == *port);
                // A node does not translate a pod's call to an address with `ipMode: Proxy`.
                let is_public = match from {
                    Endpoint::Pod(..) => service.load_balancer_ips.contains(address),
                    _ => service.published.contains(&address.to_string()),
                };
                service.spec.cluster_ips.contains(address) || (is_public && has_port)
            }
            _ => *to == Name::Service(service.key()),
        };
        if let Some((service, port)) = behind_node_port.or_else(|| Some((self.services.iter().find(is_meant)?, *port)))
        {
            let is_untranslated = !service.spec.cluster_ips.is_empty() && !self.is_translated(from, port.1);
            let seen_as = self.behind_kube_proxy(from, is_v6).filter(|_| is_untranslated);
            let via_service = |(label, call)| (label, Connection { is_untranslated, seen_as, ..call });
            return Ok(self.backends(service, &port, is_v6)?.into_iter().map(to_backend).map(via_service).collect());
        }
        let end = match (to, of_family(&callee)) {
            (Name::Pod(key), address) if !is_on_host(self.pod(key)?) => Endpoint::Pod(self.pod(key)?, address),
            (_, Some(address)) => self.at(address),
            _ => return Err(format!("{to} has no address to call. Give a pod, a Service or an address as TO.")),
        };
        Ok(vec![(to.to_string(), connection(end, port.0))])
    }

    /// Names both what was called and the backend behind it.
    fn backend_label(&self, to: &Name, backend: SocketAddr) -> String {
        let name = match self.at(backend.ip()) {
            Endpoint::Pod(pod, _) => ObjectKey::of(&pod.metadata).name,
            _ => backend.ip().to_string(),
        };
        format!("{to}({name}:{})", backend.port())
    }

    fn node_listing(&self, address: IpAddr) -> Option<&KuryrNode> {
        self.nodes.iter().find(|node| node.spec.host.as_ref().is_some_and(|host| host.addresses.contains(&address)))
    }

    /// Returns the Service that has this NodePort, and the port of the Service that it stands for.
    fn with_node_port(&self, &Port(number, protocol): &Port) -> Option<(&Service, Port)> {
        self.services.iter().find_map(|service| {
            let own = service.spec.ports.iter().find(|it| it.node_port == Some(number) && it.protocol == protocol)?;
            Some((service, Port(own.port, protocol)))
        })
    }

    fn pod(&self, key: &ObjectKey) -> Result<&Pod, String> {
        let found = self.pods.iter().find(|pod| ObjectKey::of(&pod.metadata) == *key);
        found.ok_or_else(|| format!("There is no pod {key}. `kubectl get pods -A` lists them."))
    }

    fn addresses(&self, name: &Name) -> Result<Vec<IpAddr>, String> {
        match name {
            Name::Pod(key) => Ok(addresses(self.pod(key)?).collect()),
            Name::Service(key) => {
                (self.services.iter().find(|it| it.key() == *key).map(|it| it.spec.cluster_ips.clone()))
                    .ok_or_else(|| format!("There is no Service {key}. `kubectl get services -A` lists them."))
            }
            Name::Address(address) => Ok(vec![*address]),
            Name::Node | Name::Hidden => Ok(Vec::new()),
        }
    }

    /// Returns the source of a pod's calls. A host-network pod sends from the node's own port, if the node has one.
    fn caller<'a>(&self, pod: &'a Pod, address: Option<IpAddr>) -> Result<Endpoint<'a>, String> {
        if !is_on_host(pod) {
            return Ok(Endpoint::Pod(pod, address));
        }
        let (node, address) = node_of(pod).zip(address).ok_or_else(|| {
            format!("Pod {} has not started. Give its node's address as FROM.", ObjectKey::of(&pod.metadata))
        })?;
        let node_interface = self.kuryr_node_of(pod).and_then(|it| it.spec.node_interface.as_ref());
        Ok(Endpoint::Node(
            node,
            node_interface.and_then(|it| it.subnet_for(address)).map_or(address, |subnet| subnet.address),
        ))
    }

    fn kuryr_node_of(&self, pod: &Pod) -> Option<&KuryrNode> {
        self.nodes.iter().find(|node| Some(node.name()) == node_of(pod))
    }

    /// Whether the socket hooks send the caller's connections to a Service straight to a backend.
    fn is_translated(&self, from: Endpoint<'_>, protocol: Protocol) -> bool {
        let Endpoint::Pod(pod, _) = from else { return false };
        let reduced = serde_json::from_value::<crate::api::pod::Pod>(serde_json::json!(pod));
        self.kuryr_node_of(pod).is_some_and(KuryrNode::serves_cluster_ips)
            && reduced.is_ok_and(|pod| !pod.spec.bypasses_hooks(protocol))
    }

    /// Returns the source that a Service's backends see, if kube-proxy gets the calling pod's untranslated calls.
    fn behind_kube_proxy(&self, from: Endpoint<'_>, is_v6: bool) -> Option<Endpoint<'static>> {
        let Endpoint::Pod(pod, _) = from else { return None };
        let node = self.kuryr_node_of(pod).filter(|node| node.uses_kube_proxy())?;
        let subnet = subnets(node).find(|subnet| subnet.address.is_ipv6() == is_v6)?;
        Some(Endpoint::Hidden(subnet.forwarding_address))
    }

    fn node_at(&self, address: IpAddr) -> Option<Endpoint<'_>> {
        self.nodes.iter().find_map(|node| {
            let subnet = subnets(node).find(|it| [it.address, it.forwarding_address].contains(&address))?;
            Some(if subnet.address == address {
                Endpoint::Node(node.name(), address)
            } else {
                Endpoint::Hidden(address)
            })
        })
    }

    fn at(&self, address: IpAddr) -> Endpoint<'_> {
        // A finished pod still shows its address, which another pod may have by now.
        let is_finished =
            |pod: &Pod| matches!(pod.status.as_ref().and_then(|it| it.phase.as_deref()), Some("Succeeded" | "Failed"));
        let pod = self
            .pods
            .iter()
            .find(|pod| !is_on_host(pod) && !is_finished(pod) && addresses(pod).any(|it| it == address));
        pod.map_or(Endpoint::Address(address), |pod| Endpoint::Pod(pod, Some(address)))
    }

    fn backends(&self, service: &Service, port: &Port, is_v6: bool) -> Result<Vec<SocketAddr>, String> {
        let key = service.key().to_string();
        let own = service.spec.ports.iter().find(|it| Port(it.port, it.protocol) == *port);
        let own = own.ok_or_else(|| format!("Service {key} has no port {port}. See `kubectl get service`."))?;
        let slices = self.slices.iter().filter(|slice| slice.service == key);
        let all =
            slices.flat_map(|slice| slice.endpoints.iter().filter_map(|it| Some((it.address, slice.number_of(own)?))));
        let backends: Vec<_> = all.map(SocketAddr::from).filter(|backend| backend.is_ipv6() == is_v6).collect();
        if backends.is_empty() {
            return Err(format!("Service {key} has no backend on {port}, so no policy decides. See its selector."));
        }
        Ok(backends)
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;
    use serde_json::json;

    use super::*;
    use crate::features::policy::plan::evaluator::Evaluator;
    use crate::testing::{from, seeded};

    #[test]
    fn a_call_is_evaluated_by_the_address_that_the_backend_sees() {
        let pod = |name: &str, node: &str, address: &str| {
            json!({
                "metadata": {"namespace": "shop", "name": name, "uid": name, "labels": {"app": name}},
                "spec": {"nodeName": node, "containers": [], "hostNetwork": name.starts_with("host")},
                "status": {"podIPs": [{"ip": address}]},
            })
        };
        let service = json!({"namespace": "shop", "name": "db", "labels": {"kubernetes.io/service-name": "db"}});
        let peers = json!([{"podSelector": {"matchLabels": {"app": "web"}}}]);
        let policies = [from(json!({"metadata": {"namespace": "shop"}, "spec": {"ingress": [{"from": peers}]}}))];
        let allows = |kube_proxy: bool, caller: &str, callee: &str| {
            let subnet = json!({"cidr": "10.0.0.0/24", "address": "10.0.0.8", "forwardingAddress": "10.0.0.9"});
            let node_interface = json!({
                "port": "p", "mac": "fa:16:3e:00:00:01", "bridge": "br-int", "subnets": [subnet], "serviceRanges": [],
                "kubeProxy": kube_proxy,
            });
            let resolver = Resolver {
                pods: from(json!([
                    pod("db", "node1", "10.0.0.1"),
                    pod("web", "node2", "10.0.0.2"),
                    pod("host1", "node1", "192.0.2.1"),
                    pod("host2", "node2", "192.0.2.2"),
                ])),
                services: from(
                    json!([{"metadata": service, "spec": {"clusterIPs": ["10.96.0.1"], "ports": [{"port": 80}]}}]),
                ),
                slices: from(
                    json!([{"metadata": service, "ports": [{"port": 80}], "endpoints": [{"addresses": ["10.0.0.1"]}]}]),
                ),
                nodes: from(json!([{"metadata": {"name": "node2"}, "spec": {"uplink": node_interface}}])),
            };
            let found =
                resolver.connections(&caller.parse().unwrap(), &callee.parse().unwrap(), &"80".parse().unwrap(), false);
            Evaluator { policies: &policies, namespaces: &[] }.evaluate(&found.unwrap()[0].1).allows()
        };
        assert!(allows(false, "shop/web", "service/shop/db") && allows(true, "shop/web", "shop/db"));
        assert!(!allows(true, "shop/web", "service/shop/db") && !allows(true, "shop/web", "10.96.0.1"));
        let nodes = ["node", "shop/host1", "shop/host2", "10.0.0.8"];
        assert_eq!(nodes.map(|caller| allows(false, caller, "shop/db")), [true, true, false, false]);
    }

    #[test]
    fn a_pod_needs_an_egress_rule_to_call_itself_only_if_the_call_is_not_translated() {
        let policies = [from(json!({"metadata": {"namespace": "shop"}, "spec": {"policyTypes": ["Egress"]}}))];
        let allowed_ports = |has_hooks: bool, container: &str| {
            let web = json!({"namespace": "shop", "name": "web", "labels": {"kubernetes.io/service-name": "web"}});
            let spec = json!({"nodeName": "node1", "containers": [{"name": container}]});
            let ports = ["TCP", "UDP", "SCTP"].map(|it| json!({"name": it, "port": 80, "protocol": it}));
            let resolver = Resolver {
                pods: from(json!([{"metadata": web, "spec": spec, "status": {"podIPs": [{"ip": "10.0.0.1"}]}}])),
                services: from(json!([{"metadata": web, "spec": {"clusterIPs": ["10.96.0.1"], "ports": ports}}])),
                slices: from(json!([{"metadata": web, "ports": ports, "endpoints": [{"addresses": ["10.0.0.1"]}]}])),
                nodes: from(
                    json!([{"metadata": {"name": "node1"}, "status": {"services": {"clusterIPs": has_hooks}}}]),
                ),
            };
            let (pod, service) = ("shop/web".parse().unwrap(), "service/shop/web".parse().unwrap());
            Vec::from_iter(["80/tcp", "80/udp", "80/sctp"].into_iter().filter(|port| {
                let found = resolver.connections(&pod, &service, &port.parse().unwrap(), false).unwrap();
                Evaluator { policies: &policies, namespaces: &[] }.evaluate(&found[0].1).allows()
            }))
        };
        assert_eq!(allowed_ports(true, "web"), ["80/tcp", "80/udp"]);
        assert_eq!(allowed_ports(true, "istio-proxy"), ["80/udp"]);
        assert_eq!(allowed_ports(false, "web"), [""; 0]);
    }

    #[test]
    fn a_cluster_ip_stands_for_its_backends_and_mistakes_are_named() {
        let web = json!({"namespace": "shop", "name": "web", "labels": {"kubernetes.io/service-name": "web"}});
        let endpoints = json!([{"addresses": ["10.0.0.1"]}, {"addresses": ["192.0.2.1"]}]);
        let port = json!({"port": 80, "nodePort": 30080});
        let mapped = json!({"protocol": "TCP", "address": "192.0.2.11:8888", "via": "10.0.0.1:81"});
        let host = json!({"addresses": ["192.0.2.11"], "ports": [mapped]});
        let floating = json!({"loadBalancer": {"ingress": [{"ip": "203.0.113.9"}]}});
        let resolver = Resolver {
            pods: from(json!([{"metadata": web, "status": {"podIPs": [{"ip": "10.0.0.1"}]}}])),
            services: from(
                json!([{"metadata": web, "spec": {"clusterIPs": ["10.96.0.1"], "ports": [port]}, "status": floating}]),
            ),
            nodes: from(json!([{"metadata": {"name": "node1"}, "spec": {"host": host}}])),
            slices: from(json!([{"metadata": web, "ports": [{"port": 8080}], "endpoints": endpoints}])),
        };
        let ask = |from: &str, to: &str, port: &str| {
            let found =
                resolver.connections(&from.parse().unwrap(), &to.parse().unwrap(), &port.parse().unwrap(), false);
            found
                .map(|found| Vec::from_iter(found.into_iter().map(|(label, _)| label)).join(" "))
                .unwrap_or_else(|it| it)
        };
        assert_eq!(ask("node", "10.96.0.1", "80"), "10.96.0.1(web:8080) 10.96.0.1(192.0.2.1:8080)");
        assert!(ask("203.0.113.1", "203.0.113.9", "80").starts_with("203.0.113.9(web:8080)"));
        assert_eq!(ask("shop/web", "192.0.2.11", "30080"), "192.0.2.11(web:8080) 192.0.2.11(192.0.2.1:8080)");
        assert_eq!(ask("shop/web", "192.0.2.11", "8888"), "192.0.2.11(web:81)");
        assert_eq!(ask("shop/web", "192.0.2.11", "30080/udp"), "192.0.2.11");
        assert_eq!(ask("203.0.113.1", "192.0.2.11", "30080"), "192.0.2.11");
        assert!(ask("node", "svc/shop/web", "80/udp").contains("has no port 80/udp"));
        assert!(ask("shop/db", "shop/web", "80").contains("no pod shop/db"));
        assert!(ask("::1", "shop/web", "80").contains("no address family in common"));
        assert!(ask("shop/web", "hidden", "80").contains("no address to call"));
    }

    proptest! {
        #![proptest_config(seeded())]

        #[test]
        fn what_is_read_is_written_back_to_the_same(
            name in "(svc/|node|hidden)?[a-z0-9/:.]{0,9}",
            port in "[0-9]{0,6}(/(udp|TCP|x|))?",
        ) {
            if let Ok(read) = name.parse::<Name>() {
                prop_assert_eq!(read.to_string().parse(), Ok(read));
            }
            if let Ok(read) = port.parse::<Port>() {
                prop_assert_eq!(read.to_string().parse(), Ok(read));
            }
        }
    }
}
