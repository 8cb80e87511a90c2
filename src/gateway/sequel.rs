//! Work for a request that outlasts its dispatch, and so holds no snapshot.

use std::pin::pin;
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;

use bytes::Bytes;

use super::admission::Entry;
use super::client::Client;
use super::downstream::Downstream;
use super::pipe::{batch, sse};
use super::refusal::Refusal;
use super::{Gateway, input, listen, login, siblings};
use crate::catalog::Source;
use crate::wire::capabilities::Capabilities;

pub enum Sequel {
    /// Dispatch this message in place of the client's.
    Again(Bytes),
    /// Likewise, but nothing has been tried yet.
    Rewritten {
        body: Bytes,
        approval: Option<String>,
        is_unwrapped: bool,
    },
    /// Dispatch it once the upstream has been listed anew to a client with these capabilities.
    Relist(Bytes, Arc<Source>, Capabilities),
    Login(login::Wait),
    Round(input::Round),
    Attend(input::Visit),
    /// The call is parked at another replica.
    Travel(siblings::Visit),
    Listen(listen::Stream),
    Batch(batch::Batch),
    Sse(sse::Stream),
}

/// What weir has done to a request.
#[derive(Default)]
pub struct Rewrite {
    /// The id that was stripped from it.
    pub approval: Option<String>,
    pub is_unwrapped: bool,
    /// It has the answers to a round that weir put to the client.
    pub is_next_round: bool,
}

impl Sequel {
    /// Returns a message to dispatch, unless the client has been answered or has left.
    pub async fn run<D: Downstream>(
        self: Box<Self>,
        gateway: &Arc<Gateway>,
        entry: Entry<'_>,
        client: &mut Client<'_, D>,
    ) -> Result<Option<Bytes>, Refusal> {
        let _counted =
            matches!(*self, Self::Listen(_) | Self::Sse(_)).then(|| Counted::new(gateway));
        match *self {
            Self::Again(body) => return Ok(Some(body)),
            Self::Rewritten {
                body,
                approval,
                is_unwrapped,
            } => {
                let rewrite = client.rewrite.get_or_insert_default();
                (rewrite.approval, rewrite.is_unwrapped) = (
                    approval.or(rewrite.approval.take()),
                    rewrite.is_unwrapped || is_unwrapped,
                );
                return Ok(Some(body));
            }
            Self::Relist(body, source, capabilities) => {
                let listed = client.wait(pin!(source.rediscovered(capabilities))).await;
                return Ok(listed.ok().map(|()| body));
            }
            Self::Login(wait) => return Ok(client.wait(Box::pin(wait.finish())).await.ok()),
            Self::Round(round) => {
                client.rewrite.get_or_insert_default().is_next_round = true;
                return Box::pin(round.play(gateway, client)).await;
            }
            Self::Travel(visit) => Box::pin(visit.run(gateway, client)).await?,
            Self::Attend(visit) => Box::pin(visit.attend(gateway, client)).await?,
            Self::Listen(stream) => Box::pin(stream.run(gateway, entry, client)).await,
            // What comes through their pipes has been redacted.
            Self::Batch(batch) => {
                client.redactor = None;
                Box::pin(batch.run(gateway, client)).await;
            }
            Self::Sse(stream) => {
                client.redactor = None;
                Box::pin(stream.run(entry, client)).await;
            }
        }
        Ok(None)
    }
}

struct Counted<'a>(&'a Gateway);

impl<'a> Counted<'a> {
    fn new(gateway: &'a Gateway) -> Self {
        gateway.lasting_streams.fetch_add(1, Relaxed);
        Self(gateway)
    }
}

impl Drop for Counted<'_> {
    fn drop(&mut self) {
        self.0.lasting_streams.fetch_sub(1, Relaxed);
    }
}
