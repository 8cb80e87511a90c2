//! Pieces of HTTP and JSON that tests assemble by hand.

/// `body` in chunks of `size` bytes, which must not cut a character.
pub fn chunked(body: &str, size: usize) -> String {
    let chunks = body.as_bytes().chunks(size).map(|chunk| {
        let chunk = str::from_utf8(chunk).unwrap();
        format!("{:x}\r\n{chunk}\r\n", chunk.len())
    });
    chunks.chain(["0\r\n\r\n".into()]).collect()
}

/// A JSON object of exactly `length` bytes. It does not repeat, so a misplaced piece shows.
pub fn padding(length: usize) -> String {
    let length = length - r#"{"p":""}"#.len();
    let blocks = (0..=length / 100).map(|n| format!("{n:08}{}", "x".repeat(92)));
    format!(r#"{{"p":"{}"}}"#, &String::from_iter(blocks)[..length])
}

pub const CHUNKED: &str = "transfer-encoding: chunked";
/// The head of a JSON response, without its framing.
pub const JSON_HEAD: &str = "HTTP/1.1 200 OK\r\ncontent-type: application/json\r\n";
