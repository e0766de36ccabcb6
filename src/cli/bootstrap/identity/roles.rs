//! Gives the controller's user its roles.

use crate::api::Id;
use crate::api::plug::Driver;
use crate::cli::Failure;
use crate::cli::bootstrap::Run;
use crate::cli::bootstrap::journal::{Action, PlannedId};
use crate::cli::bootstrap::plan::{ADMIN, USUAL_ROLES, least_roles};
use crate::clients::openstack::{Error, Keystone};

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
                _ => least_roles(&known_roles(keystone).await?, self.drivers().contains(&Driver::NeutronVif))?,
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
}

/// Returns the members of [`USUAL_ROLES`] that exist in this cloud.
async fn known_roles(keystone: &Keystone) -> Result<Vec<&'static str>, Error> {
    let mut known = Vec::new();
    for name in USUAL_ROLES {
        known.extend(keystone.find("role", name, None).await?.map(|_| name));
    }
    Ok(known)
}
