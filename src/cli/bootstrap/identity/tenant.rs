//! Lets the controller log in as the caller does, for a tenant who may create no project and no user.

use std::sync::Arc;

use secrecy::ExposeSecret;

use super::{Project, try_login};
use crate::cli::Failure;
use crate::cli::bootstrap::journal::Action;
use crate::cli::bootstrap::{Bootstrap, Run};
use crate::clients::openstack::Session;
use crate::config::options::neutron as opt;
use crate::config::{Cloud, Credentials};

const NOT_AN_APPLICATION_CREDENTIAL: &str = "You are no administrator, so the controller gets your own login, and that \
    must be an application credential with its id. Run `openstack application credential create --role member kuryr`, \
    and log in with that";

impl Run<'_> {
    pub(in crate::cli::bootstrap) async fn use_callers_login(
        &mut self,
        session: &Arc<Session>,
        caller: &Cloud,
    ) -> Result<Project, Failure> {
        let Bootstrap { project, user, domain, role, reset_password, .. } = self.args;
        if project.is_some() || user.is_some() || domain.is_some() || !role.is_empty() || *reset_password {
            return Err(
                "Only an administrator can set up a project or a user. Log in as one, or leave out --project, \
                        --user, --domain, --role and --reset-password to use your own project"
                    .into(),
            );
        }
        let grant = session.account().auth_token().await?;
        let id = grant.project.clone().ok_or("Your login is for no project. Log in to that of the cluster")?;
        self.journal.note(Action::Keep, "project", &id, "that of your login");
        match (try_login(self.files.login().cloud(), caller).await?, &caller.credentials.value) {
            (Some(own), _) if own.project == grant.project => {
                self.journal.note(Action::Keep, "login", "the controller's", "it works");
            }
            (Some(_), _) => {
                let file = self.files.login().path().display();
                return Err(format!("The login in {file} is for another project than yours. Log in to that one").into());
            }
            (None, Credentials::ApplicationCredential { id, secret }) => {
                let values = [
                    (opt::AUTH_TYPE, "v3applicationcredential"),
                    (opt::APPLICATION_ID, id),
                    (opt::APPLICATION_SECRET, secret.expose_secret()),
                ];
                self.write_login(caller, &values, opt::APPLICATION_SECRET).await?;
                self.journal.note(
                    Action::Create,
                    "login",
                    "the controller's",
                    format!("your application credential {id}"),
                );
            }
            (None, _) => return Err(NOT_AN_APPLICATION_CREDENTIAL.into()),
        }
        Ok(Project { id: Some(id.clone()), name: id.to_string(), is_tenants: true })
    }
}
