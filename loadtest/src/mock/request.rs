//! Reads a request, and holds it to the rules of its era.

use base64::prelude::{BASE64_STANDARD, Engine};
use http::{HeaderMap, HeaderName};
use serde::Deserialize;
use serde::de::IgnoredAny;
use serde_json::json;
use serde_json::value::RawValue;

use super::Era;
use super::reply::{Error, code};
use crate::mcp;

#[derive(Deserialize)]
pub(super) struct Request<'a> {
    jsonrpc: &'a str,
    /// Absent from notifications.
    #[serde(borrow)]
    pub(super) id: Option<&'a RawValue>,
    pub(super) method: String,
    #[serde(borrow, default)]
    pub(super) params: Params<'a>,
}

impl<'a> Request<'a> {
    pub(super) fn parse(body: &'a [u8]) -> Result<Self, Error> {
        match serde_json::from_slice::<Self>(body) {
            Ok(request) if request.jsonrpc == "2.0" => Ok(request),
            Ok(_) => Err(Error::bad_request(
                code::INVALID_REQUEST,
                "not JSON-RPC 2.0",
            )),
            Err(error) if error.is_data() => Err(Error::bad_request(code::INVALID_REQUEST, error)),
            Err(error) => Err(Error::bad_request(code::PARSE_ERROR, error)),
        }
    }

    /// Whether a server of `era` takes this for a modern request.
    pub(super) fn is_modern(&self, headers: &HeaderMap, era: Era) -> bool {
        let announced = headers.get(mcp::VERSION).is_some_and(|v| v == mcp::MODERN);
        era != Era::Legacy && (announced || self.params.meta.version.is_some())
    }

    pub(super) fn check_modern(&self, headers: &HeaderMap) -> Result<(), Error> {
        if self.id.is_none() {
            return Ok(());
        }
        let meta = &self.params.meta;
        let (Some(version), Some(_)) = (&meta.version, meta.capabilities) else {
            let message = "_meta must hold the protocol version and the client's capabilities";
            return Err(Error::bad_request(code::INVALID_PARAMS, message));
        };

        check_mirror(headers, mcp::VERSION, version)?;
        check_mirror(headers, mcp::METHOD, &self.method)?;
        let name = match self.method.as_str() {
            "tools/call" | "prompts/get" => self.params.name.as_deref(),
            "resources/read" => self.params.uri.as_deref(),
            _ => None,
        };
        if let Some(name) = name {
            check_mirror(headers, mcp::NAME, name)?;
        }

        match version == mcp::MODERN {
            true => Ok(()),
            false => Err(unsupported(Some(version))),
        }
    }

    pub(super) fn check_legacy(&self, headers: &HeaderMap, era: Era) -> Result<(), Error> {
        if era == Era::Modern {
            return Err(unsupported(self.params.protocol_version.as_deref()));
        }
        match headers.get(mcp::VERSION) {
            // Not the modern code for this, or the client would take us for a modern server.
            Some(version) if !mcp::LEGACY.iter().any(|known| version == known) => Err(
                Error::bad_request(code::INVALID_REQUEST, "unsupported protocol version"),
            ),
            _ => Ok(()),
        }
    }
}

/// The parameters of every method that the mock knows.
#[derive(Default, Deserialize)]
#[serde(rename_all = "camelCase")]
pub(super) struct Params<'a> {
    pub(super) name: Option<String>,
    pub(super) uri: Option<String>,
    pub(super) cursor: Option<String>,
    pub(super) protocol_version: Option<String>,
    /// What `completion/complete` is asked about.
    pub(super) argument: Option<Argument>,
    #[serde(borrow)]
    arguments: Option<&'a RawValue>,
    #[serde(borrow, default, rename = "_meta")]
    pub(super) meta: Meta<'a>,
}

impl<'a> Params<'a> {
    pub(super) fn raw_arguments(&self) -> &'a str {
        self.arguments.map_or("{}", RawValue::get)
    }

    pub(super) fn arguments<T: Deserialize<'a>>(&self) -> Result<T, Error> {
        serde_json::from_str(self.raw_arguments()).map_err(Error::invalid_params)
    }
}

#[derive(Deserialize)]
pub(super) struct Argument {
    pub(super) value: String,
}

#[derive(Default, Deserialize)]
pub(super) struct Meta<'a> {
    #[serde(rename = "io.modelcontextprotocol/protocolVersion")]
    version: Option<String>,
    #[serde(rename = "io.modelcontextprotocol/clientCapabilities")]
    capabilities: Option<IgnoredAny>,
    #[serde(borrow, rename = "progressToken")]
    pub(super) progress_token: Option<&'a RawValue>,
}

/// The header must appear once, and say what the body says.
fn check_mirror(headers: &HeaderMap, name: HeaderName, expected: &str) -> Result<(), Error> {
    let mut values = headers.get_all(&name).iter();
    let agrees = match (values.next().map(|value| value.to_str()), values.next()) {
        (Some(Ok(value)), None) => {
            match value
                .strip_prefix("=?base64?")
                .and_then(|rest| rest.strip_suffix("?="))
            {
                Some(encoded) => BASE64_STANDARD
                    .decode(encoded)
                    .is_ok_and(|v| v == expected.as_bytes()),
                None => value == expected,
            }
        }
        _ => false,
    };
    if agrees {
        return Ok(());
    }
    let message = format!("the {name} header must mirror {expected:?}");
    Err(Error::bad_request(code::HEADER_MISMATCH, message))
}

fn unsupported(requested: Option<&str>) -> Error {
    let requested = requested.unwrap_or(mcp::LEGACY[0]);
    Error::bad_request(code::UNSUPPORTED_VERSION, "unsupported protocol version")
        .with_data(json!({"supported": [mcp::MODERN], "requested": requested}))
}
