//! `[grants]`: what the pods, Services and Ingresses of each namespace may name.

use super::{Opt, list};

section! {
    "grants";
    /// The subnets that pods may choose, have a given address in, or use as a further network, as in
    /// `shop:vm-subnet, team-*:provider`. Each item of this section is a namespace, a colon and an id or name, and
    /// each side may hold one `*`. Without an item, nobody may.
    SUBNETS = list("subnets").controller();
    /// The security groups that they may have in place of `pod_security_groups`. Another project's takes its id.
    SECURITY_GROUPS = list("security_groups").controller();
    /// The existing ports that they may borrow. Another project's takes its id.
    PORTS = list("ports").controller();
    /// The networks that they may get a new floating IP from.
    EXTERNAL_NETWORKS = list("external_networks").controller();
    /// The existing floating IPs that pods and Services may borrow, as in `shop:203.0.113.9`.
    FLOATING_IPS = list("floating_ips").controller();
    /// The QoS policies that they may choose. A bandwidth limit needs no grant.
    QOS_POLICIES = list("qos_policies").controller();
    /// The DNS names that they may take, as in `shop:shop-*`.
    DNS_NAMES = list("dns_names").controller();
    /// The namespaces whose StatefulSets may keep an address for each ordinal, with no colon.
    LASTING_ADDRESSES = list("lasting_addresses").controller();
    /// The addresses of nodes and API servers that Services may have in `externalIPs`, as in `ingress:192.0.2.11`.
    /// Such a Service takes its ports at that address away from the node's own programs. Beside kube-proxy, a tenant
    /// needs this grant for any external IP that `floating_ips` does not cover.
    NODE_ADDRESSES = list("node_addresses").controller();
    /// The hosts that Ingresses and Routes may serve although another namespace claimed them first, as in
    /// `shop-*:shop.example.com`.
    SHARED_HOSTS = list("shared_hosts").controller();
}
