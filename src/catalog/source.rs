//! One upstream, and what is known of it.

use std::sync::{Arc, OnceLock};
use std::time::Duration;

use arc_swap::{ArcSwapOption, Guard};
use tokio::sync::{Notify, SetOnce};
use tokio::time::Instant;
use tokio_util::task::AbortOnDropHandle;

use super::section::Section;
use super::{Shared, keeper};
use crate::config::{self, Filter};
use crate::telemetry::Throttle;
use crate::upstream::{Greeting, Upstream};
use crate::wire::failure::Failure;
use crate::wire::method::Kind;
use crate::wire::namespace::Namespace;

/// It lives, and is kept fresh, until a reload has removed it and its last call has ended.
pub struct Source {
    pub config: Arc<config::Upstream>,
    pub upstream: Arc<Upstream>,
    /// Absent if the prefix is empty.
    pub namespace: Option<Arc<Namespace>>,
    /// Once there is a listing it stays, however stale, until a better one comes.
    listing: ArcSwapOption<Listing>,
    /// Why the last discovery failed.
    failure: ArcSwapOption<Failure>,
    /// Set when the first discovery has ended, either way.
    settled: SetOnce<()>,
    wanted: Arc<Notify>,
    log: Throttle,
    keeper: OnceLock<AbortOnDropHandle<()>>,
}

pub struct Listing {
    pub greeting: Greeting,
    pub fetched_at: Instant,
    /// In the order of [`Kind::ALL`].
    pub lists: Vec<List>,
}

pub struct List {
    pub section: Arc<Section>,
    /// Absent if the server gave none.
    pub ttl: Option<Duration>,
    pub is_public: bool,
}

impl Listing {
    pub fn list(&self, kind: Kind) -> &List {
        &self.lists[kind as usize]
    }

    /// The shortest lifetime that the server gave.
    pub fn ttl(&self) -> Option<Duration> {
        self.lists.iter().filter_map(|list| list.ttl).min()
    }
}

impl Source {
    pub(super) fn start(
        config: &Arc<config::Upstream>,
        upstream: Arc<Upstream>,
        listing: Option<Arc<Listing>>,
        shared: &Arc<Shared>,
    ) -> Arc<Self> {
        let source = Arc::new(Self {
            config: config.clone(),
            upstream,
            namespace: (!config.prefix.is_empty()).then(|| Arc::new(Namespace::new(&config.name))),
            settled: SetOnce::new_with(listing.as_ref().map(drop)),
            listing: ArcSwapOption::new(listing),
            failure: ArcSwapOption::empty(),
            wanted: Arc::default(),
            log: Throttle::default(),
            keeper: OnceLock::new(),
        });
        let keeper = keeper::keep(
            Arc::downgrade(&source),
            source.wanted.clone(),
            shared.clone(),
        );
        source
            .keeper
            .get_or_init(|| AbortOnDropHandle::new(tokio::spawn(keeper)));
        source
    }

    pub fn name(&self) -> &str {
        &self.config.name
    }

    pub fn filter(&self, kind: Kind) -> &Filter {
        match kind {
            Kind::Tool => &self.config.tools,
            Kind::Prompt => &self.config.prompts,
            Kind::Resource | Kind::Template => &self.config.resources,
        }
    }

    /// Waits for the first discovery, which it starts if need be, until its deadline after `start`.
    pub async fn discovered(&self, start: impl FnOnce() -> Instant) {
        if !self.settled.initialized() {
            self.wanted.notify_one();
            let deadline = start() + self.config.link.discover_timeout;
            let _ = Box::pin(tokio::time::timeout_at(deadline, self.settled.wait())).await;
        }
    }

    /// Waits for the first discovery however long it queues. Returns why it failed, if it did.
    pub async fn first_failure(&self) -> Option<Failure> {
        self.refresh_if_stale(Instant::now());
        self.settled.wait().await;
        self.listing().is_none().then(|| self.outage())
    }

    pub(super) fn listing(&self) -> Guard<Option<Arc<Listing>>> {
        self.listing.load()
    }

    pub fn is_listed(&self) -> bool {
        self.listing().is_some()
    }

    /// The server's `instructions`, as JSON text.
    pub fn instructions(&self) -> Option<Arc<str>> {
        self.listing().as_ref()?.greeting.instructions.clone()
    }

    /// What a call gets while there is no listing.
    pub fn outage(&self) -> Failure {
        self.refresh();
        let cause = self.failure.load_full();
        let outage = Failure::unavailable(
            cause
                .as_ref()
                .map_or("has not answered yet", |cause| cause.what),
        );
        match cause.as_ref().and_then(|cause| cause.detail.as_ref()) {
            Some(detail) => outage.because(detail).before_running(),
            None => outage.before_running(),
        }
    }

    /// Asks for a discovery soon, and does not wait for it.
    pub fn refresh(&self) {
        self.wanted.notify_one();
    }

    pub(super) fn refresh_if_stale(&self, now: Instant) {
        let is_fresh = |listing: &Arc<Listing>| {
            now < listing.fetched_at + listing.ttl().unwrap_or(keeper::DEFAULT_TTL)
        };
        if !self.listing().as_ref().is_some_and(is_fresh) {
            self.refresh();
        }
    }

    /// Whether to log a line about this upstream now and, if so, how many were left out.
    pub fn may_log(&self) -> Option<u64> {
        self.log.admit()
    }

    /// The listing, if it would be the same under `config`.
    pub(super) fn listing_for(&self, config: &config::Upstream) -> Option<Arc<Listing>> {
        let old = &self.config;
        let is_same = (&old.prefix, &old.tools, &old.prompts, &old.resources)
            == (
                &config.prefix,
                &config.tools,
                &config.prompts,
                &config.resources,
            );
        self.listing.load_full().filter(|_| is_same)
    }

    /// Returns whether the discovery before had failed.
    pub(super) fn publish(&self, outcome: Result<Listing, Failure>) -> bool {
        let failure = outcome
            .map(|listing| self.listing.store(Some(Arc::new(listing))))
            .err();
        let had_failed = self.failure.swap(failure.map(Arc::new)).is_some();
        let _ = self.settled.set(());
        had_failed
    }
}
