//! Runs the steps of `bootstrap` that prepare OpenStack, in order.

use std::sync::Arc;

use super::identity::Project;
use super::journal::Action;
use super::removal::Bootstrapped;
use super::vms::Vms;
use super::{Run, plan};
use crate::cli::Failure;
use crate::clients::openstack::{Account, Keystone, Neutron, Octavia, Session};
use crate::config::options::kubernetes::{PROVIDER, SOCKET_HOOKS};
use crate::config::options::network::neutron_defaults::{POD_SECURITY_GROUPS, POD_SUBNET};
use crate::config::options::neutron::{INSECURE, REGION_NAME};
use crate::config::options::octavia::FOR_ALL_SERVICES;
use crate::config::{Cloud, Located};
use crate::shared::load_balancer::plan::provider::{first_offered, hides_client_addresses};

impl Run<'_> {
    pub(super) async fn prepare_openstack(&mut self, caller: &Cloud) -> Result<(), Failure> {
        let is_asked_for = self.files.conf.is_on(INSECURE) || self.files.login().is_on(INSECURE);
        let insecure = plan::skips_verifying(caller, is_asked_for)?;
        let caller = self.choose_region(Cloud { insecure, ..caller.clone() }).await?;
        let session = Session::new(caller.clone())?;
        let neutron = Neutron::new(session.clone());
        let project = match self.args.config_map.is_none() && Keystone::new(session.clone()).may_manage_users().await? {
            true => self.ensure_identity(&session, &caller).await?,
            false => self.use_callers_login(&session, &caller).await?,
        };
        let vms = self.find_vms(&neutron, &project).await?;
        if project.is_tenants {
            self.check_tenants_rights(&session, &vms).await?;
        }
        self.check_trunks(&neutron, &vms, !self.files.conf.is_set(POD_SECURITY_GROUPS)).await?;
        self.limit_amphorae(&session).await?;
        self.ensure_quotas(&session, &project).await?;
        self.ensure_network_or_undo(&neutron, &project, &vms).await?;
        if project.is_tenants {
            self.check_room(&neutron, &project).await
        } else {
            self.check_users_rights(&caller, &project, &vms).await
        }
    }

    /// A first run that fails deletes what it has created. A later one does not, because pods may be using that.
    async fn ensure_network_or_undo(&mut self, neutron: &Neutron, project: &Project, vms: &Vms) -> Result<(), Failure> {
        let cluster_id = self.cluster_id;
        let find = async || Bootstrapped::find(neutron, project.id.as_ref(), cluster_id).await;
        let may_undo = self.journal.is_real && find().await?.names().is_empty();
        let outcome = self.ensure_network(neutron, project, vms).await;
        if outcome.is_err() && may_undo {
            let mut note = |action, line| self.journal.note(action, "undo", "this run", line);
            if let Err(error) = async { find().await?.delete(neutron, |line| note(Action::Update, line)).await }.await {
                note(Action::Skip, format!("What it has created stays for the next run. {error}"));
            }
        }
        outcome
    }

    /// Each of Amphora's load balancers is a VM, so a new cluster that would use it gets one only where it is wanted.
    async fn limit_amphorae(&mut self, session: &Arc<Session>) -> Result<(), Failure> {
        let conf = &mut self.files.conf;
        let is_new = conf.get(POD_SUBNET).is_none() && conf.get(FOR_ALL_SERVICES).is_none();
        if !is_new
            || conf.get(SOCKET_HOOKS).is_some_and(|_| !conf.is_on(SOCKET_HOOKS))
            || !session.has_octavia().await?
        {
            return Ok(());
        }
        // If Octavia does not answer, the option keeps its default, with which everything works.
        let offered = Octavia::new(session.clone()).providers().await.unwrap_or_default();
        let named = conf.get(PROVIDER).filter(|name| name != "default");
        if first_offered(named.as_deref(), &offered).is_some_and(hides_client_addresses) {
            conf.set(FOR_ALL_SERVICES, "false")?;
        }
        Ok(())
    }

    /// Settles on one region and writes it into the login where needed, so that the controller uses the region in which
    /// we create the resources.
    async fn choose_region(&mut self, admin: Cloud) -> Result<Cloud, Failure> {
        let grant = Account::new(admin.clone())?.auth_token().await?;
        let offered = grant.regions(admin.interface.value);
        let in_file = self.files.login().get(REGION_NAME).or(self.files.conf.get(REGION_NAME));
        let region = plan::region(admin.region.value.as_deref().or(in_file.as_deref()), &offered)?;
        if let Some(region) =
            region.filter(|_| region != in_file.as_deref() && (in_file.is_some() || offered.len() > 1))
        {
            self.files.login().set(REGION_NAME, region)?;
        }
        Ok(Cloud { region: Located { value: region.map(Into::into), place: admin.region.place.clone() }, ..admin })
    }
}
