//! `[octavia_defaults]`: the load balancers of Services.

use super::{Kind, Opt, ignored, option, seconds, switch};

const fn milliseconds(name: &'static str) -> Opt {
    option(name, Kind::Number { min: 0, max: i32::MAX as u32 }).default("0").controller()
}

const fn one_of(name: &'static str, supported: &'static [&'static str]) -> Opt {
    option(name, Kind::Choice { supported, unsupported: &[] }).controller()
}

section! {
    "octavia_defaults";

    /// Give every Service a load balancer, so that VMs can call its cluster IP. If this is off, a Service gets one only
    /// if it is of type LoadBalancer, has an SCTP port or `externalIPs`, or has the annotation
    /// `kuryr.openstack.org/load-balancer: "true"`.
    FOR_ALL_SERVICES = switch("load_balancers_for_all_services", true).controller();
    /// Make the nodes the members for a Service of type LoadBalancer, so that a rollout changes nothing in Octavia. If
    /// this is off, the pods are the members. They then see their clients' addresses on the OVN provider, but a rollout
    /// loses calls, and that provider cannot enforce source ranges.
    NODES_AS_MEMBERS = switch("nodes_as_members", true).controller();
    /// Which subnet the controller gives Octavia for each member. With `L3`, it gives the Service subnet. With `L2`, it
    /// gives the member's own subnet.
    MEMBER_MODE = one_of("member_mode", &["L3", "L2"]).default("L3");
    /// How a load balancer spreads connections over its members. If this is unset, or if the provider does not support
    /// the value, the OVN provider uses `SOURCE_IP_PORT` and other providers use `ROUND_ROBIN`.
    ALGORITHM = one_of("lb_algorithm", &["ROUND_ROBIN", "LEAST_CONNECTIONS", "SOURCE_IP", "SOURCE_IP_PORT"]);
    /// How many milliseconds a client's connection may be idle. With 0, Octavia's default applies. The OVN provider
    /// does not support this.
    CLIENT_TIMEOUT = milliseconds("timeout_client_data");
    /// How many milliseconds a connection to a backend may be idle. With 0, Octavia's default applies. The OVN provider
    /// does not support this.
    MEMBER_TIMEOUT = milliseconds("timeout_member_data");
    /// Give a floating IP only to Services whose `loadBalancerClass` is `kuryr.openstack.org/octavia`. Services without
    /// a class are then left to another load balancer controller.
    REQUIRE_CLASS = switch("require_load_balancer_class", false).controller();
    /// Take over the Services of type LoadBalancer that cloud-provider-openstack has served, with their floating IPs.
    /// The value is that provider's `--cluster-name`, which is `kubernetes` unless you have set it.
    CLOUD_PROVIDER_CLUSTER = option("cloud_provider_cluster_name", Kind::Text).controller();
    /// How often, in seconds, the controller looks for changes that somebody else has made in OpenStack. It checks load
    /// balancers, floating IPs, the nodes' ports, the security groups of NetworkPolicies and the namespaces' networks.
    DRIFT_INTERVAL = seconds("drift_check_interval", "120").controller();

    unused: [
        ignored("enforce_sg_rules").default("true"),
        ignored("sg_mode"),
    ]
}
