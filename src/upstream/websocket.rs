//! The WebSocket transport: one message in each text frame, under the subprotocol `mcp`.

use std::sync::Arc;

use futures_util::{SinkExt, StreamExt};
use http::{HeaderValue, header};
use tokio::time::timeout;
use tokio_tungstenite::tungstenite::client::IntoClientRequest;
use tokio_tungstenite::tungstenite::protocol::WebSocketConfig;
use tokio_tungstenite::tungstenite::{Error, Message};

use super::board::Board;
use super::credential::Key;
use super::endpoint::Endpoint;
use super::exchange::{Head, connection_lost};
use super::intake::Intake;
use super::line::{Hub, Postbox};
use super::session::Party;
use super::{channel, status};
use crate::net::LINGER;
use crate::wire::failure::Failure;

pub async fn connect(
    hub: &Arc<Hub>,
    party: Party,
    endpoint: &Arc<Endpoint>,
) -> Result<Arc<Board>, Failure> {
    let Some(credential) = &hub.credential else {
        return open(hub, party, endpoint, None, &mut None).await;
    };
    let mut may_retry = true;
    loop {
        let (key, mut refusal) = (credential.key().await?, None);
        let opened = open(hub, party, endpoint, Some(&key), &mut refusal).await;
        match refusal.filter(Head::is_unauthorized) {
            Some(head) => {
                credential
                    .replace(&key, &head, std::mem::take(&mut may_retry))
                    .await?
            }
            None => return opened,
        }
    }
}

/// `refusal` gets the head of a response that is not the upgrade.
async fn open(
    hub: &Arc<Hub>,
    party: Party,
    endpoint: &Arc<Endpoint>,
    key: Option<&Key>,
    refusal: &mut Option<Head>,
) -> Result<Arc<Board>, Failure> {
    let route = endpoint.route()?;
    let url = route.url.as_str().replacen("http", "ws", 1);
    let mut request = url
        .into_client_request()
        .map_err(|error| refused(error, refusal))?;
    let headers = request.headers_mut();
    headers.extend(route.http2.headers.clone());
    headers.extend(key.into_iter().flat_map(|key| key.headers.clone()));
    headers.remove(header::ACCEPT);
    headers.remove(header::CONTENT_TYPE);
    headers.insert(
        header::SEC_WEBSOCKET_PROTOCOL,
        HeaderValue::from_static("mcp"),
    );
    let config = WebSocketConfig::default()
        .read_buffer_size(16 * 1024)
        .max_frame_size(Some(MAX_MESSAGE))
        .max_message_size(Some(MAX_MESSAGE));
    let handshake = async {
        let io = route.dialer.dial().await?;
        let opened = tokio_tungstenite::client_async_with_config(request, io, Some(config));
        opened.await.map_err(|error| refused(error, refusal))
    };
    let (socket, _) = (timeout(route.connect_timeout, handshake).await)
        .unwrap_or_else(|_| Err(Failure::unavailable("did not accept a connection in time")))?;

    let (postbox, mut queue) = Postbox::pipe();
    let board = Board::new(hub, party, endpoint, postbox);
    let (served, mut intake) = (board.clone(), Intake::new(board.clone()));
    let (mut sink, mut stream) = socket.split();
    tokio::spawn(async move {
        let write = async {
            while let Some(message) = queue.recv().await {
                sink.send(Message::text(message.into_text())).await?;
            }
            Ok(())
        };
        let read = async {
            while let Some(message) = stream.next().await {
                if let message @ (Message::Text(_) | Message::Binary(_)) = message? {
                    intake.push(message.into_data()).await;
                    intake.end();
                }
            }
            Ok(())
        };
        let traffic = async {
            let ended: Result<(), Error> = tokio::select! {
                ended = read => ended,
                ended = write => ended,
            };
            ended.map_or_else(connection_lost, |()| connection_lost("it was closed"))
        };
        channel::run_connection(served, traffic).await;
        let _ = timeout(LINGER, sink.close()).await;
    });
    Ok(board)
}

fn refused(error: Error, refusal: &mut Option<Head>) -> Failure {
    let failure = Failure::protocol("did not open a WebSocket for MCP");
    match error {
        Error::Io(error) => connection_lost(error),
        Error::Http(response) => {
            let head = refusal.insert(Head::default());
            head.status = response.status().as_u16();
            for (name, value) in response.headers() {
                head.note(name.as_str(), value.as_bytes(), false);
            }
            status::failure(head)
                .unwrap_or_else(|| failure.because(format_args!("HTTP {}", head.status)))
        }
        error => failure.because(error),
    }
}

/// The library gathers a message before weir sees it, and can only hang up on a larger one.
const MAX_MESSAGE: usize = 64 * 1024 * 1024;
