//! A call on its way, and how it ends when it ends badly.

use std::future::poll_fn;
use std::sync::Arc;
use std::time::Duration;

use compact_str::CompactString;
use tokio::time::Instant;

use super::Request;
use super::client::{Client, Interrupt};
use super::downstream::Downstream;
use super::refusal::{CallLabel, Refusal, excerpt};
use crate::auth::Caller;
use crate::catalog::Source;
use crate::upstream::Call;
use crate::wire::failure::{Failure, Kind};
use crate::wire::method::Method;
use crate::wire::revision::Era;
use crate::wire::splice::Rules;

pub struct Flight<'a> {
    pub call: Call<'a>,
    pub source: &'a Source,
    pub rules: Rules,
    pub client_era: Era,
    pub expires_at: Instant,
    caller: Arc<Caller>,
    method: Method,
    item: CompactString,
}

pub enum Stop {
    Failed(Failure),
    Interrupted(Interrupt),
}

impl<'a> Flight<'a> {
    pub fn new(source: &'a Source, request: &Request<'_>, item: &str, started: Instant) -> Self {
        Self {
            call: Call::new(
                &source.upstream,
                request.peer.scope(source.config.link.isolation),
            ),
            source,
            rules: Rules {
                client_id: request.id.into(),
                ..Rules::default()
            },
            client_era: request.peer.era,
            expires_at: started + source.config.timeout.call,
            caller: request.peer.caller.clone(),
            method: request.method,
            item: excerpt(item).into(),
        }
    }

    /// Until when to wait for an upstream that was last heard from at `heard_at`.
    pub fn deadline(&self, heard_at: Instant) -> Instant {
        self.expires_at
            .min(heard_at + self.source.config.timeout.idle)
    }

    /// Tells the upstream, its breaker, the log and the client.
    #[cold]
    pub fn abandon<D: Downstream>(&mut self, stop: Stop, client: &mut Client<'_, D>) {
        let failure = match stop {
            Stop::Failed(failure) => failure,
            Stop::Interrupted(Interrupt::Deadline) => self.timeout(),
            Stop::Interrupted(Interrupt::Left) if self.client_era == Era::Legacy => {
                return self.hang_up(client);
            }
            Stop::Interrupted(Interrupt::Left) => {
                return self.call.fail(&cancelled(), &self.rules.sent_id);
            }
            Stop::Interrupted(Interrupt::Cancelled) => cancelled(),
        };
        self.call.fail(&failure, &self.rules.sent_id);
        if failure.kind == Kind::Protocol {
            // It may have been replaced by a server of another era.
            self.source.refresh();
        }
        let label = CallLabel {
            caller: &self.caller.name,
            method: self.method.name(),
            item: &self.item,
        };
        Refusal::failed(&failure, self.source, &label)
            .for_request(&self.rules.client_id)
            .send(client);
    }

    fn timeout(&self) -> Failure {
        let meter = &self.call.meter;
        match Instant::now() >= self.expires_at {
            true if meter.was_throttled() => {
                Failure::timeout("was not read to the end within its call timeout").no_outage()
            }
            true => Failure::timeout("did not answer within its call timeout"),
            false if meter.is_queued() => {
                Failure::timeout("could not be read for lack of response budget").no_outage()
            }
            false => Failure::timeout("sent nothing within its idle timeout"),
        }
    }

    /// A legacy client's disconnect is not a cancellation, but one may be right behind it.
    fn hang_up<D: Downstream>(&mut self, client: &mut Client<'_, D>) {
        if let (Some(cancel), Some(cancellation)) = (
            self.call.hang_up(&self.rules.sent_id),
            client.cancellation.take(),
        ) {
            tokio::spawn(tokio::time::timeout(LATE_CANCEL, async move {
                poll_fn(|cx| cancellation.poll(cx)).await;
                cancel();
            }));
        }
    }
}

impl From<Failure> for Stop {
    fn from(failure: Failure) -> Self {
        Self::Failed(failure)
    }
}

impl From<Interrupt> for Stop {
    fn from(interrupt: Interrupt) -> Self {
        Self::Interrupted(interrupt)
    }
}

fn cancelled() -> Failure {
    Failure::new(
        Kind::Canceled,
        "was told that the client cancelled the call",
    )
}

const LATE_CANCEL: Duration = Duration::from_secs(10);
