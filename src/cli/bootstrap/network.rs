//! Sets up the quotas, networks, subnets, router and security group.

use std::sync::Arc;

use ipnet::IpNet;
use serde_json::{Map, Value, json};

use super::identity::Project;
use super::journal::{Action, Journal, PlannedId, id_or_placeholder};
use super::plan::{Layout, OCTAVIA_LIMITS};
use super::{Run, plan};
use crate::api::Id;
use crate::api::findings::listed;
use crate::api::neutron::{Direction, Family, Named, Network, Router, SecurityGroup, SecurityGroupRule, Subnet};
use crate::cli::Failure;
use crate::clients::openstack::{Neutron, Octavia, Session};
use crate::config::options::Opt;
use crate::config::options::kubernetes::CONNECT_NODES;
use crate::config::options::network::{namespace_subnet, neutron_defaults as opt};
use crate::config::{Draft, Located, Origin, Place};
use crate::shared::topology::controller::finder::Finder;
use crate::shared::topology::plan::resources::{check_external, check_service_range, common_network};

const DEFAULT_NAME: &str = "kuryr";

/// A subnet that exists, or that a dry run would create.
struct PlannedSubnet {
    id: PlannedId,
    name: String,
    cidr: IpNet,
    /// Whether `bootstrap` created the subnet, and so may attach it to a router without `--router`.
    is_own: bool,
}

/// Describes either the pods' subnets or the Services' subnets.
struct SubnetSet {
    option: &'static Opt,
    named: Located<Vec<String>>,
    default_name: &'static str,
    /// What to tell the operator if a new subnet would overlap another range.
    remedy: &'static str,
}

struct Builder<'a> {
    neutron: &'a Neutron,
    project: &'a Project,
    journal: &'a mut Journal,
    conf: &'a mut Draft,
    /// The ranges that a new subnet must not overlap, each with a description.
    taken: Vec<(IpNet, String)>,
}

/// Returns the values of a command-line flag, or else those of the matching option in `kuryr.conf`.
fn flag_or_option(
    flag: &'static str,
    given: impl IntoIterator<Item = String>,
    conf: &Draft,
    opt: &Opt,
) -> Located<Vec<String>> {
    let place = Place::outside_the_file(Origin::Default, flag);
    Some(Located { value: Vec::from_iter(given), place })
        .filter(|it| !it.value.is_empty())
        .unwrap_or_else(|| conf.list(opt))
}

fn is_flag(named: &Located<Vec<String>>) -> bool {
    named.place.section.is_empty()
}

impl Run<'_> {
    pub(super) async fn ensure_network(&mut self, session: &Arc<Session>, project: &Project) -> Result<(), Failure> {
        let args = self.args;
        let neutron = &Neutron::new(session.clone());
        let conf = &mut self.files.conf;
        let cluster_ips = match args.service_range.as_slice() {
            [] => self.cluster.probe_service_ranges().await?,
            given => plan::validate_service_ranges(given, &self.cluster.service_ranges().await?)?,
        };
        let services = SubnetSet {
            option: opt::SERVICE_SUBNET,
            named: flag_or_option("--service-subnet", args.service_subnet.clone(), conf, opt::SERVICE_SUBNET),
            default_name: "kuryr-services",
            remedy: "It must be larger than the Service range. Make one that fits, and pass it with --service-subnet",
        };
        let pods = SubnetSet {
            option: opt::POD_SUBNET,
            named: flag_or_option("--pod-subnet", args.pod_subnet.clone(), conf, opt::POD_SUBNET),
            default_name: "kuryr-pods",
            remedy: "Pass another with --pod-range",
        };
        let router = flag_or_option("--router", args.router.clone(), conf, namespace_subnet::POD_ROUTER);
        let external = flag_or_option("--external-network", args.external_network.clone(), conf, opt::EXTERNAL_NETWORK);
        let groups = flag_or_option("--security-group", args.security_group.clone(), conf, opt::POD_SECURITY_GROUPS);
        let of_nodes = self.nodes.iter().flat_map(|node| node.addresses.iter().map(move |it| (*it, node.key())));
        let taken = of_nodes.map(|(address, node)| (address.into(), format!("the address of node {node}"))).collect();

        let mut builder = Builder { neutron, project, journal: &mut self.journal, conf, taken };
        builder.quotas(session, self.nodes.len()).await?;
        let external = builder.external(&external).await?;
        let services = builder.subnets(&services, plan::service_layouts(&cluster_ips), &cluster_ips).await?;
        let pods = builder.subnets(&pods, plan::pod_layouts(&args.pod_range, &cluster_ips), &[]).await?;
        if let Some(unmet) = args.pod_range.iter().find(|range| pods.iter().all(|it| it.cidr != range.trunc())) {
            let present = listed(pods.iter().map(|it| it.cidr));
            return Err(format!("The pods have {present} already, and not {unmet}. Leave --pod-range out").into());
        }
        let of_services = Vec::from_iter(services.iter().map(|it| (it.cidr, "the Service subnet".into())));
        pods.iter().try_for_each(|it| plan::check_free(it.cidr, &of_services))?;
        // Others may be able to reach a network that we did not create, so its pods are not opened to everybody.
        let is_open = args.admit.is_empty() && pods.iter().all(|it| it.is_own);
        let subnets = Vec::from_iter(pods.into_iter().chain(services));
        builder.router(&router, &subnets, external).await?;
        builder.group(&groups, &subnets, (!is_open).then_some(&args.admit)).await?;
        if !self.files.conf.is_on(CONNECT_NODES) {
            self.journal.note(Action::Skip, "option", "connect_nodes", "it is off, so probes need routes of your own");
        }
        Ok(())
    }
}

impl<'a> Builder<'a> {
    fn finder(&self) -> Finder<'a> {
        Finder { neutron: self.neutron, project: self.project.id.as_ref() }
    }

    /// Finds the resource of this name in our project, whether an earlier run or the operator created it.
    async fn existing<T: Named>(&self, name: &str) -> Result<Option<T>, Failure> {
        let mut found: Vec<T> = self.neutron.list(&[("name", name)]).await?;
        found.retain(|it| it.identity().project_id == id_or_placeholder(&self.project.id));
        if found.len() > 1 {
            return Err(
                format!("The project has {} of the {} {name}. Delete or rename one", found.len(), T::NOUN).into()
            );
        }
        Ok(found.pop())
    }

    fn keep<T: Named>(&mut self, found: &T, detail: &str) -> PlannedId {
        let id = &found.identity().id;
        let name = Some(found.identity().name.as_str()).filter(|name| !name.is_empty()).unwrap_or(id.as_str());
        self.journal.note(Action::Keep, T::NOUN, name, if detail.is_empty() { id.as_str() } else { detail });
        Some(id.clone())
    }

    /// Adds the name, the project and our description to the fields of a new resource.
    fn with_common_fields(&self, name: &str, mut fields: Value) -> Value {
        fields["name"] = json!(name);
        fields["project_id"] = json!(self.project.id);
        fields["description"] = json!(self.project.signature);
        fields
    }

    async fn create<T: Named>(&mut self, name: &str, fields: Value, detail: &str) -> Result<PlannedId, Failure> {
        let create = self.neutron.create::<T>(self.with_common_fields(name, fields));
        let made = self.journal.change((Action::Create, T::NOUN, name), detail, create).await?;
        Ok(made.map(|it| it.identity().id.clone()))
    }

    async fn quotas(&mut self, session: &Arc<Session>, nodes: usize) -> Result<(), Failure> {
        let octavia = session.has_octavia().await?.then(|| Octavia::new(session.clone()));
        // In a dry run the project may not exist yet. An unknown project has the default quotas, just as a new one
        // will.
        let project = &id_or_placeholder(&self.project.id).parse()?;
        let summary = |raised: &Map<_, _>| listed(raised.iter().map(|(name, limit)| format!("{name} {limit}")));
        let raised = plan::raised_limits(&self.neutron.quota_limits(project).await?, &plan::neutron_limits(nodes));
        if raised.is_empty() {
            self.journal.note(Action::Keep, "quota", "Neutron", "");
        } else {
            let raise = self.neutron.set_quota_limits(project, json!(raised));
            self.journal.change((Action::Update, "quota", "Neutron"), summary(&raised), raise).await?;
        }
        let Some(octavia) = octavia else {
            self.journal.note(Action::Skip, "quota", "Octavia", "the cloud has none, so Services need kube-proxy");
            return Ok(());
        };
        match octavia.quota_limits(project).await.map(|limits| plan::raised_limits(&limits, OCTAVIA_LIMITS)) {
            // This does not fail the run, because pods work without Octavia.
            Err(error) => self.journal.note(Action::Skip, "quota", "Octavia", error),
            Ok(raised) if raised.is_empty() => self.journal.note(Action::Keep, "quota", "Octavia", ""),
            Ok(raised) => {
                let raise = octavia.set_quota_limits(project, json!(raised));
                self.journal.change((Action::Update, "quota", "Octavia"), summary(&raised), raise).await?;
            }
        }
        Ok(())
    }

    async fn external(&mut self, named: &Located<Vec<String>>) -> Result<PlannedId, Failure> {
        let found: Vec<Network> = match named.value.is_empty() {
            true => self.neutron.list(&[("router:external", "true")]).await?,
            false => self.finder().find_all(named).await?,
        };
        let [network] = found.as_slice() else {
            let why = format!("the cloud has {}; without --external-network, pods have no way out", found.len());
            self.journal.note(Action::Skip, "network", "external", why);
            return Ok(None);
        };
        check_external(network, &named.place).map_or(Ok(()), Err)?;
        let subnets: Vec<Subnet> = self.neutron.list(&[("network_id", network.identity.id.as_str())]).await?;
        self.taken.extend(subnets.iter().map(|subnet| (subnet.cidr, "the external network".into())));
        if is_flag(named) || named.value.is_empty() {
            self.conf.set(opt::EXTERNAL_NETWORK, network.identity.id.as_str())?;
        }
        Ok(self.keep(network, "external"))
    }

    async fn subnets(
        &mut self,
        set: &SubnetSet,
        layouts: Result<Vec<Layout>, String>,
        cluster_ips: &[IpNet],
    ) -> Result<Vec<PlannedSubnet>, Failure> {
        let mut planned = Vec::new();
        let check = |subnet: &Subnet| check_service_range(subnet, cluster_ips, &set.named.place).map_or(Ok(()), Err);
        if set.named.value.is_empty() {
            let layouts = layouts?;
            let network = self.ensure_own_network(set.default_name).await?;
            for layout in layouts {
                let name = format!("{}{}", set.default_name, if layout.cidr.addr().is_ipv4() { "" } else { "-v6" });
                let (id, cidr) = match self.existing::<Subnet>(&name).await? {
                    Some(found) => check(&found).map(|()| (self.keep(&found, &found.cidr.to_string()), found.cidr))?,
                    None => (self.new_subnet(set, &name, &network, &layout).await?, layout.cidr),
                };
                planned.push(PlannedSubnet { id, name, cidr, is_own: true });
            }
        } else {
            let found: Vec<Subnet> = self.finder().find_all(&set.named).await?;
            let network: Network =
                self.finder().find(common_network(&found, &set.named.place)?.as_str(), &set.named.place).await?;
            let owner = &network.identity.project_id;
            if network.description == self.project.signature && owner != id_or_placeholder(&self.project.id) {
                let remedy = "Leave --project out, or take the subnets and the group out of kuryr.conf";
                return Err(set.named.place.problem(format!("it was made for the project {owner}"), remedy).into());
            }
            for subnet in found {
                check(&subnet)?;
                let id = self.keep(&subnet, &subnet.cidr.to_string());
                let is_own = network.description == self.project.signature;
                planned.push(PlannedSubnet { id, name: subnet.identity.name, cidr: subnet.cidr, is_own });
            }
        }
        if is_flag(&set.named) || set.named.value.is_empty() {
            self.conf.set(set.option, &Vec::from_iter(planned.iter().map(|it| id_or_placeholder(&it.id))).join(","))?;
        }
        self.taken.extend(planned.iter().map(|it| (it.cidr, format!("the subnet {}", it.name))));
        Ok(planned)
    }

    async fn ensure_own_network(&mut self, name: &str) -> Result<PlannedId, Failure> {
        let Some(found) = self.existing::<Network>(name).await? else {
            return self.create::<Network>(name, json!({}), "").await;
        };
        if let Some(other) =
            plan::cluster_in_signature(&found.description).filter(|_| found.description != self.project.signature)
        {
            let remedy = "Give this cluster a project and a user of its own, with --project and --user";
            return Err(format!("The network {name} was made for another cluster, {other}. {remedy}").into());
        }
        Ok(self.keep(&found, ""))
    }

    async fn new_subnet(
        &mut self,
        set: &SubnetSet,
        name: &str,
        network: &PlannedId,
        layout: &Layout,
    ) -> Result<PlannedId, Failure> {
        plan::check_free(layout.cidr, &self.taken).map_err(|clash| format!("For {name}, {clash}. {}", set.remedy))?;
        let version = if Family::of(layout.cidr.addr()) == Family::IPv4 { 4 } else { 6 };
        let mut fields =
            json!({"network_id": network, "cidr": layout.cidr, "ip_version": version, "enable_dhcp": false});
        let mut detail = layout.cidr.to_string();
        if let Some(allocation) = layout.allocation {
            fields["gateway_ip"] = json!(allocation.gateway);
            fields["allocation_pools"] = json!([{"start": allocation.first, "end": allocation.last}]);
            detail += &format!("; Neutron keeps to {}-{}", allocation.first, allocation.gateway);
        }
        self.create::<Subnet>(name, fields, &detail).await
    }

    async fn router(
        &mut self,
        named: &Located<Vec<String>>,
        subnets: &[PlannedSubnet],
        external: PlannedId,
    ) -> Result<(), Failure> {
        let mut unattached = Vec::new();
        let mut present = Vec::new();
        for subnet in subnets {
            let routers =
                if let Some(id) = &subnet.id { self.neutron.routers_of(id).await? } else { Default::default() };
            if routers.is_empty() && (subnet.is_own || is_flag(named)) {
                unattached.push(subnet);
            } else if routers.is_empty() {
                self.journal.note(
                    Action::Skip,
                    "interface",
                    &subnet.name,
                    "it has no router, which Services need; pass --router",
                );
            }
            present.extend(routers);
        }
        let name = named.value.first().map_or(DEFAULT_NAME, String::as_str);
        let found: Option<Router> = match named.value.first().map(String::as_str).or(present.first().map(Id::as_str)) {
            Some(reference) if is_flag(named) && self.neutron.find::<Router>(reference).await?.is_empty() => None,
            Some(reference) => Some(self.finder().find(reference, &named.place).await?),
            None if unattached.is_empty() => return Ok(()),
            None => self.existing(name).await?,
        };
        let gateway_network = found.as_ref().and_then(|it| it.gateway.as_ref()).map(|it| &it.network_id);
        if let Some((present, wanted)) =
            gateway_network.zip(external.as_ref()).filter(|(present, wanted)| present != wanted)
        {
            let remedy = "Pass that as --external-network, or move the gateway with `openstack router set`";
            return Err(format!("The router's gateway is on {present}, and not on {wanted}. {remedy}").into());
        }
        let router = match &found {
            Some(found) => self.keep(found, ""),
            None => self.create::<Router>(name, json!({}), "").await?,
        };
        let router = &id_or_placeholder(&router).parse()?;
        let lacks_gateway = found.is_none_or(|it| it.gateway.is_none() && it.description == self.project.signature);
        if let Some(network) = external.filter(|_| lacks_gateway) {
            self.journal
                .change((Action::Create, "gateway", name), "", self.neutron.set_gateway(router, &network))
                .await?;
        }
        for subnet in unattached {
            let subnet_id = &id_or_placeholder(&subnet.id).parse()?;
            let join = self.neutron.add_router_interface(router, subnet_id);
            self.journal.change((Action::Create, "interface", &subnet.name), "", join).await?;
        }
        Ok(())
    }

    async fn group(
        &mut self,
        named: &Located<Vec<String>>,
        subnets: &[PlannedSubnet],
        admitted: Option<&[IpNet]>,
    ) -> Result<(), Failure> {
        let is_named = !named.value.is_empty();
        let ids = if is_named {
            let found: Vec<SecurityGroup> = self.finder().find_all(named).await?;
            Vec::from_iter(found.iter().map(|group| self.keep(group, "")))
        } else if let Some(found) = self.existing::<SecurityGroup>(DEFAULT_NAME).await? {
            vec![self.keep(&found, "")]
        } else {
            let create =
                self.neutron.create_security_group::<SecurityGroup>(self.with_common_fields(DEFAULT_NAME, json!({})));
            let made = self.journal.change((Action::Create, SecurityGroup::NOUN, DEFAULT_NAME), "", create).await?;
            vec![made.map(|group| group.identity.id)]
        };
        let mut present: Vec<SecurityGroupRule> =
            self.neutron.list_any("security_group_id", &Vec::from_iter(ids.iter().flatten())).await?;
        present.retain(|it| it.rule.direction == Direction::Ingress);
        let rules = plan::base_rules(&Vec::from_iter(subnets.iter().map(|it| it.cidr)), admitted);
        let ids = Vec::from_iter(ids.iter().map(id_or_placeholder)).join(",");
        let is_as_asked = present.len() == rules.len() && present.iter().all(|it| rules.contains(&it.rule));
        if present.is_empty() && !is_named {
            let sources = listed(rules.iter().map(|it| it.remote_ip_prefix.unwrap_or(it.ethertype.all_addresses())));
            let group = &ids.parse()?;
            let add = self.neutron.create_rules(group, id_or_placeholder(&self.project.id), &rules);
            self.journal.change((Action::Create, "rules", DEFAULT_NAME), format!("admit {sources}"), add).await?;
        } else if admitted.is_some_and(|asked| !asked.is_empty()) && !is_as_asked {
            let remedy = format!("Change its rules yourself: see `openstack security group rule list {ids}`");
            return Err(format!("--admit is for a new group, and the pods have one. {remedy}").into());
        }
        if is_flag(named) || !is_named {
            self.conf.set(opt::POD_SECURITY_GROUPS, &ids)?;
        }
        Ok(())
    }
}
