//! Tests that the controller's login allows what the controller must do, and lists what it must do without.

use std::sync::Arc;

use super::Run;
use super::identity::{Project, with_admin_connection};
use super::journal::Action;
use super::plan::ONLY_ADMIN_WILL_DO;
use super::vms::Vms;
use crate::api::findings::Verdict;
use crate::api::neutron::{SecurityGroup, Subnet};
use crate::api::plug::Driver;
use crate::cli::Failure;
use crate::cli::doctor::rights;
use crate::cli::doctor::rights::Usage;
use crate::clients::openstack::{Error, Neutron, Session};
use crate::config::Cloud;
use crate::config::options::kubernetes::CONNECT_NODES;
use crate::config::options::neutron_defaults::{POD_SECURITY_GROUPS, POD_SUBNET, SERVICE_SUBNET};
use crate::shared::topology::controller::finder::Finder;

impl Run<'_> {
    /// A tenant's rights are known before anything is created.
    pub(super) async fn check_tenants_rights(&mut self, session: &Arc<Session>, vms: &Vms) -> Result<(), Failure> {
        let finder = Finder { neutron: &Neutron::new(session.clone()), project: None };
        let subnets: Vec<Subnet> = finder.find_all(&self.files.conf.list(POD_SUBNET)).await.unwrap_or_default();
        match self.note_missing_rights(session, subnets.into_iter().next(), vms, Verdict::Failed).await? {
            Some(refusal) if self.drivers().contains(&Driver::NeutronVif) => {
                let cause = vms.error.as_deref().unwrap_or("Set [kubernetes] pod_vif_driver = nested-vlan for VMs.");
                Err(format!("{refusal} {cause}").into())
            }
            refusal => refusal.map_or(Ok(()), |refusal| Err(refusal.into())),
        }
    }

    /// Logs in as the user that an administrator has set up. A dry run cannot, because that user may not exist yet.
    pub(super) async fn check_users_rights(
        &mut self,
        admin: &Cloud,
        project: &Project,
        vms: &Vms,
    ) -> Result<(), Failure> {
        let Some(login) = self.files.login().cloud().ok().filter(|_| self.journal.is_real) else { return Ok(()) };
        let session = Session::new(with_admin_connection(admin, login))?;
        let finder = Finder { neutron: &Neutron::new(session.clone()), project: project.id.as_ref() };
        let [pods, services, groups] =
            [POD_SUBNET, SERVICE_SUBNET, POD_SECURITY_GROUPS].map(|it| self.files.conf.list(it));
        let found = tokio::try_join!(
            finder.find_all::<Subnet>(&pods),
            finder.find_all::<Subnet>(&services),
            finder.find_all::<SecurityGroup>(&groups),
        );
        let refusal = match found {
            Err(Error::Config(_)) => Some(
                "Kuryr's user cannot see the subnets and groups, which must be its project's or shared with that."
                    .into(),
            ),
            found => self.note_missing_rights(&session, found?.0.into_iter().next(), vms, Verdict::Warning).await?,
        };
        refusal.map_or(Ok(()), |refusal| Err(format!("{refusal} {ONLY_ADMIN_WILL_DO}").into()))
    }

    /// Returns the message for the first missing right whose verdict is at least `fatal`.
    async fn note_missing_rights(
        &mut self,
        session: &Arc<Session>,
        pod_subnet: Option<Subnet>,
        vms: &Vms,
        fatal: Verdict,
    ) -> Result<Option<String>, Error> {
        let usage = Usage {
            drivers: self.drivers(),
            pod_subnet,
            vm_networks: vms.ports.iter().map(|port| port.network_id.clone()).collect(),
            connects_nodes: self.files.conf.is_on(CONNECT_NODES),
            serves_services: true,
        };
        for finding in rights::check(session, &usage).await? {
            match finding.verdict {
                verdict if verdict >= fatal => return Ok(Some(finding.detail)),
                Verdict::Ok => self.journal.note(Action::Keep, "rights", "checked", finding.detail),
                _ => self.journal.note(Action::Skip, "rights", "missing", finding.detail),
            }
        }
        Ok(None)
    }
}
