//! A mutex for each key: work on the same key runs in sequence, and work on different keys runs concurrently.

use std::collections::HashMap;
use std::hash::Hash;
use std::sync::{Arc, Mutex, Weak};

use tokio::sync::{Mutex as AsyncMutex, OwnedMutexGuard};
use tokio_util::sync::CancellationToken;

use super::lock;

pub struct KeyedMutex<K>(Mutex<HashMap<K, Entry>>);

struct Entry {
    mutex: Weak<AsyncMutex<()>>,
    /// The token of the caller that asked for this lock most recently.
    superseded: CancellationToken,
}

pub struct KeyGuard {
    _held: OwnedMutexGuard<()>,
    /// Is cancelled when another caller asks for the same lock. The holder decides whether to stop early.
    pub superseded: CancellationToken,
}

impl<K> Default for KeyedMutex<K> {
    fn default() -> Self {
        Self(Mutex::default())
    }
}

impl<K: Eq + Hash + Clone> KeyedMutex<K> {
    pub async fn lock(&self, key: &K) -> KeyGuard {
        let token = CancellationToken::new();
        let mutex = {
            let mut entries = lock(&self.0);
            entries.retain(|_, entry| entry.mutex.strong_count() > 0);
            let previous = entries.remove(key).inspect(|entry| entry.superseded.cancel());
            let mutex = previous.and_then(|entry| entry.mutex.upgrade()).unwrap_or_default();
            entries.insert(key.clone(), Entry { mutex: Arc::downgrade(&mutex), superseded: token.clone() });
            mutex
        };
        KeyGuard { _held: mutex.lock_owned().await, superseded: token }
    }

    pub fn is_locked(&self, key: &K) -> bool {
        lock(&self.0).get(key).is_some_and(|entry| entry.mutex.strong_count() > 0)
    }
}

#[cfg(test)]
mod tests {
    use futures::FutureExt;

    use super::*;

    #[tokio::test]
    async fn a_second_caller_waits_and_the_holder_is_notified() {
        let locks = KeyedMutex::default();
        let first = locks.lock(&"a").await;
        assert!(locks.lock(&"b").now_or_never().is_some() && !first.superseded.is_cancelled());
        let mut second = Box::pin(locks.lock(&"a"));
        assert!((&mut second).now_or_never().is_none() && first.superseded.is_cancelled());
        drop(first);
        assert!(!second.await.superseded.is_cancelled());
        assert!(!locks.is_locked(&"a"));
    }
}
