//! Cuts a result down to a rule's `output_max_bytes` and `output_max_lines`.

use serde_json::json;

use super::json;

/// Of the text in a result. `usize::MAX` is no limit.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Cap {
    pub bytes: usize,
    pub lines: usize,
}

impl Cap {
    pub const NONE: Self = Self {
        bytes: usize::MAX,
        lines: usize::MAX,
    };

    pub fn min(self, other: Self) -> Self {
        Self {
            bytes: self.bytes.min(other.bytes),
            lines: self.lines.min(other.lines),
        }
    }

    /// The response with its result cut. `None` if it fits.
    pub fn apply(self, response: &str) -> Option<String> {
        let mut room = Room {
            left: self,
            is_cut: false,
        };
        let cut = json::rebuild(response, |key, value| {
            Some(if key == "result" {
                room.result(value).into()
            } else {
                value.into()
            })
        });
        room.is_cut.then_some(cut)
    }
}

struct Room {
    left: Cap,
    is_cut: bool,
}

impl Room {
    fn result(&mut self, result: &str) -> String {
        // It repeats the text, so it has the same room to itself. A part of it would not be valid.
        let (structured, mut is_dropped) = (self.left.bytes, false);
        let mut cut = json::rebuild(result, |key, value| match key {
            "content" | "contents" | "messages" => Some(self.list(value).into()),
            // That of a task.
            "result" if value.starts_with('{') => Some(self.result(value).into()),
            "structuredContent" if value.len() > structured => {
                is_dropped = true;
                None
            }
            _ => Some(value.into()),
        });
        self.is_cut |= is_dropped;
        if !self.is_cut {
            return cut;
        }
        let note = json!({ "type": "text", "text": NOTE });
        for (key, note) in [
            ("messages", json!({ "role": "user", "content": note })),
            ("content", note),
        ] {
            if let Some(list) = json::get(&cut, &[key]) {
                let blocks = [json::elements(list), vec![&note.to_string()]]
                    .concat()
                    .join(",");
                cut = json::with(&cut, &[(key, Some(&format!("[{blocks}]")))]);
            }
        }
        let meta = json::with(
            json::get(&cut, &["_meta"]).unwrap_or_default(),
            &[("weir/truncated", Some("true"))],
        );
        json::with(&cut, &[("structuredContent", None), ("_meta", Some(&meta))])
    }

    fn list(&mut self, list: &str) -> String {
        let kept = json::elements(list)
            .into_iter()
            .filter_map(|block| self.block(block));
        format!("[{}]", kept.collect::<Vec<_>>().join(","))
    }

    /// A content block, a resource or a prompt's message. `None` if nothing of it fits.
    fn block(&mut self, block: &str) -> Option<String> {
        for key in ["content", "resource"] {
            if let Some(inner) = json::get(block, &[key]) {
                return Some(json::with(block, &[(key, Some(&self.block(inner)?))]));
            }
        }
        let Some(text) = json::text(block, &["text"]) else {
            // Half an image is of no use.
            let left = self.left.bytes.checked_sub(block.len());
            self.is_cut |= left.is_none();
            self.left.bytes = left?;
            return Some(block.to_owned());
        };
        let mut size = 0;
        for line in text.split_inclusive('\n').take(self.left.lines) {
            (size, self.left.lines) = (size + line.len(), self.left.lines - 1);
        }
        let size = text.floor_char_boundary(size.min(self.left.bytes));
        self.left.bytes -= size;
        if size == text.len() {
            return Some(block.to_owned());
        }
        (self.is_cut, self.left.bytes) = (true, 0);
        // A resource has no block to put the note in.
        let is_resource = json::get(block, &["uri"]).is_some();
        let kept = if is_resource {
            format!("{}\n{NOTE}", &text[..size])
        } else {
            text[..size].to_owned()
        };
        (size > 0).then(|| json::with(block, &[("text", Some(&json::quote(&kept)))]))
    }
}

const NOTE: &str = "[weir cut this output, which was longer than policy allows. Ask for less.]";
