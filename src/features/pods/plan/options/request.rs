//! Parses the option annotations of a pod and of its namespace. Tenants write them, so they are not trusted.

use std::collections::BTreeMap;
use std::net::{IpAddr, Ipv4Addr};

use super::OptionError;
use crate::api::namespace::Namespace;
use crate::api::neutron::MAX_NAME_LENGTH;
use crate::api::pod::Pod;
use crate::api::pod_options::{Bandwidth, EGRESS_BANDWIDTH, FLOATING_IP, INGRESS_BANDWIDTH, PREFIX, is_pod_option};
use crate::config::nearest;

pub const SUBNET: &str = "kuryr.openstack.org/subnet";
pub const SECURITY_GROUPS: &str = "kuryr.openstack.org/security-groups";
pub const ADDRESS: &str = "kuryr.openstack.org/address";
pub const PORT: &str = "kuryr.openstack.org/port";
pub const LASTING: &str = "kuryr.openstack.org/lasting-address";
pub const FLOATING_NETWORK: &str = "kuryr.openstack.org/floating-network";
pub const QOS_POLICY: &str = "kuryr.openstack.org/qos-policy";
pub const DNS_NAME: &str = "kuryr.openstack.org/dns-name";

const KEYS: [&str; 11] = [
    SUBNET,
    SECURITY_GROUPS,
    ADDRESS,
    PORT,
    LASTING,
    FLOATING_NETWORK,
    FLOATING_IP,
    QOS_POLICY,
    DNS_NAME,
    INGRESS_BANDWIDTH,
    EGRESS_BANDWIDTH,
];

/// The pairs of annotations that cannot be used together.
const CONFLICTS: [(&str, &str); 6] = [
    (PORT, SUBNET),
    (PORT, ADDRESS),
    (PORT, LASTING),
    (FLOATING_IP, FLOATING_NETWORK),
    (QOS_POLICY, INGRESS_BANDWIDTH),
    (QOS_POLICY, EGRESS_BANDWIDTH),
];

const MAX_VALUE_BYTES: usize = 1024;
const MAX_SECURITY_GROUPS: usize = 16;
/// Neutron stores a limit as a signed 32-bit number of kbit/s.
const KBIT_LIMITS: std::ops::RangeInclusive<f64> = 1.0..=2e9;

/// What the annotations ask for. Each Neutron resource is given by its id or its name, and has not been looked up yet.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Request {
    pub subnets: Vec<String>,
    pub groups: Vec<String>,
    pub addresses: Vec<IpAddr>,
    pub port: Option<String>,
    pub lasting: bool,
    pub floating_network: Option<String>,
    pub floating_ip: Option<Ipv4Addr>,
    pub qos_policy: Option<String>,
    pub bandwidth: Bandwidth,
    pub dns_name: Option<String>,
}

type Annotations<'a> = BTreeMap<&'a str, &'a str>;

/// Merges the pod's annotations over its namespace's defaults, and parses the result.
pub fn parse_request(pod: &Pod, namespace: &Namespace) -> Result<Request, OptionError> {
    let own = options_in(pod.metadata.annotations.iter())?;
    let mut all = options_in(namespace.metadata.annotations.iter().flatten())?;
    if let Some(key) = [INGRESS_BANDWIDTH, EGRESS_BANDWIDTH].into_iter().find(|key| own.get(key) == Some(&"")) {
        return Err(OptionError::invalid(
            key,
            "it is empty, and the container runtime makes no sandbox then. Give a rate",
        ));
    }
    if !pod.spec.is_stateful {
        all.remove(LASTING);
    }
    all.retain(|key, _| !own.iter().any(|(other, value)| is_set(other, value) && are_in_conflict(key, other)));
    all.extend(own);
    all.retain(|key, value| is_set(key, value));
    if let Some((one, other)) = CONFLICTS.iter().find(|(one, other)| all.contains_key(one) && all.contains_key(other)) {
        return Err(OptionError::invalid(one, format!("it does not go with {other}. Remove one of them")));
    }
    let for_pod = |text: &str| text.replace("{pod}", &pod.key().name);
    Ok(Request {
        subnets: read(&all, SUBNET, |text| names(text, 2))?.unwrap_or_default(),
        groups: read(&all, SECURITY_GROUPS, |text| names(text, MAX_SECURITY_GROUPS))?.unwrap_or_default(),
        addresses: read(&all, ADDRESS, addresses)?.unwrap_or_default(),
        port: read(&all, PORT, |text| name(&for_pod(text)))?,
        lasting: read(&all, LASTING, |text| lasting(text, pod))?.is_some(),
        floating_network: read(&all, FLOATING_NETWORK, name)?,
        floating_ip: read(&all, FLOATING_IP, floating_ip)?,
        qos_policy: read(&all, QOS_POLICY, name)?,
        bandwidth: Bandwidth {
            ingress: read(&all, INGRESS_BANDWIDTH, kbit)?,
            egress: read(&all, EGRESS_BANDWIDTH, kbit)?,
        },
        dns_name: read(&all, DNS_NAME, |text| dns_name(&for_pod(text)))?,
    })
}

fn options_in<'a>(annotations: impl Iterator<Item = (&'a String, &'a String)>) -> Result<Annotations<'a>, OptionError> {
    let all = annotations.filter(|(key, _)| is_pod_option(key));
    let all = Annotations::from_iter(all.map(|(key, value)| (key.as_str(), value.trim())));
    let Some(unknown) = all.keys().find(|key| !KEYS.contains(key)) else { return Ok(all) };
    let known = KEYS.into_iter().filter_map(|key| Some((key.strip_prefix(PREFIX)?, key)));
    let remedy =
        nearest(unknown.trim_start_matches(PREFIX), known).map_or("Remove it".into(), |key| format!("Write {key}"));
    Err(OptionError::invalid(unknown, format!("Kuryr does not know it. {remedy}")))
}

/// Returns whether the value sets the option. An empty value, or `false` for a lasting address, only cancels the
/// namespace's default.
fn is_set(key: &str, value: &str) -> bool {
    !value.is_empty() && (key, value) != (LASTING, "false")
}

fn are_in_conflict(one: &str, other: &str) -> bool {
    CONFLICTS.iter().any(|&pair| pair == (one, other) || pair == (other, one))
}

fn read<T>(
    all: &Annotations<'_>,
    key: &str,
    parse: impl Fn(&str) -> Result<T, String>,
) -> Result<Option<T>, OptionError> {
    let parse = |text: &&str| match text.len() {
        ..=MAX_VALUE_BYTES => parse(text),
        _ => Err(format!("it is over {MAX_VALUE_BYTES} bytes. Shorten it")),
    };
    all.get(key).map(parse).transpose().map_err(|why| OptionError::invalid(key, why))
}

fn quoted(text: &str) -> String {
    format!("{:?}", format!("{text:.64}"))
}

fn name(text: &str) -> Result<String, String> {
    match (1..=MAX_NAME_LENGTH).contains(&text.len()) && !text.contains(char::is_control) {
        true => Ok(text.into()),
        false => Err(format!("{} is no id or name. Write one, and nothing between two commas", quoted(text))),
    }
}

fn names(text: &str, most: usize) -> Result<Vec<String>, String> {
    let names: Vec<_> = text.split(',').map(str::trim).map(name).collect::<Result<_, _>>()?;
    if names.len() > most { Err(format!("it names too many. Name up to {most}")) } else { Ok(names) }
}

fn addresses(text: &str) -> Result<Vec<IpAddr>, String> {
    let parse = |it: &str| it.parse().map_err(|_| format!("{} is no IP address. Write it like 10.0.0.5", quoted(it)));
    let all: Vec<IpAddr> = text.split(',').map(str::trim).map(parse).collect::<Result<_, _>>()?;
    match all[..] {
        [_] => Ok(all),
        [one, other] if one.is_ipv4() != other.is_ipv4() => Ok(all),
        _ => Err("it has two addresses of one family. Give one of each at most".into()),
    }
}

fn lasting(text: &str, pod: &Pod) -> Result<(), String> {
    match text {
        "true" if pod.spec.is_stateful => Ok(()),
        "true" => Err(format!("the pod is no StatefulSet's. Remove it, or use {ADDRESS} or {PORT}")),
        _ => Err(format!("it is {}. Write \"true\" or \"false\"", quoted(text))),
    }
}

fn floating_ip(text: &str) -> Result<Ipv4Addr, String> {
    text.parse()
        .map_err(|_| format!("{} is no IPv4 address. For a new floating IP, use {FLOATING_NETWORK}", quoted(text)))
}

/// Parses a Kubernetes quantity of bits per second, and returns it in kbit/s.
fn kbit(text: &str) -> Result<u32, String> {
    let power = |suffixes: [&str; 4], base: f64| {
        let mut each = suffixes.into_iter().zip(1..);
        each.find_map(|(suffix, power)| Some((text.strip_suffix(suffix)?, base.powi(power))))
    };
    let scaled = power(["k", "M", "G", "T"], 1000.0).or_else(|| power(["Ki", "Mi", "Gi", "Ti"], 1024.0));
    let (number, factor) = scaled.unwrap_or((text, 1.0));
    let kbit = number.parse::<f64>().ok().map(|number| number * factor / 1000.0).filter(|it| KBIT_LIMITS.contains(it));
    kbit.map(|it| it.round() as u32)
        .ok_or_else(|| format!("{} is no rate from 1k to 2T. Write it like 10M", quoted(text)))
}

fn dns_name(text: &str) -> Result<String, String> {
    let is_plain = text.bytes().all(|byte| byte.is_ascii_alphanumeric() || byte == b'-');
    match is_plain && text.len() <= 63 && !text.starts_with('-') && !text.ends_with('-') {
        true => Ok(text.to_ascii_lowercase()),
        false => Err(format!("{} is no host name. Use up to 63 letters, digits and -, with no domain", quoted(text))),
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;
    use serde_json::json;

    use super::*;
    use crate::testing::{from, seeded};

    type Pairs<'a> = &'a [(&'a str, &'a str)];

    fn of(owner: &str, own: Pairs<'_>, defaults: Pairs<'_>) -> Result<Request, OptionError> {
        let map = |pairs: Pairs<'_>| json!(BTreeMap::from_iter(pairs.iter().copied()));
        let owners = json!([{"apiVersion": "apps/v1", "kind": owner, "name": "db", "uid": "u"}]);
        let metadata = json!({"namespace": "shop", "name": "db-0", "annotations": map(own), "ownerReferences": owners});
        let namespace = json!({"metadata": {"name": "shop", "annotations": map(defaults)}});
        parse_request(&from(json!({"metadata": metadata})), &from(namespace))
    }

    fn stateful(own: Pairs<'_>, defaults: Pairs<'_>) -> Result<Request, OptionError> {
        of("StatefulSet", own, defaults)
    }

    #[test]
    fn the_pod_overrides_or_cancels_each_default_separately() {
        let defaults = [(SUBNET, "vms"), (SECURITY_GROUPS, "a, b"), (DNS_NAME, "Shop-{pod}"), (LASTING, "true")];
        let wanted = Request { groups: vec!["c".into()], dns_name: Some("shop-db-0".into()), ..Request::default() };
        assert_eq!(stateful(&[(SECURITY_GROUPS, "c"), (SUBNET, " "), (LASTING, "false")], &defaults), Ok(wanted));
        assert_eq!(stateful(&[], &defaults).unwrap().groups, ["a", "b"]);
    }

    #[test]
    fn a_pods_option_overrides_a_conflicting_default_but_not_its_own_options() {
        for (one, other) in CONFLICTS.into_iter().flat_map(|(one, other)| [(one, other), (other, one)]) {
            let value = |key| match key {
                LASTING => "true",
                ADDRESS | FLOATING_IP => "10.0.0.5",
                _ => "10M",
            };
            let one = (one, value(one));
            let other = (other, value(other));
            assert_eq!(stateful(&[one], &[other]).unwrap(), stateful(&[one], &[]).unwrap());
            assert!(stateful(&[one, other], &[]).unwrap_err().to_string().contains("does not go with"));
            assert!(stateful(&[], &[one, other]).is_err());
        }
    }

    #[test]
    fn only_a_stateful_sets_pod_has_a_lasting_address() {
        assert!(stateful(&[(LASTING, "true")], &[]).unwrap().lasting);
        assert_eq!(of("ReplicaSet", &[], &[(LASTING, "true")]), Ok(Request::default()));
        assert!(of("ReplicaSet", &[(LASTING, "true")], &[]).unwrap_err().to_string().contains("no StatefulSet's"));
    }

    #[test]
    fn a_misspelt_key_is_refused_with_the_right_one() {
        let misspelt = [("kuryr.openstack.org/subnets", "vms")];
        for refused in [stateful(&misspelt, &[]), stateful(&[], &misspelt)] {
            assert!(refused.unwrap_err().to_string().ends_with("Write kuryr.openstack.org/subnet."));
        }
        assert_eq!(stateful(&[("kuryr.openstack.org/interfaces", "{}"), ("other", "x")], &[]), Ok(Request::default()));
    }

    #[test]
    fn a_malformed_value_is_refused_under_its_key() {
        let long = "x".repeat(256);
        let cases = [
            (SUBNET, "a,b,c"),
            (SUBNET, "a,,"),
            (SECURITY_GROUPS, ","),
            (PORT, &long),
            (QOS_POLICY, "a\nb"),
            (ADDRESS, "10.0.0.5/24"),
            (ADDRESS, "10.0.0.5,10.0.0.6"),
            (LASTING, "yes"),
            (FLOATING_IP, "new"),
            (FLOATING_IP, "fd00::1"),
            (DNS_NAME, "a.b"),
            (DNS_NAME, "-a"),
            (INGRESS_BANDWIDTH, "10Mbit"),
            (EGRESS_BANDWIDTH, "999"),
            (EGRESS_BANDWIDTH, "NaN"),
            (EGRESS_BANDWIDTH, "-1M"),
            (EGRESS_BANDWIDTH, "3T"),
            (EGRESS_BANDWIDTH, ""),
        ];
        for (name, value) in cases {
            let refused = stateful(&[(name, value)], &[]);
            assert!(matches!(&refused, Err(OptionError::Invalid { key, .. }) if key == name), "{value}: {refused:?}");
        }
    }

    #[test]
    fn rates_are_kubernetes_quantities() {
        let rates = ["10M", "1.5G", "1Mi", "1e6", "2000", "1k"].map(|text| kbit(text).unwrap());
        assert_eq!(rates, [10_000, 1_500_000, 1049, 1000, 2, 1]);
        let limits = stateful(&[(INGRESS_BANDWIDTH, "1M")], &[(EGRESS_BANDWIDTH, "2M")]).unwrap().bandwidth;
        assert_eq!(limits, Bandwidth { ingress: Some(1000), egress: Some(2000) });
    }

    proptest! {
        #![proptest_config(seeded())]

        #[test]
        fn a_value_is_honoured_or_refused_briefly_and_never_ignored(
            key in prop::sample::select(&KEYS[..]),
            value in r"[0-9.,:kMi{}pod\PC]{1,20}|\PC{1000,1100}",
        ) {
            prop_assume!(!value.trim().is_empty());
            match stateful(&[(key, &value)], &[]) {
                Ok(request) => prop_assert_ne!(request, Request::default()),
                Err(refusal) => prop_assert!(refusal.to_string().chars().count() < 900),
            }
        }
    }
}
