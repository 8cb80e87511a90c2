//! Slow readers of large results, who together ask for 25 times the budget.

use std::sync::Arc;
use std::time::Duration;

use anyhow::{Context, Result};
use tokio::sync::oneshot;
use tokio::task::{JoinSet, spawn_blocking};
use tokio::time::{sleep, timeout};

use super::race::record_latency;
use super::{CLIENTS, TIMEOUT};
use crate::bench::check::Target::AtMost;
use crate::bench::lab::Lab;
use crate::bench::proxy::Proxy;
use crate::bench::proxy::weir::{Config, WEIR};
use crate::bench::results::{Metric, Results};
use crate::load::{Generator, Pace, Tally, Target, Workload};
use crate::payload::Shape;
use crate::units::{MIB, mebibytes};

pub(super) async fn run(lab: &Lab) -> Result<Results> {
    let (mock, other) = (lab.mock(&[]).await?, lab.mock(&[]).await?);
    let config = Config::new(lab, &mock)
        .with_upstream("other", other.url("/mcp"))
        .with_tables("[budget]\nbytes = '32MiB'");

    let mut results = Results::default();
    for _ in 0..lab.fresh_rounds() {
        let weir = config.start(lab, WEIR).await?;
        let processes = weir.daemon.processes()?;
        let before = processes.resident()?;

        let (stop, stopped) = oneshot::channel();
        let target = weir.target.clone();
        let bystander = spawn_blocking(|| call_other_upstream(target, stopped));
        let failures = fetch_slowly(&weir).await?;
        drop(stop);
        let small_calls = bystander.await??;

        let growth = processes.peak_resident()?.saturating_sub(before);
        let failed = failures.len() as u64 + small_calls.failed();
        results.record(WEIR, Metric::Growth, mebibytes(growth));
        results.record(WEIR, Metric::Failed, failed as f64);
        record_latency(&mut results, WEIR, &small_calls);
        if let Some(error) = failures.first() {
            results.note(format!("{} large calls failed: {error:#}", failures.len()));
        }
        if let Err(error) = small_calls.flawless() {
            results.note(format!("At the other upstream, {error}"));
        }
    }

    results.limit(Metric::Growth, WEIR, AtMost(48.0));
    results.limit(Metric::Failed, WEIR, AtMost(0.0));
    results.limit(Metric::P99, WEIR, AtMost(100.0));
    results.note("Growth is at the peak. A large result fails unless every byte of it is right.");
    results.note(format!(
        "Latency is of {RATE} small calls/s to another upstream, through the pause and the reading."
    ));
    Ok(results)
}

async fn fetch_slowly(weir: &Proxy) -> Result<Vec<anyhow::Error>> {
    let workload = Arc::new(Workload::blob(weir.prefix, 8 * MIB, Shape::Text));
    let mut readers = JoinSet::new();
    for mut client in weir.target.clients(100).await? {
        let workload = workload.clone();
        readers.spawn(timeout(TIMEOUT, async move {
            let answer = client.send(&workload).await?;
            sleep(PAUSE).await;
            answer.result().await
        }));
    }
    let outcomes = readers.join_all().await.into_iter();
    Ok(outcomes
        .map(|outcome| Ok(outcome.context("timed out")??))
        .filter_map(Result::err)
        .collect())
}

/// Has a runtime of its own, or its calls would queue behind the harness's reading of 800 MiB.
fn call_other_upstream(target: Target, stopped: oneshot::Receiver<()>) -> Result<Tally> {
    let runtime = tokio::runtime::Builder::new_current_thread()
        .enable_all()
        .build()?;
    runtime.block_on(async {
        let workload = Workload::echo("other__");
        let mut generator = Generator::connect(&target, workload, CLIENTS, TIMEOUT).await?;
        generator.run_until(Pace::PerSecond(RATE), stopped).await
    })
}

const PAUSE: Duration = Duration::from_secs(3);
const RATE: f64 = 200.0;
