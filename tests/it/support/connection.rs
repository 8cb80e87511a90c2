//! HTTP connections to weir, over every kind of listener.

use std::io;
use std::sync::Arc;

use bytes::Bytes;
use futures_util::FutureExt;
use http::Request;
use http_body_util::Full;
use hyper::client::conn::{http1, http2};
use hyper_util::rt::{TokioExecutor, TokioIo};
use rustls::ClientConfig;
use tokio::io::{AsyncRead, AsyncWrite};
use tokio::net::{TcpSocket, UnixStream};
use tokio_rustls::TlsConnector;

use super::answer::Reply;
use super::{Answer, KIB, Pending, Post};

/// A listener, and how to speak to it.
#[derive(Clone)]
pub struct Endpoint {
    address: String,
    /// Without TLS only: with it, ALPN decides.
    http2: bool,
    tls: Option<Arc<ClientConfig>>,
}

impl Endpoint {
    pub fn http1(address: String) -> Self {
        Self {
            address,
            http2: false,
            tls: None,
        }
    }

    pub fn h2c(address: String) -> Self {
        Self {
            http2: true,
            ..Self::http1(address)
        }
    }

    pub fn tls(address: String, config: Arc<ClientConfig>) -> Self {
        Self {
            tls: Some(config),
            ..Self::http1(address)
        }
    }

    pub async fn connect(&self) -> io::Result<Connection> {
        let mut stream = self.open().await?;
        let mut http2 = self.http2;
        if let Some(config) = &self.tls {
            let name = "localhost".try_into().unwrap();
            let connector = TlsConnector::from(config.clone());
            let secured = connector.connect(name, stream).await?;
            http2 = secured.get_ref().1.alpn_protocol() == Some(b"h2");
            stream = Box::new(secured);
        }

        let io = TokioIo::new(stream);
        let sender = if http2 {
            let handshake = http2::handshake(TokioExecutor::new(), io);
            let (sender, driver) = handshake.await.map_err(io::Error::other)?;
            tokio::spawn(driver);
            Sender::Http2(sender)
        } else {
            let (sender, driver) = http1::handshake(io).await.map_err(io::Error::other)?;
            tokio::spawn(driver);
            Sender::Http1(sender)
        };
        let scheme = if self.tls.is_some() { "https" } else { "http" };
        Ok(Connection { sender, scheme })
    }

    pub(super) fn host(&self) -> &str {
        match self.address.starts_with("unix:") {
            true => "localhost",
            false => &self.address,
        }
    }

    pub(super) async fn open(&self) -> io::Result<Box<dyn Stream>> {
        if let Some(path) = self.address.strip_prefix("unix:") {
            return Ok(Box::new(UnixStream::connect(path).await?));
        }
        let socket = TcpSocket::new_v4()?;
        // A fixed buffer makes weir feel a reader that pauses sooner.
        socket.set_recv_buffer_size(256 * KIB as u32)?;
        let stream = socket.connect(self.address.parse().unwrap()).await?;
        stream.set_nodelay(true)?;
        Ok(Box::new(stream))
    }
}

/// One connection, for tests that care which requests share it.
pub struct Connection {
    sender: Sender,
    scheme: &'static str,
}

impl Connection {
    pub fn is_http2(&self) -> bool {
        matches!(self.sender, Sender::Http2(_))
    }

    pub async fn start(&mut self, post: Post) -> Pending {
        let mut request = Request::builder().method(post.verb);
        *request.headers_mut().unwrap() = post.headers;
        let body = Full::from(post.body);
        let response = match &mut self.sender {
            Sender::Http1(sender) => {
                sender.ready().await.expect("the connection was closed");
                let request = request.uri(post.path).header("host", post.host);
                sender.send_request(request.body(body).unwrap()).boxed()
            }
            Sender::Http2(sender) => {
                let request = request.uri(format!("{}://{}{}", self.scheme, post.host, post.path));
                sender.send_request(request.body(body).unwrap()).boxed()
            }
        };
        Pending::spawn(async { Reply::new(response.await.expect("no response"), post.id) })
    }

    pub async fn send(&mut self, post: Post) -> Answer {
        self.start(post).await.answer().await
    }
}

enum Sender {
    Http1(http1::SendRequest<Full<Bytes>>),
    Http2(http2::SendRequest<Full<Bytes>>),
}

pub(super) trait Stream: AsyncRead + AsyncWrite + Send + Unpin {}

impl<T: AsyncRead + AsyncWrite + Send + Unpin> Stream for T {}
