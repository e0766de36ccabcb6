//! A call to one of the services and its outcome, whether it came over HTTP or from a test.

use std::fmt;

use serde_json::{Value, json};

use super::kind::{Kind, Service};

pub type Result<T> = std::result::Result<T, Refusal>;

const NOT_IMITATED: &str = "NotImitated";

pub struct Call<'a> {
    pub service: Service,
    pub method: &'a str,
    /// The segments after the service's root.
    pub path: &'a [&'a str],
    pub query: Vec<(String, String)>,
    pub body: Value,
    /// The revision number in the header `If-Match`.
    pub revision: Option<u64>,
}

impl Call<'_> {
    pub fn parameter(&self, name: &str) -> Option<&str> {
        self.query.iter().find(|(key, _)| key == name).map(|(_, value)| value.as_str())
    }

    /// The fields that the body holds under `key`.
    pub fn fields(&self, key: &str) -> Result<&Value> {
        let fields = self.body.get(key).filter(|fields| fields.is_object());
        fields.ok_or_else(|| Refusal::new(400, "HTTPBadRequest", format!("Unable to find '{key}' in request body")))
    }

    /// Refuses any parameter but these.
    pub fn allow_parameters(&self, known: &[&str]) -> Result<()> {
        match self.query.iter().find(|(name, _)| !known.contains(&name.as_str())) {
            Some((name, _)) => Err(Refusal::not_imitated(format!("the parameter {name}"))),
            None => Ok(()),
        }
    }
}

pub fn parse_query(query: &str) -> Vec<(String, String)> {
    form_urlencoded::parse(query.as_bytes()).into_owned().collect()
}

/// Whom a token stands for.
#[derive(Clone, Default)]
pub struct Caller {
    pub user: String,
    pub project: String,
    pub roles: Vec<String>,
}

impl Caller {
    /// An administrator who has no user, as when one service calls another.
    pub fn admin_of(project: &str) -> Self {
        Self { user: String::new(), project: project.into(), roles: vec!["admin".into()] }
    }

    pub fn is_admin(&self) -> bool {
        self.roles.iter().any(|role| role == "admin")
    }

    /// Whether the caller has this role or is an administrator.
    pub fn acts_as(&self, role: &str) -> bool {
        self.roles.iter().any(|own| own == role || own == "admin")
    }
}

pub struct Reply {
    pub status: u16,
    pub body: Value,
    /// The token that a login has issued.
    pub token: Option<String>,
}

impl Reply {
    pub fn new(status: u16, body: Value) -> Self {
        Self { status, body, token: None }
    }

    /// The body holds `value` under `key`. Unlike `json!`, this does not copy the value.
    pub fn under(status: u16, key: &str, value: Value) -> Self {
        Self::new(status, Value::Object([(key.to_owned(), value)].into_iter().collect()))
    }

    pub fn no_content() -> Self {
        Self::new(204, Value::Null)
    }
}

/// An answer with a status of 400 or more.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Refusal {
    pub status: u16,
    /// Neutron's type of error, such as `OverQuota`. The other services have none.
    pub kind: String,
    pub message: String,
}

impl Refusal {
    pub(super) fn new(status: u16, kind: &str, message: impl Into<String>) -> Self {
        Self { status, kind: kind.into(), message: message.into() }
    }

    pub(super) fn untyped(status: u16, message: impl Into<String>) -> Self {
        Self::new(status, "", message)
    }

    pub(super) fn not_imitated(what: impl fmt::Display) -> Self {
        Self::new(501, NOT_IMITATED, format!("The stand-in does not imitate {what}."))
    }

    pub(super) fn is_not_imitated(&self) -> bool {
        self.kind == NOT_IMITATED
    }

    pub(super) fn unauthorized() -> Self {
        Self::untyped(401, "The request you have made requires authentication.")
    }

    pub(super) fn not_found(kind: Kind, id: &str) -> Self {
        let noun = kind.noun();
        let message = match (kind.service(), kind) {
            (Service::Keystone, _) => return Self::untyped(404, format!("Could not find {noun}: {id}.")),
            (Service::Octavia, _) => return Self::untyped(404, format!("{noun} {id} not found.")),
            (Service::Barbican, _) => return Self::untyped(404, "Secret not found."),
            (_, Kind::SecurityGroup | Kind::SecurityGroupRule) => format!("{noun} {id} does not exist"),
            (_, Kind::Router | Kind::FloatingIp) => format!("{noun} {id} could not be found"),
            _ => format!("{noun} {id} could not be found."),
        };
        Self::new(404, &format!("{kind:?}NotFound").replace("FloatingIp", "FloatingIP"), message)
    }

    /// Each service has its own format. Keystone's middleware answers for all of them when it refuses a token.
    pub(super) fn body(&self, service: Service) -> Value {
        let Self { status, kind, message } = self;
        match service {
            _ if *status == 401 => json!({"error": {"code": status, "message": message}}),
            Service::Keystone => json!({"error": {"code": status, "message": message}}),
            Service::Neutron => json!({"NeutronError": {"type": kind, "message": message, "detail": ""}}),
            Service::Octavia => {
                let side = if *status < 500 { "Client" } else { "Server" };
                json!({"faultcode": side, "faultstring": message, "debuginfo": null})
            }
            Service::Barbican => json!({"code": status, "description": message}),
        }
    }
}

impl fmt::Display for Refusal {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{} {}: {}", self.status, self.kind, self.message)
    }
}
