//! The checks of `kuryrctl explain` for a Service, from its endpoints to the nodes' tables, and to its load
//! balancer's members and floating IP.

use std::collections::{BTreeMap, BTreeSet};
use std::net::{IpAddr, SocketAddr};

use super::proxy::plan;
use super::proxy::table::describe;
use super::proxy::view::ClusterView;
use crate::api::event::Warning;
use crate::api::findings::Verdict::{Failed, Ok as Passed, Skipped};
use crate::api::findings::{Finding, HealthResponse, Verdict, listed};
use crate::api::kuryr_cluster::{KuryrClusterSpec, LoadBalancerUse};
use crate::api::kuryr_load_balancer::KuryrLoadBalancer;
use crate::api::kuryr_node::KuryrNode;
use crate::api::octavia::LoadBalancerTree;
use crate::api::service::{EndpointSlice, Service, ServicePort};
use crate::shared::load_balancer::plan::endpoints::serving_endpoints;
use crate::shared::load_balancer::plan::explain::{load_balancer_finding, state_finding, working_members};
use crate::shared::plan::explain::{FetchResult, REPAIR, kubectl, missing};

/// The objects that the checks examine.
pub struct ServiceResources<'a> {
    pub service: &'a Service,
    pub warning: Option<&'a Warning>,
    pub slices: Vec<EndpointSlice>,
    pub kuryr_lb: Option<KuryrLoadBalancer>,
    /// They are sorted by name.
    pub nodes: Vec<KuryrNode>,
    pub cluster: KuryrClusterSpec,
    pub api_servers: Vec<IpAddr>,
    /// What the daemons that were asked say of their tables, by node name.
    pub tables: BTreeMap<String, HealthResponse>,
    pub tree: FetchResult<Option<LoadBalancerTree>>,
}

impl ServiceResources<'_> {
    /// Returns one finding for each check. It stops early if a missing object makes the remaining checks pointless.
    pub fn findings(&self) -> Vec<Finding> {
        let service = self.service;
        let key = self.service.key();
        let state = match service.is_proxied() {
            true => format!("{} on {}", service.spec.r#type, listed(&service.spec.cluster_ips)),
            false => "it has no cluster IP, or belongs to another proxy, and so needs no load balancer".into(),
        };
        let mut findings = vec![Passed.on("Service", state).with_command(kubectl("describe", "service", &key))];
        if !service.is_proxied() {
            return findings;
        }
        let ready = BTreeSet::from_iter(
            service.spec.ports.iter().flat_map(|port| self.serving_endpoints(port)).map(|it| it.ip()),
        );
        let endpoints = match ready.is_empty() {
            true => Failed.on("Endpoints", "None is ready. Check the Service's selector, and that its pods are Ready."),
            false => Passed.on("Endpoints", format!("serving: {}", listed(&ready))),
        };
        let selector = format!("kubernetes.io/service-name={}", key.name);
        findings.push(endpoints.with_command(format!("kubectl -n {} get endpointslices -l {selector}", key.namespace)));
        findings.extend(self.forbidden_endpoints_finding(&ready));
        findings.extend(self.table_findings());

        let kuryr_lb = self.kuryr_lb.as_ref().filter(|kuryr_lb| kuryr_lb.is_for(service));
        let Some((kuryr_lb, id)) = kuryr_lb.zip(kuryr_lb.and_then(KuryrLoadBalancer::load_balancer_id)) else {
            let otherwise = "Run `kuryrctl doctor`, and check that [kubernetes] enabled_handlers has service.";
            let usage = self.cluster.load_balancers;
            let is_expected =
                service.needs_load_balancer(usage) || (usage == LoadBalancerUse::None && service.is_load_balancer());
            let without =
                node_proxy_finding("Load balancer", self.nodes.iter()).filter(|_| kuryr_lb.is_none() && !is_expected);
            let lacking =
                || missing("KuryrLoadBalancer", "The Service has no load balancer yet", self.warning, otherwise);
            findings.push(without.unwrap_or_else(lacking));
            return findings;
        };
        let finding =
            match (&kuryr_lb.status.settled, self.warning.filter(|it| it.is_ours && kuryr_lb.may_wait_for(it))) {
                (Some(_), _) => Passed.on("KuryrLoadBalancer", "up to date"),
                (None, Some(warning)) => {
                    Failed.on("KuryrLoadBalancer", format!("It is not up to date. {}", warning.message))
                }
                (None, None) => Verdict::Warning.on("KuryrLoadBalancer", "a change is under way"),
            };
        findings.push(finding.with_command(kubectl("get", "kuryrloadbalancer", &key)));
        findings.extend(kuryr_lb.status.notices.iter().map(|notice| Verdict::Warning.on("Notice", notice)));
        findings.push(load_balancer_finding(id, &self.tree));
        if let Ok(Some(tree)) = &self.tree {
            findings.extend(service.spec.ports.iter().flat_map(|port| self.port_findings(port, tree, kuryr_lb)));
        }
        let floating = kuryr_lb.status.public_ip.as_ref();
        findings.extend(floating.map(|it| {
            let finding = match kuryr_lb.status.is_detached {
                true => Verdict::Warning.on("Floating IP", format!("{} is detached. The notice says why.", it.ip_addr)),
                false if kuryr_lb.status.is_shared => {
                    Passed.on("Floating IP", format!("{}, on the load balancer of another Service", it.ip_addr))
                }
                false => Passed.on("Floating IP", it.ip_addr),
            };
            finding.with_command(format!("openstack floating ip show {}", it.ip_id))
        }));
        findings
    }

    fn view_of(&self, node: &KuryrNode) -> ClusterView {
        ClusterView::new(node, &Vec::from_iter(&self.nodes), self.cluster.clone(), self.api_servers.clone())
    }

    fn forbidden_endpoints_finding(&self, serving: &BTreeSet<IpAddr>) -> Option<Finding> {
        let view = self.view_of(self.nodes.first()?);
        let forbidden = listed(serving.iter().filter(|address| !view.may_call(self.service, **address)));
        let detail = format!(
            "No node sends calls to {forbidden}. An endpoint may be on a node's address only if its namespace has a \
             host-network pod on that node, or is kube-system."
        );
        (!forbidden.is_empty()).then(|| Failed.on("Endpoints", detail))
    }

    /// Compares each node's table with what the same planner makes of the objects that we have read. Nodes with the
    /// same result share a finding.
    fn table_findings(&self) -> Vec<Finding> {
        let slices = Vec::from_iter(&self.slices);
        let mut results = BTreeMap::<_, Vec<_>>::new();
        for node in &self.nodes {
            let expected = || {
                let view = self.view_of(node);
                describe(
                    plan(self.service, &slices, self.kuryr_lb.as_ref(), &view)
                        .frontends
                        .into_iter()
                        .map(|(key, it)| (key, it.backends)),
                )
            };
            let result =
                match (self.tables.get(node.name()), node.status.services.as_ref().and_then(|it| it.error.as_ref())) {
                    (_, Some(error)) => (Verdict::Warning, error.clone()),
                    (None, _) => continue,
                    // The end of a very long answer is cut off.
                    (Some(HealthResponse::Healthy(table)), _) => match expected() {
                        expected if expected == *table || (table.len() > 1000 && expected.starts_with(table)) => {
                            (Passed, table.clone())
                        }
                        expected => (
                            Failed,
                            format!(
                                "It has {table}, and should have {expected}. If that stays so, see the daemon's log."
                            ),
                        ),
                    },
                    (Some(HealthResponse::Unhealthy(error)), _) => (Failed, error.clone()),
                    (Some(HealthResponse::Down), _) => {
                        (Failed, "kuryr-daemon does not run, so the table is not updated. Start it.".into())
                    }
                    (Some(HealthResponse::Unknown(why)), _) => (Skipped, why.clone()),
                };
            results.entry(result).or_default().push(node.name());
        }
        results
            .into_iter()
            .map(|((verdict, detail), nodes)| verdict.on(format!("Table on {}", listed(nodes)), detail))
            .collect()
    }

    fn serving_endpoints(&self, port: &ServicePort) -> BTreeSet<SocketAddr> {
        let of_family = |address: &IpAddr| serving_endpoints(self.slices.iter(), port, *address).into_keys();
        self.service.spec.cluster_ips.iter().flat_map(of_family).collect()
    }

    fn port_findings(&self, port: &ServicePort, tree: &LoadBalancerTree, kuryr_lb: &KuryrLoadBalancer) -> Vec<Finding> {
        let [listener_subject, members_subject] =
            ["Listener", "Members"].map(|it| format!("{it} {}/{}", port.port, port.protocol));
        let listener =
            tree.listeners.iter().find(|it| it.protocol_port == port.port && it.transport() == port.protocol);
        let Some((listener, pool)) = listener.zip(listener.and_then(|it| tree.pool_of(it))) else {
            return vec![Failed.on(listener_subject, format!("It is missing, or has no pool. {REPAIR}"))];
        };
        let state = if pool.state.has_failed() || !pool.state.admin_state_up { &pool.state } else { &listener.state };
        let first = state_finding(&listener_subject, state, format!("{}, with the pool {}", listener.id, pool.id));
        let working = working_members(pool);
        let is_relayed = |target: &SocketAddr| {
            kuryr_lb.spec.relays.iter().any(|it| it.to == *target && working.contains(&it.member))
        };
        let has_family =
            |target: &SocketAddr| tree.load_balancer.addresses().any(|vip| vip.is_ipv4() == target.is_ipv4());
        // Each node's table has been compared with the endpoints already.
        let has_nodes = kuryr_lb.own_members().any(|it| it.is_node() && working.contains(&(it.ip, it.port).into()));
        let lacking = self
            .serving_endpoints(port)
            .into_iter()
            .filter(|it| !has_nodes && has_family(it) && !working.contains(it) && !is_relayed(it));
        let members = match listed(lacking) {
            none if none.is_empty() && working.is_empty() => Skipped.on(members_subject, "none"),
            _ if has_nodes => Passed.on(members_subject, format!("the nodes at {}", listed(&working))),
            none if none.is_empty() => Passed.on(members_subject, listed(&working)),
            some if kuryr_lb.status.settled.is_some() && !kuryr_lb.status.notices.is_empty() => {
                Failed.on(members_subject, format!("No working member leads to {some}. A notice may say why. {REPAIR}"))
            }
            some => Failed.on(members_subject, format!("No working member leads to {some}. {REPAIR}")),
        };
        vec![
            first.with_command(format!("openstack loadbalancer listener show {}", listener.id)),
            members.with_command(format!("openstack loadbalancer member list {}", pool.id)),
        ]
    }
}

/// Reports whether every node serves Services by itself or with kube-proxy, for those that have no load balancer.
/// Returns `None` if no node does.
pub fn node_proxy_finding<'a>(subject: &str, reports: impl Iterator<Item = &'a KuryrNode>) -> Option<Finding> {
    let (with, without): (Vec<_>, Vec<_>) = reports.partition(|report| report.serves_services());
    let lacking = listed(without.iter().map(|report| report.name()));
    let servers = if with.iter().any(|node| node.serves_cluster_ips()) { "the nodes" } else { "kube-proxy" };
    (!with.is_empty()).then(|| match without.is_empty() {
        true => Verdict::Ok.on(subject, format!("left to {servers}")),
        false => Failed.on(
            subject,
            format!("Services are left to {servers}, but are not served on {lacking}. Run `kuryrctl doctor` there."),
        ),
    })
}
