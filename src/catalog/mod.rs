//! What the upstreams offer, under which names, and to whom.
//!
//! Each upstream keeps its own listing, so that one's discovery never rebuilds another's. What
//! they share is a table from name prefixes to upstreams, which only a reload changes.

mod collisions;
mod discovery;
mod keeper;
mod names;
mod route;
mod section;
mod source;
mod view;

use std::sync::Arc;

use ahash::AHashMap;
use tokio::sync::{Notify, Semaphore};

use self::collisions::Watcher;
use self::route::Stems;
pub use self::route::{Miss, Target};
pub use self::source::Source;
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
    shared: Arc<Shared>,
    _watcher: Watcher,
}

impl Catalog {
    /// Starts discovery on the current runtime. Takes over from `old` whatever did not change.
    pub fn new(config: &Config, old: Option<&Self>) -> Self {
        let shared = old.map_or_else(Shared::new, |old| old.shared.clone());
        let network = Network::default();
        let sources: Arc<[_]> = (config.upstreams.iter())
            .map(|config| {
                let old = old.and_then(|old| old.source(&config.name));
                // An upstream that could not be set up gets another try.
                match old.filter(|old| {
                    *old.upstream.link() == config.link && old.upstream.fault().is_none()
                }) {
                    Some(old) if old.config == *config => old.clone(),
                    Some(old) => Source::start(
                        config,
                        old.upstream.clone(),
                        old.listing_for(config),
                        &shared,
                    ),
                    None => {
                        let upstream = Upstream::new(config, &network, &shared.budgets);
                        Source::start(config, Arc::new(upstream), None, &shared)
                    }
                }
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
            _watcher: Watcher::start(&sources, &shared),
            sources,
            shared,
        }
    }

    pub fn sources(&self) -> &[Arc<Source>] {
        &self.sources
    }

    pub fn source(&self, name: &str) -> Option<&Arc<Source>> {
        self.by_name.get(name).map(|index| &self.sources[*index])
    }
}

/// What outlives a reload.
struct Shared {
    budgets: Budgets,
    discoveries: Semaphore,
    listing_changed: Notify,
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
            listing_changed: Notify::new(),
            reported: collisions::Reported::default(),
        })
    }
}

const MAX_DISCOVERIES: usize = 32;
