//! Bulk data of the two kinds that tools return.
//!
//! A payload depends only on its size and shape, so the generator can check an answer by making
//! the same bytes as the mock.

use std::fmt::Write;

use serde::{Deserialize, Serialize};

/// What a large value looks like to a JSON scanner.
#[derive(Clone, Copy, Debug, Eq, Hash, PartialEq, Deserialize, Serialize, clap::ValueEnum)]
#[serde(rename_all = "lowercase")]
pub enum Shape {
    /// One string of source code, full of escaped quotes and line breaks.
    Text,
    /// An array of many small objects.
    Objects,
}

impl Shape {
    /// A JSON value of this shape, `size` bytes long (at least 2).
    pub fn generate(self, size: usize) -> String {
        let (open, close) = match self {
            Self::Text => ('"', '"'),
            Self::Objects => ('[', ']'),
        };
        let interior = size.saturating_sub(1).max(1);

        let mut json = String::with_capacity(size + 256);
        json.push(open);
        for n in 0.. {
            let whole = json.len();
            self.append(&mut json, n);
            if json.len() > interior {
                json.truncate(whole);
                break;
            }
        }
        json.extend(std::iter::repeat_n(' ', interior - json.len()));
        json.push(close);
        json
    }

    /// Every item carries its number, so that a repeated or swapped window cannot go unnoticed.
    fn append(self, json: &mut String, n: usize) {
        let written = match self {
            Self::Text => write!(
                json,
                concat!(
                    r#"/// Looks up entry {n}, or says why it can't.\n"#,
                    r#"fn entry_{n}(table: &Table) -> Result<Entry, Error> {{\n"#,
                    r#"    let key = format!(\"{{}}\\\\{n}\", table.root());\n"#,
                    r#"    table.get(&key).ok_or(Error::new(\"not found\"))\n"#,
                    r#"}}\n\n"#,
                ),
                n = n
            ),
            Self::Objects => write!(
                json,
                r#"{}{{"id":{n},"name":"item-{n}","score":0.{},"open":{},"tags":["a","b"]}}"#,
                if n == 0 { "" } else { "," },
                n % 997,
                n.is_multiple_of(3),
            ),
        };
        written.expect("writing to a string cannot fail");
    }
}

/// The length and a checksum of `bytes`: what the mock's `digest` tool answers.
pub fn digest(bytes: &[u8]) -> String {
    // Eight bytes a step, as the mock shares its core with the generator.
    let (words, rest) = bytes.as_chunks::<8>();
    let sum = (words.iter().map(|word| u64::from_le_bytes(*word)))
        .chain(rest.iter().map(|byte| u64::from(*byte)))
        .fold(0_u64, |sum, word| sum.rotate_left(7).wrapping_add(word));
    format!("{} bytes, checksum {sum:016x}", bytes.len())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn payloads_are_json_of_the_exact_size() {
        for shape in [Shape::Text, Shape::Objects] {
            for size in [2, 3, 100, 1000, 65_537] {
                let json = shape.generate(size);
                assert_eq!(json.len(), size);
                serde_json::from_str::<serde_json::Value>(&json).unwrap();
            }
        }
    }

    #[test]
    fn digest_depends_on_order() {
        assert_ne!(digest(b"aaaaaaaabbbbbbbb"), digest(b"bbbbbbbbaaaaaaaa"));
    }
}
