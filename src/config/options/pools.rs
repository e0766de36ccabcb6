//! `[vif_pool]`: warm ports.

use super::{Kind, Opt, list, option, seconds};

const fn ports(name: &'static str, least: u32, default: &'static str) -> Opt {
    option(name, Kind::Number { min: least, max: 100_000 }).default(default).controller().reloadable()
}

section! {
    "vif_pool";

    /// The idle ports that each node should have at least.
    MIN = ports("ports_pool_min", 0, "5");
    /// The idle ports that a pool may have at most. With 0, the limit is 250.
    MAX = ports("ports_pool_max", 0, "0");
    /// How many ports one call to Neutron creates.
    BATCH = ports("ports_pool_batch", 1, "10");
    /// Seconds after which a port that a pod has given back is compared with Neutron. Until then it serves only that
    /// pod's namespace.
    CHECK_AFTER = seconds("ports_pool_update_frequency", "20").controller().reloadable();
    /// Seconds without a pod coming or going after which a pool gives up its surplus.
    IDLE_TIME = seconds("ports_pool_idle_time", "300").controller().reloadable();
    /// Idle ports leave a tenth of each subnet and of the port quota free for VMs, but no more than this many.
    RESERVE = ports("ports_pool_reserve", 0, "32");
    /// With `vif_pool_driver = multi_pool`, the pool driver of each VIF driver, as in
    /// `neutron-vif:neutron,nested-vlan:nested`.
    MAPPING = list("vif_pool_mapping").controller();
    /// The same the other way round, as in `neutron:neutron-vif`. Used if `vif_pool_mapping` is empty.
    INVERSE_MAPPING = list("pools_vif_drivers").controller();
}
