//! The decisions of `kuryrctl bootstrap`, as pure functions: the region, roles, address ranges, rules and quotas.

use std::collections::{BTreeMap, BTreeSet};
use std::net::{IpAddr, Ipv4Addr, Ipv6Addr};

use ipnet::IpNet;
use serde_json::{Map, Value};

use crate::api::Id;
use crate::api::findings::listed;
use crate::api::neutron::{Capacity, Direction, Family, QUOTAS, Rule};
use crate::api::prefixes::overlap;
use crate::config::Cloud;

const SIGNATURE: &str = "Made by kuryrctl bootstrap for cluster ";

pub const ADMIN: &str = "admin";
pub const ONLY_ADMIN_WILL_DO: &str = "Pass --role admin, which gives it power over the whole cloud, or else --role \
                                      with the roles that this cloud's policy asks for";
/// The roles that the controller's user may need. `manager` allows creating QoS policies. Octavia's and Barbican's own
/// roles exist only on clouds whose policy requires them. `service` allows binding ports. It is granted last, so that a
/// user who has it is known to have all the others.
pub const USUAL_ROLES: [&str; 5] = ["member", "manager", "load-balancer_member", "creator", "service"];

/// Returns Neutron quotas for a cluster of about 2000 pods and 200 NetworkPolicies. Neutron's defaults allow only a few
/// dozen policies. Each node has a security group of up to 12 rules, and there is room for twice as many nodes.
pub fn neutron_limits(nodes: usize) -> [(&'static str, i64); 6] {
    let nodes = (2 * nodes as i64).max(100);
    [
        ("port", 5000),
        ("security_group", 500 + nodes),
        ("security_group_rule", 10_000 + 12 * nodes),
        ("network", 500),
        ("subnet", 1000),
        ("floatingip", 100),
    ]
}

pub const OCTAVIA_LIMITS: &[(&str, i64)] =
    &[("load_balancer", 500), ("listener", 2000), ("pool", 2000), ("member", 10_000)];

/// Returns the description of the resources that `bootstrap` creates. It is not a [`Mark`](crate::api::mark::Mark), so
/// the collector never deletes them.
pub fn signature(cluster: &str) -> String {
    format!("{SIGNATURE}{cluster}")
}

pub fn cluster_in_signature(description: &str) -> Option<&str> {
    description.strip_prefix(SIGNATURE)
}

/// Returns the fewest roles that the controller needs. `known` holds the [`USUAL_ROLES`] that exist in Keystone.
pub fn least_roles<'a>(known: &[&'a str], binds_ports: bool) -> Result<Vec<&'a str>, String> {
    // Neutron answers 500 when a manager who also has `service` adds a rule to a QoS policy, so nobody gets both.
    let is_of_use = |role: &&str| *role != if binds_ports { "manager" } else { "service" };
    match ["member", "service"].into_iter().filter(is_of_use).find(|role| !known.contains(role)) {
        Some(lacking) => Err(format!("Keystone has no role {lacking} for the controller's user. {ONLY_ADMIN_WILL_DO}")),
        None => Ok(known.iter().copied().filter(is_of_use).collect()),
    }
}

/// Returns whether these roles bind ports under Neutron's default policy, so that an existing user needs no more.
pub fn has_role_to_bind(roles: &[&str]) -> bool {
    roles.iter().any(|role| [ADMIN, "service"].contains(&role.to_lowercase().as_str()))
}

/// Returns whether this run skips verifying the cloud's certificates. Only `insecure` in `kuryr.conf` can allow that.
pub fn skips_verifying(admin: &Cloud, is_allowed: bool) -> Result<bool, String> {
    if admin.insecure && !is_allowed && admin.auth_url.value.starts_with("https:") {
        return Err("Your login does not verify Keystone's certificate, so the controller could not either. Remove \
                    OS_INSECURE or `verify: false`, and name the cloud's CA certificate in OS_CACERT or cacert"
            .into());
    }
    Ok(admin.insecure && is_allowed)
}

/// Returns the `chosen` region, or else the only one that is `offered`.
pub fn region<'a>(chosen: Option<&'a str>, offered: &BTreeSet<&'a str>) -> Result<Option<&'a str>, String> {
    if chosen.is_none() && offered.len() > 1 {
        return Err(format!("The cloud has the regions {}. Choose one with OS_REGION_NAME", listed(offered)));
    }
    Ok(chosen.or(offered.first().copied()))
}

#[derive(Clone, Debug, PartialEq)]
pub struct Layout {
    pub cidr: IpNet,
    /// If this is `None`, Neutron chooses the gateway and the allocation pool.
    pub allocation: Option<Allocation>,
}

/// The gateway and the allocation pool of a subnet.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Allocation {
    pub gateway: IpAddr,
    pub first: IpAddr,
    pub last: IpAddr,
}

fn shifted(address: IpAddr, by: i8) -> IpAddr {
    match address {
        IpAddr::V4(v4) => Ipv4Addr::from_bits(v4.to_bits().wrapping_add_signed(by.into())).into(),
        IpAddr::V6(v6) => Ipv6Addr::from_bits(v6.to_bits().wrapping_add_signed(by.into())).into(),
    }
}

fn is_special(address: IpAddr) -> bool {
    let is_link_local = match address {
        IpAddr::V4(v4) => v4.is_link_local(),
        IpAddr::V6(v6) => v6.is_unicast_link_local(),
    };
    is_link_local || address.is_loopback() || address.is_multicast() || address.is_unspecified()
}

/// Returns the `given` Service ranges, or an error if they contradict those that Kubernetes has `published`.
pub fn validate_service_ranges(given: &[IpNet], published: &[IpNet]) -> Result<Vec<IpNet>, String> {
    match given.iter().find(|range| !published.is_empty() && !published.iter().any(|it| overlap(**range, *it))) {
        Some(wrong) => Err(format!("Kubernetes has {}, and not {wrong}. Leave --service-range out", listed(published))),
        None => Ok(given.into()),
    }
}

fn one_for_each_family(ranges: &[IpNet], flag: &str) -> Result<(), String> {
    let count = |family| ranges.iter().filter(|range| Family::of(range.addr()) == family).count();
    if let Some(small) = ranges.iter().find(|it| it.max_prefix_len() - it.prefix_len() < 3 || it.prefix_len() < 2) {
        Err(format!("{small} is too small or too large for a subnet. Pass another with {flag}"))
    } else if let Some(special) = ranges.iter().find(|it| is_special(it.network())) {
        Err(format!("{special} is not for ordinary hosts. Pass another with {flag}"))
    } else if Family::BOTH.into_iter().any(|family| count(family) > 1) {
        Err(format!("Kuryr takes one range of each IP family, and not {}. Choose with {flag}", listed(ranges)))
    } else {
        Ok(())
    }
}

/// Plans a subnet twice the size of each range of cluster IPs. The gateway and the allocation pool go into the other
/// half, so that Neutron never allocates a cluster IP.
pub fn service_layouts(cluster_ips: &[IpNet]) -> Result<Vec<Layout>, String> {
    if cluster_ips.is_empty() {
        return Err("Kubernetes does not tell its Service range. Pass kube-apiserver's with --service-range".into());
    }
    one_for_each_family(cluster_ips, "--service-range")?;
    let layout = |range: IpNet| {
        let cidr = range.supernet()?;
        let other = cidr.subnets(range.prefix_len()).ok()?.find(|half| *half != range)?;
        let first = shifted(other.network(), 1);
        let end = other.broadcast();
        Some(Layout { cidr, allocation: Some(Allocation { first, last: shifted(end, -2), gateway: shifted(end, -1) }) })
    };
    Ok(cluster_ips.iter().map(IpNet::trunc).filter_map(layout).collect())
}

/// Plans the pod subnets: the `asked` ranges, or else the default range for each of the cluster's IP families.
pub fn pod_layouts(asked: &[IpNet], cluster_ips: &[IpNet]) -> Result<Vec<Layout>, String> {
    one_for_each_family(asked, "--pod-range")?;
    let usual = |range: &IpNet| if range.addr().is_ipv4() { "10.244.0.0/16" } else { "fd00:244::/64" }.parse().ok();
    let ranges = if asked.is_empty() { cluster_ips.iter().filter_map(usual).collect() } else { asked.to_vec() };
    Ok(ranges.iter().map(|range| Layout { cidr: range.trunc(), allocation: None }).collect())
}

/// Fails if `cidr` overlaps one of `taken`, which holds the ranges that pods must reach, each with a description.
pub fn check_free(cidr: IpNet, taken: &[(IpNet, String)]) -> Result<(), String> {
    let clash = taken.iter().find(|(range, _)| overlap(cidr, *range));
    clash.map_or(Ok(()), |(range, what)| Err(format!("{cidr} overlaps {what}, {range}")))
}

/// Returns the ingress rules of the pods' security group. Kubernetes lets anybody call a pod that no policy selects,
/// and so do these rules. With `admitted`, they admit only those ranges and the cluster's own.
pub fn base_rules(own_ranges: &[IpNet], admitted: Option<&[IpNet]>) -> Vec<Rule> {
    let sources = match admitted {
        Some(admitted) => [own_ranges, admitted].concat(),
        None => own_ranges.iter().map(|range| Family::of(range.addr()).all_addresses()).collect(),
    };
    let rule = |source: IpNet| Rule {
        remote_ip_prefix: Some(source).filter(|source| source.prefix_len() > 0),
        ..Rule::any(Direction::Ingress, Family::of(source.addr()))
    };
    IpNet::aggregate(&sources).into_iter().map(rule).collect()
}

/// Returns the quotas that must be raised. A quota that differs from the cloud's default was set on purpose, so it
/// stays.
pub fn raised_limits([own, default]: &[Value; 2], wanted: &[(&str, i64)]) -> Map<String, Value> {
    let is_low = |(name, wanted): &&(&str, i64)| {
        (own[name].is_null() || own[name] == default[name])
            && default[name].as_i64().is_some_and(|it| (0..*wanted).contains(&it))
    };
    wanted.iter().filter(is_low).map(|(name, limit)| ((*name).into(), (*limit).into())).collect()
}

/// Returns the command that raises those quotas which are lower than `wanted`, if there are any.
pub fn quota_request(rooms: &BTreeMap<String, Capacity>, wanted: &[(&str, i64)], project: &Id) -> Option<String> {
    let low = wanted.iter().filter_map(|(name, wanted)| {
        let total = rooms.get(*name).map(|room| room.total).filter(|total| (*total as i64) < *wanted)?;
        let flag = QUOTAS.iter().find(|quota| quota.resource == *name)?.flag;
        Some((format!("{name} {total}"), format!("{flag} {wanted}")))
    });
    let (present, flags): (Vec<_>, Vec<_>) = low.unzip();
    let command = format!("openstack quota set {} {project}", flags.join(" "));
    (!flags.is_empty()).then(|| {
        format!(
            "It allows {}. Each pod takes a port, and each NetworkPolicy some groups and rules. For 2,000 pods and 200 \
             policies, have the cloud's administrator run `{command}`",
            listed(present)
        )
    })
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;
    use serde_json::json;

    use super::*;
    use crate::api::mark::Mark;
    use crate::testing::{controller_settings, located};

    fn nets(text: &str) -> Vec<IpNet> {
        text.split_whitespace().map(|it| it.parse().unwrap()).collect()
    }

    #[test]
    fn the_least_roles_never_include_admin() {
        assert_eq!(least_roles(&USUAL_ROLES, true).unwrap(), ["member", "load-balancer_member", "creator", "service"]);
        assert_eq!(least_roles(&["member", "manager", "service"], false).unwrap(), ["member", "manager"]);
        assert_eq!(least_roles(&["member"], false).unwrap(), ["member"]);
        let refusal = least_roles(&["member", "creator"], true).unwrap_err();
        assert!(refusal.contains("no role service") && refusal.contains("--role admin"), "{refusal}");
    }

    #[test]
    fn only_kuryr_conf_can_turn_verifying_off() {
        let admin =
            |url: &str, insecure| Cloud { auth_url: located(url.into()), insecure, ..controller_settings().cloud };
        assert!(skips_verifying(&admin("https://k", true), false).unwrap_err().contains("OS_CACERT"));
        assert_eq!(skips_verifying(&admin("https://k", true), true), Ok(true));
        assert_eq!(skips_verifying(&admin("https://k", false), true), Ok(false));
        assert_eq!(skips_verifying(&admin("http://k", true), false), Ok(false));
    }

    #[test]
    fn no_region_is_guessed() {
        assert_eq!(region(None, &["a"].into()), Ok(Some("a")));
        assert_eq!(region(Some("b"), &["a", "b"].into()), Ok(Some("b")));
        assert!(region(None, &["a", "b"].into()).unwrap_err().starts_with("The cloud has the regions a, b."));
    }

    #[test]
    fn each_node_adds_to_the_quotas_of_groups_and_rules() {
        assert_eq!(neutron_limits(3)[1..3], [("security_group", 600), ("security_group_rule", 11_200)]);
        assert_eq!(neutron_limits(500)[1..3], [("security_group", 1500), ("security_group_rule", 22_000)]);
    }

    #[test]
    fn kubeadms_range_gets_the_half_above_it() {
        let [gateway, first, last] = ["10.127.255.254", "10.112.0.1", "10.127.255.253"].map(|it| it.parse().unwrap());
        let expected = Layout { cidr: nets("10.96.0.0/11")[0], allocation: Some(Allocation { gateway, first, last }) };
        assert_eq!(service_layouts(&nets("10.96.0.0/12")), Ok(vec![expected]));
    }

    #[test]
    fn ranges_that_no_subnet_can_hold_are_refused() {
        for ranges in ["", "0.0.0.0/0", "10.0.0.0/30", "127.0.0.0/16", "10.0.0.0/24 10.1.0.0/24"] {
            assert!(service_layouts(&nets(ranges)).unwrap_err().ends_with("--service-range"), "{ranges}");
        }
    }

    #[test]
    fn pods_get_the_clusters_families() {
        let cidrs = |asked, cluster| {
            Vec::from_iter(pod_layouts(&nets(asked), &nets(cluster)).unwrap().iter().map(|it| it.cidr))
        };
        assert_eq!(cidrs("", "10.96.0.0/12 fd00::/108"), nets("10.244.0.0/16 fd00:244::/64"));
        assert_eq!(cidrs("10.1.2.3/16", "10.96.0.0/12 fd00::/108"), nets("10.1.0.0/16"));
    }

    #[test]
    fn the_security_group_admits_everybody_unless_ranges_are_given() {
        let own = nets("10.244.0.0/16 10.96.0.0/16");
        let sources = |admitted| Vec::from_iter(base_rules(&own, admitted).iter().map(|it| it.remote_ip_prefix));
        assert_eq!(sources(None), [None]);
        let office = nets("192.0.2.0/24");
        assert_eq!(
            sources(Some(&office)),
            Vec::from_iter(nets("10.96.0.0/16 10.244.0.0/16 192.0.2.0/24").into_iter().map(Some))
        );
    }

    #[test]
    fn only_a_low_default_is_raised() {
        let limits = [
            json!({"a": 10, "b": 7, "c": -1, "d": 900, "e": null}),
            json!({"a": 10, "b": 10, "c": -1, "d": 900, "e": 5}),
        ];
        let wanted = ["a", "b", "c", "d", "e", "unknown"].map(|name| (name, 100));
        assert_eq!(json!(raised_limits(&limits, &wanted)), json!({"a": 100, "e": 100}));
    }

    #[test]
    fn a_tenant_is_told_which_quotas_to_ask_for() {
        let room = |total| Capacity { total, free: 0 };
        let rooms = [("port".into(), room(500)), ("network".into(), room(900))].into();
        let request = |rooms| quota_request(rooms, &neutron_limits(3), &crate::testing::id("p"));
        assert!(request(&rooms).unwrap().ends_with("`openstack quota set --ports 5000 p`"));
        assert_eq!(request(&BTreeMap::new()), None);
    }

    #[test]
    fn the_collector_does_not_mistake_our_signature_for_a_mark() {
        assert_eq!((cluster_in_signature(&signature("c")), Mark::parse(&signature("c"))), (Some("c"), None));
    }

    proptest! {
        #![proptest_config(crate::testing::seeded())]

        #[test]
        fn neutron_keeps_out_of_any_service_range(address: IpAddr, host_bits in 3u8..=24) {
            let range = IpNet::new(address, IpNet::from(address).prefix_len() - host_bits).unwrap().trunc();
            prop_assume!(!is_special(range.network()));
            let Layout { cidr, allocation: reserved } = service_layouts(&[range]).unwrap().remove(0);
            let Allocation { gateway, first, last } = reserved.unwrap();
            prop_assert!(cidr.contains(&range) && cidr.network() < first && first < last && last < gateway);
            prop_assert!(gateway < cidr.broadcast() && (gateway < range.network() || first > range.broadcast()));
        }
    }
}
