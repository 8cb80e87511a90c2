//! Turns results and errors into HTTP responses.

use std::collections::VecDeque;

use bytes::Bytes;
use http::header::{CACHE_CONTROL, CONTENT_TYPE};
use http::{HeaderValue, StatusCode};
use serde_json::{Value, json};

use super::Framing;
use super::body::Body;
use crate::mcp;
use crate::units::KIB;

pub(super) type Response = http::Response<Body>;

/// The members of a result object, already serialized, without the braces around them.
#[derive(Clone)]
pub(super) struct Members(Bytes);

impl Members {
    pub(super) fn raw(members: String) -> Self {
        Self(members.into())
    }

    /// For results that are off the hot path. `object` must be a JSON object.
    pub(super) fn of(object: &Value) -> Self {
        let json = Bytes::from(object.to_string());
        Self(json.slice(1..json.len() - 1))
    }
}

/// What is needed to answer one request.
pub(super) struct Reply {
    /// As the client spelled it.
    pub(super) id: String,
    pub(super) modern: bool,
    pub(super) framing: Framing,
}

impl Reply {
    pub(super) fn result(&self, members: Members) -> Response {
        self.respond(members, "")
    }

    /// A result of the kind that needs cache hints in the modern era.
    pub(super) fn cacheable(&self, members: Members) -> Response {
        self.respond(members, r#","ttlMs":60000,"cacheScope":"public""#)
    }

    /// A result as the last event of a stream that has begun.
    pub(super) fn last_event(&self, members: Members) -> VecDeque<Bytes> {
        self.message(members, "", Framing::Sse)
    }

    fn respond(&self, members: Members, hints: &str) -> Response {
        let message = self.message(members, hints, self.framing);
        match self.framing {
            Framing::Json => json(Body::Sized(message)),
            Framing::Sse => events(Body::Chunked(message)),
        }
    }

    fn message(&self, Members(members): Members, hints: &str, framing: Framing) -> VecDeque<Bytes> {
        let (open, close) = match framing {
            Framing::Json => ("", ""),
            Framing::Sse => (EVENT_OPEN, EVENT_CLOSE),
        };
        let head = [
            open,
            r#"{"jsonrpc":"2.0","id":"#,
            &self.id,
            r#","result":{"#,
        ];
        let tail = match self.modern {
            true => [hints, MODERN_MEMBERS, "}}", close],
            false => ["", "", "}}", close],
        };

        // A small message leaves in one piece, as a real server's would; a large one is not copied.
        if members.len() > 16 * KIB {
            return [head.concat().into(), members, tail.concat().into()].into();
        }
        let (head, tail) = (head.map(str::as_bytes), tail.map(str::as_bytes));
        [[&head[..], &[&members], &tail].concat().concat().into()].into()
    }
}

/// A JSON-RPC error, and the HTTP status that goes with it.
pub(super) struct Error {
    status: StatusCode,
    code: i32,
    message: String,
    data: Option<Value>,
}

impl Error {
    pub(super) fn new(status: StatusCode, code: i32, message: impl ToString) -> Self {
        Self {
            status,
            code,
            message: message.to_string(),
            data: None,
        }
    }

    pub(super) fn bad_request(code: i32, message: impl ToString) -> Self {
        Self::new(StatusCode::BAD_REQUEST, code, message)
    }

    pub(super) fn invalid_params(message: impl ToString) -> Self {
        Self::new(StatusCode::OK, code::INVALID_PARAMS, message)
    }

    pub(super) fn with_data(mut self, data: Value) -> Self {
        self.data = Some(data);
        self
    }

    pub(super) fn respond(self, id: &str) -> Response {
        let mut error = json!({"code": self.code, "message": self.message});
        if let Some(data) = self.data {
            error["data"] = data;
        }
        let message = format!(r#"{{"jsonrpc":"2.0","id":{id},"error":{error}}}"#);
        let mut response = json(Body::whole(message));
        *response.status_mut() = self.status;
        response
    }
}

pub(super) mod code {
    pub const PARSE_ERROR: i32 = -32700;
    pub const INVALID_REQUEST: i32 = -32600;
    pub const METHOD_NOT_FOUND: i32 = -32601;
    pub const INVALID_PARAMS: i32 = -32602;
    pub const LEGACY_RESOURCE_NOT_FOUND: i32 = -32002;
    pub const HEADER_MISMATCH: i32 = -32020;
    pub const UNSUPPORTED_VERSION: i32 = -32022;
}

pub(super) fn status(status: StatusCode) -> Response {
    let mut response = Response::new(Body::empty());
    *response.status_mut() = status;
    response
}

pub(super) fn json(body: Body) -> Response {
    let mut response = Response::new(body);
    let headers = response.headers_mut();
    headers.insert(CONTENT_TYPE, HeaderValue::from_static(mcp::JSON));
    response
}

pub(super) fn events(body: Body) -> Response {
    let mut response = Response::new(body);
    let headers = response.headers_mut();
    headers.insert(CONTENT_TYPE, HeaderValue::from_static(mcp::EVENT_STREAM));
    headers.insert(CACHE_CONTROL, HeaderValue::from_static("no-cache"));
    headers.insert("x-accel-buffering", HeaderValue::from_static("no"));
    response
}

/// A progress notification, framed as an event. `token` is JSON.
pub(super) fn progress(token: &str, progress: u64, total: Option<u32>) -> String {
    let total = total.map_or_else(String::new, |total| format!(r#","total":{total}"#));
    let params = format!(r#"{{"progressToken":{token},"progress":{progress}{total}}}"#);
    let method = "notifications/progress";
    format!(r#"{EVENT_OPEN}{{"jsonrpc":"2.0","method":"{method}","params":{params}}}{EVENT_CLOSE}"#)
}

const EVENT_OPEN: &str = "event: message\ndata: ";
const EVENT_CLOSE: &str = "\n\n";
const MODERN_MEMBERS: &str = concat!(
    r#","resultType":"complete","#,
    r#""_meta":{"io.modelcontextprotocol/serverInfo":{"name":"weir-mock","version":"1"}}"#,
);
