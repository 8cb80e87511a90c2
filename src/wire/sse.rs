//! Server-sent events, decoded and encoded as they stream. No line is ever held whole.

use std::ops::Range;

use bytes::Bytes;

use super::rope::Rope;

pub const EVENT_START: &str = "event: message\ndata: ";
pub const EVENT_END: &str = "\n\n";
pub const HEARTBEAT: &str = ":\n\n";
/// Ends a half-sent event so that it cannot parse. The late event type makes clients skip it:
/// the Python SDK would otherwise give up before it read the error that follows.
pub const EVENT_ABORT: &str = "\ndata: !\nevent: aborted\n\n";

/// Appends JSON text to an open event. Line breaks, which can only be white space, start a new
/// `data` line.
pub fn push_data(out: &mut Rope, json: &Bytes) {
    let mut at = 0;
    for stop in memchr::memchr2_iter(b'\n', b'\r', json) {
        out.push_range(json, at..stop);
        if json[stop] == b'\n' {
            out.push("\ndata: ");
        }
        at = stop + 1;
    }
    out.push_range(json, at..json.len());
}

#[derive(Debug, PartialEq)]
pub enum Item {
    /// Part of the current event's data, as a range of the input.
    Data(Range<usize>),
    /// The line feed between two `data` lines.
    LineFeed,
    /// The end of an event that had data. Only those of type `message` carry MCP.
    End { is_message: bool },
}

#[derive(Debug, Default)]
pub struct Decoder {
    line: Line,
    word: Word,
    after_cr: bool,
    has_data: bool,
    is_foreign: bool,
}

impl Decoder {
    /// The next item in `input[*at..]`. `None` means that the input is used up.
    pub fn next(&mut self, input: &[u8], at: &mut usize) -> Option<Item> {
        loop {
            let byte = *input.get(*at)?;
            if std::mem::take(&mut self.after_cr) && byte == b'\n' {
                *at += 1;
                continue;
            }
            let item = match (self.line, byte) {
                (_, b'\n' | b'\r') => {
                    *at += 1;
                    self.after_cr = byte == b'\r';
                    self.end_line()
                }
                (Line::Name, b':') => {
                    *at += 1;
                    self.end_name()
                }
                (Line::Colon(field), _) => {
                    *at += usize::from(byte == b' ');
                    self.line = Line::Value(field);
                    None
                }
                (Line::Name | Line::Value(Field::Event), _) => {
                    *at += 1;
                    self.word.push(byte);
                    None
                }
                (Line::Value(field), _) => {
                    let start = *at;
                    let rest = &input[start..];
                    *at += memchr::memchr2(b'\n', b'\r', rest).unwrap_or(rest.len());
                    (field == Field::Data && !self.is_foreign).then_some(Item::Data(start..*at))
                }
            };
            if item.is_some() {
                return item;
            }
        }
    }

    fn end_name(&mut self) -> Option<Item> {
        let word = std::mem::take(&mut self.word);
        let name = word.as_bytes();
        let field = match name.strip_prefix("\u{feff}".as_bytes()).unwrap_or(name) {
            b"data" => Field::Data,
            b"event" => Field::Event,
            _ => Field::Other,
        };
        self.line = Line::Colon(field);
        let continues = field == Field::Data && std::mem::replace(&mut self.has_data, true);
        (continues && !self.is_foreign).then_some(Item::LineFeed)
    }

    fn end_line(&mut self) -> Option<Item> {
        let item = match self.line {
            Line::Name if self.word.len == 0 => {
                let is_message = !std::mem::take(&mut self.is_foreign);
                std::mem::take(&mut self.has_data).then_some(Item::End { is_message })
            }
            Line::Name => self.end_name(),
            Line::Colon(_) | Line::Value(_) => None,
        };
        if let Line::Colon(Field::Event) | Line::Value(Field::Event) = self.line {
            self.is_foreign = !matches!(self.word.as_bytes(), b"" | b"message");
        }
        (self.line, self.word) = Default::default();
        item
    }
}

#[derive(Clone, Copy, Debug, Default)]
enum Line {
    #[default]
    Name,
    Colon(Field),
    Value(Field),
}

#[derive(Clone, Copy, Debug, PartialEq)]
enum Field {
    Data,
    Event,
    Other,
}

/// The start of a field name or event type: longer than any that matters, after a byte order mark.
#[derive(Debug, Default)]
struct Word {
    bytes: [u8; 9],
    len: u8,
}

impl Word {
    fn push(&mut self, byte: u8) {
        if let Some(slot) = self.bytes.get_mut(usize::from(self.len)) {
            *slot = byte;
            self.len += 1;
        }
    }

    fn as_bytes(&self) -> &[u8] {
        &self.bytes[..self.len.into()]
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;
    use crate::wire::strategies::{json_text, pieces, seeded};

    fn messages(stream: &[u8], cuts: &[u16]) -> Vec<String> {
        let (mut decoder, mut data, mut messages) = (Decoder::default(), Vec::new(), Vec::new());
        for piece in pieces(stream, cuts) {
            let mut at = 0;
            while let Some(item) = decoder.next(&piece, &mut at) {
                match item {
                    Item::Data(range) => data.extend(&piece[range]),
                    Item::LineFeed => data.push(b'\n'),
                    Item::End { is_message } => {
                        let text = String::from_utf8(std::mem::take(&mut data)).unwrap();
                        messages.extend(is_message.then_some(text));
                    }
                }
            }
        }
        messages
    }

    proptest! {
        #![proptest_config(seeded())]

        #[test]
        fn line_ends_and_splits_change_nothing(end in "\n|\r\n|\r", cuts: Vec<u16>) {
            let stream = "\u{feff}data:first\n\n: comment\n\nid: 1\ndata:\n\nevent: other\ndata: x\n\n\
                event:message\ndata:  a\ndata\ndatabase: no\ndata: b:c\nretry: 5\n\n\
                data: y\nevent: messages\n\ndata: cut off";
            let found = messages(stream.replace('\n', &end).as_bytes(), &cuts);
            prop_assert_eq!(found, ["first", "", " a\n\nb:c"]);
        }

        #[test]
        fn any_json_survives_an_event(json in json_text(), cuts: Vec<u16>) {
            let mut out = Rope::from(EVENT_START);
            pieces(json.as_bytes(), &cuts).iter().for_each(|piece| push_data(&mut out, piece));
            out.push(EVENT_END);
            prop_assert_eq!(messages(&out.into_bytes(), &cuts), [json.replace('\r', "")]);
        }
    }
}
