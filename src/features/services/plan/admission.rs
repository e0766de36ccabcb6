//! Builds the parameters of the admission policy `kuryr-external-ips`, which rejects a Service whose `externalIPs`
//! belong to someone else.
//!
//! Our daemon ignores such an address anyway, but kube-proxy knows nothing of `[grants]` and would serve it.

use std::collections::BTreeMap;
use std::net::IpAddr;

use ipnet::IpNet;

use crate::api::kuryr_node::NodeInterfaceReport;
use crate::config::{GrantList, Grants};

/// A daemon checks for kube-proxy only after it has connected its node. Until some node is connected, we must therefore
/// assume that kube-proxy runs.
pub fn may_run_kube_proxy(reports: &[&NodeInterfaceReport]) -> bool {
    reports.iter().any(|report| report.kube_proxy) || reports.iter().all(|report| report.port.is_none())
}

/// Returns the grants that an external IP must match where kube-proxy runs.
///
/// kube-proxy also redirects a node's own connections, such as those to Keystone or an image registry. Nobody can list
/// every address that a node depends on, so with kube-proxy every external IP needs a grant.
pub fn grants_with_kube_proxy(grants: &Grants) -> GrantList {
    // In `floating_ips`, `shop:*` means any floating IP. In this list it would allow any address at all.
    let floating_ips = grants.floating_ips.items.iter().filter(|(_, addresses)| !addresses.starts_with('*'));
    let items = grants.node_addresses.items.iter().chain(floating_ips).cloned().collect();
    GrantList { items, ..grants.node_addresses }
}

/// Returns the data of the policy's ConfigMap. Each address is a key of its own, so that the policy can look it up
/// without a search.
pub fn config_map_data(
    addresses: impl Iterator<Item = IpAddr>,
    ranges: &[IpNet],
    grants: &Grants,
    may_run_kube_proxy: bool,
) -> BTreeMap<String, String> {
    let ranges =
        ranges.iter().map(|range| format!("{}-{}", fixed_width(range.network()), fixed_width(range.broadcast())));
    let others = if may_run_kube_proxy { grants_regex(&grants_with_kube_proxy(grants)) } else { ".*".into() };
    let lists = [
        ("ranges".into(), Vec::from_iter(ranges).join(" ")),
        ("grants".into(), grants_regex(&grants.node_addresses)),
        ("others".into(), others),
    ];
    addresses.map(|address| (fixed_width(address), String::new())).chain(lists).collect()
}

/// Formats an address at a fixed width, so that comparing the strings compares the addresses. It uses no colons,
/// because the keys of a ConfigMap cannot contain them.
fn fixed_width(address: IpAddr) -> String {
    match address {
        IpAddr::V4(address) => address.octets().map(|octet| format!("{octet:04}")).join("."),
        IpAddr::V6(address) => address.segments().map(|group| format!("{group:04x}")).join("."),
    }
}

/// Returns a regular expression that matches every granted `NAMESPACE:ADDRESS`.
fn grants_regex(grants: &GrantList) -> String {
    let expression = |pattern: &str, anything| Vec::from_iter(pattern.split('*').map(regex::escape)).join(anything);
    let item = |(namespaces, what): &(String, String)| {
        format!("{}:{}", expression(namespaces, "[^:]*"), expression(what, ".*"))
    };
    format!("^(?:{})$", Vec::from_iter(grants.items.iter().map(item)).join("|"))
}

#[cfg(test)]
mod tests {
    use regex::Regex;
    use serde_json::json;

    use super::*;

    #[test]
    fn addresses_and_ranges_have_the_format_that_the_policy_expects() {
        let addresses = ["192.0.2.11", "fd00::b"].map(|it| it.parse().unwrap());
        let data =
            config_map_data(addresses.into_iter(), &["10.96.0.0/17".parse().unwrap()], &Grants::default(), false);
        let expected = json!({
            "0192.0000.0002.0011": "", "fd00.0000.0000.0000.0000.0000.0000.000b": "",
            "ranges": "0010.0096.0000.0000-0010.0096.0127.0255", "grants": "^(?:)$", "others": ".*",
        });
        assert_eq!(json!(data), expected);
    }

    #[test]
    fn with_kube_proxy_every_external_ip_needs_a_grant() {
        let mut grants = Grants::default();
        grants.node_addresses.items = vec![("shop".into(), "198.51.100.7".into())];
        grants.floating_ips.items = vec![("shop".into(), "203.0.113.*".into()), ("bar".into(), "*".into())];
        let data = config_map_data([].into_iter(), &[], &grants, true);
        let admitted = |key: &str| {
            let asked = ["shop:198.51.100.7", "shop:203.0.113.9", "shop:198.51.100.8", "bar:203.0.113.9"];
            asked.map(|asked| Regex::new(&data[key]).unwrap().is_match(asked))
        };
        assert_eq!(admitted("others"), [true, true, false, false]);
        assert_eq!(admitted("grants"), [true, false, false, false]);
    }

    #[test]
    fn kube_proxy_is_ruled_out_only_by_a_connected_node() {
        let joining = NodeInterfaceReport::default();
        let without = NodeInterfaceReport { port: Some("port".into()), ..joining.clone() };
        let with = NodeInterfaceReport { kube_proxy: true, ..without.clone() };
        assert!(may_run_kube_proxy(&[]) && may_run_kube_proxy(&[&joining]) && may_run_kube_proxy(&[&without, &with]));
        assert!(!may_run_kube_proxy(&[&without, &joining]));
    }

    #[test]
    fn a_star_is_the_only_wildcard_in_a_grant() {
        let items = [("shop", "192.0.2.11"), ("team-*", "198.51.100.*"), ("*", "1::b"), ("a|.*", "(")];
        let grants = GrantList { option: "", items: items.map(|(a, b)| (a.into(), b.into())).into() };
        let granted = Regex::new(&grants_regex(&grants)).unwrap();
        for asked in ["shop:192.0.2.11", "team-a:198.51.100.7", "bar:1::b"] {
            assert!(granted.is_match(asked), "{asked}");
        }
        for asked in ["shop:192.0.2.110", "my-shop:192.0.2.11", "shop:192:0:2:11", "bar:fd00:1::b", "a:192.0.2.11"] {
            assert!(!granted.is_match(asked), "{asked}");
        }
    }
}
