//! Reads which drivers attach pods, which of them have pools, and whether pods may have further networks.

use crate::api::is_link_name;
use crate::api::plug::{Driver, UnsupportedDriver};
use crate::config::options::network::{neutron_defaults, pod_vif_nested};
use crate::config::options::{Opt, kubernetes, pools};
use crate::config::reader::Reader;
use crate::config::value::InvalidValue;
use crate::config::{Drivers, FurtherNetworks, value};

const UNPOOLED: &str = "noop";
const FURTHER_NETWORKS: &str = "npwg_multiple_interfaces";

pub fn drivers(reader: &mut Reader) -> Drivers {
    let parse =
        |text: &str| text.parse().map_err(|UnsupportedDriver { cause, remedy }| InvalidValue::new(cause, remedy));
    let default = reader.or_default(kubernetes::POD_VIF_DRIVER, parse).value;
    let pool_driver = reader.choice(kubernetes::VIF_POOL_DRIVER);
    let by_label = pool_driver.value == Some("multi_pool");
    let mut pooled = match pool_driver.value {
        _ if by_label => pooled_drivers(reader, pools::MAPPING, false)
            .or_else(|| pooled_drivers(reader, pools::INVERSE_MAPPING, true))
            .unwrap_or_default(),
        Some(UNPOOLED) | None => Vec::new(),
        Some(_) => vec![default],
    };
    if pooled.contains(&Driver::NestedMacvlan) {
        if reader.store.is_set(kubernetes::VIF_POOL_DRIVER) {
            let cause =
                "nested-macvlan has no pools, since idle ports would use up the few address pairs of a VM's port";
            reader.warn(&pool_driver.place, cause, "Give it the pool driver noop");
        }
        pooled.retain(|driver| *driver != Driver::NestedMacvlan);
    }
    let attempts = reader.number(pod_vif_nested::ATTEMPTS).value;
    Drivers { default, by_label, pooled, attempts, further: further_networks(reader) }
}

fn pairs(text: &str) -> Result<Vec<(String, String)>, InvalidValue> {
    let pair = |item: &String| {
        let (key, value) =
            item.split_once(':').ok_or_else(|| InvalidValue::new("an item has no colon", "Write name:name"))?;
        Ok((key.trim().to_ascii_lowercase(), value.trim().to_owned()))
    };
    value::list(text).iter().map(pair).collect()
}

/// Returns the drivers that have pools according to the mapping, or `None` if the mapping is empty.
fn pooled_drivers(reader: &mut Reader, mapping: &Opt, is_inverse: bool) -> Option<Vec<Driver>> {
    let parse = |text: &str| {
        let mut pooled = Vec::new();
        for (key, value) in pairs(text)? {
            let (vif_driver, pool_driver) = if is_inverse { (value, key) } else { (key, value) };
            // A driver that we do not support is skipped, because the mapping may name it although no node uses it.
            if let Ok(driver) = vif_driver.parse()
                && value::choice(&pool_driver, &[UNPOOLED, "neutron", "nested"], &[])? != UNPOOLED
            {
                pooled.push(driver);
            }
        }
        Ok(pooled)
    };
    reader.optional(mapping, parse).value
}

fn further_networks(reader: &mut Reader) -> Option<FurtherNetworks> {
    let is_on = reader.or_default(kubernetes::MULTI_VIF_DRIVERS, |text| {
        let choose = |name: &String| value::choice(name, &[UNPOOLED, FURTHER_NETWORKS], &[]);
        Ok(value::list(text).iter().map(choose).collect::<Result<Vec<_>, _>>()?.contains(&FURTHER_NETWORKS))
    });
    let prefix = reader.or_default(kubernetes::INTERFACE_PREFIX, |text| match is_link_name(&format!("{text}99")) {
        true => Ok(text.to_owned()),
        false => Err(InvalidValue::new("no interface can have this name", "Use up to 13 letters and digits")),
    });
    let subnets = reader.optional(neutron_defaults::SUBNET_MAPPING, pairs).value.unwrap_or_default();
    is_on.value.then_some(FurtherNetworks { prefix: prefix.value, subnets })
}
