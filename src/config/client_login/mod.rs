//! Reads an OpenStack login as the `openstack` client does: from an `openrc`, a `clouds.yaml` or the `OS_` variables.

mod clouds;
mod openrc;
#[cfg(test)]
mod tests;

use std::collections::BTreeMap;
use std::path::PathBuf;
use std::time::Duration;

use secrecy::SecretString;

use super::{
    ClientCertificate, Cloud, Credentials, Domain, Identity, Interface, Located, Origin, Place, Problem, Scope,
};

const TIMEOUT: Duration = Duration::from_secs(120);

/// This does not implement `Debug`, because it holds secrets.
pub struct ClientLogin {
    source: String,
    values: Values,
    /// The file would prompt for the password, so a password in the environment may belong to another login.
    asks_for_password: bool,
}

/// The login's values, keyed by their names in `clouds.yaml`, such as `auth_url`.
type Values = BTreeMap<String, String>;
type Environment = BTreeMap<String, String>;

enum Method {
    Password,
    Token,
    ApplicationCredential,
}

fn key_of(variable: &str) -> Option<String> {
    let is_name = variable.bytes().all(|byte| byte.is_ascii_alphanumeric() || byte == b'_');
    variable.strip_prefix("OS_").filter(|_| is_name).map(str::to_ascii_lowercase)
}

impl ClientLogin {
    pub fn from_environment(environment: &Environment) -> Self {
        let values = environment.iter().filter_map(|(name, value)| Some((key_of(name)?, value.clone()))).collect();
        Self { source: "The OS_ variables".into(), values, asks_for_password: false }
    }

    /// Fills in a missing password, CA file or region from the environment. People keep those out of the file, or a
    /// dashboard cannot put them into it.
    fn with_environment(source: String, mut values: Values, environment: &Environment) -> Self {
        values.retain(|_, value| !value.is_empty());
        let mut outside = Self::from_environment(environment).values;
        outside.retain(|key, _| ["password", "cacert", "region_name"].contains(&key.as_str()));
        Self { source, values: outside.into_iter().chain(values).collect(), asks_for_password: false }
    }

    fn get(&self, key: &str) -> Option<String> {
        self.values.get(key).filter(|value| !value.is_empty()).cloned()
    }

    fn located(&self, key: &'static str) -> Located<Option<String>> {
        Located { value: self.get(key), place: Place::outside_the_file(Origin::Other(self.source.clone()), key) }
    }

    fn missing(&self, key: &str) -> Problem {
        let remedy = "Add it there, or give kuryrctl another login with --openrc FILE or --os-cloud NAME";
        Problem::new(&self.source, format!("there is no {key}"), remedy)
    }

    fn required(&self, key: &'static str) -> Result<Located<String>, Problem> {
        self.located(key).transpose().ok_or_else(|| self.missing(key))
    }

    fn domain(&self, prefix: &str) -> Option<Domain> {
        let by_name = || self.get(&format!("{prefix}domain_name")).map(Domain::Name);
        self.get(&format!("{prefix}domain_id")).map(Domain::Id).or_else(by_name)
    }

    fn identity(&self, id: &str, name: &str, domain_prefix: &str) -> Option<Identity> {
        let domain = self.domain(domain_prefix).or_else(|| self.domain(""));
        let domain = domain.unwrap_or_else(|| Domain::Id(self.get("default_domain").unwrap_or("default".into())));
        self.get(id).map(Identity::Id).or_else(|| Some(Identity::Name { name: self.get(name)?, domain }))
    }

    fn user(&self) -> Result<Identity, Problem> {
        self.identity("user_id", "username", "user_").ok_or_else(|| self.missing("username"))
    }

    fn method(&self) -> Result<Method, Problem> {
        let has = |key| self.get(key).is_some();
        let Located { value: named, place } = self.located("auth_type");
        match named.map(|name| name.to_lowercase()).as_deref() {
            Some("password" | "v3password") => Ok(Method::Password),
            Some("token" | "v3token") => Ok(Method::Token),
            Some("v3applicationcredential") => Ok(Method::ApplicationCredential),
            Some(_) => Err(place.problem(
                "only password, token and v3applicationcredential are supported",
                "Get a token with `openstack token issue`, and log in with that",
            )),
            None if has("application_credential_id") || has("application_credential_name") => {
                Ok(Method::ApplicationCredential)
            }
            None if has("token") && self.user().is_err() => Ok(Method::Token),
            None => Ok(Method::Password),
        }
    }

    fn password(&self, user: &Identity, ask: impl FnOnce(&str) -> Option<String>) -> Result<Located<String>, Problem> {
        let (Identity::Id(name) | Identity::Name { name, .. }) = user;
        let given = self.located("password").map(|known| match known {
            Some(known) if !self.asks_for_password => Some(known),
            _ => ask(name).or(known),
        });
        let remedy = "Run this on a terminal, or set OS_PASSWORD and under sudo keep it with `sudo -E`";
        given.transpose().ok_or_else(|| Problem::new(&self.source, "there is no password", remedy))
    }

    fn application_credential(&self) -> Result<Located<Credentials>, Problem> {
        let secret = self.required("application_credential_secret")?.map(SecretString::from);
        match (self.get("application_credential_id"), self.get("application_credential_name")) {
            (Some(id), _) => Ok(secret.map(|secret| Credentials::ApplicationCredential { id, secret })),
            (None, Some(name)) => {
                let user = self.user()?;
                Ok(secret.map(|secret| Credentials::NamedApplicationCredential { name, user, secret }))
            }
            (None, None) => Err(self.missing("application_credential_id")),
        }
    }

    fn scope(&self) -> Option<Scope> {
        let project = self.identity("project_id", "project_name", "project_");
        let project = project.or_else(|| self.identity("tenant_id", "tenant_name", "project_")).map(Scope::Project);
        project.or(self.get("system_scope").map(|_| Scope::System)).or(self.domain("").map(Scope::Domain))
    }

    /// `ask` prompts on the terminal for the given user's password, and returns `None` if there is no terminal.
    pub fn cloud(&self, ask: impl FnOnce(&str) -> Option<String>) -> Result<Cloud, Problem> {
        // A garbled password would count towards locking the account.
        if let Some((key, _)) = self.values.iter().find(|(_, value)| value.contains(char::REPLACEMENT_CHARACTER)) {
            return Err(Problem::new(&self.source, format!("{key} is not UTF-8 text"), "Save it as UTF-8"));
        }
        let Located { value, place } = self.required("auth_url")?;
        let auth_url = Located { value: super::value::url(&value).map_err(|it| it.at(&place))?, place };
        let (credentials, scope) = match self.method()? {
            Method::Password => {
                let user = self.user()?;
                let password = self.password(&user, ask)?.map(SecretString::from);
                (password.map(|password| Credentials::Password { user, password }), self.scope())
            }
            Method::Token => (self.required("token")?.map(|token| Credentials::Token(token.into())), self.scope()),
            Method::ApplicationCredential => (self.application_credential()?, None),
        };
        let file = |key| self.located(key).map(|path| path.map(PathBuf::from));
        let switch = |key| self.get(key).and_then(|text| super::value::switch(&text).ok());
        let interface = self.located("interface").map(|name| name.or(self.get("endpoint_type")));
        Ok(Cloud {
            auth_url,
            credentials,
            scope,
            region: self.located("region_name"),
            interface: interface.map(|name| match name.as_deref().map(|name| name.trim_end_matches("URL")) {
                Some("internal") => Interface::Internal,
                Some("admin") => Interface::Admin,
                _ => Interface::Public,
            }),
            ca_file: file("cacert"),
            client_certificate: file("cert").transpose().map(|certificate| ClientCertificate {
                key: file("key").transpose().unwrap_or_else(|| certificate.clone()),
                certificate,
            }),
            insecure: switch("insecure") == Some(true) || switch("verify") == Some(false),
            timeout: TIMEOUT,
        })
    }
}
