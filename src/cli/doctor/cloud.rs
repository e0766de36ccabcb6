//! Checks what the controller needs from OpenStack.

use std::collections::BTreeSet;
use std::sync::Arc;

use ipnet::IpNet;

use super::provider::OvnChecker;
use super::rights::Usage;
use super::{plan, rights};
use crate::api::Id;
use crate::api::findings::Verdict::{Failed, Ok as Passed, Skipped, Warning};
use crate::api::findings::{Finding, listed};
use crate::api::ingress::IngressClass;
use crate::api::kuryr_load_balancer::KuryrLoadBalancer;
use crate::api::kuryr_node::{KuryrNode, Node};
use crate::api::mark::{Mark, Owner};
use crate::api::neutron::{Family, Network, Router, SecurityGroupRule, Subnet};
use crate::api::pod_network::NeutronDefaults;
use crate::clients::kubernetes::Cluster;
use crate::clients::openstack::{Barbican, Error, Keystone, Neutron, Octavia, Session};
use crate::config::{ControllerSettings, Credentials};
use crate::features::ingress::plan::HANDLER_DISABLED;
use crate::features::services::plan::capabilities::WITHOUT_OCTAVIA;
use crate::features::services::plan::explain::node_proxy_finding;
use crate::gc::inventory;
use crate::runtime::clock;
use crate::shared::load_balancer::controller::find_provider;
use crate::shared::load_balancer::plan::provider::choose_l7_provider;
use crate::shared::ports::plan::nesting;
use crate::shared::restore_counter::controller::StoredCounters;
use crate::shared::restore_counter::plan::OPENSTACK_IS_AHEAD;
use crate::shared::topology::controller::finder::{Finder, find_defaults};
use crate::shared::topology::plan::resources;

type CheckResult = Result<Vec<Finding>, Error>;

struct CloudChecker<'a> {
    settings: &'a ControllerSettings,
    /// This field and the next three are empty if Kubernetes cannot be read. Another check reports that failure.
    nodes: Vec<Node>,
    kuryr_nodes: Vec<KuryrNode>,
    cluster_ips: Vec<IpNet>,
    balancers: Vec<KuryrLoadBalancer>,
    session: Arc<Session>,
    neutron: Neutron,
    defaults: NeutronDefaults,
}

/// Turns a check's error into a finding. It counts as a failure, unless the cloud only hides the answer from this user.
pub fn or_failure(subject: &str, found: CheckResult) -> Vec<Finding> {
    found.unwrap_or_else(|error| {
        let is_withheld = error.refusal().is_some_and(|it| matches!(it.status.as_u16(), 403 | 404));
        vec![match is_withheld {
            true => Skipped.on(subject, "not checked, because the cloud does not show this to Kuryr's user"),
            false => Failed.on(subject, with_remedy(&error)),
        }]
    })
}

fn with_remedy(error: &Error) -> String {
    let remedy = if error.is_outage() { " Check that it runs, and its URL in kuryr.conf or the catalog." } else { "" };
    format!("{error}{remedy}")
}

pub async fn check(settings: &ControllerSettings, cluster: Option<&Cluster>, found: &mut Vec<Finding>) {
    let checker = match CloudChecker::connect(settings, cluster, found).await {
        Ok(checker) => checker,
        Err((subject, error)) => return found.push(Failed.on(subject, with_remedy(&error))),
    };
    let neutron = &checker.neutron;
    let defaults = &checker.defaults;
    let project = checker.defaults.project.as_ref();
    let mut add = |subject, more: CheckResult| found.extend(or_failure(subject, more));
    add("OpenStack rights", checker.rights().await);
    add("Pod network", checker.pod_network().await);
    add("Quota", neutron.quotas(project).await.map(|rooms| plan::quotas(&rooms, project, settings)));
    add("Addresses", neutron.ip_availabilities(defaults).await.map(|subnets| plan::addresses(&subnets)));
    add("Nodes", checker.hosts().await);
    if settings.services.enabled {
        add("Services", checker.services().await);
        add("External network", checker.external().await);
    }
    let classes: Vec<IngressClass> = match cluster {
        Some(cluster) => cluster.list().await.unwrap_or_default(),
        None => Vec::new(),
    };
    // The shipped `kuryr.conf` enables Ingresses, so the cloud must support them only if an IngressClass is ours.
    if classes.iter().any(|class| class.is_ours) {
        add("Ingress", checker.ingress().await);
    }
    if let Some(cluster) = cluster {
        found.extend(stopped_collector(settings, cluster, neutron, project).await);
    }
}

/// Returns a failure if the collector has stopped because etcd was restored. An error in reading the restore counter is
/// ignored, because the other checks report its cause.
pub async fn stopped_collector(
    settings: &ControllerSettings,
    cluster: &Cluster,
    neutron: &Neutron,
    project: Option<&Id>,
) -> Option<Finding> {
    let id = cluster.id(settings.cluster_id.as_deref()).await.ok()?;
    let stored = StoredCounters::read::<inventory::Error>(cluster, &id, neutron, project).await.ok()?;
    stored.counters.is_openstack_ahead().then(|| Failed.on("Collector", OPENSTACK_IS_AHEAD))
}

async fn login(settings: &ControllerSettings, session: &Arc<Session>) -> CheckResult {
    const CREDENTIALS: &str = "OpenStack credentials";
    let grant = session.account().auth_token().await?;
    let user = grant.bearer.user["name"].as_str().unwrap_or("USER");
    let roles = grant.bearer.role_names();
    let mut found = vec![Passed.on("Keystone", format!("logged in as {user}"))];
    if matches!(settings.cloud.credentials.value, Credentials::Token(_)) {
        found.push(Warning.on(
            CREDENTIALS,
            "They are a token, which ends within hours. Use a password or an application credential.",
        ));
    } else {
        let remedy = "Put new ones into kuryr.conf, and run `systemctl reload kuryr-controller`";
        let end = Keystone::new(session.clone()).login_expiry().await;
        found
            .extend(or_failure(CREDENTIALS, end.map(|end| vec![plan::expiry(CREDENTIALS, end, clock::now(), remedy)])));
    }
    found.push(Passed.on("OpenStack roles", listed(&roles)));
    Ok(found)
}

impl<'a> CloudChecker<'a> {
    /// Runs the checks that all others depend on, and fetches what those need.
    async fn connect(
        settings: &'a ControllerSettings,
        cluster: Option<&Cluster>,
        found: &mut Vec<Finding>,
    ) -> Result<Self, (&'static str, Error)> {
        let session = Session::new(settings.cloud.clone()).map_err(|problem| ("Keystone", problem.into()))?;
        let neutron = Neutron::new(session.clone());
        found.extend(login(settings, &session).await.map_err(|error| ("Keystone", error))?);
        found.extend(plan::extensions(&neutron.extensions().await.map_err(|error| ("Neutron", error))?, settings));
        let defaults = find_defaults(&session, &settings.pods).await.map_err(|error| ("Pod network", error))?;
        let (nodes, kuryr_nodes, cluster_ips, balancers) = match cluster {
            Some(cluster) => {
                let (nodes, kuryr_nodes, ranges) =
                    tokio::join!(cluster.list(), cluster.list(), cluster.service_ranges());
                let balancers = cluster.list().await.unwrap_or_default();
                (nodes.unwrap_or_default(), kuryr_nodes.unwrap_or_default(), ranges.unwrap_or_default(), balancers)
            }
            None => Default::default(),
        };
        Ok(Self { settings, nodes, kuryr_nodes, cluster_ips, balancers, session, neutron, defaults })
    }

    fn finder(&self) -> Finder<'_> {
        Finder { neutron: &self.neutron, project: self.defaults.project.as_ref() }
    }

    async fn rules(&self) -> Result<Vec<SecurityGroupRule>, Error> {
        self.neutron.list_any("security_group_id", &self.defaults.security_groups).await
    }

    async fn rights(&self) -> CheckResult {
        let ControllerSettings { drivers, services, .. } = self.settings;
        let of_nodes = self.nodes.iter().filter_map(|node| nesting::driver_of(node, drivers).ok());
        let pod_subnets = Vec::from_iter(self.defaults.shared_subnets().iter().take(1).map(|subnet| &subnet.id));
        let usage = Usage {
            drivers: of_nodes.chain(self.nodes.is_empty().then_some(drivers.default)).collect(),
            pod_subnet: self.neutron.list_any("id", &pod_subnets).await?.pop(),
            vm_networks: self.kuryr_nodes.iter().filter_map(|node| Some(node.parent()?.network.clone())).collect(),
            connects_nodes: services.connect_nodes,
            serves_services: services.enabled,
        };
        rights::check(&self.session, &usage).await
    }

    async fn pod_network(&self) -> CheckResult {
        let settings = self.settings;
        let ranges = self.defaults.pod_ranges();
        let mut found = plan::overlaps(&ranges, &self.cluster_ips, &self.nodes);
        found.extend(self.defaults.shared.as_ref().map(|network| {
            match resources::check_mtu(&settings.pods.mtu_limit, network) {
                Some(problem) => Warning.on("MTU", problem),
                None => Passed.on("MTU", network.mtu.map_or("not published".into(), |mtu| mtu.to_string())),
            }
        }));
        let is_needed = settings.enforce_policies || settings.services.connect_nodes;
        found.push(plan::pod_rule(&ranges, &self.defaults.security_groups, &self.rules().await?, is_needed));
        let groups = self.neutron.list_any("id", &self.defaults.security_groups).await?;
        found.extend(plan::stateless(&groups, settings));
        Ok(found)
    }

    async fn hosts(&self) -> CheckResult {
        if self.nodes.is_empty() {
            return Ok(vec![Skipped.on("Nodes", "Kubernetes shows none")]);
        }
        let agents = self.neutron.list(&[]).await.unwrap_or_default();
        Ok([
            plan::hosts(&self.nodes, &self.kuryr_nodes, &agents),
            nesting::label_findings(&self.nodes, &self.settings.drivers),
        ]
        .concat())
    }

    async fn ingress(&self) -> CheckResult {
        if !self.settings.ingress.enabled {
            return Ok(vec![Warning.on("Ingress", HANDLER_DISABLED)]);
        }
        let offered = Octavia::new(self.session.clone()).providers().await?;
        let provider = choose_l7_provider(self.settings.ingress.provider.as_deref(), &offered);
        let nobody = Mark { cluster: "doctor".into(), owner: Owner::Ingress("none".into()) };
        let tls = match Barbican::new(self.session.clone()).certificates(&nobody).await {
            Ok(_) => Passed.on("Ingress TLS", "Barbican answers"),
            Err(error) => {
                Warning.on("Ingress TLS", format!("{error} TLS needs Barbican, and the role admin or creator."))
            }
        };
        Ok(vec![Finding::of("Ingress", provider.map(|name| format!("the provider {name}"))), tls])
    }

    async fn pod_routers(&self) -> Result<BTreeSet<Id>, Error> {
        let mut routers = BTreeSet::from_iter(self.defaults.namespaces.as_ref().map(|it| it.router.clone()));
        for subnet in self.defaults.shared_subnets() {
            routers.extend(self.neutron.routers_of(&subnet.id).await?);
        }
        Ok(routers)
    }

    async fn services(&self) -> CheckResult {
        let services = &self.settings.services;
        if services.subnets.value.is_empty() || !self.session.has_octavia().await? {
            if let Some(finding) = node_proxy_finding("Services", self.kuryr_nodes.iter()) {
                return Ok(vec![finding]);
            }
            let cause = if services.subnets.value.is_empty() {
                "service_subnet is not set"
            } else {
                "The cloud has no Octavia"
            };
            return Ok(vec![
                Failed.on("Services", format!("{cause}, and no node serves Services. {WITHOUT_OCTAVIA}.")),
            ]);
        }
        let subnets: Vec<Subnet> = self.finder().find_all(&services.subnets).await?;
        let ranges = &self.cluster_ips;
        let clashes =
            subnets.iter().filter_map(|subnet| resources::check_service_range(subnet, ranges, &services.subnets.place));
        let mut found = match ranges.is_empty() {
            true => vec![Skipped.on("Service range", "Kubernetes does not publish it before 1.33")],
            false => plan::or_ok(clashes.map(|it| Failed.on("Service range", it)), "Service range", listed(ranges)),
        };
        let mut attached = Vec::new();
        for subnet in subnets.iter().filter(|it| self.defaults.families().contains(&Family::of(it.cidr.addr()))) {
            attached.push((subnet, self.neutron.routers_of(&subnet.identity.id).await?));
        }
        let routers = self.pod_routers().await?;
        let mut disabled: Vec<Router> = self.neutron.list_any("id", &Vec::from_iter(&routers)).await?;
        disabled.retain(|router| router.admin_state_up == Some(false));
        found.push(match disabled.first().map(|router| &router.identity.id) {
            Some(id) => Failed.on("Router", format!("It is disabled. Run `openstack router set --enable {id}`.")),
            None => plan::routing(&routers, &attached),
        });
        found.extend(or_failure(
            "Octavia",
            self.provider(attached.into_iter().map(|(it, _)| it.clone()).collect()).await,
        ));
        Ok(found)
    }

    async fn provider(&self, service_subnets: Vec<Subnet>) -> CheckResult {
        let settings = &self.settings.services.balancers;
        let octavia = &Octavia::new(self.session.clone());
        let in_use = self.balancers.iter().map(KuryrLoadBalancer::provider);
        let (provider, warning) = find_provider(octavia, settings, in_use).await?;
        let mut found = vec![
            warning.map_or(Passed.on("Octavia", format!("provider {}", provider.name)), |it| Warning.on("Octavia", it)),
        ];
        if provider.is_ovn() {
            let checker = OvnChecker { neutron: &self.neutron, octavia, settings, defaults: &self.defaults };
            found.extend(checker.check(&provider, &service_subnets, &self.balancers).await?);
        } else {
            let sources = match settings.members_on_own_subnet {
                true => self.finder().find_all(&self.settings.pods.subnets).await?,
                false => service_subnets,
            };
            found.push(plan::amphora_rule(&sources, &self.defaults.security_groups, &self.rules().await?));
        }
        Ok(found)
    }

    async fn external(&self) -> CheckResult {
        const SUBJECT: &str = "External network";
        let Some(named) = self.settings.services.external_network.clone().transpose() else {
            return Ok(vec![Skipped.on(SUBJECT, "external_svc_net is not set, so no Service gets a floating IP")]);
        };
        let network: Network = self.finder().find(&named.value, &named.place).await?;
        resources::check_external(&network, &named.place).map_or(Ok(()), Err)?;
        let routers: Vec<Router> = self.neutron.list_any("id", &Vec::from_iter(self.pod_routers().await?)).await?;
        let leads_there =
            |router: &Router| router.gateway.as_ref().is_some_and(|it| it.network_id == network.identity.id);
        Ok(vec![match routers.first().filter(|_| !routers.iter().any(leads_there)) {
            None => Passed.on(SUBJECT, &network.identity.name),
            Some(router) => {
                let remedy =
                    format!("openstack router set --external-gateway {} {}", network.identity.id, router.identity.id);
                Failed.on(
                    SUBJECT,
                    format!("The pods' router has no gateway on it, so floating IPs fail. Run `{remedy}`."),
                )
            }
        }])
    }
}
