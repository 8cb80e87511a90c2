//! An error that weir answers with itself. The mapping to JSON-RPC and HTTP is all here.

use std::borrow::Cow;
use std::sync::Arc;

use compact_str::CompactString;
use http::{HeaderName, HeaderValue, StatusCode};
use serde_json::{Value, json};

use super::Request;
use super::client::Client;
use super::downstream::{Downstream, Response};
use super::head::Headers;
use crate::auth::{self, Caller};
use crate::catalog::Source;
use crate::wire::answer::Format;
use crate::wire::failure::{Failure, Kind, Stage};
use crate::wire::method::Method;
use crate::wire::reply::{self, code};
use crate::wire::revision::{Era, Revision};
use crate::wire::rope::Rope;
use crate::wire::{envelope, http1, json};

/// Boxed, so that the call path passes small results around.
pub struct Refusal(Box<Inner>);

struct Inner {
    status: StatusCode,
    code: i32,
    text: Cow<'static, str>,
    data: Option<Value>,
    headers: Headers,
    /// The members of a result, to send in place of the error.
    result: Option<String>,
    id: CompactString,
}

/// What the log says about a call that failed.
#[derive(Clone)]
pub struct CallLabel {
    pub caller: Arc<Caller>,
    pub method: Method,
    pub item: CompactString,
    /// Enough of the client's session to tell it from the caller's others.
    session: u32,
}

impl CallLabel {
    pub(super) fn new(request: &Request<'_>, item: &str) -> Self {
        Self {
            caller: request.peer.caller.clone(),
            method: request.method,
            item: excerpt(item).into(),
            session: request
                .peer
                .session
                .map_or(0, |session| session.nonce as u32),
        }
    }

    /// Names this caller's use, in this session, of the upstream's credential.
    pub fn lease(&self, source: &Source) -> Option<u64> {
        let (caller, session) = (self.caller.id.to_string(), self.session.to_string());
        (source.config.link.has_credential())
            .then(|| auth::digest(&["lease", &caller, source.name(), &session]) as u64)
    }
}

impl Refusal {
    #[cold]
    pub fn new(status: StatusCode, code: i32, text: impl Into<Cow<'static, str>>) -> Self {
        Self(Box::new(Inner {
            status,
            code,
            text: text.into(),
            data: None,
            headers: Headers::new(),
            result: None,
            id: "null".into(),
        }))
    }

    /// For a fault at the level of HTTP.
    #[cold]
    pub fn http(status: StatusCode, text: impl Into<Cow<'static, str>>) -> Self {
        Self::new(status, code::INVALID_REQUEST, text)
    }

    #[cold]
    pub fn invalid(text: impl Into<Cow<'static, str>>) -> Self {
        Self::http(StatusCode::BAD_REQUEST, text)
    }

    #[cold]
    pub fn too_large(limit: usize) -> Self {
        let text = format!("The request is larger than the limit of {limit} bytes");
        Self::http(StatusCode::PAYLOAD_TOO_LARGE, text)
    }

    pub fn too_slow() -> Self {
        Self::http(
            StatusCode::REQUEST_TIMEOUT,
            "The request did not arrive within the read timeout",
        )
    }

    #[cold]
    pub(super) fn bad_params(text: impl Into<Cow<'static, str>>) -> Self {
        Self::new(StatusCode::OK, code::INVALID_PARAMS, text)
    }

    #[cold]
    pub(super) fn unknown_method(name: &str, era: Era) -> Self {
        let status = match era {
            Era::Modern => StatusCode::NOT_FOUND,
            // To a legacy client 404 would mean that its session is lost.
            Era::Legacy => StatusCode::OK,
        };
        let text = format!("Method not found: {}", excerpt(name));
        Self::new(status, code::METHOD_NOT_FOUND, text)
    }

    /// `required` is a set of client capabilities.
    #[cold]
    pub(super) fn missing_capability(required: Value) -> Self {
        let text = "This request needs a capability that the client did not declare";
        Self::new(StatusCode::BAD_REQUEST, code::MISSING_CAPABILITY, text)
            .with_data(json!({ "requiredCapabilities": required }))
    }

    #[cold]
    pub(super) fn header_mismatch(header: &str) -> Self {
        let text = format!("The {header} header is missing, repeated, or does not match the body");
        Self::new(StatusCode::BAD_REQUEST, code::HEADER_MISMATCH, text)
    }

    #[cold]
    pub(super) fn unsupported_version(requested: &str) -> Self {
        let supported = Revision::ALL.map(Revision::as_str);
        Self::new(
            StatusCode::BAD_REQUEST,
            code::UNSUPPORTED_VERSION,
            "Unsupported protocol version",
        )
        .with_data(json!({ "supported": supported, "requested": excerpt(requested) }))
    }

    /// A call that got no answer from its upstream. It is logged under the request id in its text.
    #[cold]
    pub(super) fn failed(failure: &Failure, source: &Source, label: &CallLabel) -> Self {
        let advice = match (failure.kind, failure.retryable) {
            (Kind::TooLarge, _) => "The call ran; ask for less data",
            (_, true) => "The call did not run; try again later",
            (_, false) => "The call may have run; check before repeating it",
        };
        Self::failed_with(failure, source, label, advice)
    }

    #[cold]
    pub(super) fn failed_with(
        failure: &Failure,
        source: &Source,
        label: &CallLabel,
        advice: &str,
    ) -> Self {
        let (upstream, kind) = (source.name(), failure.kind.as_str());
        let request_id = format!("{:016x}", fastrand::u64(..));
        if let Some(suppressed) = source.may_log() {
            tracing::warn!(
                request_id,
                caller = label.caller.name,
                upstream,
                method = label.method.name(),
                item = label.item.as_str(),
                lease = label.lease(source).map(|lease| format!("{lease:016x}")),
                kind,
                reason = failure.to_string(),
                suppressed = (suppressed > 0).then_some(suppressed),
                "call failed"
            );
        }

        let stage = failure.stage.filter(|_| failure.kind != Kind::NeedsLogin);
        let stage = stage.map(Stage::as_str);
        let text = format!(
            "The upstream \"{upstream}\" {}{}. {advice}. (request {request_id})",
            failure.what,
            stage
                .map(|stage| format!(" (at {stage})"))
                .unwrap_or_default(),
        );
        let mut data =
            json!({ "kind": kind, "upstream": upstream, "retryable": failure.retryable });
        data["stage"] = stage.unwrap_or("call").into();
        if let Some(wait) = failure.retry_after {
            data["retryAfterMs"] = u32::try_from(wait.as_millis())
                .unwrap_or(u32::MAX)
                .max(1)
                .into();
        }
        Self::new(StatusCode::OK, failure.kind.code(), text).with_data(data)
    }

    /// An answer that ends a request as an error would.
    pub(super) fn result(members: String) -> Self {
        let mut refusal = Self::new(StatusCode::OK, 0, "");
        refusal.0.result = Some(members);
        refusal
    }

    pub(super) fn with_code(mut self, code: i32) -> Self {
        self.0.code = code;
        self
    }

    /// Adds to an object of data.
    pub(super) fn with_member(mut self, name: &str, value: Value) -> Self {
        self.0.data.get_or_insert_default()[name] = value;
        self
    }

    pub(super) fn with_data(mut self, data: Value) -> Self {
        self.0.data = Some(data);
        self
    }

    pub(super) fn with_header(mut self, name: HeaderName, value: &str) -> Self {
        self.0
            .headers
            .extend(HeaderValue::from_str(value).ok().map(|value| (name, value)));
        self
    }

    /// `id` is JSON text.
    #[cold]
    pub(super) fn for_request(mut self, id: &str) -> Self {
        self.0.id = id.into();
        self
    }

    #[cold]
    pub(super) fn send<D: Downstream>(self, client: &mut Client<'_, D>) {
        let (response, message) = self.into_response();
        client.respond_with(response.status, response.headers, message);
    }

    pub fn into_response(self) -> (Response, Rope) {
        let Inner {
            status,
            code,
            text,
            data,
            headers,
            result,
            id,
        } = *self.0;
        let message = match result {
            Some(members) => reply::result(&id, |out| out.push(members)),
            None => reply::error(&id, code, &text, data.as_ref()),
        };
        let response = Response {
            status,
            format: Some(Format::Json),
            length: Some(message.len() as u64),
            headers,
        };
        (response, message)
    }
}

impl From<envelope::Error> for Refusal {
    #[cold]
    fn from(error: envelope::Error) -> Self {
        let (code, heading) = match error {
            envelope::Error::NotUtf8 | envelope::Error::Json(json::Error::Syntax(_)) => {
                (code::PARSE_ERROR, "Parse error")
            }
            _ => (code::INVALID_REQUEST, "Invalid request"),
        };
        Self::new(StatusCode::BAD_REQUEST, code, format!("{heading}: {error}"))
    }
}

/// weir's own IO on behalf of a request is only to draw random numbers and to read its secret.
impl From<std::io::Error> for Refusal {
    #[cold]
    fn from(_: std::io::Error) -> Self {
        Self::new(
            StatusCode::OK,
            code::INTERNAL_ERROR,
            "weir could not make a random id",
        )
    }
}

impl From<http1::Error> for Refusal {
    #[cold]
    fn from(error: http1::Error) -> Self {
        let status = match error {
            http1::Error::TooLarge => StatusCode::REQUEST_HEADER_FIELDS_TOO_LARGE,
            _ => StatusCode::BAD_REQUEST,
        };
        Self::http(status, format!("Invalid HTTP: {error}"))
    }
}

/// As much of a peer's text as belongs in a message or a log line.
pub fn excerpt(text: &str) -> &str {
    &text[..text.floor_char_boundary(512)]
}
