//! A mutex for each key: work on the same key runs in sequence, and work on different keys runs concurrently.

use std::collections::HashMap;
use std::hash::Hash;
use std::sync::{Arc, Mutex, Weak};

use tokio::sync::{Mutex as AsyncMutex, OwnedMutexGuard};
use tokio_util::sync::CancellationToken;

use super::lock;

pub struct KeyedMutex<K>(Mutex<HashMap<K, Line>>);

struct Line {
    turn: Weak<AsyncMutex<()>>,
    /// The token of the caller that asked for this lock most recently.
    overtaken: CancellationToken,
}

pub struct KeyGuard {
    _held: OwnedMutexGuard<()>,
    /// Is cancelled when another caller asks for the same lock. The holder decides whether to stop early.
    pub overtaken: CancellationToken,
}

impl<K> Default for KeyedMutex<K> {
    fn default() -> Self {
        Self(Mutex::default())
    }
}

impl<K: Eq + Hash + Clone> KeyedMutex<K> {
    pub async fn take(&self, key: &K) -> KeyGuard {
        let token = CancellationToken::new();
        let mutex = {
            let mut entries = lock(&self.0);
            entries.retain(|_, entry| entry.turn.strong_count() > 0);
            let previous = entries.remove(key).inspect(|entry| entry.overtaken.cancel());
            let mutex = previous.and_then(|entry| entry.turn.upgrade()).unwrap_or_default();
            entries.insert(key.clone(), Line { turn: Arc::downgrade(&mutex), overtaken: token.clone() });
            mutex
        };
        KeyGuard { _held: mutex.lock_owned().await, overtaken: token }
    }

    pub fn is_taken(&self, key: &K) -> bool {
        lock(&self.0).get(key).is_some_and(|entry| entry.turn.strong_count() > 0)
    }
}

#[cfg(test)]
mod tests {
    use futures::FutureExt;

    use super::*;

    #[tokio::test]
    async fn a_second_caller_waits_and_the_holder_is_notified() {
        let locks = KeyedMutex::default();
        let first = locks.take(&"a").await;
        assert!(locks.take(&"b").now_or_never().is_some() && !first.overtaken.is_cancelled());
        let mut second = Box::pin(locks.take(&"a"));
        assert!((&mut second).now_or_never().is_none() && first.overtaken.is_cancelled());
        drop(first);
        assert!(!second.await.overtaken.is_cancelled());
        assert!(!locks.is_taken(&"a"));
    }
}
