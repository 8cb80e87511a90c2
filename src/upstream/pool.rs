//! One thread's connections to one endpoint. Only that thread takes its lock.

use std::future::poll_fn;
use std::mem::MaybeUninit;
use std::net::IpAddr;
use std::pin::Pin;
use std::sync::{Arc, Weak};
use std::task::{Context, Poll};
use std::time::Duration;

use parking_lot::Mutex;
use tokio::io::{AsyncRead, ReadBuf};
use tokio::time::Instant;
use url::Url;

use super::dial::{Dialer, Io};
use super::exchange::{Exchange, Outgoing, connection_lost};
use super::{http1, http2};
use crate::limits::budget::Share;
use crate::wire::failure::Failure;

/// How to reach an endpoint, shared by all its pools.
pub struct Route {
    pub url: Url,
    pub dialer: Dialer,
    pub connect_timeout: Duration,
    pub heartbeat: Duration,
    pub http1: http1::Template,
    pub http2: http2::Template,
    pub share: Arc<Share>,
}

pub struct Pool {
    route: Arc<Route>,
    state: Mutex<State>,
    /// Lets one call open the HTTP/2 connection that the others will share.
    connecting: tokio::sync::Mutex<()>,
}

impl Pool {
    pub fn new(route: Arc<Route>) -> Arc<Self> {
        Arc::new(Self {
            state: Mutex::new(State {
                expects_http2: route.dialer.may_speak_http2(),
                ..State::default()
            }),
            route,
            connecting: tokio::sync::Mutex::new(()),
        })
    }

    /// Starts an exchange. On failure nothing was sent.
    pub async fn start(
        self: &Arc<Self>,
        outgoing: Outgoing<'_>,
        now: Instant,
    ) -> Result<Exchange, Failure> {
        if let Some(exchange) = poll_fn(|cx| Poll::Ready(self.reuse(cx, outgoing, now))).await {
            return Ok(exchange);
        }
        let connected = Box::pin(tokio::time::timeout(
            self.route.connect_timeout,
            self.connect(outgoing),
        ));
        let timed_out = |_| Err(Failure::unavailable("did not accept a connection in time"));
        connected
            .await
            .unwrap_or_else(timed_out)
            .map_err(Failure::before_running)
    }

    pub fn connections(&self) -> usize {
        let state = self.state.lock();
        state.idle.len() + state.shared.len()
    }

    /// Takes back an HTTP/1 connection that is between responses.
    pub fn put(self: Arc<Self>, io: Io, ip: IpAddr) {
        let since = Instant::now();
        let mut state = self.state.lock();
        state.idle.push(Idle { io, ip, since });
        self.keep_swept(&mut state);
    }

    fn reuse(
        self: &Arc<Self>,
        cx: &mut Context<'_>,
        outgoing: Outgoing<'_>,
        now: Instant,
    ) -> Option<Exchange> {
        let mut state = self.state.lock();
        state.was_used = true;
        while let Some(mut idle) = state.idle.pop() {
            if idle.is_usable(cx, now) && state.addresses.contains(&idle.ip) {
                return Some(self.on_http1(idle.io, idle.ip, outgoing));
            }
        }
        while let Some(index) = state.shared.iter().position(http2::Connection::has_room) {
            match state.shared[index].start(&self.route.http2, outgoing, now) {
                Ok(exchange) => return Some(Exchange::Http2(exchange)),
                Err(_) => drop(state.shared.swap_remove(index)),
            }
        }
        None
    }

    async fn connect(self: &Arc<Self>, outgoing: Outgoing<'_>) -> Result<Exchange, Failure> {
        let mut turn = None;
        if self.state.lock().expects_http2 {
            let taken = self.connecting.lock().await;
            if let Some(exchange) =
                poll_fn(|cx| Poll::Ready(self.reuse(cx, outgoing, Instant::now()))).await
            {
                return Ok(exchange);
            }
            turn = self.state.lock().expects_http2.then_some(taken);
        }

        let addresses = self.route.dialer.resolve().await?;
        let opened = self.route.dialer.connect(&addresses).await?;
        {
            let mut state = self.state.lock();
            state.expects_http2 = opened.is_http2;
            state.move_to(addresses);
        }
        if !opened.is_http2 {
            return Ok(self.on_http1(opened.io, opened.ip, outgoing));
        }

        let (budget, heartbeat) = (self.route.share.total(), self.route.heartbeat);
        let mut connection =
            http2::Connection::handshake(opened.io, opened.ip, budget, heartbeat).await?;
        let exchange = connection
            .start(&self.route.http2, outgoing, Instant::now())
            .map_err(connection_lost)?;
        let mut state = self.state.lock();
        state.shared.push(connection);
        self.keep_swept(&mut state);
        drop(turn);
        Ok(Exchange::Http2(exchange))
    }

    fn on_http1(self: &Arc<Self>, io: Io, ip: IpAddr, outgoing: Outgoing<'_>) -> Exchange {
        Exchange::Http1(http1::Exchange::new(
            io,
            ip,
            self.clone(),
            &self.route.http1,
            outgoing,
        ))
    }

    fn keep_swept(self: &Arc<Self>, state: &mut State) {
        if !std::mem::replace(&mut state.is_swept, true) {
            tokio::spawn(sweep(Arc::downgrade(self)));
        }
    }
}

/// Closes idle connections and follows DNS, for as long as the pool is in use.
async fn sweep(pool: Weak<Pool>) {
    loop {
        tokio::time::sleep(SWEEP_INTERVAL).await;
        let Some(pool) = pool.upgrade() else { return };
        if !poll_fn(|cx| Poll::Ready(pool.state.lock().sweep(cx))).await {
            return;
        }
        // While DNS fails, the connections that are open stay in use.
        if let Ok(addresses) = Box::pin(pool.route.dialer.resolve()).await {
            pool.state.lock().move_to(addresses);
        }
    }
}

#[derive(Default)]
struct State {
    /// The last is the most recently used.
    idle: Vec<Idle>,
    shared: Vec<http2::Connection>,
    /// What the host last resolved to.
    addresses: Vec<IpAddr>,
    expects_http2: bool,
    is_swept: bool,
    was_used: bool,
}

impl State {
    fn move_to(&mut self, addresses: Vec<IpAddr>) {
        self.shared
            .retain(|connection| addresses.contains(&connection.ip));
        self.addresses = addresses;
    }

    /// Returns whether there is reason to sweep again.
    fn sweep(&mut self, cx: &mut Context<'_>) -> bool {
        let now = Instant::now();
        self.idle.retain_mut(|idle| idle.is_usable(cx, now));
        self.shared
            .retain_mut(|connection| connection.is_worth_keeping(now));
        self.is_swept =
            std::mem::take(&mut self.was_used) || !self.idle.is_empty() || !self.shared.is_empty();
        self.is_swept
    }
}

struct Idle {
    io: Io,
    ip: IpAddr,
    since: Instant,
}

impl Idle {
    /// A connection with anything to read was closed, or is out of step. Unless the reactor has
    /// seen an event on it, finding that out takes no system call.
    fn is_usable(&mut self, cx: &mut Context<'_>, now: Instant) -> bool {
        let mut byte = [MaybeUninit::uninit()];
        now - self.since < MAX_IDLE
            && Pin::new(&mut self.io)
                .poll_read(cx, &mut ReadBuf::uninit(&mut byte))
                .is_pending()
    }
}

/// Node and uvicorn close after 5 s. A close that crosses a request would fail that call.
const MAX_IDLE: Duration = Duration::from_secs(4);
const SWEEP_INTERVAL: Duration = Duration::from_millis(500);
