//! The daemon's state files, one for each link. They let DEL, CHECK and GC work without asking the API server.
//!
//! The files are under `/run`, so a reboot removes them together with the veths that they describe. For the same
//! reason, nothing is synced to disk.

use std::collections::BTreeMap;
use std::path::PathBuf;
use std::sync::Mutex;
use std::{fs, io};

use serde::Serialize;
use serde::de::DeserializeOwned;
use tracing::warn;

use crate::api::Id;
use crate::api::attachment::{Attachment, AttachmentKey, Slot};
use crate::cni::{Code, Error};
use crate::config::{Located, Problem};
use crate::runtime::{lock, replace_file};

pub trait Entry: Clone + Serialize + DeserializeOwned {
    const DIRECTORY: &str;

    fn port(&self) -> &Id;
}

impl Entry for Attachment {
    const DIRECTORY: &str = "attachments";

    fn port(&self) -> &Id {
        &self.wiring.port
    }
}

impl Entry for Slot {
    const DIRECTORY: &str = "slots";

    fn port(&self) -> &Id {
        &self.port
    }
}

pub struct StateStore<T> {
    directory: PathBuf,
    /// The key is the name of the link's host end.
    entries: Mutex<BTreeMap<String, T>>,
}

impl<T: Entry> StateStore<T> {
    pub fn open(run_dir: &Located<PathBuf>) -> Result<Self, Problem> {
        let directory = run_dir.value.join(T::DIRECTORY);
        let files = fs::create_dir_all(&directory).and_then(|()| fs::read_dir(&directory)).map_err(|error| {
            run_dir.place.problem(format!("cannot use {}: {error}", directory.display()), "Run kuryr-daemon as root")
        })?;
        let mut entries = BTreeMap::new();
        for path in files.flatten().map(|file| file.path()).filter(|path| path.extension() == Some("json".as_ref())) {
            match fs::read(&path).and_then(|bytes| Ok(serde_json::from_slice::<T>(&bytes)?)) {
                Ok(entry) => drop(entries.insert(entry.port().tap_name(), entry)),
                Err(error) => warn!("Ignoring {}: {error}. Its port is unplugged once its pod is gone", path.display()),
            }
        }
        Ok(Self { directory, entries: Mutex::new(entries) })
    }

    pub fn all(&self) -> Vec<T> {
        lock(&self.entries).values().cloned().collect()
    }

    pub fn of_link(&self, tap: &str) -> Option<T> {
        lock(&self.entries).get(tap).cloned()
    }

    pub fn has_link(&self, tap: &str) -> bool {
        lock(&self.entries).contains_key(tap)
    }

    pub fn write(&self, entry: &T) -> Result<(), Error> {
        let tap = entry.port().tap_name();
        self.change(&tap, |path| replace_file(&path, &serde_json::to_vec(entry)?))?;
        lock(&self.entries).insert(tap, entry.clone());
        Ok(())
    }

    pub fn remove(&self, tap: &str) -> Result<(), Error> {
        if self.has_link(tap) {
            self.change(tap, |path| match fs::remove_file(path) {
                Err(error) if error.kind() == io::ErrorKind::NotFound => Ok(()),
                outcome => outcome,
            })?;
            lock(&self.entries).remove(tap);
        }
        Ok(())
    }

    fn change(&self, tap: &str, change: impl FnOnce(PathBuf) -> io::Result<()>) -> Result<(), Error> {
        change(self.directory.join(format!("{tap}.json")))
            .map_err(|error| Code::Io.because(format!("Cannot write to {}: {error}", self.directory.display())))
    }
}

impl StateStore<Attachment> {
    /// Returns the attachments of a sandbox, starting with the primary interface.
    pub fn of_sandbox(&self, key: &AttachmentKey) -> Vec<Attachment> {
        let mut all = Vec::from_iter(lock(&self.entries).values().filter(|attachment| attachment.key == *key).cloned());
        all.sort_by(|a, b| a.further.cmp(&b.further));
        all
    }

    pub fn count_pods(&self) -> usize {
        lock(&self.entries).values().filter(|attachment| attachment.further.is_none()).count()
    }
}

#[cfg(test)]
mod tests {
    use serde_json::Value;

    use super::*;
    use crate::testing::located;

    fn survives_a_restart_beside_a_damaged_file<T: Entry + PartialEq + std::fmt::Debug>(stored: &str) {
        let run_dir = tempfile::tempdir().unwrap();
        let directory = run_dir.path().join(T::DIRECTORY);
        let tap = "tap367ec972-15";
        let open = || StateStore::<T>::open(&located(run_dir.path().into())).unwrap();
        let entry: T = serde_json::from_str(stored).unwrap();
        open().write(&entry).unwrap();
        let written = fs::read_to_string(directory.join(format!("{tap}.json"))).unwrap();
        assert_eq!(written.parse::<Value>().unwrap(), stored.parse::<Value>().unwrap());
        fs::write(directory.join("damaged.json"), "{").unwrap();
        assert_eq!(open().all(), [entry]);
        open().remove(tap).unwrap();
        assert_eq!(open().all(), []);
    }

    #[test]
    fn the_stored_forms_are_fixed() {
        survives_a_restart_beside_a_damaged_file::<Attachment>(include_str!("../../../tests/fixtures/attachment.json"));
        survives_a_restart_beside_a_damaged_file::<Slot>(include_str!("../../../tests/fixtures/slot.json"));
    }
}
