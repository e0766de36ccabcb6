//! Strings and lists that are stored once however many objects hold them. In a large cluster, most of the controller's
//! data repeats: ids, names of nodes, labels, states, subnets and security groups.

use std::fmt;
use std::hash::Hash;
use std::ops::Deref;

use internment::ArcIntern;
use serde::{Deserialize, Deserializer, Serialize, Serializer};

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

impl PartialEq<str> for SharedStr {
    fn eq(&self, other: &str) -> bool {
        **self == *other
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

/// What a [`SharedList`] can hold.
pub trait Item: Eq + Hash + Send + Sync + 'static {}

impl<T: Eq + Hash + Send + Sync + 'static> Item for T {}

#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct SharedList<T: Item>(ArcIntern<Box<[T]>>);

impl<T: Item> Default for SharedList<T> {
    fn default() -> Self {
        Vec::new().into()
    }
}

impl<T: Item> From<Vec<T>> for SharedList<T> {
    fn from(items: Vec<T>) -> Self {
        Self(ArcIntern::new(items.into()))
    }
}

impl<T: Item> FromIterator<T> for SharedList<T> {
    fn from_iter<I: IntoIterator<Item = T>>(items: I) -> Self {
        Vec::from_iter(items).into()
    }
}

impl<T: Item> Deref for SharedList<T> {
    type Target = [T];

    fn deref(&self) -> &[T] {
        &self.0
    }
}

impl<'a, T: Item> IntoIterator for &'a SharedList<T> {
    type Item = &'a T;
    type IntoIter = std::slice::Iter<'a, T>;

    fn into_iter(self) -> Self::IntoIter {
        self.iter()
    }
}

impl<T: Item + Serialize> Serialize for SharedList<T> {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        serializer.collect_seq(self)
    }
}

impl<'de, T: Item + Deserialize<'de>> Deserialize<'de> for SharedList<T> {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        Vec::deserialize(deserializer).map(Self::from)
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

    #[test]
    fn equal_lists_are_stored_once_and_keep_their_order() {
        let lists = json!([[443, 80], [80, 443], [443, 80], []]);
        let parsed: Vec<SharedList<u16>> = crate::testing::from(lists.clone());
        assert_eq!(json!(parsed), lists);
        assert_eq!(parsed[0].as_ptr(), parsed[2].as_ptr());
        assert_ne!(parsed[0], parsed[1]);
        assert_eq!(parsed[3], SharedList::default());
    }
}
