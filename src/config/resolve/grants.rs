//! Reads `[grants]`, which says what each namespace may use.

use crate::config::options::{Opt, grants};
use crate::config::reader::Reader;
use crate::config::value::InvalidValue;
use crate::config::{GrantList, Grants, value};

pub fn grants(reader: &mut Reader) -> Grants {
    let mut read = |opt: &Opt, item: fn(&str) -> Result<(String, String), InvalidValue>| {
        let items = reader.optional(opt, |text| value::list(text).iter().map(|it| item(it)).collect());
        GrantList { option: opt.name, items: items.value.unwrap_or_default() }
    };
    Grants {
        subnets: read(grants::SUBNETS, pair),
        security_groups: read(grants::SECURITY_GROUPS, pair),
        ports: read(grants::PORTS, pair),
        external_networks: read(grants::EXTERNAL_NETWORKS, pair),
        floating_ips: read(grants::FLOATING_IPS, pair),
        certificates: read(grants::CERTIFICATES, pair),
        qos_policies: read(grants::QOS_POLICIES, pair),
        dns_names: read(grants::DNS_NAMES, pair),
        lasting_addresses: read(grants::LASTING_ADDRESSES, |item| Ok((namespaces(item)?, "*".into()))),
        node_addresses: read(grants::NODE_ADDRESSES, pair),
        shared_hosts: read(grants::SHARED_HOSTS, pair),
    }
}

fn pair(item: &str) -> Result<(String, String), InvalidValue> {
    let parts = item.split_once(':').filter(|(_, what)| !what.trim().is_empty() && what.matches('*').count() < 2);
    let (namespace, what) = parts.ok_or_else(|| {
        InvalidValue::new("an item is not NAMESPACE:WHAT", "Write it like shop:web, with at most one * on each side")
    })?;
    Ok((namespaces(namespace.trim())?, what.trim().into()))
}

fn namespaces(pattern: &str) -> Result<String, InvalidValue> {
    let is_plain = |byte: u8| byte.is_ascii_lowercase() || byte.is_ascii_digit() || b"-*".contains(&byte);
    match !pattern.is_empty() && pattern.bytes().all(is_plain) && pattern.matches('*').count() < 2 {
        true => Ok(pattern.into()),
        false => Err(InvalidValue::new(
            "an item names no namespace that can exist",
            "Use lower case, digits, - and at most one *, and put commas between items",
        )),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn an_item_has_a_namespace_and_what_it_may_use() {
        assert_eq!(pair("team-* : My: net"), Ok(("team-*".into(), "My: net".into())));
        for bad in ["shop", "shop:", ":web", "Shop:web", "a b:web", "*a*:web", "shop:*a*"] {
            assert!(pair(bad).is_err(), "{bad}");
        }
    }
}
