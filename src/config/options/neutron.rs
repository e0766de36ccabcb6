//! `[neutron]`: the login to Keystone, which serves for every OpenStack API.

use super::{Kind, Opt, moot, option, path, seconds, switch, text};

const AUTH_TYPES: Kind = Kind::Choice {
    supported: &["password", "v3password", "token", "v3token", "v3applicationcredential"],
    unsupported: &[],
};
const INTERFACES: Kind = Kind::Choice { supported: &["public", "internal", "admin"], unsupported: &[] };

const fn secret(name: &'static str, credential: &'static str) -> Opt {
    option(name, Kind::Secret(credential)).login()
}

section! {
    "neutron";

    /// The URL of Keystone.
    AUTH_URL = option("auth_url", Kind::Url).login().essential("https://keystone.example.org:5000/v3");
    /// The user to log in as.
    USERNAME = text("username").formerly(&["user_name"]).login().essential("kuryr");
    /// The user's password. Write `$$` for a dollar sign.
    PASSWORD = secret("password", "kuryr.password").essential("<password>");
    /// The user's domain.
    USER_DOMAIN_NAME = text("user_domain_name").login().essential("Default");
    /// The project to log in to.
    PROJECT_NAME = text("project_name").formerly(&["tenant_name"]).login().essential("kuryr");
    /// The project's domain.
    PROJECT_DOMAIN_NAME = text("project_domain_name").login().essential("Default");
    /// How to log in. If unset, it follows from the secret that is given.
    AUTH_TYPE = option("auth_type", AUTH_TYPES).formerly(&["auth_plugin"]).login();
    /// Replaces `username` and its domain.
    USER_ID = text("user_id").login();
    /// Replaces `user_domain_name`.
    USER_DOMAIN_ID = text("user_domain_id").login();
    /// Replaces `project_name` and its domain.
    PROJECT_ID = text("project_id").formerly(&["tenant_id"]).login();
    /// Replaces `project_domain_name`.
    PROJECT_DOMAIN_ID = text("project_domain_id").login();
    /// The domain of a user or project that is given none.
    DEFAULT_DOMAIN_NAME = text("default_domain_name").login();
    /// Replaces `default_domain_name`.
    DEFAULT_DOMAIN_ID = text("default_domain_id").login();
    /// A domain to log in to, instead of a project.
    DOMAIN_NAME = text("domain_name").login();
    /// Replaces `domain_name`.
    DOMAIN_ID = text("domain_id").login();
    /// A trust to log in with, instead of a project.
    TRUST_ID = text("trust_id").login();
    /// Log in to the whole system, instead of a project.
    SYSTEM_SCOPE = option("system_scope", Kind::Choice { supported: &["all"], unsupported: &[] }).login();
    /// A Keystone token to log in with. The login ends when it expires.
    TOKEN = secret("token", "kuryr.token");
    /// An application credential to log in with.
    APPLICATION_ID = text("application_credential_id").login();
    /// Together with a user, replaces `application_credential_id`.
    APPLICATION_NAME = text("application_credential_name").login();
    /// The secret of the application credential.
    APPLICATION_SECRET = secret("application_credential_secret", "kuryr.application_credential_secret");
    /// Read the options above from this section instead.
    AUTH_SECTION = text("auth_section").controller().reloadable();
    /// The region whose endpoints to use, if the catalog has several.
    REGION_NAME = text("region_name").controller().reloadable();
    /// Which of the catalog's endpoints to use.
    ENDPOINT_TYPE = option("endpoint_type", INTERFACES).default("public").controller().reloadable();
    /// The CA that signed OpenStack's certificates, in PEM format, if the system does not trust it.
    CA_FILE = path("cafile").controller().reloadable();
    /// A client certificate in PEM format.
    CLIENT_CERTIFICATE = path("certfile").controller().reloadable();
    /// The key of the client certificate, if it has a file of its own.
    CLIENT_KEY = path("keyfile").controller().reloadable();
    /// Do not verify OpenStack's certificates.
    INSECURE = switch("insecure", false).controller().reloadable();
    /// Seconds that one request to OpenStack may last.
    TIMEOUT = seconds("timeout", "60").controller().reloadable();

    unused: [
        moot("collect_timing"),
        moot("split_loggers"),
        moot("enable_dhcp"),
        moot("default_subnetpool_v4"),
        moot("default_subnetpool_v6"),
        moot("vif_plugging_is_fatal"),
        moot("vif_plugging_timeout"),
    ]
}
