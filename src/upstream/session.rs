//! Sessions with a legacy upstream. Each opens on first need and ends when idle.

use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Arc, OnceLock};
use std::time::Duration;

use http::HeaderValue;
use moka::policy::EvictionPolicy;
use moka::sync::Cache;
use parking_lot::Mutex;

use super::endpoint::Endpoint;
use super::handshake::Greeting;
use crate::wire::revision::Revision;
use crate::wire::rope::Rope;

/// Who shares a session.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub enum Scope {
    /// weir's own requests for lists.
    Catalog,
    Everyone,
    Caller(u128),
    /// One session of a legacy client.
    Client(u128),
}

/// Dropping it ends it at the server.
pub struct Session {
    /// Absent if the server keeps no state.
    pub id: Option<HeaderValue>,
    pub revision: Revision,
    pub owner: Arc<Endpoint>,
    /// Kept only for [`Scope::Catalog`].
    pub greeting: Option<Greeting>,
    pub is_lost: AtomicBool,
}

impl Drop for Session {
    fn drop(&mut self) {
        if self.id.is_some() && !self.is_lost.load(Relaxed) {
            self.owner
                .errand(self.revision, self.id.take(), Rope::default());
        }
    }
}

pub struct Sessions {
    catalog: Arc<Slot>,
    /// A cache is too large to make for each of a thousand upstreams that nobody calls.
    others: OnceLock<Cache<Scope, Arc<Slot>, ahash::RandomState>>,
    idle_timeout: Duration,
}

impl Sessions {
    pub fn new(idle_timeout: Duration) -> Self {
        Self {
            catalog: Arc::default(),
            others: OnceLock::new(),
            idle_timeout,
        }
    }

    pub fn slot(&self, scope: Scope) -> Arc<Slot> {
        if scope == Scope::Catalog {
            return self.catalog.clone();
        }
        let others = self.others.get_or_init(|| {
            Cache::builder()
                .max_capacity(MAX_SESSIONS)
                .eviction_policy(EvictionPolicy::lru())
                .time_to_idle(self.idle_timeout)
                // The cache drops its values at some later time.
                .eviction_listener(|_, slot: Arc<Slot>, _| slot.set(None))
                .build_with_hasher(ahash::RandomState::new())
        });
        others.get_with(scope, Arc::default)
    }

    pub fn end(&self, scope: &Scope) {
        match (scope, self.others.get()) {
            (Scope::Catalog, _) => self.catalog.set(None),
            (_, Some(others)) => others.invalidate(scope),
            (_, None) => {}
        }
    }

    pub fn expire(&self) {
        self.others.get().map(Cache::run_pending_tasks);
    }

    pub fn end_all(&self) {
        self.expire();
        self.catalog.set(None);
        self.others
            .get()
            .into_iter()
            .flatten()
            .for_each(|(_, slot)| slot.set(None));
    }
}

impl Drop for Sessions {
    fn drop(&mut self) {
        self.end_all();
    }
}

#[derive(Default)]
pub struct Slot {
    session: Mutex<Option<Arc<Session>>>,
    /// Held during `initialize`, so that concurrent calls open one session.
    pub opening: tokio::sync::Mutex<()>,
}

impl Slot {
    pub fn get(&self) -> Option<Arc<Session>> {
        self.session
            .lock()
            .clone()
            .filter(|session| !session.is_lost.load(Relaxed))
    }

    pub fn set(&self, session: Option<Arc<Session>>) {
        *self.session.lock() = session;
    }
}

/// For each upstream. Past it, the session used longest ago is ended.
const MAX_SESSIONS: u64 = 10_000;
