//! Reads server-sent events as a browser does.

use std::mem;

/// The data of every complete `message` event in `stream`.
pub fn messages(stream: &str) -> Vec<String> {
    let stream = stream.trim_start_matches('\u{feff}');
    let stream = stream.replace("\r\n", "\n").replace('\r', "\n");
    let lines = stream.split_inclusive('\n');

    let mut messages = Vec::new();
    let (mut name, mut data) = ("", Vec::new());
    for line in lines.filter_map(|line| line.strip_suffix('\n')) {
        if line.is_empty() {
            let message = mem::take(&mut data).join("\n");
            if matches!(mem::take(&mut name), "" | "message") && !message.is_empty() {
                messages.push(message);
            }
            continue;
        }
        let (field, value) = line.split_once(':').unwrap_or((line, ""));
        let value = value.strip_prefix(' ').unwrap_or(value);
        match field {
            "event" => name = value,
            "data" => data.push(value),
            _ => {}
        }
    }
    messages
}
