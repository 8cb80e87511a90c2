//! The protocol's vocabulary.

use base64::prelude::{BASE64_STANDARD, Engine};
use serde_json::{Value, json};

#[derive(Clone, Copy, Debug, Eq, PartialEq)]
pub enum Era {
    Modern,
    Legacy,
}

/// Spells `value` as a mirror header must.
pub fn mirrored(value: &str) -> String {
    let plain = value.chars().all(|c| matches!(c, ' '..='~')) && value.trim() == value;
    if plain && !value.starts_with("=?base64?") {
        return value.to_owned();
    }
    format!("=?base64?{}?=", BASE64_STANDARD.encode(value))
}

pub fn notification(method: &str, params: Value) -> Value {
    json!({"jsonrpc": "2.0", "method": method, "params": params})
}

pub fn request(id: impl Into<Value>, method: &str, params: Value) -> Value {
    json!({"jsonrpc": "2.0", "id": id.into(), "method": method, "params": params})
}

pub fn response(id: &Value, result: Value) -> Value {
    json!({"jsonrpc": "2.0", "id": id, "result": result})
}

/// A result in which a tool says `text`.
pub fn saying(text: &str) -> Value {
    json!({"content": [{"type": "text", "text": text}]})
}

/// A report as the client of [`call_reporting`](super::Client::call_reporting) sees it.
pub fn progress(step: u32) -> Value {
    progress_of(&PROGRESS_TOKEN.into(), step)
}

pub fn progress_of(token: &Value, step: u32) -> Value {
    notification(
        "notifications/progress",
        json!({"progressToken": token, "progress": step}),
    )
}

/// The parameters of `completion/complete` for a prompt.
pub fn prompt_completion(name: &str) -> Value {
    completion(json!({"type": "ref/prompt", "name": name}))
}

/// The parameters of `completion/complete` for a resource template.
pub fn template_completion(uri: &str) -> Value {
    completion(json!({"type": "ref/resource", "uri": uri}))
}

fn completion(reference: Value) -> Value {
    json!({"ref": reference, "argument": {"name": "name", "value": "A"}})
}

pub const ERAS: [Era; 2] = [Era::Modern, Era::Legacy];
/// The client's era, then the upstream's.
pub const PAIRINGS: [(Era, Era); 4] = [
    (Era::Modern, Era::Modern),
    (Era::Modern, Era::Legacy),
    (Era::Legacy, Era::Modern),
    (Era::Legacy, Era::Legacy),
];

pub const MODERN: &str = "2026-07-28";
/// Newest first.
pub const LEGACY: [&str; 3] = ["2025-11-25", "2025-06-18", "2025-03-26"];

pub const SESSION: &str = "mcp-session-id";
pub const VERSION: &str = "mcp-protocol-version";
pub const JSON: &str = "application/json";
pub const EVENT_STREAM: &str = "text/event-stream";

pub const META_VERSION: &str = "io.modelcontextprotocol/protocolVersion";
pub const META_CAPABILITIES: &str = "io.modelcontextprotocol/clientCapabilities";
pub const META_LEVEL: &str = "io.modelcontextprotocol/logLevel";
pub const META_SUBSCRIPTION: &str = "io.modelcontextprotocol/subscriptionId";
pub const TASKS: &str = "io.modelcontextprotocol/tasks";
pub const APPS: &str = "io.modelcontextprotocol/ui";
pub const CANCELLED: &str = "notifications/cancelled";
pub const META_SERVER: &str = "io.modelcontextprotocol/serverInfo";

pub(super) const PROGRESS_TOKEN: &str = "token";

pub const PARSE_ERROR: i64 = -32700;
pub const INVALID_REQUEST: i64 = -32600;
pub const METHOD_NOT_FOUND: i64 = -32601;
pub const INVALID_PARAMS: i64 = -32602;
pub const RESOURCE_NOT_FOUND: i64 = -32002;
pub const HEADER_MISMATCH: i64 = -32020;
pub const UNSUPPORTED_VERSION: i64 = -32022;
pub const MISSING_CAPABILITY: i64 = -32021;
