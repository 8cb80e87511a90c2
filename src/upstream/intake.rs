//! Gathers the messages of a stream that is not one call's own, and hands each to its board.

use std::pin::pin;
use std::sync::Arc;
use std::time::Duration;

use bytes::Bytes;

use super::board::Board;
use crate::limits::budget::{Hold, MIN_WINDOW};
use crate::wire::answer;
use crate::wire::failure::Failure;
use crate::wire::rope::Rope;
use crate::wire::splice::{Kind, Malformed, Rules, Splice};

pub struct Intake {
    board: Arc<Board>,
    message: Message,
}

#[derive(Default)]
struct Message {
    /// Only its summary is used.
    splice: Splice,
    text: Rope,
    size: u64,
    /// Looked up once the message is longer than a window.
    max_size: Option<u64>,
    hold: Hold,
    is_malformed: bool,
}

impl Intake {
    pub fn new(board: Arc<Board>) -> Self {
        Self {
            board,
            message: Message::default(),
        }
    }

    /// Takes the next part of a message. One that passes its limit is only scanned for its id.
    pub async fn push(&mut self, piece: Bytes) {
        self.board.hear();
        self.message.size += piece.len() as u64;
        if self.message.size > MIN_WINDOW as u64 && self.message.max_size.is_none() {
            self.await_room().await;
            self.message.max_size = Some(self.board.max_size());
        }

        let (message, rules) = (&mut self.message, Rules::default());
        message.is_malformed = message.is_malformed
            || (message.splice)
                .feed(&piece, 0..piece.len(), &rules, &mut Rope::default())
                .is_err();
        if message.is_too_large() {
            (message.text, message.hold) = Default::default();
        } else {
            message.text.push_bytes(piece);
            message.hold.grow(&self.board.hub.share, message.text.len());
        }
    }

    /// Ends the message. Returns it if it was not JSON-RPC at all.
    pub fn end(&mut self) -> Option<Rope> {
        let mut message = std::mem::take(&mut self.message);
        let so_far = message.splice.summary().clone();
        let summary = match message.is_malformed {
            true => Err(Malformed),
            false => message.splice.finish(),
        };
        let is_response = so_far.kind.is_some_and(Kind::is_response);
        match summary {
            Ok(None) => {}
            Ok(Some(summary)) if !message.is_too_large() => {
                self.board.sort(&summary, message.text, message.hold);
            }
            Ok(Some(summary)) if is_response => self.board.spoil(&summary, answer::too_large()),
            Ok(Some(summary)) => self.board.asker().decline(&summary),
            Err(Malformed) if is_response && so_far.id.is_some() => {
                let failure = Failure::protocol("sent something that is not a JSON-RPC answer");
                self.board.spoil(&so_far, failure);
            }
            Err(Malformed) => return Some(message.text),
        }
        None
    }

    /// Drops a message that was cut short.
    pub fn discard(&mut self) {
        self.message = Message::default();
    }

    /// The stream stops only when the upstream's share is spent, and so new calls are refused too.
    async fn await_room(&mut self) {
        let share = &self.board.hub.share;
        self.message.hold = Hold::default();
        if !share.has_room(MIN_WINDOW) {
            let mut granted = pin!(share.reserve(MIN_WINDOW));
            // A server that weir is not reading is not hung.
            let pulse = self.board.hub.heartbeat.min(Duration::from_secs(1)) / 2;
            while tokio::time::timeout(pulse, &mut granted).await.is_err() {
                self.board.hear();
            }
        }
    }
}

impl Message {
    fn is_too_large(&self) -> bool {
        self.max_size.is_some_and(|max_size| self.size > max_size)
    }
}
