//! `[kubernetes]`: the API server, and the handlers and drivers of the controller.

use super::{Effect, Kind, Opt, list, missed, moot, option, path, seconds, switch, text};

const PROJECT_DRIVERS: &[&str] = &["default", "annotation"];

const fn driver(name: &'static str, supported: &'static [&'static str], unsupported: &'static [&'static str]) -> Opt {
    option(name, Kind::Choice { supported, unsupported }).default(supported[0]).controller()
}

section! {
    "kubernetes";

    /// The URL of the Kubernetes API server. If empty, the in-cluster address. If unset, `$K8S_API`, or else
    /// `https://localhost:6443` provided that there is a token or a client certificate.
    API_ROOT = option("api_root", Kind::Url).essential("https://192.0.2.10:6443").reloadable();
    /// A kubeconfig file. It replaces `api_root`, `token_file` and the `ssl_` options.
    KUBECONFIG = path("kubeconfig").reloadable();
    /// A file that holds a bearer token. The default file is used only if it exists. Leave the value empty to send
    /// no token.
    TOKEN_FILE = path("token_file").default("/var/run/secrets/kubernetes.io/serviceaccount/token").reloadable();
    /// A client certificate in PEM format, used if there is no token.
    CLIENT_CERTIFICATE = path("ssl_client_crt_file").reloadable();
    /// The key of the client certificate, if it has a file of its own.
    CLIENT_KEY = path("ssl_client_key_file").reloadable();
    /// The CA that signed the API server's certificate. The default file is used only if it exists.
    CA_FILE = path("ssl_ca_crt_file").default("/var/run/secrets/kubernetes.io/serviceaccount/ca.crt").reloadable();
    /// Verify the API server's certificate, against `ssl_ca_crt_file` or else the system's CAs.
    VERIFY_SERVER = switch("ssl_verify_server_crt", true).reloadable();
    /// Seconds to wait for a connection to the API server.
    CONNECT_TIMEOUT = seconds("watch_connection_timeout", "30");
    /// Seconds that one request to the API server may last.
    READ_TIMEOUT = seconds("watch_read_timeout", "60");
    /// Report trouble as Kubernetes Events.
    USE_EVENTS = switch("use_events", true);
    /// Marks the OpenStack resources of this cluster: up to 64 letters, digits, `.`, `_` and `-`. If unset, the UID
    /// of the `kube-system` namespace. Set it in a cluster that was cloned from another.
    CLUSTER_ID = text("cluster_id").controller();
    /// With `active-active`, up to four controllers share the work. With `standby`, `true` or `false`, one leads and
    /// the others stand by.
    CONTROLLER_HA = text("controller_ha").default("standby").controller();
    /// Name each port after its pod.
    PORT_DEBUG = switch("port_debug", false).controller();
    /// What the controller looks after. It must include `vif`, which stands for pods. With `service`, Services get
    /// load balancers. With `policy`, and `pod_security_groups_driver = policy`, NetworkPolicies are enforced. With
    /// `ingress`, the Ingresses of our IngressClasses are served.
    ENABLED_HANDLERS = list("enabled_handlers").default("vif,service,policy,ingress").controller();
    /// The Octavia provider of Services. `default` means the one that the cluster's load balancers have already. In a
    /// new cluster it means `amphora` where the cloud has it, and else `ovn`.
    PROVIDER = text("endpoints_driver_octavia_provider").default("default").controller();
    /// Give each node a port of its own on the pod network. kubelet's probes, NodePorts, `hostPort`, host-network
    /// backends and kube-proxy need it. If unset, it is off where namespaces have their own networks and there is no
    /// `pod_subnet` for those ports.
    CONNECT_NODES = switch("connect_nodes", true).controller();
    /// On a connected node where kube-proxy runs, send the pods' traffic for cluster IPs through it, which hides the
    /// calling pod from NetworkPolicies. If unset, that is done only where Octavia does not serve Services.
    USE_KUBE_PROXY = option("use_kube_proxy", Kind::Switch).controller();
    /// How a pod is attached: to its node's Open vSwitch or, where the node is a VM, to that VM's port.
    POD_VIF_DRIVER = driver("pod_vif_driver", &["neutron-vif", "nested-vlan", "nested-macvlan"], &[]);
    /// With `neutron` or `nested`, pods start on warm ports from a pool on their node; see `[vif_pool]`. With `noop`,
    /// each pod waits for Neutron to make its port. With `multi_pool`, the label `pod_vif` on a Node overrides
    /// `pod_vif_driver`, and `vif_pool_mapping` says which drivers have pools.
    VIF_POOL_DRIVER = driver("vif_pool_driver", &["neutron", "nested", "noop", "multi_pool"], &[]);
    /// With `npwg_multiple_interfaces`, a pod gets the further networks that `k8s.v1.cni.cncf.io/networks` on it
    /// names. Use `noop` where Multus does that.
    MULTI_VIF_DRIVERS = list("multi_vif_drivers").default("npwg_multiple_interfaces").controller();
    /// A further interface whose pod gives it no name has this one, and its number in the list.
    INTERFACE_PREFIX = text("additional_ifname_prefix").default("eth").controller();
    /// With `namespace`, each namespace gets a network of its own; see `[namespace_subnet]`.
    POD_SUBNETS_DRIVER = driver("pod_subnets_driver", &["default", "namespace"], &[]);
    /// With `policy`, a pod that a NetworkPolicy selects gets that policy's groups in place of `pod_security_groups`.
    POD_GROUPS_DRIVER = driver("pod_security_groups_driver", &["policy", "default"], &["namespace"]);
    /// Both values have the same effect: a Service obeys the policies of its pods.
    SERVICE_GROUPS_DRIVER = driver("service_security_groups_driver", &["default", "policy"], &["namespace"]);
    /// With `annotation`, a pod's port is in the project that `openstack.org/kuryr-project` on its namespace names.
    POD_PROJECT_DRIVER = driver("pod_project_driver", PROJECT_DRIVERS, &[]);
    /// The same for a Service's load balancer and floating IP.
    SERVICE_PROJECT_DRIVER = driver("service_project_driver", PROJECT_DRIVERS, &[]);
    /// The same for a namespace's own network.
    NAMESPACE_PROJECT_DRIVER = driver("namespace_project_driver", PROJECT_DRIVERS, &[]);
    /// The same for a NetworkPolicy's security group.
    POLICY_PROJECT_DRIVER = driver("network_policy_project_driver", PROJECT_DRIVERS, &[]);
    /// The ids of the projects that a namespace may name, beside Kuryr's own. With `*`, any.
    ALLOWED_PROJECTS = list("allowed_projects").controller();

    unused: [
        missed("enable_manager", Effect::Missed("kuryrctl pool replaces the pool manager")).default("false"),
        missed("nodes_subnets_driver", Effect::Missed("a VM's port is found by its Node's address"))
            .default("config"),

        moot("controller_ha_elector_port").default("16401"),
        moot("watch_retry_timeout").default("60"),
        moot("watch_reconcile_period").default("120"),
        moot("service_subnets_driver").default("default"),
        moot("network_policy_driver").default("default"),
        moot("endpoints_lbaas_driver").default("lbaasv2"),
        moot("service_public_ip_driver").default("neutron_floating_ip"),
    ]
}
