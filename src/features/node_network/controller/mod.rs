//! Gives each node a Neutron port on the pod network, in a security group that all nodes share, and describes the port
//! in the node's KuryrNode. `nested` handles the nodes that are VMs, and `pairs` the ports' allowed address pairs.

mod nested;
mod pairs;

use std::collections::{BTreeSet, HashMap};
use std::convert::Infallible;
use std::sync::Arc;
use std::time::Duration;

use crate::api::Object;
use futures::{StreamExt, stream};
use ipnet::IpNet;
use kube::api::Patch;
use serde_json::json;
use tokio::time::{Instant, sleep, timeout};
use tracing::info;

use self::pairs::KnownLimits;
use super::plan::kube_proxy::LoadBalancerCoverage;
use super::plan::pairs::{Pairs, Sources, as_sources};
use super::plan::port::routed_ranges;
use super::plan::{kube_proxy, port as plan};
use crate::api::kuryr_load_balancer::KuryrLoadBalancer;
use crate::api::kuryr_node::{KuryrNode, KuryrNodeSpec, NodeInterface};
use crate::api::mark::{Mark, Owner};
use crate::api::neutron::{
    Collection, NODE_DEVICE_OWNER, NODE_DEVICE_OWNERS, NewPort, Port, PortRange, Rule, SecurityGroup,
    SecurityGroupRule, SecurityGroupWithRules,
};
use crate::api::plug::Driver;
use crate::api::pod_network::{NeutronDefaults, PodNetwork};
use crate::api::{Id, ObjectKey};
use crate::config::ControllerSettings;
use crate::framework::caches::Caches;
use crate::framework::clients::Clients;
use crate::framework::error::ReconcileError;
use crate::framework::resync::Resync;
use crate::runtime::{Backoff, clock};
use crate::shared::context::Context;
use crate::shared::ports::controller::PortBinder;
use crate::shared::ports::controller::error::PortError;
use crate::shared::ports::controller::parent_ports::delete_ports;
use crate::shared::ports::plan::pod_network::{BindingTarget, new_port};
use crate::shared::restore_counter::controller::StoredCounters;
use crate::shared::topology::controller::Topology;

const GROUP_NAME: &str = "kuryr-nodes";
/// Lets a burst of changes be handled in one pass.
const DEBOUNCE: Duration = Duration::from_millis(200);
/// Working out the desired state goes through every pod and Service, so it is given at most a hundredth of the time.
const PAUSE_FACTOR: u32 = 100;
/// The limit keeps the calls for pods from queueing behind the calls for all nodes.
const MAX_CONCURRENT_NODES: usize = 4;

/// The desired state that a pass works towards. While it stays the same, only the periodic resync runs another pass.
#[derive(PartialEq)]
struct DesiredState {
    defaults: Arc<NeutronDefaults>,
    nodes: Vec<Arc<KuryrNode>>,
    /// The nodes whose pods call Services through kube-proxy.
    using_kube_proxy: BTreeSet<String>,
    /// The nodes that pass calls from outside to a pod which should see the client's address.
    keeping_clients: BTreeSet<String>,
    rules: BTreeSet<Rule>,
    node_ports: Vec<PortRange>,
    namespace_ranges: Vec<IpNet>,
    chosen_ranges: Vec<IpNet>,
}

/// What the ports of all nodes have in common.
struct Shared<'a> {
    group: &'a Id,
    desired: &'a DesiredState,
    network: &'a PodNetwork,
    /// The Service ranges.
    ranges: &'a [IpNet],
    /// The desired NodePorts for which the security group has its rule.
    node_ports: &'a [PortRange],
}

pub struct NodeNetwork<'a> {
    settings: &'a ControllerSettings,
    clients: &'a Clients,
    caches: &'a Caches,
    topology: &'a Topology,
    binder: &'a PortBinder<'a>,
    pair_limits: KnownLimits,
}

impl<'a> NodeNetwork<'a> {
    pub fn new(context: &'a Context, binder: &'a PortBinder<'a>) -> Self {
        Self {
            settings: &context.settings,
            clients: &context.clients,
            caches: &context.caches,
            topology: &context.topology,
            binder,
            pair_limits: KnownLimits::default(),
        }
    }

    pub async fn run(&self) -> Infallible {
        let mut changes = stream::select_all([
            self.caches.kuryr_nodes.changes().boxed(),
            self.caches.nodes.changes().boxed(),
            self.caches.kuryr_load_balancers.changes().boxed(),
            self.caches.kuryr_networks.changes().boxed(),
            self.caches.services.changes().boxed(),
        ]);
        if !self.settings.grants.subnets.items.is_empty() || !self.settings.grants.ports.items.is_empty() {
            changes.push(self.caches.kuryr_ports.changes().boxed());
        }
        let mut applied = None;
        let mut resync = Resync::every(self.settings.drift_interval);
        let mut backoff = Backoff::default();
        self.caches.kuryr_load_balancers.wait_until_synced().await;
        self.caches.services.wait_until_synced().await;
        loop {
            let began = Instant::now();
            let mut desired = self.desired_state();
            let pause = DEBOUNCE.max(began.elapsed() * PAUSE_FACTOR);
            // A node keeps its address pairs until the next resync, so that a pod which is replaced costs no call.
            desired.keeping_clients.extend(applied.iter().flat_map(|it: &DesiredState| it.keeping_clients.clone()));
            if applied.as_ref() != Some(&desired) {
                let outcome = match desired.defaults.shared.as_ref().filter(|_| self.settings.services.connect_nodes) {
                    Some(network) => self.connect(&desired, network).await,
                    None => self.disconnect(&desired).await.map(|()| true),
                };
                if let (Err(error), Some(node)) = (&outcome, desired.nodes.first()) {
                    self.emit_event(node, error);
                }
                if !matches!(outcome, Ok(true)) {
                    // A change of a KuryrNode ends the backoff, so that a new node does not wait because another has
                    // failed.
                    let _ =
                        timeout(backoff.next_delay(), self.caches.kuryr_nodes.changes().skip(1).boxed().next()).await;
                    applied = None;
                    continue;
                }
                applied = Some(desired);
                backoff = Backoff::default();
            }
            tokio::select! {
                _ = changes.next() => {}
                () = resync.due() => {}
            }
            if resync.is_due() {
                applied = None;
                resync.restart();
            }
            sleep(pause).await;
        }
    }

    /// Returns the ranges of the namespaces' subnets. This includes networks that were created under another driver or
    /// from another subnet pool, because pods stay on those and must still be probed.
    fn namespace_ranges(&self) -> Vec<IpNet> {
        let mut ranges = self.topology.defaults().namespace_ranges();
        let kuryr_networks = self.caches.kuryr_networks.all();
        let subnets = kuryr_networks.iter().flat_map(|it| &it.status.network).flat_map(|network| &network.subnets);
        let others = subnets.map(|it| it.cidr).filter(|cidr| !ranges.iter().any(|range| range.contains(cidr)));
        ranges.extend(BTreeSet::from_iter(others));
        ranges
    }

    fn desired_state(&self) -> DesiredState {
        let defaults = self.topology.defaults();
        let mut nodes = self.caches.kuryr_nodes.all();
        let is_dead = |node: &KuryrNode| self.caches.node(node.name()).is_some_and(|it| it.is_dead());
        nodes.retain(|node| !node.status.host.neutron_host.is_empty() && !is_dead(node));
        nodes.sort_by(|a, b| a.name().cmp(b.name()));
        let load_balancers = self.caches.kuryr_load_balancers.all();
        let relays = load_balancers.iter().flat_map(|it| &it.spec.relays);
        let using_kube_proxy = self.using_kube_proxy(&nodes, &load_balancers);
        let has_kube_proxy = !using_kube_proxy.is_empty();
        let kuryr_ports = self.caches.kuryr_ports.all();
        let namespace_ranges = self.namespace_ranges();
        let chosen_ranges = routed_ranges(
            kuryr_ports.iter().map(|it| &**it),
            &[defaults.pod_ranges(), namespace_ranges.clone()].concat(),
        );
        // A nested node forwards calls from its own subnet, which need not be the pods'.
        let node_subnets =
            nodes.iter().flat_map(|it| &it.spec.node_interface).flat_map(|it| &it.subnets).map(|it| it.cidr);
        let mut clients = [defaults.pod_ranges(), namespace_ranges.clone(), chosen_ranges.clone()].concat();
        clients.extend(BTreeSet::from_iter(node_subnets));
        let host_ports = nodes.iter().flat_map(|node| node.relayed_ports());
        let services = self.caches.services.all();
        let are_members = self.settings.services.enabled && self.settings.services.balancers.nodes_as_members;
        let node_ports = |network| plan::node_ports(network, services.iter().map(|it| &**it));
        let node_ports = defaults.shared.as_ref().filter(|_| are_members).map(node_ports).unwrap_or_default();
        let clients = IpNet::aggregate(&clients);
        let rules = |network| plan::rules(network, relays, &node_ports, host_ports, &clients, has_kube_proxy);
        let rules = defaults.shared.as_ref().map(rules).unwrap_or_default();
        // A NetworkPolicy can make any Service of type LoadBalancer need its clients' addresses, from one moment to the
        // next.
        let is_for_all = services.iter().any(|it| it.keeps_client_address() || (are_members && it.is_load_balancer()));
        let keeping_clients = nodes.iter().filter(|node| is_for_all || node.pod_ports().next().is_some());
        let keeping_clients = keeping_clients.map(|node| node.name().to_owned()).collect();
        DesiredState {
            defaults,
            nodes,
            using_kube_proxy,
            keeping_clients,
            rules,
            node_ports,
            namespace_ranges,
            chosen_ranges,
        }
    }

    fn using_kube_proxy(
        &self,
        nodes: &[Arc<KuryrNode>],
        load_balancers: &[Arc<KuryrLoadBalancer>],
    ) -> BTreeSet<String> {
        let settings = self.settings;
        // A pod can route to its node only if both are on the same network.
        if settings.pods.per_namespace {
            return BTreeSet::new();
        }
        let coverage = if settings.services.enabled {
            let services = self.caches.services.all();
            let existing = Vec::from_iter(load_balancers.iter().map(|it| &**it));
            LoadBalancerCoverage::of(
                services
                    .iter()
                    .filter(|it| it.needs_load_balancer(settings.services.load_balancer_use()))
                    .map(|it| it.key()),
                &existing,
                clock::now(),
            )
        } else {
            LoadBalancerCoverage::Absent
        };
        let using = nodes.iter().filter(|node| kube_proxy::is_used(settings.services.kube_proxy, coverage, node));
        using.map(|node| node.name().to_owned()).collect()
    }

    fn emit_event(&self, node: &KuryrNode, error: &PortError) {
        if !error.is_stale_read() {
            let message = format!("The node's own port is not as it should be. {error}");
            self.clients.events.warn(node.reference(), error.reason(), message, error.request_id());
        }
    }

    /// Lists only the configured project, because an admin's list would otherwise cover the whole cloud.
    async fn list_in_project<T: Collection>(&self, filters: &[(&str, &str)]) -> Result<Vec<T>, PortError> {
        let defaults = self.topology.defaults();
        let project = defaults.project.as_ref().map(|id| ("project_id", id.as_str()));
        Ok(self.clients.neutron.list(&[project.as_slice(), filters].concat()).await?)
    }

    /// Returns the node ports that have this cluster's mark, each with the name of its node.
    async fn node_ports(&self) -> Result<Vec<(String, Port)>, PortError> {
        let ports = self.list_in_project::<Port>(&NODE_DEVICE_OWNERS.map(|owner| ("device_owner", owner))).await?;
        let with_node = |port: Port| match port.mark()? {
            Mark { cluster, owner: Owner::Node(name) } if cluster == *self.clients.cluster_id => Some((name, port)),
            _ => None,
        };
        Ok(ports.into_iter().filter_map(with_node).collect())
    }

    async fn groups(&self) -> Result<Vec<SecurityGroupWithRules>, PortError> {
        let description = self.clients.mark(Owner::SecurityGroup("nodes".into())).to_string();
        let mut groups = self.list_in_project::<SecurityGroupWithRules>(&[("description", &description)]).await?;
        // Neutron ignores a filter that it does not know. The caller may delete these groups, so they are checked
        // again.
        groups.retain(|group| group.description == description);
        groups.sort_by(|a, b| a.id.cmp(&b.id));
        groups.dedup_by(|a, b| a.id == b.id);
        Ok(groups)
    }

    /// Returns false if a node could not be connected. That node has been given an Event with the error.
    async fn connect(&self, desired: &DesiredState, network: &PodNetwork) -> Result<bool, PortError> {
        let groups = self.groups().await?;
        let group = match groups.first() {
            Some(group) => group.clone(),
            None => self.create_group(network).await?,
        };
        let SecurityGroupWithRules { id: group, rules, tags, .. } = group;
        let (missing, mut outcome) = self.set_rules(&group, &rules, desired).await;
        let node_ports = Vec::from_iter(desired.node_ports.iter().copied().filter(|it| !missing.contains(&it.rule())));
        // Tags take a call of their own, which an earlier pass may not have got to.
        let tagged = self.clients.neutron.tag::<SecurityGroup>(&group, &tags, &self.settings.pods.resource_tags).await;
        outcome = outcome.and(tagged.map_err(Into::into));
        let ports = self.node_ports().await?;
        let mut by_node = HashMap::<&str, Vec<&Port>>::new();
        ports.iter().for_each(|(name, port)| by_node.entry(name).or_default().push(port));
        let ranges = self.service_ranges().await?;
        let admit_everybody =
            !desired.keeping_clients.is_empty() && self.do_pods_admit_everybody(desired, network).await?;
        let connect = async |node: &Arc<KuryrNode>| {
            let any_source = admit_everybody && desired.keeping_clients.contains(node.name());
            let own = by_node.get(node.name()).cloned().unwrap_or_default();
            let connected = match self.binder.driver_of(node.name()) {
                Ok(Driver::NeutronVif) => {
                    self.connect_node(
                        node,
                        own,
                        &Shared { group: &group, desired, network, ranges: &ranges, node_ports: &node_ports },
                        any_source,
                    )
                    .await
                }
                Ok(_) => self.connect_nested_node(node, own, &group).await,
                Err(error) => Err(error),
            };
            connected.inspect_err(|it| self.emit_event(node, it))
        };
        let outcomes: Vec<_> =
            stream::iter(&desired.nodes).map(connect).buffer_unordered(MAX_CONCURRENT_NODES).collect().await;
        let names = BTreeSet::from_iter(desired.nodes.iter().map(|node| node.name()));
        for (name, port) in ports.iter().filter(|(name, _)| !names.contains(name.as_str())) {
            outcome = outcome.and(self.delete_if_lost(name, port).await);
        }
        for duplicate in groups.iter().skip(1).map(|group| &group.id) {
            outcome = outcome.and(self.clients.neutron.delete::<SecurityGroup>(duplicate).await.map_err(Into::into));
        }
        outcome.map(|()| outcomes.iter().all(Result::is_ok))
    }

    /// Pods whose security groups admit only some clients get the others' calls only from the node's own address.
    async fn do_pods_admit_everybody(&self, desired: &DesiredState, network: &PodNetwork) -> Result<bool, PortError> {
        let rules = self.clients.neutron.list_any("security_group_id", &desired.defaults.security_groups).await?;
        Ok(plan::range_not_admitted(&plan::everybody(network), &rules).is_none())
    }

    async fn delete_if_lost(&self, name: &str, port: &Port) -> Result<(), PortError> {
        // A missing KuryrNode proves nothing, because the daemon recreates one that was deleted. Only the Node counts.
        if self.caches.is_node_lost(&self.clients.kubernetes, name).await? && !self.may_be_newer_than_etcd(name).await {
            // The spec is cleared first, so that policies stop trusting an address that a pod may get next.
            if let Some(node) = self.caches.kuryr_nodes.get(&ObjectKey::cluster_wide(name)) {
                self.set_node_interface(&node, None).await?;
            }
            self.delete_node_port(name, port).await?;
        }
        Ok(())
    }

    /// Whether an unknown Node may have joined after the snapshot from which etcd was restored. Its port is then left
    /// to the collector. This is also assumed if the counters that reveal a restore cannot be read.
    async fn may_be_newer_than_etcd(&self, node: &str) -> bool {
        if self.caches.node(node).is_some() {
            return false;
        }
        let Clients { kubernetes, cluster_id, neutron, .. } = self.clients;
        let defaults = self.topology.defaults();
        let stored =
            StoredCounters::read::<ReconcileError>(kubernetes, cluster_id, neutron, defaults.project.as_ref()).await;
        stored.map_or(true, |stored| stored.counters.is_openstack_ahead())
    }

    async fn service_ranges(&self) -> Result<Vec<IpNet>, PortError> {
        let published = self.clients.kubernetes.service_ranges().await?;
        if !published.is_empty() {
            return Ok(published);
        }
        Ok(self.topology.cached_service_subnets().await?.iter().map(|subnet| subnet.cidr).collect())
    }

    async fn create_group(&self, network: &PodNetwork) -> Result<SecurityGroupWithRules, PortError> {
        let mark = self.clients.mark(Owner::SecurityGroup("nodes".into()));
        let mut fields = json!({"name": GROUP_NAME, "description": mark.to_string()});
        network.project.iter().for_each(|id| fields["project_id"] = json!(id));
        let group: SecurityGroupWithRules = self.clients.neutron.create_security_group(fields).await?;
        info!("Created the nodes' security group {}", group.id);
        Ok(group)
    }

    /// Carries on if one rule fails. Returns the rules that are still missing, and the first such error.
    async fn set_rules(
        &self,
        group: &Id,
        present: &[SecurityGroupRule],
        desired: &DesiredState,
    ) -> (Vec<Rule>, Result<(), PortError>) {
        let neutron = &self.clients.neutron;
        let mut outcome = Ok(());
        for surplus in present.iter().filter(|it| !desired.rules.contains(&it.rule)) {
            let deleted = neutron.delete::<SecurityGroupRule>(&surplus.id).await;
            outcome =
                outcome.and(deleted.inspect(|()| info!("Security group {GROUP_NAME} has lost rule {}", surplus.id)));
        }
        let mut failed = Vec::new();
        for missing in desired.rules.iter().filter(|rule| present.iter().all(|it| it.rule != **rule)) {
            let mut fields = json!(missing);
            fields["security_group_id"] = json!(group);
            desired.defaults.project.iter().for_each(|id| fields["project_id"] = json!(id));
            let created = neutron.create::<SecurityGroupRule>(fields).await;
            failed.extend(created.is_err().then(|| missing.clone()));
            outcome = outcome.and(created.map(|rule| info!("Security group {GROUP_NAME} has gained rule {}", rule.id)));
        }
        (failed, outcome.map_err(Into::into))
    }

    async fn connect_node(
        &self,
        node: &KuryrNode,
        ports: Vec<&Port>,
        &Shared { group, desired, network, ranges, node_ports }: &Shared<'_>,
        any_source: bool,
    ) -> Result<(), PortError> {
        let name = node.name();
        let host = &node.status.host.neutron_host;
        let fits = |port: &Port| port.parent().is_none() && plan::subnets(network, port).is_some();
        let kept = self.keep_one_node_port(node, ports, fits).await?;
        let mut port = match kept {
            Some(port) => port.clone(),
            None => {
                let template = new_port(
                    network,
                    &self.settings.pods,
                    "",
                    &self.clients.mark(Owner::Node(name.into())),
                    &BindingTarget::Host(host.clone()),
                );
                let fixed_ips = [&template.fixed_ips[..], &template.fixed_ips].concat();
                let name = name.into();
                let security_groups = vec![group.clone()];
                let wanted = NewPort { name, fixed_ips, security_groups, device_owner: NODE_DEVICE_OWNER, ..template };
                self.clients.neutron.create_port(&wanted).await?
            }
        };
        self.binder.tag(&port).await?;
        if !port.is_bound_to(host) {
            port = self.clients.neutron.bind_port(&port.id, host).await?;
        }
        let plug = self.binder.bound_plug(name, host, &port).await?;
        let kube_proxy = desired.using_kube_proxy.contains(name);
        let mut sources = Sources::default();
        if kube_proxy {
            sources.services = ranges.to_vec();
            sources.pods = network.subnets.iter().map(|it| it.cidr).chain(desired.chosen_ranges.clone()).collect();
        }
        if any_source {
            sources.clients = plan::everybody(network).into_iter().flat_map(as_sources).collect();
        }
        let Pairs { shown_clients, hidden_clients, .. } = self.update_node_port(node, &port, group, sources).await?;
        let any_source = !shown_clients.is_empty() && hidden_clients.is_empty();
        let client_ranges = if any_source { Vec::new() } else { shown_clients };
        let node_interface = plan::node_interface(network, &port, &plug, ranges, &desired.namespace_ranges, kube_proxy);
        let (chosen_ranges, node_ports) = (desired.chosen_ranges.clone(), node_ports.to_vec());
        let node_interface =
            node_interface.map(|it| NodeInterface { chosen_ranges, any_source, client_ranges, node_ports, ..it });
        if self.set_node_interface(node, node_interface).await? {
            let services = if kube_proxy { "; its pods call Services through kube-proxy" } else { "" };
            info!(port = %port.id, "Node {name} has port {} on the pod network{services}", port.id);
        }
        Ok(())
    }

    /// Writes the node interface into the KuryrNode's spec. Returns true if that changed the spec.
    pub(super) async fn set_node_interface(
        &self,
        node: &KuryrNode,
        node_interface: Option<NodeInterface>,
    ) -> Result<bool, PortError> {
        let is_new = node.spec.node_interface != node_interface || node.spec.disconnected != node_interface.is_none();
        if is_new {
            let key = ObjectKey::of(&node.metadata);
            let changes = KuryrNodeSpec::with_node_interface(node_interface.as_ref());
            self.caches
                .kuryr_nodes
                .catch_up_with(&self.clients.kubernetes.patch(&key, Patch::Merge(changes)).await?)
                .await;
        }
        Ok(is_new)
    }

    /// Keeps one of the node's ports that `fits`, preferably the one that the node uses, and deletes the others.
    pub(super) async fn keep_one_node_port<'p>(
        &self,
        node: &KuryrNode,
        mut ports: Vec<&'p Port>,
        fits: impl Fn(&Port) -> bool,
    ) -> Result<Option<&'p Port>, PortError> {
        ports.sort_by_key(|port| node.spec.node_interface.as_ref().is_none_or(|it| it.port != port.id));
        let kept = ports.iter().copied().find(|port| fits(port));
        for port in ports.iter().filter(|port| kept.is_none_or(|kept| kept.id != port.id)) {
            self.delete_node_port(node.name(), port).await?;
        }
        Ok(kept)
    }

    async fn delete_node_port(&self, node: &str, port: &Port) -> Result<(), PortError> {
        delete_ports(&self.clients.neutron, &[port]).await?;
        info!(port = %port.id, "Deleted port {} of node {node}", port.id);
        Ok(())
    }

    /// Deletes the nodes' ports and their security group. The KuryrNodes are cleared last, because only they tell a
    /// controller that there is still something to delete.
    async fn disconnect(&self, desired: &DesiredState) -> Result<(), PortError> {
        let connected: Vec<_> = desired.nodes.iter().filter(|node| node.spec.node_interface.is_some()).collect();
        if connected.is_empty() {
            return Ok(());
        }
        let mut outcome = Ok(());
        for (node, port) in self.node_ports().await? {
            outcome = outcome.and(self.delete_node_port(&node, &port).await);
        }
        outcome?;
        for group in self.groups().await? {
            self.clients.neutron.delete::<SecurityGroup>(&group.id).await?;
        }
        for node in connected {
            self.set_node_interface(node, None).await?;
        }
        Ok(())
    }
}
