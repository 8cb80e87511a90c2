use std::sync::Arc;
use std::time::Duration;

use crate::auth::{Callers, Origins, Sealer};
use crate::catalog::Catalog;
use crate::config::{Config, Server};
use crate::limits::budget::{Budget, Share};

/// Everything that one version of the config file decides. A reload swaps it whole.
pub struct Snapshot {
    pub server: Server,
    pub catalog: Catalog,
    pub callers: Callers,
    pub(super) origins: Origins,
    pub(super) sealer: Arc<Sealer>,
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
        let sealer = match old {
            Some(old)
                if (&old.server.secret, &old.server.state_dir)
                    == (&config.server.secret, &config.server.state_dir) =>
            {
                old.sealer.clone()
            }
            _ => Arc::new(Sealer::new(&config.server)),
        };
        let callers = Callers::new(&config);
        let only_caller = callers.only().map(|caller| caller.id);
        Self {
            catalog: Catalog::new(&config, only_caller, old.map(|old| &old.catalog)),
            callers,
            origins: Origins::new(&config.server),
            sealer,
            requests,
            request_budget,
            budget_wait: config.budget.wait,
            server: config.server,
        }
    }
}
