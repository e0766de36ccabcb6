//! Gives the controller's user its roles, and tests that they allow what the controller must do.

use std::sync::Arc;

use reqwest::StatusCode;
use serde_json::json;

use super::{Project, with_admin_connection};
use crate::api::Id;
use crate::api::findings::listed;
use crate::api::neutron::{Port, SecurityGroup, Subnet};
use crate::api::plug::Driver;
use crate::cli::Failure;
use crate::cli::bootstrap::Run;
use crate::cli::bootstrap::journal::{Action, PlannedId};
use crate::cli::bootstrap::plan::{ADMIN, ONLY_ADMIN_WILL_DO, USUAL_ROLES, least_roles};
use crate::clients::openstack::{Error, Keystone, Neutron, Octavia, Session};
use crate::config::Cloud;
use crate::config::options::kubernetes::{POD_VIF_DRIVER, VIF_POOL_DRIVER};
use crate::config::options::neutron_defaults::{POD_SECURITY_GROUPS, POD_SUBNET, SERVICE_SUBNET};
use crate::shared::topology::controller::finder::Finder;

const TRIAL_PORT: &str = "kuryrctl-bootstrap-trial";

impl Run<'_> {
    /// Grants the roles that the user lacks. No role is ever removed, because a running cluster may rely on it.
    pub(super) async fn ensure_roles(
        &mut self,
        keystone: &Keystone,
        project: &PlannedId,
        user: &PlannedId,
    ) -> Result<(), Failure> {
        let assignee = project.as_ref().zip(user.as_ref());
        let holds = async |role: &Id| match assignee {
            Some((project, user)) => keystone.has_role(project, user, role).await,
            None => Ok(false),
        };
        let mut names = Vec::from_iter(self.args.role.iter().map(String::as_str));
        if names.is_empty() {
            names = match keystone.find("role", ADMIN, None).await? {
                Some(admin) if holds(&admin.id).await? => vec![ADMIN],
                _ => least_roles(&known_roles(keystone).await?, self.binds_ports())?,
            };
        }
        for name in names {
            let role = keystone.find("role", name, None).await?;
            let role = role.ok_or_else(|| format!("Keystone has no role {name:?}. See `openstack role list`"))?.id;
            match assignee {
                _ if holds(&role).await? => self.journal.note(Action::Keep, "role", name, ""),
                Some((project, user)) => {
                    let grant = keystone.grant_role(project, user, &role);
                    self.journal.change((Action::Create, "role", name), "", grant).await?;
                }
                None => self.journal.note(Action::Create, "role", name, ""),
            }
        }
        Ok(())
    }

    /// Returns whether the controller must bind ports to hosts. For nested pods, Neutron binds the ports itself.
    fn binds_ports(&self) -> bool {
        let conf = &self.files.conf;
        let is = |opt, test: fn(&str) -> bool| conf.get(opt).is_some_and(|value| test(&value.to_lowercase()));
        is(VIF_POOL_DRIVER, |name| name == "multi_pool")
            || !is(POD_VIF_DRIVER, |name| name.parse().is_ok_and(Driver::is_nested))
    }

    /// Logs in as the controller and tries its tasks. A cloud can have any policy, and no API call says what it allows.
    pub(in crate::cli::bootstrap) async fn try_roles(
        &mut self,
        admin_session: &Arc<Session>,
        admin: &Cloud,
        project: &Project,
    ) -> Result<(), Failure> {
        let Some(login) = self.files.login().cloud().filter(|_| self.journal.is_real) else { return Ok(()) };
        let session = Session::new(with_admin_connection(admin, login))?;
        let grant = session.account().auth_token().await?;
        let roles = grant.bearer.role_names();
        if roles.iter().any(|role| role.eq_ignore_ascii_case(ADMIN)) {
            return Ok(());
        }
        let roles = listed(&roles);
        let neutron = Neutron::new(admin_session.clone());
        let outcome = self.first_forbidden_task(&session, project).await;
        // Listing by name also finds a port that an interrupted run has left behind.
        for port in neutron.list::<Port>(&[("name", TRIAL_PORT), ("description", &project.signature)]).await? {
            if port.name == TRIAL_PORT && port.description == project.signature {
                neutron.delete_port(&port.id).await?;
            }
        }
        match outcome {
            Ok(None) => self.journal.note(Action::Keep, "roles", roles, "checked, and they are sufficient"),
            Ok(Some(task)) => Err(format!("With the roles {roles}, the user cannot {task}. {ONLY_ADMIN_WILL_DO}"))?,
            // Other errors, such as an exhausted quota, say nothing about the roles.
            Err(error) => {
                self.journal.note(Action::Skip, "roles", roles, format!("they could not be checked. {error}"))
            }
        }
        Ok(())
    }

    /// Returns the first of the controller's tasks that `session` is not allowed to do.
    async fn first_forbidden_task(
        &self,
        session: &Arc<Session>,
        project: &Project,
    ) -> Result<Option<&'static str>, Error> {
        let conf = &self.files.conf;
        let neutron = Neutron::new(session.clone());
        let finder = Finder { neutron: &neutron, project: project.id.as_ref() };
        let pods = conf.list(POD_SUBNET);
        let services = conf.list(SERVICE_SUBNET);
        let groups = conf.list(POD_SECURITY_GROUPS);
        let found = tokio::try_join!(
            finder.find_all::<Subnet>(&pods),
            finder.find_all::<Subnet>(&services),
            finder.find_all::<SecurityGroup>(&groups),
        );
        let subnets = match found {
            Err(Error::Config(_)) => {
                return Ok(Some("see the subnets and groups, which must be its project's or shared with that"));
            }
            found => found?.0,
        };
        if let Some(subnet) = subnets.first().filter(|_| self.binds_ports()) {
            let host = self.nodes.first().map_or_else(|| TRIAL_PORT.into(), |node| node.key().name);
            let fields = json!({
                "name": TRIAL_PORT, "description": project.signature, "project_id": project.id,
                "network_id": subnet.network_id, "fixed_ips": [], "security_groups": [], "binding:host_id": host,
            });
            // The controller must also read the binding, which Neutron's policy may hide.
            if unless_forbidden(neutron.create::<Port>(fields).await)?.is_none_or(|port| port.vif_type.is_empty()) {
                return Ok(Some("bind a port to a node"));
            }
        }
        if session.has_octavia().await? && unless_forbidden(Octavia::new(session.clone()).providers().await)?.is_none()
        {
            return Ok(Some("use Octavia"));
        }
        Ok(None)
    }
}

/// Returns the members of [`USUAL_ROLES`] that exist in this cloud.
async fn known_roles(keystone: &Keystone) -> Result<Vec<&'static str>, Error> {
    let mut known = Vec::new();
    for name in USUAL_ROLES {
        known.extend(keystone.find("role", name, None).await?.map(|_| name));
    }
    Ok(known)
}

fn unless_forbidden<T>(outcome: Result<T, Error>) -> Result<Option<T>, Error> {
    match outcome {
        Err(error) if error.has_status(StatusCode::FORBIDDEN) => Ok(None),
        outcome => outcome.map(Some),
    }
}
