//! The node's Service table: the frontends of all Services, within a limit on their backends.

use std::collections::{BTreeMap, HashMap, HashSet};
use std::net::SocketAddr;

use crate::api::ObjectKey;
use crate::api::findings::listed;
use crate::api::frontend::{Change, Frontend, FrontendKey};

pub struct ServiceTable {
    limit: usize,
    /// The backends of all Services. Those of the host ports do not count, so that no Service can push them out.
    size: usize,
    frontends: HashMap<FrontendKey, Frontend>,
    owners: HashMap<Owner, Share>,
    /// The owners that lack frontends, each with the room that it needs for them.
    waiting: BTreeMap<Owner, usize>,
}

#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub enum Owner {
    HostPorts,
    Service(ObjectKey),
}

struct Share {
    keys: Box<[FrontendKey]>,
    size: usize,
}

/// What a call has done to the table.
#[derive(Debug, Default)]
pub struct Update {
    /// They must be applied in this order.
    pub changes: Vec<Change>,
    /// The Services that are left out, because the table has no room for them.
    pub refused: Vec<ObjectKey>,
    /// The owners that were left out in whole or in part, and that may fit now.
    pub to_retry: Vec<Owner>,
}

impl ServiceTable {
    pub fn new(limit: usize) -> Self {
        Self { limit, size: 0, frontends: HashMap::new(), owners: HashMap::new(), waiting: BTreeMap::new() }
    }

    pub fn size(&self) -> usize {
        self.size
    }

    pub fn iter(&self) -> impl Iterator<Item = (&FrontendKey, &Frontend)> + Clone {
        self.frontends.iter()
    }

    pub fn keys_of(&self, owner: &Owner) -> &[FrontendKey] {
        self.owners.get(owner).map_or(&[], |share| &share.keys)
    }

    pub fn is_refused(&self, owner: &Owner) -> bool {
        self.waiting.get(owner).is_some_and(|room| *room > 0)
    }

    /// Gives the owner these frontends in place of those that it had. If they do not fit, the largest Service is left
    /// out, so that one huge Service cannot keep all later ones from being served.
    pub fn set(&mut self, owner: &Owner, wanted: Vec<(FrontendKey, Frontend)>, update: &mut Update) {
        let size = match owner {
            Owner::HostPorts => 0,
            Owner::Service(_) => wanted.iter().map(|(_, frontend)| frontend.backends.len().max(1)).sum(),
        };
        if self.size - self.size_of(owner) + size > self.limit {
            let others = self.owners.iter().filter(|(other, share)| *other != owner && share.size > size);
            match others.map(|(other, share)| (share.size, other.clone())).max() {
                Some((room, largest)) => self.refuse(&largest, room, update),
                None => return self.refuse(owner, size, update),
            }
        }
        self.replace(owner, wanted, size, update);
    }

    /// Leaves out a Service that needs `room` backends.
    pub fn refuse(&mut self, owner: &Owner, room: usize, update: &mut Update) {
        self.replace(owner, Vec::new(), 0, update);
        self.waiting.insert(owner.clone(), room);
        if let Owner::Service(key) = owner {
            update.refused.push(key.clone());
        }
    }

    fn size_of(&self, owner: &Owner) -> usize {
        self.owners.get(owner).map_or(0, |share| share.size)
    }

    fn replace(&mut self, owner: &Owner, wanted: Vec<(FrontendKey, Frontend)>, size: usize, update: &mut Update) {
        let size_before = self.size_of(owner);
        let mut unwanted = HashSet::<_>::from_iter(self.owners.remove(owner).into_iter().flat_map(|share| share.keys));
        let mut keys = Vec::new();
        self.waiting.remove(owner);
        for (key, mut new) in wanted {
            // The cluster IP has passed from one Service to another, and we hear of the new one first.
            if !unwanted.remove(&key) && self.frontends.contains_key(&key) {
                self.waiting.insert(owner.clone(), 0);
                continue;
            }
            keys.push(key);
            let old = self.frontends.get(&key);
            if let Some(old) = old.filter(|old| old.backends != new.backends) {
                new.backends = keeping_positions(&old.backends, &new.backends);
            }
            if old != Some(&new) {
                update.changes.push(Change { key, old: self.frontends.insert(key, new.clone()), new: Some(new) });
            }
        }
        update.changes.extend(unwanted.iter().map(|&key| Change { key, old: self.frontends.remove(&key), new: None }));
        self.size = self.size - size_before + size;
        if !keys.is_empty() || size > 0 {
            self.owners.insert(owner.clone(), Share { keys: keys.into(), size });
        }
        if size < size_before || !unwanted.is_empty() {
            let fits = |(other, room): &(&Owner, &usize)| *other != owner && self.size + **room <= self.limit;
            update.to_retry.extend(self.waiting.iter().filter(fits).map(|(other, _)| other.clone()));
        }
    }
}

/// Puts a Service's frontends and their backends into words, for `kuryrctl explain`.
pub fn describe(frontends: impl Iterator<Item = (FrontendKey, Vec<SocketAddr>)>) -> String {
    let described = Vec::from_iter(BTreeMap::from_iter(frontends).into_iter().map(|(key, mut backends)| {
        backends.sort();
        if backends.is_empty() { format!("{key} refused") } else { format!("{key} to {}", listed(backends)) }
    }));
    if described.is_empty() { "no entry".into() } else { described.join("; ") }
}

/// Orders the new backends so that as few positions as possible change, since each change is a write to the kernel.
fn keeping_positions(old: &[SocketAddr], new: &[SocketAddr]) -> Vec<SocketAddr> {
    let mut unplaced = HashSet::<_>::from_iter(new);
    let kept = Vec::from_iter((0..new.len()).map(|at| old.get(at).filter(|backend| unplaced.remove(backend))));
    let mut others = new.iter().filter(|backend| unplaced.contains(backend));
    kept.into_iter().filter_map(|kept| kept.or_else(|| others.next())).copied().collect()
}
