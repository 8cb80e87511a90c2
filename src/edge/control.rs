//! The life of the process: start, reload on SIGHUP, drain on SIGTERM.
//!
//! This runs on the main thread, as discovery does, so neither ever delays a call.

use std::num::NonZero;
use std::path::Path;
use std::pin::pin;
use std::sync::Arc;
use std::time::Duration;

use anyhow::{Context, Result, anyhow};
use futures_util::future::try_join_all;
use tokio::signal::unix::{Signal, SignalKind, signal};
use tokio::time::{sleep, timeout};

use super::listener::Listener;
use super::tls::Tls;
use super::worker::Workers;
use crate::catalog::Source;
use crate::config::{Config, Purpose, Server};
use crate::gateway::Gateway;

/// Serves `config`, which came from `path`, until told to stop.
pub async fn serve(path: &Path, config: Config) -> Result<()> {
    let mut hangup = signal(SignalKind::hangup())?;
    let mut stop = Stop::new()?;
    // Each call takes two descriptors, and the usual soft limit is 1024.
    let _ = rlimit::increase_nofile_limit(u64::MAX);

    let started_with = config.server.clone();
    let cores = || std::thread::available_parallelism().map_or(1, NonZero::get);
    let threads = started_with
        .threads
        .map_or_else(cores, |threads| threads as usize);
    let mut listeners = (started_with.listen.iter())
        .map(|address| {
            Listener::bind(address, threads).with_context(|| format!("cannot listen on {address}"))
        })
        .collect::<Result<Vec<_>>>()?;
    for listener in &listeners {
        let tls =
            started_with.tls.is_some() && matches!(listener.address, crate::config::Listen::Tcp(_));
        tracing::info!(
            address = listener.address.to_string(),
            tls,
            threads,
            "listening"
        );
    }

    let tls = Tls::new(&started_with);
    let gateway = Gateway::new(config);
    let workers = Workers::start(threads, &gateway, &mut listeners, tls.as_ref())?;

    let required = gateway
        .snapshot()
        .catalog
        .sources()
        .iter()
        .filter(|source| source.config.required)
        .cloned()
        .collect();
    let (mut required, mut is_ready) = (pin!(await_required(required)), false);
    loop {
        tokio::select! {
            ready = &mut required, if !is_ready => is_ready = ready.map(|()| true)?,
            _ = hangup.recv() => reload(path, &gateway, &started_with, tls.as_deref()),
            () = stop.requested() => break,
        }
    }

    tokio::select! {
        () = drain(&gateway, &workers) => {}
        () = stop.requested() => {}
    }
    tracing::info!(cut_off = workers.busy(), "stopped");
    Ok(())
}

async fn await_required(sources: Vec<Arc<Source>>) -> Result<()> {
    let checks = sources.iter().map(|source| async {
        match source.first_failure().await {
            Some(failure) => Err(anyhow!(
                "the required upstream \"{}\" {failure}",
                source.name()
            )),
            None => Ok(()),
        }
    });
    try_join_all(checks).await.map(drop)
}

fn reload(path: &Path, gateway: &Gateway, started_with: &Server, tls: Option<&Tls>) {
    let (config, report) = Config::load(path, Purpose::Serve);
    let Some(config) = config else {
        let errors: Vec<_> = report
            .lines()
            .filter(|(is_error, _)| *is_error)
            .map(|(_, line)| line)
            .collect();
        return tracing::error!(reason = errors.join(" | "), "reload failed");
    };
    report.log();

    let new = &config.server;
    for (key, is_changed) in [
        ("server.listen", new.listen != started_with.listen),
        ("server.threads", new.threads != started_with.threads),
        (
            "server.tls",
            new.tls.is_some() != started_with.tls.is_some(),
        ),
        (
            "server.tls.client_ca_file",
            new.client_verifier.is_some() && started_with.client_verifier.is_none(),
        ),
    ] {
        if is_changed {
            tracing::warn!(key, "restart needed");
        }
    }
    tls.into_iter().for_each(|tls| tls.reload(new));
    let (upstreams, callers) = (config.upstreams.len(), config.auth.callers.len());
    gateway.reload(config);
    tracing::info!(upstreams, callers, "reloaded");
}

async fn drain(gateway: &Gateway, workers: &Workers) {
    workers.drain();
    gateway.drain();
    tracing::info!(connections = workers.busy(), "draining");
    let snapshot = gateway.snapshot();
    let _ = timeout(snapshot.server.drain, async {
        // The first pause lets the listeners close, and requests that just came in be counted.
        sleep(DRAIN_POLL).await;
        while workers.busy() > 0 {
            sleep(DRAIN_POLL).await;
        }
    })
    .await;
    workers.close();
    gateway.close().await;
}

pub(super) struct Stop([Signal; 2]);

impl Stop {
    pub fn new() -> std::io::Result<Self> {
        Ok(Self([
            signal(SignalKind::terminate())?,
            signal(SignalKind::interrupt())?,
        ]))
    }

    pub async fn requested(&mut self) {
        let [terminate, interrupt] = &mut self.0;
        tokio::select! {
            _ = terminate.recv() => {}
            _ = interrupt.recv() => {}
        }
    }
}

const DRAIN_POLL: Duration = Duration::from_millis(10);
