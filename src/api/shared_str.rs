//! A string that is stored once however many objects hold it. In a large cluster, most of the text in the controller's
//! memory repeats: ids, names of nodes, labels and states.

use std::fmt;
use std::ops::Deref;

use internment::ArcIntern;
use serde::{Deserialize, Serialize, Serializer};

/// It takes one pointer, and the text is freed with its last holder.
#[derive(Clone, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Hash, Deserialize)]
#[serde(from = "String")]
pub struct SharedStr(ArcIntern<Box<str>>);

impl From<String> for SharedStr {
    fn from(text: String) -> Self {
        Self(ArcIntern::new(text.into()))
    }
}

impl From<&str> for SharedStr {
    fn from(text: &str) -> Self {
        Self(ArcIntern::new(text.into()))
    }
}

impl Deref for SharedStr {
    type Target = str;

    fn deref(&self) -> &str {
        &self.0
    }
}

impl PartialEq<&str> for SharedStr {
    fn eq(&self, other: &&str) -> bool {
        **self == **other
    }
}

impl PartialEq<String> for SharedStr {
    fn eq(&self, other: &String) -> bool {
        **self == **other
    }
}

impl fmt::Display for SharedStr {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(self)
    }
}

impl Serialize for SharedStr {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        serializer.serialize_str(self)
    }
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    #[test]
    fn equal_strings_are_stored_once_and_are_ordered_and_written_as_text() {
        let mut parsed: Vec<SharedStr> = crate::testing::from(json!(["node-b", "node-a", "node-b"]));
        parsed.sort();
        assert_eq!(json!(parsed), json!(["node-a", "node-b", "node-b"]));
        assert_eq!(parsed[1].as_ptr(), parsed[2].as_ptr());
    }
}
