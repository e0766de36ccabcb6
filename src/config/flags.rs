//! Parses the command line of the two services. As in oslo.config, files and flags apply in the order in which they are
//! given.

use std::ffi::OsString;
use std::path::PathBuf;

use clap::parser::ValueSource;
use clap::{Arg, ArgAction, ArgMatches, Args, Command, FromArgMatches, value_parser};

use super::Origin;
use super::options::{Opt, Role, logging};
use super::syntax::Entry;

const CONFIG_FILE: &str = "config-file";
const CONFIG_DIR: &str = "config-dir";

/// Each boolean option, with the flag that turns it on and the flag that turns it off.
const SWITCHES: [(&Opt, &str, &str); 5] = [
    (logging::DEBUG, "debug", "nodebug"),
    (logging::USE_JOURNAL, "use-journal", "nouse-journal"),
    (logging::USE_SYSLOG, "use-syslog", "nouse-syslog"),
    (logging::USE_JSON, "use-json", "nouse-json"),
    (logging::WATCH_LOG_FILE, "watch-log-file", "nowatch-log-file"),
];

/// Each option that takes a value, with its flag, the flag's old names, and the value's name in `--help`.
const VALUES: [(&Opt, &str, &[&str], &str); 5] = [
    (logging::LOG_FILE, "log-file", &["logfile"], "FILE"),
    (logging::LOG_DIR, "log-dir", &["logdir"], "DIR"),
    (logging::DATE_FORMAT, "log-date-format", &[], "FORMAT"),
    (logging::LOG_CONFIG, "log-config-append", &["log-config", "log_config"], "FILE"),
    (logging::SYSLOG_FACILITY, "syslog-log-facility", &[], "FACILITY"),
];

#[derive(Clone, PartialEq, Eq)]
#[cfg_attr(test, derive(Debug))]
pub enum Source {
    File(PathBuf),
    Directory(PathBuf),
    Flag(Entry),
}

/// The files, directories and flags on the command line, in order. Flattened into a clap command, it adds
/// `--config-file` and `--config-dir`.
#[derive(Clone, Default)]
pub struct Sources(pub(super) Vec<Source>);

impl Sources {
    fn in_order(mut indexed: Vec<(usize, Source)>) -> Self {
        indexed.sort_by_key(|(index, _)| *index);
        Self(indexed.into_iter().map(|(_, source)| source).collect())
    }
}

impl std::fmt::Debug for Sources {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.debug_struct("Sources").finish_non_exhaustive()
    }
}

impl Args for Sources {
    fn augment_args(command: Command) -> Command {
        let path = |name| Arg::new(name).long(name).action(ArgAction::Append).value_parser(value_parser!(PathBuf));
        let file_help = "Read this file; may be repeated, and later ones win [default: /etc/kuryr/kuryr.conf]";
        command.arg(path(CONFIG_FILE).value_name("FILE").help(file_help)).arg(
            path(CONFIG_DIR).value_name("DIR").help("Read DIR/*.conf in the order of their names; may be repeated"),
        )
    }

    fn augment_args_for_update(command: Command) -> Command {
        Self::augment_args(command)
    }
}

impl FromArgMatches for Sources {
    fn from_arg_matches(matches: &ArgMatches) -> Result<Self, clap::Error> {
        Ok(Self::in_order(paths(matches)))
    }

    fn update_from_arg_matches(&mut self, matches: &ArgMatches) -> Result<(), clap::Error> {
        self.0.extend(Self::from_arg_matches(matches)?.0);
        Ok(())
    }
}

fn paths(matches: &ArgMatches) -> Vec<(usize, Source)> {
    let given = |name| {
        let paths = matches.get_many::<PathBuf>(name).into_iter().flatten().cloned();
        matches.indices_of(name).into_iter().flatten().zip(paths)
    };
    let files = given(CONFIG_FILE).map(|(index, path)| (index, Source::File(path)));
    files.chain(given(CONFIG_DIR).map(|(index, path)| (index, Source::Directory(path)))).collect()
}

pub fn parse(role: Role, args: &[OsString]) -> Result<Sources, clap::Error> {
    let matches = command(role).try_get_matches_from(args)?;
    let flag = |opt: &Opt, name: &'static str, value: &str| {
        let index = matches.index_of(name).filter(|_| matches.value_source(name) == Some(ValueSource::CommandLine))?;
        let section = opt.section.to_owned();
        let key = opt.name.to_owned();
        Some((index, Source::Flag(Entry { section, key, value: value.to_owned(), origin: Origin::Flag(name) })))
    };
    let mut sources = paths(&matches);
    for (opt, on, off) in SWITCHES {
        sources.extend(flag(opt, on, "true").into_iter().chain(flag(opt, off, "false")));
    }
    for (opt, name, ..) in VALUES {
        sources.extend(matches.get_one::<String>(name).and_then(|value| flag(opt, name, value)));
    }
    Ok(Sources::in_order(sources))
}

pub fn command(role: Role) -> Command {
    let about = match role {
        Role::Controller => "Gives each Kubernetes pod a Neutron port",
        Role::Daemon => "Connects the pods of this node to their Neutron ports",
    };
    let command = Command::new(role.program())
        .about(about)
        .version(env!("CARGO_PKG_VERSION"))
        .after_help("Each switch has an opposite, such as --nodebug.")
        .args_override_self(true)
        .infer_long_args(true);
    let documented = |opt: &Opt, name| {
        let first_sentence = opt.help.trim().trim_end_matches('.').split(". ").next().unwrap_or_default();
        Arg::new(name).long(name).help(first_sentence.replace('`', "")).hide(!opt.is_applied())
    };
    let switches = SWITCHES.into_iter().flat_map(|(opt, on, off)| {
        let short = (opt == logging::DEBUG).then_some('d');
        [documented(opt, on).short(short), Arg::new(off).long(off).hide(true)].map(|arg| arg.action(ArgAction::SetTrue))
    });
    let values = VALUES
        .map(|(opt, name, aliases, value)| documented(opt, name).aliases(aliases.iter().copied()).value_name(value));
    Sources::augment_args(command).args(switches).args(values)
}
