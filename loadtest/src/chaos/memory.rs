//! The fourth invariant: a replica's resident memory stays within the formula in `docs/performance.md`.

use std::time::Duration;

use anyhow::Result;

use super::config::{REPLICAS, REQUEST_BUDGET, RESPONSE_BUDGET};
use super::fleet::Fleet;
use super::ledger::{Invariant, Ledger};
use super::rogue::{FLOOD, SLOW_READERS};
use super::traffic::CLIENTS;
use crate::process::ProcessTree;
use crate::units::{KIB, MIB, figure, mebibytes};

pub(super) struct Memory {
    /// The most that a replica had before the load.
    pub(super) at_rest: u64,
    pub(super) peaks: [u64; REPLICAS],
    pub(super) is_soak: bool,
    /// Each replica's, once a second.
    samples: [Vec<u64>; REPLICAS],
}

impl Memory {
    pub(super) fn at_rest(fleet: &Fleet, is_soak: bool) -> Result<Self> {
        let mut at_rest = 0;
        for replica in 0..REPLICAS {
            at_rest = at_rest.max(process(fleet, replica)?.resident()?);
        }
        Ok(Self {
            at_rest,
            peaks: [0; REPLICAS],
            is_soak,
            samples: Default::default(),
        })
    }

    /// Never returns.
    pub(super) async fn watch(&mut self, fleet: &Fleet) {
        let mut ticks = tokio::time::interval(Duration::from_secs(1));
        for second in 0.. {
            ticks.tick().await;
            self.sample(fleet);
            if self.is_soak && second % 60 == 0 {
                let latest = self.samples.iter().filter_map(|samples| samples.last());
                let latest: Vec<_> = latest.map(|bytes| figure(mebibytes(*bytes))).collect();
                println!(
                    "minute {:2}: {} MiB resident",
                    second / 60,
                    latest.join(", ")
                );
            }
        }
    }

    pub(super) fn check(&mut self, fleet: &Fleet, ledger: &Ledger) {
        self.sample(fleet);
        for (replica, peak) in self.peaks.into_iter().enumerate() {
            if peak > self.limit() {
                let detail = format!("replica {replica} reached {} MiB", figure(mebibytes(peak)));
                ledger.violated(Invariant::Memory, detail);
            }
        }
    }

    /// The process counts as what it was at rest, since a debug build is several times the size.
    pub(super) fn limit(&self) -> u64 {
        let calls = (CLIENTS + SLOW_READERS + FLOOD) * PER_CALL;
        let http2_connections = ((CLIENTS + SLOW_READERS) / 2 + 1) * PER_HTTP2_CONNECTION;
        self.at_rest + (RESPONSE_BUDGET + REQUEST_BUDGET + calls + http2_connections) as u64
    }

    /// A replica's mean over the second quarter of the run, and over the last.
    pub(super) fn quarters(&self, replica: usize) -> [u64; 2] {
        let samples = &self.samples[replica];
        let quarter = samples.len() / 4;
        [quarter, samples.len() - quarter]
            .map(|from| samples[from..][..quarter].iter().sum::<u64>() / quarter.max(1) as u64)
    }

    fn sample(&mut self, fleet: &Fleet) {
        for replica in 0..REPLICAS {
            // There is none between a kill and the restart.
            if let Ok(process) = process(fleet, replica) {
                self.samples[replica].extend(process.resident());
                self.peaks[replica] = self.peaks[replica].max(process.peak_resident().unwrap_or(0));
            }
        }
    }
}

fn process(fleet: &Fleet, replica: usize) -> Result<ProcessTree> {
    let mut tree = ProcessTree::find(fleet.replica(replica).pid())?;
    tree.keep_root();
    Ok(tree)
}

const PER_CALL: usize = 62 * MIB / 10_000;
const PER_HTTP2_CONNECTION: usize = MIB + 64 * KIB;
