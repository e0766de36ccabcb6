//! `[grants]`: what the pods, Services and Ingresses of each namespace may use.

use super::{Opt, list};

section! {
    "grants";
    /// The subnets that a namespace's pods may choose, ask for a particular address in, or use as a further network.
    /// For example: `shop:vm-subnet, team-*:provider`. In this section, each item is a namespace, a colon, and an id or
    /// a name. Each side of the colon may hold one `*`. Whatever no item grants is refused.
    SUBNETS = list("subnets").controller();
    /// The security groups that a namespace's pods may use instead of `pod_security_groups`. Give a security group of
    /// another project by its id.
    SECURITY_GROUPS = list("security_groups").controller();
    /// The existing ports that a namespace's pods may borrow. Give a port of another project by its id.
    PORTS = list("ports").controller();
    /// The external networks from which a namespace's pods and Services may get a new floating IP. A Service needs no
    /// grant for `external_svc_net`.
    EXTERNAL_NETWORKS = list("external_networks").controller();
    /// The existing floating IPs that a namespace's pods and Services may borrow. For example: `shop:203.0.113.9`.
    /// An item that spells out the address also lets a Service share it with the Services of other namespaces.
    FLOATING_IPS = list("floating_ips").controller();
    /// The certificates in Barbican with which a namespace's Services may end TLS, by the id of their secret or
    /// container.
    CERTIFICATES = list("certificates").controller();
    /// The QoS policies that a namespace's pods may choose. A bandwidth limit needs no grant.
    QOS_POLICIES = list("qos_policies").controller();
    /// The DNS names that a namespace's pods may take. For example: `shop:shop-*`.
    DNS_NAMES = list("dns_names").controller();
    /// The namespaces in which a StatefulSet may keep the same address for each of its ordinals. Each item is only a
    /// namespace, without a colon.
    LASTING_ADDRESSES = list("lasting_addresses").controller();
    /// The addresses of nodes and API servers that a namespace's Services may list in `externalIPs`. For example:
    /// `ingress:192.0.2.11`. Traffic to such a Service's ports at that address no longer reaches the node's own
    /// programs. Where kube-proxy runs, a tenant needs this grant for every external IP that `floating_ips` does not
    /// grant.
    NODE_ADDRESSES = list("node_addresses").controller();
    /// The host names that a namespace's Ingresses and Routes may serve even though another namespace claimed them
    /// first. For example: `shop-*:shop.example.com`.
    SHARED_HOSTS = list("shared_hosts").controller();
}
