//! The errors that can keep a pod from getting its ports, and the reasons and messages of their Events.

use crate::api::Id;
use crate::api::event::{PORT_LOST, PORT_NOT_ACTIVE};
use crate::clients::openstack;
use crate::features::pods::plan::further_networks::InvalidNetworks;
use crate::features::pods::plan::options::OptionError;
use crate::framework::error::{Cause, ReconcileError};
use crate::shared::plan::grants::NotGranted;
use crate::shared::ports::controller::error::{PORT_BINDING_FAILED, PortCause, PortError};

pub type PodError = ReconcileError<PodCause>;

#[derive(Debug, thiserror::Error)]
pub enum PodCause {
    #[error(transparent)]
    Port(PortCause),
    #[error(transparent)]
    Networks(InvalidNetworks),
    #[error(transparent)]
    Options(OptionError),
    #[error(
        "Node {node} has not let port {port} go, so no other pod gets it yet. Start kuryr-daemon there. If the node is \
         dead, power it off and run `kubectl taint node {node} node.kubernetes.io/out-of-service:NoExecute`."
    )]
    NotReleased { port: Id, node: String },
    #[error(
        "The pod is to be on network {wanted}, but nested-macvlan can only use {has}, that of the VM's port {parent}. \
         Name a subnet of that network, or use nested-vlan."
    )]
    OtherNetwork { wanted: Id, parent: Id, has: Id },
    #[error("Neutron has made a port with other groups or addresses than were asked for. It is replaced.")]
    NotAsAsked,
    #[error("Port {port} is still DOWN on host {host} after {waited} s, and is being bound again. {}", down_advice(*.disabled, .port))]
    StaysDown { port: Id, host: String, waited: u64, disabled: bool },
    #[error("Port {0} has been deleted in Neutron, taken by another or taken off its trunk. The pod gets a new one.")]
    Vanished(Id),
    #[error(
        "Port {0} has been deleted in Neutron, taken by another or taken off its trunk, \
         so the pod has no network. Delete the pod."
    )]
    Lost(Id),
    #[error("The pod's KuryrPort cannot be used: {0}. Delete the pod, so that it gets a new one.")]
    UnusableKuryrPort(String),
}

fn down_advice(disabled: bool, port: &Id) -> String {
    if disabled {
        format!("Somebody has disabled it: run `openstack port set --enable {port}`.")
    } else {
        "Check kuryr-daemon, and ovn-controller or the Open vSwitch agent, on that host.".into()
    }
}

impl Cause for PodCause {
    fn reason(&self) -> &'static str {
        match self {
            Self::Port(cause) => cause.reason(),
            Self::Networks(_) => "InvalidNetworks",
            Self::Options(refusal) => refusal.reason(),
            Self::NotReleased { .. } => "PortNotReleased",
            Self::NotAsAsked => "PortRefused",
            Self::OtherNetwork { .. } => PORT_BINDING_FAILED,
            Self::StaysDown { .. } | Self::Vanished(_) => PORT_NOT_ACTIVE,
            Self::Lost(_) => PORT_LOST,
            Self::UnusableKuryrPort(_) => "UnusableKuryrPort",
        }
    }

    fn diagnose(error: &openstack::Error) -> (&'static str, String) {
        PortCause::diagnose(error)
    }

    fn is_conflict(error: &openstack::Error) -> bool {
        PortCause::is_conflict(error)
    }
}

impl PodError {
    /// Adds the purpose to a missing-grant error. This is for a grant of something that the pod's annotations do not
    /// name directly.
    pub fn needed_for(mut self, purpose: impl std::fmt::Display) -> Self {
        if let Self::Other(PodCause::Options(OptionError::NotGranted(NotGranted { what, .. }))) = &mut self {
            *what = format!("{what}, which it needs for {purpose}");
        }
        self
    }
}

impl From<PortError> for PodError {
    fn from(error: PortError) -> Self {
        error.map_cause(PodCause::Port)
    }
}

impl From<InvalidNetworks> for PodError {
    fn from(error: InvalidNetworks) -> Self {
        Self::Other(PodCause::Networks(error))
    }
}

impl From<OptionError> for PodError {
    fn from(error: OptionError) -> Self {
        Self::Other(PodCause::Options(error))
    }
}

impl From<NotGranted> for PodError {
    fn from(error: NotGranted) -> Self {
        OptionError::from(error).into()
    }
}
