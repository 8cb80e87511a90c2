//! Task ids. The one that a client sees is sealed to its caller, and says where the task runs.

use std::sync::Arc;

use super::Request;
use super::aim::Aim;
use super::refusal::Refusal;
use crate::auth::{Purpose, Sealer};
use crate::catalog::{Source, Target};
use crate::config::Isolation;
use crate::wire::capabilities::Capabilities;
use crate::wire::envelope::RELATED_TASK_KEY;
use crate::wire::json::{self, Edits};
use crate::wire::method::{Kind, Method};
use crate::wire::revision::Era;
use crate::wire::splice::MapId;

/// Only the replica, and the session, that started a task are sure to know it.
#[derive(Clone, Copy)]
pub struct Home {
    pub replica: u32,
    pub declared: Capabilities,
}

/// Whether the answer may speak of a task.
#[inline]
pub fn is_involved(request: &Request<'_>) -> bool {
    request.envelope.task.is_some()
        || request.peer.capabilities.has_any(Capabilities::TASKS)
        || matches!(request.method, Method::Task(_) | Method::ListTasks)
}

/// Whether callers have sessions of their own there, in which to list only their own tasks.
pub fn may_list(source: &Source) -> bool {
    source.config.link.isolation != Isolation::Shared
}

/// Turns the upstream's ids into the client's.
pub fn seal(request: &Request<'_>, aim: &Aim<'_>, home: Home) -> Box<MapId> {
    let (sealer, caller) = (request.snapshot.sealer.clone(), request.peer.caller.clone());
    let tool = aim
        .tool
        .as_deref()
        .unwrap_or(if request.method == Method::CallTool {
            aim.target.original()
        } else {
            ""
        });
    let place = format!(
        "{}\n{}\n{}\n{}",
        aim.target.source.name(),
        home.replica,
        home.declared.0,
        json::quote(tool)
    );
    Box::new(move |id| {
        let id = json::string(id).unwrap_or_default();
        sealer.wrap(Purpose::Task, caller.id, &[&place, &id])
    })
}

#[cold]
pub fn find<'a>(request: &Request<'a>) -> Result<Aim<'a>, Refusal> {
    let (peer, subject) = (&request.peer, request.envelope.task_id);
    if peer.era == Era::Modern && !peer.capabilities.has_any(Capabilities::TASKS) {
        return Err(Refusal::missing_capability(Capabilities::TASKS.to_json()));
    }
    let found = || {
        let [upstream, replica, declared, tool, id] =
            (request.snapshot.sealer).unwrap(Purpose::Task, peer.caller.id, subject?)?;
        let source = (request.peer.catalog.source(&upstream))
            .filter(|source| peer.only.is_none_or(|only| Arc::ptr_eq(only, source)))
            .filter(|_| peer.caller.allow.permits_some(&upstream))?;
        // One from a list does not say, and rules need to know.
        let tool = json::string(&tool).filter(|tool| match tool.is_empty() {
            true => peer.catalog.policy().is_none(),
            false => source.permits(Kind::Tool, tool, peer.caller),
        })?;
        Some(Aim {
            target: Target::unlisted(source.clone(), id.into()),
            subject,
            tool: Some(tool.into()),
            home: Some(Home {
                replica: replica.parse().ok()?,
                declared: source.declares(Capabilities(declared.parse().ok()?)),
            }),
        })
    };
    found().ok_or_else(|| Refusal::bad_params("Task not found"))
}

/// Gives a client's answer to a task's question the id that the upstream knows.
pub fn unseal_result(sealer: &Sealer, caller: u128, result: &str) -> String {
    let mut edits = Edits::new(result);
    if let Some(sealed) = json::get(result, &["_meta", RELATED_TASK_KEY, "taskId"])
        && let Some([_, _, _, _, id]) = sealer.unwrap(Purpose::Task, caller, sealed)
    {
        edits.replace(sealed, json::quote(&id));
    }
    edits.to_text()
}
