//! Reads whether pods start on warm ports, and how many of those to keep.

use crate::config::options::pools as opt;
use crate::config::reader::Reader;
use crate::config::{Drivers, Pools, value};

pub fn pools(reader: &mut Reader, drivers: &Drivers) -> Pools {
    let min = reader.optional(opt::MIN, |text| value::number(text, 0, opt::MAX_PORTS));
    let max = reader.number(opt::MAX).value;
    if (1..min.value.unwrap_or_default()).contains(&max) {
        reader.warn(&min.place, format!("is more than ports_pool_max, so pools hold {max}"), "Lower it");
    }
    let mut count = |opt| reader.number(opt).value as usize;
    Pools {
        enabled: !drivers.pooled.is_empty(),
        min: min.value.map(|min| min as usize),
        max: (max > 0).then_some(max as usize),
        batch: count(opt::BATCH),
        reserve: count(opt::RESERVE),
        check_after: reader.seconds(opt::CHECK_AFTER),
        idle_time: reader.seconds(opt::IDLE_TIME),
    }
}
