//! The annotations with which an Ingress or an IngressClass limits its clients and sets its timeouts. Besides Kuryr's
//! own, they are those that Helm charts have for ingress-nginx and for octavia-ingress-controller.

use std::collections::{BTreeMap, BTreeSet};
use std::net::IpAddr;

use ipnet::IpNet;

use super::parse_switch;

/// In each of these lists, the first annotation that is set decides.
const SOURCE_RANGES: [&str; 5] = [
    "kuryr.openstack.org/source-ranges",
    "octavia.ingress.kubernetes.io/whitelist-source-range",
    "nginx.ingress.kubernetes.io/allowlist-source-range",
    "nginx.ingress.kubernetes.io/whitelist-source-range",
    "ingress.kubernetes.io/whitelist-source-range",
];
const INTERNAL: [&str; 2] = ["kuryr.openstack.org/internal", "octavia.ingress.kubernetes.io/internal"];
const CLIENT_TIMEOUT: [&str; 4] = [
    "kuryr.openstack.org/timeout-client-data",
    "octavia.ingress.kubernetes.io/timeout-client-data",
    NGINX_READ_TIMEOUT,
    NGINX_SEND_TIMEOUT,
];
const MEMBER_TIMEOUT: [&str; 4] = [
    "kuryr.openstack.org/timeout-member-data",
    "octavia.ingress.kubernetes.io/timeout-member-data",
    NGINX_READ_TIMEOUT,
    NGINX_SEND_TIMEOUT,
];
const CONNECT_TIMEOUT: [&str; 3] = [
    "kuryr.openstack.org/timeout-member-connect",
    "octavia.ingress.kubernetes.io/timeout-member-connect",
    "nginx.ingress.kubernetes.io/proxy-connect-timeout",
];
/// An idle WebSocket is silent in both directions, so these two set the timeouts of both sides.
const NGINX_READ_TIMEOUT: &str = "nginx.ingress.kubernetes.io/proxy-read-timeout";
const NGINX_SEND_TIMEOUT: &str = "nginx.ingress.kubernetes.io/proxy-send-timeout";
const MAX_RANGES: usize = 500;

#[derive(Clone, Debug, Default, PartialEq)]
pub struct Access {
    /// `None` allows every client, and an empty set allows none.
    pub source_ranges: Option<BTreeSet<IpNet>>,
    pub is_internal: bool,
    pub timeouts: Timeouts,
    /// One sentence for each annotation that cannot be read, together with the remedy.
    pub flaws: BTreeSet<String>,
}

/// They are in milliseconds.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub struct Timeouts {
    pub client: Option<u32>,
    pub member: Option<u32>,
    pub connect: Option<u32>,
}

impl Access {
    /// An annotation that cannot be read never leaves the object more open than it may have asked to be.
    pub fn read(annotations: &BTreeMap<String, String>) -> Self {
        let first = |names: &[&'static str]| {
            names.iter().find_map(|name| Some((*name, annotations.get(*name)?.trim())).filter(|(_, it)| !it.is_empty()))
        };
        let mut flaws = BTreeSet::new();
        let source_ranges = first(&SOURCE_RANGES).and_then(|(name, text)| {
            source_ranges(text).unwrap_or_else(|why| {
                flaws.insert(format!("No client gets through, since the annotation {name} {why}."));
                Some(BTreeSet::new())
            })
        });
        let is_internal = first(&INTERNAL).is_some_and(|(name, text)| {
            parse_switch(text).unwrap_or_else(|| {
                flaws.insert(format!("The annotation {name} counts as true. Set it to true or false."));
                true
            })
        });
        let mut timeout = |names: &[&'static str]| {
            let (name, text) = first(names)?;
            let (unit, factor) = if name.starts_with("nginx.") { ("seconds", 1000) } else { ("milliseconds", 1) };
            // Octavia stores a timeout in 31 bits.
            let parsed = text.parse::<i32>().ok().and_then(|it| it.checked_mul(factor)).filter(|it| *it > 0);
            if parsed.is_none() {
                flaws.insert(format!("The annotation {name} is ignored. Set it to a number of {unit}, up to 24 days."));
            }
            parsed.map(i32::unsigned_abs)
        };
        let timeouts = Timeouts {
            client: timeout(&CLIENT_TIMEOUT),
            member: timeout(&MEMBER_TIMEOUT),
            connect: timeout(&CONNECT_TIMEOUT),
        };
        Self { source_ranges, is_internal, timeouts, flaws }
    }

    pub fn is_restricted(&self) -> bool {
        self.source_ranges.is_some() || self.is_internal
    }
}

/// Takes single addresses too, as ingress-nginx does.
fn source_ranges(text: &str) -> Result<Option<BTreeSet<IpNet>>, String> {
    let items = Vec::from_iter(text.split(',').map(str::trim).filter(|item| !item.is_empty()).take(MAX_RANGES + 1));
    if items.is_empty() || items.len() > MAX_RANGES {
        return Err(format!("must have 1 to {MAX_RANGES} ranges. Correct it"));
    }
    let parse = |item: &str| {
        let range = item.parse::<IpNet>().or_else(|_| item.parse::<IpAddr>().map(IpNet::from));
        range.map(|it| it.trunc()).map_err(|_| format!("has {item:.50}, which is no address range. Correct it"))
    };
    let ranges: BTreeSet<_> = items.into_iter().map(parse).collect::<Result<_, _>>()?;
    Ok(Some(ranges).filter(|ranges| !ranges.iter().any(|it| it.prefix_len() == 0 && it.addr().is_ipv4())))
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;
    use serde_json::json;

    use super::*;

    fn read(name: &str, text: &str) -> Access {
        Access::read(&[(name.into(), text.into())].into())
    }

    #[test]
    fn ranges_are_read_as_people_write_them_and_a_mistake_lets_nobody_in() {
        for name in SOURCE_RANGES {
            let ranges = read(name, " 10.1.2.3/8,\n192.0.2.7, ").source_ranges;
            assert_eq!(json!(ranges), json!(["10.0.0.0/8", "192.0.2.7/32"]));
            assert!(!read(name, "0.0.0.0/0, ::/0").is_restricted() && !read(name, " ").is_restricted());
            for mistake in ["10.0.0.0/8; 192.0.2.7", ",", "office"] {
                let access = read(name, mistake);
                assert_eq!(access.source_ranges, Some(BTreeSet::new()));
                assert!(access.flaws.iter().any(|flaw| flaw.contains(name)));
            }
        }
    }

    #[test]
    fn only_a_clear_false_leaves_an_ingress_public() {
        assert_eq!(["True", "false", "yes"].map(|it| read(INTERNAL[1], it).is_internal), [true, false, true]);
    }

    #[test]
    fn the_timeouts_of_nginx_are_in_seconds() {
        let both = Timeouts { client: Some(3_600_000), member: Some(3_600_000), connect: None };
        assert_eq!(read(NGINX_READ_TIMEOUT, "3600").timeouts, both);
        assert_eq!(read(CONNECT_TIMEOUT[0], "250").timeouts.connect, Some(250));
        for mistake in ["1h", "0", "-1", "3000000"] {
            let access = read(NGINX_READ_TIMEOUT, mistake);
            assert_eq!((access.timeouts, access.flaws.len()), (Timeouts::default(), 1));
        }
    }

    proptest! {
        #![proptest_config(crate::testing::seeded())]

        #[test]
        fn any_text_restricts_unless_it_is_blank_or_names_every_address(text in "[0-9a-f.:/, ]{0,24}|\\PC{0,12}") {
            let is_open = !read(SOURCE_RANGES[0], &text).is_restricted();
            prop_assert!(!is_open || text.trim().is_empty() || text.contains("/0"));
        }
    }
}
