//! The addresses to which load balancers send traffic.

use std::collections::{BTreeSet, HashMap};
use std::net::IpAddr;

use crate::api::ObjectKey;

/// The member addresses of all load balancers. A pooled port with such an address must not go to another pod.
#[derive(Default)]
pub struct MemberAddresses {
    by_resource: HashMap<ObjectKey, Vec<IpAddr>>,
    counts: HashMap<IpAddr, u32>,
}

impl MemberAddresses {
    pub fn contains(&self, address: &IpAddr) -> bool {
        self.counts.contains_key(address)
    }

    /// Replaces the addresses of the custom resource `key`. Returns true if that has released an address.
    pub fn set(&mut self, key: ObjectKey, new: BTreeSet<IpAddr>) -> bool {
        new.iter().for_each(|address| *self.counts.entry(*address).or_default() += 1);
        let new = Vec::from_iter(new);
        let old = if new.is_empty() { self.by_resource.remove(&key) } else { self.by_resource.insert(key, new) };
        let before = self.counts.len();
        for address in old.into_iter().flatten() {
            match self.counts.get_mut(&address) {
                Some(count) if *count > 1 => *count -= 1,
                _ => drop(self.counts.remove(&address)),
            }
        }
        self.counts.len() < before
    }
}
