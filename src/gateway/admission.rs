//! The checks that need only a request's head. They come before a byte of its body is read.

use std::sync::Arc;

use http::{StatusCode, header};

use super::head::{Head, Verb};
use super::refusal::Refusal;
use super::snapshot::Snapshot;
use crate::auth::{Caller, ClientSession, Exposure};
use crate::catalog::Source;
use crate::wire::answer::Format;
use crate::wire::revision::Revision;

pub struct Admitted<'a> {
    pub caller: &'a Arc<Caller>,
    /// The upstream in the path. Absent on the merged endpoint.
    pub only: Option<&'a Arc<Source>>,
    pub session: Option<ClientSession>,
    /// The request names a session that weir did not issue to this caller. That matters unless it
    /// turns out to be an `initialize`.
    pub has_foreign_session: bool,
}

pub fn admit<'a>(
    snapshot: &'a Snapshot,
    head: &Head<'_>,
    exposure: Exposure,
) -> Result<Admitted<'a>, Refusal> {
    if head.repeats.other {
        return Err(Refusal::invalid(
            "A header that may appear only once is repeated",
        ));
    }
    if head
        .host
        .is_some_and(|host| !snapshot.origins.permits_host(host, exposure))
    {
        return Err(Refusal::http(
            StatusCode::FORBIDDEN,
            "This Host is not in server.allowed_hosts",
        ));
    }
    if head
        .origin
        .is_some_and(|origin| !snapshot.origins.permits_origin(origin, exposure))
    {
        return Err(Refusal::http(
            StatusCode::FORBIDDEN,
            "This Origin is not in server.allowed_origins",
        ));
    }

    let no_endpoint = || {
        Refusal::http(
            StatusCode::NOT_FOUND,
            "No such endpoint; use /mcp or /mcp/{upstream}",
        )
    };
    let upstream = match head
        .path
        .strip_suffix('/')
        .unwrap_or(head.path)
        .strip_prefix("/mcp")
    {
        Some("") => None,
        rest => Some(
            rest.and_then(|rest| rest.strip_prefix('/'))
                .ok_or_else(no_endpoint)?,
        ),
    };
    let caller = snapshot.callers.identify(head.authorization)?;
    let visible = |name| {
        snapshot
            .catalog
            .source(name)
            .filter(|_| caller.allow.permits_some(name))
    };
    let only = upstream
        .map(|name| visible(name).ok_or_else(no_endpoint))
        .transpose()?;

    let is_modern = head.version == Some(Revision::MODERN.as_str().as_bytes());
    match head.verb {
        Verb::Post
            if head.content_type.and_then(Format::parse) != Some(Format::Json)
                || head.is_encoded =>
        {
            let text = "Send the body uncompressed, with Content-Type: application/json";
            return Err(Refusal::http(StatusCode::UNSUPPORTED_MEDIA_TYPE, text));
        }
        Verb::Post => {}
        Verb::Delete if !is_modern => {}
        Verb::Delete | Verb::Head | Verb::Other => {
            let refusal =
                Refusal::http(StatusCode::METHOD_NOT_ALLOWED, "Send MCP messages by POST");
            return Err(refusal.with_header(header::ALLOW, "POST, DELETE"));
        }
    }

    let id = head.session.filter(|_| !is_modern);
    let session = id.and_then(|id| snapshot.sealer.open(id, caller));
    Ok(Admitted {
        caller,
        only,
        session,
        has_foreign_session: id.is_some() && session.is_none(),
    })
}

impl Admitted<'_> {
    pub fn check_session(&self) -> Result<(), Refusal> {
        match self.has_foreign_session {
            true => Err(Refusal::http(
                StatusCode::NOT_FOUND,
                "Session not found; initialize again",
            )),
            false => Ok(()),
        }
    }
}
