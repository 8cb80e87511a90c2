//! What an HTTP status means for a call.

use super::exchange::Head;
use crate::wire::failure::{Failure, Kind};
use crate::wire::json;
use crate::wire::reply::code;

/// The failure that a status stands for, whatever its body. `None` if the body decides.
#[cold]
pub fn failure(head: &Head) -> Option<Failure> {
    let failure = match head.status {
        401 | 403 => return Some(unauthorized(head)),
        429 => Failure::new(Kind::RateLimited, "is limiting the rate of calls").before_running(),
        200..300 | 400..500 => return None,
        500..600 => Failure::unavailable("failed with a server error"),
        _ => Failure::protocol("answered with a redirect, which weir does not follow"),
    };
    Some(
        failure
            .because(format_args!("HTTP {}", head.status))
            .retry_after(head.retry_after),
    )
}

pub fn unauthorized(head: &Head) -> Failure {
    Failure::unavailable("refused weir's credentials")
        .because(format_args!("HTTP {}", head.status))
        .with_status(head.status)
        .no_outage()
        .before_running()
}

pub enum Rejection {
    /// The server does not know the session, and has not looked at the request.
    SessionLost,
    /// The body is a JSON-RPC error for the client.
    Error(i32),
    Failed(Failure),
}

impl Rejection {
    pub fn of(status: u16, body: &[u8], had_session: bool) -> Self {
        let body = str::from_utf8(body).unwrap_or_default();
        let error = |key| json::get(body, &["jsonrpc"]).and(json::get(body, &["error", key]));
        let code = error("code").and_then(|code| code.parse::<i32>().ok());
        let is_about_the_request = matches!(
            code,
            Some(code::METHOD_NOT_FOUND | code::INVALID_PARAMS | code::RESOURCE_NOT_FOUND)
        );
        let blames_session = || {
            let text = error("message").unwrap_or(body).to_ascii_lowercase();
            matches!(json::get(body, &["id"]), None | Some("null"))
                && UNKNOWN_SESSION.iter().any(|phrase| text.contains(phrase))
        };
        let failure = Failure::protocol("refused the request without a JSON-RPC error")
            .because(format_args!("HTTP {status}"))
            .with_status(status);
        match (status, code) {
            (404, _) if had_session && !is_about_the_request => Self::SessionLost,
            (400, _) if had_session && blames_session() => Self::SessionLost,
            (_, Some(code)) => Self::Error(code),
            (404 | 405, None) => Self::Failed(failure),
            // A caller can cause the others, so they must not open the breaker for all.
            _ => Self::Failed(failure.no_outage()),
        }
    }
}

/// How the official SDKs, and servers built on their examples, word the 400 that they send where
/// the specification asks for 404.
const UNKNOWN_SESSION: [&str; 3] = [
    "no valid session id",
    "invalid or missing session id",
    "server not initialized",
];
