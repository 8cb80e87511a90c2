//! The ways in which a mock can misbehave.

use std::str::FromStr;
use std::time::Duration;

use anyhow::{anyhow, ensure};
use clap::ValueEnum;
use http::StatusCode;

use super::body::Body;
use super::reply::{self, Response};

/// One kind of failure, and the share of tool calls (0 to 1) that meet it.
#[derive(Clone, Copy, Debug)]
pub struct Fault {
    pub kind: FaultKind,
    pub share: f64,
}

impl FromStr for Fault {
    type Err = anyhow::Error;

    fn from_str(text: &str) -> anyhow::Result<Self> {
        let (kind, share) = text.split_once(':').unwrap_or((text, "1"));
        let kind = FaultKind::from_str(kind, true).map_err(|error| anyhow!(error))?;
        let share = share.parse()?;
        ensure!((0.0..=1.0).contains(&share), "a share lies between 0 and 1");
        Ok(Self { kind, share })
    }
}

#[derive(Clone, Copy, Debug, Eq, PartialEq, ValueEnum)]
pub enum FaultKind {
    /// Status 503.
    #[value(name = "5xx")]
    ServerError,
    /// No answer, ever.
    Stall,
    /// The start of an answer, then a broken stream.
    Reset,
    /// Status 200, with a body that is not JSON.
    Garbage,
    /// Progress events as fast as they are read, and never a result.
    Endless,
}

impl FaultKind {
    /// The fault, if any, that the `n`th call meets.
    pub(super) fn pick(faults: &[Fault], n: u64) -> Option<Self> {
        // Multiples of the golden ratio cover 0..1 evenly, so even short runs get their share.
        let mut point = (n as f64 * 0.618_033_988_749_895).fract();
        let fault = faults.iter().find(|fault| {
            point -= fault.share;
            point < 0.0
        });
        fault.map(|fault| fault.kind)
    }

    /// `id` and `progress_token` are JSON.
    pub(super) async fn respond(self, id: &str, progress_token: Option<&str>) -> Response {
        match self {
            Self::ServerError => reply::status(StatusCode::SERVICE_UNAVAILABLE),
            Self::Stall => std::future::pending().await,
            Self::Garbage => reply::json(Body::whole("<html>This is not MCP.</html>")),
            Self::Reset => {
                let start = format!(r#"{{"jsonrpc":"2.0","id":{id},"result":{{"content":["#);
                reply::json(Body::live(|feed| async move {
                    feed.send(start).await;
                    // An immediate abort would discard what is not yet written.
                    tokio::time::sleep(Duration::from_millis(10)).await;
                    feed.abort().await;
                }))
            }
            Self::Endless => {
                let token = progress_token.unwrap_or(id).to_owned();
                reply::events(Body::live(|feed| async move {
                    for step in 0.. {
                        feed.send(reply::progress(&token, step, None)).await;
                    }
                }))
            }
        }
    }
}
