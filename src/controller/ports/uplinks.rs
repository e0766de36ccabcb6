//! Gives each node a port of its own on the pod network, in a security group that all of them share.

use std::collections::BTreeSet;
use std::convert::Infallible;
use std::sync::Arc;
use std::time::Duration;

use futures::{StreamExt, stream};
use ipnet::IpNet;
use kube::Resource;
use kube::api::Patch;
use serde_json::json;
use tokio::time::{Instant, sleep, timeout, timeout_at};
use tracing::info;

use super::{Ports, Trouble};
use crate::model::kuryr_balancer::KuryrLoadBalancer;
use crate::model::kuryr_node::{KuryrNode, KuryrNodeSpec, Uplink};
use crate::model::mark::{Mark, Owner};
use crate::model::neutron::{Collection, GroupRule, NODE_DEVICE_OWNER, NewPort, Port, Rule, SecurityGroup};
use crate::model::plug::Driver;
use crate::model::pod_network::{PodNetwork, Site};
use crate::model::{Id, ObjectKey};
use crate::plan::choices::network::routed_ranges;
use crate::plan::pod_network::{Anchor, new_port};
use crate::plan::uplink::kube_proxy::{self, Balancing};
use crate::plan::uplink::port as plan;
use crate::runtime::Backoff;
use crate::runtime::clock;

const GROUP_NAME: &str = "kuryr-nodes";
/// Lets changes that come in a burst merge.
const SETTLE: Duration = Duration::from_millis(200);
/// So that pods' calls need not queue behind those of all nodes.
const NODES_AT_ONCE: usize = 4;

/// All that a round depends on, in Kubernetes.
#[derive(PartialEq)]
struct Aim {
    site: Arc<Site>,
    nodes: Vec<Arc<KuryrNode>>,
    /// The nodes whose pods call Services through kube-proxy.
    using_kube_proxy: BTreeSet<String>,
    rules: BTreeSet<Rule>,
    namespace_ranges: Vec<IpNet>,
    chosen_ranges: Vec<IpNet>,
}

impl Ports<'_> {
    pub(super) async fn keep_uplinks(&self) -> Infallible {
        let context = self.context;
        let mut changes = stream::select_all([
            context.nodes.changes().boxed(),
            context.kube_nodes.changes().boxed(),
            context.balancer_records.changes().boxed(),
            context.network_records.changes().boxed(),
        ]);
        if !context.settings.grants.subnets.items.is_empty() || !context.settings.grants.ports.items.is_empty() {
            changes.push(context.port_records.changes().boxed());
        }
        let next_audit = || Instant::now() + context.settings.drift_interval;
        let (mut reached, mut audit, mut backoff) = (None, next_audit(), Backoff::default());
        context.balancer_records.filled().await;
        if context.settings.services.enabled {
            context.services.filled().await;
        }
        loop {
            let aim = self.aim();
            if reached.as_ref() != Some(&aim) {
                let round = match aim.site.shared.as_ref().filter(|_| context.settings.services.connect_nodes) {
                    Some(network) => self.connect(&aim, network).await,
                    None => self.disconnect(&aim).await.map(|()| true),
                };
                if let (Err(trouble), Some(node)) = (&round, aim.nodes.first()) {
                    self.tell_node(node, trouble);
                }
                if !matches!(round, Ok(true)) {
                    // A node that joins meanwhile need not wait for another's next attempt.
                    let _ = timeout(backoff.pause(), context.nodes.changes().skip(1).boxed().next()).await;
                    reached = None;
                    continue;
                }
                (reached, backoff) = (Some(aim), Backoff::default());
            }
            if timeout_at(audit, changes.next()).await.is_err() || Instant::now() > audit {
                (reached, audit) = (None, next_audit());
            }
            sleep(SETTLE).await;
        }
    }

    /// Pods stay on a network that was made under another driver or from another pool, and are still probed.
    fn namespace_ranges(&self) -> Vec<IpNet> {
        let (mut ranges, records) =
            (self.context.topology.site().namespace_ranges(), self.context.network_records.all());
        let subnets = records.iter().flat_map(|record| &record.status.network).flat_map(|network| &network.subnets);
        let others = subnets.map(|it| it.cidr).filter(|cidr| !ranges.iter().any(|range| range.contains(cidr)));
        ranges.extend(BTreeSet::from_iter(others));
        ranges
    }

    fn aim(&self) -> Aim {
        let (site, mut nodes) = (self.context.topology.site(), self.context.nodes.all());
        let is_dead = |node: &KuryrNode| self.context.kube_node(node.name()).is_some_and(|it| it.is_dead());
        nodes.retain(|node| !node.status.host.neutron_host.is_empty() && !is_dead(node));
        nodes.sort_by(|a, b| a.name().cmp(b.name()));
        let balancers = self.context.balancer_records.all();
        let relays = balancers.iter().flat_map(|record| &record.spec.relays);
        let using_kube_proxy = self.using_kube_proxy(&nodes, &balancers);
        let has_kube_proxy = !using_kube_proxy.is_empty();
        let rules =
            site.shared.as_ref().map(|network| plan::rules(network, relays, has_kube_proxy)).unwrap_or_default();
        let (records, namespace_ranges) = (self.context.port_records.all(), self.namespace_ranges());
        let chosen_ranges =
            routed_ranges(records.iter().map(|it| &**it), &[site.pod_ranges(), namespace_ranges.clone()].concat());
        Aim { site, nodes, using_kube_proxy, rules, namespace_ranges, chosen_ranges }
    }

    fn using_kube_proxy(&self, nodes: &[Arc<KuryrNode>], balancers: &[Arc<KuryrLoadBalancer>]) -> BTreeSet<String> {
        let settings = &self.context.settings;
        // A pod can route to its node only if both are on one network.
        if settings.pods.per_namespace {
            return BTreeSet::new();
        }
        let balancing = if settings.services.enabled {
            let (services, records) = (self.context.services.all(), Vec::from_iter(balancers.iter().map(|it| &**it)));
            Balancing::of(services.iter().filter(|it| it.needs_balancer()).map(|it| it.key()), &records, clock::now())
        } else {
            Balancing::Absent
        };
        let using = nodes.iter().filter(|node| kube_proxy::is_used(settings.services.kube_proxy, balancing, node));
        using.map(|node| node.name().to_owned()).collect()
    }

    fn tell_node(&self, node: &KuryrNode, trouble: &Trouble) {
        if !trouble.is_outdated_view() {
            let message = format!("The node's own port is not as it should be. {trouble}");
            self.context.events.warn(node.object_ref(&()), trouble.reason(), message, trouble.request_id());
        }
    }

    /// An admin's list would otherwise hold those of the whole cloud.
    async fn list_in_project<T: Collection>(&self, filter: (&str, &str)) -> Result<Vec<T>, Trouble> {
        let site = self.context.topology.site();
        let filters = Vec::from_iter(site.project.iter().map(|id| ("project_id", id.as_str())).chain([filter]));
        Ok(self.context.neutron.list(&filters).await?)
    }

    /// Those with this cluster's mark, each with the name of its node.
    async fn uplink_ports(&self) -> Result<Vec<(String, Port)>, Trouble> {
        let ports = self.list_in_project::<Port>(("device_owner", NODE_DEVICE_OWNER)).await?;
        let with_node = |port: Port| match port.mark()? {
            Mark { cluster, owner: Owner::Node(name) } if cluster == *self.context.cluster_id => Some((name, port)),
            _ => None,
        };
        Ok(ports.into_iter().filter_map(with_node).collect())
    }

    async fn groups(&self) -> Result<Vec<Id>, Trouble> {
        let description = self.context.mark(Owner::Group("nodes".into())).to_string();
        let mut groups = self.list_in_project::<SecurityGroup>(("description", &description)).await?;
        // Neutron ignores a filter that it does not know, and these groups may be deleted.
        groups.retain(|group| group.description == description);
        Ok(Vec::from_iter(groups.into_iter().map(|group| group.identity.id).collect::<BTreeSet<_>>()))
    }

    /// False if a node had trouble, which is its Event by now.
    async fn connect(&self, aim: &Aim, network: &PodNetwork) -> Result<bool, Trouble> {
        let groups = self.groups().await?;
        let group = match groups.first() {
            Some(group) => group.clone(),
            None => self.create_group(network).await?,
        };
        let mut outcome = self.set_rules(&group, aim).await;
        let (ports, ranges) = (self.uplink_ports().await?, self.service_ranges().await?);
        let connect = async |node: &Arc<KuryrNode>| {
            let own = ports.iter().filter(|(name, _)| name == node.name()).map(|(_, port)| port).collect();
            let connected = match self.driver_of(node.name()) {
                Ok(Driver::NeutronVif) => self.connect_node(node, own, &group, aim, network, &ranges).await,
                Ok(_) => self.connect_nested_node(node, own, &group).await,
                Err(trouble) => Err(trouble),
            };
            connected.inspect_err(|it| self.tell_node(node, it))
        };
        let outcomes: Vec<_> = stream::iter(&aim.nodes).map(connect).buffer_unordered(NODES_AT_ONCE).collect().await;
        for (name, port) in ports.iter().filter(|(name, _)| aim.nodes.iter().all(|node| node.name() != name)) {
            outcome = outcome.and(self.delete_if_lost(name, port).await);
        }
        for twin in groups.iter().skip(1) {
            outcome = outcome.and(self.context.neutron.delete::<SecurityGroup>(twin).await.map_err(Into::into));
        }
        outcome.map(|()| outcomes.iter().all(Result::is_ok))
    }

    async fn delete_if_lost(&self, name: &str, port: &Port) -> Result<(), Trouble> {
        // The daemon replaces a KuryrNode that somebody deleted. Only the Node itself counts.
        if self.context.is_node_lost(name).await? && !self.may_be_newer_than_etcd(name).await {
            // First, so that policies stop trusting an address that a pod may get next.
            if let Some(node) = self.context.nodes.get(&ObjectKey::cluster_wide(name)) {
                self.set_uplink(&node, None).await?;
            }
            self.delete_uplink(name, port).await?;
        }
        Ok(())
    }

    /// After a restore of etcd, a Node that Kubernetes does not know may only have joined since the snapshot. Its port
    /// is left to the collector then, and also if the counter that would tell cannot be read.
    async fn may_be_newer_than_etcd(&self, node: &str) -> bool {
        self.context.kube_node(node).is_none()
            && self.context.estate().counters().await.map_or(true, |stored| stored.counters.is_openstack_ahead())
    }

    async fn service_ranges(&self) -> Result<Vec<IpNet>, Trouble> {
        let published = self.context.cluster.service_ranges().await?;
        if !published.is_empty() {
            return Ok(published);
        }
        Ok(self.context.service_subnets().await?.iter().map(|subnet| subnet.cidr).collect())
    }

    async fn create_group(&self, network: &PodNetwork) -> Result<Id, Trouble> {
        let (neutron, tags) = (&self.context.neutron, &self.context.settings.pods.resource_tags);
        let mut fields =
            json!({"name": GROUP_NAME, "description": self.context.mark(Owner::Group("nodes".into())).to_string()});
        network.project.iter().for_each(|id| fields["project_id"] = json!(id));
        let id = neutron.create_group::<SecurityGroup>(fields).await?.identity.id;
        info!("Created the nodes' security group {id}");
        neutron.tag::<SecurityGroup>(&id, &[], tags).await?;
        Ok(id)
    }

    /// Carries on past a failure, and reports the first.
    async fn set_rules(&self, group: &Id, aim: &Aim) -> Result<(), Trouble> {
        let neutron = &self.context.neutron;
        let mut present = neutron.list::<GroupRule>(&[("security_group_id", group.as_str())]).await?;
        present.retain(|rule| rule.security_group_id == *group);
        let mut outcome = Ok(());
        for surplus in present.iter().filter(|it| !aim.rules.contains(&it.rule)) {
            outcome = outcome.and(neutron.delete::<GroupRule>(&surplus.id).await);
        }
        for missing in aim.rules.iter().filter(|rule| present.iter().all(|it| it.rule != **rule)) {
            let mut fields = json!(missing);
            fields["security_group_id"] = json!(group);
            aim.site.project.iter().for_each(|id| fields["project_id"] = json!(id));
            outcome = outcome.and(neutron.create::<GroupRule>(fields).await.map(drop));
        }
        Ok(outcome?)
    }

    async fn connect_node(
        &self,
        node: &KuryrNode,
        ports: Vec<&Port>,
        group: &Id,
        aim: &Aim,
        network: &PodNetwork,
        ranges: &[IpNet],
    ) -> Result<(), Trouble> {
        let (context, name, host) = (self.context, node.name(), &node.status.host.neutron_host);
        let fits = |port: &Port| port.parent().is_none() && plan::subnets(network, port).is_some();
        let kept = self.keep_one_uplink(node, ports, fits).await?;
        let mut port = match kept {
            Some(port) => port.clone(),
            None => {
                let like_a_pods = new_port(
                    network,
                    &context.settings.pods,
                    "",
                    &self.context.mark(Owner::Node(name.into())),
                    &Anchor::Host(host.clone()),
                );
                let fixed_ips = [&like_a_pods.fixed_ips[..], &like_a_pods.fixed_ips].concat();
                let (name, security_groups) = (name.into(), vec![group.clone()]);
                let wanted =
                    NewPort { name, fixed_ips, security_groups, device_owner: NODE_DEVICE_OWNER, ..like_a_pods };
                context.neutron.create_port(&wanted).await?
            }
        };
        self.tag(&port).await?;
        if !port.is_bound_to(host) {
            port = context.neutron.bind_port(&port.id, host).await?;
        }
        let plug = self.bound_plug(name, host, &port).await?;
        let kube_proxy = aim.using_kube_proxy.contains(name);
        let pairs = plan::address_pairs(network, &[ranges, &aim.chosen_ranges].concat(), kube_proxy);
        let has_pairs = pairs == port.allowed_address_pairs.iter().map(|pair| pair.ip_address.clone()).collect();
        if !has_pairs || !port.admin_state_up || port.security_groups != [group.clone()] {
            let pairs: Vec<_> = pairs.iter().map(|range| json!({"ip_address": range})).collect();
            let changes = json!({"allowed_address_pairs": pairs, "security_groups": [group], "admin_state_up": true});
            context.neutron.update_port(&port.id, changes).await?;
        }
        let uplink = plan::uplink(network, &port, &plug, ranges, &aim.namespace_ranges, kube_proxy);
        let uplink = uplink.map(|uplink| Uplink { chosen_ranges: aim.chosen_ranges.clone(), ..uplink });
        if self.set_uplink(node, uplink).await? {
            let services = if kube_proxy { "; its pods call Services through kube-proxy" } else { "" };
            info!(port = %port.id, "Node {name} has port {} on the pod network{services}", port.id);
        }
        Ok(())
    }

    /// True if that is a change.
    pub(super) async fn set_uplink(&self, node: &KuryrNode, uplink: Option<Uplink>) -> Result<bool, Trouble> {
        let is_new = node.spec.uplink != uplink || node.spec.disconnected != uplink.is_none();
        if is_new {
            let (key, changes) = (ObjectKey::of(&node.metadata), KuryrNodeSpec::with_uplink(uplink.as_ref()));
            self.context.nodes.catch_up_with(&self.context.cluster.patch(&key, Patch::Merge(changes)).await?).await;
        }
        Ok(is_new)
    }

    /// Deletes all of the node's ports but one that `fits`. It prefers the one that the node uses.
    pub(super) async fn keep_one_uplink<'p>(
        &self,
        node: &KuryrNode,
        mut ports: Vec<&'p Port>,
        fits: impl Fn(&Port) -> bool,
    ) -> Result<Option<&'p Port>, Trouble> {
        ports.sort_by_key(|port| node.spec.uplink.as_ref().is_none_or(|uplink| uplink.port != port.id));
        let kept = ports.iter().copied().find(|port| fits(port));
        for port in ports.iter().filter(|port| kept.is_none_or(|kept| kept.id != port.id)) {
            self.delete_uplink(node.name(), port).await?;
        }
        Ok(kept)
    }

    async fn delete_uplink(&self, node: &str, port: &Port) -> Result<(), Trouble> {
        self.context.neutron.discard(&[port]).await?;
        info!(port = %port.id, "Deleted port {} of node {node}", port.id);
        Ok(())
    }

    /// The specs go last: they are what tells a controller that there is anything to delete.
    async fn disconnect(&self, aim: &Aim) -> Result<(), Trouble> {
        let connected: Vec<_> = aim.nodes.iter().filter(|node| node.spec.uplink.is_some()).collect();
        if connected.is_empty() {
            return Ok(());
        }
        let mut outcome = Ok(());
        for (node, port) in self.uplink_ports().await? {
            outcome = outcome.and(self.delete_uplink(&node, &port).await);
        }
        outcome?;
        for group in self.groups().await? {
            self.context.neutron.delete::<SecurityGroup>(&group).await?;
        }
        for node in connected {
            self.set_uplink(node, None).await?;
        }
        Ok(())
    }
}
