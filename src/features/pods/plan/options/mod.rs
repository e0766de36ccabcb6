//! What a pod chooses by its annotations: what it asks for, whether it may, and what that takes from Neutron.

pub mod borrowed_port;
pub mod explain;
pub mod floating_ip;
pub mod network;
pub mod request;

use std::fmt::Display;
use std::net::IpAddr;

use self::floating_ip::Floating;
use crate::api::Id;
use crate::api::mark::Owner;
use crate::api::neutron::Port;
use crate::api::pod_network::PodNetwork;
use crate::api::pod_options::{BorrowedPort, Choices};
use crate::shared::plan::grants::NotGranted;
use crate::shared::ports::plan::pod_network::holds;

/// Why a pod does not get what it asks for, and so does not start.
#[derive(Clone, Debug, PartialEq, thiserror::Error)]
pub enum Refusal {
    #[error("The annotation {key} cannot be used: {why}.")]
    Invalid { key: String, why: String },
    #[error(transparent)]
    NotGranted(#[from] NotGranted),
    #[error("Port {port} is not free: {why}. The pod waits for it.")]
    PortInUse { port: Id, why: String },
    #[error("The pod has no floating IP: {0}.")]
    NoFloatingIp(String),
}

impl Refusal {
    /// `why` has the cause and the cure.
    pub fn invalid(key: &str, why: impl Display) -> Self {
        Self::Invalid { key: format!("{key:.100}"), why: why.to_string() }
    }

    /// Of the Event.
    pub fn reason(&self) -> &'static str {
        match self {
            Self::Invalid { .. } => "InvalidAnnotation",
            Self::NotGranted(_) => "NotGranted",
            Self::PortInUse { .. } => "PortInUse",
            Self::NoFloatingIp(_) => "FloatingIpUnavailable",
        }
    }
}

/// A request that has been granted and looked up.
#[derive(Clone, Debug)]
pub struct Order {
    pub class: PodNetwork,
    pub extras: Extras,
    pub source: Source,
    pub floating: Option<Floating>,
}

/// What sets a port apart from the others of its class.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Extras {
    pub addresses: Vec<IpAddr>,
    pub qos_policy: Option<Id>,
    pub dns_name: String,
}

/// Where the first interface's port comes from.
#[derive(Clone, Debug)]
pub enum Source {
    /// It comes and goes with the pod.
    Own,
    Lasting,
    Borrowed(Box<(Port, BorrowedPort)>),
}

impl Order {
    #[cfg(test)]
    pub fn plain(class: PodNetwork) -> Self {
        Self { class, extras: Extras::default(), source: Source::Own, floating: None }
    }

    /// Any port of the class will do.
    pub fn suits_a_pool(&self) -> bool {
        matches!(self.source, Source::Own)
            && self.floating.is_none()
            && self.extras == Extras::default()
            && !self.class.chosen.unfiltered
    }

    /// Whether a pod that runs on this port of its own would stay on it.
    pub fn leads_to(&self, port: &Port) -> bool {
        let is_lasting = port.mark().is_some_and(|mark| matches!(mark.owner, Owner::Ordinal(_)));
        let has_place =
            holds(&self.class, port) && self.extras.addresses.iter().all(|it| port.addresses().any(|own| own == *it));
        match &self.source {
            Source::Own => has_place && !is_lasting && port.borrower().is_none(),
            Source::Lasting => has_place && is_lasting,
            Source::Borrowed(lent) => lent.0.id == port.id,
        }
    }

    pub fn choices(&self) -> Choices {
        let Self { class, extras, source, floating } = self;
        let (floating_network, floating_ip) = match floating {
            Some(Floating::New(network)) => (Some(network.clone()), None),
            Some(Floating::Own(ip)) => (None, Some(ip.clone())),
            None => (None, None),
        };
        Choices {
            lasting: matches!(source, Source::Lasting),
            borrowed_port: if let Source::Borrowed(lent) = source { Some(lent.1.clone()) } else { None },
            floating_network,
            floating_ip,
            qos_policy: extras.qos_policy.clone(),
            dns_name: extras.dns_name.clone(),
            ..class.choices()
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::testing::{id, network};

    #[test]
    fn a_pod_that_chooses_nothing_records_nothing_and_suits_a_pool() {
        let plain = Order::plain(network());
        assert_eq!((plain.choices(), plain.suits_a_pool()), (Choices::default(), true));
    }

    #[test]
    fn nothing_that_would_stay_on_a_port_comes_from_a_pool() {
        let changes: [fn(&mut Order); 6] = [
            |it| it.source = Source::Lasting,
            |it| it.floating = Some(Floating::New(id("public"))),
            |it| it.extras.addresses.push([10, 0, 0, 5].into()),
            |it| it.extras.qos_policy = Some(id("gold")),
            |it| it.extras.dns_name = "web".into(),
            |it| it.class.chosen.unfiltered = true,
        ];
        for change in changes {
            let mut order = Order::plain(network());
            change(&mut order);
            assert!(!order.suits_a_pool(), "{order:?}");
        }
    }

    #[test]
    fn an_order_for_another_place_or_kind_of_port_would_cut_a_running_pod_off() {
        let marked = |owner| Port { description: format!("kuryr cluster=c {owner}"), ..crate::testing::port("p") };
        let own = marked("pod=u");
        let lasting = marked("ordinal=a/b-0");
        let plain = Order::plain(network());
        let keeping = Order { source: Source::Lasting, ..plain.clone() };
        assert!(plain.leads_to(&own) && keeping.leads_to(&lasting));
        assert!(!plain.leads_to(&lasting) && !keeping.leads_to(&own));
        let mut moved = plain.clone();
        let mut renumbered = plain;
        (moved.class.subnets[0].id, renumbered.extras.addresses) = (id("other"), vec![[10, 244, 0, 6].into()]);
        assert!(!moved.leads_to(&own) && !renumbered.leads_to(&own));
    }
}
