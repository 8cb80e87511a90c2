//! The checks that need only a request's head. They come before a byte of its body is read.

use std::sync::Arc;

use http::{StatusCode, header};

use super::head::{Accept, Head, Verb};
use super::pipe::{Origin, Pass};
use super::refusal::Refusal;
use super::snapshot::Snapshot;
use crate::auth::{Caller, ClientSession, Denial, Exposure};
use crate::catalog::{Source, Viewer};
use crate::wire::answer::Format;
use crate::wire::revision::Revision;

/// How a request came in. It can be admitted again, as after a reload.
#[derive(Clone, Copy)]
pub enum Entry<'a> {
    Http(&'a Head<'a>, Exposure),
    Pipe(&'a Pass),
}

pub struct Admitted<'a> {
    pub caller: &'a Arc<Caller>,
    pub endpoint: Endpoint,
    /// The upstream in the path. Absent on the merged endpoint.
    pub only: Option<&'a Arc<Source>>,
    pub session: Option<ClientSession>,
    /// The request names a session that weir did not issue to this caller. That matters unless it
    /// turns out to be an `initialize`.
    pub has_foreign_session: bool,
}

#[derive(Clone, Copy, PartialEq)]
pub enum Endpoint {
    Mcp,
    Sse,
    /// Where the client of one `/sse` stream posts.
    Messages(u128),
}

impl<'a> Entry<'a> {
    pub fn head(self) -> Option<&'a Head<'a>> {
        match self {
            Self::Http(head, _) => Some(head),
            Self::Pipe(_) => None,
        }
    }

    pub fn origin(self) -> Option<&'a Origin> {
        match self {
            Self::Http(..) => None,
            Self::Pipe(pass) => Some(&pass.origin),
        }
    }

    pub fn accept(self) -> Accept {
        match self {
            Self::Http(head, _) => head.accept,
            Self::Pipe(pass) => pass.accept,
        }
    }

    #[inline]
    pub fn admit(self, snapshot: &Snapshot) -> Result<Admitted<'_>, Refusal> {
        match self {
            Self::Http(head, exposure) => admit(snapshot, head, exposure),
            Self::Pipe(pass) => admit_pass(snapshot, pass),
        }
    }
}

fn admit_pass<'a>(snapshot: &'a Snapshot, pass: &Pass) -> Result<Admitted<'a>, Refusal> {
    let caller = (snapshot.callers.by_id(pass.caller)).ok_or(Denial::BadToken)?;
    Ok(Admitted {
        caller,
        endpoint: Endpoint::Mcp,
        only: upstream(snapshot, caller, pass.only.as_deref())?,
        session: pass.session,
        has_foreign_session: false,
    })
}

fn admit<'a>(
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

    let (endpoint, name) = Endpoint::parse(head.path).ok_or_else(no_endpoint)?;
    let caller = snapshot.callers.identify(head.authorization)?;
    let only = upstream(snapshot, caller, name)?;

    let is_modern = head.version == Some(Revision::MODERN.as_str().as_bytes());
    match (head.verb, endpoint) {
        (Verb::Post, Endpoint::Mcp | Endpoint::Messages(_)) => {
            if head.content_type.and_then(Format::parse) != Some(Format::Json) || head.is_encoded {
                let text = "Send the body uncompressed, with Content-Type: application/json";
                return Err(Refusal::http(StatusCode::UNSUPPORTED_MEDIA_TYPE, text));
            }
        }
        (Verb::Delete, Endpoint::Mcp) if !is_modern => {}
        (Verb::Get, Endpoint::Mcp)
            if !is_modern && head.accept.events() && head.session.is_some() => {}
        (Verb::Get, Endpoint::Sse) => {}
        _ => return Err(endpoint.wrong_verb()),
    }

    let id = head.session.filter(|_| !is_modern);
    let session = id.and_then(|id| snapshot.sealer.open(id, caller));
    Ok(Admitted {
        caller,
        endpoint,
        only,
        session,
        has_foreign_session: id.is_some() && session.is_none(),
    })
}

#[inline]
fn upstream<'a>(
    snapshot: &'a Snapshot,
    caller: &Caller,
    name: Option<&str>,
) -> Result<Option<&'a Arc<Source>>, Refusal> {
    let visible =
        |name| (snapshot.catalog.source(name)).filter(|_| caller.allow.permits_some(name));
    name.map(|name| visible(name).ok_or_else(no_endpoint))
        .transpose()
}

/// `weir stdio` looks for its header, before it sends a token to a listener.
#[cold]
fn no_endpoint() -> Refusal {
    let text = "No such endpoint; use /mcp or /mcp/{upstream}";
    Refusal::http(StatusCode::NOT_FOUND, text).with_header(header::SERVER, "weir")
}

impl Endpoint {
    /// With the upstream that the path names.
    #[inline]
    fn parse(path: &str) -> Option<(Self, Option<&str>)> {
        let path = path.strip_suffix('/').unwrap_or(path);
        let (endpoint, rest) = match path.split_at_checked("/mcp".len())? {
            ("/mcp", rest) => (Self::Mcp, rest),
            ("/sse", rest) => (Self::Sse, rest),
            _ => {
                let stream = u128::from_str_radix(path.strip_prefix("/messages/")?, 16).ok()?;
                (Self::Messages(stream), "")
            }
        };
        match rest {
            "" => Some((endpoint, None)),
            _ => Some((endpoint, Some(rest.strip_prefix('/')?))),
        }
    }

    #[cold]
    fn wrong_verb(self) -> Refusal {
        let (text, allowed) = match self {
            Self::Mcp => ("Send MCP messages by POST", "POST, DELETE"),
            Self::Sse => ("Open this stream by GET, or POST to /mcp instead", "GET"),
            Self::Messages(_) => ("Send MCP messages by POST", "POST"),
        };
        Refusal::http(StatusCode::METHOD_NOT_ALLOWED, text).with_header(header::ALLOW, allowed)
    }
}

impl Admitted<'_> {
    /// For a request that declares no capabilities of its own.
    pub fn viewer(&self) -> Viewer<'_> {
        Viewer {
            caller: self.caller,
            only: self.only,
            capabilities: self
                .session
                .map(|session| session.capabilities)
                .unwrap_or_default(),
        }
    }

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
