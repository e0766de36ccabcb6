//! Checks that the resources that `kuryr.conf` names exist and fit together.

use ipnet::IpNet;
use serde_json::json;

use crate::api::neutron::{Named, NamedPort, Network, SecurityGroup, Subnet, SubnetPool};
use crate::api::pod_network::PodNetwork;
use crate::api::{Id, digest};
use crate::config::{Cloud, InvalidValue, Located, Place, Pods, Problem};

/// Picks the resource that `reference` means among those that have it as their id or name.
///
/// An admin sees the resources of every project, and every project has a security group called `default`, so the pods'
/// own project is preferred. Another project's security group or port must be given by id, because that project's
/// members would control the pods' firewall.
pub fn resolve_reference<T: Named>(
    mut found: Vec<T>,
    reference: &str,
    project: Option<&Id>,
) -> Result<T, InvalidValue> {
    let ours = |item: &T| project.is_some_and(|project| item.identity().project_id == project.as_str());
    if found.iter().any(ours) {
        found.retain(ours);
    }
    let noun = T::NOUN;
    if let Some(foreign) = found.first().filter(|first| project.is_some() && !ours(first)).map(Named::identity)
        && [SecurityGroup::NOUN, NamedPort::NOUN].contains(&noun)
        && foreign.name == reference
    {
        let cause = format!("the pods' project has no {noun} {reference:?}, though project {} has", foreign.project_id);
        return Err(InvalidValue::new(cause, "Create it in the pods' project, or give the other one's id"));
    }
    if found.len() > 1 {
        let ids: Vec<_> = found.iter().take(10).map(|item| item.identity().id.as_str()).collect();
        let cause = format!("{} {noun}s are called {reference:?}", found.len());
        return Err(InvalidValue::new(cause, format!("Give the id of one: {}", ids.join(", "))));
    }
    found.pop().ok_or_else(|| {
        let cause = format!("Neutron has no {noun} with the id or name {reference:?} that this user may see");
        InvalidValue::new(
            cause,
            format!(
                "Take one from `openstack {noun} list`, and check that the user is admin or a member of its project"
            ),
        )
    })
}

/// Works like [`resolve_reference`], and reports a failure as a problem of the option at `place`.
pub fn resolve_option<T: Named>(
    found: Vec<T>,
    reference: &str,
    project: Option<&Id>,
    place: &Place,
) -> Result<T, Problem> {
    resolve_reference(found, reference, project).map_err(|flaw| flaw.at(place))
}

/// Returns the network of the pod subnets. They must all be on one network, because a single port has an address in
/// each.
pub fn common_network<'a>(subnets: &'a [Subnet], place: &Place) -> Result<&'a Id, Problem> {
    let is_v4 = |subnet: &Subnet| subnet.cidr.addr().is_ipv4();
    match subnets {
        [only] => Ok(&only.network_id),
        [first, second] if is_v4(first) == is_v4(second) => Err(place.problem(
            format!("{} and {} are of the same IP family", first.cidr, second.cidr),
            "Name one subnet, or one IPv4 and one IPv6 subnet",
        )),
        [first, second] if first.network_id != second.network_id => Err(place.problem(
            format!("{} and {} are on different networks", first.cidr, second.cidr),
            "Name two subnets of one network",
        )),
        [first, _] => Ok(&first.network_id),
        _ => Err(place.problem("it takes one or two subnets", "Name one subnet for each IP family")),
    }
}

/// Checks that there is at most one subnet pool for each IP family, because a namespace gets a subnet from each pool.
pub fn check_pools(pools: &[SubnetPool], place: &Place) -> Result<(), Problem> {
    let families: Vec<_> = pools.iter().map(|pool| pool.prefixes.first().map(|it| it.addr().is_ipv4())).collect();
    match families.as_slice() {
        [Some(_)] => Ok(()),
        [Some(first), Some(second)] if first != second => Ok(()),
        _ => {
            Err(place.problem("it takes one pool with prefixes for each IP family", "See `openstack subnet pool list`"))
        }
    }
}

pub fn check_mtu(limit: &Located<Option<u32>>, network: &PodNetwork) -> Option<Problem> {
    let wanted = limit.value?;
    let possible = network.mtu?;
    (wanted > possible).then(|| {
        limit.place.problem(
            format!("{wanted} is more than the pod network can carry, so pods get its MTU of {possible}"),
            "Remove the option, or raise the network's MTU",
        )
    })
}

pub fn check_external(network: &Network, place: &Place) -> Option<Problem> {
    (!network.external).then(|| {
        let cause = format!("network {} is not external", network.identity.id);
        place.problem(cause, "Take one from `openstack network list --external`")
    })
}

/// Checks that the subnet contains the Service range and that Neutron allocates nothing from that range. Kubernetes
/// hands out cluster IPs without asking Neutron.
pub fn check_service_range(subnet: &Subnet, cluster_ips: &[IpNet], place: &Place) -> Option<Problem> {
    let same_family =
        Vec::from_iter(cluster_ips.iter().filter(|it| it.addr().is_ipv4() == subnet.cidr.addr().is_ipv4()));
    if let Some(range) = same_family.first().filter(|_| !same_family.iter().any(|it| subnet.cidr.contains(*it))) {
        let cause = format!("{} does not hold the cluster's Service range {range}", subnet.cidr);
        return Some(place.problem(cause, "Name a subnet that does, or unset this and run `kuryrctl bootstrap`"));
    }
    cluster_ips.iter().find_map(|range| {
        let mut pools = subnet.allocation_pools.iter();
        let clash = match pools.find(|pool| pool.start <= range.broadcast() && range.network() <= pool.end) {
            Some(pool) => format!("allocation pool {}-{}", pool.start, pool.end),
            None => format!("gateway {}", subnet.gateway_ip.filter(|gateway| range.contains(gateway))?),
        };
        Some(place.problem(
            format!(
                "the subnet's {clash} overlaps the cluster's Service range {range}, so an address can be taken twice"
            ),
            format!("Move it out of that range with `openstack subnet set {}`", subnet.identity.id),
        ))
    })
}

/// Returns a digest of the settings that determine the pod network. A stored network with the same digest is the one
/// that these settings would find.
pub fn settings_digest(cloud: &Cloud, pods: &Pods) -> String {
    let login_scope = format!("{:?}", cloud.scope);
    let placement = json!([pods.project.value, pods.subnets.value, pods.security_groups.value, pods.mtu_limit.value]);
    digest(&json!([cloud.auth_url.value, cloud.region.value, login_scope, placement]))
}

#[cfg(test)]
mod tests {
    use serde_json::{Value, json};

    use super::*;
    use crate::testing::{from, located};

    fn place() -> Place {
        located(()).place
    }

    fn subnet(network: &str, cidr: &str) -> Subnet {
        from(json!({"id": "s", "network_id": network, "cidr": cidr}))
    }

    #[test]
    fn a_name_must_be_unambiguous_but_our_project_comes_first() {
        let groups: Vec<SecurityGroup> = from(json!([{"id": "a", "project_id": "x"}, {"id": "b", "project_id": "y"}]));
        let pick = |project: &str| resolve_option(groups.clone(), "default", project.parse().ok().as_ref(), &place());
        assert_eq!(pick("y").unwrap().identity.id.as_str(), "b");
        assert!(pick("z").unwrap_err().to_string().contains("Give the id of one: a, b"));
        let missing = resolve_option::<SecurityGroup>(vec![], "web", None, &place()).unwrap_err();
        assert!(missing.to_string().contains("no security group with the id or name \"web\""));
    }

    #[test]
    fn another_projects_group_is_taken_by_id_only() {
        let theirs: Vec<SecurityGroup> = from(json!([{"id": "a", "name": "web", "project_id": "x"}]));
        let pick = |reference| resolve_option(theirs.clone(), reference, "ours".parse().ok().as_ref(), &place());
        assert!(pick("web").unwrap_err().to_string().contains("though project x has"));
        assert!(pick("a").is_ok());
    }

    #[test]
    fn dual_stack_takes_both_families_on_one_network() {
        let check = |second: Subnet| {
            let subnets = [subnet("n", "10.0.0.0/24"), second];
            common_network(&subnets, &place()).map(Id::to_string).map_err(|problem| problem.to_string())
        };
        assert_eq!(check(subnet("n", "fd00::/64")).unwrap(), "n");
        assert!(check(subnet("n", "10.0.1.0/24")).unwrap_err().contains("same IP family"));
        assert!(check(subnet("m", "fd00::/64")).unwrap_err().contains("different networks"));
    }

    #[test]
    fn only_an_mtu_above_the_networks_is_a_problem() {
        let network = crate::testing::network();
        assert_eq!(check_mtu(&located(Some(1442)), &network), None);
        assert!(check_mtu(&located(Some(1443)), &network).unwrap().to_string().contains("MTU of 1442"));
    }

    #[test]
    fn neutron_must_keep_out_of_the_service_range() {
        let ranges: Vec<IpNet> = from(json!(["fd00:96::/112", "10.96.0.0/17"]));
        let check = |start: &str, gateway: Value| {
            let pools = from(json!([{"start": start, "end": "10.96.255.253"}]));
            let subnet = Subnet { allocation_pools: pools, gateway_ip: from(gateway), ..subnet("n", "10.96.0.0/16") };
            check_service_range(&subnet, &ranges, &place()).map(|problem| problem.to_string())
        };
        assert_eq!(check("10.96.128.0", json!("10.96.255.254")), None);
        assert!(check("10.96.127.255", Value::Null).unwrap().contains("allocation pool 10.96.127.255-"));
        assert!(check("10.96.128.0", json!("10.96.0.1")).unwrap().contains("gateway 10.96.0.1"));
        let elsewhere = check_service_range(&subnet("n", "10.96.0.0/24"), &ranges, &place()).unwrap().to_string();
        assert!(elsewhere.contains("10.96.0.0/24 does not hold the cluster's Service range 10.96.0.0/17"));
    }
}
