//! Picks out the OpenStack resources that belong to this cluster, and gives each a status.
//!
//! A resource is ours if it has our mark, or if a custom resource names it and it looks like one that the Python Kuryr
//! created. A matching name alone proves nothing.

use std::cell::LazyCell;
use std::collections::{HashMap, HashSet};

use super::port_references::PortReferences;
use super::{Item, ItemStatus, Kind, KubernetesObjects, OpenStackResources};
use crate::api::kuryr_cluster::LoadBalancerUse;
use crate::api::kuryr_load_balancer::KuryrLoadBalancer;
use crate::api::mark::{ClusterId, Mark, Owner};
use crate::api::neutron::{NODE_DEVICE_OWNERS, PortOwnership, SUBPORT_OWNER};
use crate::api::stateful_set::ordinal_of;
use crate::api::{Id, ObjectKey};
use crate::config::Projects;
use crate::features::namespaces::plan as networks;
use crate::features::policy::plan::kuryr_network_policy::inherited_description;
use crate::features::services::plan::draining::is_for_draining;
use crate::features::services::plan::ownership as balancers;
use crate::shared::floating_ip::plan;
use crate::shared::ports::plan::ownership::is_python_pool_port;
use crate::shared::ports::plan::trunks::vlan_parent;
use crate::shared::topology::plan::projects::is_allowed;

/// An active port is plugged into something, such as a sandbox that is still ending or a pod of a cloned cluster.
const PLUGGED: ItemStatus = ItemStatus::Held("it is plugged in");

/// The settings by which this cluster's resources are recognised.
pub struct OwnershipSettings<'a> {
    pub cluster: &'a ClusterId,
    /// The value of `resource_tags`.
    pub tags: &'a [String],
    /// The network of `pod_subnet`.
    pub network: Option<&'a Id>,
    /// The project of the pods, unless `projects` lets their namespace name another.
    pub project: Option<&'a Id>,
    pub projects: &'a Projects,
    pub load_balancer_use: LoadBalancerUse,
}

impl OwnershipSettings<'_> {
    fn has_pods_in(&self, project: &str) -> bool {
        project.parse().is_ok_and(|project: Id| match self.projects.of_pods {
            true => is_allowed(&project, self.projects, self.project),
            false => self.project == Some(&project),
        })
    }
}

/// Whether a custom resource names something that the Python Kuryr created. Its load balancers and networks never get a
/// mark, so this stays true for as long as one of them is in use.
pub fn was_taken_over(items: &[Item]) -> bool {
    items.iter().any(|item| item.is_inherited && item.status == ItemStatus::Wanted)
}

/// Returns this cluster's resources, in the order in which they can be deleted.
pub fn classify(
    resources: &OpenStackResources,
    objects: &KubernetesObjects,
    settings: &OwnershipSettings<'_>,
) -> Vec<Item> {
    let mut items = classify_all(resources, objects, settings);
    if settings.cluster.is_copy {
        items.retain(|item| !item.is_inherited);
    } else if !was_taken_over(&items) {
        items.retain(|item| !item.is_left_by_python());
    }
    let gone = objects.missing_namespaces();
    if !gone.is_empty() {
        // The custom resources in a deleted namespace still prove which resources are ours, but they no longer keep any
        // of them in use.
        let rest = classify_all(resources, &objects.without_custom_resources_in(&gone), settings);
        let mut statuses: HashMap<_, _> = rest.into_iter().map(|item| (item.id, item.status)).collect();
        let is_plugged = |id: &Id| resources.ports.iter().any(|port| port.id == *id && port.is_active());
        for item in &mut items {
            item.status = statuses.remove(&item.id).unwrap_or_else(|| match is_plugged(&item.id) {
                true => PLUGGED,
                false => ItemStatus::Orphan("its namespace is gone"),
            });
        }
    }
    items.sort_by_key(|item| item.kind);
    items
}

fn classify_all(
    resources: &OpenStackResources,
    objects: &KubernetesObjects,
    settings: &OwnershipSettings<'_>,
) -> Vec<Item> {
    let classifier = Classifier { resources, objects, settings, references: port_references(resources, objects) };
    let load_balancers = classifier.load_balancers();
    [
        super::ingress::classify(resources, objects, settings.cluster),
        classifier.floating_ips(&load_balancers),
        classifier.pods_floating_ips(),
        load_balancers,
        classifier.borrowed_ports(),
        classifier.ports(),
        classifier.vip_ports(),
        classifier.trunks(),
        classifier.qos_policies(),
        classifier.networks(),
        classifier.security_groups(),
    ]
    .into_iter()
    .flatten()
    .collect()
}

fn port_references(
    resources: &OpenStackResources,
    KubernetesObjects { kuryr_ports, pools, pods, stateful_sets, namespaces, .. }: &KubernetesObjects,
) -> PortReferences {
    let waiting = pods.iter().filter(|it| it.needs_port()).map(|it| it.uid());
    let mut references = PortReferences::new(kuryr_ports.iter().map(|it| &**it), pools.iter().map(|it| &**it), waiting);
    let recorded = LazyCell::new(|| HashSet::<_>::from_iter(kuryr_ports.iter().map(|it| it.key())));
    let terminating: HashSet<_> = namespaces.iter().filter(|it| it.is_terminating()).map(|it| it.name()).collect();
    let sets = stateful_sets.iter().map(|set| (ObjectKey::of(&set.metadata), set));
    let sets: HashMap<_, _> = sets.filter(|(key, _)| !terminating.contains(&*key.namespace)).collect();
    let is_wanted =
        |pod: ObjectKey| ordinal_of(&pod).and_then(|(set, _)| sets.get(&set)).is_some_and(|set| set.wants(&pod));
    for Mark { owner, .. } in resources.ports.iter().filter_map(PortOwnership::mark) {
        if let Owner::Ordinal(name) = &owner
            && ObjectKey::parse(name).filter(|pod| !recorded.contains(pod)).is_some_and(is_wanted)
        {
            references.wait_for(owner);
        }
    }
    references
}

struct Classifier<'a> {
    resources: &'a OpenStackResources,
    objects: &'a KubernetesObjects,
    settings: &'a OwnershipSettings<'a>,
    references: PortReferences,
}

fn item(kind: Kind, id: &Id, purpose: impl ToString, is_inherited: bool, status: ItemStatus) -> Option<Item> {
    Some(Item { kind, id: id.clone(), purpose: purpose.to_string(), is_inherited, status })
}

impl Classifier<'_> {
    fn owner(&self, description: &str) -> Option<Owner> {
        Mark::parse(description).filter(|mark| mark.cluster == **self.settings.cluster).map(|mark| mark.owner)
    }

    fn ports(&self) -> Vec<Item> {
        let KubernetesObjects { kuryr_ports, pools, kube_nodes, kuryr_nodes, kuryr_networks, .. } = self.objects;
        let references = &self.references;
        // Only a cluster that was taken over needs this map, which is large.
        let holders = LazyCell::new(|| {
            HashMap::<_, _>::from_iter(kuryr_ports.iter().flat_map(|it| it.ports().map(|port| (port, it.key()))))
        });
        let pools: HashSet<_> = pools.iter().map(|pool| pool.name()).collect();
        let node_names: HashSet<_> = kube_nodes.iter().map(|node| node.key().name).collect();
        let served: HashSet<_> = kuryr_nodes.iter().map(|node| node.name()).collect();
        let networks: HashSet<_> =
            kuryr_networks.iter().flat_map(|it| &it.status.net_id).chain(self.settings.network).collect();
        let parents: HashSet<_> = kuryr_nodes.iter().filter_map(|node| Some(&node.parent()?.port)).collect();
        let members = self.objects.kuryr_load_balancers.iter().flat_map(|it| it.member_addresses());
        let members: HashSet<_> = members
            .chain(self.objects.kuryr_ingresses.iter().flat_map(|it| it.status.members.iter().copied()))
            .collect();
        let unless_in_use = |port: &PortOwnership, status| {
            // A subport has its parent's status, so on one of our trunks ACTIVE shows only that the node is up.
            let is_on_our_trunk = port.parent().is_some_and(|parent| parents.contains(&parent));
            match () {
                () if port.is_active() && !is_on_our_trunk => PLUGGED,
                () if port.addresses().any(|it| members.contains(&it)) => {
                    ItemStatus::Held("a load balancer sends to it")
                }
                () => status,
            }
        };
        let classify_port = |port: &PortOwnership| {
            let Some(owner) = self.owner(&port.description) else {
                if (port.is_for_pods() || port.device_owner == SUBPORT_OWNER)
                    && port.mark().is_none()
                    && references.contains(&port.id)
                {
                    let purpose = holders.get(&port.id).map_or("in a pool".into(), |pod| format!("pod {pod}"));
                    return item(Kind::Port, &port.id, purpose, true, ItemStatus::Wanted);
                }
                let is_here = node_names.contains(&*port.host) && networks.contains(&port.network_id);
                (is_here
                    && self.settings.has_pods_in(&port.project_id)
                    && is_python_pool_port(port, self.settings.tags))
                .then_some(())?;
                let status = match served.contains(&*port.host) {
                    true => {
                        unless_in_use(port, ItemStatus::Orphan("the Python Kuryr left it, and no pool has taken it"))
                    }
                    false => ItemStatus::Held("its node's pool takes it once kuryr-daemon runs there"),
                };
                return item(Kind::Port, &port.id, format!("idle on {}", port.host), true, status);
            };
            let status = match (&owner, NODE_DEVICE_OWNERS.contains(&&*port.device_owner)) {
                (Owner::Node(name), true) if node_names.contains(name) => ItemStatus::Wanted,
                (Owner::Node(_), true) => ItemStatus::Orphan("its Node is gone"),
                (Owner::Ingress(_), _) => return None,
                _ if !port.is_for_pods() => return None,
                _ if !references.is_orphan(port, self.settings.cluster) => ItemStatus::Wanted,
                (Owner::Pool(name), _) if pools.contains(&**name) => ItemStatus::Unlisted(name.clone()),
                (Owner::Ordinal(_), _) => unless_in_use(port, ItemStatus::Orphan("no StatefulSet keeps it")),
                _ => unless_in_use(port, ItemStatus::Orphan("no pod or pool has it")),
            };
            item(Kind::Port, &port.id, owner, false, status)
        };
        self.resources.ports.iter().filter_map(classify_port).collect()
    }

    /// A leftover port on an address that a Service uses is left to the Service reconciler, which deletes it itself and
    /// knows whether a create call is in progress.
    fn vip_ports(&self) -> Vec<Item> {
        let KubernetesObjects { services, kuryr_load_balancers, .. } = self.objects;
        let of_services = services.iter().flat_map(|service| &service.spec.cluster_ips);
        let in_use: HashSet<_> = of_services.chain(kuryr_load_balancers.iter().flat_map(|it| &it.spec.ip)).collect();
        let items = self.resources.vip_ports.iter().filter_map(|port| {
            let status = match port.addresses().any(|address| in_use.contains(&address)) {
                true => ItemStatus::Wanted,
                false => ItemStatus::Orphan("Octavia left it, and its load balancer does not exist"),
            };
            item(Kind::Port, &port.id, &port.name, false, status)
        });
        items.collect()
    }

    fn trunks(&self) -> Vec<Item> {
        let parents: HashSet<_> = self.objects.kuryr_nodes.iter().filter_map(|it| vlan_parent(it)).collect();
        let items = self.resources.trunks.iter().filter_map(|trunk| {
            let node = Owner::Node(trunk.node(self.settings.cluster)?);
            let status = match () {
                () if parents.contains(&trunk.port_id) => ItemStatus::Wanted,
                () if !trunk.sub_ports.is_empty() => ItemStatus::Held("it has subports"),
                () => ItemStatus::Orphan("no node has its port"),
            };
            item(Kind::Trunk, &trunk.id, node, false, status)
        });
        items.collect()
    }

    fn borrowed_ports(&self) -> Vec<Item> {
        let items = self.resources.ports.iter().filter_map(|port| {
            let owner = port.borrower().filter(|mark| mark.cluster == **self.settings.cluster)?.owner;
            let status = match () {
                () if self.references.contains(&port.id) || self.references.awaits(&owner) => ItemStatus::Wanted,
                () if port.is_active() => PLUGGED,
                () => ItemStatus::Orphan("its pod is gone"),
            };
            item(Kind::BorrowedPort, &port.id, owner, false, status)
        });
        items.collect()
    }

    fn pods_floating_ips(&self) -> Vec<Item> {
        let recorded =
            self.objects.kuryr_ports.iter().filter_map(|it| Some(&it.pod_options().floating_ip.as_ref()?.id));
        let is_ours = |port: &&PortOwnership| {
            port.mark().or(port.borrower()).is_some_and(|it| it.cluster == **self.settings.cluster)
        };
        let our_ports: HashSet<_> = self.resources.ports.iter().filter(is_ours).map(|port| &port.id).collect();
        let recorded: HashSet<_> = recorded.collect();
        let items = self.resources.floating_ips.iter().filter_map(|ip| {
            let owner =
                self.owner(&ip.description).filter(|owner| matches!(owner, Owner::Pod(_) | Owner::Ordinal(_)))?;
            // A floating IP that somebody has attached to another port is in use, and is left alone.
            ip.port_id.as_ref().is_none_or(|port| our_ports.contains(port)).then_some(())?;
            let is_wanted = recorded.contains(&ip.id) || self.references.awaits(&owner);
            let status = if is_wanted { ItemStatus::Wanted } else { ItemStatus::Orphan("no pod has it") };
            item(Kind::FloatingIp, &ip.id, ip.floating_ip_address, false, status)
        });
        items.collect()
    }

    fn qos_policies(&self) -> Vec<Item> {
        let recorded = self.objects.kuryr_ports.iter().flat_map(|it| &it.pod_options().qos_policy);
        let used: HashSet<_> =
            recorded.chain(self.resources.ports.iter().flat_map(|port| &port.qos_policy_id)).collect();
        let items = self.resources.qos_policies.iter().filter_map(|policy| {
            let id = &policy.identity.id;
            self.owner(&policy.description).filter(|owner| matches!(owner, Owner::Bandwidth(_)))?;
            let status = if used.contains(id) { ItemStatus::Wanted } else { ItemStatus::Orphan("no pod has it") };
            item(Kind::QosPolicy, id, &policy.identity.name, false, status)
        });
        items.collect()
    }

    fn load_balancers(&self) -> Vec<Item> {
        let KubernetesObjects { services, kuryr_load_balancers, .. } = self.objects;
        let services: HashMap<_, _> = services.iter().map(|it| (it.uid(), &**it)).collect();
        let by_service: HashMap<_, _> = kuryr_load_balancers.iter().map(|it| (&*it.spec.service_uid, &**it)).collect();
        let by_id: HashMap<_, _> =
            kuryr_load_balancers.iter().filter_map(|it| Some((it.load_balancer_id()?, &**it))).collect();
        let items = self.resources.load_balancers.iter().filter_map(|balancer| {
            // The Service reconciler deletes this one when its members have had their time.
            if is_for_draining(balancer, self.settings.cluster) {
                return item(Kind::LoadBalancer, &balancer.id, &balancer.name, false, ItemStatus::Wanted);
            }
            let named_by = by_id.get(&balancer.id).copied();
            let Some(uid) = balancers::service_of(balancer.mark(), self.settings.cluster) else {
                balancers::belongs_to_service(balancer, "", named_by, self.settings.cluster).then_some(())?;
                return item(Kind::LoadBalancer, &balancer.id, &balancer.name, true, ItemStatus::Wanted);
            };
            let service = services.get(&*uid).copied();
            let own = by_service.get(&*uid).copied();
            let status = match named_by.is_none()
                && balancers::is_orphan(&balancer.id, &uid, service, own, self.settings.load_balancer_use)
            {
                false => ItemStatus::Wanted,
                true if balancer.state.is_pending() => ItemStatus::Held("Octavia is busy with it"),
                true => ItemStatus::Orphan("no Service uses it"),
            };
            item(Kind::LoadBalancer, &balancer.id, &balancer.name, false, status)
        });
        items.collect()
    }

    fn floating_ips(&self, load_balancers: &[Item]) -> Vec<Item> {
        let KubernetesObjects { services, kuryr_load_balancers, .. } = self.objects;
        let uids =
            services.iter().map(|it| it.uid()).chain(kuryr_load_balancers.iter().map(|it| &*it.spec.service_uid));
        let uids: HashSet<_> = uids.collect();
        let recorded: HashMap<_, &KuryrLoadBalancer> =
            kuryr_load_balancers.iter().filter_map(|it| Some((&it.status.public_ip.as_ref()?.ip_id, &**it))).collect();
        let ours: HashSet<_> = load_balancers.iter().map(|item| &item.id).collect();
        let all = self.resources.load_balancers.iter();
        let vip_ports: HashSet<_> = all.filter(|it| ours.contains(&it.id)).flat_map(|it| &it.vip_port_id).collect();
        let items = self.resources.floating_ips.iter().filter_map(|ip| {
            // A floating IP that somebody has attached to another port is in use, and is left alone.
            ip.port_id.as_ref().is_none_or(|port| vip_ports.contains(port)).then_some(())?;
            let public_ip = recorded.get(&ip.id).and_then(|it| it.status.public_ip.as_ref());
            let status = match balancers::service_of(ip.mark(), self.settings.cluster) {
                Some(uid) if public_ip.is_none() && !uids.contains(&*uid) => ItemStatus::Orphan("its Service is gone"),
                None if !plan::is_from_python_kuryr(ip, public_ip) => return None,
                _ => ItemStatus::Wanted,
            };
            item(Kind::FloatingIp, &ip.id, ip.floating_ip_address, ip.mark().is_none(), status)
        });
        items.collect()
    }

    fn networks(&self) -> Vec<Item> {
        let KubernetesObjects { namespaces, kuryr_networks, pools, .. } = self.objects;
        let by_uid: HashMap<_, _> = namespaces.iter().map(|it| (it.uid(), &**it)).collect();
        let by_name: HashMap<_, _> = namespaces.iter().map(|it| (it.name(), &**it)).collect();
        let by_namespace: HashMap<_, _> = kuryr_networks.iter().map(|it| (it.namespace(), &**it)).collect();
        let by_id: HashMap<_, _> =
            kuryr_networks.iter().filter_map(|it| Some((it.status.net_id.as_ref()?, &**it))).collect();
        let plugged = self.resources.ports.iter().filter(|port| port.is_active()).map(|port| &port.network_id);
        let pooled = pools.iter().flat_map(|pool| &pool.spec.network).map(|network| &network.id);
        let in_use: HashSet<_> = plugged.chain(pooled).collect();
        let items = self.resources.networks.iter().filter_map(|network| {
            let id = &network.identity.id;
            let name = &network.identity.name;
            let Some(uid) = networks::namespace_of(network, self.settings.cluster) else {
                let kuryr_network = by_id.get(id)?;
                networks::belongs_to(
                    network,
                    by_name.get(kuryr_network.namespace())?,
                    kuryr_network,
                    self.settings.cluster,
                )
                .then_some(())?;
                return item(Kind::Network, id, name, true, ItemStatus::Wanted);
            };
            let is_awaited = by_uid.get(&*uid).is_some_and(|namespace| match by_namespace.get(namespace.name()) {
                Some(kuryr_network) => kuryr_network.status.net_id.is_none(),
                // The namespace's pods may still run on the network, and its next KuryrNetwork adopts it again.
                None => !namespace.is_terminating(),
            });
            let status = match () {
                () if is_awaited || by_id.contains_key(id) => ItemStatus::Wanted,
                () if in_use.contains(id) => ItemStatus::Held("pods or pools are on it"),
                () => ItemStatus::Orphan("no namespace uses it"),
            };
            item(Kind::Network, id, name, false, status)
        });
        items.collect()
    }

    /// No security group counts as an orphan here. Only the plan of all policies shows which are unused, and the policy
    /// reconciler deletes those.
    fn security_groups(&self) -> Vec<Item> {
        let kuryr_policies = self.objects.kuryr_network_policies.iter();
        let by_id: HashMap<_, _> =
            kuryr_policies.filter_map(|it| Some((it.status.security_group_id.as_ref()?, it))).collect();
        // ML2/OVN fails to delete a rule whose remote group is gone, so the peer groups are deleted last.
        let (peers, others): (Vec<_>, Vec<_>) =
            self.resources.security_groups.iter().partition(|group| group.description.contains(" group=policy/peers/"));
        let items = others.into_iter().chain(peers).filter_map(|group| {
            let id = &group.identity.id;
            let is_marked = self.owner(&group.description).is_some();
            let is_its_own =
                |ObjectKey { namespace, name }| group.description == inherited_description(&namespace, &name);
            (is_marked || by_id.get(id).is_some_and(|it| is_its_own(it.key()))).then_some(())?;
            item(Kind::SecurityGroup, id, &group.identity.name, !is_marked, ItemStatus::Wanted)
        });
        items.collect()
    }
}
