//! Prefixes, aliases and URI namespaces: whatever weir shows can be used through weir.

use serde_json::json;

use crate::support::*;

#[tokio::test]
async fn names_are_routed_by_table_and_never_split() {
    let other = Upstream::start("a_", Script::modern().tools(&["x", "b__c"]));
    let rig = Rig::scripted(Script::modern().tools(&["_y", "b__c"]), &other.config("")).await;
    for (tool, owner) in [
        ("a___x", "a_/x"),
        ("a___y", "a/_y"),
        ("a__b__c", "a/b__c"),
        ("a___b__c", "a_/b__c"),
    ] {
        assert_eq!(rig.client.call(tool).await.said(), owner);
    }
}

#[tokio::test]
async fn the_first_upstream_in_the_file_wins_a_collision_though_it_answers_last() {
    let first = Upstream::start("first", Script::modern().holding("tools/list"));
    let second = Upstream::modern("second");
    let weir = Weir::start(&(first.config("prefix = ''") + &second.config("prefix = ''"))).await;
    let client = Client::new(&weir);
    weir.ready("second").await;

    let pending = client.call("echo").start();
    first
        .held()
        .await
        .result(json!({"tools": [{"name": "echo"}]}));
    assert_eq!(pending.answer().await.said(), "first/echo");
    assert_eq!(client.tools().await, ["echo", "hold"]);
    assert_eq!(client.prompts().await, ["greet"]);
    assert_eq!(
        client.at("/mcp/second").call("echo").await.said(),
        "second/echo"
    );
    weir.logged("name collision", &[("level", "WARN")]).await;
}

#[tokio::test]
async fn unportable_names_get_distinct_stable_aliases() {
    let stem = "x".repeat(70);
    let (one, two) = (format!("{stem}1"), format!("{stem}2"));
    let mut originals = ["fs.read", "fs:read", "fs_read", "lösen", "a b", &one, &two];

    let mut runs = Vec::new();
    for _ in 0..2 {
        let rig = Rig::scripted(Script::modern().tools(&originals).prompts(&originals), "").await;
        let aliases = rig.client.tools().await;
        assert_eq!(distinct(&aliases), originals.len());
        assert_eq!(distinct(rig.client.prompts().await), originals.len());
        let mut reached = Vec::new();
        for alias in &aliases {
            let portable = |byte: u8| byte.is_ascii_alphanumeric() || b"_-".contains(&byte);
            assert!(alias.len() <= 64 && alias.bytes().all(portable), "{alias}");
            reached.push(rig.client.call(alias).await.said());
        }
        assert_eq!(distinct(&reached), originals.len());
        assert_eq!(rig.client.call("a__fs_read").await.said(), "a/fs_read");
        rig.weir.logged("name aliased", &[]).await;

        let mut routes = Vec::from_iter(aliases.into_iter().zip(reached));
        routes.sort();
        runs.push(routes);
        originals.reverse();
    }
    assert_eq!(runs[0], runs[1]);
}

#[tokio::test]
async fn a_prefix_can_be_chosen() {
    let rig = Rig::new("prefix = 'my-'").await;
    assert_eq!(rig.client.tools().await, ["my-echo", "my-hold"]);
    assert_eq!(rig.client.call("my-echo").await.said(), "a/echo");
    rig.client.call("a__echo").await.error(200, INVALID_PARAMS);
}

#[tokio::test]
async fn an_empty_prefix_and_an_upstreams_own_path_keep_names_and_uris() {
    for (config, path) in [("prefix = ''", "/mcp"), ("", "/mcp/a")] {
        let rig = Rig::new(config).await;
        let client = rig.client.at(path);
        assert_eq!(client.tools().await, ["echo", "hold"]);
        assert_eq!(client.prompts().await, ["greet"]);
        assert_eq!(client.resources().await, ["memo:insights"]);
        assert_eq!(client.templates().await, ["file:///users/{name}"]);
        assert_eq!(client.call("echo").await.said(), "a/echo");
        for uri in ["memo:insights", "file:///users/ada"] {
            assert_eq!(client.read(uri).await.result()["contents"][0]["uri"], uri);
        }
    }
}

#[tokio::test]
async fn only_an_upstreams_own_path_forwards_unlisted_names() {
    let b = Upstream::start("b", Script::modern().tools(&["fs.read"]));
    let rig = Rig::new(&b.config("")).await;
    rig.client.call("b__new").await.error(200, INVALID_PARAMS);

    let client = rig.client.at("/mcp/b");
    assert_eq!(client.tools().await, ["fs.read"]);
    for name in ["new", "a__echo", "quote\"and\r\nbreak"] {
        assert_eq!(client.call(name).await.said(), format!("b/{name}"));
    }
}

#[tokio::test]
async fn listed_uris_can_be_read_back() {
    let rig = Rig::scripted(Script::modern().resources(&URIS.map(|(uri, _)| uri)), "").await;
    let mut listed = rig.client.resources().await;
    let mut expected = URIS.map(|(_, shown)| shown);
    listed.sort();
    expected.sort();
    assert_eq!(listed, expected);

    for (original, shown) in URIS {
        let contents = json!([{"uri": shown, "text": format!("a/{original}")}]);
        assert_eq!(rig.client.read(shown).await.result()["contents"], contents);
    }
}

#[tokio::test]
async fn links_in_results_are_namespaced() {
    let blocks = |uri| {
        [
            json!({"type": "resource_link", "name": "n", "uri": uri}),
            json!({"type": "resource", "resource": {"uri": uri, "text": "memo:insights"}}),
        ]
    };
    let messages = |uri| json!(blocks(uri).map(|block| json!({"role": "user", "content": block})));

    for (client, upstream) in PAIRINGS {
        let rig = Rig::scripted(Script::of(upstream).holding("prompts/get"), "").await;
        let client = rig.client.speaking(client).await;
        for (original, shown) in URIS {
            let (pending, call) = client.hold(&rig.upstream).await;
            call.result(json!({"content": blocks(original)}));
            assert_eq!(
                pending.answer().await.result()["content"],
                json!(blocks(shown))
            );

            let pending = client.prompt("a__greet").start();
            rig.upstream
                .held()
                .await
                .result(json!({"messages": messages(original)}));
            assert_eq!(pending.answer().await.result()["messages"], messages(shown));
        }
    }
}

#[tokio::test]
async fn a_tools_view_can_be_read_though_it_is_not_listed() {
    let meta = |uri| json!({"ui": {"resourceUri": uri}, "ui/resourceUri": uri});
    let tool = json!({"name": "chart", "_meta": meta("ui://chart/view.html")});
    let rig = Rig::scripted(
        Script::modern().with(|s| s.tools = vec![tool.to_string()]),
        "",
    )
    .await;

    let listed = rig.client.ask("tools/list").await.result();
    assert_eq!(listed["tools"][0]["_meta"], meta("ui://a/chart/view.html"));
    let read = rig.client.read("ui://a/chart/view.html").await.result();
    assert_eq!(read["contents"][0]["text"], "a/ui://chart/view.html");
}

#[tokio::test]
async fn a_uri_without_a_namespace_is_routed_by_the_catalog() {
    let script = Script::modern()
        .resources(&["memo:b"])
        .templates(&["https://b.test/{page}"]);
    let b = Upstream::start("b", script);
    let rig = Rig::new(&b.config("")).await;
    for (uri, owner) in [
        ("memo:insights", "a"),
        ("file:///users/ada", "a"),
        ("memo:b", "b"),
        ("https://b.test/intro", "b"),
    ] {
        let result = rig.client.read(uri).await.result();
        assert_eq!(result["contents"][0]["text"], format!("{owner}/{uri}"));
    }
    for uri in [
        "memo:nothing",
        "mcp://c/memo:insights",
        "mcp://",
        "ui://c/x",
    ] {
        let error = rig.client.read(uri).await.error(200, INVALID_PARAMS);
        assert_eq!(error["data"]["uri"], uri);
    }
}

/// As the upstream spells it, and as weir shows it.
const URIS: [(&str, &str); 7] = [
    ("memo:insights", "mcp://a/memo:insights"),
    ("file:///a%20b/c?d=e#f", "mcp://a/file:///a%20b/c?d=e#f"),
    ("wiki://café/\"x\"", "mcp://a/wiki://café/\"x\""),
    ("mcp://a/nested:x", "mcp://a/mcp://a/nested:x"),
    ("ui://view/main.html", "ui://a/view/main.html"),
    ("skill://pdf/SKILL.md", "skill://a/pdf/SKILL.md"),
    ("https://docs.test/page", "https://docs.test/page"),
];
