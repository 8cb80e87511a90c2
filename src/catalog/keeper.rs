//! The task that keeps one upstream's listing fresh.

use std::pin::pin;
use std::sync::{Arc, Weak};
use std::time::Duration;

use futures_util::FutureExt;
use tokio::sync::Notify;
use tokio::time::{Instant, sleep_until, timeout, timeout_at};

use super::source::{Listing, Source};
use super::{Shared, discovery};
use crate::wire::failure::Failure;
use crate::wire::method::Kind;

/// For a listing that came without a lifetime.
pub const DEFAULT_TTL: Duration = Duration::from_secs(60);

pub async fn keep(source: Weak<Source>, wanted: Arc<Notify>, shared: Arc<Shared>) {
    let mut due = match source.upgrade() {
        Some(source) if source.upstream.fault().is_some() => return report_fault(&source),
        Some(source) => first_due(&source),
        None => return,
    };
    let (mut earliest, mut backoff) = (Instant::now(), MIN_BACKOFF);
    loop {
        let tick = Instant::now() + SESSION_SWEEP;
        let is_wanted = timeout_at(due.map_or(tick, |due| due.min(tick)), wanted.notified())
            .await
            .is_ok();
        if is_wanted {
            sleep_until(due.map_or(earliest, |due| due.min(earliest))).await;
        }
        let Some(source) = source.upgrade() else {
            return;
        };
        source.upstream.expire_sessions();
        if !is_wanted && due.is_none_or(|due| Instant::now() < due) {
            continue;
        }

        // What was asked for until now is about to be fetched.
        wanted.notified().now_or_never();
        let outcome = Box::pin(discover(&source, &shared)).await;
        let pause = match &outcome {
            Ok(listing) => {
                backoff = MIN_BACKOFF;
                period(listing)
            }
            Err(_) => {
                let pause = backoff.mul_f64(0.75 + fastrand::f64() / 4.0);
                backoff = (backoff * 2).min(MAX_BACKOFF);
                pause
            }
        };
        publish(&source, outcome, &shared);
        (earliest, due) = (Instant::now() + MIN_PERIOD, Some(Instant::now() + pause));
    }
}

fn report_fault(source: &Source) {
    let reason = source.upstream.fault().unwrap_or_default();
    tracing::warn!(upstream = source.name(), reason, "upstream unavailable");
    source.publish(Err(
        Failure::unavailable("is not set up correctly in weir").because(reason)
    ));
}

/// `None` if the first discovery waits to be wanted.
fn first_due(source: &Source) -> Option<Instant> {
    match &*source.listing() {
        Some(listing) => Some(listing.fetched_at + period(listing)),
        None => (!source.config.lazy).then(Instant::now),
    }
}

/// A listing that may not be cached at all is fetched again when a client lists.
fn period(listing: &Listing) -> Duration {
    listing
        .ttl()
        .filter(|ttl| !ttl.is_zero())
        .unwrap_or(DEFAULT_TTL)
        .max(MIN_PERIOD)
}

/// Gives each replica a try.
async fn discover(source: &Source, shared: &Shared) -> Result<Listing, Failure> {
    let mut untried = source.config.link.urls.len();
    loop {
        let outcome = discover_once(source, shared).await;
        untried = untried.saturating_sub(1);
        if outcome.is_err() {
            source.upstream.start_over();
        }
        if outcome.is_ok() || untried == 0 {
            return outcome;
        }
    }
}

async fn discover_once(source: &Source, shared: &Shared) -> Result<Listing, Failure> {
    let turn = shared.discoveries.acquire().await;
    let mut discovery = pin!(timeout(
        source.config.link.discover_timeout,
        discovery::discover(source)
    ));
    let outcome = match timeout(MAX_TURN, &mut discovery).await {
        Ok(outcome) => outcome,
        Err(_) => {
            // Stalled upstreams must not keep healthy ones waiting for a turn.
            drop(turn);
            discovery.await
        }
    };
    outcome.unwrap_or_else(|_| {
        Err(Failure::timeout(
            "did not list what it offers within its discover timeout",
        ))
    })
}

fn publish(source: &Source, outcome: Result<Listing, Failure>, shared: &Shared) {
    let upstream = source.name();
    match outcome {
        Ok(listing) => {
            let digests =
                |listing: &Listing| Kind::ALL.map(|kind| listing.list(kind).section.digest);
            let changed = source.listing().as_deref().map(digests) != Some(digests(&listing));
            let era = listing.greeting.era.as_str();
            let [tools, prompts, resources, templates] =
                Kind::ALL.map(|kind| listing.list(kind).section.entries.len());
            if source.publish(Ok(listing)) || changed {
                tracing::info!(
                    upstream,
                    era,
                    tools,
                    resources,
                    templates,
                    prompts,
                    "upstream ready"
                );
                shared.listing_changed.notify_waiters();
            }
        }
        Err(failure) => {
            let reason = failure.to_string();
            if !source.publish(Err(failure)) {
                tracing::warn!(upstream, reason, "upstream unavailable");
            }
        }
    }
}

/// However often clients ask, discoveries are this far apart.
const MIN_PERIOD: Duration = Duration::from_secs(1);
const MIN_BACKOFF: Duration = Duration::from_millis(250);
const MAX_BACKOFF: Duration = Duration::from_secs(30);
const MAX_TURN: Duration = Duration::from_secs(1);
const SESSION_SWEEP: Duration = Duration::from_secs(2);
