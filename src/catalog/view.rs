//! The answer to a list request. It is put together once, from bytes that are serialized
//! already, and served until a listing changes.

use std::hash::{Hash, Hasher};
use std::sync::Arc;
use std::time::Duration;

use ahash::{AHashSet, AHasher};
use bytes::Buf;
use moka::sync::Cache;

use super::section::Style;
use super::stock::{Part, Stock};
use super::{Catalog, Source};
use crate::auth::Caller;
use crate::config::Allow;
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

impl Catalog {
    pub(super) fn vantage(&self, viewer: Viewer<'_>) -> Vantage {
        let restricted = (!viewer.caller.allow.is_unrestricted()).then_some(viewer.caller.access);
        Vantage {
            only: viewer.only.map(|source| Arc::as_ptr(source).addr()),
            access: self
                .policy()
                .map(|policy| policy.class_of(viewer.caller))
                .or(restricted),
            holder: self.holder,
            capabilities: viewer.capabilities,
        }
    }

    /// The upstreams of which the viewer may use anything.
    pub fn visible<'a>(
        &'a self,
        viewer: Viewer<'a>,
    ) -> impl Iterator<Item = &'a Arc<Source>> + Clone {
        let sources = viewer.only.map_or(&*self.sources, std::slice::from_ref);
        (sources.iter()).filter(move |source| viewer.caller.allow.permits_some(source.name()))
    }

    /// One that `is_short` has only the tools of `always_list`.
    pub async fn view(&self, kind: Kind, viewer: Viewer<'_>, era: Era, is_short: bool) -> View {
        let shortlist = is_short.then_some(&self.index.always_list);
        let is_wanted =
            |source: &Source| shortlist.is_none_or(|allow| allow.permits_some(source.name()));
        let Stock {
            parts,
            missing,
            ttl,
            is_public,
        } = self.stock(kind, viewer, is_wanted).await;
        let mut stamp = AHasher::default();
        parts.iter().for_each(|part| {
            (part.source.name(), part.section.digest, part.is_shown).hash(&mut stamp)
        });
        let style = Style {
            merged: viewer.only.is_none(),
            era,
        };
        let (key, stamp) = (
            (kind, style, is_short, self.vantage(viewer)),
            stamp.finish(),
        );
        let entries = match self.index.views.0.get(&key) {
            Some((cached, entries)) if cached == stamp => entries,
            _ => {
                let entries = Arc::new(self.join(&parts, kind, style, viewer.caller, shortlist));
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

    fn join(
        &self,
        parts: &[Part<'_>],
        kind: Kind,
        style: Style,
        caller: &Caller,
        shortlist: Option<&Allow>,
    ) -> Rope {
        let (mut joined, mut taken) = (
            Rope::default(),
            AHashSet::from_iter(self.reserved(kind).iter().copied()),
        );
        for part @ Part {
            source,
            section,
            is_shown,
        } in parts
        {
            let mut run_start = 0;
            for (index, entry) in section.entries.iter().enumerate() {
                let is_free = !style.merged || taken.insert(entry.exposed.as_str());
                let is_wanted = is_free
                    && *is_shown
                    && shortlist.is_none_or(|allow| allow.permits(source.name(), &entry.original));
                let edit = is_wanted
                    .then(|| self.edit(part, kind, index, style, caller))
                    .flatten();
                if edit != Some(None) {
                    joined.push_bytes(section.text(style, run_start..index));
                    joined.push_bytes(edit.flatten().unwrap_or_default());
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

type Key = (Kind, Style, bool, Vantage);

const MAX_VIEWS: u64 = 4096;
const MAX_IDLE: Duration = Duration::from_secs(600);
