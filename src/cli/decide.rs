//! `weir approvals` and `weir pins`. They work on the store, so weir need not be running.

use std::time::Duration;

use anyhow::{Context, Result, ensure};
use serde_json::{Value, json};

use super::output::Output;
use crate::admin::operations;
use crate::gateway::Snapshot;
use crate::policy::approval::{self, Approval, State};
use crate::policy::pins::{self, Change};

use crate::upstream::oauth::now;
use crate::wire::json;

#[derive(clap::Subcommand)]
pub enum Approvals {
    /// Show the calls that wait, with their arguments
    List {
        /// Also those that are decided, and not yet used or expired
        #[arg(long)]
        all: bool,
    },
    /// Let that call run once
    Approve { id: String },
    /// Refuse that call
    Deny { id: String },
}

#[derive(clap::Subcommand)]
pub enum Pins {
    /// Show how the tools that are withheld differ from their pins
    Diff { upstream: Option<String> },
    /// Pin tools as they are now, and list them again
    Accept {
        /// Default: all
        upstream: Option<String>,
        /// Its own name, without a prefix. Default: all of the upstream's
        tool: Option<String>,
        /// Only if the definition is still the one that `diff` showed under this hash
        #[arg(long, value_name = "HASH")]
        sha256: Option<String>,
    },
    /// Drop an upstream's pins. Its next listing is then trusted as a first one
    Forget { upstream: String },
}

pub async fn approvals(snapshot: &Snapshot, command: Approvals, out: Output) -> Result<()> {
    let (id, state) = match command {
        Approvals::Approve { id } => (id, State::Approved),
        Approvals::Deny { id } => (id, State::Denied),
        Approvals::List { all } => {
            let mut approvals = approval::list(&snapshot.catalog.context().vault).await?;
            approvals.retain(|approval| all || approval.state == State::Pending);
            out.show(
                &json!({ "approvals": Value::from_iter(approvals.iter().map(Approval::to_json)) }),
                || match &approvals[..] {
                    [] => "No call is waiting.".into(),
                    all => all.iter().map(describe).collect(),
                },
            );
            return Ok(());
        }
    };
    let approval = operations::decide(snapshot, &via(), &id, state).await?;
    let approval =
        approval.context("there is no such approval; it may have been used, or have expired")?;
    out.show(&approval.to_json(), || describe(&approval));
    Ok(())
}

fn describe(approval: &Approval) -> String {
    let Approval {
        id,
        caller,
        resource,
        arguments,
        ..
    } = approval;
    let left = humantime::format_duration(Duration::from_secs(
        approval.expires_at.saturating_sub(now()),
    ));
    let (state, rule) = (
        json!(approval.state),
        approval.rule.as_deref().unwrap_or("(default)"),
    );
    let [caller, resource] = [caller, resource].map(|text| text.escape_debug());
    format!(
        "{id}  {}, expires in {left}\n  caller     {caller}\n  resource   {resource}\n  rule       {rule}\n  arguments  {arguments}\n",
        state.as_str().unwrap_or_default()
    )
}

pub async fn pins(snapshot: &Snapshot, command: Pins, out: Output) -> Result<()> {
    if let Pins::Diff { upstream } = &command {
        // Listing finds the changes that no running weir has seen yet.
        let pinned = snapshot
            .catalog
            .sources()
            .iter()
            .filter(|source| source.config.pins && !source.config.link.is_personal());
        let meant =
            pinned.filter(|source| upstream.as_ref().is_none_or(|name| name == source.name()));
        futures_util::future::join_all(
            meant.map(|source| source.discovered(tokio::time::Instant::now)),
        )
        .await;
    }
    let vault = &snapshot.catalog.context().vault;
    let mut changes = Vec::from_iter(pins::changes(vault).await?);
    match command {
        Pins::Diff { upstream } => {
            changes.retain(|change| {
                upstream
                    .as_ref()
                    .is_none_or(|name| *name == change.upstream)
            });
            out.show(&json!({ "changes": changes }), || match &changes[..] {
                [] => "No tool differs from its pin.".into(),
                all => all.iter().map(diff).collect(),
            });
        }
        Pins::Accept {
            upstream,
            tool,
            sha256,
        } => {
            let mut upstreams = upstream.map_or_else(
                || changes.into_iter().map(|change| change.upstream).collect(),
                |name| vec![name],
            );
            upstreams.dedup();
            let mut accepted = Vec::new();
            for upstream in upstreams {
                accepted.extend(
                    operations::accept_pins(
                        snapshot,
                        &via(),
                        &upstream,
                        tool.as_deref(),
                        sha256.as_deref(),
                    )
                    .await?,
                );
            }
            out.show(&json!({ "accepted": accepted }), || match &accepted[..] {
                [] => "No tool differs from its pin.".into(),
                all => all
                    .iter()
                    .map(|change| {
                        format!(
                            "Accepted {}/{}\n",
                            change.upstream,
                            change.tool.escape_debug()
                        )
                    })
                    .collect(),
            });
        }
        Pins::Forget { upstream } => {
            ensure!(
                pins::forget(vault, &upstream).await?,
                "{upstream:?} has no pins"
            );
            snapshot.audit(
                "pins_forgotten",
                json!({ "upstream": upstream, "via": via() }),
            );
            out.show(&json!({ "forgotten": upstream }), || {
                format!("{upstream} has no pins now.")
            });
        }
    }
    Ok(())
}

/// The members that differ.
fn diff(change: &Change) -> String {
    let (old, new) = (change.pinned.as_deref().unwrap_or("{}"), &change.current);
    let state = if change.pinned.is_some() {
        "changed"
    } else {
        "new"
    };
    let mut text = format!(
        "{}/{}  {state}, sha256 {}\n",
        change.upstream,
        change.tool.escape_debug(),
        &change.sha256[..16]
    );
    for (sign, one, other) in [('-', old, &**new), ('+', new, old)] {
        let differing = json::members(one)
            .filter(|member| json::members(other).all(|theirs| theirs != *member));
        text.extend(differing.map(|(key, value)| format!("  {sign} {key}: {value}\n")));
    }
    text
}

fn via() -> String {
    format!("command line, uid {}", nix::unistd::getuid())
}
