//! HTTP/1 framing, byte by byte: where a request ends must never be in doubt.

use tokio::task::yield_now;

use crate::support::*;

#[tokio::test]
async fn ambiguous_lengths_are_refused_and_end_the_connection() {
    let rig = Rig::new("").await;
    let post = rig.client.call("a__echo");
    let (plain, chunks) = (&post.body, &chunked(&post.body, usize::MAX));
    let (n, all) = (plain.len(), chunks.len());

    let shapes = [
        (format!("content-length: {all}\r\n{CHUNKED}"), chunks),
        (format!("{CHUNKED}\r\ncontent-length: {all}"), chunks),
        (format!("content-length: {n}\r\ncontent-length: 0"), plain),
        (format!("content-length: 0\r\ncontent-length: {n}"), plain),
        (format!("content-length: {n}, 0"), plain),
        (format!("content-length: +{n}"), plain),
        (format!("content-length: -{n}"), plain),
        (format!("content-length: {n:#x}"), plain),
        (format!("content-length: {}", (1 << 64) + n as u128), plain),
        (format!("content-length : {n}"), plain),
        ("content-length:".into(), plain),
        (format!("{CHUNKED}, identity"), chunks),
        (format!("{CHUNKED}\r\n{CHUNKED}"), chunks),
        (format!("{CHUNKED}\r\ntransfer-encoding: identity"), chunks),
        ("transfer-encoding: gzip, chunked".into(), chunks),
        ("transfer-encoding: xchunked".into(), chunks),
        ("transfer-encoding : chunked".into(), chunks),
        ("transfer-encoding:\r\n chunked".into(), chunks),
        (format!("x-note: a\r{CHUNKED}"), chunks),
    ];
    for (framing, body) in shapes {
        println!("{framing:?}");
        assert_refused(&rig, post.framed(&framing, body)).await;
    }
}

#[tokio::test]
async fn malformed_chunks_are_refused_and_end_the_connection() {
    let rig = Rig::new("").await;
    let post = rig.client.call("a__echo");
    let (body, n) = (&post.body, post.body.len());
    for chunks in [
        format!("0x{n:x}\r\n{body}\r\n0\r\n\r\n"),
        format!("+{n:x}\r\n{body}\r\n0\r\n\r\n"),
        format!("1{n:016x}\r\n{body}\r\n0\r\n\r\n"),
        format!("{n:x}\n{body}\r\n0\r\n\r\n"),
        format!("{n:x};a\nb\r\n{body}\r\n0\r\n\r\n"),
        format!("{n:x}\r\n{body}XX0\r\n\r\n"),
        format!("{n:x}\r\n{body}\n0\r\n\r\n"),
        format!("{n:x}\r\n{body}\r\n\r\n\r\n"),
    ] {
        println!("{:?}", chunks.replace(body, "BODY"));
        assert_refused(&rig, post.framed(CHUNKED, &chunks)).await;
    }
}

#[tokio::test]
async fn malformed_heads_are_refused_and_end_the_connection() {
    let rig = Rig::new("").await;
    let post = rig.client.call("a__echo");
    let request = post.framed(CHUNKED, &chunked(&post.body, usize::MAX));
    let host = format!("host: {}\r\n", rig.weir.address());
    for (from, to) in [
        ("HTTP/1.1", "HTTP/1.0".into()),
        ("POST /mcp", "POST /mcp x".into()),
        (&*host, String::new()),
        (&host, format!("{host}x-note: a\0b\r\n")),
        (&host, format!("{host}no colon\r\n")),
        (&host, format!("{host}x-note: {}\r\n", "x".repeat(2 * MIB))),
        (&host, format!("{host}{}", "x-note: x\r\n".repeat(5000))),
    ] {
        println!("{from:?} becomes {:.60}", to.escape_debug().to_string());
        assert_refused(&rig, request.replacen(from, &to, 1)).await;
    }
}

#[tokio::test]
async fn a_repeated_host_is_refused() {
    let rig = Rig::new("").await;
    let post = rig.client.call("a__echo").also("host", "localhost");
    let mut raw = Raw::open(&rig.weir, post.to_http1()).await;
    assert_eq!(raw.answer().await.status, 400);
}

#[tokio::test]
async fn the_body_of_a_refused_request_is_never_taken_for_a_request() {
    let rig = Rig::guarded(Script::modern(), "", "").await;
    let inner = rig.client.call("a__echo").to_http1();
    let last = rig.client.ask("tools/list").header("connection", "close");
    for (outer, status) in [
        (rig.client.bare("POST").without("authorization"), 401),
        (rig.client.bare("POST").header("origin", "null"), 403),
        (rig.client.at("/elsewhere").bare("POST"), 404),
        (rig.client.bare("GET"), 405),
    ] {
        let mut raw = Raw::open(&rig.weir, outer.body(&inner).to_http1() + &last.to_http1()).await;
        assert_eq!(raw.answer().await.status, status);
        raw.rest().await;
        assert_eq!(rig.upstream.calls(), 0, "after {status}");
    }
}

#[tokio::test]
async fn pipelined_requests_are_answered_in_order() {
    let rig = Rig::new("").await;
    let second = rig.client.call("a__echo");
    let requests = [
        rig.client.call("a__hold").to_http1(),
        second.framed(CHUNKED, &chunked(&second.body, 50)),
        rig.client.call("nothing").to_http1(),
    ];
    let mut raw = Raw::open(&rig.weir, requests.concat()).await;
    rig.upstream.held().await.say("first");

    assert_eq!(raw.answer().await.said(), "first");
    assert_eq!(raw.answer().await.said(), "a/echo");
    raw.answer().await.error(200, INVALID_PARAMS);
}

#[tokio::test]
async fn a_request_sent_during_a_call_is_not_taken_for_a_disconnect() {
    let rig = Rig::new("").await;
    let mut raw = Raw::open(&rig.weir, rig.client.call("a__hold").to_http1()).await;
    let call = rig.upstream.held().await;
    raw.send(rig.client.call("a__echo").to_http1()).await;
    rig.client.settle().await;

    call.say("first");
    assert_eq!(raw.answer().await.said(), "first");
    assert_eq!(raw.answer().await.said(), "a/echo");
}

#[tokio::test]
async fn chunked_requests_arrive_whole() {
    let rig = Rig::new("").await;
    for (length, size) in [(10, 1), (10, 7), (200 * KIB, 4093), (200 * KIB, usize::MAX)] {
        let arguments = padding(length);
        let post = rig.client.call_with("a__echo", &arguments);
        let mut raw = Raw::open(&rig.weir, post.framed(CHUNKED, &chunked(&post.body, size))).await;
        assert_eq!(raw.answer().await.said(), "a/echo");
        assert!(rig.upstream.last("tools/call").arguments() == arguments);
    }
}

#[tokio::test]
async fn chunk_extensions_and_trailers_are_skipped() {
    let rig = Rig::new("").await;
    let post = rig.client.call("a__echo");
    let (body, n) = (&post.body, post.body.len());
    let chunks = format!("00{n:X};note=1\r\n{body}\r\n0\r\nmcp-name: a__hold\r\n\r\n");
    let request = post.framed("Transfer-Encoding: Chunked", &chunks);
    let mut raw = Raw::open(&rig.weir, request.repeat(2)).await;
    for _ in 0..2 {
        assert_eq!(raw.answer().await.said(), "a/echo");
    }
}

#[tokio::test]
async fn a_request_may_arrive_a_byte_at_a_time() {
    let rig = Rig::new("").await;
    let post = rig.client.call("a__echo");
    let mut raw = Raw::open(&rig.weir, "").await;
    for request in [
        post.to_http1(),
        post.framed(CHUNKED, &chunked(&post.body, 16)),
    ] {
        for byte in request.bytes() {
            raw.send([byte]).await;
            yield_now().await;
        }
        assert_eq!(raw.answer().await.said(), "a/echo");
    }
}

#[tokio::test]
async fn a_client_that_expects_100_is_told_to_continue() {
    let rig = Rig::new("").await;
    let post = rig.client.call("a__echo").header("expect", "100-continue");
    let mut raw = Raw::open(&rig.weir, post.head()).await;
    assert_eq!(raw.answer().await.status, 100);

    raw.send(&post.body).await;
    assert_eq!(raw.answer().await.said(), "a/echo");
    assert_eq!(rig.upstream.last("tools/call").header("expect"), None);
}

#[tokio::test]
async fn a_request_that_will_be_refused_is_not_told_to_continue() {
    let rig = Rig::guarded(Script::modern(), "[server]\nmax_request = '64KiB'", "").await;
    for (post, status) in [
        (rig.client.bearing("wrong").call("a__echo"), 401),
        (rig.client.call_with("a__echo", &padding(64 * KIB)), 413),
    ] {
        let mut raw = Raw::open(&rig.weir, post.header("expect", "100-continue").head()).await;
        assert_eq!(raw.answer().await.status, status);
    }
}

#[tokio::test]
async fn connection_close_is_honoured() {
    let rig = Rig::new("").await;
    let post = rig.client.call("a__echo").header("connection", "close");
    let mut raw = Raw::open(&rig.weir, post.to_http1()).await;
    assert_eq!(raw.answer().await.said(), "a/echo");
    assert_eq!(raw.rest().await, b"");
}

#[tokio::test]
async fn an_http_1_0_client_gets_no_chunks() {
    let rig = Rig::new("").await;
    let request = rig.client.call_reporting("a__hold").to_http1();
    let mut raw = Raw::open(&rig.weir, request.replacen("HTTP/1.1", "HTTP/1.0", 1)).await;
    let mut call = rig.upstream.held().await;
    call.event(call.progress(1)).await;
    call.conclude("done").await;

    let answer = raw.answer().await;
    assert_eq!(answer.header("transfer-encoding"), None);
    assert_eq!(answer.said(), "done");
}

/// Sends `request` with a good call behind it. Neither may run.
async fn assert_refused(rig: &Rig, request: String) {
    let behind = rig.client.call("a__echo").to_http1();
    let mut raw = Raw::open(&rig.weir, request + &behind).await;
    let answer = raw.answer().await;
    assert!(matches!(answer.status, 400 | 431 | 501), "{answer:?}");
    assert_eq!(raw.rest().await, b"");
    assert_eq!(rig.upstream.calls(), 0);
}
