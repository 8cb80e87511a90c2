//! Checks a large payload as it streams past, without copying or parsing it.
//!
//! The generator shares a core with the mock. Parsing megabytes would starve the proxy under test.

use memchr::memmem;

/// Collects a body, with the string [`STAND_IN`] in place of an exact copy of the payload.
/// A body with no exact copy is collected as it is.
pub(super) struct Abridger<'a> {
    payload: &'a [u8],
    state: State,
    /// What has been collected. A reader may take whole lines from the front.
    pub(super) text: Vec<u8>,
}

impl<'a> Abridger<'a> {
    pub(super) fn new(payload: &'a [u8]) -> Self {
        Self {
            payload,
            state: match payload.len() > OPENING {
                true => State::Seeking,
                false => State::Copying,
            },
            text: Vec::new(),
        }
    }

    pub(super) fn push(&mut self, chunk: &[u8]) {
        match self.state {
            State::Seeking => {
                let from = self.text.len().saturating_sub(OPENING - 1);
                self.text.extend_from_slice(chunk);
                if let Some(at) = memmem::find(&self.text[from..], &self.payload[..OPENING]) {
                    let candidate = self.text.split_off(from + at);
                    self.compare(0, &candidate);
                }
            }
            State::Comparing { matched } => self.compare(matched, chunk),
            State::Copying => self.text.extend_from_slice(chunk),
        }
    }

    fn compare(&mut self, matched: usize, chunk: &[u8]) {
        let (seen, unseen) = self.payload.split_at(matched);
        if let Some(rest) = chunk.strip_prefix(unseen) {
            self.text.extend(format!("\"{STAND_IN}\"").bytes());
            self.text.extend_from_slice(rest);
            self.state = State::Copying;
        } else if unseen.starts_with(chunk) {
            let matched = matched + chunk.len();
            self.state = State::Comparing { matched };
        } else {
            self.text.extend_from_slice(seen);
            self.text.extend_from_slice(chunk);
            self.state = State::Copying;
        }
    }
}

#[derive(Clone, Copy)]
enum State {
    Seeking,
    Comparing { matched: usize },
    Copying,
}

pub(super) const STAND_IN: &str = "(the expected payload)";

/// How many of its first bytes mark the start of the payload.
const OPENING: usize = 32;

#[cfg(test)]
mod tests {
    use super::*;
    use crate::payload::Shape;

    fn collect(payload: &str, body: &str, chunk_size: usize) -> String {
        let mut abridger = Abridger::new(payload.as_bytes());
        for chunk in body.as_bytes().chunks(chunk_size) {
            abridger.push(chunk);
        }
        String::from_utf8(abridger.text).unwrap()
    }

    #[test]
    fn an_exact_copy_is_replaced_however_it_is_split() {
        let payload = Shape::Text.generate(300);
        let body = format!("[1,{payload},2]");
        for size in 1..=body.len() {
            let collected = collect(&payload, &body, size);
            assert_eq!(collected, format!("[1,\"{STAND_IN}\",2]"));
        }
    }

    #[test]
    fn any_changed_byte_keeps_the_body_whole() {
        let payload = Shape::Objects.generate(300);
        for at in 0..payload.len() {
            let body = format!("[1,{}~{},2]", &payload[..at], &payload[at + 1..]);
            for size in [1, 7, 1000] {
                assert_eq!(collect(&payload, &body, size), body);
            }
        }
    }
}
