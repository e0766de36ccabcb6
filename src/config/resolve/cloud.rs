//! Reads the settings for reaching Keystone and logging in.

use std::collections::BTreeMap;
use std::path::PathBuf;

use secrecy::SecretString;

use super::client_certificate;
use crate::config::options::{Kind, Opt, neutron as opt};
use crate::config::reader::Reader;
use crate::config::{
    ClientLogin, Cloud, Credentials, Domain, Identity, Interface, Located, Place, Problem, Scope, options,
};

/// The id of the domain that Keystone creates when it is installed.
const KEYSTONE_DEFAULT_DOMAIN: &str = "default";

#[derive(Clone, Copy, PartialEq, Eq)]
enum Method {
    Password,
    Token,
    ApplicationCredential,
}

pub fn cloud(reader: &mut Reader) -> Cloud {
    // The reader has already applied `auth_section`. Reading it here lists it among the effective values, and reports a
    // bad value.
    reader.text(opt::AUTH_SECTION);
    let Some(file) = reader.path(opt::CLOUDS_FILE).transpose() else {
        reader.warn_if_set(&[opt::CLOUD], "clouds_file is not set");
        let auth_url = auth_url(reader);
        let (credentials, scope) = login(reader);
        return with_connection(reader, auth_url, credentials, scope);
    };
    reader.warn_if_set(&Vec::from_iter(options::all().filter(|it| it.is_login)), "clouds_file is set");
    match read_clouds_file(reader, &file) {
        Ok(of_file) => overridden(reader, of_file),
        Err(problem) => {
            reader.report.errors.push(problem);
            let auth_url = file.map(|_| String::new());
            with_connection(reader, auth_url.clone(), auth_url.map(|_| Credentials::Token("".into())), None)
        }
    }
}

fn read_clouds_file(reader: &mut Reader, file: &Located<PathBuf>) -> Result<Cloud, Problem> {
    let name = reader.text(opt::CLOUD).value.unwrap_or_default();
    let text = reader.inputs().clouds.clone().unwrap_or_else(|| Ok(String::new())).map_err(|cause| {
        file.place.problem(format!("the file cannot be read: {cause}"), "Check the path, and the file's owner and mode")
    })?;
    let files = [(file.value.display().to_string(), text)];
    ClientLogin::from_clouds(&files, None, &name, &BTreeMap::new())?.cloud(|_| None)
}

/// A `clouds.yaml` is often shared with other programs, so the paths in it need not hold for the controller.
fn overridden(reader: &mut Reader, of_file: Cloud) -> Cloud {
    if of_file.insecure && of_file.auth_url.value.starts_with("https:") {
        let cause = "its certificate is not verified, so anyone on the network can pose as Keystone";
        reader.warn(&of_file.auth_url.place, cause, "Remove `verify: false`, and name the cloud's CA in cacert");
    }
    let own = with_connection(reader, of_file.auth_url, of_file.credentials, of_file.scope);
    Cloud {
        region: if own.region.value.is_some() { own.region } else { of_file.region },
        interface: if reader.store.is_set(opt::ENDPOINT_TYPE) { own.interface } else { of_file.interface },
        ca_file: if own.ca_file.value.is_some() { own.ca_file } else { of_file.ca_file },
        client_certificate: own.client_certificate.or(of_file.client_certificate),
        insecure: own.insecure || of_file.insecure,
        ..own
    }
}

fn with_connection(
    reader: &mut Reader,
    auth_url: Located<String>,
    credentials: Located<Credentials>,
    scope: Option<Scope>,
) -> Cloud {
    let insecure = reader.switch(opt::INSECURE);
    if insecure && auth_url.value.starts_with("https:") {
        let place = reader.store.place(opt::INSECURE, reader.store.lookup(opt::INSECURE).1);
        let remedy = "Remove it, and name the cloud's CA in cafile";
        reader.warn(&place, "is on, so anyone on the network can pose as Keystone", remedy);
    }
    Cloud {
        auth_url,
        credentials,
        scope,
        region: reader.text(opt::REGION_NAME),
        interface: reader.choice(opt::ENDPOINT_TYPE).map(|name| match name {
            Some("internal") => Interface::Internal,
            Some("admin") => Interface::Admin,
            _ => Interface::Public,
        }),
        ca_file: reader.file(opt::CA_FILE),
        client_certificate: client_certificate(reader, opt::CLIENT_CERTIFICATE, opt::CLIENT_KEY),
        insecure,
        timeout: reader.seconds(opt::TIMEOUT),
    }
}

fn auth_url(reader: &mut Reader) -> Located<String> {
    let url = reader.url(opt::AUTH_URL).map(Option::unwrap_or_default);
    if url.value.is_empty() {
        reader.missing(opt::AUTH_URL, "the URL of Keystone");
    } else if url.value.ends_with("/v2.0") {
        reader.error(&url.place, "version 2 of Keystone's API is not supported", "End the URL with /v3");
    }
    url
}

fn login(reader: &mut Reader) -> (Located<Credentials>, Option<Scope>) {
    let named = reader.choice(opt::AUTH_TYPE);
    let method = match named.value {
        Some("token" | "v3token") => Method::Token,
        Some("v3applicationcredential") => Method::ApplicationCredential,
        Some(_) => Method::Password,
        // `auth_type` is invalid, so we cannot know which other options are required.
        None if reader.has_error(&named.place) => {
            return (Located { value: Credentials::Token(SecretString::default()), place: named.place }, None);
        }
        None => likely_method(reader),
    };
    match method {
        Method::Password => {
            let user = user(reader);
            (secret(reader, opt::PASSWORD).map(|password| Credentials::Password { user, password }), scope(reader))
        }
        Method::Token => (secret(reader, opt::TOKEN).map(Credentials::Token), scope(reader)),
        Method::ApplicationCredential => {
            let scopes = [
                opt::PROJECT_ID,
                opt::PROJECT_NAME,
                opt::DOMAIN_ID,
                opt::DOMAIN_NAME,
                opt::TRUST_ID,
                opt::SYSTEM_SCOPE,
            ];
            reader.warn_if_set(&scopes, "an application credential belongs to one project");
            (application_credential(reader), None)
        }
    }
}

fn likely_method(reader: &Reader) -> Method {
    let given = |opt: &Opt| {
        reader.store.is_set(opt)
            || matches!(opt.kind, Kind::Secret(name) if reader.inputs().credentials.contains_key(name))
    };
    if given(opt::APPLICATION_ID) || given(opt::APPLICATION_NAME) {
        Method::ApplicationCredential
    } else if given(opt::PASSWORD) {
        Method::Password
    } else if given(opt::APPLICATION_SECRET) {
        Method::ApplicationCredential
    } else if given(opt::TOKEN) {
        Method::Token
    } else {
        Method::Password
    }
}

fn application_credential(reader: &mut Reader) -> Located<Credentials> {
    if let Some(id) = reader.text(opt::APPLICATION_ID).value {
        return secret(reader, opt::APPLICATION_SECRET).map(|secret| Credentials::ApplicationCredential { id, secret });
    }
    let Some(name) = reader.text(opt::APPLICATION_NAME).value else {
        reader.missing(opt::APPLICATION_ID, "the id that \"openstack application credential list\" shows");
        return secret(reader, opt::APPLICATION_SECRET).map(Credentials::Token);
    };
    let user = user(reader);
    secret(reader, opt::APPLICATION_SECRET).map(|secret| Credentials::NamedApplicationCredential { name, user, secret })
}

fn secret(reader: &mut Reader, opt: &Opt) -> Located<SecretString> {
    let secret = reader.secret(opt);
    if let (None, Kind::Secret(credential)) = (&secret.value, opt.kind) {
        let outside_the_unit = "outside the unit, with CREDENTIALS_DIRECTORY=/etc/credstore";
        reader.missing(opt, &format!("the secret, or pass the systemd credential {credential} ({outside_the_unit})"));
    }
    secret.map(Option::unwrap_or_default)
}

fn user(reader: &mut Reader) -> Identity {
    let user = identity(reader, [opt::USER_ID, opt::USERNAME], [opt::USER_DOMAIN_ID, opt::USER_DOMAIN_NAME]);
    user.map(|user| user.value).unwrap_or_else(|| {
        reader.missing(opt::USERNAME, "the OpenStack user to log in as");
        Identity::Id(String::new())
    })
}

/// In each pair of options the id comes first, and wins.
fn identity(reader: &mut Reader, [id, name]: [&Opt; 2], its_domain: [&Opt; 2]) -> Option<Located<Identity>> {
    if let Some(id) = reader.text(id).transpose() {
        return Some(id.map(Identity::Id));
    }
    let name = reader.text(name).transpose()?;
    let domain =
        domain(reader, its_domain).or_else(|| domain(reader, [opt::DEFAULT_DOMAIN_ID, opt::DEFAULT_DOMAIN_NAME]));
    let domain = domain.map(|domain| domain.value).unwrap_or_else(|| {
        let remedy = format!("Set {}", its_domain[1].name);
        reader.warn(&name.place, "has no domain, so Keystone's default domain is assumed", remedy);
        Domain::Id(KEYSTONE_DEFAULT_DOMAIN.to_owned())
    });
    Some(name.map(|name| Identity::Name { name, domain }))
}

fn domain(reader: &mut Reader, [id, name]: [&Opt; 2]) -> Option<Located<Domain>> {
    let by_id = reader.text(id).transpose().map(|id| id.map(Domain::Id));
    by_id.or_else(|| reader.text(name).transpose().map(|name| name.map(Domain::Name)))
}

fn scope(reader: &mut Reader) -> Option<Scope> {
    let project =
        identity(reader, [opt::PROJECT_ID, opt::PROJECT_NAME], [opt::PROJECT_DOMAIN_ID, opt::PROJECT_DOMAIN_NAME]);
    let mut scopes = [
        project.map(|project| project.map(Scope::Project)),
        domain(reader, [opt::DOMAIN_ID, opt::DOMAIN_NAME]).map(|domain| domain.map(Scope::Domain)),
        reader.text(opt::TRUST_ID).transpose().map(|trust| trust.map(Scope::Trust)),
        reader.choice(opt::SYSTEM_SCOPE).transpose().map(|system| system.map(|_| Scope::System)),
    ]
    .into_iter()
    .flatten();
    let first = scopes.next()?;
    if let Some(second) = scopes.next() {
        let Place { option, .. } = first.place;
        let cause = format!("cannot be combined with {option}, as a login has one scope");
        reader.error(&second.place, cause, "Remove one. A project's domain goes in project_domain_name");
    }
    Some(first.value)
}
