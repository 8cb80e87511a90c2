//! Asking a server to report changes: of its lists, and of resources.

use std::collections::BTreeSet;
use std::future::pending;
use std::sync::Arc;

use futures_util::future::join_all;
use serde_json::{Map, Value, json};
use tokio::time::sleep;

use super::Upstream;
use super::call::{Call, Hop};
use super::handshake::Greeting;
use super::own::Own;
use super::session::{Party, Session};
use crate::wire::capabilities::Capabilities;
use crate::wire::failure::Failure;
use crate::wire::json;
use crate::wire::method::Method;
use crate::wire::reply::code;
use crate::wire::revision::Era;
use crate::wire::splice;

impl Upstream {
    /// Starts to hear of changes to the lists. A modern server reports them for as long as the subscription is run.
    pub async fn watch_lists(
        &self,
        declared: Capabilities,
        greeting: &Greeting,
    ) -> Result<Option<Subscription<'_>>, Failure> {
        let wish = |list| (format!("{list}ListChanged"), true.into());
        let filter: Map<_, _> = greeting.changing_lists().map(wish).collect();
        let mut call = Call::for_lists(self, self.listing_party(declared));
        call.prepare(Era::Modern).await?;
        match &call.hop {
            Hop::Session(session) if call.era() == Era::Legacy => session.line.listen().await,
            // One subscription tells of the lists for all capabilities.
            _ if declared != Capabilities::NONE => {}
            _ => return Ok(Subscription::open(call, filter.into()).await?.ok()),
        }
        Ok(None)
    }
}

/// An acknowledged `subscriptions/listen`.
pub struct Subscription<'a> {
    own: Own<'a>,
    /// The filter that the server honours.
    honoured: String,
}

impl<'a> Subscription<'a> {
    async fn open(call: Call<'a>, filter: Value) -> Result<Result<Self, i32>, Failure> {
        let mut subscription = Self {
            own: Own::new(call),
            honoured: String::new(),
        };
        let own = &mut subscription.own;
        let members = format!(r#""notifications":{filter}"#);
        // The acknowledgement repeats the filter, perhaps with more escapes.
        own.max_size += 2 * members.len() as u64;
        let reply = own.start(Method::Listen, Some(&members)).await?;
        own.expect(&reply);
        let (summary, message) = own.next().await?;
        match json::get(&message.into_text(), &["params", "notifications"]) {
            Some(honoured) => subscription.honoured = honoured.into(),
            None => return Ok(Err(summary.code.unwrap_or(code::METHOD_NOT_FOUND))),
        }
        Ok(Ok(subscription))
    }

    /// Passes notifications on until it ends. Returns whether the server ended it.
    pub async fn run(&mut self) -> bool {
        let retired = match &self.own.call.hop {
            Hop::Session(session) => Some(session.retired.clone()),
            Hop::Modern | Hop::Initialize => None,
        };
        let reading = async {
            while let Ok((summary, message)) = self.own.next().await {
                match summary.kind {
                    Some(splice::Kind::Result | splice::Kind::Error | splice::Kind::Sequel) => {
                        break;
                    }
                    Some(kind) => self.own.call.notice(kind, &message.into_text()),
                    None => {}
                }
            }
        };
        match retired {
            Some(retired) => retired.run_until_cancelled(reading).await.is_some(),
            None => {
                reading.await;
                true
            }
        }
    }
}

impl Drop for Subscription<'_> {
    fn drop(&mut self) {
        self.own.cancel();
    }
}

/// One party's subscriptions to resources, in whichever era the server speaks.
pub struct Feed<'a> {
    upstream: &'a Upstream,
    party: Party,
    /// That of the first client to subscribe.
    era: Era,
    uris: BTreeSet<Arc<str>>,
    carrier: Option<Carrier<'a>>,
}

enum Carrier<'a> {
    Legacy(Arc<Session>),
    Modern(Box<Subscription<'a>>),
}

/// The URIs that the server refused, each with its error code.
pub type Refused = Vec<(Arc<str>, i32)>;

impl<'a> Feed<'a> {
    pub fn new(upstream: &'a Upstream, party: Party, era: Era) -> Self {
        Self {
            upstream,
            party,
            era,
            uris: BTreeSet::new(),
            carrier: None,
        }
    }

    /// Subscribes to these, and to nothing else.
    pub async fn set(&mut self, wanted: &BTreeSet<Arc<str>>) -> Result<Refused, Failure> {
        let mut outcome = self.try_set(wanted).await;
        if outcome.is_err()
            && self
                .session()
                .is_some_and(|session| session.board().has_ended())
        {
            outcome = self.try_set(wanted).await;
        }
        outcome
    }

    /// Ready once the subscriptions are lost, and must be set again.
    pub async fn lost(&mut self) {
        let (upstream, party, session) = (self.upstream, self.party, self.session());
        let in_use = async {
            let Some(session) = session else {
                return pending().await;
            };
            loop {
                sleep(upstream.link.session_timeout / 3).await;
                upstream.sessions.slot(party, session.revision.era());
            }
        };
        let ended = async {
            match &mut self.carrier {
                Some(Carrier::Legacy(session)) => session.retired.cancelled().await,
                Some(Carrier::Modern(subscription)) => _ = subscription.run().await,
                None => pending().await,
            }
        };
        tokio::select! {
            () = in_use => {}
            () = ended => {}
        }
        self.carrier = None;
    }

    fn session(&self) -> Option<Arc<Session>> {
        match self.carrier.as_ref()? {
            Carrier::Legacy(session) => Some(session.clone()),
            Carrier::Modern(subscription) => subscription.own.call.session().cloned(),
        }
    }

    async fn try_set(&mut self, wanted: &BTreeSet<Arc<str>>) -> Result<Refused, Failure> {
        if wanted.is_empty() {
            if let Some(Carrier::Legacy(session)) = self.carrier.take() {
                self.set_legacy(&session, wanted).await?;
            }
            return Ok(Refused::new());
        }
        if self.uris == *wanted && matches!(self.carrier, Some(Carrier::Modern(_))) {
            return Ok(Refused::new());
        }
        let mut call = Call::new(self.upstream, self.party, self.upstream.share()).unmetered();
        if call.prepare(self.era).await? == Era::Legacy
            && let Some(session) = call.session()
        {
            if !self.session().is_some_and(|old| Arc::ptr_eq(&old, session)) {
                self.uris.clear();
            }
            self.carrier = Some(Carrier::Legacy(session.clone()));
            session.line.listen().await;
            return self.set_legacy(session, wanted).await;
        }

        // The old subscription ends only once the new one is in place.
        let uris: Vec<_> = wanted.iter().map(|uri| &**uri).collect();
        let filter = json!({ "resourceSubscriptions": uris });
        let refused = |code| move |uri: &Arc<str>| (uri.clone(), code);
        let mut subscription = match Subscription::open(call, filter).await? {
            Ok(subscription) => subscription,
            Err(code) => return Ok(wanted.iter().map(refused(code)).collect()),
        };
        subscription.own.call.settle_well();
        let honoured = std::mem::take(&mut subscription.honoured);
        let honoured = json::get(&honoured, &["resourceSubscriptions"]);
        let honoured = json::elements(honoured.unwrap_or_default());
        self.uris = (honoured.into_iter().filter_map(json::string).map(Arc::from)).collect();
        self.carrier = Some(Carrier::Modern(Box::new(subscription)));
        let missing = wanted.difference(&self.uris);
        Ok(missing.map(refused(code::METHOD_NOT_FOUND)).collect())
    }

    async fn set_legacy(
        &mut self,
        session: &Arc<Session>,
        wanted: &BTreeSet<Arc<str>>,
    ) -> Result<Refused, Failure> {
        let upstream = self.upstream;
        let changes: Vec<_> = self.uris.symmetric_difference(wanted).cloned().collect();
        let mut refused = Refused::new();
        for batch in changes.chunks(MAX_CHANGES) {
            let requests = batch.iter().map(|uri| {
                let method = match self.uris.remove(uri) {
                    true => Method::Unsubscribe,
                    false => Method::Subscribe,
                };
                let members = format!(r#""uri":{}"#, json::quote(uri));
                async move {
                    Own::within(upstream, session)
                        .ask(method, Some(&members))
                        .await
                }
            });
            for (answer, uri) in join_all(requests).await.into_iter().zip(batch) {
                match answer? {
                    _ if !wanted.contains(uri) => {}
                    Ok(_) => _ = self.uris.insert(uri.clone()),
                    Err(code) => refused.push((uri.clone(), code)),
                }
            }
        }
        Ok(refused)
    }
}

/// Sent to a legacy server at once. It takes a request for each URI, and all have one deadline.
const MAX_CHANGES: usize = 32;
