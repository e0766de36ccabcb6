//! The ways in which one cloud differs from another.

/// Neutron's mechanism driver.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Backend {
    /// ML2/OVN.
    Ovn,
    /// ML2/OVS.
    Ovs,
}

/// How Neutron tells a host to plug the ports that are bound to it.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Plugging {
    /// Directly into `br-int`.
    Native,
    /// Through a Linux bridge, as with the iptables firewall of ML2/OVS.
    Hybrid,
    /// Through a vhost-user socket, as with DPDK.
    VhostUser,
}

/// The version of Neutron, such as `Release(26, 0, 3)`.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct Release(pub u8, pub u8, pub u8);

/// The release of Octavia and of its OVN provider, as the lab's `LAB_RELEASE` names them.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum OctaviaRelease {
    /// Zed. Its provider ignores a load balancer's second address.
    Oldest,
    /// Its provider adds the members of a batch one by one, as the oldest does.
    Default,
    /// Its provider adds the members of a batch together.
    Newest,
}

/// What a new cloud runs. The default is the usual lab: ML2/OVN, Octavia with the OVN provider, and no Barbican.
#[derive(Clone, Debug)]
pub struct Options {
    pub backend: Backend,
    pub neutron: Release,
    /// Octavia's providers, of `ovn`, `amphora` and `octavia`. The first is the default. With none, the catalog has no
    /// Octavia.
    pub providers: Vec<&'static str>,
    /// What differs between the releases of Octavia follows this.
    pub octavia_release: OctaviaRelease,
    /// Whether the catalog has Barbican.
    pub barbican: bool,
    /// Neutron's option `max_allowed_address_pair`.
    pub max_allowed_address_pairs: usize,
}

impl Default for Options {
    fn default() -> Self {
        Self {
            backend: Backend::Ovn,
            neutron: Release(26, 0, 3),
            providers: vec!["ovn"],
            octavia_release: OctaviaRelease::Default,
            barbican: false,
            max_allowed_address_pairs: 10,
        }
    }
}

impl Options {
    /// The usual lab with another release of Octavia.
    pub fn with_octavia(octavia_release: OctaviaRelease) -> Self {
        Self { octavia_release, ..Self::default() }
    }

    /// The lab in which Ingresses work: ML2/OVS, Octavia with Amphora, and Barbican.
    pub fn amphora() -> Self {
        Self { backend: Backend::Ovs, providers: vec!["amphora", "octavia"], barbican: true, ..Self::default() }
    }
}
