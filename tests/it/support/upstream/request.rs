//! What the mock received.

use http::request::Parts;
use serde::Deserialize;
use serde_json::Value;
use serde_json::value::RawValue;

#[derive(Debug)]
pub struct Request {
    pub head: Parts,
    pub body: String,
    /// Which connection it came by, counting from 1.
    pub connection: usize,
    pub(super) envelope: Envelope,
}

impl Request {
    pub(super) fn new(head: Parts, body: &[u8], connection: usize) -> Self {
        let body = String::from_utf8(body.into()).unwrap();
        let envelope = match body.is_empty() {
            true => Envelope::default(),
            false => serde_json::from_str(&body).expect("weir sent a malformed message"),
        };
        Self {
            head,
            body,
            connection,
            envelope,
        }
    }

    /// The JSON-RPC method or, failing that, the HTTP method.
    pub fn method(&self) -> &str {
        let method = self.envelope.method.as_deref();
        method.unwrap_or(self.head.method.as_str())
    }

    pub fn header(&self, name: &str) -> Option<&str> {
        let value = self.head.headers.get(name);
        value.map(|value| value.to_str().unwrap())
    }

    /// The id, as it was spelled.
    pub fn id(&self) -> &str {
        self.envelope.id.as_deref().map_or("null", RawValue::get)
    }

    /// The arguments, as they were spelled.
    pub fn arguments(&self) -> &str {
        let arguments = self.envelope.params.arguments.as_deref();
        arguments.map_or("{}", RawValue::get)
    }

    pub fn json(&self) -> Value {
        serde_json::from_str(&self.body).unwrap()
    }

    pub fn params(&self) -> Value {
        self.json()["params"].take()
    }

    /// The name or the URI that the request is about.
    pub(super) fn item(&self) -> Option<&str> {
        let params = &self.envelope.params;
        [&params.name, &params.uri, &params.task_id]
            .into_iter()
            .find_map(Option::as_deref)
    }
}

/// Leaves the arguments unparsed: a `Value` cannot hold all valid JSON.
#[derive(Debug, Default, Deserialize)]
#[serde(default)]
pub(super) struct Envelope {
    pub(super) id: Option<Box<RawValue>>,
    pub(super) method: Option<String>,
    pub(super) params: Params,
}

#[derive(Debug, Default, Deserialize)]
#[serde(default)]
pub(super) struct Params {
    name: Option<String>,
    uri: Option<String>,
    #[serde(rename = "taskId")]
    task_id: Option<String>,
    arguments: Option<Box<RawValue>>,
    pub(super) cursor: Option<String>,
    #[serde(rename = "_meta")]
    pub(super) meta: Value,
}
