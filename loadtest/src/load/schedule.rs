//! When each call of a fixed-rate run is due.

use std::io;
use std::time::{Duration, Instant};

use nix::sys::timerfd::{ClockId, Expiration, TimerFd, TimerFlags, TimerSetTimeFlags};
use tokio::io::AsyncReadExt;
use tokio::net::unix::pipe::Receiver;

/// Evenly spaced moments that nothing the server does can move.
#[derive(Clone, Copy)]
pub(super) struct Schedule {
    start: Instant,
    interval_nanos: u64,
}

impl Schedule {
    pub(super) fn new(start: Instant, calls_per_second: f64) -> Self {
        Self {
            start,
            interval_nanos: ((1e9 / calls_per_second).round() as u64).max(1),
        }
    }

    /// When call `n` is due, counting from 0.
    pub(super) fn due(&self, n: u64) -> Instant {
        self.start + Duration::from_nanos(n * self.interval_nanos)
    }

    /// How many calls have fallen due by `now`.
    pub(super) fn due_by(&self, now: Instant) -> u64 {
        (now - self.start).as_nanos() as u64 / self.interval_nanos + 1
    }
}

/// Ticks whenever a call falls due. Tokio's timers round up to a millisecond, which would send
/// calls in bursts and add more to their latency than a proxy does.
pub(super) struct Metronome(Receiver);

impl Metronome {
    /// Starts ticking, and returns the schedule that it keeps.
    pub(super) fn start(calls_per_second: f64) -> io::Result<(Self, Schedule)> {
        let flags = TimerFlags::TFD_NONBLOCK | TimerFlags::TFD_CLOEXEC;
        let timer = TimerFd::new(ClockId::CLOCK_MONOTONIC, flags)?;
        // In this order, no tick comes before its call is due.
        let schedule = Schedule::new(Instant::now(), calls_per_second);
        let interval = Duration::from_nanos(schedule.interval_nanos);
        timer.set(
            Expiration::Interval(interval.into()),
            TimerSetTimeFlags::empty(),
        )?;
        // A timer polls and reads like a pipe, and this wrapper needs no `unsafe`.
        let timer = Receiver::from_owned_fd_unchecked(timer.into())?;
        Ok((Self(timer), schedule))
    }

    /// Ticks that were missed come as one.
    pub(super) async fn tick(&mut self) -> io::Result<()> {
        self.0.read_exact(&mut [0; 8]).await.map(drop)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn calls_are_evenly_spaced_and_do_not_drift() {
        let start = Instant::now();
        let schedule = Schedule::new(start, 20_000.0);
        assert_eq!(schedule.due(0), start);
        assert_eq!(schedule.due(1), start + Duration::from_micros(50));
        assert_eq!(schedule.due(72_000_000), start + Duration::from_secs(3600));
    }

    #[test]
    fn a_call_is_due_from_its_moment_and_not_before() {
        let schedule = Schedule::new(Instant::now(), 333.0);
        for n in [1, 2, 1000] {
            let moment = schedule.due(n);
            assert_eq!(schedule.due_by(moment - Duration::from_nanos(1)), n);
            assert_eq!(schedule.due_by(moment), n + 1);
        }
    }
}
