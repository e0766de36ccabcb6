//! Stores a service's renewed token on disk, where a restarted service and `kuryrctl` can find it.

use std::fs::{DirBuilder, File, OpenOptions};
use std::io::{Read, Write};
use std::os::unix::fs::{DirBuilderExt, OpenOptionsExt};
use std::path::{Path, PathBuf};
use std::{fs, io};

use jiff::Timestamp;
use secrecy::ExposeSecret;

use super::token::Token;
use crate::api::strong_digest;

const PREFIX: &str = "token-";
const LARGEST_TOKEN: u64 = 64 << 10;

/// The file is named after a digest of the configured token, so it is ignored as soon as the operator configures
/// another one. The directories are the `StateDirectory=` of the two systemd units.
pub fn path_for(configured: &Token) -> PathBuf {
    let directory = if configured.node().is_some() { "/var/lib/kuryr-daemon" } else { "/var/lib/kuryr-controller" };
    Path::new(directory).join(format!("{PREFIX}{}", strong_digest(&configured.secret.expose_secret().into())))
}

/// A damaged file is treated as missing, and the next renewal replaces it.
pub fn read(path: &Path) -> Option<Token> {
    let text = io::read_to_string(File::open(path).ok()?.take(LARGEST_TOKEN)).ok()?;
    // If the final newline is missing, the signature may have been cut short.
    Token::parse(text.strip_suffix('\n')?)
}

/// Replaces the file atomically. The file's group may read it, just as it may read the controller's configured token.
pub fn write(path: &Path, token: &Token, now: Timestamp) -> io::Result<()> {
    let directory = path.parent().unwrap_or(path);
    DirBuilder::new().recursive(true).mode(0o700).create(directory)?;
    // The name has our process id, because two controllers on one machine share the directory.
    let unfinished = path.with_added_extension(format!("{}.tmp", std::process::id()));
    let mut file = OpenOptions::new().write(true).create(true).truncate(true).mode(0o640).open(&unfinished)?;
    writeln!(file, "{}", token.secret.expose_secret())
        .and_then(|()| file.sync_all())
        .and_then(|()| fs::rename(&unfinished, path))
        .inspect_err(|_| drop(fs::remove_file(&unfinished)))?;
    remove_expired(directory, path, now);
    File::open(directory)?.sync_all()
}

/// Removes other token files once they have expired. A valid one may be the only token of another controller on this
/// machine.
fn remove_expired(directory: &Path, kept: &Path, now: Timestamp) {
    for entry in fs::read_dir(directory).into_iter().flatten().flatten() {
        let is_other = entry.file_name().to_string_lossy().starts_with(PREFIX) && entry.path() != kept;
        if is_other && read(&entry.path()).is_some_and(|token| token.expires_at < now) {
            let _ = fs::remove_file(entry.path());
        }
    }
}

#[cfg(test)]
mod tests {
    use std::os::unix::fs::PermissionsExt;

    use super::*;
    use crate::clients::kubernetes::token::tests::{DAY, at, token};

    #[test]
    fn another_configured_token_does_not_find_what_was_stored_for_the_first() {
        let first = path_for(&token(0, DAY));
        let second = path_for(&token(1, DAY));
        assert!(first != second && first == path_for(&token(0, DAY)) && first.starts_with("/var/lib/kuryr-daemon"));
    }

    #[test]
    fn a_stored_token_is_private_is_read_back_whole_and_is_removed_once_it_has_expired() {
        let directory = tempfile::tempdir().unwrap();
        let path = |name: &str| directory.path().join("state").join(format!("{PREFIX}{name}"));
        write(&path("expired"), &token(0, DAY), at(0)).unwrap();
        write(&path("valid"), &token(0, 3 * DAY), at(0)).unwrap();
        write(&path("new"), &token(2 * DAY, 4 * DAY), at(2 * DAY)).unwrap();
        let ends = ["expired", "valid", "new"].map(|name| read(&path(name)).map(|token| token.expires_at));
        assert_eq!(ends, [None, Some(at(3 * DAY)), Some(at(4 * DAY))]);
        assert_eq!(path("new").metadata().unwrap().permissions().mode() & 0o037, 0);
        let whole = fs::read(path("new")).unwrap();
        fs::write(path("new"), &whole[..whole.len() - 2]).unwrap();
        assert!(read(&path("new")).is_none());
    }
}
