//! Content blocks that a client's revision does not have.

use serde_json::json;

use super::json::{self, Edits};
use super::revision::Revision;

/// Whether a block whose `type` is this JSON text came after `revision`.
pub fn is_too_new(block_type: &str, revision: Revision) -> bool {
    match block_type {
        r#""audio""# => revision < Revision::V2025_03_26,
        r#""resource_link""# => revision < Revision::V2025_06_18,
        _ => false,
    }
}

/// Puts text in the place of each such block of a response, which the client would refuse whole.
pub fn substitute(response: &str, revision: Revision) -> String {
    let elements = |key| json::elements(json::get(response, &["result", key]).unwrap_or_default());
    let of_prompt = elements("messages").into_iter();
    let of_prompt = of_prompt.filter_map(|message| json::get(message, &["content"]));

    let mut edits = Edits::new(response);
    for block in elements("content").into_iter().chain(of_prompt) {
        if json::get(block, &["type"]).is_some_and(|kind| is_too_new(kind, revision)) {
            let text = match json::text(block, &["uri"]) {
                Some(uri) => format!("[A link to the resource {uri}]"),
                None => format!("[Audio, which MCP {} cannot carry]", revision.as_str()),
            };
            edits.replace(block, json!({ "type": "text", "text": text }).to_string());
        }
    }
    edits.to_text()
}
