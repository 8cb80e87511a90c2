//! What an HTTP status other than success means for a call.

use super::exchange::Head;
use crate::wire::failure::{Failure, Kind};
use crate::wire::json;
use crate::wire::reply::code;

/// The failure that a status stands for, whatever its body. `None` if the body may explain it.
#[cold]
pub fn failure(head: &Head) -> Option<Failure> {
    let failure = match head.status {
        401 | 403 => Failure::unavailable("refused weir's credentials")
            .no_outage()
            .before_running(),
        429 => Failure::new(Kind::RateLimited, "is limiting the rate of calls").before_running(),
        400..500 => return None,
        500..600 => Failure::unavailable("failed with a server error"),
        _ => Failure::protocol("answered with a redirect, which weir does not follow"),
    };
    Some(
        failure
            .because(format_args!("HTTP {}", head.status))
            .retry_after(head.retry_after),
    )
}

pub enum Rejection {
    /// The server does not know the session, and has not looked at the request.
    SessionLost,
    /// The body is a JSON-RPC error for the client.
    Error,
    Failed(Failure),
}

impl Rejection {
    pub fn of(status: u16, body: &[u8], had_session: bool) -> Self {
        let body = str::from_utf8(body).unwrap_or_default();
        let error = |key| json::get(body, &["error", key]);
        let code = error("code").and_then(|code| code.parse::<i32>().ok());
        // Servers built on the TypeScript SDK's examples answer 400 where the specification says 404.
        let blames_session = || {
            matches!(json::get(body, &["id"]), None | Some("null"))
                && error("message")
                    .unwrap_or(body)
                    .to_ascii_lowercase()
                    .contains("session")
        };
        let failure = match status {
            404 if had_session && code != Some(code::METHOD_NOT_FOUND) => return Self::SessionLost,
            400 if had_session && blames_session() => return Self::SessionLost,
            _ if code.is_some() => return Self::Error,
            // Any caller can cause these, so they must not open the breaker for all.
            413 | 414 | 431 => Failure::protocol("refused the request as too large").no_outage(),
            _ => Failure::protocol("refused the request without a JSON-RPC error"),
        };
        Self::Failed(failure.because(format_args!("HTTP {status}")))
    }
}
