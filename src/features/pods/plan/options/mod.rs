//! The options that a pod sets by annotation, as `docs/pod-options.md` describes them.
//!
//! [`request`] parses the annotations. The controller looks up what they name, validates it with [`network`],
//! [`borrowed_port`] and [`floating_ip`], and arrives at [`ResolvedOptions`].

pub mod borrowed_port;
pub mod explain;
pub mod floating_ip;
pub mod network;
pub mod request;

use std::fmt::Display;
use std::net::IpAddr;

use self::floating_ip::FloatingIpSource;
use crate::api::Id;
use crate::api::mark::Owner;
use crate::api::neutron::Port;
use crate::api::pod_network::PodNetwork;
use crate::api::pod_options::{BorrowedPort, PodOptionsStatus};
use crate::shared::plan::grants::NotGranted;
use crate::shared::ports::plan::pod_network::is_on_all_subnets;

/// Why a pod cannot get what it asks for. The pod does not start until the cause is removed.
#[derive(Clone, Debug, PartialEq, thiserror::Error)]
pub enum OptionError {
    #[error("The annotation {key} cannot be used: {why}.")]
    Invalid { key: String, why: String },
    #[error(transparent)]
    NotGranted(#[from] NotGranted),
    #[error("Port {port} is not free: {why}. The pod waits for it.")]
    PortInUse { port: Id, why: String },
    #[error("The pod has no floating IP: {0}.")]
    NoFloatingIp(String),
}

impl OptionError {
    /// `why` gives both the cause and the remedy.
    pub fn invalid(key: &str, why: impl Display) -> Self {
        Self::Invalid { key: format!("{key:.100}"), why: why.to_string() }
    }

    /// Returns the reason of the Event that the pod gets.
    pub fn reason(&self) -> &'static str {
        match self {
            Self::Invalid { .. } => "InvalidAnnotation",
            Self::NotGranted(_) => "NotGranted",
            Self::PortInUse { .. } => "PortInUse",
            Self::NoFloatingIp(_) => "FloatingIpUnavailable",
        }
    }
}

/// A pod's options after their grants have been checked and their names looked up in Neutron.
#[derive(Clone, Debug)]
pub struct ResolvedOptions {
    pub class: PodNetwork,
    pub attributes: PortAttributes,
    pub source: PortSource,
    pub floating: Option<FloatingIpSource>,
}

/// The attributes in which a port differs from the other ports of its class.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct PortAttributes {
    pub addresses: Vec<IpAddr>,
    pub qos_policy: Option<Id>,
    pub dns_name: String,
}

/// Where the first interface's port comes from.
#[derive(Clone, Debug)]
pub enum PortSource {
    /// The port is created or claimed for this pod, and released when the pod ends.
    Own,
    /// The port belongs to a StatefulSet's ordinal, and passes from one pod to the next.
    Lasting,
    /// The port belongs to the user. This holds the port as it is now, and its original state.
    Borrowed(Box<(Port, BorrowedPort)>),
}

impl ResolvedOptions {
    #[cfg(test)]
    pub fn plain(class: PodNetwork) -> Self {
        Self { class, attributes: PortAttributes::default(), source: PortSource::Own, floating: None }
    }

    /// Returns whether any port of the class will do, so that the pod can take one from a pool.
    pub fn can_use_pool(&self) -> bool {
        matches!(self.source, PortSource::Own)
            && self.floating.is_none()
            && self.attributes == PortAttributes::default()
            && !self.class.chosen.unfiltered
    }

    /// Returns whether a pod that runs on this port would keep it under these options.
    pub fn matches(&self, port: &Port) -> bool {
        let is_lasting = port.mark().is_some_and(|mark| matches!(mark.owner, Owner::Ordinal(_)));
        let has_addressing = is_on_all_subnets(&self.class, port)
            && self.attributes.addresses.iter().all(|it| port.addresses().any(|own| own == *it));
        match &self.source {
            PortSource::Own => has_addressing && !is_lasting && port.borrower().is_none(),
            PortSource::Lasting => has_addressing && is_lasting,
            PortSource::Borrowed(borrowed) => borrowed.0.id == port.id,
        }
    }

    /// Returns the form in which the KuryrPort stores these options.
    pub fn to_status(&self) -> PodOptionsStatus {
        let Self { class, attributes, source, floating } = self;
        let (floating_network, floating_ip) = match floating {
            Some(FloatingIpSource::New(network)) => (Some(network.clone()), None),
            Some(FloatingIpSource::Existing(ip)) => (None, Some(ip.clone())),
            None => (None, None),
        };
        PodOptionsStatus {
            lasting: matches!(source, PortSource::Lasting),
            borrowed_port: if let PortSource::Borrowed(borrowed) = source { Some(borrowed.1.clone()) } else { None },
            floating_network,
            floating_ip,
            qos_policy: attributes.qos_policy.clone(),
            dns_name: attributes.dns_name.clone(),
            ..class.pod_options()
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::testing::{id, network};

    #[test]
    fn a_pod_without_options_stores_none_and_can_use_a_pool() {
        let plain = ResolvedOptions::plain(network());
        assert_eq!((plain.to_status(), plain.can_use_pool()), (PodOptionsStatus::default(), true));
    }

    #[test]
    fn options_that_would_stay_on_a_port_rule_out_a_pool() {
        let changes: [fn(&mut ResolvedOptions); 6] = [
            |it| it.source = PortSource::Lasting,
            |it| it.floating = Some(FloatingIpSource::New(id("public"))),
            |it| it.attributes.addresses.push([10, 0, 0, 5].into()),
            |it| it.attributes.qos_policy = Some(id("gold")),
            |it| it.attributes.dns_name = "web".into(),
            |it| it.class.chosen.unfiltered = true,
        ];
        for change in changes {
            let mut resolved = ResolvedOptions::plain(network());
            change(&mut resolved);
            assert!(!resolved.can_use_pool(), "{resolved:?}");
        }
    }

    #[test]
    fn options_for_another_subnet_address_or_kind_of_port_do_not_match() {
        let marked = |owner| Port { description: format!("kuryr cluster=c {owner}"), ..crate::testing::port("p") };
        let own = marked("pod=u");
        let lasting = marked("ordinal=a/b-0");
        let plain = ResolvedOptions::plain(network());
        let keeping = ResolvedOptions { source: PortSource::Lasting, ..plain.clone() };
        assert!(plain.matches(&own) && keeping.matches(&lasting));
        assert!(!plain.matches(&lasting) && !keeping.matches(&own));
        let mut moved = plain.clone();
        let mut renumbered = plain;
        let mut subnets = moved.class.subnets.to_vec();
        subnets[0].id = id("other");
        (moved.class.subnets, renumbered.attributes.addresses) = (subnets.into(), vec![[10, 244, 0, 6].into()]);
        assert!(!moved.matches(&own) && !renumbered.matches(&own));
    }
}
