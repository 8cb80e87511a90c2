//! First contact with upstreams, and how one's trouble stays its own.

use serde_json::json;

use crate::support::*;

#[tokio::test]
async fn discovery_delays_neither_the_listener_nor_other_upstreams() {
    let slow = Upstream::start("slow", Script::modern().holding("server/discover"));
    let quick = Upstream::modern("quick");
    let config = slow.config("timeout = { discover = '1h' }") + &quick.config("");
    let weir = Weir::start(&config).await;
    let _probe = slow.held().await;

    let client = Client::new(&weir).speaking(Era::Legacy).await;
    assert_eq!(client.call("quick__echo").await.said(), "quick/echo");
    client.read("mcp://quick/memo:insights").await.result();
    client.call("neither").await.error(200, INVALID_PARAMS);
    assert_eq!(client.at("/mcp/quick").tools().await, ["echo", "hold"]);
}

#[tokio::test]
async fn lists_and_calls_wait_for_the_first_discovery() {
    let b = Upstream::start("b", Script::modern().holding("tools/list"));
    let rig = Rig::new(&b.config("")).await;
    let (list, call) = (
        rig.client.ask("tools/list").start(),
        rig.client.call("b__late").start(),
    );
    rig.client.settle().await;

    b.held().await.result(json!({"tools": [{"name": "late"}]}));
    assert!(list.answer().await.text().contains("b__late"));
    assert_eq!(call.answer().await.said(), "b/late");
}

#[tokio::test]
async fn the_discover_deadline_covers_the_body() {
    let b = Upstream::start("b", Script::modern().holding("tools/list"));
    let rig = Rig::new(&b.config("timeout = { discover = '1s' }")).await;
    let mut stalled = b.held().await;
    stalled.begin(JSON);
    stalled.write("{").await;

    assert_eq!(rig.client.tools().await, ["a__echo", "a__hold"]);
    rig.weir.unavailable("b").await;
    stalled.abandoned().await;
}

#[tokio::test]
async fn an_upstream_that_is_down_is_reported_and_joins_when_it_recovers() {
    let b = Upstream::down("b", Script::legacy());
    let rig = Rig::pairing((Era::Legacy, Era::Modern), &b.config("")).await;
    assert_eq!(rig.client.tools().await, ["a__echo", "a__hold"]);
    assert!(rig.weir.unavailable("b").await["reason"].is_string());
    for post in [
        rig.client.call("b__echo"),
        rig.client.prompt("b__greet"),
        rig.client.read("mcp://b/memo:insights"),
        rig.client.at("/mcp/b").call("echo"),
    ] {
        let data = post.await.failure("upstream_unavailable");
        assert_eq!(
            (&data["upstream"], &data["retryable"]),
            (&json!("b"), &json!(true))
        );
    }

    b.listen();
    rig.weir.ready("b").await;
    assert_eq!(
        rig.client.tools().await,
        ["a__echo", "a__hold", "b__echo", "b__hold"]
    );
    assert_eq!(rig.client.call("b__echo").await.said(), "b/echo");
}

#[tokio::test]
async fn a_server_that_is_not_mcp_is_unavailable() {
    let script = Script::modern()
        .holding("server/discover")
        .holding("initialize");
    let b = Upstream::start("b", script);
    let rig = Rig::new(&b.config("")).await;
    let website = async {
        loop {
            b.held().await.respond(200, "text/html", "<h1>Welcome</h1>");
        }
    };
    tokio::select! {
        () = website => {}
        _ = rig.weir.unavailable("b") => {}
    }
    assert_eq!(rig.client.tools().await, ["a__echo", "a__hold"]);
}

#[tokio::test]
async fn a_lazy_upstream_is_left_alone_until_it_is_needed() {
    let (b, c) = (Upstream::modern("b"), Upstream::modern("c"));
    let rig = Rig::new(&(b.config("lazy = true") + &c.config("lazy = true"))).await;
    rig.assert_serves().await;
    assert_eq!((b.connections(), c.connections()), (0, 0));

    assert_eq!(rig.client.call("b__echo").await.said(), "b/echo");
    assert_eq!(c.connections(), 0);
    assert!(rig.client.tools().await.contains(&"c__echo".into()));
}

#[tokio::test]
async fn a_disabled_upstream_does_not_exist() {
    let b = Upstream::modern("b");
    let rig = Rig::new(&b.config("enabled = false")).await;
    assert_eq!(rig.client.tools().await, ["a__echo", "a__hold"]);
    rig.client.call("b__echo").await.error(200, INVALID_PARAMS);
    assert_eq!(rig.client.at("/mcp/b").call("echo").await.status, 404);
    assert_eq!(b.connections(), 0);
}

#[tokio::test]
async fn serve_fails_without_a_required_upstream() {
    let vital = Upstream::down("vital", Script::modern());
    let config = vital.config("required = true\ntimeout = { discover = '2s' }");
    let log = Setup::new().refuse(&config).await;
    assert!(log.contains("vital"), "{log}");

    vital.listen();
    let weir = Weir::start(&config).await;
    assert_eq!(
        Client::new(&weir).call("vital__echo").await.said(),
        "vital/echo"
    );
}

#[tokio::test]
async fn many_upstreams_are_all_discovered() {
    let mock = Upstream::start("mock", Script::legacy().tools(&["echo"]));
    let table = |n| mock.config("").replace("'mock'", &format!("'u{n}'"));
    let weir = Weir::start(&String::from_iter((0..100).map(table))).await;
    assert_eq!(distinct(Client::new(&weir).tools().await), 100);
}
