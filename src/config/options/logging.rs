//! `[DEFAULT]`: logging.

use super::{Effect, Opt, ignored, path, switch, text};

const FIXED_FORMAT: Effect =
    Effect::IgnoredWithWarning("the log's format and levels follow debug, use_json and log_date_format");
const NO_ROTATION: Effect = Effect::IgnoredWithWarning("rotating the log file is left to logrotate");

section! {
    "DEFAULT";

    /// Log debug messages too.
    DEBUG = switch("debug", false).reloadable();
    /// Log to this file. It is reopened after it has been rotated. A relative path is relative to `log_dir`.
    LOG_FILE = path("log_file").formerly(&["logfile"]);
    /// The directory of the log file. If `log_file` is unset, the file is named after the program.
    LOG_DIR = path("log_dir").formerly(&["logdir"]);
    /// Log to standard error even if there is a log file.
    USE_STDERR = switch("use_stderr", false);
    /// Log to the journal even if there is a log file, or if systemd did not start the program.
    USE_JOURNAL = switch("use_journal", false);
    /// This has the same effect as `use_journal`.
    USE_SYSLOG = switch("use_syslog", false);
    /// Write each message as a JSON object.
    USE_JSON = switch("use_json", false);
    /// The `strftime` pattern for the time of each log message.
    DATE_FORMAT = text("log_date_format").default("%Y-%m-%d %H:%M:%S");
    /// The path of a Python logging configuration. It is ignored.
    LOG_CONFIG = text("log_config_append").formerly(&["log_config"]).effect(FIXED_FORMAT);
    /// The syslog facility. It is ignored.
    SYSLOG_FACILITY =
        text("syslog_log_facility").default("LOG_USER").effect(Effect::IgnoredWithWarning("syslog is reached through the journal"));
    /// Reopen the log file after it has been rotated. That always happens, so this is ignored.
    WATCH_LOG_FILE = ignored("watch_log_file").default("false");

    unused: [
        text("default_log_levels").effect(FIXED_FORMAT),
        text("logging_context_format_string").effect(FIXED_FORMAT),
        text("logging_default_format_string").effect(FIXED_FORMAT),
        text("log_rotation_type").default("none").effect(NO_ROTATION),
        text("rate_limit_interval").default("0").effect(Effect::IgnoredWithWarning("limiting the rate is left to the journal")),
        ignored("logging_debug_format_suffix"),
        ignored("logging_exception_prefix"),
        ignored("logging_user_identity_format"),
        ignored("log_rotate_interval"),
        ignored("log_rotate_interval_type"),
        ignored("max_logfile_count"),
        ignored("max_logfile_size_mb"),
        ignored("rate_limit_burst"),
        ignored("rate_limit_except_level"),
        ignored("log_color"),
        ignored("log_options"),
        ignored("use_eventlog"),
        ignored("publish_errors"),
        ignored("fatal_deprecations"),
        ignored("instance_format"),
        ignored("instance_uuid_format"),
        ignored("pybasedir"),
        ignored("bindir"),
        ignored("subnetpool_name_prefix"),
        ignored("deployment_type"),
    ]
}
