//! `weir_run`: takes a script's calls through the gateway, and its outcome to the client.

use std::pin::pin;
use std::sync::Arc;

use futures_util::StreamExt;
use futures_util::stream::FuturesUnordered;
use parking_lot::Mutex;
use serde_json::{Value, json};
use tokio::sync::Semaphore;
use tokio::time::{Instant, timeout};

use super::Said;
use crate::config::Scripts;
use crate::gateway::Request;
use crate::gateway::client::{Client, Interrupt};
use crate::gateway::downstream::Downstream;
use crate::gateway::pipe::{Origin, Pass};
use crate::limits::budget::Hold;
use crate::script::{self, Ending, Script};
use crate::wire::json;

pub struct Runner {
    limits: Scripts,
    places: Arc<Semaphore>,
}

impl Runner {
    pub fn new(limits: Scripts, old: Option<&Self>) -> Self {
        let kept = old.filter(|old| old.limits.concurrent == limits.concurrent);
        Self {
            limits,
            places: kept.map_or_else(
                || Arc::new(Semaphore::new(limits.concurrent as usize)),
                |old| old.places.clone(),
            ),
        }
    }

    pub async fn answer<D: Downstream>(
        &self,
        request: &Request<'_>,
        arguments: &str,
        client: &mut Client<'_, D>,
    ) -> Result<Said, Interrupt> {
        let Some(code) = json::text(arguments, &["code"]).filter(|code| code.len() <= MAX_CODE)
        else {
            return Ok(Said::error("Give `code`, as text of 1 MiB at most"));
        };
        let place = pin!(timeout(
            request.snapshot.budget_wait,
            self.places.clone().acquire_owned()
        ));
        let Ok(Ok(place)) = client.wait(place).await? else {
            return Ok(Said::error(
                "weir runs as many scripts as it may. This one did not start; try again in a moment",
            ));
        };
        let Ok(mut script) = Script::start(code.into_owned(), self.limits, place) else {
            return Ok(Said::error(
                "weir could not start a thread for the script; try again later",
            ));
        };
        let (ledger, deadline) = (Ledger::default(), Instant::now() + self.limits.timeout);
        let ending = match client
            .watch(
                deadline,
                Box::pin(self.drive(request, &mut script, &ledger)),
            )
            .await
        {
            Err(Interrupt::Deadline) => Err(format!(
                "The script ran for longer than {}",
                humantime::format_duration(self.limits.timeout)
            )),
            ending => ending?,
        };
        Ok(report(ending, script.console(), ledger.calls.into_inner()))
    }

    async fn drive(&self, request: &Request<'_>, script: &mut Script, ledger: &Ledger) -> Ending {
        let answers = script.answers.clone();
        let pass = Pass::new(
            request.snapshot,
            request.entry,
            &request.peer,
            Origin::Stdio,
        );
        let perform = async |call: script::Call| {
            let index = ledger.note(&call.name);
            let answer = request
                .gateway
                .call_under(pass.clone(), &call.name, &call.arguments, true)
                .await;
            ledger.calls.lock()[index]["outcome"] = answer.outcome().into();
            let response = match self.charge(request, ledger, answer.message.len()).await {
                true => answer.message.clone(),
                false => json!({ "error": { "message": NO_ROOM, "data": { "kind": "response_budget_exhausted" } } }).to_string(),
            };
            let _ = answers.send((call.id, response)).await;
        };
        let mut running = FuturesUnordered::new();
        loop {
            tokio::select! {
                biased;
                Some(()) = running.next() => {}
                Some(call) = script.calls.recv(), if running.len() < MAX_PARALLEL => running.push(perform(call)),
                ending = &mut script.ending => return ending.unwrap_or(Err("The script's engine failed".into())),
            }
        }
    }

    /// weir cannot tell which results a script still holds, so it counts all, up to its memory.
    async fn charge(&self, request: &Request<'_>, ledger: &Ledger, size: usize) -> bool {
        let held: usize = ledger.holds.lock().iter().map(Hold::bytes).sum();
        let more = size.min(self.limits.memory.saturating_sub(held));
        let granted = timeout(
            request.snapshot.budget_wait,
            request.snapshot.catalog.script_share().reserve(more),
        )
        .await;
        granted.map(|hold| ledger.holds.lock().push(hold)).is_ok()
    }
}

/// What one run has done, and holds.
#[derive(Default)]
struct Ledger {
    calls: Mutex<Vec<Value>>,
    holds: Mutex<Vec<Hold>>,
}

impl Ledger {
    fn note(&self, name: &str) -> usize {
        let mut calls = self.calls.lock();
        calls.push(json!({ "name": crate::gateway::refusal::excerpt(name), "outcome": "cancelled; it may have run" }));
        calls.len() - 1
    }
}

fn report(ending: Ending, console: String, calls: Vec<Value>) -> Said {
    let mut text = match &ending {
        Ok(value) => json::string(value).map_or(value.clone(), Into::into),
        Err(error) => error.clone(),
    };
    if !console.is_empty() {
        text += &format!("\n\nConsole:\n{}", console.trim_end());
    }
    if ending.is_err() && !calls.is_empty() {
        let line = |call: &Value| {
            format!(
                "\n{}: {}",
                call["name"].as_str().unwrap_or_default(),
                call["outcome"].as_str().unwrap_or_default()
            )
        };
        text += &format!(
            "\n\nCalls made:{}",
            calls.iter().map(line).collect::<String>()
        );
    }
    let (error, rest) = (
        ending.as_ref().err().map(|error| json::quote(error)),
        json!({ "console": console, "calls": calls }).to_string(),
    );
    let structured = json::with(
        &rest,
        &[
            ("value", ending.as_deref().ok()),
            ("error", error.as_deref()),
        ],
    );
    Said {
        text,
        structured: Some(structured),
        is_error: ending.is_err(),
    }
}

const MAX_CODE: usize = 1024 * 1024;
/// Of one script. The others wait their turn.
const MAX_PARALLEL: usize = 16;
const NO_ROOM: &str = "The call ran, but weir's response budget has no room for its result";
