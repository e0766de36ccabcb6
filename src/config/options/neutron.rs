//! `[neutron]`: the Keystone login, which is used for every OpenStack API.

use super::{Kind, Opt, ignored, option, path, seconds, switch, text};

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
    /// The user's password. Write each dollar sign as `$$`.
    PASSWORD = secret("password", "kuryr.password").essential("<password>");
    /// The name of the user's domain.
    USER_DOMAIN_NAME = text("user_domain_name").login().essential("Default");
    /// The project to log in to.
    PROJECT_NAME = text("project_name").formerly(&["tenant_name"]).login().essential("kuryr");
    /// The name of the project's domain.
    PROJECT_DOMAIN_NAME = text("project_domain_name").login().essential("Default");
    /// How to log in. If this is unset, the method follows from which secret is set.
    AUTH_TYPE = option("auth_type", AUTH_TYPES).formerly(&["auth_plugin"]).login();
    /// The id of the user. It is used instead of `username` and the user's domain.
    USER_ID = text("user_id").login();
    /// The id of the user's domain. It is used instead of `user_domain_name`.
    USER_DOMAIN_ID = text("user_domain_id").login();
    /// The id of the project. It is used instead of `project_name` and the project's domain.
    PROJECT_ID = text("project_id").formerly(&["tenant_id"]).login();
    /// The id of the project's domain. It is used instead of `project_domain_name`.
    PROJECT_DOMAIN_ID = text("project_domain_id").login();
    /// The name of the domain to use for a user or a project whose own domain is not set.
    DEFAULT_DOMAIN_NAME = text("default_domain_name").login();
    /// The id of the default domain. It is used instead of `default_domain_name`.
    DEFAULT_DOMAIN_ID = text("default_domain_id").login();
    /// The name of a domain to log in to, instead of a project.
    DOMAIN_NAME = text("domain_name").login();
    /// The id of the domain to log in to. It is used instead of `domain_name`.
    DOMAIN_ID = text("domain_id").login();
    /// The id of a trust to log in with, instead of a project.
    TRUST_ID = text("trust_id").login();
    /// Log in with system scope, instead of to a project.
    SYSTEM_SCOPE = option("system_scope", Kind::Choice { supported: &["all"], unsupported: &[] }).login();
    /// A Keystone token to log in with. The controller can no longer log in once this token has expired.
    TOKEN = secret("token", "kuryr.token");
    /// The id of an application credential to log in with.
    APPLICATION_ID = text("application_credential_id").login();
    /// The name of an application credential. Together with a user, it can be given instead of
    /// `application_credential_id`.
    APPLICATION_NAME = text("application_credential_name").login();
    /// The secret of the application credential.
    APPLICATION_SECRET = secret("application_credential_secret", "kuryr.application_credential_secret");
    /// The name of another section from which to read the login options above.
    AUTH_SECTION = text("auth_section").controller().reloadable();
    /// The path of a `clouds.yaml` from which to read the login, instead of the options above. The options below
    /// override what it says, if you set them.
    CLOUDS_FILE = path("clouds_file").controller().reloadable();
    /// The name of the cloud in `clouds_file`. You need not set it if the file has only one.
    CLOUD = text("cloud").controller().reloadable();
    /// The region whose endpoints to use, if Keystone's catalog has several regions.
    REGION_NAME = text("region_name").controller().reloadable();
    /// Which kind of endpoint to use from Keystone's catalog.
    ENDPOINT_TYPE = option("endpoint_type", INTERFACES).default("public").controller().reloadable();
    /// The file that holds the certificate of the CA that signed OpenStack's certificates, in PEM format. Set this if
    /// the system does not trust that CA.
    CA_FILE = path("cafile").controller().reloadable();
    /// The file that holds a client certificate, in PEM format.
    CLIENT_CERTIFICATE = path("certfile").controller().reloadable();
    /// The file that holds the client certificate's key. Leave this unset if the key is in the certificate's file.
    CLIENT_KEY = path("keyfile").controller().reloadable();
    /// Do not verify OpenStack's certificates.
    INSECURE = switch("insecure", false).controller().reloadable();
    /// How many seconds one request to OpenStack may take.
    TIMEOUT = seconds("timeout", "60").controller().reloadable();

    unused: [
        ignored("collect_timing"),
        ignored("split_loggers"),
        ignored("enable_dhcp"),
        ignored("default_subnetpool_v4"),
        ignored("default_subnetpool_v6"),
        ignored("vif_plugging_is_fatal"),
        ignored("vif_plugging_timeout"),
    ]
}
