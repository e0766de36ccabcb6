//! `[kubernetes]`: the API server, and the handlers and drivers of the controller.

use super::{Effect, Kind, Opt, ignored, ignored_with_warning, list, option, path, seconds, switch, text};

const PROJECT_DRIVERS: &[&str] = &["default", "annotation"];

const fn driver(name: &'static str, supported: &'static [&'static str], unsupported: &'static [&'static str]) -> Opt {
    option(name, Kind::Choice { supported, unsupported }).default(supported[0]).controller()
}

section! {
    "kubernetes";

    /// The URL of the Kubernetes API server. If the value is empty, the in-cluster address is used. If the option is
    /// unset, `$K8S_API` is used. If that is unset too, and there is a token or a client certificate,
    /// `https://localhost:6443` is used.
    API_ROOT = option("api_root", Kind::Url).essential("https://192.0.2.10:6443").reloadable();
    /// The path of a kubeconfig file. It is used instead of `api_root`, `token_file` and the `ssl_` options.
    KUBECONFIG = path("kubeconfig").reloadable();
    /// The file that holds the bearer token. The default file is used only if it exists. Leave the value empty to send
    /// no token.
    TOKEN_FILE = path("token_file").default("/var/run/secrets/kubernetes.io/serviceaccount/token").reloadable();
    /// The file that holds the client certificate, in PEM format. It is used only if there is no token.
    CLIENT_CERTIFICATE = path("ssl_client_crt_file").reloadable();
    /// The file that holds the client certificate's key. Leave this unset if the key is in the certificate's file.
    CLIENT_KEY = path("ssl_client_key_file").reloadable();
    /// The file that holds the certificate of the CA that signed the API server's certificate. The default file is used
    /// only if it exists.
    CA_FILE = path("ssl_ca_crt_file").default("/var/run/secrets/kubernetes.io/serviceaccount/ca.crt").reloadable();
    /// Verify the API server's certificate. It is checked against `ssl_ca_crt_file`, or against the system's CAs if
    /// there is no such file.
    VERIFY_SERVER = switch("ssl_verify_server_crt", true).reloadable();
    /// How many seconds to wait for a connection to the API server.
    CONNECT_TIMEOUT = seconds("watch_connection_timeout", "30");
    /// How many seconds one request to the API server may take.
    READ_TIMEOUT = seconds("watch_read_timeout", "60");
    /// Report problems as Kubernetes Events.
    USE_EVENTS = switch("use_events", true);
    /// The id that marks this cluster's resources in OpenStack. It may have up to 64 letters, digits, dots, underscores
    /// and hyphens. If this is unset, the UID of the `kube-system` namespace is used. Set it in a cluster that was
    /// cloned from another.
    CLUSTER_ID = text("cluster_id").controller();
    /// How several controllers work together. With `standby`, one controller leads and the others stand by. With
    /// `active-active`, up to four controllers share the work. The values `true` and `false` both mean `standby`.
    CONTROLLER_HA = text("controller_ha").default("standby").controller();
    /// Name each port after its pod.
    PORT_DEBUG = switch("port_debug", false).controller();
    /// The kinds of objects that the controller handles. The list must include `vif`, which gives pods their ports.
    /// `service` gives Services load balancers. `policy` enforces NetworkPolicies, and also needs
    /// `pod_security_groups_driver = policy`. `ingress` serves the Ingresses of Kuryr's IngressClasses.
    ENABLED_HANDLERS = list("enabled_handlers").default("vif,service,policy,ingress").controller();
    /// The Octavia provider for Services. With `default`, the controller keeps the provider that the cluster's load
    /// balancers already have. In a new cluster, it chooses `amphora` if the cloud has it, and otherwise `ovn`.
    PROVIDER = text("endpoints_driver_octavia_provider").default("default").controller();
    /// Give each node its own port on the pod network. kubelet's probes, NodePorts, `hostPort`, host-network backends
    /// and kube-proxy all need that port. The default changes to false if namespaces have their own networks and
    /// `pod_subnet` is unset, because there is then no subnet for the nodes' ports.
    CONNECT_NODES = switch("connect_nodes", true).controller();
    /// Let each node serve cluster IPs to its own pods and processes, with BPF socket hooks. Pods also need the hooks to
    /// reach the nodes' addresses. Without them, every call to a cluster IP goes to a load balancer or to kube-proxy.
    SOCKET_HOOKS = switch("socket_hooks", true).controller();
    /// Further ports that pods may call on every node's address, such as `9100, 53/udp`. kubelet's port, NodePorts,
    /// `hostPort`s and the ports that host-network pods declare are always open to pods.
    HOST_PORTS = list("extra_host_ports").controller();
    /// Send the pods' traffic for cluster IPs through kube-proxy, on each node that runs kube-proxy and has its own
    /// port. NetworkPolicies then cannot see which pod the traffic came from. If this is unset, kube-proxy is used only
    /// for calls that neither the socket hooks nor Octavia serve.
    USE_KUBE_PROXY = option("use_kube_proxy", Kind::Switch).controller();
    /// How pods are attached. `neutron-vif` attaches them to their node's Open vSwitch. The nested drivers are for a
    /// node that is a VM, and attach pods to that VM's port.
    POD_VIF_DRIVER = driver("pod_vif_driver", &["neutron-vif", "nested-vlan", "nested-macvlan"], &[]);
    /// Whether pods start on warm ports. With `neutron` or `nested`, each pod takes a port from a pool on its node; see
    /// `[vif_pool]`. With `noop`, each pod waits for Neutron to create its port. With `multi_pool`, the label `pod_vif`
    /// on a Node overrides `pod_vif_driver`, and `vif_pool_mapping` says which drivers have pools.
    VIF_POOL_DRIVER = driver("vif_pool_driver", &["neutron", "nested", "noop", "multi_pool"], &[]);
    /// With `npwg_multiple_interfaces`, a pod gets the further networks that its annotation
    /// `k8s.v1.cni.cncf.io/networks` names. Set this to `noop` if Multus attaches those networks.
    MULTI_VIF_DRIVERS = list("multi_vif_drivers").default("npwg_multiple_interfaces").controller();
    /// The prefix for the name of a further interface that the pod does not name itself. The interface's number in the
    /// pod's list of networks is appended to it.
    INTERFACE_PREFIX = text("additional_ifname_prefix").default("eth").controller();
    /// With `namespace`, each namespace gets its own network; see `[namespace_subnet]`.
    POD_SUBNETS_DRIVER = driver("pod_subnets_driver", &["default", "namespace"], &[]);
    /// With `policy`, a pod that a NetworkPolicy selects gets that policy's security groups instead of
    /// `pod_security_groups`.
    POD_GROUPS_DRIVER = driver("pod_security_groups_driver", &["policy", "default"], &["namespace"]);
    /// Both values have the same effect: traffic through a Service obeys the NetworkPolicies of the Service's pods.
    SERVICE_GROUPS_DRIVER = driver("service_security_groups_driver", &["default", "policy"], &["namespace"]);
    /// With `annotation`, a pod's port is created in the project that the annotation `openstack.org/kuryr-project` on
    /// its namespace names.
    POD_PROJECT_DRIVER = driver("pod_project_driver", PROJECT_DRIVERS, &[]);
    /// With `annotation`, a Service's load balancer and floating IP are created in the project that the annotation
    /// `openstack.org/kuryr-project` on its namespace names.
    SERVICE_PROJECT_DRIVER = driver("service_project_driver", PROJECT_DRIVERS, &[]);
    /// With `annotation`, a namespace's own network is created in the project that its annotation
    /// `openstack.org/kuryr-project` names.
    NAMESPACE_PROJECT_DRIVER = driver("namespace_project_driver", PROJECT_DRIVERS, &[]);
    /// With `annotation`, a NetworkPolicy's security group is created in the project that the annotation
    /// `openstack.org/kuryr-project` on its namespace names.
    POLICY_PROJECT_DRIVER = driver("network_policy_project_driver", PROJECT_DRIVERS, &[]);
    /// The ids of the projects that a namespace's annotation may name, in addition to Kuryr's own project. With `*`, it
    /// may name any project.
    ALLOWED_PROJECTS = list("allowed_projects").controller();

    unused: [
        ignored_with_warning("enable_manager", Effect::IgnoredWithWarning("kuryrctl pool replaces the pool manager")).default("false"),
        ignored_with_warning("nodes_subnets_driver", Effect::IgnoredWithWarning("a VM's port is found by its Node's address"))
            .default("config"),

        ignored("controller_ha_elector_port").default("16401"),
        ignored("watch_retry_timeout").default("60"),
        ignored("watch_reconcile_period").default("120"),
        ignored("service_subnets_driver").default("default"),
        ignored("network_policy_driver").default("default"),
        ignored("endpoints_lbaas_driver").default("lbaasv2"),
        ignored("service_public_ip_driver").default("neutron_floating_ip"),
    ]
}
