//! The services, and the kinds of resource that each of them stores.

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Service {
    Keystone,
    Neutron,
    Octavia,
    Barbican,
}

impl Service {
    pub const ALL: [Self; 4] = [Self::Keystone, Self::Neutron, Self::Octavia, Self::Barbican];

    /// Its type in the catalog, which is also the first segment of its paths.
    pub fn catalog_type(self) -> &'static str {
        match self {
            Self::Keystone => "identity",
            Self::Neutron => "network",
            Self::Octavia => "load-balancer",
            Self::Barbican => "key-manager",
        }
    }

    /// The segments between the catalog's URL and a collection.
    pub fn root(self) -> &'static [&'static str] {
        match self {
            Self::Keystone => &["v3"],
            Self::Neutron => &["v2.0"],
            Self::Octavia => &["v2", "lbaas"],
            Self::Barbican => &["v1"],
        }
    }
}

macro_rules! kinds {
    ($($kind:ident: $service:ident, $collection:literal, $singular:literal, $noun:literal;)*) => {
        #[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
        pub enum Kind {
            $($kind),*
        }

        impl Kind {
            pub const ALL: &[Self] = &[$(Self::$kind),*];

            pub fn service(self) -> Service {
                match self {
                    $(Self::$kind => Service::$service),*
                }
            }

            /// Its segment in a URL.
            pub fn collection(self) -> &'static str {
                match self {
                    $(Self::$kind => $collection),*
                }
            }

            /// The key under which a request or a reply holds one of them.
            pub fn singular(self) -> &'static str {
                match self {
                    $(Self::$kind => $singular),*
                }
            }

            /// What its service calls it in an error message.
            pub fn noun(self) -> &'static str {
                match self {
                    $(Self::$kind => $noun),*
                }
            }
        }
    };
}

kinds! {
    Project: Keystone, "projects", "project", "project";
    User: Keystone, "users", "user", "user";
    Role: Keystone, "roles", "role", "role";
    CatalogService: Keystone, "services", "service", "service";
    Endpoint: Keystone, "endpoints", "endpoint", "endpoint";
    ApplicationCredential: Keystone, "application_credentials", "application_credential", "Application Credential";
    Network: Neutron, "networks", "network", "Network";
    Subnet: Neutron, "subnets", "subnet", "Subnet";
    SubnetPool: Neutron, "subnetpools", "subnetpool", "Subnet pool";
    AddressScope: Neutron, "address-scopes", "address_scope", "Address scope";
    Port: Neutron, "ports", "port", "Port";
    IpAllocation: Neutron, "ip-allocations", "ip_allocation", "IP allocation";
    Router: Neutron, "routers", "router", "Router";
    SecurityGroup: Neutron, "security-groups", "security_group", "Security group";
    SecurityGroupRule: Neutron, "security-group-rules", "security_group_rule", "Security group rule";
    FloatingIp: Neutron, "floatingips", "floatingip", "Floating IP";
    Trunk: Neutron, "trunks", "trunk", "Trunk";
    QosPolicy: Neutron, "policies", "policy", "QoS policy";
    QosRule: Neutron, "bandwidth_limit_rules", "bandwidth_limit_rule", "QoS rule";
    Agent: Neutron, "agents", "agent", "Agent";
    LoadBalancer: Octavia, "loadbalancers", "loadbalancer", "Load Balancer";
    Listener: Octavia, "listeners", "listener", "Listener";
    Pool: Octavia, "pools", "pool", "Pool";
    Member: Octavia, "members", "member", "Member";
    HealthMonitor: Octavia, "healthmonitors", "healthmonitor", "Health Monitor";
    L7Policy: Octavia, "l7policies", "l7policy", "L7 Policy";
    L7Rule: Octavia, "rules", "rule", "L7 Rule";
    Secret: Barbican, "secrets", "secret", "Secret";
}

impl Kind {
    pub fn of(collection: &str) -> Option<Self> {
        Self::ALL.iter().copied().find(|kind| kind.collection() == collection)
    }

    /// The key under which a reply lists them.
    pub fn plural(self) -> String {
        self.collection().replace('-', "_")
    }
}
