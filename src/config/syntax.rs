//! Splits a file into entries.
//!
//! rust-ini does the parsing, but it knows no line numbers, joins a line that lacks a separator to the next, and
//! reads a backslash as an escape. So a pre-scan first checks, numbers and pads each line. No message here quotes a
//! line, since any line may be part of a secret.

use std::fmt::Write;
use std::path::Path;

use ini::{Ini, ParseOption};

use super::{Origin, Problem, Report};

/// With this many errors, the file is probably not a configuration file at all.
const MAX_SYNTAX_ERRORS: usize = 10;

/// One assignment as it was written. The value still has its quotes, comments and `$` signs.
#[derive(Clone, PartialEq, Eq)]
#[cfg_attr(test, derive(Debug))]
pub struct Entry {
    pub section: String,
    pub key: String,
    pub value: String,
    pub origin: Origin,
}

pub fn parse(path: &Path, bytes: &[u8], report: &mut Report) -> Vec<Entry> {
    let mut scan = Scan { path, report, numbered: String::new(), line: 0, in_section: false, open_indent: None };
    let errors_before = scan.report.errors.len();
    for (index, line) in decode(bytes).replace("\r\n", "\n").split(['\n', '\r']).enumerate() {
        scan.line = index + 1;
        scan.take(line);
        if scan.report.errors.len() - errors_before >= MAX_SYNTAX_ERRORS {
            break;
        }
    }
    let dialect = ParseOption {
        enabled_quote: false,
        enabled_escape: false,
        enabled_indented_mutiline_value: true,
        ..ParseOption::default()
    };
    let entries = Ini::load_from_str_opt(&scan.numbered, dialect).ok().and_then(|ini| entries(path, &ini));
    entries.unwrap_or_else(|| {
        report.errors.push(Problem::new(
            path.display(),
            "is not an INI file",
            "Compare it with the shipped kuryr.conf",
        ));
        Vec::new()
    })
}

/// Decodes UTF-8, or the encoding that a byte order mark indicates. Invalid bytes become
/// [`char::REPLACEMENT_CHARACTER`].
pub fn decode(bytes: &[u8]) -> String {
    encoding_rs::UTF_8.decode(bytes).0.into_owned()
}

fn entries(path: &Path, ini: &Ini) -> Option<Vec<Entry>> {
    let mut numbered = Vec::new();
    for (section, properties) in ini {
        for (key, value) in properties {
            let (line, key) = key.split_once(' ')?;
            let line: usize = line.parse().ok()?;
            let origin = Origin::File { path: path.to_owned(), line };
            numbered.push((line, Entry { section: section?.into(), key: key.into(), value: value.into(), origin }));
        }
    }
    numbered.sort_by_key(|(line, _)| *line);
    Some(numbered.into_iter().map(|(_, entry)| entry).collect())
}

struct Scan<'a> {
    path: &'a Path,
    report: &'a mut Report,
    /// The text that rust-ini will parse, in which each key has its line number in front.
    numbered: String,
    line: usize,
    in_section: bool,
    /// The indentation of the assignment that a more deeply indented line would continue.
    open_indent: Option<usize>,
}

impl Scan<'_> {
    fn take(&mut self, line: &str) {
        // Files joined with `cat` have byte order marks in the middle too.
        let line = line.trim_start_matches('\u{feff}');
        let indent = line.len() - line.trim_start_matches([' ', '\t']).len();
        let text = line.trim();
        let continues = !text.is_empty() && self.open_indent.is_some_and(|open| indent > open);
        if !continues {
            self.open_indent = None;
            if text.is_empty() || is_comment(text) {
                return;
            }
        }
        if text.contains(|c: char| c == char::REPLACEMENT_CHARACTER || (c.is_control() && !c.is_whitespace())) {
            self.error("this line is not plain UTF-8 text", "Save the file as UTF-8, without control characters");
        } else if continues {
            let _ = writeln!(self.numbered, " {text} ");
        } else {
            if indent > 0 {
                self.warn("this line is indented but continues no value, so it is read by itself", "Remove the indent");
            }
            match text.strip_prefix('[') {
                Some(header) => self.header(header, indent),
                None => self.assignment(text, indent),
            }
        }
    }

    fn header(&mut self, header: &str, indent: usize) {
        self.in_section = true;
        let Some((name, rest)) = header.split_once(']').filter(|(name, _)| !name.trim().is_empty()) else {
            // A placeholder section keeps the options below from being reported as well.
            self.numbered.push_str("[?]\n");
            return self.error("this is not a whole section header", "Write it like [kubernetes]");
        };
        let _ = writeln!(self.numbered, "[{name} ]");
        if name != name.trim() {
            self.warn("the spaces around the section name are ignored", "Remove them");
        }
        let rest = rest.trim();
        if is_comment(rest) {
            self.warn("the text after the section name is read as a comment", "Move it to a line of its own");
        } else if rest.contains(['=', ':']) {
            self.warn("the text after the section name is read as an option", "Move it to a line of its own");
            self.assignment(rest, indent);
        } else if !rest.is_empty() {
            self.error("there is stray text after the section name", "Remove it");
        }
    }

    fn assignment(&mut self, text: &str, indent: usize) {
        match text.split_once(['=', ':']) {
            None => {
                self.error("this line has no \"=\"", "Write it as name = value, or start it with # if it is a comment")
            }
            Some((key, _)) if key.trim().is_empty() => self.error("this value has no name", "Write it as name = value"),
            Some(_) if !self.in_section => {
                self.error("this option is in no section", "Put a header such as [kubernetes] or [DEFAULT] above it");
            }
            Some((key, value)) => {
                let _ = writeln!(self.numbered, "{} {} ={value} ", self.line, key.trim());
                self.open_indent = Some(indent);
            }
        }
    }

    fn problem(&self, cause: &str, remedy: &str) -> Problem {
        Problem::new(Origin::File { path: self.path.to_owned(), line: self.line }, cause, remedy)
    }

    fn error(&mut self, cause: &str, remedy: &str) {
        self.report.errors.push(self.problem(cause, remedy));
    }

    fn warn(&mut self, cause: &str, remedy: &str) {
        self.report.warn(self.problem(cause, remedy));
    }
}

fn is_comment(text: &str) -> bool {
    text.starts_with(['#', ';'])
}
