//! SIGTERM: calls in flight finish, and then weir exits.

use nix::sys::signal::Signal;

use crate::support::*;

#[tokio::test]
async fn idle_connections_do_not_delay_the_exit() {
    let mut rig = Rig::new(PATIENT).await;
    let mut idle = Vec::new();
    for endpoint in rig.endpoints() {
        let mut connection = endpoint.connect().await.unwrap();
        connection.send(rig.client.call("a__echo")).await.result();
        idle.push(connection);
    }
    let _silent = Raw::open(&rig.weir, "").await;
    rig.weir.stop().await;
    rig.weir.logged("stopped", &[]).await;
}

#[tokio::test]
async fn calls_and_streams_finish_while_new_connections_are_refused() {
    let mut rig = Rig::new(PATIENT).await;
    let (mut calls, mut streams) = (Vec::new(), Vec::new());
    for endpoint in rig.endpoints() {
        let client = rig.client.via(endpoint);
        calls.push(client.hold(&rig.upstream).await);
        streams.push(client.stream(&rig.upstream).await);
    }
    begin_drain(&rig).await;

    for (reply, call) in streams {
        call.conclude("done").await;
        assert_eq!(reply.answer().await.said(), "done");
    }
    let text = "x".repeat(MIB);
    for (pending, call) in calls {
        call.say(&text);
        assert!(pending.answer().await.said() == text);
    }
    assert!(rig.weir.exited().await.success());
}

#[tokio::test]
async fn the_last_answer_on_a_connection_says_so() {
    let rig = Rig::new(PATIENT).await;
    let (pending, call) = rig.hold().await;
    begin_drain(&rig).await;
    call.say("done");
    assert_eq!(pending.answer().await.header("connection"), Some("close"));
}

#[tokio::test]
async fn a_call_that_outlasts_the_drain_does_not_keep_weir_alive() {
    let mut rig = Rig::new("[server]\ndrain = '300ms'").await;
    let _stuck = rig.client.stream(&rig.upstream).await;
    rig.weir.stop().await;
    rig.weir.logged("stopped", &[]).await;
}

#[tokio::test]
async fn discovery_does_not_delay_the_exit() {
    let upstream = Upstream::start("a", Script::modern().holding("server/discover"));
    let config = format!("timeout = {{ discover = '1h' }}\n{PATIENT}");
    let mut weir = Weir::start(&upstream.config(&config)).await;
    let _probe = upstream.held().await;
    weir.stop().await;
}

/// Returns once weir has said that it drains, and has stopped listening.
async fn begin_drain(rig: &Rig) {
    rig.weir.signal(Signal::SIGTERM);
    rig.weir.logged("draining", &[]).await;
    eventually("the listener to close", async || {
        rig.client.endpoint.connect().await.is_err()
    })
    .await;
}

const PATIENT: &str = "[server]\ndrain = '1h'";
