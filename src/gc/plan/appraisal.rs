//! Picks out the OpenStack resources that belong to this cluster, and gives each a status.
//!
//! A resource is ours if it has our mark, or if a custom resource names it and it looks like one that the Python Kuryr
//! created. A matching name alone proves nothing.

use std::collections::{HashMap, HashSet};

use super::accounts::Accounts;
use super::{Item, Kind, KubernetesObjects, OpenStackResources, Standing};
use crate::api::kuryr_load_balancer::KuryrLoadBalancer;
use crate::api::mark::{ClusterId, Mark, Owner};
use crate::api::neutron::{NODE_DEVICE_OWNER, POD_DEVICE_OWNER, PortOwnership, SUBPORT_OWNER};
use crate::api::stateful_set::ordinal_of;
use crate::api::{Id, ObjectKey};
use crate::config::Projects;
use crate::features::namespaces::plan as networks;
use crate::features::policy::plan::record::inherited_description;
use crate::features::services::plan::ownership as balancers;
use crate::shared::floating_ip::plan as floating;
use crate::shared::ports::plan::ownership::is_left_idle;
use crate::shared::topology::plan::projects::is_allowed;

/// An active port is plugged into something, such as a sandbox that is still ending or a pod of a cloned cluster.
const PLUGGED: Standing = Standing::Held("it is plugged in");

/// The settings by which this cluster's resources are recognised.
pub struct Terms<'a> {
    pub cluster: &'a ClusterId,
    /// The value of `resource_tags`.
    pub tags: &'a [String],
    /// The network of `pod_subnet`.
    pub network: Option<&'a Id>,
    /// The project of the pods, unless `projects` lets their namespace name another.
    pub project: Option<&'a Id>,
    pub projects: &'a Projects,
}

impl Terms<'_> {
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
    items.iter().any(|item| item.is_inherited && item.standing == Standing::Wanted)
}

/// Returns this cluster's resources, in the order in which they can be deleted.
pub fn appraise(resources: &OpenStackResources, objects: &KubernetesObjects, settings: &Terms<'_>) -> Vec<Item> {
    let mut items = by_all_records(resources, objects, settings);
    if settings.cluster.is_copy {
        items.retain(|item| !item.is_inherited);
    } else if !was_taken_over(&items) {
        items.retain(|item| !item.is_left_by_python());
    }
    let gone = objects.missing_namespaces();
    if !gone.is_empty() {
        // The custom resources in a deleted namespace still prove which resources are ours, but they no longer keep any
        // of them in use.
        let rest = by_all_records(resources, &objects.without_records_in(&gone), settings);
        let mut statuses: HashMap<_, _> = rest.into_iter().map(|item| (item.id, item.standing)).collect();
        let is_plugged = |id: &Id| resources.ports.iter().any(|port| port.id == *id && port.is_active());
        for item in &mut items {
            item.standing = statuses.remove(&item.id).unwrap_or_else(|| match is_plugged(&item.id) {
                true => PLUGGED,
                false => Standing::Orphan("its namespace is gone"),
            });
        }
    }
    items.sort_by_key(|item| item.kind);
    items
}

fn by_all_records(resources: &OpenStackResources, objects: &KubernetesObjects, settings: &Terms<'_>) -> Vec<Item> {
    let classifier = Appraiser { resources, objects, terms: settings, accounts: accounts(resources, objects) };
    let load_balancers = classifier.balancers();
    [
        super::ingress::appraise(resources, objects, settings.cluster),
        classifier.floating_ips(&load_balancers),
        classifier.pods_floating_ips(),
        load_balancers,
        classifier.loans(),
        classifier.ports(),
        classifier.vip_ports(),
        classifier.limits(),
        classifier.networks(),
        classifier.groups(),
    ]
    .concat()
}

fn accounts(
    resources: &OpenStackResources,
    KubernetesObjects { records: kuryr_ports, pools, pods, stateful_sets, namespaces, .. }: &KubernetesObjects,
) -> Accounts {
    let waiting = pods.iter().filter(|it| it.needs_port()).map(|it| it.uid());
    let mut references = Accounts::new(kuryr_ports.iter().map(|it| &**it), pools.iter().map(|it| &**it), waiting);
    let recorded: HashSet<_> = kuryr_ports.iter().map(|it| it.key()).collect();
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

struct Appraiser<'a> {
    resources: &'a OpenStackResources,
    objects: &'a KubernetesObjects,
    terms: &'a Terms<'a>,
    accounts: Accounts,
}

fn item(kind: Kind, id: &Id, purpose: impl ToString, is_inherited: bool, status: Standing) -> Option<Item> {
    Some(Item { kind, id: id.clone(), purpose: purpose.to_string(), is_inherited, standing: status })
}

impl Appraiser<'_> {
    fn owner(&self, description: &str) -> Option<Owner> {
        Mark::parse(description).filter(|mark| mark.cluster == **self.terms.cluster).map(|mark| mark.owner)
    }

    fn ports(&self) -> Vec<Item> {
        let KubernetesObjects {
            records: kuryr_ports,
            pools,
            kube_nodes,
            nodes: kuryr_nodes,
            networks: kuryr_networks,
            ..
        } = self.objects;
        let references = &self.accounts;
        let holders: HashMap<_, _> =
            kuryr_ports.iter().flat_map(|it| it.ports().map(|port| (port, it.key()))).collect();
        let pools: HashSet<_> = pools.iter().map(|pool| pool.name()).collect();
        let node_names: HashSet<_> = kube_nodes.iter().map(|node| node.key().name).collect();
        let served: HashSet<_> = kuryr_nodes.iter().map(|node| node.name()).collect();
        let networks: HashSet<_> =
            kuryr_networks.iter().flat_map(|it| &it.status.net_id).chain(self.terms.network).collect();
        let parents: HashSet<_> = kuryr_nodes.iter().filter_map(|node| Some(&node.parent()?.port)).collect();
        let members = self.objects.balancers.iter().flat_map(|it| it.member_addresses());
        let members: HashSet<_> = members
            .chain(self.objects.ingress_records.iter().flat_map(|it| it.status.members.iter().copied()))
            .collect();
        let unless_in_use = |port: &PortOwnership, status| {
            // A subport has its parent's status, so on one of our trunks ACTIVE shows only that the node is up.
            let is_on_our_trunk = port.parent().is_some_and(|parent| parents.contains(&parent));
            match () {
                () if port.is_active() && !is_on_our_trunk => PLUGGED,
                () if port.addresses().any(|it| members.contains(&it)) => Standing::Held("a load balancer sends to it"),
                () => status,
            }
        };
        let classify_port = |port: &PortOwnership| {
            let Some(owner) = self.owner(&port.description) else {
                if [POD_DEVICE_OWNER, SUBPORT_OWNER].contains(&&*port.device_owner)
                    && port.mark().is_none()
                    && references.names(&port.id)
                {
                    let purpose = holders.get(&port.id).map_or("in a pool".into(), |pod| format!("pod {pod}"));
                    return item(Kind::Port, &port.id, purpose, true, Standing::Wanted);
                }
                let is_here = node_names.contains(&port.host) && networks.contains(&port.network_id);
                (is_here && self.terms.has_pods_in(&port.project_id) && is_left_idle(port, self.terms.tags))
                    .then_some(())?;
                let status = match served.contains(&*port.host) {
                    true => unless_in_use(port, Standing::Orphan("the Python Kuryr left it, and no pool has taken it")),
                    false => Standing::Held("its node's pool takes it once kuryr-daemon runs there"),
                };
                return item(Kind::Port, &port.id, format!("idle on {}", port.host), true, status);
            };
            let status = match (&owner, port.device_owner.as_str()) {
                (Owner::Node(name), NODE_DEVICE_OWNER) if node_names.contains(name) => Standing::Wanted,
                (Owner::Node(_), NODE_DEVICE_OWNER) => Standing::Orphan("its Node is gone"),
                (Owner::Ingress(_), _) => return None,
                _ if !port.is_for_pods() => return None,
                _ if !references.is_orphan(port, self.terms.cluster) => Standing::Wanted,
                (Owner::Pool(name), _) if pools.contains(&**name) => Standing::Unlisted(name.clone()),
                (Owner::Ordinal(_), _) => unless_in_use(port, Standing::Orphan("no StatefulSet keeps it")),
                _ => unless_in_use(port, Standing::Orphan("no pod or pool has it")),
            };
            item(Kind::Port, &port.id, owner, false, status)
        };
        self.resources.ports.iter().filter_map(classify_port).collect()
    }

    /// A leftover port on an address that a Service uses is left to the Service reconciler, which deletes it itself and
    /// knows whether a create call is in progress.
    fn vip_ports(&self) -> Vec<Item> {
        let KubernetesObjects { services, balancers: kuryr_load_balancers, .. } = self.objects;
        let of_services = services.iter().flat_map(|service| &service.spec.cluster_ips);
        let in_use: HashSet<_> = of_services.chain(kuryr_load_balancers.iter().flat_map(|it| &it.spec.ip)).collect();
        let items = self.resources.vip_ports.iter().filter_map(|port| {
            let status = match port.addresses().any(|address| in_use.contains(&address)) {
                true => Standing::Wanted,
                false => Standing::Orphan("Octavia left it, and its load balancer does not exist"),
            };
            item(Kind::Port, &port.id, &port.name, false, status)
        });
        items.collect()
    }

    fn loans(&self) -> Vec<Item> {
        let items = self.resources.ports.iter().filter_map(|port| {
            let owner = port.borrower().filter(|mark| mark.cluster == **self.terms.cluster)?.owner;
            let status = match () {
                () if self.accounts.names(&port.id) || self.accounts.awaits(&owner) => Standing::Wanted,
                () if port.is_active() => PLUGGED,
                () => Standing::Orphan("its pod is gone"),
            };
            item(Kind::BorrowedPort, &port.id, owner, false, status)
        });
        items.collect()
    }

    fn pods_floating_ips(&self) -> Vec<Item> {
        let recorded = self.objects.records.iter().filter_map(|it| Some(&it.choices().floating_ip.as_ref()?.id));
        let is_ours = |port: &&PortOwnership| {
            port.mark().or(port.borrower()).is_some_and(|it| it.cluster == **self.terms.cluster)
        };
        let our_ports: HashSet<_> = self.resources.ports.iter().filter(is_ours).map(|port| &port.id).collect();
        let recorded: HashSet<_> = recorded.collect();
        let items = self.resources.floating_ips.iter().filter_map(|ip| {
            let owner =
                self.owner(&ip.description).filter(|owner| matches!(owner, Owner::Pod(_) | Owner::Ordinal(_)))?;
            // A floating IP that somebody has attached to another port is in use, and is left alone.
            ip.port_id.as_ref().is_none_or(|port| our_ports.contains(port)).then_some(())?;
            let is_wanted = recorded.contains(&ip.id) || self.accounts.awaits(&owner);
            let status = if is_wanted { Standing::Wanted } else { Standing::Orphan("no pod has it") };
            item(Kind::FloatingIp, &ip.id, ip.floating_ip_address, false, status)
        });
        items.collect()
    }

    fn limits(&self) -> Vec<Item> {
        let recorded = self.objects.records.iter().flat_map(|it| &it.choices().qos_policy);
        let used: HashSet<_> =
            recorded.chain(self.resources.ports.iter().flat_map(|port| &port.qos_policy_id)).collect();
        let items = self.resources.qos_policies.iter().filter_map(|policy| {
            let id = &policy.identity.id;
            self.owner(&policy.description).filter(|owner| matches!(owner, Owner::Bandwidth(_)))?;
            let status = if used.contains(id) { Standing::Wanted } else { Standing::Orphan("no pod has it") };
            item(Kind::Limit, id, &policy.identity.name, false, status)
        });
        items.collect()
    }

    fn balancers(&self) -> Vec<Item> {
        let KubernetesObjects { services, balancers: kuryr_load_balancers, .. } = self.objects;
        let services: HashMap<_, _> = services.iter().map(|it| (it.uid(), &**it)).collect();
        let by_service: HashMap<_, _> = kuryr_load_balancers.iter().map(|it| (&*it.spec.service_uid, &**it)).collect();
        let by_id: HashMap<_, _> =
            kuryr_load_balancers.iter().filter_map(|it| Some((it.balancer_id()?, &**it))).collect();
        let items = self.resources.balancers.iter().filter_map(|balancer| {
            let named_by = by_id.get(&balancer.id).copied();
            let Some(uid) = balancers::service_of(balancer.mark(), self.terms.cluster) else {
                balancers::goes_with(balancer, "", named_by, self.terms.cluster).then_some(())?;
                return item(Kind::Balancer, &balancer.id, &balancer.name, true, Standing::Wanted);
            };
            let service = services.get(&*uid).copied();
            let own = by_service.get(&*uid).copied();
            let status = match named_by.is_none() && balancers::is_orphan(&balancer.id, &uid, service, own) {
                false => Standing::Wanted,
                true if balancer.state.is_pending() => Standing::Held("Octavia is busy with it"),
                true => Standing::Orphan("no Service uses it"),
            };
            item(Kind::Balancer, &balancer.id, &balancer.name, false, status)
        });
        items.collect()
    }

    fn floating_ips(&self, load_balancers: &[Item]) -> Vec<Item> {
        let KubernetesObjects { services, balancers: kuryr_load_balancers, .. } = self.objects;
        let uids =
            services.iter().map(|it| it.uid()).chain(kuryr_load_balancers.iter().map(|it| &*it.spec.service_uid));
        let uids: HashSet<_> = uids.collect();
        let recorded: HashMap<_, &KuryrLoadBalancer> =
            kuryr_load_balancers.iter().filter_map(|it| Some((&it.status.public_ip.as_ref()?.ip_id, &**it))).collect();
        let ours: HashSet<_> = load_balancers.iter().map(|item| &item.id).collect();
        let all = self.resources.balancers.iter();
        let vip_ports: HashSet<_> = all.filter(|it| ours.contains(&it.id)).flat_map(|it| &it.vip_port_id).collect();
        let items = self.resources.floating_ips.iter().filter_map(|ip| {
            // A floating IP that somebody has attached to another port is in use, and is left alone.
            ip.port_id.as_ref().is_none_or(|port| vip_ports.contains(port)).then_some(())?;
            let public_ip = recorded.get(&ip.id).and_then(|it| it.status.public_ip.as_ref());
            let status = match balancers::service_of(ip.mark(), self.terms.cluster) {
                Some(uid) if public_ip.is_none() && !uids.contains(&*uid) => Standing::Orphan("its Service is gone"),
                None if !floating::is_inherited(ip, public_ip) => return None,
                _ => Standing::Wanted,
            };
            item(Kind::FloatingIp, &ip.id, ip.floating_ip_address, ip.mark().is_none(), status)
        });
        items.collect()
    }

    fn networks(&self) -> Vec<Item> {
        let KubernetesObjects { namespaces, networks: kuryr_networks, pools, .. } = self.objects;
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
            let Some(uid) = networks::namespace_of(network, self.terms.cluster) else {
                let kuryr_network = by_id.get(id)?;
                networks::goes_with(
                    network,
                    by_name.get(kuryr_network.namespace())?,
                    kuryr_network,
                    self.terms.cluster,
                )
                .then_some(())?;
                return item(Kind::Network, id, name, true, Standing::Wanted);
            };
            let is_awaited = by_uid.get(&*uid).is_some_and(|namespace| match by_namespace.get(namespace.name()) {
                Some(kuryr_network) => kuryr_network.status.net_id.is_none(),
                // The namespace's pods may still run on the network, and its next KuryrNetwork adopts it again.
                None => !namespace.is_terminating(),
            });
            let status = match () {
                () if is_awaited || by_id.contains_key(id) => Standing::Wanted,
                () if in_use.contains(id) => Standing::Held("pods or pools are on it"),
                () => Standing::Orphan("no namespace uses it"),
            };
            item(Kind::Network, id, name, false, status)
        });
        items.collect()
    }

    /// No security group counts as an orphan here. Only the plan of all policies shows which are unused, and the policy
    /// reconciler deletes those.
    fn groups(&self) -> Vec<Item> {
        let kuryr_policies = self.objects.policy_records.iter();
        let by_id: HashMap<_, _> =
            kuryr_policies.filter_map(|it| Some((it.status.security_group_id.as_ref()?, it))).collect();
        // ML2/OVN fails to delete a rule whose remote group is gone, so the peer groups are deleted last.
        let (peers, others): (Vec<_>, Vec<_>) =
            self.resources.groups.iter().partition(|group| group.description.contains(" group=policy/peers/"));
        let items = others.into_iter().chain(peers).filter_map(|group| {
            let id = &group.identity.id;
            let is_marked = self.owner(&group.description).is_some();
            let is_its_own =
                |ObjectKey { namespace, name }| group.description == inherited_description(&namespace, &name);
            (is_marked || by_id.get(id).is_some_and(|it| is_its_own(it.key()))).then_some(())?;
            item(Kind::Group, id, &group.identity.name, !is_marked, Standing::Wanted)
        });
        items.collect()
    }
}
