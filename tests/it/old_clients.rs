//! What only the oldest revisions have, and what they lack: batches, `/sse`, and kinds of content.

use serde_json::{Value, json};

use crate::support::*;

#[tokio::test]
async fn each_element_of_a_batch_is_checked_and_answered_as_a_call_of_its_own() {
    let rig = Rig::new("expose_tools = ['echo']").await;
    let client = rig.client.session_of(LEGACY[2]).await;
    let call = |id, name| request(id, "tools/call", json!({"name": name}));
    let modern = json!({"name": "a__echo", "_meta": {META_VERSION: MODERN, META_CAPABILITIES: {}}});
    let batch = json!([
        call(1, "a__echo"),
        call(2, "a__hold"),
        request(3, "initialize", json!({"protocolVersion": LEGACY[2]})),
        request(4, "tools/call", modern),
        notification("notifications/initialized", json!({})),
        [call(5, "a__echo")],
    ]);
    for accept in [EVENT_STREAM, JSON] {
        let answer = client.send(&batch).header("accept", accept).await;
        let mut responses = match accept {
            JSON => serde_json::from_str(&answer.body).unwrap(),
            _ => answer.messages(),
        };
        responses.sort_by_key(|response| response["id"].as_u64());
        let codes: Vec<_> = responses
            .iter()
            .map(|response| response["error"]["code"].as_i64())
            .collect();
        assert_eq!(
            codes,
            [
                Some(INVALID_REQUEST),
                None,
                Some(INVALID_PARAMS),
                Some(INVALID_REQUEST),
                Some(METHOD_NOT_FOUND)
            ]
        );
    }
    assert_eq!(rig.upstream.calls(), 2);
    assert_eq!(client.send(&json!([batch[4]])).await.status, 202);
}

#[tokio::test]
async fn a_batch_is_refused_if_empty_too_long_or_of_a_later_revision() {
    let rig = Rig::new("").await;
    let (oldest, later) = (
        rig.client.session_of(LEGACY[2]).await,
        rig.client.session_of(LEGACY[1]).await,
    );
    let pings = |count| Value::from_iter((0..count).map(|id| request(id, "ping", json!({}))));
    assert_eq!(oldest.send(&pings(256)).await.messages().len(), 256);
    for post in [
        oldest.send(&pings(0)),
        oldest.send(&pings(257)),
        later.send(&pings(1)),
        later.send(&pings(1)).without(VERSION),
        rig.client.send(&pings(1)),
    ] {
        post.await.error(400, INVALID_REQUEST);
    }
}

#[tokio::test]
async fn an_sse_stream_is_a_session_that_only_its_caller_can_post_to() {
    for era in ERAS {
        let rig = Rig::guarded(Script::of(era), "", "").await;
        assert_eq!(
            Client::new(&rig.weir).at("/sse").bare("GET").await.status,
            401
        );
        let (mut stream, client) = open(&rig.client, "/sse/a").await;
        let call = |id, name| request(id, "tools/call", json!({"name": name}));
        assert_eq!(client.bearing(BOB).send(&call(1, "echo")).await.status, 404);

        // A cancelled call gets no response, and one in flight holds up no other.
        client.send(&call(2, "hold")).await;
        let held = rig.upstream.held().await;
        assert_eq!(client.send(&call(3, "echo")).await.status, 202);
        assert_eq!(stream.next_message().await["id"], 3);
        client
            .send(&notification(CANCELLED, json!({"requestId": 2})))
            .await;
        held.abandoned().await;

        rig.reload(&format!("expose_tools = ['hold']\n{}", callers().1))
            .await;
        assert_eq!(
            stream.next_message().await["method"],
            "notifications/tools/list_changed"
        );

        client.send(&call(4, "hold")).await;
        let held = rig.upstream.held().await;
        drop(stream);
        held.abandoned().await;
        assert_eq!(client.send(&call(5, "hold")).await.status, 404);
    }
}

#[tokio::test]
async fn long_answers_on_one_sse_stream_do_not_mix() {
    let rig = Rig::new("").await;
    let (mut stream, client) = open(&rig.client, "/sse").await;
    let mut calls = Vec::new();
    for id in [1, 2] {
        client
            .send(&request(id, "tools/call", json!({"name": "a__hold"})))
            .await;
        let mut call = rig.upstream.held().await;
        call.begin(JSON);
        call.write(call.opening() + &id.to_string().repeat(100 * KIB))
            .await;
        calls.push((id, call));
    }
    for (id, call) in calls.into_iter().rev() {
        call.end("").await;
        let expected = response(&id.into(), saying(&id.to_string().repeat(100 * KIB)));
        assert!(stream.next_message().await == expected);
    }
}

#[tokio::test]
async fn a_drain_lets_the_calls_of_an_sse_stream_finish() {
    let mut rig = Rig::new("[server]\ndrain = '10m'").await;
    let (stream, client) = open(&rig.client, "/sse").await;
    client
        .send(&request(1, "tools/call", json!({"name": "a__hold"})))
        .await;
    let call = rig.upstream.held().await;
    rig.weir.signal(nix::sys::signal::Signal::SIGTERM);
    rig.weir.logged("draining", &[]).await;
    call.say("done");
    assert_eq!(stream.answer().await.said(), "done");
    assert!(rig.weir.exited().await.success());
}

#[tokio::test]
async fn content_that_a_revision_lacks_becomes_text() {
    let rig = Rig::new("").await;
    let content = json!([{"type": "audio", "data": "x".repeat(20 * KIB)}, {"type": "resource_link", "uri": "memo:x"}]);
    for (revision, expected) in [
        ("2024-11-05", ["text", "text"]),
        (LEGACY[2], ["audio", "text"]),
        (LEGACY[1], ["audio", "resource_link"]),
    ] {
        let (pending, call) = rig
            .client
            .session_of(revision)
            .await
            .hold(&rig.upstream)
            .await;
        call.result(json!({"content": content}));
        let blocks = pending.answer().await.result()["content"].take();
        assert_eq!([&blocks[0]["type"], &blocks[1]["type"]], expected);
        assert!(blocks[1].to_string().contains("mcp://a/memo:x"));
    }
}

#[tokio::test]
async fn headers_from_a_stale_schema_are_made_again_once() {
    let rig = Rig::pairing((Era::Legacy, Era::Modern), "").await;
    let schema = json!({"properties": {"region": {"type": "string", "x-mcp-header": "Region"}}});
    rig.upstream.edit(|script| {
        script.tools = vec![json!({"name": "hold", "inputSchema": schema}).to_string()]
    });
    let pending = rig
        .client
        .call_with("a__hold", r#"{"region":"north"}"#)
        .start();
    for expected in [None, Some("north")] {
        let call = rig.upstream.held().await;
        assert_eq!(call.request.header("mcp-param-region"), expected);
        call.error(400, json!({"code": HEADER_MISMATCH, "message": "no"}));
    }
    pending.answer().await.error(200, HEADER_MISMATCH);
}

/// An initialized stream, and a client that posts to its endpoint.
pub async fn open(client: &Client, path: &str) -> (Reply, Client) {
    let mut stream = client.at(path).bare("GET").start().reply().await;
    stream.until(|text| text.contains("\n\n")).await;
    let client = client.at(stream
        .received()
        .trim()
        .strip_prefix("event: endpoint\ndata: ")
        .unwrap());
    client.initialize("2024-11-05").await;
    assert_eq!(
        stream.next_message().await["result"]["protocolVersion"],
        "2024-11-05"
    );
    client
        .send(&notification("notifications/initialized", json!({})))
        .await;
    (stream, client)
}
