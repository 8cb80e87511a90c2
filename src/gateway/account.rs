//! What became of one request, for the metrics and for whoever else keeps records.

use std::sync::Arc;
use std::time::Duration;

use tokio::time::Instant;

use super::snapshot::Snapshot;
use super::trail::Trail;
use crate::policy::approval::Spent;
use crate::telemetry::Stats;
use crate::wire::reply::code;
use crate::wire::splice::{Kind, Summary};

pub struct Account {
    /// Ties together an error, a log line, an audit record and a span.
    pub id: u64,
    pub method: &'static str,
    pub outcome: Outcome,
    pub received: u64,
    pub sent: u64,
    /// When it was sent on, or weir began to answer it.
    pub started: Option<Instant>,
    /// Those of the upstream that a refusal is about.
    pub stats: Option<Arc<Stats>>,
    /// Absent unless a feature that is on needs it.
    pub trail: Option<Box<Trail>>,
    is_counted: bool,
}

#[derive(Clone, Copy)]
pub struct Outcome {
    pub kind: &'static str,
    /// The call surely did not run, or its client is to send it again.
    pub is_unspent: bool,
}

impl Outcome {
    pub const OK: Self = Self::of("ok");
    pub const TOOL_ERROR: Self = Self::of("tool_error");
    pub const LEFT: Self = Self::of("client_left");
    pub const NOT_FOUND: Self = Self::unspent("not_found");
    pub const INVALID: Self = Self::unspent("invalid_request");
    pub const UNAUTHORIZED: Self = Self::unspent("unauthorized");
    const INPUT: Self = Self::unspent("input_required");

    /// Of an upstream's answer.
    #[inline]
    pub fn answered(response: &Summary) -> Self {
        match response.kind {
            _ if response.asks_input || response.code == Some(code::URL_ELICITATION_REQUIRED) => {
                Self::INPUT
            }
            Some(Kind::Error) => Self::of("upstream_error"),
            _ if response.is_error => Self::TOOL_ERROR,
            _ => Self::OK,
        }
    }

    pub fn is_failure(self) -> bool {
        ![Self::OK.kind, Self::INPUT.kind].contains(&self.kind)
    }

    const fn of(kind: &'static str) -> Self {
        Self {
            kind,
            is_unspent: false,
        }
    }

    const fn unspent(kind: &'static str) -> Self {
        Self {
            kind,
            is_unspent: true,
        }
    }
}

impl Account {
    pub fn new(id: u64) -> Self {
        Self {
            id,
            method: "(none)",
            outcome: Outcome::OK,
            received: 0,
            sent: 0,
            started: None,
            stats: None,
            trail: None,
            is_counted: false,
        }
    }

    #[inline]
    pub fn open(&mut self, snapshot: &Snapshot) {
        (self.is_counted, self.outcome, self.sent) = (snapshot.admin.is_some(), Outcome::OK, 0);
        if let Some(observers) = &snapshot.observers {
            self.trail = Some(Trail::new(observers));
        }
    }

    /// Once the response is queued in full. Returns an approval that is to be given back.
    #[inline]
    pub fn close(&mut self, stats: &Stats) -> Option<Box<Spent>> {
        if std::mem::take(&mut self.is_counted) {
            let duration = self
                .started
                .map_or(Duration::ZERO, |started| started.elapsed());
            let stats = self.stats.as_deref().unwrap_or(stats);
            stats.count(
                self.method,
                self.outcome.kind,
                duration,
                (self.received, self.sent),
            );
        }
        self.trail.take()?.close(self)
    }

    /// For a request that goes on in another form, which has an account of its own.
    pub fn discard(&mut self) -> Option<Box<Spent>> {
        self.is_counted = false;
        self.trail.take()?.approval
    }
}
