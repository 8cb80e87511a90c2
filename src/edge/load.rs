//! How much the workers have in hand, and the caps past which they shed.

use std::future::poll_fn;
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicU64, AtomicUsize};

use crate::config::Server;
use crate::gateway::{Downstream, Refusal};
use crate::net::LINGER;
use crate::telemetry::Throttle;

pub struct Load {
    workers: Box<[Counts]>,
    /// For connections and for calls.
    limits: [AtomicUsize; 2],
    shed: AtomicU64,
    log: Throttle,
}

#[derive(Clone, Copy)]
pub enum Gauge {
    Connections,
    Calls,
    /// Connections that have a request in flight.
    Busy,
}

/// Aligned, so that no two workers' counters share a cache line.
#[derive(Default)]
#[repr(align(128))]
struct Counts([AtomicUsize; 3]);

pub struct Claim<'a>(&'a AtomicUsize);

impl Load {
    pub fn new(workers: usize, server: &Server) -> Arc<Self> {
        let load = Self {
            workers: (0..workers).map(|_| Counts::default()).collect(),
            limits: Default::default(),
            shed: AtomicU64::new(0),
            log: Throttle::default(),
        };
        load.set_limits(server);
        Arc::new(load)
    }

    pub fn set_limits(&self, server: &Server) {
        for (limit, most) in self
            .limits
            .iter()
            .zip([server.max_connections, server.max_calls])
        {
            limit.store(most as usize, Relaxed);
        }
    }

    pub fn sum(&self, gauge: Gauge) -> usize {
        self.workers
            .iter()
            .map(|counts| counts.0[gauge as usize].load(Relaxed))
            .sum()
    }

    /// How many connections and requests have been refused.
    pub fn shed(&self) -> u64 {
        self.shed.load(Relaxed)
    }

    #[inline]
    pub fn count(&self, worker: usize, gauge: Gauge) -> Claim<'_> {
        let count = &self.workers[worker].0[gauge as usize];
        count.fetch_add(1, Relaxed);
        Claim(count)
    }

    /// A worker that is far from its part of the limit reads no other's count.
    #[inline]
    pub fn admit(&self, worker: usize, gauge: Gauge) -> Option<Claim<'_>> {
        let (claim, limit) = (
            self.count(worker, gauge),
            self.limits[gauge as usize].load(Relaxed),
        );
        if (claim.0.load(Relaxed) + NEAR) * self.workers.len() <= limit || self.sum(gauge) <= limit
        {
            return Some(claim);
        }
        self.shed.fetch_add(1, Relaxed);
        if self.log.admit().is_some() {
            tracing::warn!(
                key = ["server.max_connections", "server.max_calls"][gauge as usize],
                "shedding load"
            );
        }
        None
    }
}

impl Drop for Claim<'_> {
    fn drop(&mut self) {
        self.0.fetch_sub(1, Relaxed);
    }
}

/// Answers a request that there is no room for.
pub async fn shed(io: &mut impl Downstream) {
    let (response, body) = Refusal::overloaded().into_response();
    io.start(response);
    io.write(body, true);
    if !matches!(
        tokio::time::timeout(LINGER, poll_fn(|cx| io.poll_flush(cx))).await,
        Ok(Ok(()))
    ) {
        io.abort();
    }
}

/// Makes a small limit exact.
const NEAR: usize = 1024;
