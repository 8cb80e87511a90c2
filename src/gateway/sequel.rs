//! Work for a request that outlasts its dispatch, and so holds no snapshot.

use std::pin::pin;
use std::sync::Arc;

use bytes::Bytes;

use super::admission::Entry;
use super::client::Client;
use super::downstream::Downstream;
use super::pipe::{batch, sse};
use super::refusal::Refusal;
use super::{Gateway, input, listen, login};
use crate::catalog::Source;
use crate::wire::capabilities::Capabilities;

pub enum Sequel {
    /// Dispatch this message in place of the client's.
    Again(Bytes),
    /// Dispatch it once the upstream has been listed anew to a client with these capabilities.
    Relist(Bytes, Arc<Source>, Capabilities),
    Login(login::Wait),
    Round(input::Round),
    Attend(input::Visit),
    Listen(listen::Stream),
    Batch(batch::Batch),
    Sse(sse::Stream),
}

impl Sequel {
    /// Returns a message to dispatch, unless the client has been answered or has left.
    pub async fn run<D: Downstream>(
        self: Box<Self>,
        gateway: &Arc<Gateway>,
        entry: Entry<'_>,
        client: &mut Client<'_, D>,
    ) -> Result<Option<Bytes>, Refusal> {
        match *self {
            Self::Again(body) => return Ok(Some(body)),
            Self::Relist(body, source, capabilities) => {
                let listed = client.wait(pin!(source.rediscovered(capabilities))).await;
                return Ok(listed.ok().map(|()| body));
            }
            Self::Login(wait) => return Ok(client.wait(Box::pin(wait.finish())).await.ok()),
            Self::Round(round) => return Box::pin(round.play(gateway, client)).await,
            Self::Attend(visit) => Box::pin(visit.attend(gateway, client)).await?,
            Self::Listen(stream) => Box::pin(stream.run(gateway, entry, client)).await,
            Self::Batch(batch) => Box::pin(batch.run(gateway, client)).await,
            Self::Sse(stream) => Box::pin(stream.run(entry, client)).await,
        }
        Ok(None)
    }
}
