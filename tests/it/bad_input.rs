//! Requests that are not MCP, or too much of it. Each gets its own error and harms nobody.

use serde_json::json;

use crate::support::*;

#[tokio::test]
async fn malformed_json_is_a_parse_error() {
    let rig = Rig::new("").await;
    let good = rig.client.call("a__echo");
    let cut = &good.body[..good.body.len() - 1];
    let trailing = format!("{0}{0}", good.body);
    let bodies = ["", " ", "{", "nonsense", cut, &trailing].map(|body| good.clone().body(body));
    let arguments = [
        r#"{"a":1,}"#,
        r#"{"a" 1}"#,
        r#"{"a":[1 2]}"#,
        r#"{"a":[1}]"#,
        r#"{a:1}"#,
        r#"{"a":01}"#,
        r#"{"a":1.}"#,
        r#"{"a":-}"#,
        r#"{"a":NaN}"#,
        r#"{"a":tru}"#,
        r#"{"a":"\x"}"#,
        r#"{"a":"\u12g4"}"#,
        "{\"a\":\"line\nbreak\"}",
    ]
    .map(|arguments| rig.client.call_with("a__echo", arguments));

    for post in bodies.into_iter().chain(arguments) {
        println!("{}", post.body);
        post.await.error(400, PARSE_ERROR);
    }
    assert_unharmed(&rig).await;
}

#[tokio::test]
async fn invalid_utf8_is_a_parse_error() {
    let rig = Rig::new("").await;
    let request = rig.client.call_with("a__echo", r#"{"a":"~"}"#).to_http1();
    let spoil = |byte| if byte == b'~' { 0xff } else { byte };
    let mut raw = Raw::open(&rig.weir, Vec::from_iter(request.bytes().map(spoil))).await;
    raw.answer().await.error(400, PARSE_ERROR);
    assert_unharmed(&rig).await;
}

#[tokio::test]
async fn a_wrong_envelope_is_an_invalid_request() {
    let rig = Rig::new("").await;
    for era in ERAS {
        let good = rig.client.speaking(era).await.call("a__echo");
        let post = || good.clone();
        for post in [
            post().body("7"),
            post().body("null"),
            post().body("{}"),
            post().edit(r#""jsonrpc":"2.0","#, ""),
            post().edit(r#""2.0""#, r#""1.0""#),
            post().edit(r#""2.0""#, "2.0"),
            post().edit(r#""tools/call""#, "7"),
            post().edit(r#""method":"tools/call","#, ""),
            post().id("null"),
            post().id("true"),
            post().id("[1]"),
            post().id("{}"),
        ] {
            println!("{}", post.body);
            post.await.error(400, INVALID_REQUEST);
        }
    }
    assert_unharmed(&rig).await;
}

#[tokio::test]
async fn a_repeated_routing_key_is_refused_however_it_is_spelled() {
    let rig = Rig::new("").await;
    for era in ERAS {
        let client = rig.client.speaking(era).await;
        let call = || client.call("a__echo");
        let read = || client.read("mcp://a/memo:insights");
        let complete = || client.complete(prompt_completion("a__greet"));
        let with_meta = client.request("tools/call", json!({"name": "a__echo", "_meta": {}}));
        for (post, key, repeated) in [
            (call(), "name", r#""name":"hold""#),
            (call(), "name", r#""name":"a__echo""#),
            (call(), "name", r#""n\u0061me":"hold""#),
            (call(), "method", r#""\u006dethod":"tools/list""#),
            (call(), "id", r#""id":1"#),
            (call(), "params", r#""params":{"name":"hold"}"#),
            (with_meta, "_meta", r#""_meta":{}"#),
            (read(), "uri", r#""uri":"memo:secret""#),
            (complete(), "ref", r#""ref":{}"#),
            (complete(), "type", r#""name":"secret""#),
        ] {
            let key = format!(r#""{key}":"#);
            let post = post.edit(&key, &format!("{repeated},{key}"));
            println!("{}", post.body);
            post.await.error(400, INVALID_REQUEST);
        }
    }
    assert_unharmed(&rig).await;
}

#[tokio::test]
async fn a_call_that_names_nothing_has_invalid_params() {
    let rig = Rig::pairing((Era::Legacy, Era::Modern), "").await;
    for (method, params) in [
        ("tools/call", json!({})),
        ("tools/call", json!({"name": ""})),
        ("prompts/get", json!({})),
        ("resources/read", json!({})),
        ("completion/complete", json!({})),
        ("completion/complete", json!({"ref": {"type": "ref/other"}})),
    ] {
        let answer = rig.client.request(method, params).await;
        answer.error(200, INVALID_PARAMS);
    }
    assert_unharmed(&rig).await;
}

#[tokio::test]
async fn nesting_is_limited() {
    let rig = Rig::new("").await;
    let nested = |depth| format!(r#"{{"a":{}{}}}"#, "[".repeat(depth), "]".repeat(depth));
    for depth in [257, 100_000] {
        let answer = rig.client.call_with("a__echo", &nested(depth)).await;
        assert_eq!(answer.status, 400);
    }
    assert_unharmed(&rig).await;

    let answer = rig.client.call_with("a__echo", &nested(250)).await;
    assert!(answer.text().contains(&nested(250)), "{answer:?}");
}

#[tokio::test]
async fn max_request_is_exact() {
    let rig = Rig::new("[server]\nmax_request = '8KiB'").await;
    let overhead = rig.client.call_with("a__echo", "").body.len();
    for (length, status) in [(8 * KIB + 1, 413), (8 * KIB, 200)] {
        let post = rig.client.call_with("a__echo", &padding(length - overhead));
        for request in [
            post.to_http1(),
            post.framed(CHUNKED, &chunked(&post.body, KIB)),
        ] {
            let mut raw = Raw::open(&rig.weir, request).await;
            assert_eq!(raw.answer().await.status, status);
        }
        let mut connection = Endpoint::h2c(rig.weir.address()).connect().await.unwrap();
        assert_eq!(connection.send(post).await.status, status);
    }
    assert_eq!(rig.upstream.calls(), 3);
}

#[tokio::test]
async fn an_oversized_request_is_refused_before_it_ends() {
    let rig = Rig::new("[server]\nmax_request = '8KiB'").await;
    let post = rig.client.call("a__echo");
    let endless = format!("400\r\n{}\r\n", " ".repeat(KIB)).repeat(9);
    for start in [
        post.framed("content-length: 1000000000000", ""),
        post.framed(CHUNKED, &endless),
    ] {
        assert_eq!(Raw::open(&rig.weir, start).await.answer().await.status, 413);
    }
    assert_unharmed(&rig).await;
}

#[tokio::test]
async fn a_sender_that_stalls_gets_408() {
    let rig = Rig::new("[server]\nread_timeout = '1s'").await;
    let request = rig.client.call("a__echo").to_http1();
    let in_head = Raw::open(&rig.weir, &request[..40]).await;
    let in_body = Raw::open(&rig.weir, &request[..request.len() - 1]).await;
    assert_unharmed(&rig).await;

    for mut raw in [in_head, in_body] {
        assert_eq!(raw.answer().await.status, 408);
        assert_eq!(raw.rest().await, b"");
    }
}

#[tokio::test]
async fn dripping_bytes_does_not_extend_the_read_timeout() {
    let rig = Rig::new("[server]\nread_timeout = '500ms'").await;
    let post = rig.client.call("a__echo");
    for start in [
        "POST /mcp HTTP/1.1\r\nx-note: ".into(),
        post.framed("content-length: 100000", ""),
    ] {
        let mut raw = Raw::open(&rig.weir, start).await;
        eventually("an answer", async || {
            raw.send(" ").await;
            raw.is_readable()
        })
        .await;
        assert_eq!(raw.answer().await.status, 408);
    }
}

#[tokio::test]
async fn a_request_cut_short_does_not_run() {
    let rig = Rig::new("").await;
    let post = rig.client.call("a__echo");
    let longer = format!("content-length: {}", post.body.len() + 1);
    drop(Raw::open(&rig.weir, post.framed(&longer, &post.body)).await);
    rig.client.settle().await;
    assert_unharmed(&rig).await;
}

/// Nothing has reached the upstream, and a good call still does.
async fn assert_unharmed(rig: &Rig) {
    assert_eq!(rig.upstream.calls(), 0);
    rig.assert_serves().await;
}

#[tokio::test]
async fn an_overlong_name_is_refused_unsent() {
    let rig = Rig::new("").await;
    let client = rig.client.at("/mcp/a");
    assert!(client.call(&"n".repeat(16 * KIB)).await.succeeded());
    let answer = client.call(&"n".repeat(16 * KIB + 1)).await;
    answer.error(200, INVALID_PARAMS);
    assert_eq!(rig.upstream.calls(), 1);
}
