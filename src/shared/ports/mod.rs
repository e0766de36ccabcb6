//! The Neutron ports of pods, pools and nodes: how they are made, bound and recognised as ours.

pub mod controller;
pub mod plan;
