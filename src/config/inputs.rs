//! Gathers everything that the settings depend on: files, the environment and systemd credentials. The rest of `config`
//! does its reading through this module.

use std::collections::BTreeMap;
use std::fs::File;
use std::io::Read;
use std::path::{Path, PathBuf};
use std::{fs, io};

use libsystemd::credentials::CredentialsLoader;
use serde::{Deserialize, Serialize};

use super::flags::{Source, Sources};
use super::options::{Kind, kubernetes, neutron};
use super::reader::Reader;
use super::substitute::MAX_VALUE_BYTES;
use super::syntax::Entry;
use super::{Located, Problem, options};

const DEFAULT_FILE: &str = "/etc/kuryr/kuryr.conf";
/// systemd reads the credentials that it passes to the controller from this directory.
const CREDENTIAL_STORE: &str = "/etc/credstore";
const MAX_FILE_BYTES: usize = 1024 * 1024;
const MAX_FILES_IN_DIRECTORY: usize = 100;

/// This does not implement `Debug`, because it holds secrets as plain text.
#[derive(Default)]
pub struct Inputs {
    /// The name that the program was started under.
    pub program: Option<String>,
    pub layers: Vec<Layer>,
    pub environment: BTreeMap<String, String>,
    /// Each systemd credential that was passed, or the reason why it could not be read.
    pub credentials: BTreeMap<&'static str, Result<String, String>>,
    pub host_name: String,
    /// The paths of a pod's ServiceAccount token and CA file, if they exist.
    pub service_account_files: Vec<&'static str>,
    /// The text of the file that `clouds_file` names, or the reason why it could not be read.
    pub clouds: Option<Result<String, String>>,
}

/// The secrets in systemd's credential store, keyed by name. A service itself sees only the copies that systemd made
/// when it started.
#[derive(Clone, Default, Serialize, Deserialize)]
pub struct StoredSecrets(BTreeMap<String, Result<String, String>>);

impl StoredSecrets {
    pub fn read() -> Self {
        let store = Path::new(CREDENTIAL_STORE);
        let found = credentials_in(store, |name| File::open(store.join(name)).map_err(|it| it.to_string()));
        Self(found.into_iter().map(|(name, text)| (name.into(), text)).collect())
    }
}

pub enum Layer {
    File { path: PathBuf, bytes: Vec<u8> },
    Flag(Entry),
}

impl Inputs {
    pub fn gather(sources: &Sources) -> Result<Self, Problem> {
        let inputs = Self {
            layers: layers(&sources.0)?,
            environment: environment(),
            credentials: credentials(),
            host_name: nix::unistd::gethostname().unwrap_or_default().to_string_lossy().into_owned(),
            ..Self::default()
        };
        Ok(inputs.with_named_files())
    }

    /// Looks at those of the files that options name on which the settings themselves depend.
    pub fn with_named_files(self) -> Self {
        let service_account = [kubernetes::TOKEN_FILE, kubernetes::CA_FILE].into_iter().filter_map(|opt| opt.default);
        let service_account_files = service_account.filter(|path| Path::new(path).exists()).collect();
        let clouds = Reader::new(&self).path(neutron::CLOUDS_FILE).value.map(|path| {
            let bytes = File::open(path).and_then(|file| read_at_most(file, MAX_FILE_BYTES));
            bytes.map(|bytes| super::syntax::decode(&bytes)).map_err(|error| error.to_string())
        });
        Self { service_account_files, clouds, ..self }
    }

    /// Reads the credential store directly. This is for a command that logs in as the controller does, but that systemd
    /// has not started.
    pub fn with_stored_credentials(self) -> Self {
        if self.credentials.is_empty() { self.with_secrets(&StoredSecrets::read()) } else { self }
    }

    pub fn with_secrets(mut self, secrets: &StoredSecrets) -> Self {
        self.credentials.extend(credential_names().filter_map(|name| Some((name, secrets.0.get(name)?.clone()))));
        self
    }

    pub fn files(&self) -> impl Iterator<Item = &Path> {
        self.layers.iter().filter_map(|layer| match layer {
            Layer::File { path, .. } => Some(path.as_path()),
            Layer::Flag(_) => None,
        })
    }

    /// Returns the file that messages name when they ask the operator to set a missing option.
    pub fn main_file(&self) -> &Path {
        self.files().next().unwrap_or(Path::new(DEFAULT_FILE))
    }

    /// Returns an environment variable, unless it is unset or empty.
    pub fn variable(&self, name: &str) -> Option<&str> {
        self.environment.get(name).map(String::as_str).filter(|value| !value.is_empty())
    }
}

pub fn environment() -> BTreeMap<String, String> {
    let all = std::env::vars_os();
    all.filter_map(|(name, value)| Some((name.into_string().ok()?, value.to_string_lossy().into_owned()))).collect()
}

/// Returns `None` if the file does not exist.
pub fn read_text(path: &Path) -> Result<Option<String>, Problem> {
    match File::open(path).and_then(|file| read_at_most(file, MAX_FILE_BYTES)) {
        Err(error) if error.kind() == io::ErrorKind::NotFound => Ok(None),
        Err(error) => {
            let remedy = "Check the path, and run as a user who may read it";
            Err(Problem::new(path.display(), format!("cannot be read: {error}"), remedy))
        }
        Ok(bytes) => Ok(Some(super::syntax::decode(&bytes))),
    }
}

fn layers(sources: &[Source]) -> Result<Vec<Layer>, Problem> {
    let mut layers = Vec::new();
    let names_no_file = sources.iter().all(|source| matches!(source, Source::Flag(_)));
    // The default file may be missing, because the environment alone can configure a service. If the file is merely
    // inaccessible, that is an error.
    if names_no_file && Path::new(DEFAULT_FILE).try_exists().unwrap_or(true) {
        layers.push(file(Path::new(DEFAULT_FILE))?);
    }
    for source in sources {
        match source {
            Source::File(path) => layers.push(file(path)?),
            Source::Directory(path) => {
                for path in directory(path)? {
                    layers.push(file(&path)?);
                }
            }
            Source::Flag(entry) => layers.push(Layer::Flag(entry.clone())),
        }
    }
    Ok(layers)
}

fn file(path: &Path) -> Result<Layer, Problem> {
    let bytes = File::open(path).and_then(|file| read_at_most(file, MAX_FILE_BYTES));
    Ok(Layer::File { path: path.to_owned(), bytes: bytes.map_err(|error| unreadable(path, &error))? })
}

fn directory(path: &Path) -> Result<Vec<PathBuf>, Problem> {
    let mut files = Vec::new();
    for entry in fs::read_dir(path).map_err(|error| unreadable(path, &error))? {
        let entry = entry.map_err(|error| unreadable(path, &error))?;
        let name = entry.file_name();
        if name.as_encoded_bytes().ends_with(b".conf") && !name.as_encoded_bytes().starts_with(b".") {
            files.push(entry.path());
        }
        if files.len() > MAX_FILES_IN_DIRECTORY {
            let cause = format!("holds more than {MAX_FILES_IN_DIRECTORY} .conf files");
            return Err(Problem::new(path.display(), cause, "Check that it is the right directory"));
        }
    }
    files.sort();
    Ok(files)
}

fn unreadable(path: &Path, error: &io::Error) -> Problem {
    let remedy = match error.kind() {
        io::ErrorKind::IsADirectory => "Name a directory with --config-dir",
        io::ErrorKind::NotADirectory => "Name a file with --config-file",
        io::ErrorKind::PermissionDenied => "Run as a user who may read it, or change its owner or mode",
        _ => "Check the path",
    };
    Problem::new(path.display(), format!("cannot be read: {error}"), remedy)
}

fn read_at_most(file: File, limit: usize) -> io::Result<Vec<u8>> {
    let mut bytes = Vec::new();
    file.take(limit as u64 + 1).read_to_end(&mut bytes)?;
    if bytes.len() > limit {
        return Err(io::Error::other(format!("it is larger than {limit} bytes")));
    }
    Ok(bytes)
}

fn credentials() -> BTreeMap<&'static str, Result<String, String>> {
    let (Ok(loader), Some(directory)) = (CredentialsLoader::open(), CredentialsLoader::path_from_env()) else {
        return BTreeMap::new();
    };
    credentials_in(&directory, |name| loader.get(name).map_err(|error| error.to_string()))
}

fn credential_names() -> impl Iterator<Item = &'static str> {
    options::all().filter_map(|opt| if let Kind::Secret(name) = opt.kind { Some(name) } else { None })
}

fn credentials_in(
    directory: &Path,
    open: impl Fn(&str) -> Result<File, String>,
) -> BTreeMap<&'static str, Result<String, String>> {
    let read = |name| {
        let bytes = read_at_most(open(name)?, MAX_VALUE_BYTES).map_err(|error| error.to_string())?;
        let text = String::from_utf8(bytes).map_err(|_| "it is not UTF-8 text".to_owned())?;
        Ok(text.trim_end_matches(['\r', '\n']).to_owned())
    };
    credential_names()
        .filter(|name| directory.join(name).exists())
        .map(|name| (name, read(name)))
        .filter(|(_, text)| !text.as_ref().is_ok_and(String::is_empty))
        .collect()
}

/// Checks that a file which an option names can be read.
pub fn probe(file: &Located<PathBuf>) -> Result<(), Problem> {
    // Opening a pipe would block.
    let opened = fs::metadata(&file.value).and_then(|metadata| match metadata.is_file() {
        true => File::open(&file.value).map(drop),
        false => Err(io::Error::other("it is not a regular file")),
    });
    opened.map_err(|error| {
        file.place.problem(format!("the file cannot be read: {error}"), "Check the path, and the file's owner and mode")
    })
}
