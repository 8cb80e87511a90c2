//! The definitions of an upstream's tools as they were first seen, or last accepted.

use std::collections::{BTreeMap, BTreeSet};

use serde::{Deserialize, Serialize};

use crate::store::{Entry, Error, Expect, Table, Vault, Version};
use crate::wire::{json, tree};

/// A stored format. Definitions are canonical JSON text.
#[derive(Clone, Default, PartialEq, Serialize, Deserialize)]
struct Pins {
    /// There has been a first sight, even if of no tools.
    is_seen: bool,
    /// By name. A server may describe a tool differently to different clients.
    accepted: BTreeMap<String, Vec<String>>,
    /// By the listing that had them, and then by name.
    pending: BTreeMap<String, BTreeMap<String, String>>,
}

/// A tool that is withheld.
#[derive(Serialize, PartialEq, Eq, PartialOrd, Ord)]
pub struct Change {
    pub upstream: String,
    pub tool: String,
    /// Absent if the tool is new.
    pub pinned: Option<String>,
    pub current: String,
    /// Of `current`.
    pub sha256: String,
}

/// Returns the names of the tools to withhold. `listing` tells this list from the upstream's others.
pub async fn screen(
    vault: &Vault,
    upstream: &str,
    listing: &str,
    tools: &[&str],
) -> Result<BTreeSet<String>, Error> {
    // Any one of the definitions under a name may be served, so they are pinned together.
    let mut named = BTreeMap::<_, Vec<_>>::new();
    for text in tools {
        if let Some(name) = json::text(text, &["name"]) {
            named
                .entry(name.into_owned())
                .or_default()
                .push(tree::canonical(text));
        }
    }
    let current: BTreeMap<_, _> = (named.into_iter())
        .map(|(name, texts)| match &texts[..] {
            [only] => (name, only.clone()),
            all => (name, format!("[{}]", all.join(","))),
        })
        .collect();
    update(vault, upstream, |pins| {
        if !std::mem::replace(&mut pins.is_seen, true) {
            pins.accepted = current
                .iter()
                .map(|(name, text)| (name.clone(), vec![text.clone()]))
                .collect();
        }
        let mut changed = current.clone();
        changed.retain(|name, text| {
            !pins
                .accepted
                .get(name)
                .is_some_and(|known| known.contains(text))
        });
        let withheld = changed.keys().cloned().collect();
        pins.pending.remove(listing);
        if !changed.is_empty() && pins.pending.len() < MAX_LISTINGS {
            pins.pending.insert(listing.to_owned(), changed);
        }
        withheld
    })
    .await
}

/// It changes whenever a pin does.
pub async fn version(vault: &Vault, upstream: &str) -> Result<Option<Version>, Error> {
    Ok(vault.get(&PINS, upstream).await?.map(|entry| entry.version))
}

pub async fn changes(vault: &Vault) -> Result<BTreeSet<Change>, Error> {
    let rows = vault.list(&PINS, "").await?.into_iter();
    let rows = rows.filter_map(|(upstream, entry)| Some((upstream, entry.value?)));
    Ok(rows
        .flat_map(|(upstream, pins)| pins.changes(&upstream))
        .collect())
}

/// Accepts the changes that `is_meant` picks, and returns them.
pub async fn accept(
    vault: &Vault,
    upstream: &str,
    is_meant: impl Fn(&Change) -> bool,
) -> Result<Vec<Change>, Error> {
    update(vault, upstream, |pins| {
        let meant: Vec<_> = pins
            .changes(upstream)
            .into_iter()
            .filter(&is_meant)
            .collect();
        for Change { tool, current, .. } in &meant {
            let known = pins.accepted.entry(tool.clone()).or_default();
            known.insert(0, current.clone());
            known.truncate(MAX_FORMS);
            pins.pending
                .values_mut()
                .for_each(|listing| listing.retain(|name, text| (name, &*text) != (tool, current)));
        }
        pins.pending.retain(|_, listing| !listing.is_empty());
        meant
    })
    .await
}

/// The next listing is then a first sight. Returns whether there were any.
pub async fn forget(vault: &Vault, upstream: &str) -> Result<bool, Error> {
    Ok(version(vault, upstream).await?.is_some()
        && vault.delete(&PINS, upstream, Expect::Anything).await?)
}

/// See [`Vault::reseal`].
pub async fn reseal(vault: &Vault) -> Result<[usize; 2], Error> {
    vault.reseal(&PINS).await
}

async fn update<T>(
    vault: &Vault,
    upstream: &str,
    change: impl Fn(&mut Pins) -> T,
) -> Result<T, Error> {
    loop {
        let (old, expected) = match vault.get(&PINS, upstream).await? {
            None => (Pins::default(), Expect::Absent),
            // Starting afresh would accept whatever the server says now.
            Some(Entry { version, value }) => {
                (value.ok_or(Error::Unreadable)?, Expect::Version(version))
            }
        };
        let mut new = old.clone();
        let outcome = change(&mut new);
        if new == old || vault.put(&PINS, upstream, expected, &new).await?.is_some() {
            return Ok(outcome);
        }
    }
}

impl Pins {
    fn changes(&self, upstream: &str) -> BTreeSet<Change> {
        let change = |(tool, current): (&String, &String)| Change {
            upstream: upstream.to_owned(),
            tool: tool.clone(),
            pinned: self
                .accepted
                .get(tool)
                .and_then(|known| known.first().cloned()),
            current: current.clone(),
            sha256: tree::sha256(current),
        };
        self.pending.values().flatten().map(change).collect()
    }
}

const PINS: Table<Pins> = Table::new("pins", None);
const MAX_FORMS: usize = 4;
const MAX_LISTINGS: usize = 64;
