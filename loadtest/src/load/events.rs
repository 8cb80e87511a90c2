//! Splits a stream of server-sent events.

use memchr::{memchr, memchr2};

#[derive(Default)]
pub(crate) struct Events {
    /// The data of the event so far, with a line feed after each line.
    data: Vec<u8>,
    /// How much of the input is known to hold no line break.
    searched: usize,
    after_carriage_return: bool,
}

impl Events {
    /// Takes whole lines from `input` until they make an event that has data, and returns that.
    pub(crate) fn next(&mut self, input: &mut Vec<u8>) -> Option<Vec<u8>> {
        loop {
            let from = self.searched.min(input.len());
            let Some(end) = memchr2(b'\n', b'\r', &input[from..]).map(|at| from + at) else {
                self.searched = input.len();
                return None;
            };
            let completes_crlf = self.after_carriage_return && input[..=end] == *b"\n";
            self.after_carriage_return = input[end] == b'\r';
            self.searched = 0;

            let event = match completes_crlf {
                true => None,
                false => self.line(&input[..end]),
            };
            input.drain(..=end);
            if event.is_some() {
                return event;
            }
        }
    }

    fn line(&mut self, line: &[u8]) -> Option<Vec<u8>> {
        if line.is_empty() {
            let mut data = std::mem::take(&mut self.data);
            data.pop();
            return (!data.is_empty()).then_some(data);
        }
        let (field, value) = match memchr(b':', line) {
            Some(colon) => (&line[..colon], &line[colon + 1..]),
            None => (line, &[][..]),
        };
        if field == b"data" {
            let value = value.strip_prefix(b" ").unwrap_or(value);
            self.data.extend_from_slice(value);
            self.data.push(b'\n');
        }
        None
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn events_are_the_same_for_any_split() {
        let stream = concat!(
            ": heartbeat\n\n",
            "id: 1\ndata:\n\n",
            "event: message\r\ndata: one\r\ndata:two\r\n\r\n",
            "data: three\r\r",
            "data: unfinished\n",
        );
        for size in 1..=stream.len() {
            let (mut events, mut input, mut found) = (Events::default(), Vec::new(), Vec::new());
            for chunk in stream.as_bytes().chunks(size) {
                input.extend_from_slice(chunk);
                found.extend(std::iter::from_fn(|| events.next(&mut input)));
            }
            assert_eq!(found, [&b"one\ntwo"[..], b"three"], "chunks of {size}");
        }
    }
}
