//! Warns, once each, of names that two upstreams claim and of names that had to be aliased.

use std::sync::{Arc, Weak};
use std::time::Duration;

use ahash::{AHashMap, AHashSet};
use parking_lot::Mutex;
use tokio_util::task::AbortOnDropHandle;

use super::{Shared, Source};
use crate::wire::method::Kind;

pub struct Watcher(#[expect(dead_code, reason = "held for its drop")] AbortOnDropHandle<()>);

impl Watcher {
    pub fn start(
        sources: &Arc<[Arc<Source>]>,
        shared: &Arc<Shared>,
        reserved: Vec<&'static str>,
    ) -> Self {
        Self(AbortOnDropHandle::new(tokio::spawn(watch(
            Arc::downgrade(sources),
            shared.clone(),
            reserved,
        ))))
    }
}

/// The upstream and name of each warning that still holds.
#[derive(Default)]
pub struct Reported(Mutex<AHashSet<(String, String)>>);

async fn watch(sources: Weak<[Arc<Source>]>, shared: Arc<Shared>, reserved: Vec<&'static str>) {
    let mut changes = shared.changes.subscribe();
    loop {
        changes.mark_unchanged();
        if let Some(sources) = sources.upgrade() {
            report(&sources, &reserved, &mut shared.reported.0.lock());
        }
        let _ = changes.changed().await;
        // Discoveries come in bursts, and each report reads every name.
        tokio::time::sleep(
            Duration::from_micros(200) * sources.upgrade().map_or(0, |all| all.len() as u32),
        )
        .await;
    }
}

fn report(sources: &[Arc<Source>], reserved: &[&str], reported: &mut AHashSet<(String, String)>) {
    let before = std::mem::take(reported);
    let listings: Vec<_> = sources
        .iter()
        .filter_map(|source| Some((source, source.base.listing().clone()?)))
        .collect();
    for kind in Kind::ALL {
        let mut owners: AHashMap<_, _> = reserved
            .iter()
            .filter(|_| kind == Kind::Tool)
            .map(|name| (*name, "weir"))
            .collect();
        for (source, listing) in &listings {
            let upstream = source.name();
            for entry in &listing.list(kind).section.entries {
                let (item, name) = (entry.original.as_str(), entry.exposed.as_str());
                let winner = owners.get(name).copied();
                owners.entry(name).or_insert(upstream);
                let is_alias =
                    !kind.is_uri() && name.strip_prefix(&source.config.prefix) != Some(item);
                if winner.is_none() && !is_alias {
                    continue;
                }
                let key = (upstream.to_owned(), name.to_owned());
                if !before.contains(&key) && source.may_log().is_some() {
                    match winner {
                        Some(winner) => tracing::warn!(upstream, name, winner, "name collision"),
                        None => tracing::info!(upstream, item, name, "name aliased"),
                    }
                }
                reported.insert(key);
            }
        }
    }
}
