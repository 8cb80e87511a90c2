//! One request at the mock, and every way to answer it, well or badly.

use std::convert::Infallible;
use std::fmt::Display;
use std::io::Write;
use std::net::{Shutdown, TcpStream};
use std::sync::Arc;
use std::time::Duration;

use bytes::Bytes;
use futures_util::stream;
use http::Response;
use http_body_util::combinators::UnsyncBoxBody;
use http_body_util::{BodyExt, Full, StreamBody};
use hyper::body::Frame;
use serde_json::Value;
use tokio::sync::{mpsc, oneshot};
use tokio::time::timeout;

use super::Request;
use crate::support::{
    EVENT_STREAM, JSON, KIB, META_SUBSCRIPTION, MIB, eventually, notification, progress_of, within,
};

/// Dropping an exchange ends its body cleanly, or breaks it off if it has no head yet.
pub struct Exchange {
    pub request: Arc<Request>,
    head: Option<oneshot::Sender<Outcome>>,
    body: Option<mpsc::Sender<Bytes>>,
    socket: Arc<TcpStream>,
}

impl Exchange {
    pub(super) fn new(
        request: Arc<Request>,
        socket: Arc<TcpStream>,
    ) -> (Self, oneshot::Receiver<Outcome>) {
        let (head, outcome) = oneshot::channel();
        let exchange = Self {
            request,
            head: Some(head),
            body: None,
            socket,
        };
        (exchange, outcome)
    }

    /// The text of a response to this request.
    pub fn message(&self, member: &str, value: impl Display) -> String {
        let id = self.request.id();
        format!(r#"{{"jsonrpc":"2.0","id":{id},"{member}":{value}}}"#)
    }

    /// A response in which a tool says `text`.
    pub fn saying(&self, text: &str) -> String {
        format!("{}{text}{CLOSING}", self.opening())
    }

    /// Such a response up to its text. [`CLOSING`] is the rest.
    pub fn opening(&self) -> String {
        let start = self.message("result", r#"{"content":[{"type":"text","text":""#);
        start.strip_suffix('}').unwrap().into()
    }

    /// A progress report under this request's token.
    pub fn progress(&self, step: u32) -> Value {
        progress_of(&self.request.envelope.params.meta["progressToken"], step)
    }

    pub fn say(self, text: &str) {
        let body = self.saying(text);
        self.respond(200, JSON, body);
    }

    pub fn result(self, result: impl Display) {
        let body = self.message("result", result);
        self.respond(200, JSON, body);
    }

    pub fn error(self, status: u16, error: impl Display) {
        let body = self.message("error", error);
        self.respond(status, JSON, body);
    }

    /// Answers with a status that explains itself in plain text.
    pub fn status(self, status: u16) {
        self.respond(status, "text/plain", format!("status {status}"));
    }

    /// Answers with a body of declared length.
    pub fn respond(self, status: u16, content_type: &str, body: impl Into<Bytes>) {
        self.respond_with(status, &[("content-type", content_type)], body);
    }

    pub fn respond_with(mut self, status: u16, headers: &[(&str, &str)], body: impl Into<Bytes>) {
        self.send_head(status, headers, Full::new(body.into()).boxed_unsync());
    }

    /// Sends the head of a body of unknown length.
    pub fn begin(&mut self, content_type: &str) {
        self.begin_with(&[("content-type", content_type)]);
    }

    /// Sends the head of a JSON body of declared length.
    pub fn declare(&mut self, length: usize) {
        let length = length.to_string();
        self.begin_with(&[("content-type", JSON), ("content-length", &length)]);
    }

    /// Sends one chunk, unless weir has hung up.
    pub async fn write(&self, bytes: impl AsRef<[u8]>) {
        let chunk = Bytes::copy_from_slice(bytes.as_ref());
        _ = within("room to write", self.body.as_ref().unwrap().send(chunk)).await;
    }

    /// Sends one event, after a head if there has been none.
    pub async fn event(&mut self, data: impl Display) {
        if self.head.is_some() {
            self.begin(EVENT_STREAM);
        }
        self.write(format!("event: message\ndata: {data}\n\n"))
            .await;
    }

    /// Sends `notifications/{name}`, under the subscription's id if this is one.
    pub async fn notify(&mut self, name: &str, mut params: Value) {
        if self.request.method() == "subscriptions/listen" {
            params["_meta"][META_SUBSCRIPTION] = self.request.json()["id"].take();
        }
        self.event(notification(&format!("notifications/{name}"), params))
            .await;
    }

    /// Ends an event stream with a response in which a tool says `text`.
    pub async fn conclude(mut self, text: &str) {
        self.event(self.saying(text)).await;
    }

    /// Ends a JSON body that has begun a tool's text, with the `rest` of that text.
    pub async fn end(self, rest: &str) {
        self.write(format!("{rest}{CLOSING}")).await;
    }

    /// Sends a tool's text until weir stops reading. Returns how much it sent.
    pub async fn flood(&mut self) -> usize {
        if self.head.is_some() {
            self.begin(JSON);
            self.write(self.opening()).await;
        }
        let chunk = Bytes::from("x".repeat(64 * KIB));
        let body = self.body.as_ref().unwrap();
        let mut sent = 0;
        while let Ok(Ok(())) = timeout(STALL, body.send(chunk.clone())).await {
            sent += chunk.len();
            assert!(sent < BEYOND_SOCKET_BUFFERS, "no backpressure");
        }
        sent
    }

    /// Writes a few bytes straight to the socket.
    pub fn raw(&self, bytes: impl AsRef<[u8]>) {
        _ = self.socket.as_ref().write_all(bytes.as_ref());
    }

    /// Closes the whole connection.
    pub fn hang_up(self) {
        _ = self.socket.shutdown(Shutdown::Both);
    }

    /// Resets an HTTP/2 stream.
    pub fn reset(mut self, reason: h2::Reason) {
        _ = self.head.take().unwrap().send(Err(reason.into()));
    }

    /// Whether weir has closed the connection or reset the stream.
    pub fn is_abandoned(&self) -> bool {
        match (&self.head, &self.body) {
            (Some(head), _) => head.is_closed(),
            (None, body) => body.as_ref().unwrap().is_closed(),
        }
    }

    pub async fn abandoned(&self) {
        eventually("weir to abandon the request", async || self.is_abandoned()).await;
    }

    fn begin_with(&mut self, headers: &[(&str, &str)]) {
        let (body, mut chunks) = mpsc::channel(1);
        self.body = Some(body);
        let frames = stream::poll_fn(move |context| {
            let chunk = chunks.poll_recv(context);
            chunk.map(|chunk| chunk.map(Frame::data).map(Ok))
        });
        self.send_head(200, headers, StreamBody::new(frames).boxed_unsync());
    }

    fn send_head(&mut self, status: u16, headers: &[(&str, &str)], body: Body) {
        let mut response = Response::builder().status(status);
        for &(name, value) in headers {
            response = response.header(name, value);
        }
        let head = self.head.take().expect("a second head");
        _ = head.send(Ok(response.body(body).unwrap()));
    }
}

pub(super) type Outcome = Result<Response<Body>, h2::Error>;
type Body = UnsyncBoxBody<Bytes, Infallible>;

pub const CLOSING: &str = r#""}]}}"#;

/// A busy machine can fake a stall, which makes a test weaker but cannot fail it.
const STALL: Duration = Duration::from_millis(300);
const BEYOND_SOCKET_BUFFERS: usize = 96 * MIB;
