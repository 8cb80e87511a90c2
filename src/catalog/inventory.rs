//! All that the upstreams offer, with what a viewer gets of it and why.

use std::sync::Arc;

use ahash::AHashMap;
use bytes::Bytes;

use super::section::Style;
use super::{Catalog, Source, Viewer};
use crate::config::Decision;
use crate::wire::method::Kind;
use crate::wire::revision::Era;

pub struct Item {
    pub source: Arc<Source>,
    /// On the merged endpoint.
    pub name: String,
    pub original: String,
    /// As the upstream listed it. Empty if weir did not keep it.
    pub definition: Bytes,
    /// The best and the worst that policy may decide of its use, or else why it is left out.
    pub standing: Result<(Decision, Decision), Absence>,
}

#[derive(Clone)]
pub struct Absence {
    /// `filter`, `collision`, `policy`, `pin`, `invalid` or `upstream`.
    pub reason: &'static str,
    pub detail: String,
}

impl Absence {
    pub(super) fn new(reason: &'static str, detail: impl Into<String>) -> Self {
        Self {
            reason,
            detail: detail.into(),
        }
    }
}

impl Catalog {
    /// Waits for first discoveries, as a list does. An upstream that is down is one item, `*`.
    pub async fn inventory(&self, kind: Kind, viewer: Viewer<'_>) -> Vec<Item> {
        let (stock, caller) = (self.stock(kind, viewer, |_| true).await, viewer.caller);
        let mut owners: AHashMap<_, _> = self
            .reserved(kind)
            .iter()
            .map(|name| (*name, "weir itself"))
            .collect();
        let absent = |source: &Arc<Source>, original: &str, absence| Item {
            source: source.clone(),
            name: if original == "*" {
                format!("{}*", source.config.prefix)
            } else {
                source.exposed(original)
            },
            original: original.to_owned(),
            definition: Bytes::new(),
            standing: Err(absence),
        };
        let mut items = Vec::new();
        for part in &stock.parts {
            let (source, section) = (part.source, &part.section);
            for (index, entry) in section.entries.iter().enumerate() {
                let (prospect, winner) = (
                    self.prospect(part.subject(kind, index), caller),
                    owners.get(&*entry.exposed).copied(),
                );
                owners.entry(&entry.exposed).or_insert(source.name());
                let standing = match winner {
                    Some(winner) => Err(Absence::new(
                        "collision",
                        format!("{winner} has this name; change a `prefix`"),
                    )),
                    _ if !caller.allow.permits(source.name(), &entry.original) => Err(
                        Absence::new("filter", "the caller's `allow` does not have it"),
                    ),
                    _ if !prospect.is_usable() => Err(Absence::new(
                        "policy",
                        format!("denied by {}", prospect.best.ground()),
                    )),
                    _ if !part.is_shown => Err(Absence::new(
                        "upstream",
                        "its breaker is open, and `breaker.hide` is set",
                    )),
                    _ => Ok((prospect.best.decision, prospect.worst)),
                };
                items.push(Item {
                    source: source.clone(),
                    name: entry.exposed.to_string(),
                    original: entry.original.to_string(),
                    definition: section
                        .text(
                            Style {
                                merged: false,
                                era: Era::Modern,
                            },
                            index..index + 1,
                        )
                        .slice(1..),
                    standing,
                });
            }
            items.extend(
                section
                    .left_out
                    .iter()
                    .map(|(name, absence)| absent(source, name, absence.clone())),
            );
        }
        for source in self.sources() {
            let absence = match source.failure() {
                _ if source.filter(kind).is_empty() => {
                    Absence::new("filter", "the upstream exposes none")
                }
                _ if source.is_listed() => continue,
                _ if !caller.allow.permits_some(source.name()) => Absence::new(
                    "filter",
                    "the caller's `allow` has nothing of this upstream",
                ),
                Some(failure) => Absence::new("upstream", format!("the upstream {failure}")),
                None => Absence::new("upstream", "the upstream has not answered yet"),
            };
            items.push(absent(source, "*", absence));
        }
        items
    }
}
