//! The entry points that load a service's settings, or check a configuration without running anything.

use std::ffi::OsString;
use std::io;
use std::io::Write;
use std::path::{Path, PathBuf};
use std::process::ExitCode;

use super::audit::audit;
use super::inputs::{Inputs, StoredSecrets};
use super::options::node::cni_daemon;
use super::reader::{Effective, Reader};
use super::{
    ControllerSettings, DaemonSettings, EXIT_BAD_CONFIG, Kubernetes, Problem, Report, Role, Sources, flags, inputs,
    resolve,
};

#[derive(Debug)]
pub struct Loaded<T> {
    pub settings: T,
    pub warnings: Vec<Problem>,
    pub effective: Vec<Effective>,
}

#[derive(Debug, thiserror::Error)]
pub enum LoadError {
    /// The command line is invalid, or it asks for the help or the version.
    #[error(transparent)]
    CommandLine(#[from] clap::Error),
    #[error("{}", .errors.iter().map(Problem::to_string).collect::<Vec<_>>().join(" "))]
    Invalid { errors: Vec<Problem>, warnings: Vec<Problem> },
}

impl From<Problem> for LoadError {
    fn from(error: Problem) -> Self {
        Self::Invalid { errors: vec![error], warnings: Vec::new() }
    }
}

impl LoadError {
    /// Prints the messages, and returns the code to exit with.
    pub fn exit(self) -> ExitCode {
        // Write errors are ignored, because there is nowhere to report them. The exit code still shows the failure.
        match self {
            Self::CommandLine(error) => {
                let _ = error.print();
                if !error.use_stderr() {
                    return ExitCode::SUCCESS;
                }
            }
            Self::Invalid { errors, warnings } => {
                let _ = Report { errors, warnings, ..Report::default() }.write_problems(&mut io::stderr());
            }
        }
        ExitCode::from(EXIT_BAD_CONFIG)
    }
}

impl Report {
    /// Errors come last, where the tail of a log shows them.
    pub fn write_problems(&self, out: &mut impl Write) -> io::Result<()> {
        self.warnings.iter().try_for_each(|warning| writeln!(out, "warning: {warning}"))?;
        self.errors.iter().try_for_each(|error| writeln!(out, "error: {error}"))
    }
}

/// `args` is the whole command line, including the program's name. Each call reads the files again.
pub fn load_controller(args: &[OsString], secrets: &StoredSecrets) -> Result<Loaded<ControllerSettings>, LoadError> {
    load_settings(&gather(Role::Controller, args)?.with_secrets(secrets), Role::Controller, resolve::controller)
}

/// `args` is the whole command line, including the program's name. Each call reads the files again.
pub fn load_daemon(args: &[OsString]) -> Result<Loaded<DaemonSettings>, LoadError> {
    load_settings(&gather(Role::Daemon, args)?, Role::Daemon, resolve::daemon)
}

/// Loads the controller's settings, for a `kuryrctl` command that acts in the controller's place.
pub fn load_as_controller(sources: &Sources) -> Result<ControllerSettings, LoadError> {
    let inputs = Inputs::gather(sources)?.with_stored_credentials();
    load_settings(&inputs, Role::Controller, resolve::controller).map(|loaded| loaded.settings)
}

/// Loads only the Kubernetes settings. If both services share the file, this takes the controller's credentials, which
/// can read more.
pub fn load_kubernetes(sources: &Sources) -> Result<Kubernetes, LoadError> {
    load_settings(&Inputs::gather(sources)?, Role::Daemon, resolve::any_kubernetes).map(|loaded| loaded.settings)
}

/// Returns the errors and warnings that both services find in one file, with no flags, environment or credentials.
#[cfg(any(test, feature = "fuzz"))]
pub fn problems_in(bytes: &[u8]) -> Vec<Problem> {
    let layers = vec![inputs::Layer::File { path: "kuryr.conf".into(), bytes: bytes.into() }];
    let inputs = Inputs { layers, host_name: "node".into(), ..Inputs::default() };
    let reports = [
        evaluate(&inputs, Role::Controller, resolve::controller).1,
        evaluate(&inputs, Role::Daemon, resolve::daemon).1,
    ];
    reports.into_iter().flat_map(|report| [report.errors, report.warnings]).flatten().collect()
}

fn gather(role: Role, args: &[OsString]) -> Result<Inputs, LoadError> {
    let program = args.first().and_then(|path| Some(Path::new(path).file_name()?.to_str()?.to_owned()));
    Ok(Inputs { program, ..Inputs::gather(&flags::parse(role, args)?)? })
}

fn load_settings<T>(inputs: &Inputs, role: Role, resolve: fn(&mut Reader) -> T) -> Result<Loaded<T>, LoadError> {
    match evaluate(inputs, role, resolve) {
        (Some(settings), report) => Ok(Loaded { settings, warnings: report.warnings, effective: report.effective }),
        (None, Report { errors, warnings, .. }) => Err(LoadError::Invalid { errors, warnings }),
    }
}

/// Reads a configuration as a service would, and checks that the files which it names are readable. If `role` is
/// `None`, it is inferred from the options that are set.
pub fn inspect(sources: &Sources, role: Option<Role>) -> Result<(Role, Report), Problem> {
    let inputs = Inputs::gather(sources)?;
    let role = role.unwrap_or_else(|| resolve::likely_role(&Reader::new(&inputs).store));
    let report = match role {
        Role::Controller => evaluate_and_check_files(&inputs, role, resolve::controller).1,
        Role::Daemon => evaluate_and_check_files(&inputs, role, resolve::daemon).1,
    };
    Ok((role, report))
}

/// The settings and the report of each service that a configuration is meant for.
pub struct Examination {
    pub files: Vec<PathBuf>,
    pub controller: Option<(Option<ControllerSettings>, Report)>,
    pub daemon: Option<(Option<DaemonSettings>, Report)>,
}

/// Like [`inspect`], but with the secrets that systemd would pass, and for both services if they share the file.
/// `has_daemon` says that a daemon is known to run on this machine.
pub fn examine(sources: &Sources, role: Option<Role>, has_daemon: bool) -> Result<Examination, Problem> {
    let inputs = Inputs::gather(sources)?.with_stored_credentials();
    let store = Reader::new(&inputs).store;
    let is_for_a_daemon = store.is_set(cni_daemon::KUBECONFIG) || store.is_set(cni_daemon::KUBELET_KUBECONFIG);
    let is_shared = role.is_none() && (has_daemon || is_for_a_daemon);
    let role = role.unwrap_or_else(|| resolve::likely_role(&store));
    Ok(Examination {
        files: inputs.files().map(Into::into).collect(),
        controller: (role == Role::Controller).then(|| evaluate_and_check_files(&inputs, role, resolve::controller)),
        daemon: (role == Role::Daemon || is_shared)
            .then(|| evaluate_and_check_files(&inputs, Role::Daemon, resolve::daemon)),
    })
}

fn evaluate_and_check_files<T>(inputs: &Inputs, role: Role, resolve: fn(&mut Reader) -> T) -> (Option<T>, Report) {
    let (settings, mut report) = evaluate(inputs, role, resolve);
    report.errors.extend(report.named_files.iter().filter_map(|file| inputs::probe(file).err()));
    (settings.filter(|_| report.errors.is_empty()), report)
}

/// Turns the inputs into settings and a report, without any I/O. The settings are `None` if there is an error.
pub(super) fn evaluate<T>(inputs: &Inputs, role: Role, resolve: fn(&mut Reader) -> T) -> (Option<T>, Report) {
    let mut reader = Reader::new(inputs);
    // We stop at a syntax error, because options that are set would be reported as missing.
    if !reader.report.errors.is_empty() {
        return (None, reader.report);
    }
    for warning in audit(&reader.store, role) {
        reader.report.warn(warning);
    }
    let settings = resolve(&mut reader);
    (reader.report.errors.is_empty().then_some(settings), reader.report)
}
