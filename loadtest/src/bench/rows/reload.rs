//! Reloads while calls and streams are in flight.

use std::time::Duration;

use anyhow::Result;
use tokio::sync::oneshot;
use tokio::time::sleep;

use super::{CLIENTS, TIMEOUT};
use crate::bench::check::Target::AtMost;
use crate::bench::lab::Lab;
use crate::bench::proxy::weir::{Config, WEIR};
use crate::bench::results::{Metric, Results};
use crate::load::{Generator, Pace, Workload};
use crate::units::millis;

pub(super) async fn run(lab: &Lab) -> Result<Results> {
    let mock = lab.mock(&[]).await?;
    let config = |version: usize| {
        Config::new(lab, &mock).with_upstream("moving", mock.url(&format!("/{version}/mcp")))
    };
    let mut weir = config(0).start(lab, WEIR).await?;

    let both = |tool| vec![format!("mock__{tool}"), format!("moving__{tool}")];
    let calls = Workload::echo("").spread_over(both("echo"));
    let streams = Workload::wait("", 10 * GAP.as_millis()).spread_over(both("wait"));
    let mut calls = Generator::connect(&weir.target, calls, CLIENTS, TIMEOUT).await?;
    let mut streams = Generator::connect(&weir.target, streams, CLIENTS, TIMEOUT).await?;

    let (stop_calls, calls_stopped) = oneshot::channel::<()>();
    let (stop_streams, streams_stopped) = oneshot::channel::<()>();
    let reloads = async {
        let mut times = Vec::new();
        for version in 1..=RELOADS {
            sleep(GAP).await;
            times.push(millis(config(version).reload(&mut weir).await?));
        }
        sleep(GAP).await;
        drop((stop_calls, stop_streams));
        Ok(times)
    };
    let (times, calls, streams) = tokio::try_join!(
        reloads,
        calls.run_until(Pace::ClosedLoop, calls_stopped),
        streams.run_until(Pace::ClosedLoop, streams_stopped),
    )?;

    let mut results = Results::default();
    let (answered, failed) = (
        calls.answered + streams.answered,
        calls.failed() + streams.failed(),
    );
    results.record(WEIR, Metric::Answered, answered as f64);
    results.record(WEIR, Metric::Failed, failed as f64);
    for time in times {
        results.record(WEIR, Metric::Reload, time);
    }
    results.limit(Metric::Failed, WEIR, AtMost(0.0));
    results.note("Small calls and streams go to two upstreams. Every reload changes one's URL.");
    for error in [calls.flawless(), streams.flawless()]
        .into_iter()
        .filter_map(Result::err)
    {
        results.note(error.to_string());
    }
    Ok(results)
}

const RELOADS: usize = 100;
const GAP: Duration = Duration::from_millis(30);
