//! Measures several proxies in interleaved rounds.
//!
//! All of them stay up with their connections open, and one at a time is under load. A machine
//! that speeds up or slows down then treats them alike.

use std::time::Duration;

use anyhow::{Context, Result, bail};

use super::TIMEOUT;
use crate::bench::lab::Lab;
use crate::bench::proxy::{Name, Product, Proxy};
use crate::bench::results::{Metric, Results};
use crate::load::{Generator, Pace, Tally, Workload};
use crate::process::CpuTime;
use crate::units::{micros, millis};

#[derive(Default)]
pub(super) struct Race(Vec<Lane>);

impl Race {
    /// `workload` is given the proxy's prefix.
    pub(super) async fn enter(
        &mut self,
        proxy: Proxy,
        clients: usize,
        workload: impl FnOnce(&str) -> Workload,
    ) -> Result<Name> {
        let (name, workload) = (proxy.name, workload(proxy.prefix));
        let generator = Generator::connect(&proxy.target, workload, clients, TIMEOUT).await;
        let generator = generator.context(name)?;
        let lane = self.0.push_mut(Lane { generator, proxy });
        lane.run(Pace::ClosedLoop, WARM_UP).await?;
        Ok(name)
    }

    /// Calls flat out, and records what a call costs.
    pub(super) async fn cost(&mut self, lab: &Lab) -> Result<Results> {
        self.cost_over(lab.rounds, lab.round_length).await
    }

    pub(super) async fn cost_over(&mut self, rounds: usize, length: Duration) -> Result<Results> {
        let mut results = Results::default();
        for turn in turns(self.0.len(), rounds) {
            let lane = &mut self.0[turn];
            let (tally, cpu) = lane.run(Pace::ClosedLoop, length).await?;
            let per_call = |time| micros(time) / tally.answered as f64;
            let name = lane.proxy.name;
            results.record(name, Metric::Cpu, per_call(cpu.total));
            results.record(name, Metric::User, per_call(cpu.user()));
            results.record(name, Metric::Kernel, per_call(cpu.kernel()));
            results.record(name, Metric::Rate, tally.calls_per_second());
        }
        Ok(results)
    }

    /// Calls at a fixed rate, and records how long calls take.
    pub(super) async fn latency(&mut self, lab: &Lab, rate: f64) -> Result<Results> {
        let mut results = Results::default();
        for turn in turns(self.0.len(), lab.rounds) {
            let lane = &mut self.0[turn];
            let (tally, _) = lane.run(Pace::PerSecond(rate), lab.round_length).await?;
            record_latency(&mut results, lane.proxy.name, &tally);
        }
        Ok(results)
    }
}

pub(super) fn record_latency(results: &mut Results, name: Name, tally: &Tally) {
    for (metric, percentile) in [
        (Metric::P50, 50.0),
        (Metric::P99, 99.0),
        (Metric::P999, 99.9),
    ] {
        results.record(name, metric, millis(tally.latency(percentile)));
    }
}

/// Whose turn it is. Each round starts one lane later than the last.
pub(super) fn turns(lanes: usize, rounds: usize) -> impl Iterator<Item = usize> {
    (0..rounds).flat_map(move |round| (0..lanes).map(move |turn| (round + turn) % lanes))
}

struct Lane {
    generator: Generator,
    proxy: Proxy,
}

impl Lane {
    /// No call is in flight at either reading of the clock, so the time is that of these calls.
    async fn run(&mut self, pace: Pace, length: Duration) -> Result<(Tally, CpuTime)> {
        let Proxy { name, daemon, .. } = &self.proxy;
        // Found anew each time, as nginx listens before it has forked its worker.
        let mut processes = daemon.processes()?;
        if name.product == Product::Weir {
            // Its children are upstreams.
            processes.keep_root();
        }
        let before = processes.cpu()?;
        let tally = self.generator.run_for(pace, length).await?;
        if let Err(error) = tally.flawless() {
            bail!("{name}: {error}{}", daemon.last_words());
        }
        Ok((tally, processes.cpu()?.since(before)))
    }
}

/// Enough to open every connection and fill every pool.
const WARM_UP: Duration = Duration::from_millis(300);

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn every_lane_runs_once_a_round_and_takes_its_turn_at_going_first() {
        assert_eq!(Vec::from_iter(turns(3, 3)), [0, 1, 2, 1, 2, 0, 2, 0, 1]);
    }
}
