//! The mock's response body.

use std::collections::VecDeque;
use std::io;
use std::pin::Pin;
use std::task::{Context, Poll};

use bytes::Bytes;
use hyper::body::{Frame, SizeHint};
use tokio::sync::mpsc;

pub(super) enum Body {
    /// Pieces in hand, sent under a `Content-Length`.
    Sized(VecDeque<Bytes>),
    /// Pieces in hand, sent as a stream of unknown length.
    Chunked(VecDeque<Bytes>),
    /// Pieces still to come. An error breaks the stream off.
    Live(mpsc::Receiver<io::Result<Bytes>>),
}

impl Body {
    pub(super) fn empty() -> Self {
        Self::Sized(VecDeque::new())
    }

    pub(super) fn whole(bytes: impl Into<Bytes>) -> Self {
        Self::Sized([bytes.into()].into())
    }

    /// A body that `produce` fills. The producer is dropped as soon as the reader leaves.
    pub(super) fn live<F>(produce: impl FnOnce(Feed) -> F) -> Self
    where
        F: Future<Output = ()> + Send + 'static,
    {
        let (sender, receiver) = mpsc::channel(1);
        let producer = produce(Feed(sender.clone()));
        tokio::spawn(async move {
            tokio::select! {
                () = producer => {}
                () = sender.closed() => {}
            }
        });
        Self::Live(receiver)
    }
}

impl hyper::body::Body for Body {
    type Data = Bytes;
    type Error = io::Error;

    fn poll_frame(
        self: Pin<&mut Self>,
        cx: &mut Context<'_>,
    ) -> Poll<Option<io::Result<Frame<Bytes>>>> {
        match self.get_mut() {
            Self::Sized(pieces) | Self::Chunked(pieces) => Poll::Ready(pieces.pop_front().map(Ok)),
            Self::Live(pieces) => pieces.poll_recv(cx),
        }
        .map_ok(Frame::data)
    }

    fn is_end_stream(&self) -> bool {
        matches!(self, Self::Sized(pieces) | Self::Chunked(pieces) if pieces.is_empty())
    }

    fn size_hint(&self) -> SizeHint {
        match self {
            Self::Sized(pieces) => {
                SizeHint::with_exact(pieces.iter().map(|piece| piece.len() as u64).sum())
            }
            Self::Chunked(_) | Self::Live(_) => SizeHint::new(),
        }
    }
}

/// The writing end of a live body.
pub(super) struct Feed(mpsc::Sender<io::Result<Bytes>>);

impl Feed {
    pub(super) async fn send(&self, piece: impl Into<Bytes>) {
        if self.0.send(Ok(piece.into())).await.is_err() {
            // An endless producer would otherwise never yield, and so never be dropped.
            std::future::pending().await
        }
    }

    /// Closes the connection (HTTP/1.1) or resets the stream (HTTP/2).
    pub(super) async fn abort(self) {
        _ = self
            .0
            .send(Err(io::ErrorKind::ConnectionReset.into()))
            .await;
    }
}
