//! The tokens of one credential for one holder, and their renewal.

use std::sync::Arc;
use std::time::Duration;

use futures_util::FutureExt;
use futures_util::future::{BoxFuture, Shared};
use parking_lot::Mutex;
use serde::{Deserialize, Serialize};
use tokio::sync::{Notify, OnceCell};
use tokio::time::{Instant, sleep};

use super::client::{Counter, Tokens};
use super::{Challenge, Terms, discovery, needs_login, now};
use crate::config::{GrantType, OAuth, Secret};
use crate::store::{Entry, Expect, Table, Vault, Version};
use crate::upstream::web::{self, Web};
use crate::wire::failure::{Failure, Kind};

pub struct Grant {
    pub config: OAuth,
    pub holder: Holder,
    /// Signalled whenever a login is missed.
    pub wanted: Notify,
    /// That of a login in this process that waits for its person.
    pub pending_url: Mutex<Option<String>>,
    pub(super) upstream: String,
    pub(super) owner: String,
    /// The URL of the upstream, unless the grant is a profile's.
    pub(super) target: Option<String>,
    pub(super) web: Web,
    pub(super) vault: Arc<Vault>,
    /// The caller's own access token, to exchange.
    subject_token: Mutex<Option<Arc<Secret>>>,
    /// Tokens that no person is needed for are not stored.
    unstored: Mutex<Option<Tokens>>,
    terms: OnceCell<Terms>,
    renewal: Mutex<Option<Renewal>>,
}

/// Whose tokens they are.
#[derive(Clone, Default, Deserialize, Serialize)]
pub struct Holder {
    /// A caller's id in hex. Empty for a grant that all callers share.
    pub id: String,
    pub name: String,
}

/// A login, under its credential's owner, a line feed, and its holder's id.
pub const GRANTS: Table<Stored> = Table::new("grants", None);

#[derive(Clone, Deserialize, Serialize)]
pub struct Stored {
    /// Tells this login from earlier ones.
    pub id: u64,
    pub holder: Holder,
    pub target: Option<String>,
    pub terms: Terms,
    /// Absent once the server has refused them.
    pub tokens: Option<Tokens>,
    /// What the upstream has asked for since, to be added at the next login.
    pub wanted_scopes: Vec<String>,
}

struct Renewal {
    outcome: Shared<BoxFuture<'static, (Result<String, Failure>, Instant)>>,
    follows_rejection: bool,
}

impl Grant {
    pub fn new(
        (upstream, owner, target): (&str, &str, Option<String>),
        config: OAuth,
        holder: Holder,
        web: Web,
        vault: Arc<Vault>,
    ) -> Arc<Self> {
        Arc::new(Self {
            config,
            holder,
            wanted: Notify::new(),
            pending_url: Mutex::default(),
            upstream: upstream.into(),
            owner: owner.into(),
            target,
            web,
            vault,
            subject_token: Mutex::default(),
            unstored: Mutex::default(),
            terms: OnceCell::new(),
            renewal: Mutex::default(),
        })
    }

    pub fn needs_person(&self) -> bool {
        self.config.grant == GrantType::AuthorizationCode
    }

    pub fn present(&self, token: &Arc<Secret>) {
        *self.subject_token.lock() = Some(token.clone());
    }

    /// An access token. If the upstream has just `rejected` one, this is another or a failure.
    pub async fn token(self: &Arc<Self>, rejected: Option<&str>) -> Result<String, Failure> {
        let token = self.find_token(rejected).await;
        if token
            .as_ref()
            .is_err_and(|failure| failure.kind == Kind::NeedsLogin)
        {
            self.wanted.notify_one();
        }
        token
    }

    /// What to report of a 401 or 403 that no other token can mend.
    pub async fn give_up(&self, challenge: &Challenge, status: u16) -> Option<Failure> {
        let what = match status {
            _ if !self.needs_person() => return None,
            _ if challenge.lacks_scope => "needs a login with more scopes",
            401 => "no longer accepts weir's login",
            _ => return None,
        };
        if let Ok((version, mut stored)) = self.load().await {
            let wanted = discovery::scopes(
                stored
                    .wanted_scopes
                    .iter()
                    .chain(&challenge.scopes)
                    .map(String::as_str),
            );
            if challenge.lacks_scope && wanted != stored.wanted_scopes {
                stored.wanted_scopes = wanted;
                let _ = self
                    .vault
                    .put(&GRANTS, &self.key(), Expect::Version(version), &stored)
                    .await;
            }
        }
        self.wanted.notify_one();
        Some(needs_login(what))
    }

    /// Changes with each login and logout, and not with a refresh.
    pub async fn login_id(&self) -> Option<u64> {
        self.load().await.ok().map(|(_, stored)| stored.id)
    }

    /// Whether there is a login with all the scopes that the upstream has asked for.
    pub async fn is_sufficient(&self) -> bool {
        let loaded = self.load().await;
        loaded.is_ok_and(|(_, stored)| stored.tokens.is_some() && stored.wanted_scopes.is_empty())
    }

    pub(super) fn key(&self) -> String {
        format!("{}\n{}", self.owner, self.holder.id)
    }

    /// The stored login, if it was made under the config as it is now.
    pub(super) async fn load(&self) -> Result<(Version, Stored), Failure> {
        let (version, stored) = match self.vault.get(&GRANTS, &self.key()).await? {
            None => return Err(needs_login("needs a login")),
            Some(Entry { value: None, .. }) => {
                return Err(needs_login(
                    "needs a login, as the stored one was sealed under another secret",
                ));
            }
            Some(Entry {
                version,
                value: Some(stored),
            }) => (version, stored),
        };
        let (config, terms) = (&self.config, &stored.terms);
        let client = terms.client.is_configured.then_some(&terms.client.id);
        if client != config.client.as_ref().map(|client| &client.id) {
            self.vault
                .delete(&GRANTS, &self.key(), Expect::Version(version))
                .await?;
            return Err(needs_login("needs a login, as its client_id has changed"));
        }
        let fits = stored.target == self.target
            && config
                .issuer
                .as_ref()
                .is_none_or(|issuer| *issuer == terms.issuer)
            && (config.resource.is_none() || config.resource == terms.resource);
        match fits {
            true => Ok((version, stored)),
            false => Err(needs_login(
                "needs a login, as the stored one was for another URL, issuer or resource",
            )),
        }
    }

    async fn find_token(self: &Arc<Self>, rejected: Option<&str>) -> Result<String, Failure> {
        let held = match self.needs_person() {
            true => Some(self.load().await?.1.tokens.ok_or_else(lapsed)?),
            false => self.unstored.lock().clone(),
        };
        let is_past = |time: Option<u64>, lead: u64| time.is_some_and(|time| time <= now() + lead);
        match held {
            Some(held)
                if Some(&*held.access) != rejected && !is_past(held.expires_at, LAST_SECONDS) =>
            {
                if is_past(held.renew_at, 0) && (held.refresh.is_some() || !self.needs_person()) {
                    drop(self.renewal(Some(held.access.clone()), false));
                }
                Ok(held.access)
            }
            held => {
                self.renewal(held.map(|held| held.access), rejected.is_some())
                    .await
                    .0
            }
        }
    }

    /// Joins the renewal that is under way, or starts one. It runs on if its callers go away.
    fn renewal(
        self: &Arc<Self>,
        stale: Option<String>,
        follows_rejection: bool,
    ) -> Shared<BoxFuture<'static, (Result<String, Failure>, Instant)>> {
        let mut slot = self.renewal.lock();
        if let Some(last) = &*slot {
            // An upstream that rejects every token, or a server that fails, is not asked in a loop.
            let stands = last
                .outcome
                .clone()
                .now_or_never()
                .is_none_or(|(token, at)| {
                    (token.is_err() || last.follows_rejection && follows_rejection)
                        && at.elapsed() < PACE
                });
            if stands {
                return last.outcome.clone();
            }
        }
        let grant = self.clone();
        let task = tokio::spawn(async move { (grant.renew(stale).await, Instant::now()) });
        let stopped = |_| {
            (
                Err(Failure::unavailable("had its token's renewal stopped").no_outage()),
                Instant::now(),
            )
        };
        let outcome = task
            .map(move |joined| joined.unwrap_or_else(stopped))
            .boxed()
            .shared();
        *slot = Some(Renewal {
            outcome: outcome.clone(),
            follows_rejection,
        });
        outcome
    }

    async fn renew(&self, stale: Option<String>) -> Result<String, Failure> {
        let renewed = match self.needs_person() {
            true => self.refresh_alone(stale).await,
            false => self.obtain().await,
        };
        let (upstream, caller) = (
            &self.upstream,
            Some(&self.holder.name).filter(|name| !name.is_empty()),
        );
        match &renewed {
            Ok(_) => tracing::info!(upstream, caller, "token renewed"),
            Err(failure) => tracing::warn!(
                upstream,
                caller,
                reason = failure.to_string(),
                "token not renewed"
            ),
        }
        renewed
    }

    async fn obtain(&self) -> Result<String, Failure> {
        let subject = self.subject_token.lock().clone();
        if self.config.grant == GrantType::TokenExchange && subject.is_none() {
            return Err(Failure::unavailable(
                "takes only callers that have an access token to exchange",
            )
            .no_outage());
        }
        let terms = self
            .terms
            .get_or_try_init(|| async { Ok::<_, Failure>(self.negotiate(None).await?.1) })
            .await?;
        let subject = subject
            .as_deref()
            .filter(|_| self.config.grant == GrantType::TokenExchange);
        let tokens = self
            .counter(terms)
            .obtain(subject, &self.config.params)
            .await?;
        Ok(self.unstored.lock().insert(tokens).access.clone())
    }

    /// A refresh token may work only once, so those who share the store take turns.
    async fn refresh_alone(&self, stale: Option<String>) -> Result<String, Failure> {
        let key = self.key();
        let turn = loop {
            match self.vault.put(&TURNS, &key, Expect::Absent, &()).await? {
                Some(turn) => break turn,
                None => sleep(TURN_POLL).await,
            }
        };
        let refreshed = self.refresh(stale).await;
        let _ = self.vault.delete(&TURNS, &key, Expect::Version(turn)).await;
        refreshed
    }

    async fn refresh(&self, stale: Option<String>) -> Result<String, Failure> {
        let (_, stored) = self.load().await?;
        let old = stored.tokens.ok_or_else(lapsed)?;
        if Some(&old.access) != stale.as_ref() {
            return Ok(old.access);
        }
        let new = self
            .counter(&stored.terms)
            .refresh(old.refresh.as_ref().ok_or_else(lapsed)?)
            .await;
        if new
            .as_ref()
            .is_err_and(|failure| failure.kind != Kind::NeedsLogin)
        {
            return new.map(|new| new.access);
        }
        // A login or a logout in the meantime stands.
        loop {
            let (version, mut stored) = self.load().await?;
            let current = stored.tokens.take().ok_or_else(lapsed)?;
            if current.access != old.access {
                return Ok(current.access);
            }
            stored.tokens = new.as_ref().ok().cloned();
            if self
                .vault
                .put(&GRANTS, &self.key(), Expect::Version(version), &stored)
                .await?
                .is_some()
            {
                return new.map(|new| new.access);
            }
        }
    }

    fn counter<'a>(&'a self, terms: &'a Terms) -> Counter<'a> {
        Counter {
            web: &self.web,
            terms,
            config: self.config.client.as_ref(),
        }
    }
}

fn lapsed() -> Failure {
    needs_login("needs a new login, as the last one has lapsed")
}

/// Who may refresh a grant now. A turn outlasts its request, and not a process that died.
const TURNS: Table<()> = Table::new("turns", Some(web::TIMEOUT.saturating_mul(2)));
const TURN_POLL: Duration = Duration::from_millis(50);
const PACE: Duration = Duration::from_secs(1);
/// A token that is this close to its expiry might not reach the upstream in time.
const LAST_SECONDS: u64 = 1;

impl Stored {
    /// In words.
    pub fn state(&self) -> String {
        match self
            .tokens
            .as_ref()
            .map(|tokens| (&tokens.refresh, tokens.expires_at))
        {
            _ if !self.wanted_scopes.is_empty() => {
                format!("needs a login that adds {}", self.wanted_scopes.join(" "))
            }
            Some((Some(_), _) | (None, None)) => "logged in".into(),
            Some((None, Some(at))) if super::now() < at => {
                let at =
                    std::time::UNIX_EPOCH + std::time::Duration::from_secs(at.min(u32::MAX.into()));
                format!("logged in until {}", humantime::format_rfc3339_seconds(at))
            }
            _ => "needs a login; the last one has lapsed".into(),
        }
    }
}
