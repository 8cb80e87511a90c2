//! The answer to a list request. It is put together once, from bytes that are serialized
//! already, and served until a listing changes.

use std::hash::{Hash, Hasher};
use std::sync::Arc;
use std::time::Duration;

use ahash::{AHashSet, AHasher};
use bytes::Buf;
use moka::sync::Cache;
use tokio::time::Instant;

use super::section::{Section, Style};
use super::{Catalog, Source};
use crate::auth::Caller;
use crate::wire::capabilities::Capabilities;
use crate::wire::method::Kind;
use crate::wire::revision::Era;
use crate::wire::rope::Rope;

pub struct View {
    /// The entries, with commas between them.
    pub entries: Arc<Rope>,
    /// The shortest remaining lifetime of any part.
    pub ttl: Duration,
    /// Every part may be served to anyone.
    pub is_public: bool,
    /// The upstreams that the caller may use and that could not be listed.
    pub missing: Vec<Arc<Source>>,
}

/// Who looks at the catalog.
#[derive(Clone, Copy)]
pub struct Viewer<'a> {
    pub caller: &'a Caller,
    /// Sees this one upstream under its own names, or else all of them.
    pub only: Option<&'a Arc<Source>>,
    pub capabilities: Capabilities,
}

/// The same for viewers who see the same.
#[derive(PartialEq, Eq, Hash)]
pub(super) struct Vantage {
    only: Option<usize>,
    /// Absent for callers who may see everything.
    access: Option<u128>,
    holder: Option<u128>,
    capabilities: Capabilities,
}

impl Viewer<'_> {
    pub(super) fn vantage(&self, holder: Option<u128>) -> Vantage {
        Vantage {
            only: self.only.map(|source| Arc::as_ptr(source).addr()),
            access: (!self.caller.allow.is_unrestricted()).then_some(self.caller.access),
            holder,
            capabilities: self.capabilities,
        }
    }
}

impl Catalog {
    /// The upstreams of which the viewer may use anything.
    pub fn visible<'a>(
        &'a self,
        viewer: Viewer<'a>,
    ) -> impl Iterator<Item = &'a Arc<Source>> + Clone {
        let sources = viewer.only.map_or(&*self.sources, std::slice::from_ref);
        (sources.iter()).filter(move |source| viewer.caller.allow.permits_some(source.name()))
    }

    pub async fn view(&self, kind: Kind, viewer: Viewer<'_>, era: Era) -> View {
        let Viewer {
            caller,
            only,
            capabilities,
        } = viewer;
        let sources = only.map_or(&*self.sources, std::slice::from_ref);
        let visible = || sources.iter().filter(|source| source.serves(kind, caller));
        let start = Instant::now();
        visible().for_each(|source| source.shelf(capabilities).refresh_if_stale(start));
        for source in visible() {
            let deadline = || start + source.config.link.discover_timeout;
            source.shelf(capabilities).discovered(deadline).await;
        }

        let now = Instant::now();
        let (mut ttl, mut is_public, mut missing) = (None::<Duration>, true, Vec::new());
        let (mut parts, mut stamp) = (Vec::with_capacity(sources.len()), AHasher::default());
        for source in sources {
            let is_visible = source.serves(kind, caller);
            let is_hidden = source.config.link.breaker.hide && source.upstream.is_broken(now);
            let listing = source.listing(capabilities);
            if is_visible && (is_hidden || listing.is_none()) {
                missing.push(source.clone());
            }
            let Some(listing) = &*listing else { continue };
            let (list, is_shown) = (listing.list(kind), is_visible && !is_hidden);
            if is_shown {
                // A list that was never asked for has no lifetime of its own.
                let lifetime = list
                    .ttl
                    .or(listing.ttl().filter(|_| list.is_public))
                    .unwrap_or_default();
                let left = (listing.fetched_at + lifetime).saturating_duration_since(now);
                ttl = Some(ttl.map_or(left, |other| left.min(other)));
                is_public &= list.is_public && listing.greeting.era == Era::Modern;
            }
            (source.name(), list.section.digest, is_shown).hash(&mut stamp);
            parts.push((source, list.section.clone(), is_shown));
        }

        let style = Style {
            merged: only.is_none(),
            era,
        };
        let key = (kind, style, viewer.vantage(self.holder));
        let stamp = stamp.finish();
        let entries = match self.index.views.0.get(&key) {
            Some((cached, entries)) if cached == stamp => entries,
            _ => {
                let entries = Arc::new(join(&parts, style, caller));
                self.index.views.0.insert(key, (stamp, entries.clone()));
                entries
            }
        };
        View {
            entries,
            ttl: ttl.filter(|_| missing.is_empty()).unwrap_or_default(),
            is_public: is_public && missing.is_empty(),
            missing,
        }
    }
}

/// Parts that are not shown still claim their names, as they do when a call is routed.
fn join(parts: &[(&Arc<Source>, Arc<Section>, bool)], style: Style, caller: &Caller) -> Rope {
    let (mut joined, mut taken) = (Rope::default(), AHashSet::new());
    for (source, section, is_shown) in parts {
        let mut run_start = 0;
        for (index, entry) in section.entries.iter().enumerate() {
            let is_free = !style.merged || taken.insert(entry.exposed.as_str());
            if !(is_free && *is_shown && caller.allow.permits(source.name(), &entry.original)) {
                joined.push_bytes(section.text(style, run_start..index));
                run_start = index + 1;
            }
        }
        joined.push_bytes(section.text(style, run_start..section.entries.len()));
    }
    // The first entry needs no comma.
    joined.advance(joined.len().min(1));
    joined.seal();
    joined
}

/// Each view with a hash of what it was made from.
pub struct Views(Cache<Key, (u64, Arc<Rope>), ahash::RandomState>);

impl Views {
    pub fn new() -> Self {
        let cache = Cache::builder()
            .max_capacity(MAX_VIEWS)
            .time_to_idle(MAX_IDLE);
        Self(cache.build_with_hasher(ahash::RandomState::new()))
    }
}

type Key = (Kind, Style, Vantage);

const MAX_VIEWS: u64 = 4096;
const MAX_IDLE: Duration = Duration::from_secs(600);
