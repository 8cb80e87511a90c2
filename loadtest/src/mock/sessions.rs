//! The sessions of a stateful legacy server.

use std::collections::BTreeSet;
use std::sync::{Mutex, MutexGuard, PoisonError};
use std::time::SystemTime;

use http::{HeaderMap, HeaderValue, StatusCode};

use super::reply::{Error, code};
use crate::mcp;

pub(super) struct Sessions(Mutex<State>);

impl Sessions {
    pub(super) fn new() -> Self {
        // Counting from the clock keeps a restarted mock from honouring old ids.
        let now = SystemTime::UNIX_EPOCH.elapsed().unwrap_or_default();
        Self(Mutex::new(State {
            last: now.as_nanos() as u64,
            open: BTreeSet::new(),
        }))
    }

    pub(super) fn open(&self) -> HeaderValue {
        let mut state = self.state();
        let id = state.last + 1;
        state.last = id;
        state.open.insert(id);
        if state.open.len() > MAX_OPEN {
            state.open.pop_first();
        }
        id.into()
    }

    /// The open session that `headers` name.
    pub(super) fn find(&self, headers: &HeaderMap) -> Result<u64, Error> {
        let id = headers
            .get(mcp::SESSION)
            .ok_or_else(|| Error::bad_request(code::INVALID_REQUEST, "missing session id"))?;
        id.to_str()
            .ok()
            .and_then(|id| id.parse().ok())
            .filter(|id| self.state().open.contains(id))
            .ok_or_else(|| {
                Error::new(
                    StatusCode::NOT_FOUND,
                    code::INVALID_REQUEST,
                    "no such session",
                )
            })
    }

    pub(super) fn close(&self, id: u64) {
        self.state().open.remove(&id);
    }

    fn state(&self) -> MutexGuard<'_, State> {
        self.0.lock().unwrap_or_else(PoisonError::into_inner)
    }
}

struct State {
    last: u64,
    open: BTreeSet<u64>,
}

/// Past this many sessions, the oldest ends.
const MAX_OPEN: usize = 100_000;
