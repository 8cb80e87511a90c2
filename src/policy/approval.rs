//! Calls that wait for a person.
//!
//! A row's key is the caller and a hash of all else that an approval is bound to, so a call can
//! find no approval but its own. Spending one deletes its row, which only one of any racers can do.

use std::sync::Arc;
use std::time::Duration;

use serde::{Deserialize, Serialize};
use serde_json::{Value, json};

use crate::auth;
use crate::store::{self, Entry, Expect, Table, Vault};
use crate::upstream::oauth::now;
use crate::wire::{json, tree};

/// Its members are a stored format.
#[derive(Clone, Serialize, Deserialize)]
pub struct Approval {
    pub id: String,
    pub state: State,
    pub caller: String,
    pub action: String,
    pub resource: String,
    pub rule: Option<String>,
    /// Canonical JSON text.
    pub arguments: String,
    /// In seconds since 1970, like the next.
    pub requested_at: u64,
    pub expires_at: u64,
    /// Once its call has asked for input, it is good only for the round that brings back the
    /// `requestState` with this hash.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub round: Option<String>,
}

#[derive(Clone, Copy, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum State {
    Pending,
    Approved,
    Denied,
}

/// What became of a call that needs approval.
pub enum Standing {
    Spent(Spent),
    /// Nobody has been asked before.
    Requested(Approval),
    /// It is pending or denied, or the call did not name it.
    Unspent(Approval),
    TooMany,
}

/// An approval that a call has used up.
pub struct Spent {
    vault: Arc<Vault>,
    key: String,
    pub approval: Approval,
}

impl Approval {
    /// Spends the approval that the call names, or else makes sure that one has been asked for.
    /// `self` describes the call, and has no id yet. `state` is its `requestState`, as JSON text.
    pub async fn claim(
        mut self,
        vault: &Arc<Vault>,
        caller: u128,
        named: Option<&str>,
        state: Option<&str>,
    ) -> Result<Standing, store::Error> {
        let round = round(state);
        let binding = tree::sha256(json!([self.action, self.resource, self.arguments]).to_string());
        let (prefix, key) = (
            format!("{caller:032x}/"),
            format!("{caller:032x}/{binding}"),
        );
        loop {
            let expected = match vault.get(&APPROVALS, &key).await? {
                Some(Entry {
                    version,
                    value: Some(approval),
                }) if approval.round.is_none() || approval.round == round => {
                    if approval.state != State::Approved || named != Some(&approval.id) {
                        return Ok(Standing::Unspent(approval));
                    }
                    match vault
                        .delete(&APPROVALS, &key, Expect::Version(version))
                        .await?
                    {
                        true => {
                            return Ok(Standing::Spent(Spent {
                                vault: vault.clone(),
                                key,
                                approval,
                            }));
                        }
                        false => continue,
                    }
                }
                // It cannot be read, or this call starts again what it was spent on.
                Some(other) => Expect::Version(other.version),
                None if vault.keys(&APPROVALS, &prefix).await?.len() >= MAX_OPEN => {
                    return Ok(Standing::TooMany);
                }
                None => Expect::Absent,
            };
            self.id = format!("{}{:012x}", &binding[..HINT], auth::nonce()? >> 80);
            if self.store(vault, &key, expected).await? {
                return Ok(Standing::Requested(self));
            }
        }
    }

    /// For people and programs.
    pub fn to_json(&self) -> Value {
        let time = |seconds| {
            crate::telemetry::timestamp(std::time::UNIX_EPOCH + Duration::from_secs(seconds))
        };
        json!({
            "id": self.id, "state": self.state, "caller": self.caller, "action": self.action,
            "resource": self.resource, "rule": self.rule, "arguments": self.arguments,
            "arguments_sha256": tree::sha256(&self.arguments),
            "requested_at": time(self.requested_at), "expires_at": time(self.expires_at),
        })
    }

    async fn store(
        &self,
        vault: &Vault,
        key: &str,
        expected: Expect,
    ) -> Result<bool, store::Error> {
        let left = Duration::from_secs(self.expires_at.saturating_sub(now()).max(1));
        Ok(vault
            .put(&APPROVALS.lasting(left), key, expected, self)
            .await?
            .is_some())
    }
}

impl Spent {
    /// Its call has asked for input, and has given this `requestState` to come back with.
    pub fn await_round(&mut self, state: Option<&str>) {
        self.approval.round = round(state);
    }

    /// For a call that surely did not run, or is to be continued.
    pub async fn refund(self) {
        if now() < self.approval.expires_at {
            // If this fails a person is asked again, which is safe.
            let _ = self
                .approval
                .store(&self.vault, &self.key, Expect::Absent)
                .await;
        }
    }
}

fn round(state: Option<&str>) -> Option<String> {
    Some(tree::sha256(&*json::string(state?)?))
}

/// The oldest first.
pub async fn list(vault: &Vault) -> Result<Vec<Approval>, store::Error> {
    let rows = vault.list(&APPROVALS, "").await?;
    let mut all: Vec<_> = rows
        .into_iter()
        .filter_map(|(_, entry)| entry.value)
        .collect();
    all.sort_by_key(|approval| approval.requested_at);
    Ok(all)
}

/// `None` if there is no such approval any more. The decision lasts for `ttl` from now.
pub async fn decide(
    vault: &Vault,
    id: &str,
    state: State,
    ttl: Duration,
) -> Result<Option<Approval>, store::Error> {
    let hint = format!("/{}", id.get(..HINT).unwrap_or(id));
    for key in vault
        .keys(&APPROVALS, "")
        .await?
        .iter()
        .filter(|key| key.contains(&hint))
    {
        while let Some(Entry {
            version,
            value: Some(old),
        }) = vault.get(&APPROVALS, key).await?
            && old.id == id
        {
            let new = Approval {
                state,
                expires_at: now() + ttl.as_secs(),
                ..old
            };
            if new.store(vault, key, Expect::Version(version)).await? {
                return Ok(Some(new));
            }
        }
    }
    Ok(None)
}

/// Whether a tool has an argument of its own under the name that weir would use.
pub fn is_key_taken(definition: &str) -> bool {
    json::get(definition, &["inputSchema", "properties", KEY]).is_some()
}

/// A tool's definition with the argument that names an approval.
pub fn add_key(definition: &str) -> String {
    const PROPERTY: &str =
        r#"{"type":"string","description":"Only for repeating a call that a person has approved"}"#;
    let Some(schema) =
        json::get(definition, &["inputSchema"]).filter(|_| !is_key_taken(definition))
    else {
        return definition.to_owned();
    };
    let properties = json::with(
        json::get(schema, &["properties"]).unwrap_or_default(),
        &[(KEY, Some(PROPERTY))],
    );
    json::with(
        definition,
        &[(
            "inputSchema",
            Some(&json::with(schema, &[("properties", Some(&properties))])),
        )],
    )
}

pub const KEY: &str = "approval_id";
pub const META_KEY: &str = "weir/approval_id";
pub const MAX_ARGUMENTS: usize = 256 * 1024;
const APPROVALS: Table<Approval> = Table::new("approvals", None);
/// For each caller.
const MAX_OPEN: usize = 256;
/// An id starts with this much of its key, so that its row can be found without opening others.
const HINT: usize = 8;
