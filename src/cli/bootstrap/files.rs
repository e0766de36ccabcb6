//! Reads and writes the configuration files and credentials that `bootstrap` creates.

use std::fs::{DirBuilder, OpenOptions, Permissions};
use std::io::Write;
use std::os::unix::fs::{DirBuilderExt, MetadataExt, OpenOptionsExt, PermissionsExt, fchown};
use std::path::{Path, PathBuf};
use std::{fs, io};

use nix::unistd::{AccessFlags, Group, access, geteuid};

use super::Bootstrap;
use super::journal::{Action, Journal};
use crate::cli::Failure;
use crate::config::{Draft, SHIPPED_FILE, StoredSecrets, options, read_text};

pub const ETC: &str = "/etc/kuryr";

/// Who may read a file besides its owner.
#[derive(Clone, Copy, PartialEq)]
pub enum Readers {
    Nobody,
    Controller,
    All,
}

#[derive(Clone)]
pub struct Files {
    pub directory: PathBuf,
    pub conf: Draft,
    /// This is `conf` before any edit.
    pub original: Draft,
    /// With `--in-pods`, the OpenStack login goes into a file of its own, because `conf` becomes a ConfigMap.
    login: Option<Draft>,
}

impl Files {
    pub fn open(Bootstrap { directory, in_pods, config_map, .. }: &Bootstrap) -> Result<Self, Failure> {
        if *in_pods && !directory.join("kustomization.yaml").exists() {
            let remedy = "Copy /usr/share/kuryr/kubernetes there, or etc/kuryr/kubernetes of the source";
            return Err(format!("{} has no kustomization.yaml. {remedy}", directory.display()).into());
        }
        let nearest = directory.ancestors().find(|path| path.exists()).unwrap_or(Path::new("."));
        if config_map.is_none() && (access(nearest, AccessFlags::W_OK).is_err() || !nearest.is_dir()) {
            return Err(format!("Cannot write to {}. Use sudo, or pass --directory", directory.display()).into());
        }
        let secrets = if directory == Path::new(ETC) { StoredSecrets::read() } else { StoredSecrets::default() };
        let conf = draft(&directory.join("kuryr.conf"), SHIPPED_FILE, secrets)?;
        if *in_pods && options::all().any(|opt| opt.is_secret() && conf.get(opt).is_some()) {
            let cause = "holds a secret, and would become a ConfigMap that every node reads";
            return Err(format!("{} {cause}. Move its [neutron] section to login.conf", conf.path().display()).into());
        }
        let login = in_pods.then(|| draft(&directory.join("login.conf"), "", StoredSecrets::default())).transpose()?;
        Ok(Self { directory: directory.clone(), original: conf.clone(), conf, login })
    }

    /// Returns whether the files are written straight to `/etc/kuryr`, and so are for this machine.
    pub fn are_for_this_machine(&self) -> bool {
        self.directory == Path::new(ETC)
    }

    pub fn has_changed(&self) -> bool {
        self.conf.text() != self.original.text()
    }

    pub fn login(&mut self) -> &mut Draft {
        self.login.as_mut().unwrap_or(&mut self.conf)
    }

    pub fn save(&self, journal: &mut Journal) -> Result<(), Failure> {
        let Self { conf, login, .. } = self;
        match login {
            Some(login) => {
                write(journal, login.path(), &login.text(), Readers::Nobody)?;
                write(journal, conf.path(), &conf.text(), Readers::All)
            }
            None if !self.has_changed() => Ok(()),
            None => write(journal, conf.path(), &conf.text(), Readers::Controller),
        }
    }
}

pub fn draft(path: &Path, otherwise: &str, secrets: StoredSecrets) -> Result<Draft, Failure> {
    Ok(Draft::new(path, read_text(path)?.as_deref().unwrap_or(otherwise), secrets)?)
}

pub fn write(journal: &mut Journal, path: &Path, content: &str, readers: Readers) -> Result<(), Failure> {
    let action = match read_text(path)? {
        None => Action::Create,
        Some(present) if present == content => Action::Keep,
        Some(_) => Action::Update,
    };
    if journal.is_real && action != Action::Keep {
        replace(path, content, readers).map_err(|error| format!("Cannot write {}: {error}", path.display()))?;
    }
    journal.note(action, "file", path.display(), "");
    Ok(())
}

/// Replaces a file atomically. The new file is private until its final mode is set, so no other user can ever read a
/// secret in it.
pub fn replace(path: &Path, content: &str, readers: Readers) -> io::Result<()> {
    // Configuration management often puts a symbolic link here, so we replace the link's target.
    let path = path.canonicalize().unwrap_or_else(|_| path.into());
    let directory_mode = if readers == Readers::Nobody { 0o700 } else { 0o755 };
    path.parent().map_or(Ok(()), |parent| DirBuilder::new().recursive(true).mode(directory_mode).create(parent))?;
    let unfinished = path.with_added_extension("tmp");
    let _ = fs::remove_file(&unfinished);
    let mut file = OpenOptions::new().write(true).create_new(true).mode(0o600).open(&unfinished)?;
    let group = Group::from_name("kuryr").ok().flatten().filter(|_| readers == Readers::Controller);
    if geteuid().is_root() {
        fchown(&file, path.metadata().ok().map(|old| old.uid()), group.as_ref().map(|it| it.gid.as_raw()))?;
    }
    file.set_permissions(Permissions::from_mode(match readers {
        Readers::All => path.metadata().map_or(0o644, |old| old.mode() & 0o644),
        Readers::Controller if group.is_some() && geteuid().is_root() => 0o640,
        _ => 0o600,
    }))?;
    file.write_all(content.as_bytes())?;
    file.sync_all()?;
    fs::rename(unfinished, path)
}
