//! A host and a path as Octavia's rules.
//!
//! Every rule is a regular expression. The plain comparisons know no segments, labels or ports, and Octavia writes
//! their values into HAProxy's file without escaping `#` or quotes.

use std::cmp::Reverse;
use std::fmt;

use crate::api::ingress::Path;
use crate::api::octavia::L7Rule;

const LONGEST_VALUE: usize = 255;

#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct Match {
    /// Empty: any.
    pub host: String,
    kind: Kind,
    /// A prefix has no slash at its end.
    path: String,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
enum Kind {
    Exact,
    Prefix,
    /// A default backend.
    Rest,
}

/// An expression for just this text, made of nothing that a template or HAProxy's parser would read.
fn literal(text: &str) -> String {
    let escape = |byte: u8| match byte {
        b'.' => "[.]".into(),
        _ if byte.is_ascii_alphanumeric() || b"/_-~%".contains(&byte) => char::from(byte).to_string(),
        _ => format!("\\x{byte:02x}"),
    };
    text.bytes().map(escape).collect()
}

fn rule(r#type: &str, value: String) -> L7Rule {
    L7Rule { r#type: r#type.into(), compare_type: "REGEX".into(), value, invert: false, admin_state_up: true }
}

fn host_rule(host: &str) -> L7Rule {
    let name = match host.strip_prefix('*') {
        Some(domain) => format!("[^.]+{}", literal(domain)),
        None => literal(host),
    };
    rule("HOST_NAME", format!("^{name}(:[0-9]+)?$"))
}

fn is_dns_name(host: &str) -> bool {
    let is_label = |it: &str| !it.is_empty() && it.bytes().all(|byte| byte.is_ascii_alphanumeric() || byte == b'-');
    host.strip_prefix("*.").unwrap_or(host).split('.').all(is_label)
}

/// Whether Octavia can have a rule for it.
pub fn is_host(host: &str) -> bool {
    is_dns_name(host) && host_rule(host).value.len() <= LONGEST_VALUE
}

/// `*.foo.com` for `bar.foo.com`.
pub fn wildcard_over(host: &str) -> Option<String> {
    host.split_once('.').map(|(_, domain)| format!("*.{domain}"))
}

impl Match {
    /// `Err` is a sentence for an Event.
    pub fn new(Path { host, path, is_exact, .. }: &Path) -> Result<Self, String> {
        let (kind, text) = if *is_exact { (Kind::Exact, &**path) } else { (Kind::Prefix, path.trim_end_matches('/')) };
        let whole = Self { host: host.clone(), kind, path: text.into() };
        let why = match () {
            () if !host.is_empty() && !is_dns_name(host) => "its host is no DNS name. Correct it",
            () if !text.starts_with('/') && (*is_exact || !text.is_empty()) => {
                "its path does not begin with /. Add one"
            }
            () if whole.rules().iter().any(|rule| rule.value.len() > LONGEST_VALUE) => {
                "it is too long for Octavia, whose rules take 255 characters. Shorten it"
            }
            () => return Ok(whole),
        };
        Err(format!("{whole} is left out, since {why}."))
    }

    /// All requests for the host that no path has matched.
    pub fn rest_of(host: &str) -> Self {
        Self { host: host.into(), kind: Kind::Rest, path: String::new() }
    }

    pub fn for_host(&self, host: &str) -> Self {
        Self { host: host.into(), ..self.clone() }
    }

    /// Least for a single host, and greatest for any host.
    pub fn generality(&self) -> (bool, bool) {
        (self.host.is_empty(), self.host.starts_with('*'))
    }

    /// Of the matches that a request has, the least gets it.
    pub fn precedence(&self) -> impl Ord + use<> {
        (self.kind == Kind::Rest, self.generality(), self.kind, Reverse(self.path.len()), self.clone())
    }

    pub fn is_under(&self, prefix: &str) -> bool {
        self.path.strip_prefix(prefix).is_some_and(|rest| rest.is_empty() || rest.starts_with('/'))
    }

    /// Whether it leaves no request of its host to `wider`, which is for the same host or for more.
    pub fn shadows(&self, wider: &Self) -> bool {
        match self.kind {
            Kind::Exact => wider.kind == Kind::Exact && wider.path == self.path,
            Kind::Prefix => wider.is_under(&self.path),
            Kind::Rest => wider.kind == Kind::Rest,
        }
    }

    /// All must hold. There is one at least, since Octavia leaves out a policy with none.
    pub fn rules(&self) -> Vec<L7Rule> {
        let host = (!self.host.is_empty()).then(|| host_rule(&self.host));
        let path = (host.is_none() || !self.path.is_empty()).then(|| self.path_rule());
        host.into_iter().chain(path).collect()
    }

    fn path_rule(&self) -> L7Rule {
        let end = if self.kind == Kind::Exact { "$" } else { "(/|$)" };
        rule("PATH", format!("^{}{end}", literal(&self.path)))
    }

    /// A rule that keeps from this match what the `earlier` one is to get, if there is any such request.
    pub fn except(&self, earlier: &Self) -> Option<L7Rule> {
        (earlier.host == self.host && earlier.is_under(&self.path))
            .then(|| L7Rule { invert: true, ..earlier.path_rule() })
    }
}

impl fmt::Display for Match {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let host = if self.host.is_empty() { "any host" } else { &self.host };
        let path = if self.path.is_empty() { "/" } else { &self.path };
        let [host, path] = [host, path].map(|text| format!("{:.100}", text.escape_default().to_string()));
        match self.kind {
            Kind::Rest => write!(f, "The default backend of {host}"),
            kind => write!(f, "{kind:?} {path} of {host}"),
        }
    }
}
