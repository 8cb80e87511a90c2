//! One request to an upstream, from the choice of a replica to the end of the answer.
//!
//! A request is sent again only when it provably did not run: no connection could be made, HTTP/2
//! refused the stream, or the server did not know the session.

use std::cell::Cell;
use std::future::poll_fn;
use std::sync::Arc;
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::Relaxed;
use std::task::{Context, Poll};
use std::time::Duration;

use bytes::Bytes;
use compact_str::CompactString;
use http::HeaderValue;
use smallvec::SmallVec;
use tokio::time::Instant;

use super::Upstream;
use super::endpoint::{Endpoint, Ticket};
use super::exchange::{Event, Exchange, Head, Outgoing, Request};
use super::session::{Scope, Session};
use super::status::{self, Rejection};
use crate::limits::meter::Meter;
use crate::wire::answer::Format;
use crate::wire::failure::{Failure, Kind};
use crate::wire::reply::{self, code};
use crate::wire::revision::{Era, Revision};
use crate::wire::rope::Rope;
use crate::wire::splice::{self, Summary};
use crate::wire::sse::Bookmark;

pub struct Call<'a> {
    pub meter: Meter<'a>,
    upstream: &'a Upstream,
    scope: Scope,
    hop: Hop,
    ticket: Option<Ticket<'a>>,
    exchange: Option<Exchange>,
    /// The body of a rejection, which was read to tell what kind it is.
    unread: Option<Bytes>,
}

/// How requests are addressed.
pub(super) enum Hop {
    Modern,
    Initialize,
    Legacy(Arc<Session>),
}

/// The start of an answer.
pub struct Reply {
    pub status: u16,
    pub format: Format,
    pub length: Option<u64>,
    pub(super) session: Option<Box<HeaderValue>>,
}

impl<'a> Call<'a> {
    /// A client's call, which counts against the budget.
    pub fn new(upstream: &'a Upstream, scope: Scope) -> Self {
        Self {
            meter: Meter::new(Some(&upstream.share)),
            ..Self::own(upstream, scope, Hop::Modern)
        }
    }

    pub(super) fn own(upstream: &'a Upstream, scope: Scope, hop: Hop) -> Self {
        Self {
            meter: Meter::new(None),
            upstream,
            scope,
            hop,
            ticket: None,
            exchange: None,
            unread: None,
        }
    }

    /// Settles the era of the request, and opens a session if that needs one.
    pub async fn prepare(&mut self, client: Era) -> Result<Era, Failure> {
        if self.upstream.eras.for_client(client) == Era::Modern {
            return Ok(Era::Modern);
        }
        match self.upstream.session(self.scope).await {
            Ok(session) => self.hop = Hop::Legacy(session),
            Err(failure) if failure.kind == Kind::Protocol && self.upstream.eras.is_modern() => {
                self.upstream.eras.refused_initialize(Instant::now());
            }
            Err(failure) => return Err(failure),
        }
        Ok(self.era())
    }

    pub fn era(&self) -> Era {
        match self.hop {
            Hop::Modern => Era::Modern,
            Hop::Initialize | Hop::Legacy(_) => Era::Legacy,
        }
    }

    /// Sends the request, in a new session if the old one is lost, and waits for the answer to start.
    pub async fn send(&mut self, request: &Request<'_>) -> Result<Reply, Failure> {
        let mut renewed = false;
        loop {
            if let Some(reply) = self.attempt(request).await? {
                return Ok(reply);
            }
            if let Hop::Legacy(session) = &self.hop {
                session.is_lost.store(true, Relaxed);
            }
            if std::mem::replace(&mut renewed, true) {
                return Err(
                    Failure::unavailable("forgot a session that it had just opened")
                        .before_running(),
                );
            }
            (self.ticket, self.exchange) = (None, None);
            self.hop = Hop::Legacy(self.upstream.session(self.scope).await?);
        }
    }

    /// Asks a legacy server for the rest of a stream that it ended early. The call is not sent again.
    pub async fn resume(&mut self, bookmark: Bookmark) -> Result<(), Failure> {
        let refused =
            || Failure::unavailable("ended its stream before the answer, and would not resume it");
        let id = HeaderValue::from_bytes(&bookmark.last_event_id).map_err(|_| refused())?;
        let endpoint = self.endpoint().ok_or_else(refused)?;
        self.exchange.take().into_iter().for_each(Exchange::release);
        tokio::time::sleep(bookmark.retry.unwrap_or(DEFAULT_RETRY).max(MIN_RETRY)).await;

        let request = Request {
            last_event_id: Some(&id),
            ..Request::default()
        };
        // These failures say that the `GET` did not run. The call did.
        let started = endpoint
            .pool()
            .start(self.hop.address(&request), Instant::now())
            .await;
        let exchange = self
            .exchange
            .insert(started.map_err(|cause| refused().because(cause))?);
        let head = poll_fn(|cx| exchange.poll_head(cx, &mut self.meter)).await;
        match head.map_err(|cause| refused().because(cause))? {
            Head {
                status: 200,
                format: Some(Format::Events),
                ..
            } => Ok(()),
            head => Err(refused().because(format_args!("HTTP {}", head.status))),
        }
    }

    /// The next piece of the answer that is in hand.
    #[inline]
    pub fn next(&mut self) -> Result<Option<Event>, Failure> {
        match (self.unread.take(), &mut self.exchange) {
            (Some(body), _) => Ok(Some(Event::Data(body))),
            (None, Some(exchange)) => exchange.next(),
            (None, None) => Ok(Some(Event::End)),
        }
    }

    /// Takes in more of the answer, as the budget allows, and says whether there was plenty.
    pub fn poll_read(&mut self, cx: &mut Context<'_>) -> Poll<Result<bool, Failure>> {
        match &mut self.exchange {
            Some(exchange) => exchange.poll_read(cx, &mut self.meter),
            None => Poll::Ready(Ok(false)),
        }
    }

    /// Charges for all that is held while the client does not read.
    pub fn blocked(&mut self, besides: usize) {
        self.meter
            .blocked(besides + self.exchange.as_ref().map_or(0, Exchange::buffered));
    }

    /// The response is complete.
    pub fn succeed(&mut self) {
        if let Some(mut ticket) = self.ticket.take() {
            ticket.settle(None);
        }
        if let Some(exchange) = self.exchange.take() {
            exchange.release();
        }
    }

    /// Gives the call up, and tells the server so. `id` is the one that it was sent under.
    pub fn fail(&mut self, failure: &Failure, id: &str) {
        if self.exchange.is_some()
            && matches!(
                failure.kind,
                Kind::Canceled | Kind::Timeout | Kind::TooLarge
            )
        {
            self.tell(cancellation(id));
        }
        if let (Some(Exchange::Http2(exchange)), Kind::Timeout) = (&self.exchange, failure.kind) {
            exchange.distrust_if_unanswered();
        }
        if let Some(ticket) = &mut self.ticket {
            ticket.settle(Some(failure));
        }
        (self.ticket, self.exchange) = (None, None);
    }

    /// Hangs up on a legacy server, which does not cancel the call. The closure does.
    pub fn hang_up(&mut self, id: &str) -> Option<impl FnOnce() + Send + use<>> {
        let (Hop::Legacy(session), Some(ticket), Some(_)) =
            (&self.hop, self.ticket.take(), self.exchange.take())
        else {
            return None;
        };
        let (endpoint, session, message) =
            (ticket.endpoint.clone(), session.clone(), cancellation(id));
        Some(move || endpoint.errand(session.revision, session.id.clone(), message))
    }

    /// Answers a request that the server sent on this call's stream.
    pub fn answer_server(&self, request: &Summary) {
        if let Some(id) = &request.id {
            self.tell(match request.kind {
                Some(splice::Kind::Ping) => reply::result(id, |_| {}),
                _ => reply::error(
                    id,
                    code::METHOD_NOT_FOUND,
                    "This client takes no requests",
                    None,
                ),
            });
        }
    }

    pub(super) fn endpoint(&self) -> Option<&'a Arc<Endpoint>> {
        self.ticket.as_ref().map(|ticket| ticket.endpoint)
    }

    /// `None` if the request needs a new session, and has not run.
    pub(super) async fn attempt(
        &mut self,
        request: &Request<'_>,
    ) -> Result<Option<Reply>, Failure> {
        let Some(head) = self.reach(request).await? else {
            return Ok(None);
        };
        let mut reply = Reply {
            status: head.status,
            format: head.format.unwrap_or(Format::Json),
            length: head.length,
            session: None,
        };
        if !(200..300).contains(&head.status) {
            if let Some(failure) = status::failure(&head) {
                self.exchange.take().into_iter().for_each(Exchange::release);
                return Err(failure);
            }
            reply.format = Format::Json;
            return Ok(Box::pin(self.read_rejection(head.status))
                .await?
                .then_some(reply));
        }
        if head.format.is_none() {
            return Err(
                Failure::protocol("answered with neither JSON nor an event stream")
                    .because(format_args!("HTTP {}", head.status)),
            );
        }
        reply.session = head.session;
        Ok(Some(reply))
    }

    /// Sends the request to one replica after another, until one answers. `None` if the session's
    /// owner is out of reach and another replica could open a new one.
    async fn reach(&mut self, request: &Request<'_>) -> Result<Option<Head>, Failure> {
        let (mut tried, mut refusals, mut last) = (SmallVec::<[usize; 2]>::new(), 0, None);
        let has_replicas = self.upstream.endpoints.len() > 1;
        loop {
            // Discovery has a backoff of its own, and must not use up a breaker's probe.
            let now = Instant::now();
            let judged_at = (self.scope != Scope::Catalog).then_some(now);
            let picked = match self.owner() {
                None => self.upstream.pick(&tried, judged_at),
                Some(owner) if tried.is_empty() => {
                    owner.admit(judged_at, has_replicas).map_err(Some)
                }
                Some(_) => Err(None),
            };
            let ticket = match picked {
                Ok(ticket) => self.ticket.insert(ticket),
                Err(_) if has_replicas && self.owner().is_some() => return Ok(None),
                Err(wait) => return Err(last.unwrap_or_else(|| breaker_open().retry_after(wait))),
            };

            let failure = match ticket
                .endpoint
                .pool()
                .start(self.hop.address(request), now)
                .await
            {
                Err(failure) => failure,
                Ok(exchange) => {
                    let exchange = self.exchange.insert(exchange);
                    match poll_fn(|cx| exchange.poll_head(cx, &mut self.meter)).await {
                        Ok(head) => return Ok(Some(head)),
                        Err(failure) if !failure.retryable => return Err(failure),
                        Err(failure) if refusals == MAX_REFUSALS => failure,
                        Err(_) => {
                            (refusals, self.ticket, self.exchange) = (refusals + 1, None, None);
                            continue;
                        }
                    }
                }
            };
            ticket.settle(Some(&failure));
            tried.push(ticket.endpoint.key());
            (last, self.ticket, self.exchange) = (Some(failure), None, None);
        }
    }

    /// Whether the rejection is an error to pass on, rather than a lost session.
    async fn read_rejection(&mut self, status: u16) -> Result<bool, Failure> {
        let Some(mut exchange) = self.exchange.take() else {
            return Ok(false);
        };
        let body = exchange.collect(MAX_REJECTION).await?;
        exchange.release();
        match Rejection::of(status, &body, self.owner().is_some()) {
            Rejection::SessionLost => return Ok(false),
            Rejection::Error => self.unread = Some(body),
            Rejection::Failed(failure) => return Err(failure),
        }
        Ok(true)
    }

    /// The replica that holds this call's session.
    fn owner(&self) -> Option<&'a Arc<Endpoint>> {
        let Hop::Legacy(session) = &self.hop else {
            return None;
        };
        session.id.as_ref()?;
        self.upstream
            .endpoints
            .iter()
            .find(|endpoint| Arc::ptr_eq(endpoint, &session.owner))
    }

    /// Sends a message beside the call. A modern server takes none.
    fn tell(&self, message: Rope) {
        if let (Hop::Legacy(session), Some(endpoint)) = (&self.hop, self.endpoint()) {
            endpoint.errand(session.revision, session.id.clone(), message);
        }
    }
}

impl Hop {
    pub(super) fn address<'a>(&'a self, request: &'a Request<'a>) -> Outgoing<'a> {
        let (revision, session) = match self {
            Self::Modern => (Some(Revision::MODERN), None),
            Self::Initialize => (None, None),
            Self::Legacy(session) => (Some(session.revision), session.id.as_ref()),
        };
        Outgoing {
            request,
            revision,
            session,
        }
    }
}

/// A request id that this process has not used before. Threads draw them in blocks.
pub fn mint_id() -> CompactString {
    const BLOCK: u64 = 1024;
    static BLOCKS: AtomicU64 = AtomicU64::new(0);
    thread_local!(static LAST: Cell<u64> = const { Cell::new(0) });

    let id = match LAST.get() {
        last if last.is_multiple_of(BLOCK) => BLOCKS.fetch_add(BLOCK, Relaxed) + 1,
        last => last + 1,
    };
    LAST.set(id);
    itoa::Buffer::new().format(id).into()
}

fn cancellation(id: &str) -> Rope {
    let mut message =
        Rope::from(r#"{"jsonrpc":"2.0","method":"notifications/cancelled","params":{"requestId":"#);
    message.push(id);
    message.push("}}");
    message
}

fn breaker_open() -> Failure {
    Failure::unavailable("keeps failing, so its circuit breaker is open")
        .no_outage()
        .before_running()
}

const DEFAULT_RETRY: Duration = Duration::from_millis(500);
const MIN_RETRY: Duration = Duration::from_millis(50);
const MAX_REFUSALS: u8 = 3;
const MAX_REJECTION: usize = 256 * 1024;
