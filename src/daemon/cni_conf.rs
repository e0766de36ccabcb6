//! Writes the CNI configuration file, whose presence makes the node Ready.

use std::collections::BTreeSet;
use std::fs;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};

use serde_json::json;
use tracing::{info, warn};

use crate::cni::{DEFAULT_RUN_DIR, PLUGIN_TYPE};
use crate::config::{Located, Problem};
use crate::runtime::replace_file;

const FILE_NAME: &str = "10-kuryr.conflist";

/// The directories in which container runtimes look for plugins.
const PLUGIN_DIRS: [&str; 2] = ["/opt/cni/bin", "/usr/lib/cni"];

/// Returns the text of our file. A runtime that knows `cniVersions` picks the newest version that it supports, and an
/// older runtime reads `cniVersion`.
fn content(run_dir: &Path, with_portmap: bool) -> String {
    let mut plugin = json!({"type": PLUGIN_TYPE});
    if run_dir != Path::new(DEFAULT_RUN_DIR) {
        plugin["run_dir"] = run_dir.to_string_lossy().into();
    }
    // The package removes this file only if it has the key `kuryr_generated`.
    let mut list = json!({"cniVersion": "1.0.0", "name": "kuryr", "plugins": [plugin], "kuryr_generated": true});
    if with_portmap {
        // Common builds of portmap support nothing newer than CNI 1.0.0, so `cniVersions` is left out. `snat` is off
        // because our own nftables table translates the source address.
        list["plugins"] = json!([plugin, {"type": "portmap", "capabilities": {"portMappings": true}, "snat": false}]);
    } else {
        list["cniVersions"] = json!(["1.0.0", "1.1.0"]);
    }
    format!("{list:#}\n")
}

/// Returns whether `text` is a file that we wrote for other settings, and that nobody has edited since.
fn is_outdated(text: &str, wanted: &str) -> bool {
    let parsed: serde_json::Value = text.parse().unwrap_or_default();
    let run_dir = Path::new(parsed["plugins"][0]["run_dir"].as_str().unwrap_or(DEFAULT_RUN_DIR));
    text != wanted && [false, true].iter().any(|with_portmap| text == content(run_dir, *with_portmap))
}

/// Returns whether portmap can safely be chained. A chain with a missing plugin fails every pod, and we do not know
/// where the runtime looks. So portmap must be in every directory that has `loopback`, which comes with all runtimes.
pub fn has_portmap() -> bool {
    let candidates = directories_with("loopback");
    !candidates.is_empty() && candidates.iter().all(|directory| directories_with("portmap").contains(directory))
}

pub fn directories_with(plugin: &str) -> Vec<&'static str> {
    let can_run =
        |directory: &&str| Path::new(directory).join(plugin).metadata().is_ok_and(|it| it.mode() & 0o100 != 0);
    PLUGIN_DIRS.into_iter().filter(can_run).collect()
}

/// Lists the CNI configuration files in the order in which a runtime tries them, each with whether it names our plugin.
pub fn configurations(directory: &Path) -> Vec<(PathBuf, bool)> {
    let is_read =
        |path: &PathBuf| path.extension().is_some_and(|end| end == "conf" || end == "conflist" || end == "json");
    let present = fs::read_dir(directory).into_iter().flatten().flatten().map(|entry| entry.path()).filter(is_read);
    let names_us = |path: &Path| fs::read_to_string(path).is_ok_and(|text| text.contains(PLUGIN_TYPE));
    BTreeSet::from_iter(present).into_iter().map(|path| (path.clone(), names_us(&path))).collect()
}

/// Writes our file, unless it is up to date or the operator has a file that names our plugin. A file of ours that the
/// operator has edited is kept too.
pub fn install(directory: &Located<Option<PathBuf>>, run_dir: &Path, with_portmap: bool) -> Result<(), Problem> {
    let Located { value: Some(directory), place } = directory else { return Ok(()) };
    let ours = directory.join(FILE_NAME);
    let wanted = content(run_dir, with_portmap);
    let present = configurations(directory);
    let is_ours_outdated = fs::read_to_string(&ours).is_ok_and(|text| is_outdated(&text, &wanted));
    let used = match present.iter().find(|(path, names_us)| if *path == ours { !is_ours_outdated } else { *names_us }) {
        Some((existing, _)) => existing,
        None => {
            let written = fs::create_dir_all(directory).and_then(|()| replace_file(&ours, wanted.as_bytes()));
            written.map_err(|error| {
                let remedy = "Let the daemon write there, or write a CNI configuration yourself";
                place.problem(format!("cannot write {}: {error}", ours.display()), remedy)
            })?;
            info!("Wrote {}", ours.display());
            &ours
        }
    };
    if let Some((first, _)) = present.first().filter(|(first, _)| first < used) {
        let first = first.display();
        let used = used.display();
        warn!("The runtime takes {first}, which sorts before {used}. Remove it, unless it hands pods on to Kuryr.");
    }
    Ok(())
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::testing::located;

    fn files_after_install(before: &[(&str, &str)], run_dir: &str) -> Vec<(String, String)> {
        let directory = tempfile::tempdir().unwrap();
        before.iter().for_each(|(name, text)| fs::write(directory.path().join(name), text).unwrap());
        install(&located(Some(directory.path().into())), Path::new(run_dir), false).unwrap();
        let read =
            |entry: fs::DirEntry| (entry.file_name().into_string().unwrap(), fs::read_to_string(entry.path()).unwrap());
        let mut files: Vec<_> = fs::read_dir(directory.path()).unwrap().flatten().map(read).collect();
        files.sort();
        files
    }

    #[test]
    fn our_file_appears_beside_other_plugins_and_old_copies() {
        let files = files_after_install(&[("99-loopback.conf", "{}"), ("kuryr.conf.bak", "kuryr-cni")], "/run/other");
        assert_eq!(files[0].0, FILE_NAME);
        let written: serde_json::Value = files[0].1.parse().unwrap();
        assert_eq!(written["plugins"], json!([{"type": "kuryr-cni", "run_dir": "/run/other"}]));
    }

    #[test]
    fn our_own_file_follows_the_run_dir_and_the_chain() {
        let files = files_after_install(&[(FILE_NAME, &content(Path::new(DEFAULT_RUN_DIR), true))], "/run/other");
        assert_eq!(files, [(FILE_NAME.into(), content(Path::new("/run/other"), false))]);
    }

    #[test]
    fn an_operators_file_is_left_alone_and_not_outranked() {
        for theirs in [("20-mine.conf", r#"{"type": "kuryr-cni"}"#), (FILE_NAME, "edited")] {
            assert_eq!(files_after_install(&[theirs], DEFAULT_RUN_DIR), [(theirs.0.into(), theirs.1.into())]);
        }
    }
}
