//! Splits the bytes of an HTTP/1 connection into messages with weir's framing and with hyper's,
//! and panics if they disagree. The fuzz targets and the property tests both call it.
//!
//! weir may stop sooner than hyper, because it is stricter. It may never go further, or see a
//! different message.

use std::convert::Infallible;
use std::pin::Pin;
use std::sync::Mutex;
use std::task::{Context, Poll};

use bytes::{Buf, Bytes};
use http_body_util::{BodyExt, Empty};
use hyper::body::Incoming;
use hyper::service::service_fn;
use hyper::{Request, Response, Uri};
use hyper_util::rt::TokioIo;
use tokio::io::{AsyncRead, AsyncWrite, ReadBuf};
use weir::internals::{Body, Piece, RequestHead, ResponseHead};

/// A method or a status, and a body.
pub type Message = (String, Vec<u8>);

/// Returns the requests that weir takes. It gets the bodies `step` bytes at a time.
pub fn requests(stream: &[u8], step: usize) -> Vec<Message> {
    let mut input = Bytes::copy_from_slice(stream);
    let mut ours = Vec::new();
    while let Ok(Some(head)) = RequestHead::parse(&input.clone(), |_, _| {}) {
        // weir serves neither tunnels nor odd targets, whatever their framing.
        let target = input.trim_ascii_start().split(|byte| *byte == b' ').nth(1);
        if head.method == "CONNECT" || Uri::try_from(target.unwrap_or_default()).is_err() {
            break;
        }
        input.advance(head.size);
        let Some(body) = read_body(head.body, &mut input, step) else {
            break;
        };
        ours.push((head.method.to_owned(), body));
        if !head.keeps_alive {
            break;
        }
    }

    let theirs = Mutex::new(Vec::new());
    let service = service_fn(async |request: Request<Incoming>| {
        let method = request.method().to_string();
        if let Ok(body) = request.into_body().collect().await {
            theirs
                .lock()
                .unwrap()
                .push((method, body.to_bytes().to_vec()));
        }
        Ok::<_, Infallible>(Response::new(Empty::<Bytes>::new()))
    });
    let mut server = hyper::server::conn::http1::Builder::new();
    server.half_close(true).max_headers(MAX_HEADERS);
    let _ = block_on(server.serve_connection(TokioIo::new(Script::new(stream, true)), service));
    let theirs = theirs.into_inner().unwrap();
    assert!(
        theirs.starts_with(&ours),
        "weir saw {ours:?}, hyper {theirs:?}"
    );
    ours
}

/// Returns the response that weir takes.
pub fn response(stream: &[u8], step: usize) -> Option<Message> {
    let mut input = Bytes::copy_from_slice(stream);
    let ours = loop {
        let head = ResponseHead::parse(&input, |_, _| {}).ok()??;
        input.advance(head.size);
        if !head.is_interim() {
            break (
                head.status.to_string(),
                read_body(head.body, &mut input, step)?,
            );
        }
    };

    let theirs = block_on(async {
        let mut client = hyper::client::conn::http1::Builder::new();
        let io = TokioIo::new(Script::new(stream, false));
        let (mut sender, connection) = client.max_headers(MAX_HEADERS).handshake(io).await?;
        tokio::spawn(connection);
        let request = Request::post("/").body(Empty::<Bytes>::new()).unwrap();
        let (head, body) = sender.send_request(request).await?.into_parts();
        hyper::Result::Ok((
            head.status.as_u16().to_string(),
            body.collect().await?.to_bytes().to_vec(),
        ))
    });
    assert_eq!(Ok(&ours), theirs.as_ref().map_err(ToString::to_string));
    Some(ours)
}

/// `None` if the body is malformed or cut short.
fn read_body(mut body: Body, input: &mut Bytes, step: usize) -> Option<Vec<u8>> {
    let mut data = Vec::new();
    loop {
        let mut piece = input.slice(..input.len().min(step));
        let offered = piece.len();
        let next = body.next(&mut piece).ok()?;
        input.advance(offered - piece.len());
        match next {
            Some(Piece::Data(bytes)) => data.extend(bytes),
            Some(Piece::End) => return Some(data),
            None if input.is_empty() => return body.ends_on_close().then_some(data),
            None => {}
        }
    }
}

fn block_on<F: Future>(future: F) -> F::Output {
    tokio::runtime::Builder::new_current_thread()
        .build()
        .unwrap()
        .block_on(future)
}

/// A peer that says its piece, then closes, and takes whatever it is sent.
struct Script {
    unread: Bytes,
    /// A server waits until it has been written to.
    may_speak: bool,
}

impl Script {
    fn new(stream: &[u8], may_speak: bool) -> Self {
        Self {
            unread: Bytes::copy_from_slice(stream),
            may_speak,
        }
    }
}

impl AsyncRead for Script {
    fn poll_read(
        mut self: Pin<&mut Self>,
        cx: &mut Context<'_>,
        buf: &mut ReadBuf<'_>,
    ) -> Poll<std::io::Result<()>> {
        if !self.may_speak {
            cx.waker().wake_by_ref();
            return Poll::Pending;
        }
        let count = self.unread.len().min(buf.remaining());
        buf.put_slice(&self.unread.split_to(count));
        Poll::Ready(Ok(()))
    }
}

impl AsyncWrite for Script {
    fn poll_write(
        mut self: Pin<&mut Self>,
        _: &mut Context<'_>,
        buf: &[u8],
    ) -> Poll<std::io::Result<usize>> {
        self.may_speak = true;
        Poll::Ready(Ok(buf.len()))
    }

    fn poll_flush(self: Pin<&mut Self>, _: &mut Context<'_>) -> Poll<std::io::Result<()>> {
        Poll::Ready(Ok(()))
    }

    fn poll_shutdown(self: Pin<&mut Self>, _: &mut Context<'_>) -> Poll<std::io::Result<()>> {
        Poll::Ready(Ok(()))
    }
}

const MAX_HEADERS: usize = 128;
