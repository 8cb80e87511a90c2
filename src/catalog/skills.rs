//! One upstream's skills, fetched on need and kept for a while.

use std::sync::Arc;
use std::time::Duration;

use parking_lot::Mutex;
use tokio::time::{Instant, timeout};

use super::{Source, discovery};
use crate::limits::backoff::Backoff;
use crate::wire::capabilities::Capabilities;
use crate::wire::failure::Failure;
use crate::wire::json;
use crate::wire::method::Method;
use crate::wire::skill::{self, Entry};

#[derive(Default)]
pub struct Skills {
    /// Held while a list is fetched, so that concurrent requests fetch one.
    fetching: tokio::sync::Mutex<Backoff>,
    state: Mutex<State>,
}

#[derive(Default)]
struct State {
    /// It stays, however stale, until a better one comes.
    manifest: Option<Arc<Manifest>>,
    /// Why the last fetch failed, and when to try again.
    failure: Option<(Failure, Instant)>,
    is_doubted: bool,
}

pub struct Manifest {
    pub entries: Vec<Arc<Entry>>,
    /// Those that the server gives when asked, and does not list.
    unlisted: Mutex<Vec<Arc<Entry>>>,
    fetched_at: Instant,
    ttl: Duration,
}

impl Manifest {
    pub fn time_left(&self) -> Duration {
        self.ttl.saturating_sub(self.fetched_at.elapsed())
    }

    fn find(&self, is_it: impl Fn(&Entry) -> bool) -> Vec<Arc<Entry>> {
        self.entries
            .iter()
            .chain(self.unlisted.lock().iter())
            .filter(|entry| is_it(entry))
            .cloned()
            .collect()
    }
}

impl Source {
    /// If it `is_doubted`, only one that is a few seconds old will do.
    pub async fn manifest(&self, is_doubted: bool) -> Result<Arc<Manifest>, Failure> {
        let known = || {
            let state = self.skills.state.lock();
            let is_fresh = |manifest: &Manifest| {
                manifest.fetched_at.elapsed()
                    < if is_doubted || state.is_doubted {
                        MIN_TTL
                    } else {
                        manifest.ttl
                    }
            };
            match (
                &state.manifest,
                state
                    .failure
                    .as_ref()
                    .filter(|(_, until)| Instant::now() < *until),
            ) {
                (Some(manifest), failure) if failure.is_some() || is_fresh(manifest) => {
                    Some(Ok(manifest.clone()))
                }
                (_, failure) => failure.map(|(failure, _)| Err(failure.clone())),
            }
        };
        if let Some(known) = known() {
            return known;
        }
        let mut backoff = self.skills.fetching.lock().await;
        if let Some(known) = known() {
            return known;
        }
        let fetched = self.in_time(self.fetch_manifest()).await;
        let mut state = self.skills.state.lock();
        match fetched {
            Ok(manifest) => {
                (*state, *backoff) = (State::default(), Backoff::default());
                Ok(state.manifest.insert(Arc::new(manifest)).clone())
            }
            Err(failure) => {
                if state
                    .failure
                    .replace((failure.clone(), backoff.attempt(Instant::now())))
                    .is_none()
                {
                    tracing::warn!(
                        upstream = self.name(),
                        method = Method::ListSkills.name(),
                        reason = failure.to_string(),
                        "list failed"
                    );
                }
                state.manifest.clone().ok_or(failure)
            }
        }
    }

    /// `uri` is that of its `SKILL.md`.
    pub async fn skill(&self, uri: &str) -> Result<Option<Arc<Entry>>, Failure> {
        let manifest = self.manifest(false).await?;
        let known = manifest.find(|entry| entry.uri == uri).pop();
        if known.is_some()
            || !self.has_skills()
            || !skill::is_plain(uri)
            || !uri.ends_with("/SKILL.md")
        {
            return Ok(known);
        }
        let members = format!(r#""uri":{}"#, json::quote(uri));
        let answer = self
            .in_time(self.upstream.ask(
                Capabilities::NONE,
                Method::GetSkill,
                Some(&members),
                MAX_ENTRY,
            ))
            .await?;
        let entry = answer
            .ok()
            .and_then(|result| self.admit(json::get(&result, &["skill"])?))
            .filter(|entry| entry.uri == uri);
        let mut unlisted = manifest.unlisted.lock();
        unlisted.splice(..0, entry.clone());
        unlisted.truncate(MAX_UNLISTED);
        Ok(entry)
    }

    pub async fn skills_enclosing(
        &self,
        uri: &str,
        is_doubted: bool,
    ) -> Result<Vec<Arc<Entry>>, Failure> {
        let found = self
            .manifest(is_doubted)
            .await?
            .find(|entry| entry.encloses(uri));
        Ok(match found.is_empty() && is_doubted {
            true => Vec::from_iter(self.skill(uri).await?),
            false => found,
        })
    }

    /// After a file that did not match its manifest.
    pub fn doubt_skills(&self) {
        self.skills.state.lock().is_doubted = true;
    }

    /// How many it has listed, and why the last fetch failed.
    pub fn skills_report(&self) -> (Option<usize>, Option<Failure>) {
        let state = self.skills.state.lock();
        (
            state
                .manifest
                .as_ref()
                .map(|manifest| manifest.entries.len()),
            state.failure.clone().map(|(failure, _)| failure),
        )
    }

    async fn fetch_manifest(&self) -> Result<Manifest, Failure> {
        self.discovered(Instant::now).await;
        self.greeting().ok_or_else(|| self.outage())?;
        let pages = match self.has_skills() {
            true => discovery::pages(self, Capabilities::NONE, Method::ListSkills).await?,
            false => Vec::new(),
        };
        let listed = pages
            .iter()
            .flat_map(|page| json::elements(json::get(page, &["skills"]).unwrap_or_default()));
        let mut uris = ahash::AHashSet::new();
        let entries = listed
            .filter_map(|text| self.admit(text))
            .filter(|entry| uris.insert(entry.uri.clone()));
        let ttls = pages
            .iter()
            .filter_map(|page| json::get(page, &["ttlMs"])?.parse::<f64>().ok());
        Ok(Manifest {
            entries: entries.collect(),
            unlisted: Mutex::default(),
            fetched_at: Instant::now(),
            ttl: ttls
                .map(|millis| Duration::from_millis(millis as u64))
                .min()
                .map_or(DEFAULT_TTL, |ttl| ttl.clamp(MIN_TTL, MAX_TTL)),
        })
    }

    fn has_skills(&self) -> bool {
        self.greeting().is_some_and(|greeting| {
            greeting
                .capability(&["extensions", skill::EXTENSION])
                .is_some()
        })
    }

    /// `None` if it is not valid, or not exposed.
    fn admit(&self, text: &str) -> Option<Arc<Entry>> {
        let entry = Entry::parse(text).map_err(|reason| {
            if self.may_log().is_some() {
                tracing::warn!(
                    upstream = self.name(),
                    item = json::text(text, &["uri"]).as_deref(),
                    reason,
                    "entry left out"
                );
            }
        });
        entry
            .ok()
            .filter(|entry| {
                self.config
                    .skills
                    .as_ref()
                    .is_some_and(|filter| filter.permits(&entry.name))
            })
            .map(Arc::new)
    }

    async fn in_time<T>(
        &self,
        work: impl Future<Output = Result<T, Failure>>,
    ) -> Result<T, Failure> {
        let late = |_| {
            Err(Failure::timeout(
                "did not list its skills within its discover timeout",
            ))
        };
        timeout(self.config.link.discover_timeout, work)
            .await
            .unwrap_or_else(late)
            .map_err(Failure::before_running)
    }
}

const MIN_TTL: Duration = Duration::from_secs(5);
const DEFAULT_TTL: Duration = Duration::from_secs(300);
const MAX_TTL: Duration = Duration::from_secs(3600);
const MAX_UNLISTED: usize = 64;
const MAX_ENTRY: u64 = 1024 * 1024;
