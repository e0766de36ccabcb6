//! The record of attachments: a file for each link, from which DEL, CHECK and GC work without asking anybody.
//!
//! It lives under `/run`, and so lasts exactly as long as the veths that it describes. That is also why nothing is
//! synced to disk.

use std::collections::BTreeMap;
use std::path::PathBuf;
use std::sync::Mutex;
use std::{fs, io};

use tracing::warn;

use crate::cni::{Code, Error};
use crate::config::{Located, Problem};
use crate::model::attachment::{Attachment, AttachmentKey};
use crate::runtime::{lock, replace_file};

pub struct Record {
    directory: PathBuf,
    /// By the name of the link's host end.
    attachments: Mutex<BTreeMap<String, Attachment>>,
}

impl Record {
    pub fn open(run_dir: &Located<PathBuf>) -> Result<Self, Problem> {
        let directory = run_dir.value.join("attachments");
        let entries = fs::create_dir_all(&directory).and_then(|()| fs::read_dir(&directory)).map_err(|error| {
            run_dir.place.problem(format!("cannot use {}: {error}", directory.display()), "Run kuryr-daemon as root")
        })?;
        let mut attachments = BTreeMap::new();
        for path in entries.flatten().map(|entry| entry.path()).filter(|path| path.extension() == Some("json".as_ref()))
        {
            match fs::read(&path).and_then(|bytes| Ok(serde_json::from_slice::<Attachment>(&bytes)?)) {
                Ok(attachment) => drop(attachments.insert(attachment.wiring.port.tap_name(), attachment)),
                Err(error) => warn!("Ignoring {}: {error}. Its port is unplugged once its pod is gone", path.display()),
            }
        }
        Ok(Self { directory, attachments: Mutex::new(attachments) })
    }

    pub fn count(&self) -> usize {
        lock(&self.attachments).len()
    }

    pub fn all(&self) -> Vec<Attachment> {
        lock(&self.attachments).values().cloned().collect()
    }

    pub fn of_link(&self, tap: &str) -> Option<Attachment> {
        lock(&self.attachments).get(tap).cloned()
    }

    pub fn of_sandbox(&self, key: &AttachmentKey) -> Option<Attachment> {
        lock(&self.attachments).values().find(|attachment| attachment.key == *key).cloned()
    }

    pub fn write(&self, attachment: &Attachment) -> Result<(), Error> {
        let tap = attachment.wiring.port.tap_name();
        self.change(&tap, |path| replace_file(&path, &serde_json::to_vec(attachment)?))?;
        lock(&self.attachments).insert(tap, attachment.clone());
        Ok(())
    }

    pub fn remove(&self, tap: &str) -> Result<(), Error> {
        if lock(&self.attachments).contains_key(tap) {
            self.change(tap, |path| match fs::remove_file(path) {
                Err(error) if error.kind() == io::ErrorKind::NotFound => Ok(()),
                outcome => outcome,
            })?;
            lock(&self.attachments).remove(tap);
        }
        Ok(())
    }

    fn change(&self, tap: &str, change: impl FnOnce(PathBuf) -> io::Result<()>) -> Result<(), Error> {
        change(self.directory.join(format!("{tap}.json")))
            .map_err(|error| Code::Io.because(format!("Cannot write to {}: {error}", self.directory.display())))
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::testing::located;

    const STORED: &str = include_str!("../../tests/fixtures/attachment.json");

    #[test]
    fn a_stored_attachment_is_found_after_a_restart_even_beside_a_damaged_one() {
        let run_dir = tempfile::tempdir().unwrap();
        let open = || Record::open(&located(run_dir.path().into())).unwrap();
        let attachment: Attachment = serde_json::from_str(STORED).unwrap();
        open().write(&attachment).unwrap();
        let written = fs::read(run_dir.path().join("attachments/tap367ec972-15.json")).unwrap();
        assert_eq!(
            serde_json::from_slice::<serde_json::Value>(&written).unwrap(),
            STORED.parse::<serde_json::Value>().unwrap()
        );
        fs::write(run_dir.path().join("attachments/damaged.json"), "{").unwrap();
        assert_eq!(open().of_sandbox(&attachment.key), Some(attachment));
        open().remove("tap367ec972-15").unwrap();
        assert_eq!(open().count(), 0);
    }
}
