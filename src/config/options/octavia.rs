//! `[octavia_defaults]`: the load balancers of Services.

use super::{Kind, Opt, moot, option, seconds, switch};

const fn milliseconds(name: &'static str) -> Opt {
    option(name, Kind::Number { min: 0, max: i32::MAX as u32 }).default("0").controller()
}

const fn one_of(name: &'static str, supported: &'static [&'static str]) -> Opt {
    option(name, Kind::Choice { supported, unsupported: &[] }).controller()
}

section! {
    "octavia_defaults";

    /// The subnet that Octavia is told for each member: with `L3` the Service's, with `L2` the member's own.
    MEMBER_MODE = one_of("member_mode", &["L3", "L2"]).default("L3");
    /// How connections are spread. If unset, or one that the provider lacks, `SOURCE_IP_PORT` on the OVN provider and
    /// `ROUND_ROBIN` on others.
    ALGORITHM = one_of("lb_algorithm", &["ROUND_ROBIN", "LEAST_CONNECTIONS", "SOURCE_IP", "SOURCE_IP_PORT"]);
    /// Milliseconds that a client may be idle. With 0, Octavia's default. Not on the OVN provider.
    CLIENT_TIMEOUT = milliseconds("timeout_client_data");
    /// Milliseconds that a backend may be idle. With 0, Octavia's default. Not on the OVN provider.
    MEMBER_TIMEOUT = milliseconds("timeout_member_data");
    /// Give a floating IP only to Services whose `loadBalancerClass` is `kuryr.openstack.org/octavia`, and leave
    /// those with no class to another controller.
    REQUIRE_CLASS = switch("require_load_balancer_class", false).controller();
    /// Seconds between searches for load balancers, floating IPs, nodes' ports, policies' groups and namespaces'
    /// networks that somebody has changed in OpenStack.
    DRIFT_INTERVAL = seconds("drift_check_interval", "120").controller();

    unused: [
        moot("enforce_sg_rules").default("true"),
        moot("sg_mode"),
    ]
}
