//! Sets up the networks, subnets, router and security group.

use ipnet::IpNet;
use reqwest::Method;
use serde_json::{Value, json};

use super::identity::Project;
use super::journal::{Action, Journal, PlannedId, id_or_placeholder};
use super::plan::Layout;
use super::vms::Vms;
use super::{Run, plan};
use crate::api::Id;
use crate::api::findings::listed;
use crate::api::neutron::{Direction, Family, Named, Network, Router, SecurityGroup, SecurityGroupRule, Subnet};
use crate::cli::Failure;
use crate::clients::openstack::{Error, Neutron};
use crate::config::options::Opt;
use crate::config::options::kubernetes::CONNECT_NODES;
use crate::config::options::network::{namespace_subnet, neutron_defaults as opt};
use crate::config::{Draft, Located, Origin, Place};
use crate::features::node_network::plan::port::range_not_admitted;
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
    vms: &'a Vms,
    /// The description of every resource that `bootstrap` creates.
    signature: String,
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
    pub(super) async fn ensure_network(
        &mut self,
        neutron: &Neutron,
        project: &Project,
        vms: &Vms,
    ) -> Result<(), Failure> {
        let args = self.args;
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
        let of_nodes = of_nodes.map(|(address, node)| (address.into(), format!("the address of node {node}")));
        let on_vms_router =
            neutron.subnets_on(&Vec::from_iter(vms.router.iter().map(|it| it.identity.id.clone()))).await?;
        let beside_vms =
            on_vms_router.iter().map(|it| (it.cidr, format!("the subnet {} on the VMs' router", it.identity.name)));
        let taken = of_nodes.chain(beside_vms).collect();
        if !vms.ports.is_empty() && vms.router.is_none() && router.value.is_empty() && pods.named.value.is_empty() {
            return Err("The nodes' VMs are on no router that the project sees, so they could not reach a new pod \
                        network. Put their subnet on a router, or pass a subnet that they reach with --pod-subnet"
                .into());
        }

        let signature = plan::signature(self.cluster_id);
        let mut builder = Builder { neutron, project, vms, signature, journal: &mut self.journal, conf, taken };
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
        let is_filtered = vms.ports.iter().any(|port| port.has_port_security());
        let closed = range_not_admitted(&Vec::from_iter(pods.iter().map(|it| it.cidr)), &vms.rules);
        let subnets = Vec::from_iter(pods.into_iter().chain(services));
        builder.router(&router, &subnets, external).await?;
        builder.group(&groups, &subnets, (!is_open).then_some(&args.admit)).await?;
        if let Some(range) = closed.filter(|_| is_filtered) {
            let detail = format!("they do not admit {range}, so pods reach no more of a node than any client does");
            self.journal.note(Action::Skip, "rules", "the VMs'", detail);
        }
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
    async fn existing<T: Named>(&self, name: &str, fits: impl Fn(&T) -> bool) -> Result<Option<T>, Failure> {
        let mut found: Vec<T> = self.neutron.list(&[("name", name)]).await?;
        found.retain(|it| it.identity().project_id == id_or_placeholder(&self.project.id) && fits(it));
        if found.len() > 1 {
            return Err(
                format!("The project has {} of the {} {name}. Delete or rename one", found.len(), T::NOUN).into()
            );
        }
        Ok(found.pop())
    }

    /// A tenant has one project for all its clusters, and each of them gets resources of its own.
    fn may_reuse(&self, description: &str) -> bool {
        !self.project.is_tenants || description == self.signature || plan::cluster_in_signature(description).is_none()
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
        fields["description"] = json!(self.signature);
        fields
    }

    async fn create<T: Named>(&mut self, name: &str, fields: Value, detail: &str) -> Result<PlannedId, Failure> {
        let create = self.neutron.create::<T>(self.with_common_fields(name, fields));
        let made = self.journal.change((Action::Create, T::NOUN, name), detail, create).await?;
        Ok(made.map(|it| it.identity().id.clone()))
    }

    async fn external(&mut self, named: &Located<Vec<String>>) -> Result<PlannedId, Failure> {
        let found: Vec<Network> = match self.vms.router.as_ref().and_then(|router| router.gateway.as_ref()) {
            _ if !named.value.is_empty() => self.finder().find_all(named).await?,
            Some(gateway) => self.neutron.list_any("id", &[&gateway.network_id]).await?,
            None => self.neutron.list(&[("router:external", "true")]).await?,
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
                let (id, cidr) = match self
                    .existing(&name, |it: &Subnet| Some(&it.network_id) == network.as_ref())
                    .await?
                {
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
            if network.description == self.signature && owner != id_or_placeholder(&self.project.id) {
                let remedy = "Leave --project out, or take the subnets and the group out of kuryr.conf";
                return Err(set.named.place.problem(format!("it was made for the project {owner}"), remedy).into());
            }
            for subnet in found {
                check(&subnet)?;
                let id = self.keep(&subnet, &subnet.cidr.to_string());
                let is_own = network.description == self.signature;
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
        let fields = self.with_common_fields(name, json!({}));
        let Some(found) = self.existing(name, |it: &Network| self.may_reuse(&it.description)).await? else {
            let create = async {
                let network: Network = self.neutron.create(fields).await?;
                // Neutron refuses a subport whose MTU is larger than its parent's. The default is known only now.
                if let Some(mtu) = self.vms.mtu.filter(|mtu| network.mtu.is_some_and(|own| own > *mtu)) {
                    let path = ["networks", network.identity.id.as_str()];
                    self.neutron.write(Method::PUT, &path, Some(json!({"network": {"mtu": mtu}}))).await?;
                }
                Ok::<_, Error>(network.identity.id)
            };
            return Ok(self.journal.change((Action::Create, Network::NOUN, name), "", create).await?);
        };
        if let Some(other) =
            plan::cluster_in_signature(&found.description).filter(|_| found.description != self.signature)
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
            None if self.vms.router.is_some() => self.vms.router.clone(),
            None => self.existing(name, |it: &Router| self.may_reuse(&it.description)).await?,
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
        let lacks_gateway = found.is_none_or(|it| it.gateway.is_none() && it.description == self.signature);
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
        } else if let Some(found) =
            self.existing(DEFAULT_NAME, |it: &SecurityGroup| self.may_reuse(&it.description)).await?
        {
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
        let own_ranges = Vec::from_iter(subnets.iter().map(|it| it.cidr));
        // Kubelet's probes come from the address of a node's VM.
        let admitted_with_vms =
            admitted.map(|it| [it, &Vec::from_iter(self.vms.subnets.iter().map(|it| it.cidr))].concat());
        let rules = plan::base_rules(&own_ranges, admitted_with_vms.as_deref());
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
