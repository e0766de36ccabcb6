//! Converts the text of one value to its type. An [`InvalidValue`] never quotes the text; the reader adds it where that
//! is safe.

use std::net::{IpAddr, Ipv4Addr, SocketAddr};

use reqwest::Url;

use super::options::Kind;
use super::{OvsdbAddress, Place, Problem};

pub const MASK: &str = "****";
const OVSDB_PORT: u16 = 6640;

/// The cause and the remedy of a problem with a value. [`Self::at`] adds the place, which makes it a [`Problem`].
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct InvalidValue {
    pub cause: String,
    pub remedy: String,
}

impl InvalidValue {
    pub fn new(cause: impl Into<String>, remedy: impl Into<String>) -> Self {
        Self { cause: cause.into(), remedy: remedy.into() }
    }

    pub fn at(&self, place: &Place) -> Problem {
        place.problem(&self.cause, &self.remedy)
    }
}

/// A value without its quotes and comments, and a warning if removing them involved a guess.
pub struct Cleaned {
    pub text: String,
    pub warning: Option<InvalidValue>,
}

impl Cleaned {
    pub fn verbatim(text: &str) -> Self {
        Self { text: text.to_owned(), warning: None }
    }
}

pub fn clean(written: &str, secret: bool) -> Cleaned {
    let mut guess = None;
    let mut lines = Vec::new();
    for (index, line) in written.split('\n').enumerate() {
        let unquote = |line| if index == 0 { unquoted(line) } else { None };
        if let Some(inner) = unquote(line) {
            lines.push(inner);
        } else if secret {
            if comment_start(line).is_some_and(|start| start > 0) {
                guess = Some(InvalidValue::new(
                    "what looks like a comment is read as part of the secret",
                    "Put the secret in quotes if that is right, or else move the comment to a line of its own",
                ));
            }
            lines.push(line);
        } else if let Some(start) = comment_start(line) {
            guess = Some(InvalidValue::new(
                "the end of the value is read as a comment",
                "Move the comment to a line of its own, or put the value in quotes to keep all of it",
            ));
            let line = line[..start].trim_end();
            lines.push(unquote(line).unwrap_or(line));
        } else if let Some(inner) = line.strip_prefix(['“', '‘']).and_then(|line| line.strip_suffix(['”', '’']))
        {
            guess = Some(InvalidValue::new("the curly quotes around the value are ignored", "Remove them"));
            lines.push(inner);
        } else {
            lines.push(line);
        }
    }
    lines.retain(|line| !line.is_empty());
    Cleaned { text: lines.join("\n"), warning: guess }
}

fn unquoted(line: &str) -> Option<&str> {
    let quote = line.chars().next().filter(|first| matches!(first, '"' | '\''))?;
    let rest = line.strip_prefix(quote)?;
    if rest.is_empty() { Some(rest) } else { rest.strip_suffix(quote) }
}

/// Finds the first `#` or `;` that starts a word. If the line opens with a quote, the quoted part is skipped.
fn comment_start(line: &str) -> Option<usize> {
    let quoted = ['"', '\''].into_iter().find_map(|quote| line.strip_prefix(quote)?.find(quote)).unwrap_or(0);
    line.match_indices(['#', ';'])
        .map(|(start, _)| start)
        .find(|&start| start >= quoted && (start == 0 || line[..start].ends_with(char::is_whitespace)))
}

/// Rejects a value that runs on into the next line by mistake, or that still holds a placeholder.
pub fn check_shape(text: &str, kind: Kind) -> Result<(), InvalidValue> {
    if text.contains('\n')
        && (kind != Kind::List || text.lines().skip(1).any(|line| line.contains('=') || line.contains(": ")))
    {
        return Err(InvalidValue::new(
            "the value runs on into the indented line below it",
            "Remove that line's indent",
        ));
    }
    let placeholder = match kind {
        Kind::Secret(_) => false,
        Kind::Url | Kind::Path => contains_placeholder(text),
        Kind::List => is_placeholder(text) || list(text).iter().any(|item| is_placeholder(item)),
        _ => is_placeholder(text),
    };
    if placeholder {
        return Err(InvalidValue::new("a placeholder was left in the value", "Replace it with the real value"));
    }
    Ok(())
}

const PLACEHOLDER_BRACKETS: [(char, char); 2] = [('{', '}'), ('<', '>')];

pub fn is_placeholder(text: &str) -> bool {
    PLACEHOLDER_BRACKETS.iter().any(|&(open, close)| text.starts_with(open) && text.ends_with(close))
}

fn contains_placeholder(text: &str) -> bool {
    PLACEHOLDER_BRACKETS
        .iter()
        .any(|&(open, close)| text.split_once(open).is_some_and(|(_, rest)| rest.contains(close)))
}

pub fn switch(text: &str) -> Result<bool, InvalidValue> {
    match text.to_ascii_lowercase().as_str() {
        "true" | "yes" | "on" | "1" => Ok(true),
        "false" | "no" | "off" | "0" => Ok(false),
        _ => Err(InvalidValue::new("the value is neither true nor false", "Write true or false")),
    }
}

pub fn number(text: &str, min: u32, max: u32) -> Result<u32, InvalidValue> {
    // Python allows single underscores between digits.
    let well_grouped = text.split('_').all(|group| group.ends_with(|c: char| c.is_ascii_digit()));
    let number = text.replace('_', "").parse().ok().filter(|number| well_grouped && (min..=max).contains(number));
    number.ok_or_else(|| {
        InvalidValue::new(format!("the value is not a whole number from {min} to {max}"), "Write one, with no unit")
    })
}

/// Splits a list into its items, without duplicates.
pub fn list(text: &str) -> Vec<String> {
    let mut seen = std::collections::BTreeSet::new();
    text.split([',', '\n'])
        .map(str::trim)
        .filter(|item| !item.is_empty() && seen.insert(*item))
        .map(Into::into)
        .collect()
}

pub fn choice(text: &str, supported: &[&'static str], unsupported: &[&str]) -> Result<&'static str, InvalidValue> {
    if let Some(found) = supported.iter().find(|name| name.eq_ignore_ascii_case(text)) {
        return Ok(found);
    }
    let cause = if unsupported.iter().any(|name| name.eq_ignore_ascii_case(text)) {
        "the value is not supported by this release"
    } else {
        "the value is not one of the choices"
    };
    Err(InvalidValue::new(cause, format!("Use {}", supported.join(" or "))))
}

/// Checks an http or https URL, and returns it without user, password and trailing slash.
pub fn url(text: &str) -> Result<String, InvalidValue> {
    let bad = |cause: &str| InvalidValue::new(cause, "Write it like https://host:port");
    let Some((scheme, rest)) = text.split_once("://") else {
        return Err(bad("the URL does not start with http:// or https://"));
    };
    let scheme = scheme.to_ascii_lowercase();
    if scheme != "http" && scheme != "https" {
        return Err(bad("the URL does not start with http:// or https://"));
    }
    let address = rest.rsplit('@').next().unwrap_or(rest).trim_end_matches('/');
    let url = format!("{scheme}://{address}");
    match Url::parse(&url) {
        Err(error) => Err(bad(&format!("the URL is malformed ({error})"))),
        Ok(_) if url.contains(['?', '#']) => Err(bad("the URL has a query or a fragment")),
        // `Url` silently corrects mistakes such as spaces, which the HTTP client would then refuse.
        Ok(_) if address.starts_with('/') || url.parse::<http::Uri>().is_err() => Err(bad("the URL is malformed")),
        Ok(_) => Ok(url),
    }
}

/// Hides a URL's user and password, even if the URL is malformed.
pub fn mask_userinfo(text: &str, kind: Kind) -> String {
    let Some((before, host)) = text.rsplit_once('@') else { return text.to_owned() };
    match before.split_once("://") {
        Some((scheme, _)) => format!("{scheme}://{MASK}@{host}"),
        None if kind == Kind::Url => format!("{MASK}@{host}"),
        None => text.to_owned(),
    }
}

pub fn ovsdb_address(text: &str) -> Result<OvsdbAddress, InvalidValue> {
    let tcp = |address: &str| {
        let address = address.replacen("localhost", &Ipv4Addr::LOCALHOST.to_string(), 1);
        let without_port =
            || address.trim_matches(['[', ']']).parse().map(|ip: IpAddr| SocketAddr::new(ip, OVSDB_PORT));
        address.parse().or_else(|_| without_port()).ok()
    };
    let address = match text.split_once(':') {
        Some(("unix", path)) if path.starts_with('/') => Some(OvsdbAddress::Unix(path.into())),
        Some(("tcp", address)) => tcp(address).map(OvsdbAddress::Tcp),
        _ => None,
    };
    address.ok_or_else(|| {
        InvalidValue::new("the value is not unix:PATH or tcp:IP:PORT", "Write it like unix:/run/openvswitch/db.sock")
    })
}

/// Returns the candidate that `name` is most likely a misspelling of.
pub fn nearest<T>(name: &str, candidates: impl IntoIterator<Item = (&'static str, T)>) -> Option<T> {
    let tolerance = name.len().div_ceil(3).min(6);
    candidates
        .into_iter()
        .filter(|(candidate, _)| candidate.len().abs_diff(name.len()) <= tolerance)
        .map(|(candidate, item)| (strsim::osa_distance(name, candidate), item))
        .filter(|(distance, _)| *distance <= tolerance)
        .min_by_key(|(distance, _)| *distance)
        .map(|(_, item)| item)
}
