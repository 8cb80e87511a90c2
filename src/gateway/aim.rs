//! What a request is about, and which upstream has it.

use http::StatusCode;
use serde_json::json;

use super::account::Outcome;
use super::refusal::{Refusal, excerpt};
use super::{Request, login, task};
use crate::catalog::{Miss, Target};
use crate::wire::capabilities::Capabilities;
use crate::wire::json;
use crate::wire::method::{Kind, Method};
use crate::wire::reply::code;
use crate::wire::revision::Era;

pub struct Aim<'a> {
    pub target: Target<'a>,
    /// The JSON text of the name, URI or task id in the request, if it has one.
    pub subject: Option<&'a str>,
    /// Where the task that it names is running.
    pub home: Option<task::Home>,
    /// The tool that began that task.
    pub tool: Option<Box<str>>,
}

#[inline]
pub async fn find<'a>(request: &Request<'a>) -> Result<Aim<'a>, Refusal> {
    let envelope = request.envelope;
    let (kind, subject) = match request.method {
        Method::CallTool => (Kind::Tool, envelope.name),
        Method::GetPrompt => (Kind::Prompt, envelope.name),
        Method::ReadResource => (Kind::Resource, envelope.uri),
        Method::Complete => referent(request)?,
        Method::Task(_) => return task::find(request),
        _ => return Box::pin(whole_upstream(request)).await,
    };
    Ok(Aim {
        target: route(request, kind, subject).await?,
        subject,
        home: None,
        tool: None,
    })
}

/// `subject` is the JSON text of a name or URI.
#[inline]
pub async fn route<'a>(
    request: &Request<'_>,
    kind: Kind,
    subject: Option<&'a str>,
) -> Result<Target<'a>, Refusal> {
    let name = (subject.and_then(json::string))
        .filter(|name| name.len() <= MAX_NAME)
        .ok_or_else(|| missing_subject(kind))?;
    let viewer = request.peer.viewer();
    match request.peer.catalog.route(kind, &name, viewer).await {
        Ok(target) if target.entry().is_none() && viewer.capabilities != Capabilities::NONE => {
            Ok(target.relisted(kind, viewer.capabilities))
        }
        Ok(target) => Ok(target),
        Err(miss) => Err(refuse(request, miss, kind, &name)),
    }
}

pub fn referent<'a>(request: &Request<'a>) -> Result<(Kind, Option<&'a str>), Refusal> {
    let [kind, name, uri] = request.envelope.referent()?;
    match kind.and_then(json::string).as_deref() {
        Some("ref/prompt") => Ok((Kind::Prompt, name)),
        Some("ref/resource") => Ok((Kind::Template, uri)),
        _ => Err(Refusal::bad_params(
            "params.ref must be a ref/prompt or a ref/resource",
        )),
    }
}

/// For a request that names nothing which weir could route or filter by.
async fn whole_upstream<'a>(request: &Request<'a>) -> Result<Aim<'a>, Refusal> {
    let (peer, name) = (
        &request.peer,
        request.envelope.method.and_then(json::string),
    );
    let name = name.unwrap_or_default();
    let source = match request.method {
        Method::ListTasks => peer
            .only
            .filter(|source| task::may_list(source) && peer.catalog.policy().is_none()),
        _ => peer.open_upstream(),
    };
    let source = source.ok_or_else(|| Refusal::unknown_method(&name, peer.era))?;
    source.discovered(tokio::time::Instant::now).await;
    if !source.is_listed() {
        return Err(login::explain(request, &source.outage(), source, &name));
    }
    Ok(Aim {
        target: Target::unlisted(source.clone(), name),
        subject: None,
        home: None,
        tool: None,
    })
}

fn missing_subject(kind: Kind) -> Refusal {
    Refusal::bad_params(match kind.is_uri() {
        true => "The request needs a uri, as a string of 16 KiB at most",
        false => "The request needs a name, as a string of 16 KiB at most",
    })
}

#[cold]
fn refuse(request: &Request<'_>, miss: Miss, kind: Kind, name: &str) -> Refusal {
    let name = excerpt(name);
    match miss {
        Miss::Down(source) => login::explain(request, &source.outage(), &source, name),
        Miss::Unknown if kind == Kind::Tool => {
            login::confirm(request, name).unwrap_or_else(|| unknown(request, kind, name))
        }
        Miss::Unknown => unknown(request, kind, name),
    }
}

#[cold]
pub fn unknown(request: &Request<'_>, kind: Kind, name: &str) -> Refusal {
    let name = excerpt(name);
    let refusal = match kind {
        Kind::Tool => Refusal::bad_params(format!("Unknown tool: {name}")),
        Kind::Prompt => Refusal::bad_params(format!("Unknown prompt: {name}")),
        Kind::Resource | Kind::Template => {
            let code = match (request.peer.era, kind) {
                (Era::Legacy, Kind::Resource) => code::RESOURCE_NOT_FOUND,
                _ => code::INVALID_PARAMS,
            };
            Refusal::new(StatusCode::OK, code, "Resource not found")
                .with_data(json!({ "uri": name }))
        }
    };
    refusal.with_outcome(Outcome::NOT_FOUND)
}

/// A URI may be matched against every template and pattern.
const MAX_NAME: usize = 16 * 1024;
