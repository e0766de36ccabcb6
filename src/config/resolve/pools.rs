//! Whether pods start on warm ports, and how many are kept.

use crate::config::Pools;
use crate::config::options::{Opt, kubernetes, pools as opt};
use crate::config::reader::Reader;
use crate::config::value::{self, Complaint};

const VIF_DRIVER: &str = "neutron-vif";
const POOLED: &str = "neutron";

pub fn pools(reader: &mut Reader) -> Pools {
    let enabled = match reader.choice(kubernetes::VIF_POOL_DRIVER).value {
        Some("multi_pool") => (is_mapped_to_pools(reader, opt::MAPPING, false))
            .or_else(|| is_mapped_to_pools(reader, opt::INVERSE_MAPPING, true))
            .unwrap_or(false),
        driver => driver == Some(POOLED),
    };
    let (min, max) = (reader.number(opt::MIN), reader.number(opt::MAX).value);
    if (1..min.value).contains(&max) {
        reader.warn(&min.place, format!("is more than ports_pool_max, so pools hold {max}"), "Lower it");
    }
    let mut count = |opt| reader.number(opt).value as usize;
    Pools {
        enabled,
        min: min.value as usize,
        max: (max > 0).then_some(max as usize),
        batch: count(opt::BATCH),
        reserve: count(opt::RESERVE),
        check_after: reader.seconds(opt::CHECK_AFTER),
        idle_time: reader.seconds(opt::IDLE_TIME),
    }
}

/// `None` if the mapping is empty.
fn is_mapped_to_pools(reader: &mut Reader, mapping: &Opt, is_inverse: bool) -> Option<bool> {
    let parse = |text: &str| {
        let mut pooled = false;
        for item in value::list(text) {
            let (key, value) =
                item.split_once(':').ok_or_else(|| Complaint::new("an item has no colon", "Write name:name"))?;
            let (vif_driver, pool_driver) = if is_inverse { (value, key) } else { (key, value) };
            if vif_driver.trim() == VIF_DRIVER {
                pooled = value::choice(pool_driver.trim(), &["noop", POOLED], &[])? == POOLED;
            }
        }
        Ok(pooled)
    };
    reader.optional(mapping, parse).value
}
