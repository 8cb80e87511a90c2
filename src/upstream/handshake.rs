//! The requests that weir makes in its own name: the probe, `initialize`, and lists.

use std::future::poll_fn;
use std::sync::Arc;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;

use tokio::time::Instant;

use super::Upstream;
use super::call::{Call, Hop, Reply, mint_id};
use super::exchange::{Event, Request};
use super::session::{Scope, Session, Slot};
use crate::config::Lifecycle;
use crate::wire::answer::Decoder;
use crate::wire::failure::{Failure, Kind};
use crate::wire::json;
use crate::wire::method::Method;
use crate::wire::reply::{IDENTITY, OWN_META, code};
use crate::wire::revision::{Era, Revision};
use crate::wire::splice::{self, Rules};

/// What a server says about itself. Both parts are JSON text.
#[derive(Clone)]
pub struct Greeting {
    pub era: Era,
    pub capabilities: Arc<str>,
    pub instructions: Option<Arc<str>>,
}

impl Greeting {
    fn new(era: Era, result: &str) -> Self {
        let instructions =
            json::get(result, &["instructions"]).filter(|text| text.starts_with('"'));
        Self {
            era,
            capabilities: json::get(result, &["capabilities"]).unwrap_or("{}").into(),
            instructions: instructions.map(Arc::from),
        }
    }
}

/// A result as JSON text, or an error's code.
pub type Answer = Result<String, i32>;

impl Upstream {
    /// Finds out which era the server speaks, and what it offers.
    pub async fn greet(&self) -> Result<Greeting, Failure> {
        if self.eras.needs_probe()
            && let Some(greeting) = self.probe().await?
        {
            self.eras.answered_probe(Instant::now());
            return Ok(greeting);
        }
        let session = self.session(Scope::Catalog).await?;
        self.eras.fell_back();
        session
            .greeting
            .clone()
            .ok_or_else(|| Failure::protocol("did not introduce itself"))
    }

    /// After a failed discovery: the next one probes again, at the next replica.
    pub fn start_over(&self) {
        self.eras.doubt();
        self.lister.fetch_add(1, Relaxed);
        self.sessions.end(&Scope::Catalog);
    }

    /// Fetches one page of a list. `cursor` is JSON text.
    pub async fn list(
        &self,
        method: Method,
        cursor: Option<&str>,
        max_size: u64,
    ) -> Result<Answer, Failure> {
        let mut call = Call::own(self, Scope::Catalog, Hop::Modern);
        let era = call.prepare(Era::Modern).await?;
        let meta = (era == Era::Modern).then(|| format!(r#""_meta":{{{OWN_META}}}"#));
        let params: Vec<_> = cursor
            .map(|cursor| format!(r#""cursor":{cursor}"#))
            .into_iter()
            .chain(meta)
            .collect();
        let (request, rules) = request(method, &params.join(","));
        let reply = call.send(&request).await?;
        let answer = read(&mut call, &reply, &rules, max_size).await?;
        call.succeed();
        Ok(answer)
    }

    /// The session of `scope`, opened if need be. On failure the call that needed it has not run.
    pub(super) async fn session(&self, scope: Scope) -> Result<Arc<Session>, Failure> {
        let slot = self.sessions.slot(scope);
        match slot.get() {
            Some(session) => Ok(session),
            None => Box::pin(self.open_session(scope, &slot))
                .await
                .map_err(Failure::before_running),
        }
    }

    async fn open_session(&self, scope: Scope, slot: &Slot) -> Result<Arc<Session>, Failure> {
        let mut call = Call::own(self, scope, Hop::Initialize);
        let opened = tokio::time::timeout(self.link.discover_timeout, async {
            let _turn = slot.opening.lock().await;
            if let Some(session) = slot.get() {
                return Ok(session);
            }
            let session = Box::pin(initialize(&mut call, scope)).await?;
            slot.set(Some(session.clone()));
            Ok(session)
        });
        let opened = (opened.await)
            .unwrap_or_else(|_| Err(Failure::timeout("did not answer initialize in time")));
        match &opened {
            Ok(_) => call.succeed(),
            // A modern server is within its rights to refuse.
            Err(failure) if failure.kind == Kind::Protocol && self.eras.is_modern() => {}
            Err(failure) => call.fail(failure, ""),
        }
        opened
    }

    /// `None` if the server is to be tried with `initialize`.
    async fn probe(&self) -> Result<Option<Greeting>, Failure> {
        let mut call = Call::own(self, Scope::Catalog, Hop::Modern);
        let (request, rules) = request(Method::Discover, &format!(r#""_meta":{{{OWN_META}}}"#));
        let answer = match call.send(&request).await {
            Ok(reply) => read(&mut call, &reply, &rules, MAX_GREETING).await,
            Err(failure) => Err(failure),
        };
        call.succeed();
        let offers_modern = |result: &str| {
            let versions =
                json::elements(json::get(result, &["supportedVersions"]).unwrap_or_default());
            versions
                .into_iter()
                .filter_map(json::string)
                .any(|version| version == Revision::MODERN.as_str())
        };
        let refusal = match answer {
            Ok(Ok(result)) if offers_modern(&result) => {
                return Ok(Some(Greeting::new(Era::Modern, &result)));
            }
            Ok(Ok(_)) => Failure::protocol("offers no modern revision that weir speaks"),
            Ok(Err(code @ (code::HEADER_MISMATCH | code::MISSING_CAPABILITY))) => {
                return Err(refused(code));
            }
            Ok(Err(code)) => refused(code),
            Err(failure) if failure.kind == Kind::Protocol => failure,
            // An outage or a refused token says nothing about the era.
            Err(failure) => return Err(failure),
        };
        match self.link.lifecycle {
            Lifecycle::Discover => Err(refusal),
            Lifecycle::Auto | Lifecycle::Initialize => Ok(None),
        }
    }
}

async fn initialize(call: &mut Call<'_>, scope: Scope) -> Result<Arc<Session>, Failure> {
    let newest = Revision::NEWEST_LEGACY.as_str();
    let params =
        format!(r#""protocolVersion":"{newest}","capabilities":{{}},"clientInfo":{IDENTITY}"#);
    let (request, rules) = request(Method::Initialize, &params);
    let (Some(mut reply), Some(owner)) = (call.attempt(&request).await?, call.endpoint()) else {
        return Err(Failure::protocol("refused to open a session"));
    };
    let result = read(call, &reply, &rules, MAX_GREETING)
        .await?
        .map_err(refused)?;
    let revision = (json::get(&result, &["protocolVersion"]).and_then(json::string))
        .and_then(|version| Revision::parse(&*version))
        .filter(|revision| revision.era() == Era::Legacy)
        .ok_or_else(|| Failure::protocol("chose a protocol version that weir does not speak"))?;
    let session = Arc::new(Session {
        id: reply.session.take().map(|id| *id),
        revision,
        owner: owner.clone(),
        greeting: (scope == Scope::Catalog).then(|| Greeting::new(Era::Legacy, &result)),
        is_lost: AtomicBool::new(false),
    });

    let initialized = Request {
        body: r#"{"jsonrpc":"2.0","method":"notifications/initialized"}"#.into(),
        ..Request::default()
    };
    owner
        .deliver(Hop::Legacy(session.clone()).address(&initialized))
        .await?;
    Ok(session)
}

fn request(method: Method, params: &str) -> (Request<'static>, Rules) {
    let (id, method) = (mint_id(), method.name());
    let body =
        format!(r#"{{"jsonrpc":"2.0","id":{id},"method":"{method}","params":{{{params}}}}}"#);
    let request = Request {
        method,
        body: body.as_str().into(),
        ..Request::default()
    };
    let rules = Rules {
        sent_id: id.clone(),
        client_id: id,
        ..Rules::default()
    };
    (request, rules)
}

/// Reads up to the response, whole.
async fn read(
    call: &mut Call<'_>,
    reply: &Reply,
    rules: &Rules,
    max_size: u64,
) -> Result<Answer, Failure> {
    let mut decoder = Decoder::new(reply.format, max_size);
    let response = 'body: loop {
        match call.next()? {
            None => _ = poll_fn(|cx| call.poll_read(cx)).await?,
            Some(Event::End) => break decoder.finish(rules)?,
            Some(Event::Data(mut chunk)) => {
                while let Some(message) = decoder.feed(&mut chunk, rules)? {
                    match message.kind {
                        Some(splice::Kind::Result | splice::Kind::Error) => break 'body message,
                        Some(splice::Kind::Ping | splice::Kind::Request) => {
                            call.answer_server(&message)
                        }
                        _ => {}
                    }
                    decoder.take();
                }
            }
        }
    };
    if response.kind == Some(splice::Kind::Error) {
        return Ok(Err(response.code.unwrap_or(code::INTERNAL_ERROR)));
    }
    let message = decoder.take().into_bytes();
    let result = str::from_utf8(&message)
        .ok()
        .and_then(|message| json::get(message, &["result"]));
    let result = result.ok_or_else(|| Failure::protocol("sent a result that is not valid JSON"))?;
    Ok(Ok(result.to_owned()))
}

/// The error's text is left out: a server may quote the credentials that it was sent.
fn refused(code: i32) -> Failure {
    Failure::protocol("refused the handshake").because(format_args!("error {code}"))
}

const MAX_GREETING: u64 = 1024 * 1024;
