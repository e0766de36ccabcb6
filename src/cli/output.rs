//! Prints a command's output: either text for people, in colour on a terminal, or one JSON object for programs.

use std::fmt::Display;
use std::io;
use std::io::{IsTerminal, Write};
use std::sync::Mutex;
use std::time::Duration;

use anstyle::{AnsiColor, Style};
use indicatif::ProgressBar;
use serde::Serialize;
use serde_json::{Map, Value, json};

use crate::api::findings::{Finding, Verdict};
use crate::runtime::lock;

/// The JSON object that is being built. It exists only with `-o json`, which prints nothing until the end.
static DOCUMENT: Mutex<Option<Map<String, Value>>> = Mutex::new(None);
static SPINNER: Mutex<Option<ProgressBar>> = Mutex::new(None);
/// The first error in writing the output. The command carries on, because stopping half way would be worse.
static WRITE_ERROR: Mutex<Option<io::Error>> = Mutex::new(None);

const GAP: &str = "   ";
const BOLD: Style = Style::new().bold();
const FAINT: Style = Style::new().dimmed();

#[derive(Clone, Copy, Default, PartialEq, clap::ValueEnum)]
pub enum Format {
    #[default]
    Text,
    Json,
}

pub fn begin(format: Format) {
    *lock(&DOCUMENT) = (format == Format::Json).then(Map::new);
}

pub fn is_json() -> bool {
    lock(&DOCUMENT).is_some()
}

/// Prints the JSON object, if there is one. It fails if any output could not be written.
pub fn end() -> io::Result<()> {
    let document = lock(&DOCUMENT).take();
    document.inspect(|document| text(format_args!("{:#}\n", json!(document))));
    // A reader that closes the pipe early, such as `head`, is not a failure.
    lock(&WRITE_ERROR).take().filter(|error| error.kind() != io::ErrorKind::BrokenPipe).map_or(Ok(()), Err)
}

/// Prints text exactly as given. With `-o json` it prints nothing.
pub fn text(text: impl Display) {
    if is_json() {
        return;
    }
    let write = || {
        let mut out = anstream::stdout();
        write!(out, "{text}").and_then(|()| out.flush())
    };
    if let Err(error) = lock(&SPINNER).as_ref().map_or_else(write, |spinner| spinner.suspend(write)) {
        lock(&WRITE_ERROR).get_or_insert(error);
    }
}

/// Sets a key of the JSON object. Without `-o json` it does nothing.
pub fn set_json_key(name: &str, value: impl Serialize) {
    lock(&DOCUMENT).iter_mut().for_each(|document| drop(document.insert(name.into(), json!(value))));
}

fn append(name: &str, items: impl IntoIterator<Item = Value>) {
    if let Some(Value::Array(list)) = lock(&DOCUMENT).as_mut().map(|all| all.entry(name).or_insert(json!([]))) {
        list.extend(items);
    }
}

/// Prints a line. With `-o json`, the line is added to the list `messages` instead.
pub fn print_line(line: impl Display) {
    let line = line.to_string();
    append("messages", [line.trim().into()]);
    line.split('\n').for_each(|part| text(format_args!("{}\n", sanitize(part))));
}

pub fn heading(title: &str) {
    text(format_args!("\n{BOLD}{title}{BOLD:#}\n"));
}

/// Replaces control characters, because names and messages come from tenants and could hold escape sequences.
fn sanitize(text: &str) -> String {
    text.replace(char::is_control, " ")
}

fn style_of(verdict: Verdict) -> Style {
    match verdict {
        Verdict::Ok => AnsiColor::Green.on_default(),
        Verdict::Warning => AnsiColor::Yellow.on_default(),
        Verdict::Failed => AnsiColor::Red.on_default().bold(),
        Verdict::Skipped => FAINT,
    }
}

pub struct Cell(Value, Style);

pub fn cell(value: impl Serialize) -> Cell {
    Cell(json!(value), Style::new())
}

impl Cell {
    pub fn coloured(self, verdict: Verdict) -> Self {
        Self(self.0, style_of(verdict))
    }

    fn shown(&self) -> String {
        let word = |value: &Value| value.as_str().map_or_else(|| value.to_string(), sanitize);
        match &self.0 {
            Value::Null => "-".into(),
            Value::Array(items) => Vec::from_iter(items.iter().map(word)).join(","),
            other => word(other),
        }
    }
}

/// Prints a table. With `-o json`, the rows become objects in the list `name`, with the headers in snake case as keys.
pub fn table<const N: usize>(name: &str, head: [&str; N], rows: impl IntoIterator<Item = [Cell; N]>) {
    let rows = Vec::from_iter(rows);
    let keys = head.map(|title| title.to_lowercase().replace(' ', "_"));
    let object = |row: &[Cell; N]| Value::Object(keys.iter().cloned().zip(row.iter().map(|it| it.0.clone())).collect());
    append(name, rows.iter().map(object));
    if !rows.is_empty() {
        text(aligned(&Vec::from_iter([head.map(|title| Cell(title.into(), BOLD))].into_iter().chain(rows))));
    }
}

fn aligned<const N: usize>(rows: &[[Cell; N]]) -> String {
    let widths: [usize; N] =
        std::array::from_fn(|at| rows.iter().map(|row| row[at].shown().chars().count()).max().unwrap_or(0));
    let line = |row: &[Cell; N]| {
        let padded = |(cell, width): (&Cell, usize)| {
            let shown = cell.shown();
            let style = cell.1;
            let padding = " ".repeat(width - shown.chars().count());
            if shown.is_empty() { padding } else { format!("{style}{shown}{style:#}{padding}") }
        };
        format!("{}\n", Vec::from_iter(row.iter().zip(widths).map(padded)).join(GAP).trim_end())
    };
    rows.iter().map(line).collect()
}

/// Prints each finding with its verdict in front and its commands below. With `-o json` they become the list `name`.
pub fn findings(name: &str, findings: &[Finding]) {
    append(name, findings.iter().map(|finding| json!(finding)));
    let rows = findings.iter().flat_map(|Finding { verdict, subject, detail, commands }| {
        let below = commands.iter().map(|command| [cell(""), cell(""), Cell(format!("$ {command}").into(), FAINT)]);
        [[cell(verdict.label()).coloured(*verdict), cell(subject), cell(detail)]].into_iter().chain(below)
    });
    text(aligned(&Vec::from_iter(rows)));
}

/// Shows on standard error what a command is waiting for: a spinner on a terminal, and otherwise a line for each
/// change.
#[derive(Default)]
pub struct Progress {
    last_line: String,
    is_terminal_only: bool,
}

impl Progress {
    /// Shows progress only on a terminal, for work that takes seconds and is not worth a line in a log.
    pub fn on_a_terminal(state: &str) -> Self {
        let mut progress = Self { last_line: String::new(), is_terminal_only: true };
        progress.show(state);
        progress
    }

    pub fn show(&mut self, state: impl Display) {
        let state = sanitize(state.to_string().trim_end());
        if io::stderr().is_terminal() {
            let mut spinner = lock(&SPINNER);
            let spinner = spinner.get_or_insert_with(ProgressBar::new_spinner);
            spinner.enable_steady_tick(Duration::from_millis(100));
            spinner.set_message(state);
        } else if !self.is_terminal_only && state != self.last_line {
            let _ = writeln!(io::stderr(), "{state}");
            self.last_line = state;
        }
    }
}

impl Drop for Progress {
    fn drop(&mut self) {
        lock(&SPINNER).take().inspect(ProgressBar::finish_and_clear);
    }
}

pub async fn with_spinner<T>(state: &str, work: impl Future<Output = T>) -> T {
    let _spinner = Progress::on_a_terminal(state);
    work.await
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn columns_line_up_whatever_the_colours_and_no_cell_can_send_an_escape_sequence() {
        let rows = [
            [cell("é").coloured(Verdict::Ok), cell(None::<u8>), cell("")],
            [cell("long"), cell([1, 2]), cell("a\u{1b}[2Jb\nc")],
        ];
        let shown = aligned(&rows);
        assert_eq!(shown.matches('\u{1b}').count(), 2);
        assert_eq!(anstream::adapter::strip_str(&shown).to_string(), "é      -\nlong   1,2   a [2Jb c\n");
    }
}
