//! Lists: their pages, order, cursors, cache hints and freshness.

use serde_json::{Value, json};

use crate::support::*;

#[tokio::test]
async fn an_empty_config_is_a_gateway_with_no_tools() {
    let weir = Weir::start("").await;
    for era in ERAS {
        let client = Client::new(&weir).speaking(era).await;
        assert!(client.tools().await.is_empty());
        client.call("echo").await.error(200, INVALID_PARAMS);
    }
}

#[tokio::test]
async fn every_page_is_fetched_and_served_as_one() {
    let names = Vec::from_iter((100..350).map(|n| format!("n{n}")));
    let names = Vec::from_iter(names.iter().map(String::as_str));
    for era in ERAS {
        let script = Script::of(era).with(|s| (s.page_size, s.sse) = (40, era == Era::Legacy));
        let script = script
            .tools(&names)
            .prompts(&names)
            .resources(&names)
            .templates(&names);
        let rig = Rig::scripted(script, "prefix = ''").await;
        assert_eq!(rig.client.tools().await, names);
        assert_eq!(rig.client.prompts().await, names);
        assert_eq!(rig.client.resources().await, names);
        assert_eq!(rig.client.templates().await, names);
    }
}

#[tokio::test]
async fn an_empty_cursor_continues_a_list_and_a_null_one_ends_it() {
    let (upstream, weir) = listing_by_hand().await;
    let page = |name, cursor| json!({"tools": [{"name": name}], "nextCursor": cursor});
    upstream.held().await.result(page("one", json!("")));
    let second = upstream.held().await;
    assert_eq!(second.request.params()["cursor"], "");
    second.result(page("two", Value::Null));
    assert_eq!(Client::new(&weir).tools().await, ["a__one", "a__two"]);
}

#[tokio::test]
async fn cursors_that_never_end_do_not_hold_up_the_list() {
    let (upstream, weir) = listing_by_hand().await;
    let endless = async {
        loop {
            upstream
                .held()
                .await
                .result(json!({"tools": [], "nextCursor": "again"}));
        }
    };
    let client = Client::new(&weir);
    tokio::select! {
        () = endless => {}
        tools = client.tools() => assert!(tools.is_empty()),
    }
}

#[tokio::test]
async fn a_malformed_or_repeated_entry_does_not_spoil_its_list() {
    let odd = ["7", "{}", r#"{"name":7}"#, r#"{"name":"echo"}"#].map(String::from);
    let rig = Rig::scripted(Script::modern().with(|s| s.tools.extend(odd)), "").await;
    assert_eq!(rig.client.tools().await, ["a__echo", "a__hold"]);
}

#[tokio::test]
async fn only_what_an_upstream_advertises_is_listed() {
    let script = Script::legacy().with(|s| s.capabilities = json!({"tools": {}}));
    let rig = Rig::scripted(script, "").await;
    assert_eq!(rig.client.tools().await, ["a__echo", "a__hold"]);
    assert!(rig.upstream.received("prompts/list").is_empty());
    assert!(rig.upstream.received("resources/list").is_empty());
}

#[tokio::test]
async fn a_server_that_lacks_the_templates_method_keeps_its_other_lists() {
    let upstream = Upstream::start("a", Script::legacy().holding("resources/templates/list"));
    let weir = Weir::start(&upstream.config("")).await;
    upstream
        .held()
        .await
        .error(200, json!({"code": METHOD_NOT_FOUND, "message": "no"}));
    let client = Client::new(&weir);
    assert_eq!(client.resources().await, ["mcp://a/memo:insights"]);
    assert!(client.templates().await.is_empty());
}

#[tokio::test]
async fn the_order_does_not_depend_on_who_answered_first() {
    let mut lists = Vec::new();
    for late in [0, 1] {
        let upstreams = ["b", "a"].map(|name| Upstream::start(name, Script::modern()));
        upstreams[late].edit(|script| script.failing = Some(("tools/list", 503)));
        let weir = Weir::start(&(upstreams[0].config("") + &upstreams[1].config(""))).await;
        weir.ready(upstreams[1 - late].name()).await;
        upstreams[late].edit(|script| script.failing = None);
        weir.ready(upstreams[late].name()).await;
        lists.push(Client::new(&weir).tools().await);
    }
    assert_eq!(lists[0].len(), 4);
    assert_eq!(lists[0], lists[1]);
}

#[tokio::test]
async fn a_cursor_that_weir_never_issued_is_invalid() {
    let rig = Rig::new("").await;
    for era in ERAS {
        let client = rig.client.speaking(era).await;
        for list in ["tools", "prompts", "resources", "resources/templates"] {
            let page = |cursor| client.request(&format!("{list}/list"), json!({"cursor": cursor}));
            page(Value::Null).await.result();
            for cursor in [json!("1"), json!(""), json!(1)] {
                page(cursor).await.error(200, INVALID_PARAMS);
            }
        }
    }
}

#[tokio::test]
async fn a_merged_list_has_the_shortest_life_and_narrowest_scope_of_its_parts() {
    let brief = Script::modern().with(|s| s.ttl_ms = 300_000);
    let private = Script::modern().with(|s| s.cache_scope = "private");
    for (other, ttl, scope) in [
        (Upstream::start("b", brief), 200_000..=300_000, "public"),
        (Upstream::start("b", private), 500_000..=600_000, "private"),
        (Upstream::start("b", Script::legacy()), 0..=0, "private"),
    ] {
        let rig = Rig::new(&other.config("")).await;
        let result = rig.client.ask("tools/list").await.result();
        assert!(ttl.contains(&result["ttlMs"].as_u64().unwrap()), "{result}");
        assert_eq!(result["cacheScope"], scope);
    }
}

#[tokio::test]
async fn a_list_with_a_gap_is_not_worth_caching() {
    let b = Upstream::down("b", Script::modern());
    let rig = Rig::new(&b.config("")).await;
    assert!(ttl(&rig.client).await <= 5000);
}

#[tokio::test]
async fn the_ttl_is_what_remains() {
    let rig = Rig::new("").await;
    let first = ttl(&rig.client).await;
    eventually("a shorter ttl", async || ttl(&rig.client).await < first).await;
}

#[tokio::test]
async fn a_list_that_depends_on_the_caller_is_private() {
    let rig = Rig::guarded(Script::modern(), "", "allow = ['a/echo']").await;
    // A shared cache would show Alice's list to Bob, so hers is private too.
    for token in [BOB, ALICE] {
        let result = rig.client.bearing(token).ask("tools/list").await.result();
        assert_eq!(result["cacheScope"], "private");
    }
}

#[tokio::test]
async fn a_fresh_list_costs_the_upstream_nothing() {
    for era in ERAS {
        let rig = Rig::pairing((Era::Modern, era), "").await;
        for _ in 0..5 {
            rig.client.tools().await;
        }
        assert_eq!(rig.upstream.received("tools/list").len(), 1);
    }
}

#[tokio::test]
async fn a_stale_list_is_served_while_one_refresh_runs() {
    let (rig, refresh) = refreshing().await;
    for _ in 0..5 {
        assert_eq!(rig.client.tools().await, ["a__echo", "a__hold"]);
    }
    assert_eq!(rig.upstream.received("tools/list").len(), 2);

    refresh.result(json!({"tools": [{"name": "new"}], "ttlMs": 600_000}));
    eventually("the new list", async || {
        rig.client.tools().await == ["a__new"]
    })
    .await;
    assert_eq!(rig.client.call("a__new").await.said(), "a/new");
    rig.client.call("a__echo").await.error(200, INVALID_PARAMS);
}

#[tokio::test]
async fn a_failed_refresh_keeps_the_old_list() {
    let (rig, refresh) = refreshing().await;
    refresh.status(503);
    eventually("another attempt", async || {
        assert_eq!(rig.client.tools().await, ["a__echo", "a__hold"]);
        rig.upstream.received("tools/list").len() > 2
    })
    .await;
    rig.assert_serves().await;
}

async fn listing_by_hand() -> (Upstream, Weir) {
    let upstream = Upstream::start("a", Script::modern().holding("tools/list"));
    let weir = Weir::start(&upstream.config("timeout = { discover = '2s' }")).await;
    (upstream, weir)
}

/// A rig whose list has gone stale, and the request that refreshes it.
async fn refreshing() -> (Rig, Exchange) {
    let rig = Rig::scripted(Script::modern().with(|s| s.ttl_ms = 1), "").await;
    rig.upstream.edit(|script| script.held.push("tools/list"));
    eventually("a refresh", async || {
        rig.client.tools().await;
        rig.upstream.received("tools/list").len() > 1
    })
    .await;
    let refresh = rig.upstream.held().await;
    (rig, refresh)
}

async fn ttl(client: &Client) -> u64 {
    client.ask("tools/list").await.result()["ttlMs"]
        .as_u64()
        .unwrap()
}

#[tokio::test]
async fn a_failing_side_list_does_not_take_the_tools_away() {
    let script = Script::modern().with(|s| s.failing = Some(("prompts/list", 500)));
    let rig = Rig::scripted(script, "").await;
    assert_eq!(rig.client.tools().await, ["a__echo", "a__hold"]);
    assert!(rig.client.prompts().await.is_empty());
    let method = [("method", "prompts/list")];
    rig.weir.logged("list failed", &method).await;
}
