//! The mock's HTTP side: HTTP/1.1 and HTTP/2, in the clear or over TLS.

use std::net::{TcpListener, TcpStream};
use std::sync::Arc;

use h2::Reason;
use http_body_util::BodyExt;
use hyper::body::Incoming;
use hyper::service::service_fn;
use hyper_util::rt::{TokioExecutor, TokioIo};
use hyper_util::server::conn::auto;
use parking_lot::Mutex;
use tokio_rustls::TlsAcceptor;

use super::exchange::Outcome;
use super::{Exchange, Request, State};
use crate::support::connection::Stream;

pub(super) async fn accept(listener: TcpListener, state: Arc<Mutex<State>>) {
    let listener = tokio::net::TcpListener::from_std(listener).unwrap();
    while let Ok((stream, _)) = listener.accept().await {
        stream.set_nodelay(true).unwrap();
        tokio::spawn(serve(stream.into_std().unwrap(), state.clone()));
    }
}

async fn serve(socket: TcpStream, state: Arc<Mutex<State>>) {
    // hyper gets a duplicate, so that a test can write or close behind its back.
    let stream = tokio::net::TcpStream::from_std(socket.try_clone().unwrap()).unwrap();
    let socket = Arc::new(socket);
    let (number, tls) = {
        let mut state = state.lock();
        state.connections.push(Arc::downgrade(&socket));
        (state.connections.len(), state.script.tls.clone())
    };
    let stream: Box<dyn Stream> = match tls {
        None => Box::new(stream),
        Some(config) => match TlsAcceptor::from(config).accept(stream).await {
            Ok(stream) => Box::new(stream),
            Err(_) => return,
        },
    };
    let service = service_fn(|request| handle(request, number, socket.clone(), state.clone()));
    // Broken connections are what many tests are about.
    _ = auto::Builder::new(TokioExecutor::new())
        .http2()
        .max_concurrent_streams(MAX_STREAMS)
        .serve_connection(TokioIo::new(stream), service)
        .await;
}

async fn handle(
    request: http::Request<Incoming>,
    connection: usize,
    socket: Arc<TcpStream>,
    state: Arc<Mutex<State>>,
) -> Outcome {
    let (head, body) = request.into_parts();
    let body = body.collect().await.map_err(|_| Reason::CANCEL)?;
    let request = Arc::new(Request::new(head, &body.to_bytes(), connection));
    state.lock().requests.push(request.clone());
    let (exchange, outcome) = Exchange::new(request, socket);
    state.lock().receive(exchange);
    outcome.await.map_err(|_| Reason::INTERNAL_ERROR)?
}

/// For each HTTP/2 connection.
pub const MAX_STREAMS: u32 = 16;
