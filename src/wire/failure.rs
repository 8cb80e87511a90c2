//! Why a call got no answer from its upstream.

use std::fmt;
use std::ops::Deref;
use std::time::Duration;

/// Boxed, so that the call path passes small results around.
#[derive(Clone, Debug)]
pub struct Failure(Box<Facts>);

#[derive(Clone, Debug)]
pub struct Facts {
    pub kind: Kind,
    /// Completes "The upstream …". Clients see it, so it holds no address and no peer's text.
    pub what: &'static str,
    /// For the log only.
    pub detail: Option<Box<str>>,
    /// The call surely did not run.
    pub retryable: bool,
    pub retry_after: Option<Duration>,
    /// Whether it counts toward opening a breaker.
    pub is_outage: bool,
}

impl Failure {
    #[cold]
    pub fn new(kind: Kind, what: &'static str) -> Self {
        Self(Box::new(Facts {
            kind,
            what,
            detail: None,
            retryable: false,
            retry_after: None,
            is_outage: matches!(kind, Kind::Unavailable | Kind::Timeout | Kind::Protocol),
        }))
    }

    pub fn unavailable(what: &'static str) -> Self {
        Self::new(Kind::Unavailable, what)
    }

    pub fn protocol(what: &'static str) -> Self {
        Self::new(Kind::Protocol, what)
    }

    pub fn timeout(what: &'static str) -> Self {
        Self::new(Kind::Timeout, what)
    }

    pub fn because(mut self, detail: impl fmt::Display) -> Self {
        self.0.detail = Some(detail.to_string().into());
        self
    }

    pub fn before_running(mut self) -> Self {
        self.0.retryable = true;
        self
    }

    pub fn retry_after(mut self, wait: Option<Duration>) -> Self {
        self.0.retry_after = wait;
        self
    }

    pub fn no_outage(mut self) -> Self {
        self.0.is_outage = false;
        self
    }
}

impl Deref for Failure {
    type Target = Facts;

    fn deref(&self) -> &Facts {
        &self.0
    }
}

impl fmt::Display for Failure {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match &self.detail {
            Some(detail) => write!(f, "{}: {detail}", self.what),
            None => f.write_str(self.what),
        }
    }
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Kind {
    Unavailable,
    Timeout,
    Canceled,
    Protocol,
    TooLarge,
    BudgetExhausted,
    RateLimited,
}

impl Kind {
    pub fn as_str(self) -> &'static str {
        match self {
            Self::Unavailable => "upstream_unavailable",
            Self::Timeout => "upstream_timeout",
            Self::Canceled => "upstream_canceled",
            Self::Protocol => "upstream_protocol_error",
            Self::TooLarge => "response_too_large",
            Self::BudgetExhausted => "response_budget_exhausted",
            Self::RateLimited => "rate_limited",
        }
    }

    /// Outside -32768..=-32000, which JSON-RPC and MCP keep for themselves.
    pub fn code(self) -> i32 {
        match self {
            Self::Unavailable => -31001,
            Self::Timeout => -31002,
            Self::Canceled => -31003,
            Self::Protocol => -31004,
            Self::TooLarge => -31005,
            Self::BudgetExhausted => -31006,
            Self::RateLimited => -31007,
        }
    }
}
