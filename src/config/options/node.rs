//! The sections that concern one machine: the node daemon, its Open vSwitch, and the TCP ports for health checks and
//! metrics.

use super::{Kind, Opt, option};

const fn port(name: &'static str, default: &'static str) -> Opt {
    option(name, Kind::Number { min: 0, max: 65_535 }).default(default)
}

pub mod cni_daemon {
    use crate::config::options::{Kind, Opt, ignored, option, path, seconds, switch, text};

    section! {
        "cni_daemon";

        /// The name of this node in Kubernetes. If this is unset, `$KUBERNETES_NODE_NAME` is used, or else the name in
        /// kubelet's certificate if the node joins with that, or else the host name.
        NODE_NAME = text("node_name").daemon();
        /// The path of the daemon's own kubeconfig, for a machine on which the daemon shares this file with a
        /// controller. The daemon uses it instead of the credentials in `[kubernetes]`.
        KUBECONFIG = path("kubeconfig").daemon().reloadable();
        /// The path of kubelet's kubeconfig, with which the daemon gets credentials of its own. It is used if you set
        /// it, or if this file gives the daemon neither credentials nor the API server's address.
        KUBELET_KUBECONFIG = path("kubelet_kubeconfig").default("/etc/kubernetes/kubelet.conf").daemon().reloadable();
        /// The name of this node in Neutron, as `openstack network agent list` shows it. If this is unset, the daemon
        /// detects the name.
        NEUTRON_HOST = text("neutron_host").daemon();
        /// How many seconds a starting pod waits for its port. After that, the attempt fails and kubelet tries again.
        PORT_TIMEOUT = seconds("vif_annotation_timeout", "60").daemon();
        /// The directory in which the daemon writes its CNI configuration. If the value is empty, it writes none.
        CNI_CONF_DIR = path("cni_conf_dir").default("/etc/cni/net.d").daemon();
        /// The directory in which the daemon keeps the socket for `kuryr-cni` and its list of attached pods.
        RUN_DIR = path("run_dir").default("/run/kuryr").daemon();
        /// How many backends the node's Service table may hold. An endpoint counts once for each port and address of
        /// its Service, and takes about 150 bytes. If there are more, the largest Services are left out.
        MAX_BACKENDS = option("max_service_backends", Kind::Number { min: 1, max: 10_000_000 }).default("500000").daemon();
        /// Turn this on if the daemon runs in a container that has the host's `/proc` mounted at `netns_proc_dir`.
        DOCKER_MODE = switch("docker_mode", false).daemon();
        /// The directory at which the host's `/proc` is mounted. It is used only if `docker_mode` is on.
        NETNS_PROC_DIR = path("netns_proc_dir").daemon();
        /// Also serve the Python Kuryr's `kuryr-cni` plugin, over HTTP on `bind_address`. Any root process in the
        /// node's network namespace can call that address, so turn this off once the node has the new plugin.
        SERVE_OLD_SHIM = switch("serve_old_shim", false).daemon();
        /// The address that the Python Kuryr's plugin calls. It is used only if `serve_old_shim` is on, and must be a
        /// loopback address.
        BIND_ADDRESS = text("bind_address").default("127.0.0.1:5036").daemon();

        unused: [
            ignored("worker_num").default("30"),
            ignored("pyroute2_timeout").default("10"),
            ignored("cni_failures_count").default("3"),
            ignored("daemon_enabled"),
        ]
    }
}

pub mod os_vif_ovs {
    use crate::config::options::{Effect, Opt, ignored, ignored_with_warning, list};

    section! {
        "os_vif_ovs";

        /// The address of the node's Open vSwitch database, as `unix:PATH` or `tcp:IP:PORT`. If you list several, they
        /// are tried in order.
        OVSDB_CONNECTION =
            list("ovsdb_connection").default("unix:/run/openvswitch/db.sock,tcp:127.0.0.1:6640").daemon();

        unused: [
            ignored_with_warning("isolate_vif", Effect::IgnoredWithWarning("ports are plugged without a VLAN tag")).default("false").daemon(),
            ignored_with_warning("per_port_bridge", Effect::IgnoredWithWarning("ports are plugged straight into the bridge"))
                .default("false")
                .daemon(),
            ignored("ovsdb_interface").default("native"),
            ignored("ovs_vsctl_timeout").default("120"),
            ignored("network_device_mtu").default("1500"),
            ignored("default_qos_type"),
        ]
    }
}

pub mod binding {
    use crate::config::options::{Opt, ignored, text};

    section! {
        "binding";
        /// The VM's interface that pods share, on a nested node. If this is unset, the daemon uses the interface that
        /// has the MAC address of the VM's port.
        LINK = text("link_iface").daemon();
        unused: [
            ignored("default_driver").formerly(&["driver"]),
            ignored("veth_dst_prefix"),
            ignored("enabled_drivers"),
        ]
    }
}

pub mod vhostuser {
    use crate::config::options::{Opt, path};

    section! {
        "vhostuser";
        /// The directory that pods with vhost-user ports mount. It holds their sockets, and a file that describes each
        /// socket.
        MOUNT_POINT = path("mount_point").default("/var/cni/vhostuser").daemon();
        /// The directory in which Open vSwitch creates the vhost-user sockets that it serves.
        SWITCH_PATH = path("ovs_vhu_path").default("/var/run/openvswitch/").daemon();
    }
}

pub mod health_server {
    use super::{Opt, port};

    section! {
        "health_server";

        /// The TCP port on which the controller serves `/ready` and `/alive`.
        PORT = port("port", "8082").controller();
    }
}

pub mod cni_health_server {
    use super::port;
    use crate::config::options::{Effect, Opt, ignored, ignored_with_warning};

    section! {
        "cni_health_server";

        /// The TCP port on which the daemon serves `/ready` and `/alive`.
        PORT = port("port", "8090").daemon();

        unused: [
            ignored_with_warning("max_memory_usage", Effect::IgnoredWithWarning("memory is limited by MemoryMax= in the systemd unit"))
                .default("-1")
                .daemon(),
            ignored("cg_path"),
        ]
    }
}

pub mod prometheus_exporter {
    use super::{Opt, port};

    section! {
        "prometheus_exporter";

        /// The TCP port on which the controller serves `/metrics`. With 0, it serves no metrics.
        CONTROLLER_PORT = port("controller_exporter_port", "9654").controller();
        /// The TCP port on which the daemon serves `/metrics`. With 0, it serves no metrics.
        DAEMON_PORT = port("cni_exporter_port", "9655").daemon();
    }
}
