//! Sets a replica aside whose calls fail often, though never often enough in a row for its breaker.
//!
//! It is only passed over while another will do, so a fault that all share ejects none in effect.

use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;

use parking_lot::Mutex;
use tokio::time::Instant;

use crate::config;

pub struct Ejection {
    settings: config::Breaker,
    /// Not ejected, and no recent call has failed. A healthy call reads nothing else.
    calm: AtomicBool,
    state: Mutex<State>,
}

#[derive(Default)]
struct State {
    /// A bit for each of the last 64 calls, set if it failed.
    failures: u64,
    until: Option<Instant>,
}

impl Ejection {
    pub fn new(settings: config::Breaker) -> Self {
        Self {
            settings,
            calm: AtomicBool::new(true),
            state: Mutex::default(),
        }
    }

    pub fn is_ejected(&self, now: Instant) -> bool {
        !self.calm.load(Relaxed) && self.state.lock().until.is_some_and(|until| now < until)
    }

    /// Returns whether this call has ejected it.
    #[inline]
    pub fn record(&self, has_failed: bool, now: impl FnOnce() -> Instant) -> bool {
        if (!has_failed && self.calm.load(Relaxed))
            || !self.settings.enabled
            || self.settings.error_rate == 0.0
        {
            return false;
        }
        let (mut state, now) = (self.state.lock(), now());
        if state.until.is_some_and(|until| now < until) {
            return false;
        }
        let failures = state.failures << 1 | u64::from(has_failed);
        let is_ejected =
            f64::from(failures.count_ones()) >= self.settings.error_rate * f64::from(u64::BITS);
        *state = match is_ejected {
            true => State {
                failures: 0,
                until: Some(now + self.settings.open),
            },
            false => State {
                failures,
                until: None,
            },
        };
        self.calm.store(failures == 0, Relaxed);
        is_ejected
    }
}
