//! Tells whether the lists of one viewer have really changed.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::Duration;

use moka::sync::Cache;
use tokio::time::Instant;

use super::section::Style;
use super::stock::Part;
use super::view::{Vantage, Viewer};
use super::{Catalog, Source};
use crate::wire::method::Kind;
use crate::wire::revision::Era;

/// For each upstream, a hash of what the viewer sees of each of [`Kind::CHANGING`]. It is absent
/// while the upstream is being discovered, as after a reload.
#[derive(Clone, Default)]
pub struct Outline(Arc<BTreeMap<Box<str>, Option<Hashes>>>);

type Hashes = [u64; 3];

impl Outline {
    /// Moves on to `new`, and returns the kinds whose lists differ.
    pub fn advance(&mut self, mut new: Self) -> Vec<Kind> {
        if Arc::ptr_eq(&self.0, &new.0) {
            return Vec::new();
        }
        if new.0.values().any(Option::is_none) {
            for (name, hashes) in Arc::make_mut(&mut new.0) {
                *hashes = hashes.or(self.0.get(name).copied().flatten());
            }
        }
        let differs = |index: usize| {
            let hash = |outline: &Self, name| outline.0.get(name).copied().flatten();
            let hash = |outline, name| hash(outline, name).unwrap_or(EMPTY)[index];
            (self.0.keys().chain(new.0.keys())).any(|name| hash(self, name) != hash(&new, name))
        };
        let kinds = Kind::CHANGING.into_iter().enumerate();
        let changed = (kinds.filter_map(|(index, kind)| differs(index).then_some(kind))).collect();
        *self = new;
        changed
    }
}

impl Catalog {
    /// Waits for nothing. It also keeps the viewer's shelves from expiring.
    pub fn outline(&self, viewer: Viewer<'_>) -> Outline {
        let key = (*self.index.shared.changes.borrow(), self.vantage(viewer));
        self.index.outlines.0.get_with(key, || {
            let entry = |source: &Arc<Source>| (source.name().into(), hashes(self, source, viewer));
            Outline(Arc::new(self.visible(viewer).map(entry).collect()))
        })
    }
}

fn hashes(catalog: &Catalog, source: &Arc<Source>, viewer: Viewer<'_>) -> Option<Hashes> {
    let listing = source.listing(viewer.capabilities);
    let is_hidden = source.config.link.breaker.hide && source.upstream.is_broken(Instant::now());
    let listing = match &*listing {
        Some(listing) if !is_hidden => listing,
        _ if source.base.settled.initialized() => return Some(EMPTY),
        // Only a client that lists will find out.
        _ if source.is_lazy() => return Some([1; 3]),
        _ => return None,
    };
    let hash = |kind| {
        let part = Part {
            source,
            section: listing.list(kind).section.clone(),
            is_shown: true,
        };
        let seen = part
            .section
            .entries
            .iter()
            .enumerate()
            .filter_map(|(index, entry)| {
                let edit = catalog.edit(
                    &part,
                    kind,
                    index,
                    Style {
                        merged: true,
                        era: Era::Modern,
                    },
                    viewer.caller,
                )?;
                Some(entry.hash ^ edit.map_or(0, |text| text.len() as u64))
            });
        seen.fold(0, u64::wrapping_add)
    };
    let [tools, prompts, resources, templates] = Kind::ALL.map(hash);
    Some([tools, prompts, resources ^ templates])
}

/// By the count of changes, so that of many listeners who see the same only the first looks.
pub struct Outlines(Cache<(u64, Vantage), Outline, ahash::RandomState>);

impl Outlines {
    pub fn new() -> Self {
        let cache = Cache::builder()
            .max_capacity(MAX_OUTLINES)
            .time_to_live(LIFETIME);
        Self(cache.build_with_hasher(ahash::RandomState::new()))
    }
}

const EMPTY: Hashes = [0; 3];
const MAX_OUTLINES: u64 = 256;
const LIFETIME: Duration = Duration::from_secs(30);
