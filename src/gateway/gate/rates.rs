//! Applies the rate limits to a request, and shares their counts with other replicas.

use std::sync::{Arc, Weak};
use std::time::Duration;

use tokio::sync::Notify;
use tokio::time::{Instant, timeout};

use crate::auth::Caller;
use crate::config::{Dimension, Measure, RateLimit};
use crate::gateway::refusal::Refusal;
use crate::gateway::trail::Trail;
use crate::limits::rate::{Limiter, Permit};
use crate::policy::{Patterns, Spellings, Subject};
use crate::store::{Fleet, Vault};
use crate::wire::failure::Kind;

/// Each limit with its resources, unless it is for all.
pub struct Rates(Vec<(Arc<Limiter>, Option<Patterns>)>);

impl Rates {
    /// A limit that has not changed keeps its counts.
    pub(super) fn new(limits: &[RateLimit], vault: &Vault, old: Option<&Self>) -> Self {
        let start = |limit: &RateLimit| {
            let shared = vault
                .fleet
                .clone()
                .filter(|_| !matches!(limit.measure, Measure::Concurrent(_)));
            let batch_due = shared.as_ref().map(|_| Arc::new(Notify::new()));
            let limiter = Limiter::new(limit.clone(), batch_due.clone());
            if let Some((fleet, batch_due)) = shared.zip(batch_due) {
                tokio::spawn(share(Arc::downgrade(&limiter), fleet, batch_due));
            }
            limiter
        };
        let entry = |limit: &RateLimit| {
            let kept =
                old.and_then(|old| old.0.iter().find(|(limiter, _)| limiter.config == *limit));
            let is_for_all = limit
                .reach
                .resources
                .iter()
                .any(|resource| resource.is_all());
            (
                kept.map_or_else(|| start(limit), |(limiter, _)| limiter.clone()),
                (!is_for_all).then(|| Patterns::new(&limit.reach)),
            )
        };
        Self(limits.iter().map(entry).collect())
    }

    /// Takes a permit from each limit that is about the subject and `applies`, or from none.
    pub(super) fn admit(
        &self,
        (caller, subject): (&Caller, Subject<'_>),
        applies: impl Fn(&RateLimit) -> bool,
        trail: &mut Trail,
        refuse: impl FnOnce(Kind, String) -> Refusal,
    ) -> Result<(), Refusal> {
        let mut spellings = None;
        for (limiter, patterns) in &self.0 {
            let limit = &limiter.config;
            let mut is_about = |patterns: &Patterns| {
                patterns.matches(
                    subject.upstream,
                    spellings.get_or_insert_with(|| Spellings::new(subject.kind, subject.name)),
                )
            };
            if !limit.reach.includes(&caller.roles)
                || !applies(limit)
                || !patterns.as_ref().is_none_or(&mut is_about)
            {
                continue;
            }
            let key = limit.by.iter().fold(0, |key: u128, dimension| {
                key.rotate_left(1)
                    ^ match dimension {
                        Dimension::Caller => caller.id,
                        Dimension::Upstream => crate::auth::digest(&[subject.upstream]),
                        Dimension::Tool => {
                            let spellings = Spellings::new(subject.kind, subject.name);
                            crate::auth::digest(&[subject.upstream, spellings.plainest()])
                        }
                    }
            });
            match limiter.admit(key, Instant::now()) {
                Ok(permit) => trail.permits.push(permit),
                Err(wait) => {
                    trail.permits.drain(..).for_each(Permit::refund);
                    trail.record.rule = Some(limit.id.as_str().into());
                    let millis = wait.as_millis() as u64 + 1;
                    let text = format!(
                        "The rate limit \"{}\" is used up. The call did not run; try again in {:.1} s",
                        limit.id,
                        millis.div_ceil(100) as f64 / 10.0
                    );
                    let refusal = refuse(Kind::RateLimited, text);
                    return Err(refusal.with_member("retryAfterMs", millis.into()));
                }
            }
        }
        Ok(())
    }
}

/// Reports what this replica has used, and learns what all have. No call waits for it: while the
/// store is down, each replica enforces the limit by itself.
async fn share(limiter: Weak<Limiter>, fleet: Arc<Fleet>, batch_due: Arc<Notify>) {
    let mut polled_at = Instant::now();
    loop {
        let _ = timeout(POLL, batch_due.notified()).await;
        let Some(limiter) = limiter.upgrade() else {
            return;
        };
        let is_poll = polled_at.elapsed() >= POLL;
        polled_at = if is_poll { Instant::now() } else { polled_at };
        for reports in limiter
            .take_reports(Instant::now(), is_poll)
            .chunks(MAX_REPORTS)
        {
            let Ok(debts) = fleet.spend(&limiter.config.id, reports).await else {
                break;
            };
            for ((key, _), debt) in reports.iter().zip(debts) {
                limiter.adopt(*key, debt, Instant::now());
            }
        }
    }
}

const POLL: Duration = Duration::from_millis(100);
const MAX_REPORTS: usize = 512;
