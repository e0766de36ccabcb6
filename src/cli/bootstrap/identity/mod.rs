//! Sets up the Keystone project and the controller's user, and writes that user's login into the configuration.

mod roles;
mod tenant;

use std::path::Path;
use std::sync::Arc;

use base64::Engine;
use base64::prelude::BASE64_URL_SAFE_NO_PAD;
use ring::rand::{SystemRandom, generate};
use secrecy::{ExposeSecret, SecretString};
use serde_json::json;

use super::files::{ETC, Readers};
use super::journal::{Action, PlannedId, id_or_placeholder};
use super::plan::{has_role_to_bind, signature};
use super::{Run, files};
use crate::api::Id;
use crate::api::neutron::Identity;
use crate::cli::Failure;
use crate::clients::openstack::{Account, AuthToken, Error, Keystone, Session};
use crate::config::options::Opt;
use crate::config::options::neutron as opt;
use crate::config::options::neutron_defaults::PROJECT;
use crate::config::{Cloud, Credentials, Interface, Problem, options, read_text};

const DEFAULT_NAME: &str = "kuryr";
const CA_FILE: &str = "kuryr-ca-bundle.crt";

pub struct Project {
    pub id: PlannedId,
    pub name: String,
    /// Whether the project is the caller's own. Its quotas are then not ours to raise, and it may hold other clusters.
    pub is_tenants: bool,
}

fn new_password() -> Result<SecretString, Failure> {
    let random: [u8; 24] = generate(&SystemRandom::new()).map_err(|_| "The system gives no random numbers")?.expose();
    // The prefix satisfies a password rule that requires every class of character.
    Ok(format!("Kr8_{}", BASE64_URL_SAFE_NO_PAD.encode(random)).into())
}

/// Combines the controller's credentials with the administrator's connection settings, because the files that the
/// controller's login names may not exist on this machine.
pub fn with_admin_connection(admin: &Cloud, Cloud { credentials, scope, .. }: Cloud) -> Cloud {
    Cloud { credentials, scope, ..admin.clone() }
}

/// Returns `None` if there is no login, or if Keystone refuses it.
async fn try_login(login: Result<Cloud, Problem>, admin: &Cloud) -> Result<Option<Arc<AuthToken>>, Failure> {
    let Ok(login) = login else { return Ok(None) };
    match Account::new(with_admin_connection(admin, login))?.auth_token().await {
        Err(Error::Config(_)) => Ok(None),
        granted => Ok(Some(granted?)),
    }
}

impl Run<'_> {
    pub(super) async fn ensure_identity(&mut self, session: &Arc<Session>, admin: &Cloud) -> Result<Project, Failure> {
        let keystone = Keystone::new(session.clone());
        let args = self.args;
        let login = self.files.login().clone();
        let domain = args.domain.clone().or(login.get(opt::USER_DOMAIN_ID)).or(login.get(opt::USER_DOMAIN_NAME));
        let domain = domain.unwrap_or_else(|| "default".into());
        let found = keystone.find("domain", &domain, None).await?;
        let domain = found.ok_or_else(|| format!("Keystone has no domain {domain:?}. See `openstack domain list`"))?;
        let is_user = |grant: &Arc<AuthToken>, user: &String| {
            [&grant.bearer.user["name"], &grant.bearer.user["id"]].contains(&&json!(user))
        };
        let working = if args.reset_password { None } else { try_login(login.cloud(), admin).await? };
        let working = working.filter(|grant| args.user.iter().all(|user| is_user(grant, user)));

        let logged_in_to = working.as_ref().and_then(|grant| grant.project.as_ref());
        let named = [args.project.clone(), self.files.conf.get(PROJECT), logged_in_to.map(Id::to_string)];
        let named =
            named.into_iter().chain([opt::PROJECT_ID, opt::PROJECT_NAME].map(|it| login.get(it))).flatten().next();
        let project = self.ensure_project(&keystone, named.as_deref().unwrap_or(DEFAULT_NAME), &domain).await?;
        let is_file_outdated = match self.files.conf.get(PROJECT) {
            Some(_) => args.project.is_some(),
            // When the option is unset, the controller uses the project of its login.
            None => working.is_some() && logged_in_to != project.id.as_ref(),
        };
        if is_file_outdated {
            self.files.conf.set(PROJECT, id_or_placeholder(&project.id))?;
        }

        let Some(grant) = working else {
            self.new_login(&keystone, admin, &project, &domain).await?;
            return Ok(project);
        };
        let user = &grant.bearer.user;
        self.journal.note(
            Action::Keep,
            "user",
            user["name"].as_str().unwrap_or_default(),
            "its login in the file works",
        );
        if !args.role.is_empty() || !has_role_to_bind(&grant.bearer.role_names()) {
            let user = user["id"].as_str().and_then(|id| id.parse().ok());
            self.ensure_roles(&keystone, &grant.project.clone().or(project.id.clone()), &user).await?;
        }
        Ok(project)
    }

    async fn ensure_project(
        &mut self,
        keystone: &Keystone,
        reference: &str,
        domain: &Identity,
    ) -> Result<Project, Failure> {
        let signature = signature(self.cluster_id);
        if let Some(Identity { id, name, .. }) = keystone.find("project", reference, Some(&domain.id)).await? {
            self.journal.note(Action::Keep, "project", &name, &id);
            return Ok(Project { id: Some(id), name, is_tenants: false });
        }
        if reference.parse::<Id>().is_ok_and(|id| id.is_keystone_id()) {
            return Err(format!("Keystone has no project {reference}. Pass another with --project").into());
        }
        let create =
            keystone.create("project", json!({"name": reference, "domain_id": domain.id, "description": signature}));
        let made = self.journal.change((Action::Create, "project", reference), "", create).await?;
        Ok(Project { id: made.map(|it| it.id), name: reference.into(), is_tenants: false })
    }

    async fn new_login(
        &mut self,
        keystone: &Keystone,
        admin: &Cloud,
        project: &Project,
        domain: &Identity,
    ) -> Result<(), Failure> {
        let args = self.args;
        let login = self.files.login().clone();
        let in_file = login.get(opt::USER_ID).or(login.get(opt::USERNAME));
        let reference = args.user.clone().or(in_file.clone()).unwrap_or_else(|| DEFAULT_NAME.into());
        let found = keystone.find("user", &reference, Some(&domain.id)).await?;
        let name = found.as_ref().map_or(reference.clone(), |user| user.name.clone());
        let locked_out = format!(
            "The user {name} exists, and {} has no password that works for it. Set [neutron] password there, or pass \
             another --user, or pass --reset-password, which locks out whoever else uses it",
            login.path().display()
        );
        // The rest of the login is written first, because the file or the credential store may hold only a password.
        let values = [
            (opt::USERNAME, &*name),
            (opt::USER_DOMAIN_NAME, &domain.name),
            (opt::PROJECT_NAME, &project.name),
            (opt::PROJECT_DOMAIN_NAME, &domain.name),
        ];
        self.write_login(admin, &values, opt::PASSWORD).await?;
        let known = match self.files.login().cloud().map(|cloud| cloud.credentials.value) {
            Ok(Credentials::Password { password, .. }) if !args.reset_password => Some(password),
            _ => None,
        };
        let known = known.filter(|_| in_file.is_none_or(|user| user == reference));
        if found.is_some() && known.is_none() && !args.reset_password {
            return Err(locked_out.into());
        }
        let password = known.clone().map_or_else(new_password, Ok)?;
        if known.is_none() {
            if login.get(opt::PASSWORD).is_none() && login.cloud().is_ok() {
                self.journal.note(Action::Skip, "password", "/etc/credstore", "the new one is in kuryr.conf; move it");
            }
            self.files.login().set(opt::PASSWORD, password.expose_secret())?;
        }
        let fields = json!({"password": password.expose_secret()});
        let is_known_user = found.is_some() && known.is_some();
        if !is_known_user {
            // The password is saved before Keystone gets it, so that a crash cannot lose it.
            self.files.save(&mut self.journal)?;
        }
        let user = match found {
            Some(user) if is_known_user => {
                self.journal.note(Action::Keep, "user", &name, &user.id);
                Some(user.id)
            }
            Some(user) => {
                let reset = keystone.update_user(&user.id, fields);
                self.journal.change((Action::Update, "user", &name), "a new password", reset).await?;
                Some(user.id)
            }
            None => {
                // This is a service user, so nobody would change its password when Keystone demands that.
                let options = json!({"ignore_password_expiry": true, "ignore_change_password_upon_first_use": true});
                let fields = json!({"name": name, "domain_id": domain.id, "password": fields["password"],
                    "description": signature(self.cluster_id), "options": options});
                let create = keystone.create("user", fields);
                self.journal.change((Action::Create, "user", &name), "", create).await?.map(|it| it.id)
            }
        };
        if is_known_user {
            let unscoped = self.files.login().cloud().map(|cloud| Cloud { scope: None, ..cloud });
            try_login(unscoped, admin).await?.ok_or(locked_out)?;
        }
        self.ensure_roles(keystone, &project.id, &user).await
    }

    /// Writes `identity` and the caller's way to reach the cloud. All other login options but `secret` are removed.
    async fn write_login(&mut self, admin: &Cloud, identity: &[(&Opt, &str)], secret: &Opt) -> Result<(), Failure> {
        let interface = match admin.interface.value {
            Interface::Public => None,
            Interface::Internal => Some("internal"),
            Interface::Admin => Some("admin"),
        };
        let ca_file = self.copy_ca_file(admin).await?;
        let connection = [
            (opt::AUTH_URL, Some(admin.auth_url.value.as_str())),
            (opt::REGION_NAME, admin.region.value.as_deref()),
            (opt::ENDPOINT_TYPE, interface),
            (opt::CA_FILE, ca_file.as_deref()),
        ];
        let values =
            Vec::from_iter(connection.into_iter().chain(identity.iter().map(|(it, value)| (*it, Some(*value)))));
        let login = self.files.login();
        let stays = |it| it == secret || values.iter().any(|(own, _)| *own == it);
        options::all().filter(|it| it.is_login && !stays(*it)).for_each(|other| login.unset(other));
        login.unset(opt::CLOUDS_FILE);
        values
            .into_iter()
            .filter_map(|(opt, value)| Some((opt, value?)))
            .try_for_each(|(opt, value)| login.set(opt, value))?;
        if admin.client_certificate.is_some() {
            self.journal.note(Action::Skip, "certificate", "certfile", "yours is not copied; set one under [neutron]");
        }
        Ok(())
    }

    /// Copies the administrator's CA file, and returns the path at which the controller finds it. The original is often
    /// in a home directory, which the controller cannot see.
    async fn copy_ca_file(&mut self, admin: &Cloud) -> Result<Option<String>, Failure> {
        let Some(pem) = admin.ca_file.value.as_deref().map(read_text).transpose()?.flatten() else { return Ok(None) };
        if self.args.in_pods {
            let metadata = json!({"namespace": "kube-system", "name": "kuryr-certificates"});
            let secret =
                json!({"apiVersion": "v1", "kind": "Secret", "metadata": metadata, "stringData": {CA_FILE: pem}});
            self.apply(&secret, self.cluster.presence_of(&secret).await?).await?;
        } else {
            files::write(&mut self.journal, &self.files.directory.join(CA_FILE), &pem, Readers::All)?;
        }
        let directory = if self.args.in_pods { "/etc/ssl/certs" } else { ETC };
        Ok(Some(Path::new(directory).join(CA_FILE).display().to_string()))
    }
}
