//! What the mock offers besides tools. None of it is on the hot path.

use http::StatusCode;
use serde::Deserialize;
use serde_json::{Value, json};

use super::reply::{Error, Members, code};
use super::request::Params;
use crate::mcp;

pub(super) fn discover() -> Members {
    Members::of(&json!({"supportedVersions": [mcp::MODERN], "capabilities": capabilities()}))
}

pub(super) fn initialize(params: &Params<'_>) -> Members {
    let requested = params.protocol_version.as_deref();
    let version = requested.filter(|version| mcp::LEGACY.contains(version));
    Members::of(&json!({
        "protocolVersion": version.unwrap_or(mcp::LEGACY[0]),
        "capabilities": capabilities(),
        "serverInfo": {"name": "weir-mock", "version": "1"},
    }))
}

pub(super) fn resources() -> Members {
    Members::of(&json!({"resources": [{"uri": README, "name": "readme", "mimeType": PLAIN}]}))
}

pub(super) fn templates() -> Members {
    let template = format!("{GREETING}{{name}}");
    Members::of(&json!({
        "resourceTemplates": [{"uriTemplate": template, "name": "greeting", "mimeType": PLAIN}],
    }))
}

pub(super) fn read(params: &Params<'_>, modern: bool) -> Result<Members, Error> {
    let uri = params.uri.as_deref().unwrap_or_default();
    let text = match uri.strip_prefix(GREETING) {
        Some(name) => format!("Hello, {name}!"),
        None if uri == README => "A mock MCP server, for demos and load tests.".to_owned(),
        None => {
            let code = match modern {
                true => code::INVALID_PARAMS,
                false => code::LEGACY_RESOURCE_NOT_FOUND,
            };
            let error = Error::new(StatusCode::OK, code, "no such resource");
            return Err(error.with_data(json!({"uri": uri})));
        }
    };
    Ok(Members::of(
        &json!({"contents": [{"uri": uri, "mimeType": PLAIN, "text": text}]}),
    ))
}

pub(super) fn prompts() -> Members {
    Members::of(&json!({"prompts": [{
        "name": PROMPT,
        "description": "Asks the model to greet someone.",
        "arguments": [{"name": "name", "required": true}],
    }]}))
}

pub(super) fn prompt(params: &Params<'_>) -> Result<Members, Error> {
    #[derive(Deserialize)]
    struct Arguments {
        name: String,
    }

    if params.name.as_deref() != Some(PROMPT) {
        return Err(Error::invalid_params("no such prompt"));
    }
    let text = format!("Please greet {}.", params.arguments::<Arguments>()?.name);
    Ok(Members::of(&json!({
        "messages": [{"role": "user", "content": {"type": "text", "text": text}}],
    })))
}

/// The prompt and the template both take a person's name.
pub(super) fn complete(params: &Params<'_>) -> Result<Members, Error> {
    let Some(argument) = &params.argument else {
        return Err(Error::invalid_params("no argument to complete"));
    };
    let values: Vec<_> = ["Ada", "Alan", "Barbara", "Grace"]
        .into_iter()
        .filter(|name| name.starts_with(&argument.value))
        .collect();
    Ok(Members::of(
        &json!({"completion": {"values": values, "hasMore": false}}),
    ))
}

fn capabilities() -> Value {
    json!({"tools": {}, "resources": {}, "prompts": {}, "completions": {}})
}

const README: &str = "mock://readme";
const GREETING: &str = "mock://greeting/";
const PROMPT: &str = "greet";
const PLAIN: &str = "text/plain";
