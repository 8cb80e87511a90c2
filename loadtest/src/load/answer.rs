//! Reads the answer to one request, and decides whether it is right.

use std::fmt;
use std::future::poll_fn;
use std::pin::pin;
use std::task::Poll;

use bytes::Bytes;
use http::header::CONTENT_TYPE;
use http::{Response, StatusCode};
use http_body_util::BodyExt;
use hyper::body::{Body, Incoming};
use serde::{Deserialize, Serialize};
use serde_json::Value;
use serde_json::value::RawValue;

use super::abridge::{Abridger, STAND_IN};
use super::events::Events;
use super::workload::Template;
use crate::mcp;

/// A response whose head has arrived. Its body stays unread until it is asked for.
pub(crate) struct Answer<'a, B = Incoming> {
    id: u64,
    expected: &'a Expected,
    status: StatusCode,
    body: B,
    collected: Abridger<'a>,
    events: Option<Events>,
}

impl<'a, B> Answer<'a, B>
where
    B: Body<Data = Bytes, Error: Into<anyhow::Error>> + Unpin,
{
    pub(super) fn new(
        response: Response<B>,
        id: u64,
        expected: &'a Expected,
    ) -> Result<Self, Failure> {
        let (head, body) = response.into_parts();
        let content_type = head.headers.get(CONTENT_TYPE).map(|value| value.to_str());
        let content_type = content_type.and_then(Result::ok).unwrap_or_default();
        let events = match content_type.split(';').next().map(str::trim) {
            _ if head.status != StatusCode::OK => None,
            Some(mcp::JSON) => None,
            Some(mcp::EVENT_STREAM) => Some(Events::default()),
            _ => return Err(Kind::NotMcp.with(format!("content type {content_type:?}"))),
        };
        Ok(Self {
            id,
            expected,
            status: head.status,
            body,
            collected: Abridger::new(expected.payload().as_bytes()),
            events,
        })
    }

    /// Waits for the next event, which must report this call's progress.
    pub(crate) async fn progress(&mut self) -> Result<(), Failure> {
        let Some(event) = self.next_event().await? else {
            return Err(Kind::Wrong.with(format!("no progress, under {}", self.status)));
        };
        let message = Message::parse(&event)?;
        match message.method.as_deref() {
            Some(PROGRESS) => message.result(self.id).map(drop),
            _ => Err(Kind::Wrong.with(format!("not progress: {}", excerpt(&event)))),
        }
    }

    /// Whether the stream is still open, with no event waiting.
    pub(crate) async fn is_quiet(&mut self) -> bool {
        // Unconstrained, a read is pending only if there is nothing to read.
        let mut next = pin!(tokio::task::unconstrained(self.next_event()));
        poll_fn(|cx| Poll::Ready(next.as_mut().poll(cx).is_pending())).await
    }

    /// Reads to the end of the body, which must hold exactly one answer: the expected one.
    pub(crate) async fn result(mut self) -> Result<Box<RawValue>, Failure> {
        let mut found = None;
        while let Some(event) = self.next_event().await? {
            if let Some(result) = Message::parse(&event)?.result(self.id)?
                && found.replace(result.to_owned()).is_some()
            {
                return Err(Kind::Wrong.with("two answers to one request"));
            }
        }

        let body = &self.collected.text;
        if self.status != StatusCode::OK {
            return Err(Kind::Status.with(format!("{} {}", self.status, excerpt(body))));
        }
        if self.events.is_none() {
            found = Message::parse(body)?
                .result(self.id)?
                .map(ToOwned::to_owned);
        }
        let result = found.ok_or_else(|| Kind::NotMcp.with("the body ended with no answer"))?;
        self.expected.check(&result, self.id)?;
        Ok(result)
    }

    /// `None` at the end of the body. A body that is not a stream has no events.
    async fn next_event(&mut self) -> Result<Option<Vec<u8>>, Failure> {
        loop {
            if let Some(events) = &mut self.events
                && let Some(event) = events.next(&mut self.collected.text)
            {
                return Ok(Some(event));
            }
            let Some(frame) = self.body.frame().await else {
                return Ok(None);
            };
            if let Some(chunk) = frame.map_err(Failure::transport)?.data_ref() {
                self.collected.push(chunk);
            }
        }
    }
}

/// What a result must be like. None may have `isError` set.
pub(super) enum Expected {
    Success,
    /// The first content block has exactly this text.
    Text(Template),
    /// The result's JSON has this text in it somewhere.
    Mention(Template),
    /// The value at `pointer` equals `json`, though it may be spelled differently.
    Payload {
        pointer: &'static str,
        json: String,
    },
}

impl Expected {
    fn payload(&self) -> &str {
        match self {
            Self::Payload { json, .. } => json,
            _ => "",
        }
    }

    fn check(&self, raw: &RawValue, id: u64) -> Result<(), Failure> {
        let fail = |kind: Kind| Err(kind.with(excerpt(raw.get().as_bytes())));
        let Ok(result @ Value::Object(_)) = serde_json::from_str(raw.get()) else {
            return fail(Kind::NotMcp);
        };
        let is_incomplete = result.get("resultType").is_some_and(|t| t != "complete");
        if result["isError"] == true || is_incomplete {
            return fail(Kind::Error);
        }

        let is_right = match self {
            Self::Success => true,
            Self::Text(text) => result["content"][0]["text"] == text.fill(id),
            Self::Mention(text) => raw.get().contains(&text.fill(id)),
            Self::Payload { pointer, json } => result.pointer(pointer).is_some_and(|found| {
                found == STAND_IN || serde_json::from_str(json).is_ok_and(|v: Value| v == *found)
            }),
        };
        if is_right { Ok(()) } else { fail(Kind::Wrong) }
    }
}

#[derive(Debug)]
pub(crate) struct Failure {
    pub(super) kind: Kind,
    pub(super) detail: String,
}

impl Failure {
    pub(super) fn transport(error: impl Into<anyhow::Error>) -> Self {
        Kind::Transport.with(format!("{:#}", error.into()))
    }
}

impl fmt::Display for Failure {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}: {}", self.kind, self.detail)
    }
}

impl std::error::Error for Failure {}

#[derive(Clone, Copy, Debug, Eq, Ord, PartialEq, PartialOrd, Serialize)]
#[serde(rename_all = "snake_case")]
pub(crate) enum Kind {
    Transport,
    Timeout,
    Status,
    NotMcp,
    Error,
    Wrong,
}

impl Kind {
    pub(super) fn with(self, detail: impl Into<String>) -> Failure {
        Failure {
            kind: self,
            detail: detail.into(),
        }
    }
}

impl fmt::Display for Kind {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(match self {
            Self::Transport => "connection failed",
            Self::Timeout => "timed out",
            Self::Status => "HTTP error",
            Self::NotMcp => "not MCP",
            Self::Error => "MCP error",
            Self::Wrong => "wrong answer",
        })
    }
}

#[derive(Deserialize)]
struct Message<'a> {
    jsonrpc: &'a str,
    #[serde(default)]
    id: Value,
    method: Option<String>,
    #[serde(default)]
    params: Value,
    #[serde(borrow)]
    result: Option<&'a RawValue>,
    #[serde(borrow)]
    error: Option<&'a RawValue>,
}

impl<'a> Message<'a> {
    fn parse(json: &'a [u8]) -> Result<Self, Failure> {
        (serde_json::from_slice::<Self>(json).ok())
            .filter(|message| message.jsonrpc == "2.0")
            .ok_or_else(|| Kind::NotMcp.with(excerpt(json)))
    }

    /// `None` for a message that may come before the answer to request `id`.
    fn result(&self, id: u64) -> Result<Option<&'a RawValue>, Failure> {
        if let Some(error) = self.error {
            return Err(Kind::Error.with(excerpt(error.get().as_bytes())));
        }
        let owner = match self.method.as_deref() {
            None => &self.id,
            Some(PROGRESS) => &self.params["progressToken"],
            Some(_) => return Ok(None),
        };
        if *owner != id {
            return Err(Kind::Wrong.with(format!("request {id} got a message for {owner}")));
        }
        Ok(self.result)
    }
}

fn excerpt(bytes: &[u8]) -> String {
    let start = String::from_utf8_lossy(&bytes[..bytes.len().min(240)]);
    start.replace(char::is_control, " ")
}

const PROGRESS: &str = "notifications/progress";

#[cfg(test)]
mod tests {
    use http_body_util::Full;

    use super::*;
    use crate::load::Workload;
    use crate::payload::Shape;

    /// Judges a response to request 7 of `workload`.
    async fn judge(
        workload: &Workload,
        status: u16,
        content_type: &str,
        body: &str,
    ) -> Result<(), Kind> {
        let response = Response::builder()
            .status(status)
            .header(CONTENT_TYPE, content_type)
            .body(Full::from(body.to_owned()))
            .unwrap();
        let answer = Answer::new(response, 7, &workload.expected).map_err(|f| f.kind)?;
        answer.result().await.map(drop).map_err(|f| f.kind)
    }

    fn text_result(string: &str) -> String {
        let content = format!(r#"[{{"type":"text","text":{string}}}]"#);
        format!(r#"{{"jsonrpc":"2.0","id":7,"result":{{"content":{content}}}}}"#)
    }

    #[tokio::test]
    async fn a_json_answer_must_fit_its_request() {
        let right = text_result(r#""call 7""#);
        let edit = |from, to| right.replace(from, to);
        for (body, verdict) in [
            (right.clone(), Ok(())),
            (edit(":", " : "), Ok(())),
            (edit("call 7", "call 8"), Err(Kind::Wrong)),
            (edit("call 7", "call 77"), Err(Kind::Wrong)),
            (edit(":7", ":8"), Err(Kind::Wrong)),
            (edit(":7", r#":"7""#), Err(Kind::Wrong)),
            (edit(r#""id":7,"#, ""), Err(Kind::Wrong)),
            (edit("result", "error"), Err(Kind::Error)),
            (edit("]", r#"],"isError":true"#), Err(Kind::Error)),
            (edit("]", r#"],"resultType":"task""#), Err(Kind::Error)),
            (edit("2.0", "1.0"), Err(Kind::NotMcp)),
            (edit("}}", "}"), Err(Kind::NotMcp)),
            (right.repeat(2), Err(Kind::NotMcp)),
            (String::new(), Err(Kind::NotMcp)),
        ] {
            let judged = judge(&Workload::echo(""), 200, mcp::JSON, &body).await;
            assert_eq!(judged, verdict, "{body}");
        }
    }

    #[tokio::test]
    async fn the_head_counts_too() {
        let (echo, right) = (Workload::echo(""), text_result(r#""call 7""#));
        for (status, content_type, verdict) in [
            (200, "application/json; charset=utf-8", Ok(())),
            (200, "text/html", Err(Kind::NotMcp)),
            (503, mcp::JSON, Err(Kind::Status)),
        ] {
            assert_eq!(judge(&echo, status, content_type, &right).await, verdict);
        }
    }

    #[tokio::test]
    async fn a_stream_holds_one_answer_and_only_its_own_progress() {
        let answer = format!("data: {}\n\n", text_result(r#""call 7""#));
        let progress = |token| {
            let members = format!(r#""method":"{PROGRESS}","params":{{"progressToken":{token}}}"#);
            format!("data: {{\"jsonrpc\":\"2.0\",{members}}}\n\n")
        };
        for (body, verdict) in [
            (progress(7) + ":\n\n" + &answer, Ok(())),
            (progress(8) + &answer, Err(Kind::Wrong)),
            (answer.repeat(2), Err(Kind::Wrong)),
            (progress(7), Err(Kind::NotMcp)),
            (answer.trim_end().to_owned(), Err(Kind::NotMcp)),
        ] {
            let judged = judge(&Workload::echo(""), 200, mcp::EVENT_STREAM, &body).await;
            assert_eq!(judged, verdict, "{body}");
        }
    }

    #[tokio::test]
    async fn a_payload_must_arrive_whole_and_in_its_place() {
        let blob = Workload::blob("", 4000, Shape::Text);
        let right = text_result(&Shape::Text.generate(4000));
        for (body, verdict) in [
            (right.clone(), Ok(())),
            (right.replace("can't", r"can\u0027t"), Ok(())),
            (right.replace("entry_9", "entry_8"), Err(Kind::Wrong)),
            (right.replace(r#""text":"#, r#""data":"#), Err(Kind::Wrong)),
            (text_result(&Shape::Text.generate(3999)), Err(Kind::Wrong)),
            (right[..2000].to_owned(), Err(Kind::NotMcp)),
        ] {
            assert_eq!(judge(&blob, 200, mcp::JSON, &body).await, verdict, "{body}");
        }
    }

    #[tokio::test]
    async fn a_custom_call_must_mention_its_text() {
        let custom = Workload::custom("any", "{}", Some("Echo: {id}")).unwrap();
        for (text, verdict) in [(r#""Echo: 7""#, Ok(())), (r#""Echo: 8""#, Err(Kind::Wrong))] {
            let judged = judge(&custom, 200, mcp::JSON, &text_result(text)).await;
            assert_eq!(judged, verdict);
        }
    }
}
