//! The faults that a test can inject, and the rules that say which requests get them.

use std::sync::{Arc, Mutex, MutexGuard};

use super::Request;
use crate::harness::{Controller, Value, World};

/// All durations are in seconds.
#[derive(Clone, Debug)]
pub enum Fault {
    /// Answers with this status and the error body that the real service would send. The call has no effect.
    Status(u16),
    /// Answers 429 with this `Retry-After`. The call has no effect.
    TooManyRequests(u64),
    /// Answers with this status and this body. The call has no effect.
    Reply(u16, Value),
    /// Refuses the connection. Watches that are open stay so, unless the test calls `end_watches` on the stand-in.
    Refuse,
    /// Never answers. The call has no effect.
    Hang,
    /// The call takes effect and is answered after this time, even if the controller has given up or died by then.
    Delay(u64),
    /// The call takes effect at once, and is answered after this time.
    DelayReply(u64),
    /// The call takes effect, and the connection breaks in place of the answer.
    LoseReply,
    /// Asks the service for pages of one item.
    SmallPages,
    /// A watch gets its headers, and then neither an event nor an end.
    StallWatch,
    /// A watch ends in the middle of its first event.
    CutWatch,
    /// The call takes effect, and the controller is killed before it gets the answer.
    CrashAfter,
}

/// A fault in force. The test fails at its end if the fault has never fired, because it would then prove nothing.
#[derive(Clone)]
pub struct Rule(Arc<Mutex<State>>);

type Condition = Box<dyn Fn(&Request) -> bool + Send>;

struct State {
    pattern: String,
    fault: Fault,
    conditions: Vec<Condition>,
    limit: usize,
    fired: usize,
    must_fire: bool,
}

impl World {
    /// Applies the fault to every request that matches the pattern, until the rule is cleared. Of several rules that
    /// match, the oldest applies. `requests.rs` describes the patterns.
    pub fn inject(&self, pattern: &str, fault: Fault) -> Rule {
        let pattern = pattern.into();
        let state = State { pattern, fault, conditions: Vec::new(), limit: usize::MAX, fired: 0, must_fire: true };
        let rule = Rule(Arc::new(state.into()));
        self.gateway.rules().push(rule.clone());
        rule
    }

    /// Requests that a fault has delayed or hung stay so.
    pub fn clear_faults(&self) {
        self.gateway.rules().iter().for_each(Rule::clear);
    }

    #[track_caller]
    pub fn await_fault(&self, rule: &Rule) {
        self.until(&format!("{} to fire", rule.describe()), || rule.fired() > 0);
    }
}

impl Rule {
    pub fn once(self) -> Self {
        self.times(1)
    }

    pub fn times(self, count: usize) -> Self {
        self.state().limit = count;
        self
    }

    /// Applies only to requests whose body, as compact JSON, contains this text.
    pub fn with_body(self, text: &str) -> Self {
        let text = text.to_owned();
        self.when(move |request| request.body.to_string().contains(&text))
    }

    pub fn only_for(self, controller: Controller<'_>) -> Self {
        let number = controller.number;
        self.when(move |request| request.controller == number)
    }

    pub fn when(self, condition: impl Fn(&Request) -> bool + Send + 'static) -> Self {
        self.state().conditions.push(Box::new(condition));
        self
    }

    /// For a rule that only keeps something from happening, whether or not the controller tries it.
    pub fn may_not_fire(self) -> Self {
        self.state().must_fire = false;
        self
    }

    /// How many requests the fault has been applied to.
    pub fn fired(&self) -> usize {
        self.state().fired
    }

    pub fn clear(&self) {
        self.state().limit = 0;
    }

    pub(super) fn fire(&self, request: &Request) -> Option<Fault> {
        let mut state = self.state();
        let applies = state.fired < state.limit
            && request.matches(&state.pattern)
            && state.conditions.iter().all(|condition| condition(request));
        if !applies {
            return None;
        }
        state.fired += 1;
        Some(state.fault.clone())
    }

    pub(super) fn has_failed_to_fire(&self) -> bool {
        let state = self.state();
        state.must_fire && state.fired == 0
    }

    pub(super) fn describe(&self) -> String {
        let state = self.state();
        format!("{:?} for '{}'", state.fault, state.pattern)
    }

    fn state(&self) -> MutexGuard<'_, State> {
        self.0.lock().unwrap()
    }
}
