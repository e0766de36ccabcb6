//! Translates a host and a path into Octavia's L7 rules, and defines which match takes precedence.
//!
//! Every rule is a regular expression. Octavia's plain comparisons know nothing of path segments, DNS labels or ports,
//! and Octavia writes their values into HAProxy's configuration without escaping `#` or quotes.

use std::cmp::Reverse;
use std::fmt;

use crate::api::ingress::Path;
use crate::api::octavia::L7Rule;

const MAX_VALUE_LENGTH: usize = 255;

#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct Match {
    /// Empty matches any host.
    pub host: String,
    kind: Kind,
    /// A prefix is stored without a trailing slash.
    path: String,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
enum Kind {
    Exact,
    Prefix,
    /// Matches every request that no path matches.
    DefaultBackend,
}

/// Returns a regular expression that matches exactly this text. It contains no character that is special to Octavia's
/// templates or to HAProxy's parser.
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

/// Whether the host is a DNS name that is short enough for an L7 rule.
pub fn is_valid_host(host: &str) -> bool {
    is_dns_name(host) && host_rule(host).value.len() <= MAX_VALUE_LENGTH
}

/// Returns the wildcard that covers the host, such as `*.foo.com` for `bar.foo.com`.
pub fn wildcard_for(host: &str) -> Option<String> {
    host.split_once('.').map(|(_, domain)| format!("*.{domain}"))
}

impl Match {
    /// The error is the message for an Event.
    pub fn new(Path { host, path, is_exact, .. }: &Path) -> Result<Self, String> {
        let (kind, text) = if *is_exact { (Kind::Exact, &**path) } else { (Kind::Prefix, path.trim_end_matches('/')) };
        let whole = Self { host: host.clone(), kind, path: text.into() };
        let why = match () {
            () if !host.is_empty() && !is_dns_name(host) => "its host is no DNS name. Correct it",
            () if !text.starts_with('/') && (*is_exact || !text.is_empty()) => {
                "its path does not begin with /. Add one"
            }
            () if whole.rules().iter().any(|rule| rule.value.len() > MAX_VALUE_LENGTH) => {
                "it is too long for Octavia, whose rules take 255 characters. Shorten it"
            }
            () => return Ok(whole),
        };
        Err(format!("{whole} is left out, since {why}."))
    }

    /// Matches every request for the host that none of its paths matches.
    pub fn default_backend_of(host: &str) -> Self {
        Self { host: host.into(), kind: Kind::DefaultBackend, path: String::new() }
    }

    pub fn for_host(&self, host: &str) -> Self {
        Self { host: host.into(), ..self.clone() }
    }

    /// Returns a sort key that puts exact hosts first, then wildcards, and then the match for any host.
    pub fn generality(&self) -> (bool, bool) {
        (self.host.is_empty(), self.host.starts_with('*'))
    }

    /// Returns a sort key. Of all the matches for a request, the one with the lowest key wins.
    pub fn precedence(&self) -> impl Ord + use<> {
        (self.kind == Kind::DefaultBackend, self.generality(), self.kind, Reverse(self.path.len()), self.clone())
    }

    pub fn is_under(&self, prefix: &str) -> bool {
        self.path.strip_prefix(prefix).is_some_and(|rest| rest.is_empty() || rest.starts_with('/'))
    }

    /// Whether this match takes all the requests for its host that `wider` would get. `wider` is for the same host, a
    /// wildcard or any host.
    pub fn shadows(&self, wider: &Self) -> bool {
        match self.kind {
            Kind::Exact => wider.kind == Kind::Exact && wider.path == self.path,
            Kind::Prefix => wider.is_under(&self.path),
            Kind::DefaultBackend => wider.kind == Kind::DefaultBackend,
        }
    }

    /// Returns the L7 rules, all of which a request must match. There is always at least one, because Octavia ignores a
    /// policy without rules.
    pub fn rules(&self) -> Vec<L7Rule> {
        let host = (!self.host.is_empty()).then(|| host_rule(&self.host));
        let path = (host.is_none() || !self.path.is_empty()).then(|| self.path_rule());
        host.into_iter().chain(path).collect()
    }

    fn path_rule(&self) -> L7Rule {
        let end = if self.kind == Kind::Exact { "$" } else { "(/|$)" };
        rule("PATH", format!("^{}{end}", literal(&self.path)))
    }

    /// Returns an inverted rule that excludes the requests of `earlier` from this match, if the two overlap.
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
            Kind::DefaultBackend => write!(f, "The default backend of {host}"),
            kind => write!(f, "{kind:?} {path} of {host}"),
        }
    }
}
