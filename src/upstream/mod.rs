//! Talking to one MCP server: its replicas, connections, era and sessions.

mod call;
mod dial;
mod endpoint;
mod eras;
mod exchange;
mod handshake;
mod http1;
mod http2;
mod pool;
mod session;
mod status;
mod tls;

use std::sync::Arc;
use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

use tokio::time::Instant;

pub use self::call::{Call, Reply, mint_id};
pub use self::dial::Network;
use self::endpoint::{Endpoint, Ticket};
use self::eras::Eras;
pub use self::exchange::{Event, Request};
pub use self::handshake::Greeting;
pub use self::session::Scope;
use self::session::Sessions;
use crate::config::{self, Link};
use crate::limits::budget::{Budget, Share};

/// The budgets of which each upstream has a share.
pub struct Budgets {
    pub responses: Arc<Budget>,
    /// Large request bodies count here again once they are routed, so that those waiting on one
    /// stalled upstream cannot take all the room.
    pub requests: Arc<Budget>,
}

pub struct Upstream {
    link: Link,
    /// Why it cannot be used at all.
    fault: Option<String>,
    endpoints: Box<[Arc<Endpoint>]>,
    share: Arc<Share>,
    request_share: Arc<Share>,
    sessions: Sessions,
    eras: Eras,
    /// The replica that discovery asks, counting round.
    lister: AtomicUsize,
}

impl Upstream {
    pub fn new(config: &config::Upstream, network: &Network, budgets: &Budgets) -> Self {
        let link = config.link.clone();
        let share = budgets.responses.share();
        let endpoint =
            |url| Endpoint::new(&config.name, url, &link, network, share.clone()).map(Arc::new);
        let endpoints: Result<Box<[_]>, String> = link.urls.iter().map(endpoint).collect();
        Self {
            fault: link.fault.clone().or(endpoints.as_ref().err().cloned()),
            endpoints: endpoints.unwrap_or_default(),
            share,
            request_share: budgets.requests.share(),
            sessions: Sessions::new(link.session_timeout),
            eras: Eras::new(link.lifecycle),
            lister: AtomicUsize::new(0),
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

    pub fn request_share(&self) -> &Arc<Share> {
        &self.request_share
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

    /// The least busy replica that was not `tried` and will take a call. Or else the shortest
    /// wait for a breaker, if one was in the way.
    fn pick(&self, tried: &[usize], now: Option<Instant>) -> Result<Ticket<'_>, Option<Duration>> {
        if let [only] = &*self.endpoints
            && tried.is_empty()
        {
            return only.admit(now, false).map_err(Some);
        }
        if now.is_none() {
            // One discovery stays with one replica, so that a sick one cannot spoil every attempt.
            let (first, count) = (
                self.lister.load(Relaxed) % self.endpoints.len().max(1),
                self.endpoints.len(),
            );
            let mut in_turn = self.endpoints.iter().cycle().skip(first).take(count);
            return in_turn
                .find(|endpoint| !tried.contains(&endpoint.key()))
                .ok_or(None)?
                .admit(None, false)
                .map_err(Some);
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
