//! Keeps a legacy session alike at all replicas: its requests may reach one, and its `GET` another.

use std::sync::Arc;

use serde::{Deserialize, Serialize};

use crate::gateway::siblings::Message;
use crate::gateway::{Gateway, pipe};
use crate::wire::level::Level;
use crate::wire::{json, reply};

#[derive(Serialize, Deserialize)]
pub enum News {
    /// The sender has the session's stream now.
    Opened,
    Subscribed(String),
    Unsubscribed(String),
    /// As JSON text.
    Level(String),
    Ended,
}

pub fn tell(gateway: &Arc<Gateway>, session: u128, news: impl FnOnce() -> News) {
    gateway.broadcast(|| Message::Session {
        session,
        news: news(),
    });
}

pub async fn hear(gateway: &Arc<Gateway>, nonce: u128, news: News) {
    match (news, gateway.sessions.get(nonce)) {
        (News::Level(level), _) => {
            *gateway.sessions.open(nonce).level.lock() = Level::parse(&level)
        }
        (_, None) => {}
        (News::Ended, _) => gateway.sessions.end(nonce),
        (News::Unsubscribed(uri), Some(session)) => {
            drop(session.subscriptions.lock().remove(&*uri))
        }
        (News::Opened, Some(session)) => {
            for uri in session.subscriptions.lock().keys() {
                tell(gateway, nonce, || News::Subscribed(uri.to_string()));
            }
        }
        (News::Subscribed(uri), Some(session)) => {
            let Some(pass) = session.listener.lock().clone() else {
                return;
            };
            let request = reply::request(
                Some("1"),
                "resources/subscribe",
                Some(&format!(r#"{{"uri":{}}}"#, json::quote(&uri))),
            );
            let (inlet, mut outlet) = pipe::new(false);
            tokio::spawn(
                inlet
                    .open()
                    .serve(gateway, pass, Some(request.into_bytes())),
            );
            drop(inlet);
            outlet.next().await;
        }
    }
}
