//! Lets calls about one thing run one after another, and calls about different things at once.

use std::collections::HashMap;
use std::hash::Hash;
use std::sync::{Arc, Mutex, Weak};

use tokio::sync::{Mutex as AsyncMutex, OwnedMutexGuard};
use tokio_util::sync::CancellationToken;

use super::lock;

pub struct KeyedMutex<K>(Mutex<HashMap<K, Line>>);

struct Line {
    turn: Weak<AsyncMutex<()>>,
    /// Of whoever asked last.
    overtaken: CancellationToken,
}

pub struct KeyGuard {
    _held: OwnedMutexGuard<()>,
    /// Cancelled when somebody else asks for a turn. The holder decides whether that is a reason to give up.
    pub overtaken: CancellationToken,
}

impl<K> Default for KeyedMutex<K> {
    fn default() -> Self {
        Self(Mutex::default())
    }
}

impl<K: Eq + Hash + Clone> KeyedMutex<K> {
    pub async fn take(&self, key: &K) -> KeyGuard {
        let overtaken = CancellationToken::new();
        let turn = {
            let mut lines = lock(&self.0);
            lines.retain(|_, line| line.turn.strong_count() > 0);
            let earlier = lines.remove(key).inspect(|line| line.overtaken.cancel());
            let turn = earlier.and_then(|line| line.turn.upgrade()).unwrap_or_default();
            lines.insert(key.clone(), Line { turn: Arc::downgrade(&turn), overtaken: overtaken.clone() });
            turn
        };
        KeyGuard { _held: turn.lock_owned().await, overtaken }
    }

    pub fn is_taken(&self, key: &K) -> bool {
        lock(&self.0).get(key).is_some_and(|line| line.turn.strong_count() > 0)
    }
}

#[cfg(test)]
mod tests {
    use futures::FutureExt;

    use super::*;

    #[tokio::test]
    async fn a_second_caller_waits_and_the_first_is_told() {
        let turns = KeyedMutex::default();
        let first = turns.take(&"a").await;
        assert!(turns.take(&"b").now_or_never().is_some() && !first.overtaken.is_cancelled());
        let mut second = Box::pin(turns.take(&"a"));
        assert!((&mut second).now_or_never().is_none() && first.overtaken.is_cancelled());
        drop(first);
        assert!(!second.await.overtaken.is_cancelled());
        assert!(!turns.is_taken(&"a"));
    }
}
