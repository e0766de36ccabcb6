//! Finds the VMs that the nodes are, so that the pods' network can be put beside theirs.

use std::collections::BTreeSet;

use super::Run;
use super::identity::Project;
use super::journal::Action;
use crate::api::Id;
use crate::api::mark::{Mark, Owner};
use crate::api::neutron::{Network, Port, Router, SecurityGroupRule, Subnet, Trunk};
use crate::api::plug::Driver;
use crate::cli::Failure;
use crate::clients::openstack::Neutron;
use crate::config::options::kubernetes::{POD_VIF_DRIVER, VIF_POOL_DRIVER};
use crate::config::options::network::pod_vif_nested;
use crate::shared::ports::controller::parent_ports::{NO_TRUNK_EXTENSION, create_trunk};
use crate::shared::ports::controller::parents::possible_parents;
use crate::shared::ports::plan::nesting::{SearchScope, nesting};
use crate::shared::topology::controller::finder::Finder;

/// Each node costs a call to Neutron, and this many show which networks the cluster is on.
const NODES_TO_LOOK_AT: usize = 50;

/// It is empty if no node is a VM.
#[derive(Default)]
pub struct Vms {
    pub ports: Vec<Port>,
    pub subnets: Vec<Subnet>,
    /// The lowest MTU of their networks.
    pub mtu: Option<u32>,
    pub router: Option<Router>,
    /// The rules of their security groups.
    pub rules: Vec<SecurityGroupRule>,
    /// Why the first node that was not found is no VM.
    pub error: Option<String>,
}

impl Run<'_> {
    /// Returns the drivers that `kuryr.conf` lets nodes have.
    pub(super) fn drivers(&self) -> BTreeSet<Driver> {
        let conf = &self.files.conf;
        let default = conf.get(POD_VIF_DRIVER).and_then(|name| name.parse().ok()).unwrap_or(Driver::NeutronVif);
        let by_label = conf.get(VIF_POOL_DRIVER).is_some_and(|name| name.eq_ignore_ascii_case("multi_pool"));
        [default].into_iter().chain(by_label.then_some(Driver::NeutronVif)).collect()
    }

    /// Also chooses the driver `nested-vlan` if every node is a VM, and `kuryr.conf` names no driver.
    pub(super) async fn find_vms(&mut self, neutron: &Neutron, project: &Project) -> Result<Vms, Failure> {
        let Some(project) = &project.id else { return Ok(Vms::default()) };
        let named = self.files.conf.list(pod_vif_nested::NODE_SUBNETS);
        let named: Vec<Subnet> = Finder { neutron, project: Some(project) }.find_all(&named).await?;
        let named = Vec::from_iter(named.into_iter().map(|subnet| subnet.identity.id));
        let scope = if named.is_empty() { SearchScope::Project(Some(project)) } else { SearchScope::Subnets(&named) };
        let mut vms = Vms::default();
        // A node that has only just registered may still wait for its addresses from the cloud provider.
        let has_addresses = self.nodes.iter().any(|node| !node.addresses.is_empty());
        for node in self.nodes.iter().filter(|it| !(has_addresses && it.addresses.is_empty())).take(NODES_TO_LOOK_AT) {
            let ports = possible_parents(neutron, node).await?;
            let found = nesting(Driver::NestedVlan, node, &ports, &scope);
            vms.ports.extend(ports.into_iter().find(|port| found.parent.as_ref().is_some_and(|it| it.port == port.id)));
            vms.error = vms.error.or(found.error);
        }
        if !vms.ports.is_empty() && vms.error.is_none() && !self.files.conf.is_set(POD_VIF_DRIVER) {
            self.files.conf.set(POD_VIF_DRIVER, Driver::NestedVlan.name())?;
            self.journal.note(Action::Create, "option", "pod_vif_driver", "nested-vlan, since the nodes are VMs");
        }
        if !self.drivers().iter().any(|driver| driver.is_nested()) {
            return Ok(Vms { error: vms.error, ..Vms::default() });
        }
        let ids = |of: fn(&Port) -> Vec<&Id>| Vec::from_iter(BTreeSet::from_iter(vms.ports.iter().flat_map(of)));
        let subnets = ids(|port| port.fixed_ips.iter().map(|ip| &ip.subnet_id).collect());
        let networks: Vec<Network> = neutron.list_any("id", &ids(|port| vec![&port.network_id])).await?;
        let rules = neutron.list_any("security_group_id", &ids(|port| port.security_groups.iter().collect())).await?;
        let mut routers = BTreeSet::new();
        for subnet in &subnets {
            routers.extend(neutron.routers_of(subnet).await?);
        }
        Ok(Vms {
            subnets: neutron.list_any("id", &subnets).await?,
            mtu: networks.iter().filter_map(|network| network.mtu).min(),
            router: neutron.list_any("id", &Vec::from_iter(routers.first())).await?.pop(),
            rules,
            ..vms
        })
    }

    /// Checks that the VMs have trunks or can get them. Only an attempt shows whether Neutron gives a running VM one.
    pub(super) async fn check_trunks(&mut self, neutron: &Neutron, vms: &Vms, is_new: bool) -> Result<(), Failure> {
        if !self.drivers().contains(&Driver::NestedVlan) {
            return Ok(());
        } else if !neutron.extensions().await?.contains("trunk") {
            return Err(NO_TRUNK_EXTENSION.into());
        }
        // A controller that already runs could put a pod on the trunk that we are about to delete.
        let Some(port) = vms.ports.iter().find(|port| is_new && port.trunk_details.is_none()) else { return Ok(()) };
        if self.journal.is_real {
            // With a node's mark, the collector finds the trunk if we are interrupted.
            let mark = Mark { cluster: self.cluster_id.into(), owner: Owner::Node("trial".into()) };
            neutron.delete::<Trunk>(&create_trunk(neutron, port, &mark).await??.trunk_id).await?;
        }
        self.journal.note(Action::Keep, "trunks", "the nodes'", "the controller creates those that are missing");
        Ok(())
    }
}
