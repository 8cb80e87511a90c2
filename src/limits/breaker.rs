//! Stops calls to an endpoint that keeps failing, and lets one through now and then to try it.

use std::collections::VecDeque;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

use parking_lot::Mutex;
use tokio::time::Instant;

use crate::config;

pub struct Breaker {
    settings: config::Breaker,
    /// Closed, with no failure since the last success. A healthy call reads nothing else.
    calm: AtomicBool,
    state: Mutex<State>,
}

/// Leave to make one call.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Pass {
    Ordinary,
    /// Its outcome closes the breaker or opens it again.
    Probe,
}

#[derive(Clone, Copy, Debug)]
pub enum Outcome {
    Success,
    Failure(Instant),
    /// The call ended in a way that says nothing about the endpoint.
    Unknown,
}

#[derive(Debug, PartialEq)]
pub enum Change {
    Opened,
    Closed,
}

impl Breaker {
    pub fn new(settings: config::Breaker) -> Self {
        Self {
            settings,
            calm: AtomicBool::new(true),
            state: Mutex::new(State::Closed(VecDeque::new())),
        }
    }

    /// Leave to make a call, or how long until the next probe.
    #[inline]
    pub fn admit(&self, now: Instant) -> Result<Pass, Duration> {
        if self.calm.load(Relaxed) {
            return Ok(Pass::Ordinary);
        }
        let mut state = self.state.lock();
        if let Some(wait) = self.wait(&state, now) {
            return Err(wait);
        }
        if let State::Closed(_) = *state {
            return Ok(Pass::Ordinary);
        }
        *state = State::Probing { since: now };
        Ok(Pass::Probe)
    }

    pub fn reset(&self) {
        *self.state.lock() = State::Closed(VecDeque::new());
    }

    /// Whether a call would be turned away now.
    pub fn is_open(&self, now: Instant) -> bool {
        !self.calm.load(Relaxed) && self.wait(&self.state.lock(), now).is_some()
    }

    #[inline]
    pub fn record(&self, pass: Pass, outcome: Outcome) -> Option<Change> {
        let failed = matches!(outcome, Outcome::Failure(_));
        if !self.settings.enabled || (!failed && self.calm.load(Relaxed)) {
            return None;
        }
        let mut state = self.state.lock();
        let change = state.record(pass, outcome, &self.settings);
        let calm = matches!(&*state, State::Closed(failures) if failures.is_empty());
        self.calm.store(calm, Relaxed);
        change
    }

    fn wait(&self, state: &State, now: Instant) -> Option<Duration> {
        let until = match *state {
            State::Closed(_) => return None,
            State::Open { until } => until,
            // A probe may be a call that runs for minutes. It does not hold up the next one.
            State::Probing { since } => since + self.settings.open,
        };
        (now < until).then(|| until - now)
    }
}

enum State {
    /// When each failure since the last success happened.
    Closed(VecDeque<Instant>),
    Open {
        until: Instant,
    },
    Probing {
        since: Instant,
    },
}

impl State {
    fn record(
        &mut self,
        pass: Pass,
        outcome: Outcome,
        settings: &config::Breaker,
    ) -> Option<Change> {
        let open = |now| Self::Open {
            until: now + settings.open,
        };
        match (&mut *self, pass, outcome) {
            (Self::Closed(failures), _, Outcome::Success) => failures.clear(),
            (Self::Closed(failures), _, Outcome::Failure(now)) => {
                while failures
                    .front()
                    .is_some_and(|at| now - *at > settings.window)
                {
                    failures.pop_front();
                }
                failures.push_back(now);
                if failures.len() >= settings.failures as usize {
                    *self = open(now);
                    return Some(Change::Opened);
                }
            }
            // Calls from before the breaker opened decide nothing.
            (Self::Closed(_), ..) | (_, Pass::Ordinary, _) => {}
            (_, Pass::Probe, Outcome::Success) => {
                *self = Self::Closed(VecDeque::new());
                return Some(Change::Closed);
            }
            (_, Pass::Probe, Outcome::Failure(now)) => {
                *self = open(now);
                return Some(Change::Opened);
            }
            (Self::Probing { since }, Pass::Probe, Outcome::Unknown) => {
                *self = Self::Open { until: *since }
            }
            (Self::Open { .. }, Pass::Probe, Outcome::Unknown) => {}
        }
        None
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;
    use crate::wire::strategies::seeded;

    const SECOND: Duration = Duration::from_secs(1);

    fn breaker() -> Breaker {
        Breaker::new(config::Breaker {
            failures: 3,
            window: 10 * SECOND,
            open: 30 * SECOND,
            ..config::Breaker::default()
        })
    }

    #[test]
    fn one_probe_decides() {
        let (breaker, start) = (breaker(), Instant::now());
        for _ in 0..3 {
            breaker.record(Pass::Ordinary, Outcome::Failure(start));
        }
        assert_eq!(breaker.record(Pass::Ordinary, Outcome::Success), None);
        assert_eq!(breaker.admit(start + SECOND), Err(29 * SECOND));

        let later = start + 30 * SECOND;
        assert_eq!(breaker.admit(later), Ok(Pass::Probe));
        assert!(breaker.admit(later).is_err());
        breaker.record(Pass::Probe, Outcome::Unknown);
        assert_eq!(breaker.admit(later), Ok(Pass::Probe));
        assert_eq!(
            breaker.record(Pass::Probe, Outcome::Failure(later)),
            Some(Change::Opened)
        );

        assert_eq!(breaker.admit(later + 30 * SECOND), Ok(Pass::Probe));
        assert_eq!(
            breaker.record(Pass::Probe, Outcome::Success),
            Some(Change::Closed)
        );
        assert_eq!(breaker.admit(later + 30 * SECOND), Ok(Pass::Ordinary));
    }

    proptest! {
        #![proptest_config(seeded())]

        #[test]
        fn opens_on_consecutive_failures_within_the_window(
            calls in prop::collection::vec((prop::bool::weighted(0.7), 0..9u32), 0..40),
        ) {
            let (breaker, mut now, mut run) = (breaker(), Instant::now(), Vec::new());
            for (fails, gap) in calls {
                now += gap * SECOND;
                match fails {
                    true => run.push(now),
                    false => run.clear(),
                }
                let outcome = if fails { Outcome::Failure(now) } else { Outcome::Success };
                breaker.record(Pass::Ordinary, outcome);
                let expected = run.len() >= 3 && now - run[run.len() - 3] <= 10 * SECOND;
                prop_assert_eq!(breaker.is_open(now), expected);
                if expected {
                    break;
                }
            }
        }
    }
}
