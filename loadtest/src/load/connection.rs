//! HTTP connections, opened on first use and again when the server has closed them.
//!
//! There is no pool and no retry: a request that fails is a failure to report.

use std::path::Path;
use std::sync::Arc;

use anyhow::{Context, Result, bail, ensure};
use bytes::Bytes;
use http::header::HOST;
use http::{HeaderValue, Method, Response, Uri};
use http_body_util::Full;
use hyper::body::Incoming;
use hyper::client::conn::{http1, http2};
use hyper_util::rt::{TokioExecutor, TokioIo};
use rustls::pki_types::ServerName;
use tokio::io::{AsyncRead, AsyncWrite};
use tokio::net::TcpStream;
use tokio::sync::Mutex;
use tokio_rustls::TlsConnector;

use crate::tls;

pub(super) type Request = http::Request<Full<Bytes>>;

#[derive(Clone, Copy, Debug, Eq, PartialEq)]
pub(crate) enum Protocol {
    Http1,
    /// By ALPN over TLS, by prior knowledge in the clear. `streams` clients share a connection.
    Http2 {
        streams: usize,
    },
}

impl Protocol {
    fn alpn(self) -> &'static [u8] {
        match self {
            Self::Http1 => b"http/1.1",
            Self::Http2 { .. } => b"h2",
        }
    }
}

/// A URL, and how to reach it.
pub(super) struct Endpoint {
    url: Uri,
    authority: HeaderValue,
    host: String,
    port: u16,
    protocol: Protocol,
    tls: Option<TlsConnector>,
}

impl Endpoint {
    pub(super) fn new(url: &str, protocol: Protocol, ca_file: Option<&Path>) -> Result<Arc<Self>> {
        let url: Uri = url.parse().with_context(|| format!("bad URL {url:?}"))?;
        let (authority, tls, default_port) = match (url.scheme_str(), url.authority()) {
            (Some("http"), Some(authority)) => (authority, None, 80),
            (Some("https"), Some(authority)) => {
                let tls = tls::connector(ca_file, protocol.alpn())?;
                (authority, Some(tls), 443)
            }
            _ => bail!("the URL must start with http:// or https://"),
        };
        Ok(Arc::new(Self {
            authority: authority.as_str().try_into()?,
            host: authority.host().trim_matches(['[', ']']).to_owned(),
            port: authority.port_u16().unwrap_or(default_port),
            url,
            protocol,
            tls,
        }))
    }

    /// A connection for each of `clients`, which HTTP/2 shares among them.
    pub(super) fn connections(self: &Arc<Self>, clients: usize) -> Vec<Connection> {
        let mut shared = Arc::new(Mutex::new(None));
        (0..clients)
            .map(|n| Connection {
                endpoint: self.clone(),
                sender: match self.protocol {
                    Protocol::Http1 => Sender::Http1(None),
                    Protocol::Http2 { streams } => {
                        if n.is_multiple_of(streams) {
                            shared = Arc::new(Mutex::new(None));
                        }
                        Sender::Http2(shared.clone())
                    }
                },
            })
            .collect()
    }

    async fn http1(&self) -> Result<http1::SendRequest<Full<Bytes>>> {
        let (sender, driver) = http1::handshake(self.dial().await?).await?;
        tokio::spawn(driver);
        Ok(sender)
    }

    async fn http2(&self) -> Result<http2::SendRequest<Full<Bytes>>> {
        let (sender, driver) = http2::handshake(TokioExecutor::new(), self.dial().await?).await?;
        tokio::spawn(driver);
        Ok(sender)
    }

    async fn dial(&self) -> Result<TokioIo<Box<dyn Io>>> {
        let tcp = (TcpStream::connect((self.host.as_str(), self.port)).await)
            .with_context(|| format!("cannot connect to {}:{}", self.host, self.port))?;
        tcp.set_nodelay(true)?;
        let Some(tls) = &self.tls else {
            return Ok(TokioIo::new(Box::new(tcp)));
        };

        let name = ServerName::try_from(self.host.clone())?;
        let stream = tls.connect(name, tcp).await.context("TLS failed")?;
        ensure!(
            self.protocol == Protocol::Http1 || stream.get_ref().1.alpn_protocol().is_some(),
            "the server does not offer HTTP/2"
        );
        Ok(TokioIo::new(Box::new(stream)))
    }
}

/// One client's way to an endpoint.
pub(super) struct Connection {
    endpoint: Arc<Endpoint>,
    sender: Sender,
}

impl Connection {
    pub(super) async fn post(&mut self, mut request: Request) -> Result<Response<Incoming>> {
        let endpoint = &self.endpoint;
        *request.method_mut() = Method::POST;
        let response = match &mut self.sender {
            Sender::Http1(slot) => {
                if let Some(path) = endpoint.url.path_and_query() {
                    *request.uri_mut() = path.clone().into();
                }
                let headers = request.headers_mut();
                headers.insert(HOST, endpoint.authority.clone());

                if let Some(sender) = slot
                    && sender.ready().await.is_err()
                {
                    *slot = None;
                }
                let sender = match slot {
                    Some(sender) => sender,
                    None => slot.insert(endpoint.http1().await?),
                };
                sender.send_request(request).await
            }
            Sender::Http2(shared) => {
                *request.uri_mut() = endpoint.url.clone();

                let mut slot = shared.lock().await;
                let sender = match &mut *slot {
                    Some(sender) if !sender.is_closed() => sender,
                    _ => slot.insert(endpoint.http2().await?),
                };
                let response = sender.send_request(request);
                drop(slot);
                response.await
            }
        };
        Ok(response?)
    }
}

enum Sender {
    Http1(Option<http1::SendRequest<Full<Bytes>>>),
    Http2(Arc<Mutex<Option<http2::SendRequest<Full<Bytes>>>>>),
}

trait Io: AsyncRead + AsyncWrite + Send + Unpin {}

impl<T: AsyncRead + AsyncWrite + Send + Unpin> Io for T {}
