//! The checks of `kuryrctl doctor`, as pure functions. Each warning or failure comes with its remedy.

use std::collections::{BTreeMap, BTreeSet};
use std::net::IpAddr;
use std::path::Path;

use ipnet::IpNet;
use jiff::{SignedDuration, Timestamp};

use crate::api::Id;
use crate::api::findings::Verdict::{Failed, Ok, Skipped, Warning};
use crate::api::findings::{Finding, HealthResponse, Verdict, counted, listed};
use crate::api::kuryr_node::{KuryrNode, Node};
use crate::api::neutron::{
    Agent, Capacity, Direction, Family, Identity, QUOTAS, SecurityGroup, SecurityGroupRule, Subnet, SubnetCapacity,
};
use crate::api::plug::Driver;
use crate::api::prefixes::{allocated, overlap};
use crate::config::ControllerSettings;
use crate::features::node_network::plan::port::range_not_admitted;

pub const EXPIRY_WARNING_PERIOD: SignedDuration = SignedDuration::from_hours(30 * 24);

impl HealthResponse {
    pub fn into_finding(self, subject: &str, unit: &str) -> Finding {
        match self {
            // A second sentence in the status line reports a problem that pods do not depend on.
            Self::Healthy(state) => if state.contains(". ") { Warning } else { Ok }.on(subject, state),
            Self::Unhealthy(error) => Failed.on(subject, error),
            Self::Down => {
                Failed.on(subject, format!("{unit} does not run. See `systemctl status {unit}`, and start it."))
            }
            Self::Unknown(why) => Skipped.on(subject, why),
        }
    }

    /// Like [`Self::into_finding`], for a service on this machine. No firewall can explain its silence, so that is a
    /// warning.
    pub fn into_local_finding(self, subject: &str, unit: &str) -> Finding {
        match self {
            Self::Unknown(why) => Warning.on(subject, format!("{why}. If {unit} is paused or hangs, restart it.")),
            answer => answer.into_finding(subject, unit),
        }
    }
}

pub fn expiry(subject: &str, end: Option<Timestamp>, now: Timestamp, remedy: &str) -> Finding {
    let Some(end) = end else { return Ok.on(subject, "no end date") };
    let when = end.strftime("%F %R UTC");
    match now.duration_until(end) {
        left if !left.is_positive() => Failed.on(subject, format!("They expired on {when}. {remedy}.")),
        left if left <= EXPIRY_WARNING_PERIOD => Warning.on(subject, format!("They expire soon, on {when}. {remedy}.")),
        _ => Ok.on(subject, format!("valid until {when}")),
    }
}

pub fn extensions(present: &BTreeSet<String>, settings: &ControllerSettings) -> Vec<Finding> {
    let ControllerSettings { pods, services, .. } = settings;
    let uses = |driver| settings.drivers.default == driver || settings.drivers.pooled.contains(&driver);
    let needs = [
        ("binding", true, Failed, "binding ports to nodes"),
        ("trunk-details", uses(Driver::NestedVlan), Failed, "nested-vlan"),
        ("allowed-address-pairs", uses(Driver::NestedMacvlan), Failed, "nested-macvlan"),
        ("revision-if-match", settings.drivers.may_nest(), Warning, "sharing a VM's address pairs with others"),
        ("security-group", true, Failed, "the pods' groups"),
        ("standard-attr-description", true, Failed, "telling Kuryr's resources from others"),
        ("standard-attr-tag", !pods.resource_tags.is_empty(), Failed, "resource_tags"),
        ("subnet_allocation", pods.per_namespace, Failed, "the namespaces' subnets"),
        ("router", pods.per_namespace || services.external_network.value.is_some(), Failed, "routers and floating IPs"),
        ("allowed-address-pairs", services.connect_nodes && services.kube_proxy != Some(false), Warning, "kube-proxy"),
        ("net-mtu", pods.mtu_limit.value.is_none(), Warning, "the pods' MTU"),
    ];
    let lacking = needs.into_iter().filter(|(alias, is_used, ..)| *is_used && !present.contains(*alias));
    let finding = |(alias, _, verdict, purpose): (&str, bool, Verdict, &str)| {
        verdict.on(
            "Extensions",
            format!("Neutron lacks {alias}, which is needed for {purpose}. Have the cloud's administrator enable it."),
        )
    };
    or_ok(lacking.map(finding), "Extensions", "Neutron has all that these settings need")
}

/// Returns the findings, or a single `Ok` finding if there are none.
pub fn or_ok(
    findings: impl IntoIterator<Item = Finding>,
    subject: &str,
    detail: impl std::fmt::Display,
) -> Vec<Finding> {
    Some(Vec::from_iter(findings)).filter(|all| !all.is_empty()).unwrap_or_else(|| vec![Ok.on(subject, detail)])
}

fn scarcity(room: Capacity) -> Option<(Verdict, String)> {
    match room.free {
        0 => Some((Failed, "is used up".into())),
        free if free <= room.total / 10 => Some((Warning, format!("has only {free} of {} left", room.total))),
        _ => None,
    }
}

pub fn quotas(rooms: &BTreeMap<String, Capacity>, project: Option<&Id>, settings: &ControllerSettings) -> Vec<Finding> {
    let is_used = |resource: &str| match resource {
        "network" | "subnet" => settings.pods.per_namespace,
        "security_group" | "security_group_rule" => settings.enforce_policies || settings.services.connect_nodes,
        "floatingip" => settings.services.enabled && settings.services.external_network.value.is_some(),
        _ => true,
    };
    let used = QUOTAS.iter().rev().filter(|quota| is_used(quota.resource));
    let limited = Vec::from_iter(used.filter_map(|quota| Some((quota, *rooms.get(quota.resource)?))));
    let scarce = limited.iter().filter_map(|(quota, room)| {
        let (verdict, state) = scarcity(*room)?;
        let project = project.map_or("PROJECT", Id::as_str);
        let remedy = format!("openstack quota set {} {} {project}", quota.flag, room.total.saturating_mul(2).max(100));
        Some(
            verdict
                .on("Quota", format!("The quota for {} {state}. As an administrator, run `{remedy}`.", quota.resource)),
        )
    });
    let free = listed(limited.iter().map(|(quota, room)| counted(room.free, quota.resource.replace('_', " "))));
    or_ok(scarce, "Quota", if free.is_empty() { "no limit".into() } else { format!("free: {free}") })
}

pub fn addresses(subnets: &[SubnetCapacity]) -> Vec<Finding> {
    let scarce = subnets.iter().filter_map(|subnet| {
        let (verdict, state) = scarcity(subnet.capacity)?;
        let remedy = format!(
            "Widen its allocation pool with `openstack subnet set {}`, or run `kuryrctl pool drain`",
            subnet.id
        );
        Some(verdict.on("Addresses", format!("The subnet {} {state}. {remedy}.", subnet.cidr)))
    });
    let tightest = subnets.iter().min_by_key(|subnet| subnet.capacity.free);
    let free = |it: &SubnetCapacity| format!("{} free in {}", it.capacity.free.min(u32::MAX as usize), it.cidr);
    or_ok(scarce, "Addresses", tightest.map_or("no subnet yet".into(), free))
}

/// Checks that the pods' ranges contain no cluster IP and no node's own address.
pub fn overlaps(pods: &[IpNet], cluster_ips: &[IpNet], nodes: &[Node]) -> Vec<Finding> {
    let with_services = pods.iter().filter_map(|range| {
        let clash = cluster_ips.iter().find(|other| overlap(*range, **other))?;
        Some(
            Failed
                .on("Pod range", format!("{range} overlaps the Service range {clash}. Give the pods another subnet.")),
        )
    });
    let inside = nodes.iter().filter(|node| node.addresses.iter().any(|own| pods.iter().any(|it| it.contains(own))));
    let inside = Some(listed(inside.map(Node::key))).filter(|names| !names.is_empty()).map(|names| {
        let remedy = "Keep their addresses out of its allocation pool, or give the pods another subnet";
        Warning.on("Pod range", format!("It holds the own address of {names}. {remedy}."))
    });
    or_ok(with_services.chain(inside), "Pod range", listed(pods))
}

/// Checks that a router joins the pods to each Service subnet. The sets hold the routers that the subnets are attached
/// to. `pods` is empty if the cloud's physical network does the routing.
pub fn routing(pods: &BTreeSet<Id>, services: &[(&Subnet, BTreeSet<Id>)]) -> Finding {
    let Some((subnet, own)) = services.iter().find(|(_, routers)| routers.is_disjoint(pods)) else {
        return Ok.on("Router", format!("{} joins pods and Services", listed(pods)));
    };
    let verdict = if pods.is_empty() && own.is_empty() { Warning } else { Failed };
    let router = pods.first().or(own.first());
    let unattached = if pods.is_empty() { "POD_SUBNET" } else { subnet.identity.id.as_str() };
    let remedy = format!("openstack router add subnet {} {unattached}", router.map_or("ROUTER", Id::as_str));
    verdict.on("Router", format!("No router joins the pods to the Service subnet {}. Run `{remedy}`.", subnet.cidr))
}

fn add_rule(source: IpNet, groups: &[Id]) -> String {
    let family = if source.addr().is_ipv4() { "" } else { " --ethertype IPv6" };
    let group = groups.first();
    format!("Run `openstack security group rule create{family} --protocol any --remote-ip {source} {}`", listed(group))
}

/// Reports a stateless security group. Such a group does not admit replies by itself, and Neutron does not allow it on
/// a port together with a stateful one.
pub fn stateless(groups: &[SecurityGroup], settings: &ControllerSettings) -> Option<Finding> {
    let Identity { id, name, .. } = &groups.iter().find(|group| group.stateful == Some(false))?.identity;
    let (verdict, effect) = match settings.enforce_policies {
        true => (Failed, "pods get no replies but those that a rule admits, and cannot also have a policy's groups"),
        false => (Warning, "pods get no replies but those that a rule admits"),
    };
    let remedy = format!("While no port has it, run `openstack security group set --stateful {id}`");
    Some(verdict.on("Security group", format!("{name:?} in pod_security_groups is stateless, so {effect}. {remedy}.")))
}

/// Checks that the pods' security groups let traffic out, and admit the pods' `ranges`. `is_needed` says that Kuryr
/// itself sends from those ranges, for probes or for pods that a policy selects.
pub fn pod_rule(ranges: &[IpNet], groups: &[Id], rules: &[SecurityGroupRule], is_needed: bool) -> Finding {
    let lets_out = |range: &&IpNet| {
        rules.iter().any(|it| (it.rule.direction, it.rule.ethertype) == (Direction::Egress, Family::of(range.addr())))
    };
    if let Some(family) = ranges.iter().find(|range| !lets_out(range)).map(|range| Family::of(range.addr())) {
        let remedy = format!(
            "openstack security group rule create --egress --ethertype {family:?} --protocol any {}",
            listed(groups.first())
        );
        return Failed
            .on("Security group", format!("No rule of pod_security_groups lets {family:?} out. Run `{remedy}`."));
    }
    // A rule that admits the security group's own members is enough, as long as every caller is a member.
    let admits_members = rules.iter().any(|it| it.rule.remote_group_id.as_ref().is_some_and(|id| groups.contains(id)));
    match range_not_admitted(ranges, rules).filter(|_| is_needed || !admits_members) {
        None => Ok.on("Security group", "it admits the pods"),
        Some(range) => {
            let cause = format!("No rule of pod_security_groups admits {range}, so calls and probes from there fail");
            Failed.on("Security group", format!("{cause}. {}.", add_rule(range, groups)))
        }
    }
}

/// Checks that the pods admit amphorae, which call their members from an address that Neutron allocated on `subnets`.
pub fn amphora_rule(subnets: &[Subnet], groups: &[Id], rules: &[SecurityGroupRule]) -> Finding {
    match subnets.iter().find(|subnet| range_not_admitted(&allocated(subnet), rules).is_some()) {
        None => Ok.on("Amphora's traffic", "pod_security_groups admits it"),
        Some(Subnet { cidr, .. }) => {
            let cause = format!("No rule of pod_security_groups admits {cidr}, from which amphorae call pods");
            Failed.on("Amphora's traffic", format!("{cause}. {}.", add_rule(*cidr, groups)))
        }
    }
}

/// Checks that each node has reported its host name, and has a live agent in Neutron. `agents` is empty if Neutron
/// hides the agents from this user.
pub fn hosts(nodes: &[Node], kuryr_nodes: &[KuryrNode], agents: &[Agent]) -> Vec<Finding> {
    let mut by_error = BTreeMap::<&str, Vec<String>>::new();
    let mut without_parent = Vec::new();
    for name in nodes.iter().filter(|node| !node.is_dead()).map(|node| node.key().name) {
        let kuryr_node = kuryr_nodes.iter().find(|it| it.name() == name);
        let host = kuryr_node.map_or("", |it| &it.status.host.neutron_host);
        let nesting = kuryr_node.and_then(|it| it.spec.nesting.as_ref());
        without_parent.extend(nesting.and_then(|it| it.usable_parent().err()).map(|error| Failed.on("Nodes", error)));
        let own = Vec::from_iter(agents.iter().filter(|agent| agent.host == host));
        let error = match () {
            () if host.is_empty() => "kuryr-daemon has never reported. Start it there, and run `kuryrctl doctor` there",
            () if nesting.is_some() || agents.is_empty() || own.iter().any(|agent| agent.alive) => continue,
            () if own.is_empty() => {
                "Neutron has no agent of that name. Set [cni_daemon] neutron_host to the one in `openstack network agent list`"
            }
            () => "Neutron's agent is dead. Start ovn-controller or neutron-openvswitch-agent there",
        };
        by_error.entry(error).or_default().push(if host.is_empty() || host == name {
            name
        } else {
            format!("{name} ({host})")
        });
    }
    let findings = by_error.iter().map(|(error, names)| Failed.on("Nodes", format!("On {}, {error}.", listed(names))));
    let known = if agents.is_empty() {
        "Neutron does not show its agents to Kuryr's user"
    } else {
        "each has a live agent in Neutron"
    };
    let known = if kuryr_nodes.iter().any(|it| it.spec.nesting.is_some()) {
        &format!("{known}, or is a VM with a known port")
    } else {
        known
    };
    or_ok(findings.chain(without_parent), "Nodes", format!("{} reported; {known}", kuryr_nodes.len()))
}

/// Returns the program that a command line runs, skipping a Python interpreter and its flags. A process may have
/// rewritten its command line as a title, such as `ovn-controller: monitoring pid 7`.
pub fn program_of(command_line: &str) -> Option<&str> {
    let mut names = command_line.split(['\0', ' ']).filter_map(|word| word.rsplit('/').next());
    names.find(|name| !name.contains("python") && !name.starts_with('-')).map(|name| name.trim_end_matches(':'))
}

/// A tunnel that leaves from this node.
pub struct Tunnel {
    pub kind: String,
    pub source: IpAddr,
    pub link: String,
    pub link_mtu: u32,
}

/// Checks that the pods' MTU fits into the tunnels. This only warns, because a node cannot tell whether the pod network
/// is tunnelled.
pub fn underlay_mtu(pods: Option<u32>, tunnels: &[Tunnel]) -> Finding {
    let Some(pods) = pods.filter(|_| !tunnels.is_empty()) else {
        return Skipped.on("Tunnel MTU", "the node has no port yet, or no tunnel");
    };
    let needed = |tunnel: &Tunnel| {
        let header = match tunnel.kind.as_str() {
            "geneve" => 38,
            "gre" => 22,
            _ => 30,
        };
        pods.saturating_add(header + if tunnel.source.is_ipv4() { 20 } else { 40 })
    };
    let Some(too_narrow @ Tunnel { kind, link, link_mtu, .. }) = tunnels.iter().find(|it| needed(it) > it.link_mtu)
    else {
        return Ok.on("Tunnel MTU", format!("the pods' {pods} fits"));
    };
    let cause = format!("{link} has an MTU of {link_mtu}, and the pods' {pods} takes {} in {kind}", needed(too_narrow));
    let remedy =
        "Unless their network is flat or a VLAN, large packets are lost. Raise the link's MTU, or lower the network's";
    Warning.on("Tunnel MTU", format!("{cause}. {remedy}."))
}

/// Checks the CNI configuration. `first` holds the path and the text of the file that a runtime would use.
pub fn cni_directory(directory: &Path, first: Option<(&Path, &str)>, plugin: &str) -> Finding {
    const SUBJECT: &str = "CNI directory";
    match first.map(|(path, text)| (path.display(), text, text.parse::<serde_json::Value>())) {
        Some((path, _, Err(error))) => {
            Failed.on(SUBJECT, format!("{path} is not JSON: {error}. Mend it, or remove it and restart kuryr-daemon."))
        }
        Some((path, text, _)) if text.contains(plugin) => Ok.on(SUBJECT, path),
        Some((path, ..)) => {
            Failed.on(SUBJECT, format!("The runtime takes {path}, which does not name {plugin}. Remove it."))
        }
        None => {
            let remedy = "Restart kuryr-daemon, which writes one when all else is well";
            Failed.on(SUBJECT, format!("{} has no configuration. {remedy}.", directory.display()))
        }
    }
}

/// Checks that our plugin is installed in each directory of `in_use`. Those hold the plugins that came with the
/// runtime, so the runtime looks there.
pub fn plugin(installed: &[&str], in_use: &[&str]) -> Finding {
    match in_use.iter().find(|it| !installed.contains(it)).or(installed.is_empty().then_some(&"/opt/cni/bin")) {
        None => Ok.on("CNI plugin", format!("in {}", listed(installed))),
        Some(directory) => Failed.on(
            "CNI plugin",
            format!("{directory} has no kuryr-cni that can be run. Reinstall kuryr-daemon, or copy the program there."),
        ),
    }
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;
    use crate::features::services::plan::explain::node_proxy_finding;
    use crate::testing::{from, id};

    fn verdicts(findings: &[Finding]) -> Vec<Verdict> {
        findings.iter().map(|finding| finding.verdict).collect()
    }

    fn rule_from(source: serde_json::Value) -> SecurityGroupRule {
        let mut rule = json!({"id": "r", "security_group_id": "g", "direction": "ingress", "ethertype": "IPv4"});
        rule.as_object_mut().unwrap().extend(source.as_object().cloned().unwrap());
        from(rule)
    }

    #[test]
    fn credentials_get_a_warning_in_their_last_thirty_days() {
        let now = Timestamp::UNIX_EPOCH;
        let after = |hours| expiry("", Some(now + SignedDuration::from_hours(hours)), now, "Renew").verdict;
        assert_eq!([0, 1, 720, 721].map(after), [Failed, Warning, Warning, Ok]);
    }

    #[test]
    fn an_extension_counts_only_where_the_settings_use_it() {
        let mut settings = crate::testing::controller_settings();
        let present =
            BTreeSet::from(["binding", "security-group", "standard-attr-description", "net-mtu"].map(String::from));
        assert_eq!(verdicts(&extensions(&present, &settings)), [Warning]);
        settings.services.connect_nodes = false;
        assert_eq!(verdicts(&extensions(&present, &settings)), [Ok]);
        settings.pods.resource_tags.push("ours".into());
        let found = extensions(&present, &settings);
        assert!(found[0].has_failed() && found[0].detail.starts_with("Neutron lacks standard-attr-tag"), "{found:?}");
    }

    #[test]
    fn a_stateless_group_of_the_pods_is_named() {
        let group = |name: &str, stateful| from(json!({"id": name, "name": name, "stateful": stateful}));
        let settings = crate::testing::controller_settings();
        assert_eq!(stateless(&[group("new", Some(true)), group("old", None)], &settings), None);
        let found = stateless(&[group("new", Some(true)), group("fast", Some(false))], &settings).unwrap();
        assert!(found.has_failed() && found.detail.contains("set --stateful fast`"), "{found:?}");
    }

    #[test]
    fn a_quota_counts_only_where_the_settings_use_it() {
        let settings = crate::testing::controller_settings();
        let with =
            |name: &str, free| quotas(&[(name.into(), Capacity { total: 50, free })].into(), Some(&id("p")), &settings);
        assert_eq!([0, 5, 6].map(|free| with("port", free)[0].verdict), [Failed, Warning, Ok]);
        assert!(with("port", 0)[0].detail.ends_with("`openstack quota set --ports 100 p`."));
        assert_eq!(verdicts(&with("network", 0)), [Ok]);
    }

    #[test]
    fn an_amphora_needs_only_the_allocation_pool_admitted() {
        let pools = json!([{"start": "10.96.128.1", "end": "10.96.255.253"}]);
        let subnet: Subnet =
            from(json!({"id": "s", "network_id": "n", "cidr": "10.96.0.0/16", "allocation_pools": pools}));
        let with = |source| {
            amphora_rule(std::slice::from_ref(&subnet), &[id("g")], &[rule_from(json!({"remote_ip_prefix": source}))])
        };
        assert_eq!(with("10.96.128.0/17").verdict, Ok);
        assert!(with("10.244.0.0/16").detail.ends_with("--remote-ip 10.96.0.0/16 g`."));
    }

    #[test]
    fn a_group_that_admits_itself_serves_pods_but_not_probes() {
        let ranges = ["10.244.0.0/16".parse().unwrap()];
        let rules = [json!({"remote_group_id": "g"}), json!({"direction": "egress"})].map(rule_from);
        assert_eq!(
            [false, true].map(|is_needed| pod_rule(&ranges, &[id("g")], &rules, is_needed).verdict),
            [Ok, Failed]
        );
    }

    #[test]
    fn kube_proxy_serves_only_if_it_is_on_every_node() {
        let mut with: KuryrNode = serde_json::from_str(crate::testing::STORED_NODE).unwrap();
        with.spec.node_interface.as_mut().unwrap().kube_proxy = true;
        let verdict = |nodes: &[&KuryrNode]| node_proxy_finding("", nodes.iter().copied()).map(|it| it.verdict);
        let without = KuryrNode::default();
        assert_eq!(
            [verdict(&[&with]), verdict(&[&with, &without]), verdict(&[&without])],
            [Some(Ok), Some(Failed), None]
        );
    }

    #[test]
    fn a_process_that_only_mentions_an_agent_is_not_the_agent() {
        let lines =
            ["ovn-controller: monitoring pid 7", "/usr/bin/python3\0-s\0/usr/bin/agent\0", "tail\0/log/ovn-controller"];
        assert_eq!(lines.map(program_of), ["ovn-controller", "agent", "tail"].map(Some));
    }

    #[test]
    fn neutrons_usual_mtus_fit_an_ordinary_link() {
        let over = |kind: &str, pods| {
            let tunnel =
                Tunnel { kind: kind.into(), source: [192, 0, 2, 1].into(), link: "eth0".into(), link_mtu: 1500 };
            underlay_mtu(Some(pods), &[tunnel]).verdict
        };
        assert_eq!(
            [over("geneve", 1442), over("geneve", 1443), over("vxlan", 1450), over("gre", 1459)],
            [Ok, Warning, Ok, Warning]
        );
    }
}
