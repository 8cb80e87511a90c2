//! Talking to one MCP server: its replicas, connections, era and sessions.

mod call;
mod dial;
mod endpoint;
mod exchange;
mod handshake;
mod http1;
mod http2;
mod pool;
mod session;
mod status;
mod tls;

use std::sync::Arc;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

use tokio::time::Instant;

pub use self::call::{Call, Reply, mint_id};
pub use self::dial::Network;
use self::endpoint::{Endpoint, Ticket};
pub use self::exchange::{Event, Request};
pub use self::handshake::Greeting;
pub use self::session::Scope;
use self::session::Sessions;
use crate::config::{self, Lifecycle, Link};
use crate::limits::budget::{Budget, Share};
use crate::wire::revision::Era;

pub struct Upstream {
    link: Link,
    /// Why it cannot be used at all.
    fault: Option<String>,
    endpoints: Box<[Arc<Endpoint>]>,
    share: Arc<Share>,
    sessions: Sessions,
    speaks_modern: AtomicBool,
    /// It fell back to `initialize`, or is pinned to it, so the probe is not sent.
    is_legacy_only: AtomicBool,
    refuses_legacy: AtomicBool,
}

impl Upstream {
    pub fn new(config: &config::Upstream, network: &Network, budget: &Arc<Budget>) -> Self {
        let link = config.link.clone();
        let share = budget.share();
        let endpoint =
            |url| Endpoint::new(&config.name, url, &link, network, share.clone()).map(Arc::new);
        let endpoints: Result<Box<[_]>, String> = link.urls.iter().map(endpoint).collect();
        Self {
            fault: link.fault.clone().or(endpoints.as_ref().err().cloned()),
            endpoints: endpoints.unwrap_or_default(),
            share,
            sessions: Sessions::new(link.session_timeout),
            speaks_modern: AtomicBool::new(link.lifecycle == Lifecycle::Discover),
            is_legacy_only: AtomicBool::new(link.lifecycle == Lifecycle::Initialize),
            refuses_legacy: AtomicBool::new(link.lifecycle == Lifecycle::Discover),
            link,
        }
    }

    pub fn link(&self) -> &Link {
        &self.link
    }

    pub fn fault(&self) -> Option<&str> {
        self.fault.as_deref()
    }

    pub fn share(&self) -> &Arc<Share> {
        &self.share
    }

    /// Whether every replica's breaker would turn a call away.
    pub fn is_broken(&self, now: Instant) -> bool {
        self.endpoints.iter().all(|endpoint| endpoint.is_open(now))
    }

    /// Ends the session of one scope, once its calls are done.
    pub fn end_session(&self, scope: &Scope) {
        self.sessions.end(scope);
    }

    /// Ends the sessions that have been idle too long.
    pub fn expire_sessions(&self) {
        self.sessions.expire();
    }

    /// Ends every session, and waits until the server has been told.
    pub async fn close(&self) {
        self.sessions.end_all();
        for endpoint in &self.endpoints {
            endpoint.errands_done().await;
        }
    }

    /// The era in which to try a call: the client's, if the server may speak it.
    fn era_for(&self, client: Era) -> Era {
        let is_legacy = client == Era::Legacy && !self.refuses_legacy.load(Relaxed);
        match is_legacy || !self.speaks_modern.load(Relaxed) {
            true => Era::Legacy,
            false => Era::Modern,
        }
    }

    /// The least busy replica that was not `tried` and will take a call. Or else the shortest
    /// wait for a breaker, if one was in the way.
    fn pick(&self, tried: &[usize], now: Option<Instant>) -> Result<Ticket<'_>, Option<Duration>> {
        if let [only] = &*self.endpoints
            && tried.is_empty()
        {
            return only.admit(now, false).map_err(Some);
        }
        let mut candidates: smallvec::SmallVec<[_; 8]> = (self.endpoints.iter())
            .filter(|endpoint| !tried.contains(&endpoint.key()))
            .map(|endpoint| (endpoint.outstanding(), fastrand::u32(..), endpoint))
            .collect();
        candidates.sort_unstable_by_key(|(load, tie, _)| (*load, *tie));
        let mut soonest = None;
        for (.., endpoint) in candidates {
            match endpoint.admit(now, true) {
                Ok(ticket) => return Ok(ticket),
                Err(wait) => soonest = Some(soonest.map_or(wait, |other| wait.min(other))),
            }
        }
        Err(soonest)
    }
}
