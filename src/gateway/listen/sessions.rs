//! What this process keeps for a legacy client's session. Most sessions never have an entry.

use std::collections::HashMap;
use std::sync::{Arc, OnceLock};
use std::time::Duration;

use parking_lot::Mutex;

use super::Subscription;
use super::mailbox::Mailbox;
use crate::limits::lapsing::Lapsing;
use crate::limits::quota::Quota;
use crate::wire::level::{Level, Logs};

pub struct Sessions {
    by_nonce: OnceLock<Lapsing<u128, Arc<Session>>>,
    /// The bytes that each caller's subscriptions take, those of modern clients too.
    pub(super) subscribed: Quota<u128>,
}

impl Default for Sessions {
    fn default() -> Self {
        Self {
            by_nonce: OnceLock::new(),
            subscribed: Quota::new(MAX_SUBSCRIBED),
        }
    }
}

#[derive(Default)]
pub struct Session {
    pub mailbox: Arc<Mailbox>,
    pub(super) level: Mutex<Option<Level>>,
    /// Who opened its stream here, where there are other replicas.
    pub(super) listener: Mutex<Option<crate::gateway::pipe::Pass>>,
    /// By the URI that the client gave.
    pub(super) subscriptions: Mutex<HashMap<Box<str>, Subscription>>,
}

impl Sessions {
    /// Counts as a use.
    pub fn get(&self, nonce: u128) -> Option<Arc<Session>> {
        self.by_nonce.get()?.get(&nonce)
    }

    #[inline]
    pub fn logs(&self, nonce: u128) -> Logs {
        let level = self.get(nonce).and_then(|session| *session.level.lock());
        level.map_or(Logs::Unfiltered, Logs::From)
    }

    pub fn end(&self, nonce: u128) {
        self.by_nonce
            .get()
            .iter()
            .for_each(|cache| cache.invalidate(&nonce));
    }

    pub(super) fn open(&self, nonce: u128) -> Arc<Session> {
        self.by_nonce
            .get_or_init(start)
            .get_with(nonce, Arc::default)
    }
}

fn start() -> Lapsing<u128, Arc<Session>> {
    Lapsing::new(MAX_SESSIONS, MAX_IDLE, |session: Arc<Session>| {
        session.subscriptions.lock().clear();
        session.mailbox.close();
    })
}

const MAX_SESSIONS: u64 = 100_000;
/// Without a call, or an open stream.
const MAX_IDLE: Duration = Duration::from_secs(30 * 60);
const MAX_SUBSCRIBED: usize = 16 * 1024 * 1024;
