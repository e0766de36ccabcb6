//! Checks the settings in `kuryr.conf`, and who can read the service's files.

use std::collections::BTreeSet;
use std::os::unix::fs::PermissionsExt;
use std::path::{Path, PathBuf};
use std::process::Command;

use nix::unistd::geteuid;

use super::plan::or_ok;
use crate::api::findings::{Finding, Verdict, listed, quoted};
use crate::config::{Effective, Report, Role};

const SUBJECT: &str = "kuryr.conf";
const ACCOUNT: &str = "kuryr";

pub fn check(files: &[PathBuf], report: &Report, role: Role) -> Vec<Finding> {
    let mut found = Vec::from_iter(report.errors.iter().map(|error| Verdict::Failed.on(SUBJECT, error)));
    found.extend(report.warnings.iter().map(|warning| Verdict::Warning.on(SUBJECT, warning)));
    let word = |path: &Path| quoted(&path.to_string_lossy());
    let is_credential = |option: &str| ["kubeconfig", "token_file", "ssl_client_key_file", "keyfile"].contains(&option);
    let credentials =
        report.named_files.iter().filter(|it| is_credential(it.place.option) && it.value.starts_with("/etc"));
    let secrets = report.effective.iter().filter_map(Effective::secret_in).chain(credentials.map(|it| &it.value));
    for path in BTreeSet::from_iter(secrets) {
        if path.metadata().is_ok_and(|file| file.permissions().mode() & 0o004 != 0) {
            let remedy = format!("Run `chown root:{ACCOUNT} {0}; chmod 640 {0}`", word(path));
            found.push(
                Verdict::Warning
                    .on(SUBJECT, format!("Every user can read the secret in {}. {remedy}.", path.display())),
            );
        }
    }
    if role == Role::Controller && geteuid().is_root() && test_as_controller("-d", Path::new("/")) {
        let needed = files.iter().chain(report.named_files.iter().map(|it| &it.value));
        for path in needed.filter(|path| path.exists() && !test_as_controller("-r", path)) {
            let remedy = format!("Keep it in /etc/kuryr, and run `chgrp {ACCOUNT} {0}; chmod g+r {0}`", word(path));
            let cause = format!("The controller runs as {ACCOUNT}, who cannot read {}", path.display());
            found.push(Verdict::Failed.on(SUBJECT, format!("{cause}. {remedy}.")));
        }
    }
    or_ok(found, SUBJECT, listed(files.iter().map(|path| path.display())))
}

/// Runs `test` on the path as the controller's user. The file's mode alone would miss ACLs, groups and the directories
/// above it.
fn test_as_controller(test: &str, path: &Path) -> bool {
    let mut command = Command::new("setpriv");
    command.args(["--reuid", ACCOUNT, "--regid", ACCOUNT, "--init-groups", "test", test]).arg(path);
    command.output().is_ok_and(|output| output.status.success())
}
