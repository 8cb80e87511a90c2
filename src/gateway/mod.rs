//! One request, from its head to the end of its answer.
//!
//! ```text
//! head → admission → body → envelope → peer ┬ local: handshakes and lists
//!                                           └ forward: route → bridge → upstream → relay
//! ```

mod admission;
mod body;
mod bridge;
mod cancel;
mod client;
mod downstream;
mod flight;
mod forward;
mod head;
mod local;
mod peer;
mod refusal;
mod relay;
mod snapshot;

use std::sync::Arc;

use arc_swap::ArcSwap;
use bytes::Bytes;
use http::StatusCode;

use self::admission::Admitted;
use self::cancel::Cancellations;
use self::client::Client;
pub use self::downstream::{BodyError, Downstream, Gone, Response};
use self::forward::Slots;
pub use self::head::{Head, Verb};
use self::peer::Peer;
pub use self::refusal::Refusal;
pub use self::snapshot::Snapshot;
use crate::auth::Exposure;
use crate::config::Config;
use crate::net::Alarm;
use crate::upstream::{Reply, Scope};
use crate::wire::envelope::Envelope;
use crate::wire::json;
use crate::wire::method::Method;

pub struct Gateway {
    snapshot: ArcSwap<Snapshot>,
    cancellations: Cancellations,
}

impl Gateway {
    /// Starts discovery on the current runtime.
    pub fn new(config: Config) -> Self {
        Self {
            snapshot: ArcSwap::from_pointee(Snapshot::new(config, None)),
            cancellations: Cancellations::new(),
        }
    }

    /// Requests from now on see `config`. Those in flight keep what they have.
    pub fn reload(&self, config: Config) {
        let snapshot = Snapshot::new(config, Some(&self.snapshot.load_full()));
        self.snapshot.store(Arc::new(snapshot));
    }

    pub fn snapshot(&self) -> Arc<Snapshot> {
        self.snapshot.load_full()
    }

    /// Answers one request. `alarm` is lent so that a connection needs only one timer.
    pub async fn serve<D: Downstream>(
        &self,
        head: &Head<'_>,
        exposure: Exposure,
        io: &mut D,
        alarm: &mut Alarm,
    ) {
        let snapshot = self.snapshot();
        let mut client = Client::new(io, alarm, &snapshot.server, head.accept);
        let (mut source, mut flight) = (None, None);
        let slots = Slots {
            source: &mut source,
            flight: &mut flight,
        };
        // The request and the snapshot are let go before the answer streams.
        let reply = (self
            .dispatch(snapshot, head, exposure, &mut client, slots)
            .await)
            .unwrap_or_else(|refusal| {
                refusal.send(&mut client);
                None
            });
        if let (Some(reply), Some(flight)) = (reply, &mut flight) {
            return relay::run(flight, reply, &mut client).await;
        }
        client.finish(|_| {}).await;
    }

    /// Answers, or gets as far as the start of an upstream's answer.
    async fn dispatch<D: Downstream>(
        &self,
        snapshot: Arc<Snapshot>,
        head: &Head<'_>,
        exposure: Exposure,
        client: &mut Client<'_, D>,
        slots: Slots<'_, '_>,
    ) -> Result<Option<Reply>, Refusal> {
        let admitted = admission::admit(&snapshot, head, exposure)?;
        if head.verb == Verb::Delete {
            return end_session(&snapshot, &admitted, client).map(|()| None);
        }
        let body: Bytes = body::read(client, head.length, &snapshot).await?;
        let envelope = Envelope::parse(&body)?;
        let (Some(id), Some(method)) = (envelope.id, envelope.method) else {
            admitted.check_session()?;
            self.notify(&envelope, &admitted);
            client.respond_empty(StatusCode::ACCEPTED);
            return Ok(None);
        };

        let (peer, method) = Peer::identify(head, &envelope, method, admitted)
            .map_err(|refusal| refusal.for_request(id))?;
        let request = Request {
            snapshot: &snapshot,
            head,
            body: &body,
            envelope: &envelope,
            id,
            method,
            peer,
        };
        match method {
            Method::CallTool | Method::GetPrompt | Method::ReadResource | Method::Complete => {
                forward::start(&request, client, &self.cancellations, slots).await
            }
            _ => Box::pin(local::answer(&request, client))
                .await
                .map(|()| None),
        }
        .map_err(|refusal| refusal.for_request(id))
    }

    /// Takes a notification, or a response to a request that weir never sent.
    fn notify(&self, envelope: &Envelope<'_>, admitted: &Admitted<'_>) {
        if envelope.method.and_then(json::string).as_deref() == Some("notifications/cancelled")
            && let (Some(session), Some(id)) = (admitted.session, envelope.param("requestId"))
        {
            self.cancellations.cancel(session.nonce, id);
        }
    }
}

/// A request that has passed the checks of its era.
struct Request<'a> {
    snapshot: &'a Snapshot,
    head: &'a Head<'a>,
    body: &'a Bytes,
    envelope: &'a Envelope<'a>,
    /// As JSON text.
    id: &'a str,
    method: Method,
    peer: Peer<'a>,
}

/// Frees what upstreams keep for the session. The id itself stays valid.
fn end_session<D: Downstream>(
    snapshot: &Snapshot,
    admitted: &Admitted<'_>,
    client: &mut Client<'_, D>,
) -> Result<(), Refusal> {
    admitted.check_session()?;
    let session = admitted
        .session
        .ok_or_else(|| Refusal::invalid("DELETE needs an Mcp-Session-Id header"))?;
    for source in snapshot.catalog.sources() {
        source.upstream.end_session(&Scope::Client(session.nonce));
    }
    client.respond_empty(StatusCode::OK);
    Ok(())
}
