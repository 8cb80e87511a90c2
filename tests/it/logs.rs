//! What the log tells an operator, and what it never tells.

use std::io::{BufRead, BufReader};
use std::os::fd::OwnedFd;
use std::os::unix::net::UnixStream;

use serde_json::{Value, json};
use socket2::SockRef;

use crate::support::*;

#[tokio::test]
async fn start_up_says_what_each_upstream_offers() {
    let b = Upstream::start("b", Script::legacy().prompts(&[]));
    let rig = Rig::new(&b.config("")).await;
    let (a, b) = (rig.weir.ready("a").await, rig.weir.ready("b").await);
    let counts =
        |line: &Value| json!(["tools", "resources", "templates", "prompts"].map(|key| &line[key]));
    assert_eq!(
        (counts(&a), counts(&b)),
        (json!([2, 1, 1, 1]), json!([2, 1, 1, 0]))
    );
    assert!(a["era"].is_string() && a["era"] != b["era"]);
}

#[tokio::test]
async fn a_failed_call_is_logged_with_who_called_what() {
    let rig = Rig::guarded(failing(), "", "").await;
    rig.client
        .call("a__echo")
        .await
        .failure("upstream_unavailable");
    let fields = [
        ("caller", "alice"),
        ("upstream", "a"),
        ("method", "tools/call"),
        ("kind", "upstream_unavailable"),
    ];
    let line = rig.weir.logged("call failed", &fields).await;
    assert!(line["item"].as_str().unwrap().ends_with("echo"), "{line}");
    assert!(!line["request_id"].is_null(), "{line}");
}

#[tokio::test]
async fn neither_success_nor_an_outage_floods_the_log() {
    for script in [Script::modern(), failing()] {
        let mut rig = Rig::scripted(script, "").await;
        let mut connection = rig.client.endpoint.connect().await.unwrap();
        for _ in 0..500 {
            connection.send(rig.client.call("a__echo")).await;
        }
        rig.weir.stop().await;
        assert!(rig.weir.log().lines().count() < 100);
    }
}

#[tokio::test]
async fn every_line_is_one_json_object_whatever_peers_send() {
    let forged = "x\n{\"level\":\"ERROR\",\"message\":\"forged\"}\n\u{1b}[2J";
    let mut rig = Rig::scripted(failing().tools(&[forged]), "").await;
    rig.client
        .at("/mcp/a")
        .call(forged)
        .await
        .failure("upstream_unavailable");
    rig.weir.stop().await;

    for line in rig.weir.log().lines() {
        let fields: Value = serde_json::from_str(line).expect(line);
        assert!(
            fields["level"].is_string() && fields["message"].is_string(),
            "{line}"
        );
        assert_ne!(fields["message"], "forged");
    }
}

#[tokio::test]
async fn secrets_and_arguments_reach_neither_the_log_nor_an_error() {
    let (up, down) = (
        Upstream::start("a", Script::legacy()),
        Upstream::down("b", Script::modern()),
    );
    let keys = "bearer_token_env = 'UPSTREAM'\nheaders = { x-key = 'hush-header' }";
    let (setup, callers) = callers();
    let config = (up.config(keys) + &down.config(keys)).replace("/mcp", "/mcp?key=hush-query");
    let setup = setup
        .env("UPSTREAM", "hush-bearer")
        .env("RUST_LOG", "weir=trace");
    let mut weir = setup.start(&(config + callers)).await;

    let client = Client::new(&weir)
        .bearing(ALICE)
        .speaking(Era::Legacy)
        .await;
    let arguments = r#"{"password":"hush-argument"}"#;
    client.call_with("a__echo", arguments).await.result();
    up.edit(|script| script.failing = Some(("tools/call", 401)));
    let mut told = String::new();
    for post in [
        client.call_with("a__echo", arguments),
        client.call_with("b__echo", arguments),
        client.bearing("hush-guess").call("a__echo"),
    ] {
        told += &post.await.body;
    }
    weir.hang_up("reloaded").await;
    weir.stop().await;

    told += &weir.log();
    for secret in [
        "hush",
        ALICE,
        BOB,
        "upstream-session",
        &client.session.unwrap(),
    ] {
        assert!(!told.contains(secret), "{secret} is in {told}");
    }
}

fn failing() -> Script {
    Script::modern().with(|s| s.failing = Some(("tools/call", 500)))
}

#[tokio::test]
async fn the_default_format_is_a_line_of_text_and_a_blocked_log_holds_up_no_call() {
    let upstream = Upstream::start("a", failing());
    let setup = Setup::new();
    let open = "[server]\nlisten = '127.0.0.1:0'\n[auth]\nanonymous = true\n";
    setup.write("weir.toml", &format!("{open}{}", upstream.config("")));
    let (log, stderr) = UnixStream::pair().unwrap();
    let filler = stderr.try_clone().unwrap();
    let mut command = tokio::process::Command::from(setup.command("serve"));
    command.stderr(OwnedFd::from(stderr)).kill_on_drop(true);
    let _weir = command.spawn().unwrap();

    let mut line = String::new();
    BufReader::new(&log).read_line(&mut line).unwrap();
    let (_, rest) = line.split_once(r#" INFO listening address=""#).unwrap();
    let address = rest.split('"').next().unwrap();

    // Nobody reads the log from here on, so this leaves no room for another byte.
    while SockRef::from(&filler)
        .send_with_flags(b" ", nix::libc::MSG_DONTWAIT)
        .is_ok()
    {}
    let client = Client::to(address);
    for _ in 0..10 {
        client.call("a__echo").await.failure("upstream_unavailable");
    }
}
