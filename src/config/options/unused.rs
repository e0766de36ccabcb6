//! Sections of the Python Kuryr in which no option has an effect.

pub mod namespace_sg {
    use crate::config::options::{Effect, Opt, ignored_with_warning};

    const NO_ISOLATION: Effect = Effect::IgnoredWithWarning("NetworkPolicies have taken its place");

    section! {
        "namespace_sg";
        unused: [ignored_with_warning("sg_allow_from_default", NO_ISOLATION), ignored_with_warning("sg_allow_from_namespaces", NO_ISOLATION),]
    }
}

pub mod nested_dpdk {
    use crate::config::options::{Opt, ignored};

    section! {
        "nested_dpdk";
        unused: [ignored("dpdk_driver"), ignored("pci_mount_point"),]
    }
}

pub mod pool_manager {
    use crate::config::options::{Opt, ignored};

    section! {
        "pool_manager";
        unused: [ignored("sock_file").default("/run/kuryr/kuryr_manage.sock"),]
    }
}
