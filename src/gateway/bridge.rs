//! Turns a client's request into the one that its upstream expects, and says how to turn the
//! answer back. Every byte that needs no change is kept.

use compact_str::CompactString;

use super::Request;
use crate::catalog::Target;
use crate::upstream::mint_id;
use crate::wire::envelope::{CAPABILITIES_KEY, CLIENT_INFO_KEY, LOG_LEVEL_KEY, VERSION_KEY};
use crate::wire::json::{self, Edits};
use crate::wire::method::Method;
use crate::wire::mirror::{Param, ParamHeaders};
use crate::wire::reply::OWN_META;
use crate::wire::revision::Era;
use crate::wire::rope::Rope;
use crate::wire::splice::{Bridge, Rules};

/// The edits for the answer of an upstream that speaks `era`.
pub fn rules(request: &Request<'_>, target: &Target<'_>, era: Era) -> Rules {
    let is_merged = request.peer.only.is_none();
    let is_read = request.method == Method::ReadResource;
    // Clients share a legacy session, in which ids and tokens must not repeat.
    let is_shared = era == Era::Legacy;
    Rules {
        sent_id: match is_shared || !survives_any_parser(request.id) {
            true => mint_id(),
            false => request.id.into(),
        },
        client_id: request.id.into(),
        progress_token: request
            .envelope
            .progress_token
            .filter(|_| is_shared)
            .map(CompactString::from),
        namespace: target
            .source
            .namespace
            .as_ref()
            .filter(|_| is_merged)
            .cloned(),
        replace_server_info: is_merged,
        private: is_read && !request.snapshot.callers.are_alike(),
        bridge: match (request.peer.era, era) {
            (Era::Modern, Era::Legacy) => Bridge::ToModern { cacheable: is_read },
            (Era::Legacy, Era::Modern) => Bridge::ToLegacy {
                wrap: target.entry().is_some_and(|entry| entry.wraps_output),
            },
            _ => Bridge::None,
        },
    }
}

/// The body for the upstream. `subject` is the JSON text of the name or URI in the request.
pub fn body<'a>(
    request: &Request<'a>,
    subject: &'a str,
    target: &'a Target<'_>,
    era: Era,
    rules: &'a Rules,
) -> Rope {
    let envelope = request.envelope;
    let mut edits = Edits::new(envelope.text);
    if rules.sent_id != request.id {
        edits.replace(request.id, rules.sent_id.as_str());
    }
    rename(&mut edits, subject, target.original());

    let token = envelope
        .progress_token
        .filter(|_| rules.progress_token.is_some());
    match (request.peer.era, era, envelope.meta) {
        (Era::Modern, Era::Modern, _) => {
            let declared = envelope.capabilities.unwrap_or_default();
            if let Some(routable) = routable_capabilities(declared, target.source.config.sampling) {
                edits.replace(declared, routable);
            }
        }
        (Era::Legacy, Era::Legacy, _) => token
            .into_iter()
            .for_each(|token| edits.replace(token, rules.sent_id.as_str())),
        (Era::Modern, Era::Legacy, meta) => {
            let meta = meta.unwrap_or_default();
            edits.replace(
                meta,
                without_modern_keys(meta, token.map(|_| rules.sent_id.as_str())),
            );
        }
        (Era::Legacy, Era::Modern, Some(meta)) => {
            let kept = without_modern_keys(meta, None);
            let comma = if kept == "{}" { "" } else { "," };
            edits.replace(meta, ["{", OWN_META, comma, &kept[1..]].concat());
        }
        (Era::Legacy, Era::Modern, None) => {
            // It has a member already: the one that routed the request.
            let params = envelope.params.unwrap_or_default();
            edits.replace(&params[1..1], [r#""_meta":{"#, OWN_META, "},"].concat());
        }
    }
    edits.to_rope(request.body)
}

/// The `Mcp-Param-*` headers for a modern upstream.
pub fn param_headers(request: &Request<'_>, target: &Target<'_>) -> ParamHeaders {
    match (request.peer.era, target.entry()) {
        (Era::Modern, _) => request.head.params(),
        (Era::Legacy, Some(entry)) => Param::headers(&entry.params, request.envelope.arguments),
        (Era::Legacy, None) => Vec::new(),
    }
}

fn rename<'a>(edits: &mut Edits<'a>, subject: &'a str, original: &'a str) {
    let spelled = &subject[1..subject.len() - 1];
    match spelled.strip_suffix(original) {
        Some(prefix) if !spelled.as_bytes().contains(&b'\\') => edits.replace(prefix, ""),
        _ if json::string(subject).as_deref() == Some(original) => {}
        _ => edits.replace(subject, json::quote(original)),
    }
}

/// Whether any server will give the id back as it was sent.
fn survives_any_parser(id: &str) -> bool {
    match id.strip_prefix('"').and_then(|id| id.strip_suffix('"')) {
        Some(text) => text
            .bytes()
            .all(|byte| byte.is_ascii_alphanumeric() || b"-_.:".contains(&byte)),
        None => id.len() <= 15 && id != "-0",
    }
}

fn without_modern_keys(meta: &str, progress_token: Option<&str>) -> String {
    json::rebuild(meta, |key, value| match key {
        VERSION_KEY | CAPABILITIES_KEY | CLIENT_INFO_KEY | LOG_LEVEL_KEY => None,
        "progressToken" => {
            Some(progress_token.map_or(value.into(), |token| token.to_owned().into()))
        }
        _ => Some(value.into()),
    })
}

/// The client's capabilities without those that the upstream may not use, or whose follow-up
/// requests weir cannot route. `None` if there is nothing to take out.
fn routable_capabilities(declared: &str, may_sample: bool) -> Option<String> {
    if declared == "{}" {
        return None;
    }
    let mut changed = false;
    let routable = json::rebuild(declared, |key, value| match key {
        "sampling" if !may_sample => {
            changed = true;
            None
        }
        "extensions" if json::get(value, &[TASKS]).is_some() => {
            changed = true;
            Some(json::rebuild(value, |key, value| (key != TASKS).then_some(value.into())).into())
        }
        _ => Some(value.into()),
    });
    changed.then_some(routable)
}

const TASKS: &str = "io.modelcontextprotocol/tasks";
