//! What stdio, WebSocket and HTTP+SSE have in common.

use std::sync::Arc;
use std::task::{Context, Poll, ready};

use tokio::time::sleep;

use super::board::{Board, Letter, Seat};
use super::exchange::{Event, Head};
use crate::limits::meter::Meter;
use crate::wire::answer::Format;
use crate::wire::failure::Failure;
use crate::wire::rope::Rope;
use crate::wire::{reply, sse};

/// One call's messages, in the shape that an HTTP server would give them: a JSON body if the
/// response comes first, and else events.
pub struct Exchange {
    seat: Seat,
    data: Rope,
    is_ended: bool,
}

impl Exchange {
    pub fn new(seat: Seat) -> Self {
        Self {
            seat,
            data: Rope::default(),
            is_ended: false,
        }
    }

    pub fn poll_head(
        &mut self,
        cx: &mut Context<'_>,
        meter: &mut Meter<'_>,
    ) -> Poll<Result<Head, Failure>> {
        let letter = ready!(self.seat.poll_letter(cx))?;
        let (format, length) = match letter.is_response {
            true => (Format::Json, Some(letter.text.len() as u64)),
            false => (Format::Events, None),
        };
        self.load(letter, format, meter);
        Poll::Ready(Ok(Head {
            status: 200,
            format: Some(format),
            length,
            ..Head::default()
        }))
    }

    pub fn poll_read(
        &mut self,
        cx: &mut Context<'_>,
        meter: &mut Meter<'_>,
    ) -> Poll<Result<bool, Failure>> {
        let letter = ready!(self.seat.poll_letter(cx))?;
        self.load(letter, Format::Events, meter);
        Poll::Ready(Ok(false))
    }

    pub fn next(&mut self) -> Option<Event> {
        let end = || self.is_ended.then_some(Event::End);
        self.data.pop().map(Event::Data).or_else(end)
    }

    fn load(&mut self, mut letter: Letter, format: Format, meter: &mut Meter<'_>) {
        self.is_ended = letter.is_response;
        meter.adopt_whole(letter.hold);
        if format == Format::Json {
            self.data = letter.text;
            return;
        }
        self.data.push(sse::EVENT_START);
        while let Some(piece) = letter.text.pop() {
            sse::push_data(&mut self.data, &piece);
        }
        self.data.push(sse::EVENT_END);
    }
}

/// Runs a channel's `traffic` until it fails, the server hangs, or weir ends the session. Returns
/// the failure in the first two cases.
pub async fn run(board: &Arc<Board>, traffic: impl Future<Output = Failure>) -> Option<Failure> {
    let failure = tokio::select! {
        biased;
        () = board.ended.cancelled() => None,
        failure = traffic => Some(failure),
        () = hang(board) => Some(Failure::unavailable("stopped answering, and was replaced")),
    };
    let ended = || Failure::unavailable("had its session ended by weir").no_outage();
    board.close(failure.clone().unwrap_or_else(ended));
    failure
}

/// Like [`run`], for a connection.
pub async fn run_connection(board: Arc<Board>, traffic: impl Future<Output = Failure>) {
    if let Some(failure) = run(&board, traffic).await
        && board.hub.log.admit().is_some()
    {
        let (upstream, reason) = (&*board.hub.name, failure.to_string());
        tracing::warn!(upstream, reason, "connection lost");
    }
}

/// Ready once the server has ignored a ping with nothing else to do. One that works on a single
/// thread cannot answer while it runs an earlier call, and that call has a deadline of its own.
async fn hang(board: &Board) {
    loop {
        let heard = board.heard();
        sleep(board.hub.heartbeat).await;
        if board.heard() != heard {
            continue;
        }
        let mut earlier = board.unanswered();
        // A modern server has no such method, but its refusal is a sign of life too.
        board.tell(reply::request(Some(r#""weir-ping""#), "ping", None));
        loop {
            let was_free = earlier.is_empty();
            sleep(board.hub.heartbeat).await;
            if board.heard() != heard {
                break;
            }
            if was_free {
                return;
            }
            let unanswered = board.unanswered();
            earlier.retain(|id| unanswered.binary_search(id).is_ok());
        }
    }
}
