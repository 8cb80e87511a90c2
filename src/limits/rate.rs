//! Rate limits. Each count is the time by which all that has been used will have been paid for.

use std::sync::Arc;
use std::time::Duration;

use ahash::AHashMap;
use parking_lot::Mutex;
use tokio::sync::Notify;
use tokio::time::Instant;

use crate::config::{Measure, Rate, RateLimit};

pub struct Limiter {
    pub config: RateLimit,
    /// Woken when a count has a batch to report. Absent if no other replica shares the counts.
    batch_due: Option<Arc<Notify>>,
    shards: [Mutex<AHashMap<u128, Count>>; SHARDS],
}

struct Count {
    paid_at: Instant,
    running: u32,
    /// What other replicas have yet to hear of.
    unreported: Duration,
}

/// A call's place under one limit.
pub struct Permit {
    limiter: Arc<Limiter>,
    key: u128,
}

impl Limiter {
    pub fn new(config: RateLimit, batch_due: Option<Arc<Notify>>) -> Arc<Self> {
        Arc::new(Self {
            config,
            batch_due,
            shards: Default::default(),
        })
    }

    /// Admits a call, or says how long to wait. `key` is a hash of what it is counted by.
    pub fn admit(self: &Arc<Self>, key: u128, now: Instant) -> Result<Permit, Duration> {
        let mut counts = self.shard(key).lock();
        if counts.len() >= counts.capacity().min(MAX_COUNTS / SHARDS) && !counts.contains_key(&key)
        {
            counts.retain(|_, count| count.running > 0 || count.paid_at > now);
            if counts.len() >= MAX_COUNTS / SHARDS {
                return Err(GUESS);
            }
        }
        let count = counts.entry(key).or_insert(Count {
            paid_at: now,
            running: 0,
            unreported: Duration::ZERO,
        });
        let debt = count.paid_at.saturating_duration_since(now);
        match self.config.measure {
            Measure::Concurrent(most) if count.running >= most => return Err(GUESS),
            Measure::Calls(rate) | Measure::Bytes(rate) if debt > cost(rate, rate.burst - 1) => {
                return Err(debt - cost(rate, rate.burst - 1));
            }
            Measure::Calls(rate) => self.charge(count, rate, 1, now),
            _ => {}
        }
        count.running += 1;
        Ok(Permit {
            limiter: self.clone(),
            key,
        })
    }

    /// The counts that are in use, each with what it has used since it was last asked.
    pub fn take_reports(&self, now: Instant, with_quiet: bool) -> Vec<(u128, Duration)> {
        let mut reports = Vec::new();
        for shard in &self.shards {
            for (key, count) in shard.lock().iter_mut() {
                if !count.unreported.is_zero() || (with_quiet && count.paid_at > now) {
                    reports.push((*key, std::mem::take(&mut count.unreported)));
                }
            }
        }
        reports
    }

    /// Takes on what all replicas together owe.
    pub fn adopt(&self, key: u128, debt: Duration, now: Instant) {
        if let Some(count) = self.shard(key).lock().get_mut(&key) {
            count.paid_at = count
                .paid_at
                .max(now + (debt + count.unreported).min(MAX_DEBT));
        }
    }

    fn charge(&self, count: &mut Count, rate: Rate, amount: u64, now: Instant) {
        count.paid_at = (count.paid_at.max(now) + cost(rate, amount)).min(now + MAX_DEBT);
        if let Some(batch_due) = &self.batch_due {
            count.unreported += cost(rate, amount);
            if count.unreported >= cost(rate, rate.burst / BATCHES) {
                batch_due.notify_one();
            }
        }
    }

    fn shard(&self, key: u128) -> &Mutex<AHashMap<u128, Count>> {
        &self.shards[key as usize % SHARDS]
    }
}

impl Permit {
    /// The call has ended, with a response of this size.
    pub fn settle(self, bytes: u64, now: Instant) {
        if let Measure::Bytes(rate) = self.limiter.config.measure {
            self.update(|count| self.limiter.charge(count, rate, bytes, now));
        }
    }

    /// Another limit has refused the call.
    pub fn refund(self) {
        if let Measure::Calls(rate) = self.limiter.config.measure {
            self.update(|count| {
                count.paid_at = count
                    .paid_at
                    .checked_sub(cost(rate, 1))
                    .unwrap_or(count.paid_at);
                count.unreported = count.unreported.saturating_sub(cost(rate, 1));
            });
        }
    }

    fn update(&self, change: impl FnOnce(&mut Count)) {
        self.limiter
            .shard(self.key)
            .lock()
            .get_mut(&self.key)
            .map(change);
    }
}

impl Drop for Permit {
    fn drop(&mut self) {
        self.update(|count| count.running -= 1);
    }
}

fn cost(rate: Rate, amount: u64) -> Duration {
    let nanos = rate.per.as_nanos() * u128::from(amount) / u128::from(rate.amount);
    Duration::from_nanos(nanos.min(MAX_DEBT.as_nanos()) as u64)
}

const SHARDS: usize = 16;
/// Of one limit, that are in use at once.
const MAX_COUNTS: usize = 1 << 20;
/// A replica reports each time it has used this part of a burst.
const BATCHES: u64 = 20;
/// Where nothing says when there will be room.
const GUESS: Duration = Duration::from_secs(1);
const MAX_DEBT: Duration = Duration::from_secs(10 * 366 * 24 * 3600);

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;
    use crate::config::Reach;
    use crate::wire::strategies::seeded;

    proptest! {
        #![proptest_config(seeded())]

        #[test]
        fn no_span_of_time_admits_more_than_its_rate_and_a_burst(gaps in prop::collection::vec(0u64..150, 1..200), burst in 1u64..8) {
            let measure = Measure::Calls(Rate { amount: 10, per: Duration::from_secs(1), burst });
            let reach = Reach { resources: Vec::new(), callers: None };
            let limiter = Limiter::new(RateLimit { id: String::new(), reach, by: Vec::new(), measure }, None);
            let (mut now, mut admitted) = (Instant::now(), Vec::new());
            for gap in gaps {
                now += Duration::from_millis(gap);
                if let Err(wait) = limiter.admit(0, now).map(drop) {
                    prop_assert!(limiter.admit(0, now + wait - Duration::from_nanos(1)).is_err());
                    now += wait;
                    prop_assert!(limiter.admit(0, now).is_ok(), "the stated wait was too short");
                }
                admitted.push(now);
            }
            for (index, since) in admitted.iter().enumerate() {
                prop_assert!((admitted.len() - index) as u64 <= burst + (now - *since).as_millis() as u64 / 100);
            }
        }
    }
}
