//! What weir answers itself, and what it demands of a client of each era.

use serde_json::{Value, json};

use crate::support::*;

#[tokio::test]
async fn discover_describes_weir_and_not_its_upstream() {
    let rig = Rig::new("").await;
    let result = rig.client.ask("server/discover").await.result();
    assert_eq!(result["resultType"], "complete");
    assert!(
        result["supportedVersions"]
            .as_array()
            .unwrap()
            .contains(&MODERN.into())
    );
    assert!(result["ttlMs"].is_u64() && result["cacheScope"].is_string());
    assert_eq!(result["_meta"][META_SERVER]["name"], "weir");
}

#[tokio::test]
async fn every_legacy_revision_gets_a_session() {
    let rig = Rig::new("").await;
    for revision in LEGACY {
        let client = rig.client.session_of(revision).await;
        assert!(
            client
                .session
                .iter()
                .all(|id| id.bytes().all(|byte| byte.is_ascii_graphic()))
        );
        assert_eq!(client.ask("ping").await.result(), json!({}));
        // The oldest revision has no version header.
        assert_eq!(
            client.call("a__echo").without(VERSION).await.said(),
            "a/echo"
        );
    }
}

#[tokio::test]
async fn initialize_offers_the_newest_legacy_revision_for_one_it_lacks() {
    let rig = Rig::new("").await;
    for revision in ["1999-01-01", "2099-01-01", MODERN] {
        let result = rig.client.initialize(revision).await.result();
        assert_eq!(result["protocolVersion"], LEGACY[0]);
        assert_eq!(result["serverInfo"]["name"], "weir");
    }
}

#[tokio::test]
async fn every_advertised_capability_works() {
    for pairing in PAIRINGS {
        let rig = Rig::pairing(pairing, "").await;
        let client = &rig.client;
        let capabilities = capabilities(client, pairing.0).await;
        assert!(capabilities["tools"].is_object());

        for name in capabilities.as_object().unwrap().keys() {
            let posts = match name.as_str() {
                "tools" => vec![client.ask("tools/list"), client.call("a__echo")],
                "prompts" => vec![client.ask("prompts/list"), client.prompt("a__greet")],
                "resources" => vec![
                    client.ask("resources/list"),
                    client.ask("resources/templates/list"),
                    client.read("mcp://a/memo:insights"),
                ],
                "completions" => vec![client.complete(prompt_completion("a__greet"))],
                "logging" if pairing.0 == Era::Legacy => {
                    vec![client.request("logging/setLevel", json!({"level": "info"}))]
                }
                "logging" => vec![client.request(
                    "tools/call",
                    json!({"name": "a__echo", "_meta": {META_LEVEL: "info"}}),
                )],
                other => panic!("{other} is advertised, but nothing here exercises it"),
            };
            for post in posts {
                post.await.result();
            }
        }
    }
}

#[tokio::test]
async fn only_extensions_that_weir_can_route_are_advertised() {
    let offered = json!({"tools": {}, "extensions": {TASKS: {}, APPS: {}, "x/y": {"a": 1}}});
    let rig = Rig::guarded(
        Script::modern().with(|s| s.capabilities = offered),
        "",
        "allow = ['a/echo']",
    )
    .await;
    let (merged, alone) = (&rig.client, rig.client.at("/mcp/a"));
    for (client, era, expected) in [
        (merged, Era::Modern, json!({TASKS: {}, APPS: {}})),
        (merged, Era::Legacy, json!({APPS: {}})),
        (
            &alone,
            Era::Modern,
            json!({TASKS: {}, APPS: {}, "x/y": {"a": 1}}),
        ),
        (
            &alone.bearing(BOB),
            Era::Modern,
            json!({TASKS: {}, APPS: {}}),
        ),
    ] {
        assert_eq!(capabilities(client, era).await["extensions"], expected);
    }
}

#[tokio::test]
async fn instructions_are_labelled_where_they_are_merged() {
    let script = |text| Script::legacy().with(|s| s.instructions = Some(text));
    let b = Upstream::start("b", script("Use \"b\"."));
    let rig = Rig::guarded(
        script("Use a."),
        &b.config("prefix = ''"),
        "allow = ['b/*']",
    )
    .await;
    let instructions = async |client: Client| {
        let text = client.ask("server/discover").await.result()["instructions"].take();
        assert_eq!(
            client.initialize(LEGACY[0]).await.result()["instructions"],
            text
        );
        text
    };
    let of_b = "# Server \"b\"\n\nUse \"b\".";
    assert_eq!(instructions(rig.client.at("/mcp/a")).await, "Use a.");
    assert_eq!(instructions(rig.client.bearing(BOB)).await, of_b);
    assert_eq!(
        instructions(rig.client.clone()).await,
        format!("# Server \"a\" (its tool and prompt names start with a__)\n\nUse a.\n\n{of_b}")
    );
}

#[tokio::test]
async fn an_unknown_method_passes_only_where_it_cannot_get_round_a_filter() {
    for (era, upstream_era) in PAIRINGS {
        let script = Script::of(upstream_era).holding("events/poll");
        let rig = Rig::guarded(script, "", "allow = ['a/echo']").await;
        let alone = rig.client.at("/mcp/a");
        let status = if era == Era::Modern { 404 } else { 200 };
        for client in [rig.client.clone(), alone.bearing(BOB)] {
            let answer = client.speaking(era).await.ask("events/poll").await;
            answer.error(status, METHOD_NOT_FOUND);
        }
        let alone = alone.speaking(era).await;
        alone
            .ask("Tools/Call")
            .await
            .error(status, METHOD_NOT_FOUND);

        let mut posts = vec![alone.ask("events/poll")];
        if era == Era::Legacy {
            posts.push(alone.ask("events/poll").edit(r#","params":{}"#, ""));
        }
        for post in posts {
            let pending = post.start();
            let call = rig.upstream.held().await;
            let is_modern = call.request.params()["_meta"][META_VERSION] == MODERN;
            assert_eq!(is_modern, upstream_era == Era::Modern);
            call.result(json!({"skills": [1]}));
            assert_eq!(pending.answer().await.result()["skills"], json!([1]));
        }
    }
}

#[tokio::test]
async fn mirror_headers_must_match_the_body() {
    let rig = Rig::new("").await;
    let call = || rig.client.call("a__echo");
    for post in [
        call().without(VERSION),
        call().without("mcp-method"),
        call().without("mcp-name"),
        call().header(VERSION, LEGACY[0]),
        call().header("mcp-method", "tools/list"),
        call().header("mcp-name", "a__hold"),
        call().header("mcp-name", "A__ECHO"),
        call().header("mcp-name", "=?base64?!!!?="),
        call().also("mcp-name", "a__hold"),
        call().also("mcp-method", "tools/list"),
        rig.client.prompt("a__greet").without("mcp-name"),
        rig.client
            .read("mcp://a/memo:insights")
            .header("mcp-name", "memo:insights"),
    ] {
        println!("{}", post.head());
        post.await.error(400, HEADER_MISMATCH);
    }
    assert_eq!(rig.upstream.calls(), 0);
}

#[tokio::test]
async fn a_name_is_decoded_before_it_is_compared() {
    let rig = Rig::new("").await;
    let call = || rig.client.call("a__echo");
    for post in [
        call().header("mcp-name", "=?base64?YV9fZWNobw==?="),
        call().edit("a__echo", r"a_\u005fech\u006f"),
        call().edit(r#""name""#, r#""n\u0061me""#),
        call().edit("tools/call", r"tools\/call"),
    ] {
        assert_eq!(post.await.said(), "a/echo");
    }
}

#[tokio::test]
async fn a_legacy_request_is_routed_by_its_body_alone() {
    for upstream in ERAS {
        let rig = Rig::pairing((Era::Legacy, upstream), "").await;
        let post = rig.client.call("a__echo").header("mcp-name", "a__hold");
        assert_eq!(post.header("mcp-method", "ping").await.said(), "a/echo");
    }
}

#[tokio::test]
async fn a_modern_request_needs_its_meta() {
    let rig = Rig::new("").await;
    for key in [META_VERSION, META_CAPABILITIES] {
        let post = rig.client.call("a__echo").edit(key, "other");
        post.await.error(400, INVALID_PARAMS);
    }
}

#[tokio::test]
async fn an_unknown_version_is_told_which_are_supported() {
    let rig = Rig::new("").await;
    let post = rig.client.call("a__echo").edit(MODERN, "2099-01-01");
    let error = post
        .header(VERSION, "2099-01-01")
        .await
        .error(400, UNSUPPORTED_VERSION);
    assert_eq!(error["data"]["requested"], "2099-01-01");
    assert!(
        error["data"]["supported"]
            .as_array()
            .unwrap()
            .contains(&MODERN.into())
    );

    let legacy = rig.client.speaking(Era::Legacy).await;
    assert_eq!(
        legacy
            .ask("ping")
            .header(VERSION, "1999-01-01")
            .await
            .status,
        400
    );
}

#[tokio::test]
async fn an_unknown_method_is_404_only_where_that_cannot_mean_a_lost_session() {
    let rig = Rig::new("").await;
    for method in ["no/such", "initialize", "ping", "logging/setLevel"] {
        rig.client.ask(method).await.error(404, METHOD_NOT_FOUND);
    }
    let legacy = rig.client.speaking(Era::Legacy).await;
    legacy.ask("no/such").await.error(200, METHOD_NOT_FOUND);
}

#[tokio::test]
async fn a_notification_is_accepted_and_runs_no_tool() {
    let rig = Rig::new("").await;
    for era in ERAS {
        let client = rig.client.speaking(era).await;
        let answer = client.notify("notifications/future", json!({})).await;
        assert_eq!((answer.status, &*answer.body), (202, ""));
        client
            .notify("tools/call", json!({"name": "a__echo"}))
            .await;
    }
    rig.client.settle().await;
    assert_eq!(rig.upstream.calls(), 0);
}

async fn capabilities(client: &Client, era: Era) -> Value {
    let post = match era {
        Era::Modern => client.ask("server/discover"),
        Era::Legacy => client.initialize(LEGACY[0]),
    };
    post.await.result()["capabilities"].take()
}
