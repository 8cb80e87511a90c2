use std::sync::Arc;
use std::time::Duration;

use http::HeaderName;

use crate::auth::{Callers, Origins, Sealer};
use crate::catalog::Catalog;
use crate::config::{Config, Server};
use crate::limits::budget::{Budget, Share};
use crate::store::Vault;
use crate::upstream::Context;

/// Everything that one version of the config file decides. A reload swaps it whole.
pub struct Snapshot {
    pub server: Server,
    /// A caller may have one of its own in place of this; see [`Catalog::for_caller`].
    pub catalog: Catalog,
    pub callers: Callers,
    pub(super) origins: Origins,
    pub(super) sealer: Arc<Sealer>,
    /// The headers that some upstream takes from a client.
    pub(super) forwarded: Vec<HeaderName>,
    /// The whole budget for request bodies: a body is read before its upstream is known.
    pub(super) requests: Arc<Share>,
    pub(super) budget_wait: Duration,
    request_budget: Arc<Budget>,
}

impl Snapshot {
    pub(super) fn new(config: Config, old: Option<&Self>) -> Self {
        let request_budget =
            old.map_or_else(|| Budget::new("request"), |old| old.request_budget.clone());
        let requests = old.map_or_else(|| request_budget.share(), |old| old.requests.clone());
        request_budget.divide(config.budget.request_bytes, &[(&requests, 1)]);
        let server = &config.server;
        let kept = old.filter(|old| {
            (&old.server.secret, &old.server.state_dir) == (&server.secret, &server.state_dir)
        });
        let context = Context {
            network: Arc::default(),
            vault: kept.map_or_else(
                || Arc::new(Vault::new(server)),
                |old| old.catalog.context().vault.clone(),
            ),
        };
        let callers = Callers::new(&config, &context.network, old.map(|old| &old.callers));
        let only_caller = callers.only().map(|caller| caller.id);
        let mut forwarded: Vec<_> = (config
            .upstreams
            .iter()
            .flat_map(|upstream| upstream.forward_headers.clone()))
        .collect();
        forwarded.sort_by(|a, b| a.as_str().cmp(b.as_str()));
        forwarded.dedup();
        Self {
            sealer: Arc::new(Sealer(context.vault.keyring.clone())),
            catalog: Catalog::new(&config, context, only_caller, old.map(|old| &old.catalog)),
            callers,
            origins: Origins::new(server),
            forwarded,
            requests,
            request_budget,
            budget_wait: config.budget.wait,
            server: config.server,
        }
    }
}
