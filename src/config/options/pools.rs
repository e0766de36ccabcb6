//! `[vif_pool]`: the pools of warm ports.

use super::{Kind, Opt, list, option, seconds};

pub const MAX_PORTS: u32 = 100_000;

const fn ports(name: &'static str, least: u32, default: &'static str) -> Opt {
    option(name, Kind::Number { min: least, max: MAX_PORTS }).default(default).controller().reloadable()
}

section! {
    "vif_pool";

    /// The smallest number of idle ports that each node should have. If this is not set, the nodes share one budget of
    /// idle ports, so each has many in a small cluster and few in a large one.
    MIN = option("ports_pool_min", Kind::Number { min: 0, max: MAX_PORTS }).controller().reloadable();
    /// The largest number of idle ports that a pool may have. With 0, the limit is 250.
    MAX = ports("ports_pool_max", 0, "0");
    /// How many spare ports one call to Neutron creates.
    BATCH = ports("ports_pool_batch", 1, "10");
    /// How many seconds after a pod has released a port the controller compares that port with Neutron. Until then,
    /// only pods of the same namespace can reuse the port.
    CHECK_AFTER = seconds("ports_pool_update_frequency", "20").controller().reloadable();
    /// A pool deletes its surplus ports after no pod has started or ended for this many seconds.
    IDLE_TIME = seconds("ports_pool_idle_time", "300").controller().reloadable();
    /// Pools leave a tenth of each subnet's addresses, and a tenth of the port quota, free for VMs. This is the largest
    /// number that they leave free.
    RESERVE = ports("ports_pool_reserve", 0, "32");
    /// Maps each VIF driver to its pool driver, if `vif_pool_driver` is `multi_pool`. For example:
    /// `neutron-vif:neutron,nested-vlan:nested`.
    MAPPING = list("vif_pool_mapping").controller();
    /// Maps each pool driver to its VIF driver, which is the reverse of `vif_pool_mapping`. For example:
    /// `neutron:neutron-vif`. It is used only if `vif_pool_mapping` is empty.
    INVERSE_MAPPING = list("pools_vif_drivers").controller();
}
