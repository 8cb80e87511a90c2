//! The requests that weir answers itself: handshakes, pings and lists.

use std::pin::pin;
use std::sync::Arc;
use std::time::Duration;

use http::{HeaderName, HeaderValue, StatusCode};
use serde_json::{Value, json};
use tokio::time::Instant;

use super::Request;
use super::client::Client;
use super::downstream::Downstream;
use super::refusal::{CallLabel, Refusal};
use crate::auth::ClientSession;
use crate::wire::json;
use crate::wire::method::{Kind, Method};
use crate::wire::reply::{self, IDENTITY, SERVER_INFO_KEY, code};
use crate::wire::revision::{Era, Revision};
use crate::wire::rope::Rope;

pub async fn answer<D: Downstream>(
    request: &Request<'_>,
    client: &mut Client<'_, D>,
) -> Result<(), Refusal> {
    let message = match request.method {
        Method::Initialize => return initialize(request, client).await,
        Method::Discover => discover(request).await,
        Method::List(kind) => {
            // The catalog has deadlines of its own.
            let never = Instant::now() + Duration::from_secs(1 << 30);
            match client.watch(never, pin!(list(request, kind))).await {
                Ok(message) => message?,
                Err(_) => return Ok(()),
            }
        }
        _ => reply::result(request.id, |_| {}),
    };
    client.respond(StatusCode::OK, message);
    Ok(())
}

async fn initialize<D: Downstream>(
    request: &Request<'_>,
    client: &mut Client<'_, D>,
) -> Result<(), Refusal> {
    let requested = (request
        .envelope
        .param("protocolVersion")
        .and_then(json::string))
    .ok_or_else(|| Refusal::bad_params("initialize needs params.protocolVersion"))?;
    let revision = Revision::parse(&*requested).filter(|revision| revision.era() == Era::Legacy);
    let revision = revision.unwrap_or(Revision::NEWEST_LEGACY);
    let capabilities = request.envelope.param("capabilities").unwrap_or_default();
    if capabilities.len() > MAX_CAPABILITIES {
        return Err(Refusal::bad_params(
            "params.capabilities is larger than 64 KiB",
        ));
    }
    let id = ClientSession::new(revision, capabilities)
        .and_then(|session| request.snapshot.sealer.seal(&session, request.peer.caller))
        .ok()
        .and_then(|id| HeaderValue::try_from(id).ok())
        .ok_or_else(|| {
            Refusal::new(
                StatusCode::OK,
                code::INTERNAL_ERROR,
                "weir could not make a session id",
            )
        })?;

    let instructions = instructions(request).await;
    let message = reply::result(request.id, |out| {
        out.push(format!(
            r#""protocolVersion":"{}","serverInfo":{IDENTITY}"#,
            revision.as_str()
        ));
        introduce(out, instructions);
    });
    let header = (HeaderName::from_static("mcp-session-id"), id);
    client.respond_with(StatusCode::OK, Some(Box::new(header)), message);
    Ok(())
}

async fn discover(request: &Request<'_>) -> Rope {
    let instructions = instructions(request).await;
    reply::result(request.id, |out| {
        out.push(format!(
            r#""supportedVersions":{}"#,
            json!(Revision::ALL.map(Revision::as_str))
        ));
        introduce(out, instructions);
        add_modern_members(out, DISCOVER_TTL, false);
        add_meta(out, Era::Modern, &[]);
    })
}

/// An upstream's instructions speak of its own names, so only its own endpoint has them.
async fn instructions(request: &Request<'_>) -> Option<Arc<str>> {
    let source = request.peer.only?;
    source.discovered(Instant::now).await;
    source.instructions()
}

fn introduce(out: &mut Rope, instructions: Option<Arc<str>>) {
    out.push(format!(
        r#","capabilities":{}"#,
        Value::from(Method::capabilities())
    ));
    if let Some(instructions) = instructions {
        out.push(r#","instructions":"#);
        out.push(&*instructions);
    }
}

async fn list(request: &Request<'_>, kind: Kind) -> Result<Rope, Refusal> {
    if request
        .envelope
        .param("cursor")
        .is_some_and(|cursor| cursor != "null")
    {
        return Err(Refusal::bad_params(
            "Invalid cursor: this list has only one page",
        ));
    }
    let peer = &request.peer;
    let view = request
        .snapshot
        .catalog
        .view(kind, peer.only, peer.caller, peer.era)
        .await;
    if let Some(source) = peer
        .only
        .filter(|source| !source.is_listed() && !view.missing.is_empty())
    {
        let label = CallLabel {
            caller: &peer.caller.name,
            method: request.method.name(),
            item: "",
        };
        return Err(Refusal::failed(&source.outage(), source, &label));
    }

    Ok(reply::result(request.id, |out| {
        out.push(format!(r#""{}":["#, kind.list_key()));
        out.append(&view.entries);
        out.push("]");
        if peer.era == Era::Modern {
            add_modern_members(
                out,
                view.ttl,
                view.is_public && request.snapshot.callers.are_alike(),
            );
        }
        let missing: Vec<_> = view.missing.iter().map(|source| source.name()).collect();
        add_meta(out, peer.era, &missing);
    }))
}

fn add_modern_members(out: &mut Rope, ttl: Duration, is_public: bool) {
    let (ttl, scope) = (
        ttl.as_millis(),
        if is_public { "public" } else { "private" },
    );
    out.push(format!(
        r#","resultType":"complete","ttlMs":{ttl},"cacheScope":"{scope}""#
    ));
}

fn add_meta(out: &mut Rope, era: Era, missing: &[&str]) {
    let server_info = (era == Era::Modern).then(|| format!(r#""{SERVER_INFO_KEY}":{IDENTITY}"#));
    let gap = (!missing.is_empty()).then(|| format!(r#""weir/unavailable":{}"#, json!(missing)));
    let members: Vec<_> = server_info.into_iter().chain(gap).collect();
    if !members.is_empty() {
        out.push(format!(r#","_meta":{{{}}}"#, members.join(",")));
    }
}

const DISCOVER_TTL: Duration = Duration::from_secs(60);
const MAX_CAPABILITIES: usize = 64 * 1024;
