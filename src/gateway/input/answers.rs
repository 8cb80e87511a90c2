//! Takes a legacy client's response to whoever asked: a server, or weir itself in a round.

use std::collections::HashMap;
use std::time::Duration;

use bytes::Bytes;
use moka::sync::Cache;
use parking_lot::Mutex;
use tokio::sync::oneshot;

use crate::auth::{self, Caller, Purpose, Sealer};
use crate::gateway::task;
use crate::upstream::Asker;
use crate::wire::envelope::Envelope;
use crate::wire::{json, reply};

pub struct Answers {
    /// The id that a client sees holds the server's own, so one entry serves a whole session.
    askers: Cache<u64, Asker, ahash::RandomState>,
    waiters: Mutex<HashMap<Key, oneshot::Sender<Option<String>>>>,
}

/// A caller, and the text of an id.
type Key = (u128, String);

impl Answers {
    pub fn new() -> Self {
        let askers = Cache::builder()
            .max_capacity(MAX_ASKERS)
            .time_to_idle(PATIENCE);
        Self {
            askers: askers.build_with_hasher(ahash::RandomState::new()),
            waiters: Mutex::default(),
        }
    }

    /// The id under which the client sees a server's request. Both are JSON text.
    pub fn route(&self, sealer: &Sealer, caller: &Caller, asker: &Asker, id: &str) -> String {
        self.askers.get_with(asker.serial, || asker.clone());
        sealer.wrap(
            Purpose::Question,
            caller.id,
            &[&asker.serial.to_string(), id],
        )
    }

    /// For a request of weir's own.
    pub fn expect(&self, caller: &Caller) -> std::io::Result<Waiter<'_>> {
        let key = (caller.id, format!("weir-{:032x}", auth::nonce()?));
        let (sender, result) = oneshot::channel();
        self.waiters.lock().insert(key.clone(), sender);
        Ok(Waiter {
            answers: self,
            key,
            result,
        })
    }

    /// A response that nobody waits for is dropped.
    pub async fn take(
        &self,
        sealer: &Sealer,
        caller: &Caller,
        (body, response): (&Bytes, &Envelope<'_>),
    ) {
        let Some(id) = response.id else { return };
        let member = |name| json::get(response.text, &[name]).filter(|value| *value != "null");
        let key = (caller.id, json::string(id).unwrap_or_default().into_owned());
        let waiter = self.waiters.lock().remove(&key);
        if let Some(waiter) = waiter {
            let _ = waiter.send(member("result").map(str::to_owned));
        } else if let Some([serial, id]) = sealer.unwrap(Purpose::Question, caller.id, id)
            && let Some(asker) = serial
                .parse::<u64>()
                .ok()
                .and_then(|serial| self.askers.get(&serial))
        {
            let response = match member("error") {
                Some(error) => reply::response(&id, "error", error),
                None => {
                    let result =
                        task::unseal_result(sealer, caller, member("result").unwrap_or("{}"));
                    reply::response(&id, "result", &result)
                }
            };
            asker
                .answer(Bytes::from_owner(Charged(response.into_bytes(), body.clone())).into())
                .await;
        }
    }
}

/// A message that keeps the body it was made from, and so that body's charge, while it is queued.
struct Charged(
    Bytes,
    #[expect(dead_code, reason = "held for its drop")] Bytes,
);

impl AsRef<[u8]> for Charged {
    fn as_ref(&self) -> &[u8] {
        &self.0
    }
}

pub struct Waiter<'a> {
    answers: &'a Answers,
    key: Key,
    /// `None` if the client answers with an error.
    pub result: oneshot::Receiver<Option<String>>,
}

impl Waiter<'_> {
    /// As JSON text.
    pub fn id(&self) -> String {
        json::quote(&self.key.1)
    }

    pub fn is_pending(&self) -> bool {
        self.answers.waiters.lock().contains_key(&self.key)
    }
}

impl Drop for Waiter<'_> {
    fn drop(&mut self) {
        self.answers.waiters.lock().remove(&self.key);
    }
}

const MAX_ASKERS: u64 = 100_000;
/// Longer than a server waits for a person.
const PATIENCE: Duration = Duration::from_secs(24 * 3600);
