//! A request that an upstream answers, up to the start of that answer.

use std::borrow::Cow;
use std::pin::pin;
use std::sync::Arc;
use std::time::Duration;

use http::StatusCode;
use serde_json::json;
use tokio::time::Instant;

use super::cancel::Cancellations;
use super::client::Client;
use super::downstream::Downstream;
use super::flight::{Flight, Stop};
use super::refusal::{CallLabel, Refusal, excerpt};
use super::{Request, body, bridge};
use crate::catalog::{Miss, Source, Target};
use crate::limits::budget::{Hold, MIN_WINDOW, Share};
use crate::upstream::{self, Reply};
use crate::wire::failure::{self, Failure};
use crate::wire::method::{Kind, Method};
use crate::wire::reply::code;
use crate::wire::revision::Era;
use crate::wire::{json, mirror};

/// Where a call's state goes. It outlives the request and the snapshot, and is never moved.
pub struct Slots<'a, 'b> {
    pub source: &'a mut Option<Arc<Source>>,
    pub flight: &'b mut Option<Flight<'a>>,
}

/// `None` if the call has failed, and the client has been told.
pub async fn start<D: Downstream>(
    request: &Request<'_>,
    client: &mut Client<'_, D>,
    cancellations: &Cancellations,
    slots: Slots<'_, '_>,
) -> Result<Option<Reply>, Refusal> {
    let peer = &request.peer;
    client.cancellation = peer
        .session
        .map(|session| cancellations.register(session.nonce, request.id));
    let (kind, subject) = subject(request)?;
    let name = json::string(subject)
        .filter(|name| name.len() <= MAX_NAME)
        .ok_or_else(|| missing_subject(kind))?;
    let routed = match peer.only {
        Some(source) => source.route(kind, Cow::Borrowed(&name), peer.caller).await,
        None => {
            request
                .snapshot
                .catalog
                .route(kind, &name, peer.caller)
                .await
        }
    };
    let target = routed.map_err(|miss| refuse(request, miss, kind, &name))?;
    if let (Era::Modern, Method::CallTool, Some(entry)) = (peer.era, request.method, target.entry())
    {
        for param in &entry.params {
            (param.check(request.envelope.arguments, &request.head.params()))
                .map_err(Refusal::header_mismatch)?;
        }
    }

    let source = slots.source.insert(target.source.clone());
    let now = Instant::now();
    let flight = slots
        .flight
        .insert(Flight::new(source, request, target.original(), now));
    client.begin_call(now, flight.expires_at);
    let sent = send(
        request,
        subject,
        &target,
        flight.deadline(now),
        flight,
        client,
    )
    .await;
    Ok(sent.map_err(|stop| flight.abandon(stop, client)).ok())
}

async fn send<D: Downstream>(
    request: &Request<'_>,
    subject: &str,
    target: &Target<'_>,
    deadline: Instant,
    flight: &mut Flight<'_>,
    client: &mut Client<'_, D>,
) -> Result<Reply, Stop> {
    let mut held = Hold::default();
    let prepared = async {
        let (upstream, wait) = (&target.source.upstream, request.snapshot.budget_wait);
        if request.body.len() > body::FREE {
            let what = "has more large requests waiting than weir's request budget allows";
            held = Box::pin(reserve(
                upstream.request_share(),
                request.body.len(),
                wait,
                what,
            ))
            .await?;
        }
        // The room is not held: the call may be quiet for minutes.
        if !upstream.share().has_room(MIN_WINDOW) {
            let what = "has more unread answers than weir's response budget allows";
            Box::pin(reserve(upstream.share(), MIN_WINDOW, wait, what)).await?;
        }
        flight.call.prepare(request.peer.era).await
    };
    let era = client.watch(deadline, pin!(prepared)).await??;
    // Only a modern server would take the loss of its stream for a cancellation.
    client.may_leave = (request.peer.era, era) == (Era::Legacy, Era::Modern);

    flight.rules = bridge::rules(request, target, era);
    let is_named = era == Era::Modern && request.method != Method::Complete;
    let name = is_named.then(|| mirror::encode(target.original()));
    let params = (era == Era::Modern).then(|| bridge::param_headers(request, target));
    let outgoing = upstream::Request {
        method: request.method.name(),
        name: name.as_deref(),
        params: params.as_deref().unwrap_or_default(),
        body: bridge::body(request, subject, target, era, &flight.rules),
        last_event_id: None,
    };
    Ok(client
        .watch(deadline, pin!(flight.call.send(&outgoing)))
        .await??)
}

async fn reserve(
    share: &Arc<Share>,
    bytes: usize,
    wait: Duration,
    what: &'static str,
) -> Result<Hold, Failure> {
    let granted = tokio::time::timeout(wait, share.reserve(bytes)).await;
    granted.map_err(|_| {
        Failure::new(failure::Kind::BudgetExhausted, what)
            .before_running()
            .retry_after(Some(wait))
    })
}

/// What the request is about, and the JSON text of its name or URI.
fn subject<'a>(request: &Request<'a>) -> Result<(Kind, &'a str), Refusal> {
    let envelope = request.envelope;
    let (kind, subject) = match request.method {
        Method::CallTool => (Kind::Tool, envelope.name),
        Method::GetPrompt => (Kind::Prompt, envelope.name),
        Method::ReadResource => (Kind::Resource, envelope.uri),
        _ => {
            let [kind, name, uri] = envelope.referent()?;
            match kind.and_then(json::string).as_deref() {
                Some("ref/prompt") => (Kind::Prompt, name),
                Some("ref/resource") => (Kind::Template, uri),
                _ => {
                    return Err(Refusal::bad_params(
                        "params.ref must be a ref/prompt or a ref/resource",
                    ));
                }
            }
        }
    };
    Ok((kind, subject.ok_or_else(|| missing_subject(kind))?))
}

fn missing_subject(kind: Kind) -> Refusal {
    Refusal::bad_params(match kind.is_uri() {
        true => "The request needs a uri, as a string of 16 KiB at most",
        false => "The request needs a name, as a string of 16 KiB at most",
    })
}

#[cold]
fn refuse(request: &Request<'_>, miss: Miss, kind: Kind, name: &str) -> Refusal {
    let name = excerpt(name);
    match (miss, kind) {
        (Miss::Down(source), _) => {
            let label = CallLabel {
                caller: &request.peer.caller.name,
                method: request.method.name(),
                item: name,
            };
            Refusal::failed(&source.outage(), &source, &label)
        }
        (Miss::Unknown, Kind::Tool) => Refusal::bad_params(format!("Unknown tool: {name}")),
        (Miss::Unknown, Kind::Prompt) => Refusal::bad_params(format!("Unknown prompt: {name}")),
        (Miss::Unknown, Kind::Resource | Kind::Template) => {
            let code = match (request.peer.era, kind) {
                (Era::Legacy, Kind::Resource) => code::RESOURCE_NOT_FOUND,
                _ => code::INVALID_PARAMS,
            };
            Refusal::new(StatusCode::OK, code, "Resource not found")
                .with_data(json!({ "uri": name }))
        }
    }
}

/// A URI may be matched against every template and pattern.
const MAX_NAME: usize = 16 * 1024;
