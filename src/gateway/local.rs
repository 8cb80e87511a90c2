//! The requests that weir answers itself: handshakes, pings, lists and subscriptions.

use std::pin::pin;
use std::time::Duration;

use http::{HeaderName, HeaderValue, StatusCode};
use serde_json::json;

use super::client::Client;
use super::downstream::Downstream;
use super::pipe::Origin;
use super::refusal::Refusal;
use super::{Next, Request, greeting, listen, login, skills};
use crate::auth::{self, ClientSession};
use crate::config::Mode;
use crate::wire::capabilities::Capabilities;
use crate::wire::envelope::Envelope;
use crate::wire::json;
use crate::wire::method::{Kind, Method};
use crate::wire::reply::{self, IDENTITY, SERVER_INFO_KEY};
use crate::wire::revision::{Era, Revision};
use crate::wire::rope::Rope;

pub async fn answer<D: Downstream>(
    request: &Request<'_>,
    client: &mut Client<'_, D>,
) -> Result<Next, Refusal> {
    client.account.started = Some(tokio::time::Instant::now());
    // A heartbeat would send the head of the response without the session's id.
    if request.method == Method::Initialize {
        return initialize(request, client).await.map(|()| Next::Done);
    }
    if request.method == Method::Listen {
        let opened = client.wait(Box::pin(listen::subscribe(request))).await;
        return opened.map_or(Ok(Next::Done), |stream| stream.map(Next::from));
    }
    let answer = async {
        match request.method {
            Method::Discover => return Ok(discover(request).await),
            Method::List(kind) => return list(request, kind).await,
            Method::ListSkills | Method::GetSkill if !skills::are_offered(request) => {
                return Err(Refusal::unknown_method(
                    request.method.name(),
                    request.peer.era,
                ));
            }
            Method::ListSkills => return Ok(Box::pin(skills::list(request)).await),
            Method::GetSkill => return Box::pin(skills::get(request)).await,
            Method::SetLevel => Box::pin(listen::set_level(request)).await?,
            Method::Subscribe => Box::pin(listen::add_resource(request)).await?,
            Method::Unsubscribe => listen::remove_resource(request),
            _ => {}
        }
        Ok(reply::result(request.id, |_| {}))
    };
    if let Ok(message) = client.wait(pin!(answer)).await {
        client.respond(StatusCode::OK, message?);
    }
    Ok(Next::Done)
}

/// The session that an `initialize` asks for.
pub fn negotiate(envelope: &Envelope<'_>, nonce: u128) -> Result<ClientSession, Refusal> {
    let requested = (envelope.param("protocolVersion").and_then(json::string))
        .ok_or_else(|| Refusal::bad_params("initialize needs params.protocolVersion"))?;
    let revision = Revision::parse(&*requested).filter(|revision| revision.era() == Era::Legacy);
    let capabilities = envelope.param("capabilities").unwrap_or_default();
    if capabilities.len() > MAX_CAPABILITIES {
        return Err(Refusal::bad_params(
            "params.capabilities is larger than 64 KiB",
        ));
    }
    Ok(ClientSession {
        revision: revision.unwrap_or(Revision::NEWEST_LEGACY),
        capabilities: Capabilities::parse(capabilities),
        nonce,
    })
}

async fn initialize<D: Downstream>(
    request: &Request<'_>,
    client: &mut Client<'_, D>,
) -> Result<(), Refusal> {
    let session = negotiate(request.envelope, auth::nonce()?)?;
    let header = match request.entry.origin() {
        Some(Origin::Batch) => return Err(Refusal::invalid("initialize cannot be in a batch")),
        // The stream is the session.
        Some(_) => Vec::new(),
        None => {
            let id = request
                .snapshot
                .sealer
                .seal(&session, request.peer.caller)?;
            let id = HeaderValue::try_from(id).map_err(std::io::Error::other)?;
            vec![(HeaderName::from_static("mcp-session-id"), id)]
        }
    };
    let members = greeting::members(request).await;
    let message = reply::result(request.id, |out| {
        out.push(format!(
            r#""protocolVersion":"{}","serverInfo":{IDENTITY}"#,
            session.revision.as_str()
        ));
        out.push(members);
    });
    let message = client.redact(message);
    client.respond_with(StatusCode::OK, header, message);
    Ok(())
}

async fn discover(request: &Request<'_>) -> Rope {
    let members = greeting::members(request).await;
    reply::result(request.id, |out| {
        out.push(format!(
            r#""supportedVersions":{}"#,
            json!(Revision::ALL.map(Revision::as_str))
        ));
        out.push(members);
        add_modern_members(out, DISCOVER_TTL, false);
        add_meta(out, Era::Modern, &[]);
    })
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
    let own = request
        .snapshot
        .own
        .as_ref()
        .filter(|_| kind == Kind::Tool && peer.only.is_none());
    let is_short = own.is_some_and(|own| own.mode(peer.caller) != Mode::List);
    let view = peer
        .catalog
        .view(kind, peer.viewer(), peer.era, is_short)
        .await;
    if let Some(source) = peer
        .only
        .filter(|source| !source.is_listed() && !view.missing.is_empty())
    {
        return Err(login::explain(request, &source.outage(), source, ""));
    }

    Ok(reply::result(request.id, |out| {
        out.push(format!(r#""{}":["#, kind.list_key()));
        out.append(&view.entries);
        let stand_ins = view.missing.iter().filter(|_| kind == Kind::Tool);
        let stand_ins = stand_ins.filter_map(|source| login::tool(request, source));
        for (index, tool) in own
            .into_iter()
            .flat_map(|own| own.list(peer.caller))
            .chain(stand_ins)
            .enumerate()
        {
            out.push(if index > 0 || !view.entries.is_empty() {
                ","
            } else {
                ""
            });
            out.push(tool);
        }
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

pub fn add_modern_members(out: &mut Rope, ttl: Duration, is_public: bool) {
    let (ttl, scope) = (
        ttl.as_millis(),
        if is_public { "public" } else { "private" },
    );
    out.push(format!(
        r#","resultType":"complete","ttlMs":{ttl},"cacheScope":"{scope}""#
    ));
}

pub fn add_meta(out: &mut Rope, era: Era, missing: &[&str]) {
    let server_info = (era == Era::Modern).then(|| format!(r#""{SERVER_INFO_KEY}":{IDENTITY}"#));
    let gap = (!missing.is_empty()).then(|| format!(r#""weir/unavailable":{}"#, json!(missing)));
    let members: Vec<_> = server_info.into_iter().chain(gap).collect();
    if !members.is_empty() {
        out.push(format!(r#","_meta":{{{}}}"#, members.join(",")));
    }
}

const DISCOVER_TTL: Duration = Duration::from_secs(60);
const MAX_CAPABILITIES: usize = 64 * 1024;
