//! Sampling, elicitation and roots: a server asks its client for something in the middle of a call.
//!
//! A legacy server sends a request and keeps the call open. A modern one ends the call with
//! `input_required`, and is called again with the answers.
//!
//! | Client | Legacy server | Modern server |
//! |-|-|-|
//! | legacy | [`door`] passes the request on | [`rounds`] asks, and calls again |
//! | modern | [`parking`] keeps the call open | the result is passed on |

mod answers;
mod door;
mod parking;
mod rounds;

use std::sync::Arc;

use bytes::Bytes;
use http::StatusCode;

pub use self::answers::Answers;
pub use self::door::Door;
pub use self::parking::{Lot, Question, Visit};
pub use self::rounds::Round;
use super::account::Account;
use super::client::Client;
use super::downstream::{Downstream, Part};
use super::flight::Flight;
use super::refusal::Refusal;
use super::sequel::Sequel;
use super::{Request, bridge, siblings};
use crate::auth::{Purpose, Sealer};
use crate::catalog::Target;
use crate::wire::capabilities::Capabilities;
use crate::wire::failure::{Failure, Kind};
use crate::wire::input::{self, Required};
use crate::wire::json;
use crate::wire::reply;
use crate::wire::revision::Era;
use crate::wire::rope::Rope;
use crate::wire::splice::Summary;

/// Why weir must see a modern server's `input_required` before the client does.
pub enum Watch {
    /// The client is a legacy one. This is its request, to be sent again.
    Rounds(Bytes),
    Guard {
        /// What the client would give, and the upstream may not ask for.
        withheld: Capabilities,
        /// Callers share weir's credential, so the server cannot tie its state to one of them.
        sealer: Option<Arc<Sealer>>,
    },
}

impl Watch {
    /// If weir `must_see` the questions, it watches even where it would change nothing.
    #[inline]
    pub fn new(
        request: &Request<'_>,
        grants: Capabilities,
        era: Era,
        must_see: bool,
    ) -> Option<Box<Self>> {
        // A legacy server has no rounds, but a modern client would take its word for one.
        let has_rounds = request.method.has_rounds() && era == Era::Modern;
        if request.peer.era == Era::Legacy {
            return has_rounds.then(|| Box::new(Self::Rounds(request.body.clone())));
        }
        let withheld = bridge::withheld(request, grants);
        let is_sealed = has_rounds && request.snapshot.callers.only().is_none();
        (is_sealed || must_see || withheld != Capabilities::NONE).then(|| {
            let sealer = is_sealed.then(|| request.snapshot.sealer.clone());
            Box::new(Self::Guard { withheld, sealer })
        })
    }
}

/// Takes a request off the plain path if it carries state of weir's own, or may have to be parked.
pub fn intercept<D: Downstream>(
    request: &Request<'_>,
    target: &Target<'_>,
    client: &Client<'_, D>,
) -> Result<Option<Sequel>, Refusal> {
    let (peer, source) = (&request.peer, &target.source);
    if !request.method.has_rounds() {
        return Ok(None);
    }
    let era = source.upstream.era_for(peer.era);
    if let (Some(state), 0) = (request.envelope.request_state, client.retries) {
        return restore(request, target, state, era);
    }
    let may_be_asked = source
        .declares(peer.capabilities)
        .has_any(Capabilities::INPUT);
    let is_parked = request
        .entry
        .origin()
        .is_some_and(|origin| origin.questions().is_some());
    match (peer.era, era) {
        (Era::Modern, Era::Legacy) if may_be_asked && !is_parked => {
            Ok(Some(Sequel::Attend(Visit::start(request, target, client))))
        }
        _ => Ok(None),
    }
}

/// For the retry of a request. `state` is JSON text.
#[cold]
fn restore(
    request: &Request<'_>,
    target: &Target<'_>,
    state: &str,
    era: Era,
) -> Result<Option<Sequel>, Refusal> {
    let (peer, snapshot) = (&request.peer, request.snapshot);
    let again = |members: &[_]| {
        Ok(Some(Sequel::Again(input::with_params(
            request.envelope.text,
            members,
        ))))
    };
    if let Some(visit) = Visit::resume(request, target, state) {
        return Ok(Some(Sequel::Attend(visit)));
    }
    if let Some(visit) =
        json::string(state).and_then(|state| siblings::Visit::new(request, &target.source, &state))
    {
        return Ok(Some(Sequel::Travel(visit)));
    }
    if let Some([upstream, state]) =
        snapshot
            .sealer
            .unwrap(Purpose::RequestState, peer.caller.id, state)
        && upstream == target.source.name()
    {
        return again(&[("requestState", Some(&state))]);
    }
    match (peer.era, era) {
        (Era::Modern, Era::Legacy) if state == URL_STATE => {
            let responses =
                json::members(request.envelope.param("inputResponses").unwrap_or_default());
            let mut actions = responses.map(|(_, response)| json::text(response, &["action"]));
            match actions.all(|action| action.as_deref() == Some("accept")) {
                true => again(&[("requestState", None), ("inputResponses", None)]),
                false => Err(Refusal::bad_params(
                    "The call needs a visit to a URL, which the user declined",
                )),
            }
        }
        (Era::Legacy, Era::Legacy) => Ok(None),
        (_, Era::Modern) if snapshot.callers.only().is_some() => Ok(None),
        _ => Err(stale_state()),
    }
}

pub fn stale_state() -> Refusal {
    Refusal::bad_params(
        "This requestState is not valid, or its call has ended; start the call again without it",
    )
}

/// Acts on a response that asks for input. `rest` is what the client has not been sent of it.
#[cold]
pub fn conclude<D: Downstream>(
    flight: &mut Flight<'_>,
    response: &Summary,
    rest: Rope,
    client: &mut Client<'_, D>,
) -> Option<Box<Sequel>> {
    let outcome = match (client.is_in_message(), response.asks_input) {
        (true, true) => Err(refusal(
            flight,
            "asked for input at the end of a long result",
        )),
        (true, false) => {
            client.send(rest, Part::ResponseEnd);
            return None;
        }
        (false, true) => screen(flight, rest.into_text(), &mut client.account),
        (false, false) => require_visit(flight, rest.into_text()).map(Outcome::Respond),
    };
    match outcome {
        Ok(Outcome::Round(round)) => return Some(Box::new(Sequel::Round(*round))),
        Ok(Outcome::Respond(message)) => client.respond(StatusCode::OK, message),
        Err(refusal) => refusal.for_request(&flight.rules.client_id).send(client),
    }
    None
}

enum Outcome {
    Respond(Rope),
    Round(Box<Round>),
}

fn screen(
    flight: &mut Flight<'_>,
    message: String,
    account: &mut Account,
) -> Result<Outcome, Refusal> {
    let result = json::get(&message, &["result"]).unwrap_or_default();
    let required = Required::parse(result);
    if let Some(trail) = &mut account.trail {
        match &mut trail.approval {
            Some(spent) if required.ends_round => spent.await_round(required.state),
            spent => *spent = None,
        }
    }
    if let Some(witness) = flight.witness() {
        required
            .requests
            .iter()
            .filter(|ask| Capabilities::SAMPLING.permits(ask.method, ask.params))
            .for_each(|_| witness());
    }
    match flight.watch.take().map(|watch| *watch) {
        Some(Watch::Rounds(body)) if required.ends_round => Ok(Outcome::Round(Box::new(
            Round::new(flight, body, result.to_owned()),
        ))),
        Some(Watch::Guard { withheld, .. })
            if required
                .requests
                .iter()
                .any(|ask| withheld.permits(ask.method, ask.params)) =>
        {
            Err(refusal(flight, NOT_ALLOWED))
        }
        Some(Watch::Guard {
            sealer: Some(sealer),
            ..
        }) if required.ends_round => {
            let seal = |state| {
                sealer.wrap(
                    Purpose::RequestState,
                    flight.label.caller.id,
                    &[flight.source.name(), state],
                )
            };
            let result = json::with(
                result,
                &[("requestState", required.state.map(seal).as_deref())],
            );
            Ok(Outcome::Respond(reply::response(
                &flight.rules.client_id,
                "result",
                &result,
            )))
        }
        _ => Ok(Outcome::Respond(message.into())),
    }
}

/// A legacy server's error -32042 says that the user must visit some URLs first.
fn require_visit(flight: &Flight<'_>, message: String) -> Result<Rope, Refusal> {
    if flight.client_era == Era::Legacy {
        return Ok(message.into());
    }
    let visits = json::get(&message, &["error", "data", "elicitations"]).unwrap_or_default();
    let visits = json::elements(visits);
    let needed = Capabilities::URL_ELICITATION;
    if !flight.capabilities.has_any(needed) {
        return Err(Refusal::missing_capability(needed.to_json()));
    }
    if visits.is_empty() || !flight.label.method.has_rounds() {
        return Err(refusal(
            flight,
            "needs the user to visit a URL, which this request cannot ask for",
        ));
    }
    let requests = visits
        .into_iter()
        .map(|params| input::request(input::ELICIT, params));
    Ok(input::required(
        &flight.rules.client_id,
        (1..).zip(requests),
        URL_STATE,
    ))
}

fn refusal(flight: &Flight<'_>, what: &'static str) -> Refusal {
    Refusal::failed(
        &Failure::new(Kind::Unbridgeable, what),
        flight.source,
        &flight.label,
    )
}

/// The state of a retry that only has to be sent again.
const URL_STATE: &str = r#""weir-url-visited""#;
const NOT_ALLOWED: &str = "asked for sampling or roots, which weir's config does not allow it";
