//! The sections that name the Neutron resources of pods and Services.

pub mod neutron_defaults {
    use crate::config::options::{Kind, Opt, list, option, seconds, text};

    section! {
        "neutron_defaults";

        /// The id or name of the subnet that pods get their addresses from. For dual stack, list an IPv4 and an IPv6
        /// subnet. If namespaces have their own networks, only the nodes' ports are on this subnet.
        POD_SUBNET = list("pod_subnet").controller().essential("pods");
        /// The ids or names of the security groups for every pod that no NetworkPolicy selects.
        POD_SECURITY_GROUPS = list("pod_security_groups").controller().essential("pods");
        /// The id or name of the project that owns the pods' ports. If this is unset, the project that the controller
        /// logs in to is used.
        PROJECT = text("project").controller();
        /// The id or name of the subnet that holds the cluster IPs. For dual stack, list an IPv4 and an IPv6 subnet. If
        /// this is unset, Services get no load balancers.
        SERVICE_SUBNET = list("service_subnet").controller();
        /// The id or name of the external network from which Services and Ingresses get floating IPs.
        EXTERNAL_NETWORK = text("external_svc_net").controller();
        /// The id or name of the subnet of `external_svc_net` to take floating IPs from. If this is unset, any of its
        /// subnets may be used.
        EXTERNAL_SUBNET = text("external_svc_subnet").controller();
        /// How many seconds Octavia may be busy with a load balancer before the controller reports it as stuck.
        BALANCER_TIMEOUT = seconds("lbaas_activation_timeout", "300").controller();
        /// The Open vSwitch bridge to use for a port whose Neutron binding does not name a bridge.
        OVS_BRIDGE = text("ovs_bridge").default("br-int");
        /// The largest MTU that a pod's interface may have. With 0, the interface gets the MTU of its network.
        MTU = option("network_device_mtu", Kind::Number { min: 0, max: 65_535 }).default("0");
        /// The tags to put on the OpenStack resources that the controller creates.
        RESOURCE_TAGS = list("resource_tags").controller();

        /// Maps a `driverType` to a subnet, for a further network whose NetworkAttachmentDefinition has a `driverType`
        /// but no `subnetId`. For example: `neutron-vif:storage`.
        SUBNET_MAPPING = list("subnet_mapping").controller();
    }
}

pub mod namespace_subnet {
    use crate::config::options::{Opt, list, text};

    section! {
        "namespace_subnet";

        /// The id or name of the router that connects the namespaces' networks. It is required with
        /// `pod_subnets_driver = namespace`.
        POD_ROUTER = text("pod_router").controller();
        /// The id or name of the subnet pool that the namespaces' subnets are taken from. For dual stack, list an IPv4
        /// and an IPv6 pool. The pool's default prefix length sets the size of each subnet.
        SUBNET_POOL = list("pod_subnet_pool").controller();
    }
}

pub mod pod_vif_nested {
    use crate::config::options::{Kind, Opt, list, option};

    section! {
        "pod_vif_nested";

        /// The ids or names of the subnets that the nodes themselves are on. If `connect_nodes` is off, pods that a
        /// NetworkPolicy selects accept traffic from these subnets, so that kubelet's probes work. The controller also
        /// looks for a nested node's port on these subnets. If this is unset, it looks in the pods' project.
        NODE_SUBNETS = list("worker_nodes_subnets").formerly(&["worker_nodes_subnet"]).controller();

        /// How many times in a row the controller tries to change the allowed address pairs of a VM's port, if somebody
        /// else is changing that port too. If every attempt fails, it retries the pod after a pause.
        ATTEMPTS = option("rev_update_attempts", Kind::Number { min: 1, max: 100 }).default("3").controller();
    }
}
