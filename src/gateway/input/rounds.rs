//! Puts a modern server's `inputRequests` to a legacy client, as requests on the call's stream.

use std::pin::pin;
use std::sync::Arc;
use std::time::Duration;

use bytes::Bytes;
use compact_str::CompactString;
use tokio::time::{Instant, sleep};

use super::answers::Waiter;
use crate::catalog::Source;
use crate::gateway::Gateway;
use crate::gateway::client::{Client, Interrupt};
use crate::gateway::downstream::{Downstream, Part};
use crate::gateway::flight::{self, Flight, Stop};
use crate::gateway::refusal::{CallLabel, Refusal};
use crate::limits::budget::Hold;
use crate::wire::capabilities::{self, Capabilities};
use crate::wire::failure::{Failure, Kind};
use crate::wire::input::{self, Ask, Required};
use crate::wire::{json, reply};

pub struct Round {
    /// The client's request.
    body: Bytes,
    /// The server's `input_required`.
    result: String,
    id: CompactString,
    declared: Capabilities,
    source: Arc<Source>,
    label: CallLabel,
    _hold: Hold,
}

impl Round {
    pub fn new(flight: &Flight<'_>, body: Bytes, result: String) -> Self {
        let mut hold = Hold::default();
        hold.grow(flight.source.upstream.share(), result.len());
        Self {
            body,
            result,
            id: flight.rules.client_id.clone(),
            declared: flight.call.party.declared.and(flight.grants()),
            source: flight.source.clone(),
            label: flight.label.clone(),
            _hold: hold,
        }
    }

    /// Returns the request with the client's answers in it, unless the client has left.
    pub async fn play<D: Downstream>(
        self,
        gateway: &Gateway,
        client: &mut Client<'_, D>,
    ) -> Result<Option<Bytes>, Refusal> {
        let mut waiters = Vec::new();
        let failure = match self.ask(gateway, &mut waiters, client).await {
            Ok(body) => return Ok(Some(body)),
            Err(Stop::Interrupted(Interrupt::Left)) => return Ok(None),
            Err(Stop::Interrupted(Interrupt::Cancelled)) => flight::cancelled(),
            Err(Stop::Interrupted(Interrupt::Deadline)) => {
                Failure::timeout("asked for input that the client did not give in time")
            }
            Err(Stop::Failed(failure)) => failure,
        };
        for waiter in waiters.iter().filter(|waiter| waiter.is_pending()) {
            client.send(reply::cancellation(&waiter.id()), Part::AsideEnd);
        }
        Err(Refusal::failed(&failure, &self.source, &self.label).for_request(&self.id))
    }

    async fn ask<'a, D: Downstream>(
        &self,
        gateway: &'a Gateway,
        waiters: &mut Vec<Waiter<'a>>,
        client: &mut Client<'_, D>,
    ) -> Result<Bytes, Stop> {
        let Required {
            requests, state, ..
        } = Required::parse(&self.result);
        self.check(&requests, client)?;
        let now = Instant::now();
        let deadline = now + self.source.config.timeout.call;
        client.begin_call(now, deadline);
        client.may_leave = false;
        for ask in &requests {
            let waiter = (gateway
                .nonce()
                .map(|nonce| gateway.answers.expect(&self.label.caller, nonce)))
            .map_err(|error| {
                unbridgeable("asked for input that weir could not pass on").because(error)
            })?;
            let (id, method) = (
                waiters.push_mut(waiter).id(),
                json::string(ask.method).unwrap_or_default(),
            );
            let params = match capabilities::is_url_mode(ask.params) {
                true => &json::with(ask.params, &[("elicitationId", Some(&id))]),
                false => ask.params,
            };
            client.send(
                reply::request(Some(&id), &method, Some(params)),
                Part::AsideEnd,
            );
        }
        client.flush(|_| {}).await?;
        if requests.is_empty() {
            // The server is shedding load.
            client
                .watch(deadline, pin!(sleep(PAUSE * client.retries.into())))
                .await?;
        }

        let mut responses = Vec::new();
        for (ask, waiter) in requests.iter().zip(waiters) {
            let result = client
                .watch(deadline, &mut waiter.result)
                .await?
                .ok()
                .flatten();
            let result =
                result.ok_or_else(|| unbridgeable("asked for input that the client refused"))?;
            responses.push(format!("{}:{result}", ask.key));
        }
        let responses = (!requests.is_empty()).then(|| format!("{{{}}}", responses.join(",")));
        let members = [
            ("inputResponses", responses.as_deref()),
            ("requestState", state),
        ];
        Ok(input::with_params(
            str::from_utf8(&self.body).unwrap_or_default(),
            &members,
        ))
    }

    fn check<D: Downstream>(
        &self,
        requests: &[Ask<'_>],
        client: &Client<'_, D>,
    ) -> Result<(), Stop> {
        let what = if client.has_left() {
            return Err(Interrupt::Left.into());
        } else if client.retries >= MAX_ROUNDS {
            "asked for input more than 32 times in one call"
        } else if requests.len() > MAX_REQUESTS {
            "asked for more than 64 inputs at once"
        } else if !requests
            .iter()
            .all(|ask| self.declared.permits(ask.method, ask.params))
        {
            "asked for input that this client did not offer, or that weir's config does not allow it"
        } else if !requests.is_empty() && !client.takes_events() {
            "asked for input, which needs a client that accepts text/event-stream"
        } else {
            return Ok(());
        };
        Err(unbridgeable(what).into())
    }
}

fn unbridgeable(what: &'static str) -> Failure {
    Failure::new(Kind::Unbridgeable, what)
}

const MAX_ROUNDS: u8 = 32;
const MAX_REQUESTS: usize = 64;
/// Before a round without questions, times the rounds so far.
const PAUSE: Duration = Duration::from_millis(20);
