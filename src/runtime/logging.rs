//! Sets up logging: structured records go to the journal, and text lines or JSON go to standard error or a file.

use std::fs::{File, OpenOptions};
use std::io::Write;
use std::os::unix::fs::{MetadataExt, OpenOptionsExt};
use std::path::{Path, PathBuf};
use std::sync::Mutex;
use std::sync::atomic::{AtomicBool, Ordering};
use std::{fmt, io};

use tracing::field::{Field, Visit};
use tracing::{Event, Level, Metadata, Subscriber};
use tracing_journald::{Priority, PriorityMappings};
use tracing_subscriber::filter::filter_fn;
use tracing_subscriber::fmt::format::Writer;
use tracing_subscriber::fmt::{FmtContext, FormatEvent, FormatFields, MakeWriter};
use tracing_subscriber::prelude::*;
use tracing_subscriber::registry::LookupSpan;
use tracing_subscriber::{Layer, Registry};

use crate::config::{Logging, Problem};

/// The log target of the error with which a process exits.
const FATAL: &str = "kuryr::fatal";

static DEBUG: AtomicBool = AtomicBool::new(false);

type Sink = Box<dyn Layer<Registry> + Send + Sync>;

/// Sets up logging. If the log file cannot be opened, this logs to the console and returns the problem.
pub fn start(program: &str, settings: &Logging) -> Result<(), Problem> {
    let file = settings.file.value.as_deref().map(|path| {
        LogFile::open(path).map_err(|error| {
            let cause = format!("cannot write to {}: {error}", path.display());
            settings.file.place.problem(cause, "Create its directory, and let this service's user write there")
        })
    });
    let (file, outcome) = match file.transpose() {
        Ok(file) => (file, Ok(())),
        Err(problem) => (None, Err(problem)),
    };
    set_debug(settings.debug);
    let under_systemd = libsystemd::logging::connected_to_journal();
    let journal = (settings.journal || under_systemd).then(|| journal(program)).flatten();
    let both = journal.is_some() && settings.stderr && !under_systemd;
    let mut console = vec![journal.unwrap_or_else(|| text(settings, io::stderr))];
    console.extend(both.then(|| text(settings, io::stderr)));
    let file_only = file.is_some() && !settings.stderr && !settings.journal;
    let console_filter = filter_fn(move |line| match line.target() {
        // Under systemd, `fatal` writes the error to the console itself.
        FATAL => !under_systemd,
        _ => !file_only && is_enabled(line),
    });
    let mut sinks = vec![console.with_filter(console_filter).boxed()];
    sinks.extend(file.map(|file| text(settings, Mutex::new(file)).with_filter(filter_fn(is_enabled)).boxed()));
    tracing_subscriber::registry().with(sinks).init();
    outcome
}

/// Logs the error with which the process is about to exit. It reaches the console even if logs go to a file.
pub fn fatal(error: &impl fmt::Display) {
    tracing::error!(target: FATAL, "{error}");
    if libsystemd::logging::connected_to_journal() {
        // journald finds the unit of a structured record by looking up its process, which may have exited by then.
        // `journalctl -u` would miss such a record, but it always shows standard error. "<3>" is the priority `err`.
        let line = format!("<3>{}\n", error.to_string().replace(char::is_control, " "));
        // There is nowhere to report a failed write. The exit code still shows the failure.
        let _ = io::stderr().write_all(line.as_bytes());
    }
}

pub fn set_debug(debug: bool) {
    DEBUG.store(debug, Ordering::Relaxed);
    tracing::callsite::rebuild_interest_cache();
}

/// Only Kuryr's own messages are logged, because libraries print requests, including tokens, at their debug level.
fn is_enabled(line: &Metadata<'_>) -> bool {
    let finest = if DEBUG.load(Ordering::Relaxed) { Level::DEBUG } else { Level::INFO };
    line.target().split("::").next() == Some("kuryr") && *line.level() <= finest
}

fn journal(program: &str) -> Option<Sink> {
    let priorities =
        PriorityMappings { info: Priority::Informational, debug: Priority::Debug, ..PriorityMappings::new() };
    let layer = tracing_journald::layer().ok()?;
    Some(
        layer.with_field_prefix(None).with_priority_mappings(priorities).with_syslog_identifier(program.into()).boxed(),
    )
}

fn text(settings: &Logging, writer: impl for<'a> MakeWriter<'a> + Send + Sync + 'static) -> Sink {
    let layer = tracing_subscriber::fmt::layer().log_internal_errors(false).with_writer(writer);
    if settings.json {
        layer.json().flatten_event(true).boxed()
    } else {
        layer.event_format(OsloLine { date_format: settings.date_format.clone() }).boxed()
    }
}

/// Formats a line as oslo.log does: `date time.ms pid LEVEL logger [request id] text`. Log shippers on OpenStack hosts
/// already parse that.
struct OsloLine {
    date_format: String,
}

impl<S, N> FormatEvent<S, N> for OsloLine
where
    S: Subscriber + for<'a> LookupSpan<'a>,
    N: for<'a> FormatFields<'a> + 'static,
{
    fn format_event(&self, _: &FmtContext<'_, S, N>, mut line: Writer<'_>, event: &Event<'_>) -> fmt::Result {
        let now = jiff::Zoned::now();
        let date = jiff::fmt::strtime::format(&self.date_format, &now).unwrap_or_else(|_| now.datetime().to_string());
        let level = event.metadata().level();
        let level = if *level == Level::WARN { "WARNING" } else { level.as_str() };
        let mut message = Message::default();
        event.record(&mut message);
        let pid = std::process::id();
        let logger = event.metadata().target();
        let request = message.request_id.as_deref().unwrap_or("-");
        writeln!(line, "{date}.{:03} {pid} {level} {logger} [{request}] {}", now.millisecond(), message.text)
    }
}

/// The fields of an event that go into a text line. The others repeat what the text says, for `journalctl OBJECT=…`.
#[derive(Default)]
struct Message {
    /// Control characters are replaced by spaces, so that the message stays on one line.
    text: String,
    request_id: Option<String>,
}

impl Visit for Message {
    fn record_debug(&mut self, field: &Field, value: &dyn fmt::Debug) {
        if field.name() == "message" {
            self.text = format!("{value:?}").replace(char::is_control, " ");
        }
    }

    fn record_str(&mut self, field: &Field, value: &str) {
        if field.name() == "request_id" {
            self.request_id = Some(value.into());
        }
    }
}

/// A log file that is opened again when logrotate has moved it away.
struct LogFile {
    path: PathBuf,
    file: File,
}

impl LogFile {
    fn open(path: &Path) -> io::Result<Self> {
        Ok(Self { path: path.into(), file: OpenOptions::new().append(true).create(true).mode(0o640).open(path)? })
    }
}

impl Write for LogFile {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        let inode = |metadata: io::Result<std::fs::Metadata>| metadata.ok().map(|metadata| metadata.ino());
        if inode(self.path.metadata()) != inode(self.file.metadata())
            && let Ok(fresh) = Self::open(&self.path)
        {
            *self = fresh;
        }
        self.file.write(bytes)
    }

    fn flush(&mut self) -> io::Result<()> {
        self.file.flush()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_rotated_file_is_opened_anew() {
        let directory = tempfile::tempdir().unwrap();
        let path = directory.path().join("log");
        let rotated = directory.path().join("log.1");
        let mut log = LogFile::open(&path).unwrap();
        log.write_all(b"old").unwrap();
        std::fs::rename(&path, &rotated).unwrap();
        log.write_all(b"new").unwrap();
        assert_eq!([rotated, path].map(|path| std::fs::read_to_string(path).unwrap()), ["old", "new"]);
    }
}
