//! weir edits names, ids, URIs and era fields. Every other byte arrives as it was sent.

use crate::support::*;

#[tokio::test]
async fn arguments_and_results_keep_their_spelling() {
    for pairing in PAIRINGS {
        let rig = Rig::pairing(pairing, "").await;
        for sse in [false, true] {
            rig.upstream.edit(|script| script.sse = sse);
            for arguments in AWKWARD {
                let answer = rig.client.call_with("a__echo", arguments).await;
                assert_eq!(rig.upstream.last("tools/call").arguments(), arguments);
                assert!(answer.text().contains(arguments), "{answer:?}");
            }
        }
    }
}

#[tokio::test]
async fn between_modern_peers_only_the_name_changes() {
    let rig = Rig::new("").await;
    let post = rig.client.call_with("a__hold", AWKWARD[2]);
    let post = post.edit("{", "\n{ \"future\" :\t[1.0], ");
    let pending = post.clone().start();
    let call = rig.upstream.held().await;
    assert_eq!(call.request.body, post.body.replace("a__hold", "hold"));

    let (id, value) = (call.request.id(), AWKWARD[0]);
    let result = format!(r#"{{"z":{value}, "content":[ ],"resultType":"complete"}}"#);
    let body = format!(r#"{{ "result" : {result},"future":1.0,"id" : {id},"jsonrpc":"2.0"}}"#);
    call.respond(200, JSON, body.clone());
    assert_eq!(pending.answer().await.text(), body);
}

#[tokio::test]
async fn catalog_entries_keep_every_field() {
    let rest = r#""title":"Caf\u00e9","icons":[{"src":"data:,x"}],"_meta":{"z":1,"a":2},"#
        .to_owned()
        + r#""future":{"name":"inner","uri":"x:y","n":9007199254740993,"f":1.10}"#;
    let schemas = r#""outputSchema":{"type":"object"},"inputSchema":{"type":"object"}"#;
    let tool = |name| format!(r#"{{{rest},"name":"{name}",{schemas}}}"#);
    let prompt = |name| format!(r#"{{{rest},"name":"{name}","arguments":[{{"name":"x"}}]}}"#);
    let resource = |uri| format!(r#"{{"name":"r",{rest},"uri":"{uri}"}}"#);
    let template = |uri| format!(r#"{{"name":"r",{rest},"uriTemplate":"{uri}"}}"#);

    for (client, upstream) in PAIRINGS {
        let script = Script {
            tools: vec![tool("t")],
            prompts: vec![prompt("p")],
            resources: vec![resource("x:r")],
            templates: vec![template("x:{+t}{?q}")],
            ..Script::of(upstream)
        };
        let rig = Rig::scripted(script, "").await;
        let client = rig.client.speaking(client).await;
        for (method, entry) in [
            ("tools/list", tool("a__t")),
            ("prompts/list", prompt("a__p")),
            ("resources/list", resource("mcp://a/x:r")),
            ("resources/templates/list", template("mcp://a/x:{+t}{?q}")),
        ] {
            let text = client.ask(method).await.text();
            assert!(text.contains(&entry), "{entry} is not in {text}");
        }
    }
}

#[tokio::test]
async fn ids_come_back_as_they_were_spelled() {
    let long = format!(r#""{}""#, "x".repeat(1000));
    let ids = [
        "0",
        "-1",
        "9007199254740993",
        r#""""#,
        r#""1""#,
        r#""\u0041\"é""#,
        &long,
    ];
    for pairing in PAIRINGS {
        let rig = Rig::pairing(pairing, "").await;
        for id in ids {
            for post in [
                rig.client.call("a__echo"),
                rig.client.call("x"),
                rig.client.ask("tools/list"),
            ] {
                let text = post.id(id).await.text();
                assert!(text.contains(&format!(r#""id":{id}"#)), "{id}: {text}");
            }
        }
    }
}

#[tokio::test]
async fn overlapping_calls_with_one_id_get_their_own_answers() {
    for pairing in PAIRINGS {
        let rig = Rig::pairing(pairing, "").await;
        let mut calls = Vec::new();
        for text in ["first", "second", "third"] {
            let pending = rig.client.call("a__hold").id("1").start();
            calls.push((text, pending, rig.upstream.held().await));
        }

        let ids = distinct(calls.iter().map(|(_, _, call)| call.request.id()));
        assert_eq!(ids, if pairing == PAIRINGS[0] { 1 } else { 3 });
        for (text, pending, call) in calls.into_iter().rev() {
            call.say(text);
            assert_eq!(pending.answer().await.said(), text);
        }
    }
}

#[tokio::test]
async fn large_requests_are_forwarded_whole() {
    for (era, version) in [(Era::Modern, "1.1"), (Era::Legacy, "2")] {
        let rig = Rig::scripted(Script::of(era), &format!("http_version = '{version}'")).await;
        let overhead = rig.client.call_with("a__hold", "").body.len();
        for endpoint in rig.endpoints() {
            for length in [65_537, 8 * MIB] {
                let arguments = padding(length - overhead);
                let client = rig.client.via(endpoint.clone());
                let pending = client.call_with("a__hold", &arguments).start();
                let call = rig.upstream.held().await;
                assert!(call.request.arguments() == arguments, "{length} bytes");
                call.say("done");
                assert_eq!(pending.answer().await.said(), "done");
            }
        }
    }
}

/// Valid JSON that a parser would reject, round or rewrite, or that looks like the envelope.
const AWKWARD: [&str; 6] = [
    r#"{"n":9007199254740993,"big":123456789012345678901234567890}"#,
    r#"{"a":1e400,"b":-0,"c":1.10,"d":1E+2,"e":0.1e-400}"#,
    r#"{ "z" : [ ] ,	"a":{ } , "z":null }"#,
    r#"{"lone":"\ud83d","pair":"\uD83D\uDE00","raw":"é😀","escapes":"\/\u0000\b\\\"\\"}"#,
    r#"{"id":5,"name":"a__echo","name":"x","method":"m","uri":"x:y","_meta":{},"result":{"id":6}}"#,
    r#"{"content":[{"type":"resource_link","uri":"x:y"}],"text":"\"},\"id\":7,\n\ndata: {"}"#,
];
