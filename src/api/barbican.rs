//! A certificate that Kuryr has stored in Barbican. A secret has no description, so the mark is in its name.

use super::Id;
use super::mark::Mark;

const DIGEST: &str = " chain=";

#[derive(Clone, Debug, PartialEq)]
pub struct StoredCertificate {
    pub id: Id,
    /// The URL by which Octavia refers to the secret. Kuryr never requests this URL.
    pub reference: String,
    pub mark: Mark,
    pub digest: String,
}

impl StoredCertificate {
    pub fn name(mark: &Mark, digest: &str) -> String {
        format!("{mark}{DIGEST}{digest}")
    }

    /// Returns `None` for a secret that Kuryr did not create.
    pub fn parse(name: &str, reference: &str) -> Option<Self> {
        let (mark, digest) = name.split_once(DIGEST)?;
        let id = reference.rsplit('/').next()?.parse().ok()?;
        Some(Self { id, reference: reference.into(), mark: Mark::parse(mark)?, digest: digest.into() })
    }
}
