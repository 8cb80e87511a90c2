//! The rows of the benchmark.

mod budget;
mod cost;
mod latency;
mod memory;
mod race;
mod reload;
mod scale;

use std::fmt;
use std::time::Duration;

use anyhow::{Context, Result};
use clap::ValueEnum;
use serde::Serialize;
use tokio::time::timeout;

use super::lab::Lab;
use super::proxy::Proxy;
use super::results::{Metric, Results};
use crate::payload::Shape;

#[derive(Clone, Copy, Serialize, ValueEnum)]
#[serde(rename_all = "kebab-case")]
pub(super) enum Row {
    SmallJson,
    SmallSse,
    SmallH2,
    Legacy,
    Stdio,
    Jwt,
    Governed,
    Redaction,
    LargeText,
    LargeObjects,
    Arguments,
    Latency,
    Streams,
    Catalog,
    Scale,
    Workers,
    Idle,
    Budget,
    Reload,
}

impl Row {
    pub(super) async fn run(self, lab: &Lab) -> Result<Results> {
        match self {
            Self::SmallJson => cost::small(lab, "json").await,
            Self::SmallSse => cost::small(lab, "sse").await,
            Self::SmallH2 => cost::http2(lab).await,
            Self::Legacy => cost::legacy(lab).await,
            Self::Stdio => cost::stdio(lab).await,
            Self::Jwt => cost::jwt(lab).await,
            Self::Governed => cost::governed(lab).await,
            Self::Redaction => cost::redaction(lab).await,
            Self::LargeText => cost::large_result(lab, Shape::Text).await,
            Self::LargeObjects => cost::large_result(lab, Shape::Objects).await,
            Self::Arguments => cost::large_arguments(lab).await,
            Self::Latency => latency::run(lab).await,
            Self::Streams => memory::quiet_streams(lab).await,
            Self::Catalog => scale::calls(lab).await,
            Self::Scale => scale::growth(lab).await,
            Self::Workers => cost::two_workers(lab).await,
            Self::Idle => memory::idle(lab).await,
            Self::Budget => budget::run(lab).await,
            Self::Reload => reload::run(lab).await,
        }
    }

    pub(super) fn title(self) -> &'static str {
        match self {
            Self::SmallJson => "Small call, HTTP/1.1, JSON answer",
            Self::SmallSse => "Small call, HTTP/1.1, SSE answer",
            Self::SmallH2 => "Small call, HTTP/2 over TLS on both sides",
            Self::Legacy => "Legacy client, stateful legacy upstream",
            Self::Stdio => "Small call to a stdio child",
            Self::Jwt => "Small call with an access token",
            Self::Governed => "Small call with JWT, 100 rules, validation, a rate limit and audit",
            Self::Redaction => "1 MiB result of source text, redacted",
            Self::LargeText => "1 MiB result of escaped source text",
            Self::LargeObjects => "1 MiB result of small objects",
            Self::Arguments => "100 KB of arguments",
            Self::Latency => "Small calls at half the peer's peak rate",
            Self::Streams => "5,000 quiet SSE calls",
            Self::Catalog => "Calls and lists with 1,000 upstreams and 50,000 tools",
            Self::Scale => "From 100 to 1,000 upstreams, of 50 tools each",
            Self::Workers => "Small calls on two workers",
            Self::Idle => "Idle, with ten upstreams",
            Self::Budget => "32 MiB budget; 100 clients ask for 8 MiB each, and pause",
            Self::Reload => "100 reloads under load",
        }
    }

    /// What a quick run allows a row that is far from its target, and would always fail against it:
    /// a tenth over the ratio in docs/performance.md. Lower it when that ratio falls.
    pub(super) fn ceiling(self) -> Option<f64> {
        matches!(self, Self::SmallH2).then_some(1.35)
    }

    /// The figure by which the chart compares weir with its peers.
    pub(super) fn headline(self) -> Option<Metric> {
        match self {
            Self::SmallJson | Self::SmallSse | Self::SmallH2 | Self::Legacy => Some(Metric::Cpu),
            Self::LargeText | Self::LargeObjects | Self::Arguments => Some(Metric::Cpu),
            Self::Latency => Some(Metric::P99),
            Self::Streams => Some(Metric::StreamMemory),
            Self::Stdio | Self::Jwt | Self::Catalog | Self::Scale | Self::Workers => None,
            Self::Governed | Self::Redaction | Self::Idle | Self::Budget | Self::Reload => None,
        }
    }
}

impl fmt::Display for Row {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(self.to_possible_value().ok_or(fmt::Error)?.get_name())
    }
}

/// The tools that a proxy lists, as a JSON array.
async fn list_tools(proxy: &Proxy) -> Result<String> {
    let list = async { proxy.target.client().await?.tools().await };
    timeout(TIMEOUT, list).await.context("no list came")?
}

/// How many small calls are in flight at once.
const CLIENTS: usize = 64;
/// How long a call may take before it counts as failed.
const TIMEOUT: Duration = Duration::from_secs(60);
/// How long a proxy is left alone before its memory is read.
const SETTLE: Duration = Duration::from_secs(1);
