//! Decides which of the ready keys gets the next pass.

use std::collections::{BTreeMap, HashMap, VecDeque};
use std::hash::Hash;

pub trait Order<K> {
    fn add(&mut self, key: K);
    /// Is called when a key that is already waiting is pushed again.
    fn reconsider(&mut self, _key: K) {}
    /// Returns the next key to run. Returns `None` if no key waits, or if none may start until a pass has finished.
    fn start_next(&mut self) -> Option<K>;
    fn finish(&mut self, _key: &K) {}
    fn waiting(&self) -> usize;
    fn shrink_to_fit(&mut self) {}
}

impl<K> Order<K> for VecDeque<K> {
    fn add(&mut self, key: K) {
        self.push_back(key);
    }

    fn start_next(&mut self) -> Option<K> {
        self.pop_front()
    }

    fn waiting(&self) -> usize {
        self.len()
    }

    fn shrink_to_fit(&mut self) {
        VecDeque::shrink_to_fit(self);
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub enum Priority {
    High,
    Normal,
    Low,
}

impl Priority {
    /// Returns how many passes of this priority may run at once, in total and for one namespace. Each priority has its
    /// own limits, so that none can starve another.
    fn limits(self) -> (usize, usize) {
        match self {
            Self::High => (6, 2),
            Self::Normal => (4, 2),
            Self::Low => (2, 1),
        }
    }
}

#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct FairnessKey {
    pub priority: Priority,
    /// It is empty for work that belongs to no namespace.
    pub namespace: String,
}

#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
struct Position {
    priority: Priority,
    /// A namespace has at most one key in each round.
    round: u64,
    arrival: u64,
}

impl Position {
    fn first_of(priority: Priority) -> Self {
        Self { priority, round: 0, arrival: 0 }
    }
}

/// Orders keys by priority. Within one priority, the namespaces take turns.
pub struct FairOrder<K, F> {
    place_of: F,
    line: BTreeMap<Position, (K, FairnessKey)>,
    positions: HashMap<K, Position>,
    next_rounds: HashMap<FairnessKey, u64>,
    arrivals: u64,
    running: Vec<(K, FairnessKey)>,
}

impl<K, F> FairOrder<K, F> {
    pub fn new(place_of: F) -> Self {
        let (line, positions, next_rounds, arrivals, running) = Default::default();
        Self { place_of, line, positions, next_rounds, arrivals, running }
    }

    fn line_of(&self, priority: Priority) -> impl Iterator<Item = (&Position, &(K, FairnessKey))> {
        self.line.range(Position::first_of(priority)..).take_while(move |(it, _)| it.priority == priority)
    }

    fn next_of(&self, priority: Priority) -> Option<Position> {
        let (total_limit, namespace_limit) = priority.limits();
        let running = || self.running.iter().map(|(_, place)| place).filter(|place| place.priority == priority);
        if running().count() >= total_limit {
            return None;
        }
        let is_below_limit = |place: &FairnessKey| running().filter(|other| *other == place).count() < namespace_limit;
        self.line_of(priority).find(|(_, (_, place))| is_below_limit(place)).map(|(position, _)| *position)
    }
}

impl<K: Clone + Eq + Hash, F: Fn(&K) -> FairnessKey> Order<K> for FairOrder<K, F> {
    fn add(&mut self, key: K) {
        let place = (self.place_of)(&key);
        if let Some(before) = self.positions.get(&key) {
            if before.priority <= place.priority {
                return;
            }
            self.line.remove(before);
        }
        let current = self.line_of(place.priority).next().map(|(position, _)| position.round);
        if current.is_none() {
            self.next_rounds.retain(|other, _| other.priority != place.priority);
        }
        let next = self.next_rounds.entry(place.clone()).or_default();
        let round = current.unwrap_or_default().max(*next);
        *next = round + 1;
        self.arrivals += 1;
        let position = Position { priority: place.priority, round, arrival: self.arrivals };
        self.positions.insert(key.clone(), position);
        self.line.insert(position, (key, place));
    }

    fn reconsider(&mut self, key: K) {
        self.add(key);
    }

    fn start_next(&mut self) -> Option<K> {
        let position = [Priority::High, Priority::Normal, Priority::Low].into_iter().find_map(|it| self.next_of(it))?;
        let (key, place) = self.line.remove(&position)?;
        self.positions.remove(&key);
        self.running.push((key.clone(), place));
        Some(key)
    }

    fn finish(&mut self, key: &K) {
        self.running.retain(|(other, _)| other != key);
    }

    fn waiting(&self) -> usize {
        self.line.len()
    }
}

#[cfg(test)]
mod tests {
    use std::cell::Cell;
    use std::iter::from_fn;

    use super::Priority::{High, Low, Normal};
    use super::*;

    /// A key's first letter is its namespace.
    fn place(priority: Priority, key: &str) -> FairnessKey {
        FairnessKey { priority, namespace: key[..1].into() }
    }

    #[test]
    fn namespaces_take_turns_and_one_that_comes_late_joins_the_current_round() {
        let mut order = FairOrder::new(|key: &&str| place(Normal, key));
        ["a1", "a2", "a3", "a4", "b1", "b2", "b3"].into_iter().for_each(|key| order.add(key));
        let mut passes = Vec::new();
        while let Some(key) = order.start_next() {
            order.finish(&key);
            passes.push(key);
            if key == "a2" {
                ["c1", "c2"].into_iter().for_each(|key| order.add(key));
            }
        }
        assert_eq!(passes, ["a1", "b1", "a2", "b2", "c1", "a3", "b3", "c2", "a4"]);
    }

    #[test]
    fn a_key_moves_up_when_its_priority_rises_and_each_priority_keeps_its_limits() {
        let priority = Cell::new(Low);
        let mut order = FairOrder::new(|key: &&str| place(priority.get(), key));
        ["a1", "a2", "a3", "a4", "a5", "b1", "c1"].into_iter().for_each(|key| order.add(key));
        priority.set(High);
        ["a3", "a4", "a5"].into_iter().for_each(|key| order.reconsider(key));
        assert_eq!(Vec::from_iter(from_fn(|| order.start_next())), ["a3", "a4", "a1", "b1"]);
        assert_eq!(order.waiting(), 3);
    }
}
