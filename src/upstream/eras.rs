//! What is known of the eras that a server speaks.

use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

use parking_lot::Mutex;
use tokio::time::Instant;

use crate::config::Lifecycle;
use crate::wire::revision::Era;

/// Calls only read flags. Discovery writes them.
pub struct Eras {
    lifecycle: Lifecycle,
    modern: AtomicBool,
    /// Until it is refused, `initialize` is worth a try.
    legacy: AtomicBool,
    legacy_refused_at: Mutex<Option<Instant>>,
    skips_probe: AtomicBool,
    /// It was found to speak the HTTP+SSE transport.
    sse: AtomicBool,
}

impl Eras {
    pub fn new(lifecycle: Lifecycle) -> Self {
        Self {
            lifecycle,
            modern: AtomicBool::new(lifecycle == Lifecycle::Discover),
            legacy: AtomicBool::new(lifecycle != Lifecycle::Discover),
            legacy_refused_at: Mutex::new(None),
            skips_probe: AtomicBool::new(lifecycle == Lifecycle::Initialize),
            sse: AtomicBool::new(false),
        }
    }

    /// The era in which to try a call: the client's, if the server may speak it.
    pub fn for_client(&self, client: Era) -> Era {
        match (client == Era::Legacy && self.legacy.load(Relaxed)) || !self.is_modern() {
            true => Era::Legacy,
            false => Era::Modern,
        }
    }

    pub fn is_modern(&self) -> bool {
        self.modern.load(Relaxed)
    }

    pub fn is_sse(&self) -> bool {
        self.sse.load(Relaxed)
    }

    pub fn found_sse(&self) {
        self.sse.store(true, Relaxed);
    }

    pub fn needs_probe(&self) -> bool {
        !self.skips_probe.load(Relaxed)
    }

    pub fn answered_probe(&self, now: Instant) {
        self.modern.store(true, Relaxed);
        // The refusal may have been a stray one, in the middle of a deployment.
        if self
            .legacy_refused_at
            .lock()
            .take_if(|at| now - *at >= REFUSAL_HOLDS)
            .is_some()
        {
            self.legacy.store(true, Relaxed);
        }
    }

    /// It took `initialize` in place of the probe, which it is not sent again.
    pub fn fell_back(&self) {
        self.modern.store(false, Relaxed);
        self.legacy.store(true, Relaxed);
        self.skips_probe.store(true, Relaxed);
    }

    pub fn refused_initialize(&self, now: Instant) {
        *self.legacy_refused_at.lock() = Some(now);
        self.legacy.store(false, Relaxed);
    }

    /// The server may have been replaced by one of another era.
    pub fn doubt(&self) {
        self.sse.store(false, Relaxed);
        self.skips_probe
            .store(self.lifecycle == Lifecycle::Initialize, Relaxed);
    }
}

const REFUSAL_HOLDS: Duration = Duration::from_secs(600);
