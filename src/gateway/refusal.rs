//! An error that weir answers with itself. The mapping to JSON-RPC and HTTP is all here.

use std::borrow::Cow;
use std::sync::Arc;
use std::time::SystemTime;

use compact_str::CompactString;
use http::{HeaderName, HeaderValue, StatusCode};
use serde_json::{Value, json};

use super::Request;
use super::account::Outcome;
use super::client::Client;
use super::downstream::{Downstream, Response};
use super::head::Headers;
use crate::auth::{self, Caller};
use crate::catalog::{Source, Target};
use crate::telemetry::{Incident, Stats, timestamp};
use crate::wire::answer::Format;
use crate::wire::failure::{Failure, Kind, Stage};
use crate::wire::method::Method;
use crate::wire::reply::{self, code};
use crate::wire::revision::{Era, Revision};
use crate::wire::rope::Rope;
use crate::wire::skill::OWN_ORIGIN;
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
    /// Send the error as a tool's, for a model to read, to a client of this era.
    as_tool_error: Option<Era>,
    id: CompactString,
    outcome: Outcome,
    /// Those of the upstream that it is about.
    stats: Option<Arc<Stats>>,
}

/// What the log says about a call that failed.
#[derive(Clone)]
pub struct CallLabel {
    pub caller: Arc<Caller>,
    pub method: Method,
    pub item: CompactString,
    request_id: u64,
    /// Enough of the client's session to tell it from the caller's others.
    session: u32,
}

impl CallLabel {
    pub(super) fn new(request: &Request<'_>, item: &str) -> Self {
        Self {
            caller: request.peer.caller.clone(),
            method: request.method,
            item: excerpt(item).into(),
            request_id: request.serial,
            session: request
                .peer
                .session
                .map_or(0, |session| session.nonce as u32),
        }
    }

    /// Keeps a failure for the status page, and returns the request's id.
    fn report(&self, source: &Source, kind: Kind, reason: String) -> String {
        let request_id = format!("{:016x}", self.request_id);
        source.stats.remember(Incident {
            time: timestamp(SystemTime::now()),
            request_id: request_id.clone(),
            caller: self.caller.name.clone(),
            item: self.item.to_string(),
            kind: kind.as_str(),
            reason,
        });
        request_id
    }

    fn log_refusal(&self, upstream: &str, kind: Kind, reason: &str, suppressed: u64) {
        tracing::info!(
            request_id = format!("{:016x}", self.request_id),
            caller = self.caller.name,
            upstream,
            method = self.method.name(),
            item = self.item.as_str(),
            kind = kind.as_str(),
            reason,
            suppressed = (suppressed > 0).then_some(suppressed),
            "call refused"
        );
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
            as_tool_error: None,
            stats: None,
            outcome: if matches!(status.as_u16(), 401 | 403) {
                Outcome::UNAUTHORIZED
            } else {
                Outcome::INVALID
            },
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
            (_, true) if matches!(failure.status, Some(401 | 403)) => {
                "The call did not run; weir's operator must mend this"
            }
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
        let request_id = label.report(source, failure.kind, failure.to_string());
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
        Self::new(StatusCode::OK, failure.kind.code(), text)
            .with_data(data)
            .about(source, failure.kind, failure.retryable)
    }

    /// A request that weir's own rules or limits hold back. `text` has no full stop.
    #[cold]
    pub(super) fn governed(
        request: &Request<'_>,
        target: &Target<'_>,
        kind: Kind,
        text: String,
    ) -> Self {
        Self::governed_because(request, target, kind, text, None)
    }

    /// `cause` is for the log only.
    #[cold]
    pub(super) fn governed_because(
        request: &Request<'_>,
        target: &Target<'_>,
        kind: Kind,
        text: String,
        cause: Option<&dyn std::error::Error>,
    ) -> Self {
        let (source, label) = (&target.source, CallLabel::new(request, target.original()));
        // The text of the first may quote the keys of arguments.
        let reason = match (kind, cause) {
            (Kind::InvalidArguments, _) => "the arguments are not valid".to_owned(),
            (_, Some(cause)) => cause.to_string(),
            (_, None) => text.clone(),
        };
        if let Some(suppressed) = source.may_log() {
            label.log_refusal(source.name(), kind, &reason, suppressed);
        }
        label.report(source, kind, reason);
        Self::held_back(request, source.name(), kind, text).about(source, kind, true)
    }

    /// Like [`governed`](Self::governed), for an item that weir serves itself.
    #[cold]
    pub(super) fn governed_here(
        request: &Request<'_>,
        item: &str,
        kind: Kind,
        text: String,
    ) -> Self {
        if let Some(suppressed) = request.gateway.log.admit() {
            CallLabel::new(request, item).log_refusal(OWN_ORIGIN, kind, &text, suppressed);
        }
        Self::held_back(request, OWN_ORIGIN, kind, text).with_outcome(Outcome {
            kind: kind.as_str(),
            is_unspent: true,
        })
    }

    fn held_back(request: &Request<'_>, upstream: &str, kind: Kind, text: String) -> Self {
        let retryable = !matches!(
            kind,
            Kind::PolicyDenied | Kind::InvalidArguments | Kind::SkillStale
        );
        let data = json!({ "kind": kind.as_str(), "upstream": upstream, "retryable": retryable });
        let mut refusal = Self::new(
            StatusCode::OK,
            kind.code(),
            format!("{text}. (request {:016x})", request.serial),
        )
        .with_data(data);
        // A client that asked for a task would not take a tool's result.
        let is_for_model = request.method == Method::CallTool
            && request.envelope.task.is_none()
            && matches!(
                kind,
                Kind::PolicyDenied | Kind::ApprovalRequired | Kind::InvalidArguments
            );
        refusal.0.as_tool_error = is_for_model.then_some(request.peer.era);
        refusal
    }

    /// weir has no room for one more connection or request.
    #[cold]
    pub fn overloaded() -> Self {
        let (kind, text) = (
            Kind::Overloaded,
            "weir has as much to do as its limits allow. The call did not run; try again in a second.",
        );
        Self::new(StatusCode::SERVICE_UNAVAILABLE, kind.code(), text)
            .with_data(json!({ "kind": kind.as_str(), "retryable": true, "retryAfterMs": 1000 }))
            .with_header(http::header::RETRY_AFTER, "1")
    }

    fn about(mut self, source: &Source, kind: Kind, is_unspent: bool) -> Self {
        self.0.stats = Some(source.stats.clone());
        self.with_outcome(Outcome {
            kind: kind.as_str(),
            is_unspent,
        })
    }

    pub(super) fn with_outcome(mut self, outcome: Outcome) -> Self {
        self.0.outcome = outcome;
        self
    }

    /// An answer that ends a request as an error would.
    pub(super) fn result(members: String) -> Self {
        let mut refusal = Self::new(StatusCode::OK, 0, "");
        refusal.0.result = Some(members);
        refusal.with_outcome(Outcome::OK)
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
    pub(super) fn send<D: Downstream>(mut self, client: &mut Client<'_, D>) {
        (client.account.outcome, client.account.stats) = (self.0.outcome, self.0.stats.take());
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
            as_tool_error,
            ..
        } = *self.0;
        let result = result.or(as_tool_error.map(|era| {
            let (content, meta) = (
                json!([{ "type": "text", "text": text }]),
                json!({ "weir/error": data }),
            );
            let kind = if era == Era::Modern {
                r#","resultType":"complete""#
            } else {
                ""
            };
            format!(r#""content":{content},"isError":true,"_meta":{meta}{kind}"#)
        }));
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
