//! Which era a request is in, and whether it keeps that era's rules.

use std::sync::Arc;

use http::StatusCode;

use super::admission::Admitted;
use super::head::Head;
use super::refusal::{Refusal, excerpt};
use crate::auth::{Caller, ClientSession};
use crate::catalog::Source;
use crate::config::Isolation;
use crate::upstream::Scope;
use crate::wire::envelope::{CAPABILITIES_KEY, Envelope, VERSION_KEY};
use crate::wire::method::Method;
use crate::wire::reply::code;
use crate::wire::revision::{Era, Revision};
use crate::wire::{json, mirror};

/// The client behind a request.
pub struct Peer<'a> {
    pub caller: &'a Arc<Caller>,
    /// The upstream in the path. Absent on the merged endpoint.
    pub only: Option<&'a Arc<Source>>,
    pub era: Era,
    pub session: Option<ClientSession>,
}

impl<'a> Peer<'a> {
    /// `method` is JSON text.
    pub fn identify(
        head: &Head<'_>,
        envelope: &Envelope<'_>,
        method: &str,
        admitted: Admitted<'a>,
    ) -> Result<(Self, Method), Refusal> {
        let name = json::string(method).unwrap_or_default();
        let era = match envelope.version {
            Some(version) => check_modern(head, envelope, version, &name).map(|()| Era::Modern)?,
            None if name == Method::Initialize.name() => Era::Legacy,
            None => check_legacy(head, &admitted).map(|()| Era::Legacy)?,
        };
        let method = Method::parse(&name, era).ok_or_else(|| {
            // To a legacy client 404 would mean that its session is lost.
            let status = if era == Era::Modern {
                StatusCode::NOT_FOUND
            } else {
                StatusCode::OK
            };
            Refusal::new(
                status,
                code::METHOD_NOT_FOUND,
                format!("Method not found: {}", excerpt(&name)),
            )
        })?;
        let peer = Self {
            caller: admitted.caller,
            only: admitted.only,
            era,
            session: admitted.session.filter(|_| era == Era::Legacy),
        };
        Ok((peer, method))
    }

    /// With whom this client shares a session at a legacy upstream.
    pub fn scope(&self, isolation: Isolation) -> Scope {
        match (isolation, self.session) {
            (Isolation::Shared, _) => Scope::Everyone,
            (Isolation::Session, Some(session)) => Scope::Client(session.nonce),
            (Isolation::Caller | Isolation::Session, _) => Scope::Caller(self.caller.id),
        }
    }
}

/// In the order of the official SDKs: `_meta`, headers, version.
fn check_modern(
    head: &Head<'_>,
    envelope: &Envelope<'_>,
    version: &str,
    method: &str,
) -> Result<(), Refusal> {
    let version = json::string(version).ok_or_else(|| missing_meta(VERSION_KEY))?;
    if !envelope
        .capabilities
        .is_some_and(|capabilities| capabilities.starts_with('{'))
    {
        return Err(missing_meta(CAPABILITIES_KEY));
    }
    if head.repeats.mirror {
        return Err(Refusal::header_mismatch(
            "MCP-Protocol-Version, Mcp-Method or Mcp-Name",
        ));
    }
    if head.version != Some(version.as_bytes()) {
        return Err(Refusal::header_mismatch("MCP-Protocol-Version"));
    }
    if head.method != Some(method.as_bytes()) {
        return Err(Refusal::header_mismatch("Mcp-Method"));
    }
    let named = match Method::parse(method, Era::Modern) {
        Some(Method::CallTool | Method::GetPrompt) => envelope.name,
        Some(Method::ReadResource) => envelope.uri,
        _ => None,
    };
    if let Some(name) = named.and_then(json::string)
        && head.name.and_then(mirror::decode).as_deref() != Some(name.as_bytes())
    {
        return Err(Refusal::header_mismatch("Mcp-Name"));
    }
    match version == Revision::MODERN.as_str() {
        true => Ok(()),
        false => Err(Refusal::unsupported_version(&version)),
    }
}

fn check_legacy(head: &Head<'_>, admitted: &Admitted<'_>) -> Result<(), Refusal> {
    if let Some(version) = head.version {
        match Revision::parse(version).map(Revision::era) {
            Some(Era::Legacy) => {}
            Some(Era::Modern) => return Err(missing_meta(VERSION_KEY)),
            None => {
                return Err(Refusal::unsupported_version(&String::from_utf8_lossy(
                    version,
                )));
            }
        }
    }
    admitted.check_session()
}

#[cold]
fn missing_meta(key: &str) -> Refusal {
    Refusal::new(
        StatusCode::BAD_REQUEST,
        code::INVALID_PARAMS,
        format!("params._meta lacks a valid \"{key}\""),
    )
}
