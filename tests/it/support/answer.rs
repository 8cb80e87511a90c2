//! weir's response as a client sees it: awaited, then streaming, then whole.

use std::fmt;

use http::{HeaderMap, Response};
use http_body_util::BodyExt;
use hyper::body::Incoming;
use serde_json::Value;
use tokio::task::JoinSet;

use super::{EVENT_STREAM, sse, within};

/// A request in flight. Dropping it hangs up.
pub struct Pending(JoinSet<Reply>);

impl Pending {
    pub fn spawn(reply: impl Future<Output = Reply> + Send + 'static) -> Self {
        let mut task = JoinSet::new();
        task.spawn(reply);
        Self(task)
    }

    /// Waits for the head of the response.
    pub async fn reply(mut self) -> Reply {
        let joined = within("a response", self.0.join_next()).await;
        joined.unwrap().unwrap()
    }

    /// Waits for a response, and discards it. Unlike [`reply`](Self::reply) it can be cancelled.
    pub async fn answered(&mut self) {
        self.0.join_next().await.unwrap().unwrap();
    }

    pub async fn answer(self) -> Answer {
        self.reply().await.answer().await
    }
}

/// A response whose body is read only on demand. Dropping it hangs up.
pub struct Reply {
    head: Answer,
    body: Incoming,
    received: Vec<u8>,
    delivered: usize,
}

impl Reply {
    pub(super) fn new(response: Response<Incoming>, id: Option<Value>) -> Self {
        let (head, body) = response.into_parts();
        Self {
            head: Answer {
                status: head.status.as_u16(),
                headers: head.headers,
                body: String::new(),
                id,
            },
            body,
            received: Vec::new(),
            delivered: 0,
        }
    }

    pub fn header(&self, name: &str) -> Option<&str> {
        self.head.header(name)
    }

    /// The body so far.
    pub fn received(&self) -> String {
        String::from_utf8_lossy(&self.received).into_owned()
    }

    /// Waits for the next event of a stream.
    pub async fn next_message(&mut self) -> Value {
        let index = self.delivered;
        self.delivered += 1;
        self.until(|text| sse::messages(text).len() > index).await;
        parse(&sse::messages(&String::from_utf8_lossy(&self.received))[index])
    }

    /// Reads until the body so far satisfies `enough`.
    pub async fn until(&mut self, enough: impl Fn(&str) -> bool) {
        within("more of the body", async {
            while !enough(&String::from_utf8_lossy(&self.received)) {
                let open = self.read().await.unwrap();
                assert!(open, "ended early: {:.500?}", self.received());
            }
        })
        .await;
    }

    pub async fn answer(self) -> Answer {
        self.try_answer().await.expect("the body broke off")
    }

    pub async fn try_answer(mut self) -> hyper::Result<Answer> {
        // Heartbeats would keep a stream that never ends from timing out.
        let whole = async {
            while self.read().await? {}
            hyper::Result::Ok(())
        };
        within("the end of the body", whole).await?;
        let body = String::from_utf8(self.received).unwrap();
        Ok(Answer { body, ..self.head })
    }

    async fn read(&mut self) -> hyper::Result<bool> {
        let Some(frame) = self.body.frame().await else {
            return Ok(false);
        };
        let data = frame?.into_data().unwrap_or_default();
        self.received.extend_from_slice(&data);
        Ok(true)
    }
}

/// A whole response, in JSON or SSE.
pub struct Answer {
    pub status: u16,
    pub headers: HeaderMap,
    pub body: String,
    /// The request's id, where the answer must repeat it.
    pub(super) id: Option<Value>,
}

impl Answer {
    pub fn header(&self, name: &str) -> Option<&str> {
        self.headers.get(name).map(|value| value.to_str().unwrap())
    }

    /// Whether the body has this media type.
    pub fn is(&self, media_type: &str) -> bool {
        let value = self.header("content-type").unwrap_or_default();
        value.starts_with(media_type)
    }

    pub fn messages(&self) -> Vec<Value> {
        self.texts().iter().map(|text| parse(text)).collect()
    }

    /// The JSON-RPC response, as it was spelled.
    #[track_caller]
    pub fn text(&self) -> String {
        let last = self.texts().pop();
        last.unwrap_or_else(|| panic!("no message: {self:?}"))
    }

    /// The result of a request that succeeded.
    #[track_caller]
    pub fn result(&self) -> Value {
        self.member(200, "result")
    }

    /// The text of a tool's result. A mock's tools say `upstream/tool`.
    #[track_caller]
    pub fn said(&self) -> String {
        let result = self.result();
        result["content"][0]["text"].as_str().unwrap().to_owned()
    }

    pub fn succeeded(&self) -> bool {
        self.status == 200 && parse(&self.text()).get("result").is_some()
    }

    /// The error of a request that failed with this status and code.
    #[track_caller]
    pub fn error(&self, status: u16, code: i64) -> Value {
        let error = self.member(status, "error");
        assert_eq!(error["code"], code, "{self:?}");
        error
    }

    /// The `data` of one of weir's own errors, which must be of this kind.
    #[track_caller]
    pub fn failure(&self, kind: &str) -> Value {
        let mut error = self.member(200, "error");
        let code = error["code"].as_i64().unwrap();
        assert!(!(-32768..=-32000).contains(&code), "reserved: {self:?}");
        assert_eq!(error["data"]["kind"], kind, "{self:?}");
        assert!(error["data"]["retryable"].is_boolean(), "{self:?}");
        let link = error["data"]["url"].as_str().unwrap_or("no link");
        assert!(
            !error.to_string().replace(link, "").contains("127.0.0."),
            "leak: {self:?}"
        );
        error["data"].take()
    }

    #[track_caller]
    fn member(&self, status: u16, name: &str) -> Value {
        assert_eq!(self.status, status, "{self:?}");
        let mut message = parse(&self.text());
        assert_eq!(message["jsonrpc"], "2.0", "{self:?}");
        assert!(message[name].is_object(), "no {name}: {self:?}");
        // A request that is refused unread has no id to repeat.
        if let (Some(id), 200) = (&self.id, status) {
            assert_eq!(message["id"], *id, "{self:?}");
        }
        message[name].take()
    }

    fn texts(&self) -> Vec<String> {
        match self.is(EVENT_STREAM) {
            true => sse::messages(&self.body),
            false => vec![self.body.clone()],
        }
    }
}

impl fmt::Debug for Answer {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{} {:?} {:.1000}", self.status, self.headers, self.body)
    }
}

#[track_caller]
fn parse(text: &str) -> Value {
    serde_json::from_str(text).unwrap_or_else(|error| panic!("{error}: {text:.500}"))
}
