//! What the upstreams offer, under which names, and to whom.
//!
//! Each upstream keeps its own listing, so that one's discovery never rebuilds another's. What
//! they share is a table from name prefixes to upstreams, which only a reload changes.

mod collisions;
mod discovery;
mod keeper;
mod names;
mod outline;
mod route;
mod section;
mod shelf;
mod source;
mod topics;
mod view;

use std::sync::Arc;

use ahash::AHashMap;
use tokio::runtime::Handle;
use tokio::sync::{Semaphore, watch};

use self::collisions::Watcher;
pub use self::outline::Outline;
use self::outline::Outlines;
use self::route::Stems;
pub use self::route::{Miss, Target};
pub use self::source::Source;
pub use self::topics::{Subscriber, Subscription, Unsubscribed};
pub use self::view::Viewer;
use self::view::Views;
use crate::config::Config;
use crate::limits::budget::{Budget, Share};
use crate::upstream::{Budgets, Network, Upstream};

pub struct Catalog {
    /// In the order of the file, which settles collisions.
    sources: Arc<[Arc<Source>]>,
    by_name: AHashMap<Box<str>, usize>,
    stems: Stems,
    views: Views,
    outlines: Outlines,
    shared: Arc<Shared>,
    _watcher: Watcher,
}

impl Catalog {
    /// Starts discovery on the current runtime. Takes over from `old` whatever did not change.
    /// `only_caller` is the caller's id, if the config has just one.
    pub fn new(config: &Config, only_caller: Option<u128>, old: Option<&Self>) -> Self {
        let shared = old.map_or_else(Shared::new, |old| old.shared.clone());
        let network = Network::default();
        let sources: Arc<[_]> = (config.upstreams.iter())
            .map(|config| {
                let old = old.and_then(|old| old.source(&config.name));
                // An upstream that could not be set up gets another try.
                let kept = old.filter(|old| {
                    *old.upstream.link() == config.link && old.upstream.fault().is_none()
                });
                // What was listed in one caller's session is not for the callers that join it.
                let is_private = kept.is_some_and(|kept| {
                    kept.upstream
                        .lists_for()
                        .is_some_and(|id| Some(id) != only_caller)
                });
                let upstream = match kept {
                    Some(kept) if kept.config == *config && !is_private => return kept.clone(),
                    Some(kept) => kept.upstream.clone(),
                    None => Arc::new(Upstream::new(config, &network, &shared.budgets)),
                };
                upstream.list_in(Source::sole_scope(config, only_caller));
                Source::start(
                    config,
                    upstream,
                    old.map(|old| &**old),
                    !is_private,
                    &shared,
                )
            })
            .collect();

        let weights = |share: fn(&Upstream) -> &Arc<Share>| -> Vec<_> {
            (sources.iter())
                .map(|source| (&**share(&source.upstream), source.config.weight))
                .collect()
        };
        let Budgets {
            responses,
            requests,
        } = &shared.budgets;
        responses.divide(config.budget.bytes, &weights(Upstream::share));
        requests.divide(
            config.budget.request_bytes,
            &weights(Upstream::request_share),
        );
        Self {
            by_name: (sources.iter().zip(0..))
                .map(|(source, index)| (source.name().into(), index))
                .collect(),
            stems: Stems::new(&sources),
            views: Views::new(),
            outlines: Outlines::new(),
            _watcher: Watcher::start(&sources, &shared),
            sources,
            shared,
        }
    }

    pub fn sources(&self) -> &[Arc<Source>] {
        &self.sources
    }

    /// Changes whenever a list may have, and so outlives a reload.
    pub fn changes(&self) -> watch::Receiver<u64> {
        self.shared.changes.subscribe()
    }

    /// Makes those who follow the changes look again.
    pub fn announce(&self) {
        self.shared.announce();
    }

    pub fn source(&self, name: &str) -> Option<&Arc<Source>> {
        self.by_name.get(name).map(|index| &self.sources[*index])
    }
}

/// What outlives a reload.
struct Shared {
    budgets: Budgets,
    discoveries: Semaphore,
    /// Where discovery runs.
    runtime: Handle,
    changes: watch::Sender<u64>,
    reported: collisions::Reported,
}

impl Shared {
    fn new() -> Arc<Self> {
        Arc::new(Self {
            budgets: Budgets {
                responses: Budget::new("response"),
                requests: Budget::new("request"),
            },
            discoveries: Semaphore::new(MAX_DISCOVERIES),
            runtime: Handle::current(),
            changes: watch::Sender::new(0),
            reported: collisions::Reported::default(),
        })
    }

    fn announce(&self) {
        self.changes.send_modify(|count| *count += 1);
    }
}

const MAX_DISCOVERIES: usize = 32;
