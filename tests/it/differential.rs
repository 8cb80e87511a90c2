//! weir's HTTP/1 framing against hyper's. `fuzz/` runs the same comparison under libFuzzer.

#[path = "../../fuzz/oracle.rs"]
mod oracle;

use proptest::prelude::*;
use proptest::sample::select;
use proptest::test_runner::RngSeed;

const REQUEST: &str = "POST / HTTP/1.1\r\nhost: a\r\n";
const RESPONSE: &str = "HTTP/1.1 200 OK\r\n";

/// The framing headers and the body of a valid message, and what that body holds.
fn valid() -> impl Strategy<Value = (String, String)> {
    let chunk = ("[a-f0\r\n]{1,20}", "0{0,2}", "( ?;[a-z=\"]{0,5})?");
    let chunked =
        (prop::collection::vec(chunk, 0..4), "(x: y\r\n){0,2}").prop_map(|(chunks, trailers)| {
            let coded = |(data, zeros, extension): &(String, String, String)| {
                format!("{zeros}{:X}{extension}\r\n{data}\r\n", data.len())
            };
            let body: String = chunks.iter().map(coded).collect();
            let data = chunks.into_iter().map(|chunk| chunk.0).collect();
            (
                format!("Transfer-Encoding: Chunked\r\n\r\n{body}0\r\n{trailers}\r\n"),
                data,
            )
        });
    let sized = "[a-f0\r\n]{0,20}".prop_map(|data| {
        (
            format!("content-length: {}\r\n\r\n{data}", data.len()),
            data,
        )
    });
    prop_oneof![chunked, sized]
}

/// Bytes with which requests are smuggled.
fn damage() -> impl Strategy<Value = &'static str> {
    select(&[
        "",
        "\r",
        "\n",
        "\r\n",
        " ",
        "\t",
        "\x0b",
        "\0",
        ",",
        ";",
        ":",
        "+",
        "-",
        "0",
        "0x",
        "f",
        "\r\n ",
        "ffffffffffffffff",
        ", chunked",
        "identity, ",
        "content-length: 3\r\n",
        "content-length : 3\r\n",
        "transfer-encoding: chunked\r\n",
        "transfer-encoding:\r\n chunked\r\n",
        "connection: close\r\n",
        "0\r\n\r\n",
    ])
}

#[test]
fn trailers_are_counted_like_headers() {
    for (count, accepted) in [(128, 1), (129, 0)] {
        let trailers = "x: y\r\n".repeat(count);
        let stream = format!("{REQUEST}transfer-encoding: chunked\r\n\r\n0\r\n{trailers}\r\n");
        assert_eq!(oracle::requests(stream.as_bytes(), 7).len(), accepted);
    }
}

proptest! {
    #![proptest_config(ProptestConfig {
        cases: 2000,
        rng_seed: RngSeed::Fixed(1),
        failure_persistence: None,
        ..ProptestConfig::default()
    })]

    #[test]
    fn valid_messages_are_read_whole(first in valid(), second in valid(), step in 1..30usize) {
        let stream = format!("{REQUEST}{}{REQUEST}{}", first.0, second.0);
        let expected = [&first, &second].map(|(_, data)| ("POST".to_owned(), data.clone().into_bytes()));
        prop_assert_eq!(oracle::requests(stream.as_bytes(), step), expected);

        let stream = format!("HTTP/1.1 100 Continue\r\n\r\n{RESPONSE}{}", first.0);
        prop_assert_eq!(oracle::response(stream.as_bytes(), step), Some(("200".into(), first.1.into())));
    }

    #[test]
    fn damaged_messages_are_never_read_differently(
        (mut message, _) in valid(),
        edits in prop::collection::vec((any::<prop::sample::Index>(), 0..3usize, damage()), 1..3),
        step in 1..30usize,
    ) {
        for (at, removed, inserted) in edits {
            let at = at.index(message.len());
            message.replace_range(at..message.len().min(at + removed), inserted);
        }
        oracle::requests(format!("{REQUEST}{message}{REQUEST}\r\n").as_bytes(), step);
        oracle::response(format!("{RESPONSE}{message}").as_bytes(), step);
    }
}
