//! One request, from its head to the end of its answer.
//!
//! ```text
//! head → admission → body → envelope → peer ┬ local: handshakes and lists
//!                                           └ forward: aim → bridge → upstream → relay
//! ```
//!
//! Whatever is not one request and one answer is a [`Sequel`] to that path: see [`input`] for a
//! server's questions, [`listen`] for lasting streams, and [`pipe`] for the transports that carry
//! many calls in one stream.

mod admission;
mod aim;
mod body;
mod bridge;
mod cancel;
mod client;
mod downstream;
mod flight;
mod forward;
mod greeting;
mod head;
mod input;
mod lease;
mod listen;
mod local;
mod login;
mod notice;
mod peer;
mod pipe;
mod public;
mod refusal;
mod relay;
mod sequel;
mod snapshot;
mod task;

use std::sync::Arc;

use arc_swap::ArcSwap;
use bytes::Bytes;
use http::StatusCode;
use tokio_util::sync::CancellationToken;

use self::admission::{Endpoint, Entry};
use self::cancel::Cancellations;
use self::client::Client;
pub use self::downstream::{BodyError, Downstream, Gone, Response};
use self::forward::Slots;
pub use self::head::{Head, Verb, Whole};
use self::peer::Peer;
pub use self::pipe::{Duplex, Outlet};
use self::pipe::{Origin, Pass};
pub use self::refusal::Refusal;
use self::sequel::Sequel;
pub use self::snapshot::Snapshot;
use crate::auth::Arrival;
use crate::config::Config;
use crate::net::Alarm;
use crate::upstream::Reply;
use crate::wire::envelope::{self, Envelope};
use crate::wire::method::Method;

pub struct Gateway {
    snapshot: ArcSwap<Snapshot>,
    cancellations: Cancellations,
    answers: input::Answers,
    leases: lease::Leases,
    parked: input::Lot,
    sessions: listen::Sessions,
    streams: pipe::sse::Streams,
    draining: CancellationToken,
}

impl Gateway {
    /// Starts discovery on the current runtime.
    pub fn new(config: Config) -> Arc<Self> {
        Arc::new(Self {
            snapshot: ArcSwap::from_pointee(Snapshot::new(config, None)),
            cancellations: Cancellations::new(),
            answers: input::Answers::new(),
            leases: lease::Leases::default(),
            parked: input::Lot::default(),
            sessions: listen::Sessions::default(),
            streams: pipe::sse::Streams::default(),
            draining: CancellationToken::new(),
        })
    }

    /// Requests from now on see `config`. Those in flight keep what they have.
    pub fn reload(&self, config: Config) {
        let snapshot = Arc::new(Snapshot::new(config, Some(&self.snapshot.load_full())));
        self.snapshot.store(snapshot.clone());
        snapshot.catalog.announce();
    }

    /// Ends the streams that would never end by themselves.
    pub fn drain(&self) {
        self.draining.cancel();
    }

    /// Ends every upstream session, and waits for children to exit.
    pub async fn close(&self) {
        let sources = self.snapshot().catalog.all_sources();
        futures_util::future::join_all(sources.iter().map(|source| source.upstream.close())).await;
    }

    pub fn snapshot(&self) -> Arc<Snapshot> {
        self.snapshot.load_full()
    }

    /// Answers one request. `alarm` is lent so that a connection needs only one timer.
    pub fn serve<'a, D: Downstream>(
        self: &'a Arc<Self>,
        head: &'a Head<'a>,
        arrival: &'a Arrival,
        io: &'a mut D,
        alarm: &'a mut Alarm,
    ) -> impl Future<Output = ()> {
        self.run(Entry::Http(head, arrival), None, io, alarm)
    }

    /// `given` is the message, if it is not to be read from `io`.
    async fn run<D: Downstream>(
        self: &Arc<Self>,
        entry: Entry<'_>,
        mut given: Option<Box<Bytes>>,
        io: &mut D,
        alarm: &mut Alarm,
    ) {
        let mut snapshot = self.snapshot();
        let mut client = Client::new(io, alarm, &snapshot.server, entry.accept());
        client.origin = entry.page(&snapshot);
        loop {
            let sequel = {
                let (mut source, mut flight) = (None, None);
                let slots = Slots {
                    source: &mut source,
                    flight: &mut flight,
                };
                // The request and the snapshot are let go before the answer streams.
                let next = (self.dispatch(snapshot, entry, given.take(), &mut client, slots)).await;
                match (next, &mut flight) {
                    (Ok(Next::Relay(reply)), Some(flight)) => {
                        match relay::run(flight, reply, &mut client).await {
                            Some(sequel) => sequel,
                            None => return,
                        }
                    }
                    (Ok(Next::Sequel(sequel)), _) => sequel,
                    (Ok(_), _) => break,
                    (Err(refusal), _) => break refusal.send(&mut client),
                }
            };
            match Box::pin(sequel.run(self, entry, &mut client)).await {
                Ok(Some(body)) => given = Some(Box::new(body)),
                Ok(None) => break,
                Err(refusal) => break refusal.send(&mut client),
            }
            client.retries += 1;
            snapshot = self.snapshot();
        }
        client.finish(|_| {}).await;
    }

    /// Answers, or gets as far as the start of an upstream's answer.
    async fn dispatch<D: Downstream>(
        self: &Arc<Self>,
        snapshot: Arc<Snapshot>,
        entry: Entry<'_>,
        given: Option<Box<Bytes>>,
        client: &mut Client<'_, D>,
        slots: Slots<'_, '_>,
    ) -> Result<Next, Refusal> {
        let admitted = match entry.admit(&snapshot) {
            Ok(admitted) => admitted,
            Err(barred) => match Box::pin(public::receive(&snapshot, entry, barred, client)).await?
            {
                Some(admitted) => admitted,
                None => return Ok(Next::Done),
            },
        };
        let body = match (given, entry.head()) {
            (Some(body), _) => *body,
            (None, Some(head)) if head.verb == Verb::Post => {
                body::read(client, head.length, &snapshot).await?
            }
            (None, Some(head)) if head.verb == Verb::Delete => {
                notice::end_session(self, &admitted)?;
                client.respond_empty(StatusCode::OK);
                return Ok(Next::Done);
            }
            (None, _) => return listen::open(self, &admitted).map(Next::from),
        };
        if let Endpoint::Messages(stream) = admitted.endpoint {
            Box::pin(self.streams.post(
                stream,
                Pass::new(&snapshot, entry, &Peer::legacy(&admitted), Origin::Sse),
                body,
            ))
            .await?;
            client.respond_empty(StatusCode::ACCEPTED);
            return Ok(Next::Done);
        }
        let envelope = match Envelope::parse(&body) {
            Err(envelope::Error::Batch) => {
                return pipe::batch::open(&snapshot, entry, &admitted, &body).map(Next::from);
            }
            parsed => parsed?,
        };
        let (Some(id), Some(method)) = (envelope.id, envelope.method) else {
            admitted.check_session()?;
            Box::pin(notice::take(self, &snapshot, &admitted, (&body, &envelope))).await;
            client.respond_empty(StatusCode::ACCEPTED);
            return Ok(Next::Done);
        };

        let (peer, method) = Peer::identify(entry, &envelope, method, &admitted)
            .map_err(|refusal| refusal.for_request(id))?;
        let request = Request {
            gateway: self,
            snapshot: &snapshot,
            entry,
            body: &body,
            envelope: &envelope,
            id,
            method,
            peer,
            is_retry: client.retries > 0,
        };
        match method.is_forwarded() {
            true => forward::start(&request, client, slots).await,
            false => Box::pin(local::answer(&request, client)).await,
        }
        .map_err(|refusal| refusal.for_request(id))
    }
}

/// A request that has passed the checks of its era.
struct Request<'a> {
    gateway: &'a Arc<Gateway>,
    snapshot: &'a Snapshot,
    entry: Entry<'a>,
    body: &'a Bytes,
    envelope: &'a Envelope<'a>,
    /// As JSON text.
    id: &'a str,
    method: Method,
    peer: Peer<'a>,
    /// weir is dispatching it again, and may have edited it.
    is_retry: bool,
}

/// What is left to do for a request.
enum Next {
    /// Its response is queued, or its client has left.
    Done,
    Relay(Reply),
    Sequel(Box<Sequel>),
}

impl From<Sequel> for Next {
    #[cold]
    fn from(sequel: Sequel) -> Self {
        Self::Sequel(Box::new(sequel))
    }
}
