//! `timeout.connect`, `timeout.call` and `timeout.idle`.

use std::net::TcpListener;
use std::time::Duration;

use tokio::time::sleep;

use crate::support::*;

#[tokio::test]
async fn progress_does_not_extend_the_call_deadline() {
    let rig = Rig::new("timeout = { call = '1s' }").await;
    let (reply, mut call) = rig.client.stream(&rig.upstream).await;
    eventually("the deadline", async || {
        call.event(call.progress(2)).await;
        call.is_abandoned()
    })
    .await;
    assert_eq!(
        reply.answer().await.failure("upstream_timeout")["retryable"],
        false
    );
}

#[tokio::test]
async fn the_call_deadline_covers_the_body() {
    let rig = Rig::new("[defaults]\ntimeout = { call = '1s' }").await;
    let (pending, mut call) = rig.hold().await;
    call.declare(KIB);
    call.write(call.opening()).await;
    pending.answer().await.failure("upstream_timeout");
}

#[tokio::test]
async fn a_stream_lives_while_it_speaks_and_ends_when_it_idles() {
    let rig = Rig::new("timeout = { idle = '1500ms' }\n[server]\nheartbeat = '100ms'").await;
    let (mut reply, mut call) = rig.client.stream(&rig.upstream).await;
    for step in 2..22 {
        sleep(Duration::from_millis(100)).await;
        call.event(call.progress(step)).await;
        assert_eq!(reply.next_message().await, progress(step));
    }
    // weir's own heartbeats do not count as life.
    reply.answer().await.failure("upstream_timeout");
}

#[tokio::test]
async fn no_other_timeout_cuts_a_long_call_short() {
    let config = "timeout = { connect = '1s', discover = '1s' }\n\
                  [server]\nread_timeout = '1s'\nwrite_timeout = '1s'\n\
                  [budget]\nwait = '100ms'";
    let rig = Rig::scripted(Script::legacy(), config).await;
    let mut calls = Vec::new();
    for endpoint in rig.endpoints() {
        calls.push(rig.client.via(endpoint).hold(&rig.upstream).await);
    }
    sleep(Duration::from_millis(1500)).await;
    for (pending, call) in calls {
        call.say("done");
        assert_eq!(pending.answer().await.said(), "done");
    }
}

#[tokio::test]
async fn the_connect_deadline_covers_the_tls_handshake() {
    let mute = TcpListener::bind("127.0.0.1:0").unwrap();
    let setup = Setup::new();
    Identity::loopback().save(&setup, "ca");
    let config = format!(
        "[[upstream]]\nname = 'a'\nurl = 'https://{}/mcp'\ntls = {{ ca_file = 'ca.pem' }}\n\
         timeout = {{ connect = '200ms', discover = '1h' }}",
        mute.local_addr().unwrap()
    );
    let weir = setup.start(&config).await;
    Client::new(&weir)
        .call("a__echo")
        .await
        .failure("upstream_unavailable");
}
