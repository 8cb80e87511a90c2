//! Replaces matches in the strings of a JSON message, as it streams.
//!
//! A string is searched as the text that it spells. A long one is searched in windows of four
//! steps, each `max_match` bytes of text: a match must start in the first three, and may end in the
//! fourth, with which the next window begins. Steps are counted from the start of the string, so
//! the output is the same for any split of the input.

use std::ops::Range;
use std::sync::Arc;

use regex_automata::Input;
use regex_automata::meta::Regex;
use smallvec::SmallVec;

use super::json;
use super::rope::Rope;
use super::scan::Skip;

pub struct Patterns {
    pub all: Vec<Pattern>,
    /// In bytes of text. Of a longer match, only a part may be replaced.
    pub max_match: usize,
}

pub struct Pattern {
    regex: Regex,
    /// As it is spelled inside a JSON string.
    replacement: String,
}

impl Pattern {
    pub fn new(expression: &str, replacement: &str) -> Result<Self, String> {
        let tree = regex_syntax::parse(expression).map_err(|error| match error {
            regex_syntax::Error::Parse(error) => {
                format!("is not a regular expression: {}", error.kind())
            }
            _ => "is not a regular expression that weir can use".to_owned(),
        })?;
        if tree.properties().minimum_len() == Some(0) {
            return Err("matches the empty text, and so would match everywhere".into());
        }
        let quoted = json::quote(replacement);
        Ok(Self {
            regex: Regex::builder()
                .build_from_hir(&tree)
                .map_err(|error| error.to_string())?,
            replacement: quoted[1..quoted.len() - 1].to_owned(),
        })
    }

    /// Keys and tokens that can be told by their form.
    pub fn credentials(replacement: &str) -> Result<Self, String> {
        Self::new(
            &format!(r"(?-u:\b)(?:{})|{PRIVATE_KEY}", CREDENTIALS.join("|")),
            replacement,
        )
    }

    /// `None` if none of the texts is long enough to be told from ordinary words.
    pub fn literals(texts: &[impl AsRef<str>], replacement: &str) -> Option<Result<Self, String>> {
        let mut texts: Vec<_> = texts
            .iter()
            .map(|text| text.as_ref().trim())
            .filter(|text| text.len() >= MIN_SECRET)
            .collect();
        texts.sort_by_key(|text| std::cmp::Reverse(text.len()));
        let escaped: Vec<_> = texts.into_iter().map(regex_syntax::escape).collect();
        (!escaped.is_empty()).then(|| Self::new(&escaped.join("|"), replacement))
    }
}

pub struct Redactor {
    patterns: Arc<Patterns>,
    /// For the secrets of one call.
    pub extra: Option<Arc<Pattern>>,
    depth: usize,
    /// The last string, if it was short: for a value, that is its key.
    key: SmallVec<[u8; 16]>,
    /// Absent between strings.
    string: Option<Skip>,
    window: Window,
}

/// What has not been sent of the current string.
#[derive(Default)]
struct Window {
    spelled: Vec<u8>,
    /// How much of `spelled` has been decoded into `text`.
    decoded: usize,
    text: Vec<u8>,
    /// How much of `text` is from before `spelled`, for patterns that look behind.
    context: usize,
    /// Where each whole step ends, in `spelled` and in `text`.
    steps: SmallVec<[(usize, usize); 4]>,
}

impl Redactor {
    pub fn new(patterns: Arc<Patterns>) -> Self {
        Self {
            patterns,
            extra: None,
            depth: 0,
            key: SmallVec::new(),
            string: None,
            window: Window::default(),
        }
    }

    /// Forgets the message that was under way.
    pub fn reset(&mut self) {
        (self.depth, self.string, self.window) = (0, None, Window::default());
    }

    /// Takes the next part of a message, and returns what can be sent now.
    pub fn feed(&mut self, mut part: Rope) -> Rope {
        let mut out = Vec::with_capacity(part.len() + self.window.spelled.len());
        while let Some(piece) = part.pop() {
            let mut rest = &piece[..];
            while !rest.is_empty() {
                rest = &rest[self.advance(rest, &mut out)..];
            }
        }
        bytes::Bytes::from(out).into()
    }

    /// Returns how much of `input` it took.
    fn advance(&mut self, input: &[u8], out: &mut Vec<u8>) -> usize {
        let Some(string) = &mut self.string else {
            let quote = input.iter().position(|byte| {
                match byte {
                    b'{' | b'[' => self.depth += 1,
                    b'}' | b']' => self.depth = self.depth.saturating_sub(1),
                    _ => {}
                }
                *byte == b'"'
            });
            self.string = quote.map(|_| Skip::after(b'"'));
            let taken = quote.map_or(input.len(), |at| at + 1);
            out.extend_from_slice(&input[..taken]);
            return taken;
        };
        let input = &input[..input.len().min(4 * self.patterns.max_match)];
        let end = string.end(input);
        self.window
            .spelled
            .extend_from_slice(&input[..end.map_or(input.len(), |end| end - 1)]);
        while self.window.fill(self.patterns.max_match, end.is_some()) {
            self.release(Some(self.window.steps[2]), out);
        }
        if end.is_some() {
            let is_routing = self.is_routing();
            self.key = SmallVec::from_slice(if self.window.text.len() <= 16 {
                &self.window.text
            } else {
                &[]
            });
            match is_routing {
                true => out.extend_from_slice(&self.window.spelled),
                false => self.release(None, out),
            }
            self.window.clear();
            self.string = None;
            out.push(b'"');
        }
        end.unwrap_or(input.len())
    }

    /// Whether the string that has just ended is one that the client must get back as it is.
    fn is_routing(&self) -> bool {
        match (self.depth, &self.key[..]) {
            (1, b"id" | b"method" | b"jsonrpc")
            | (2, b"progressToken" | b"requestState" | b"requestId") => true,
            (_, b"taskId") => self.window.text.starts_with(b"weir1."),
            _ => false,
        }
    }

    /// Sends the window up to `boundary`, or to the end of a match that crosses it.
    fn release(&mut self, boundary: Option<(usize, usize)>, out: &mut Vec<u8>) {
        let Window {
            spelled,
            text,
            context,
            ..
        } = &self.window;
        let (spelled_end, text_end) = boundary.unwrap_or((spelled.len(), text.len()));
        let mut matches: Vec<(Range<usize>, &str)> = Vec::new();
        for pattern in self.patterns.all.iter().chain(self.extra.as_deref()) {
            let found = pattern.regex.find_iter(Input::new(text).range(*context..));
            let found = found.take_while(|found| found.start() < text_end);
            matches.extend(found.map(|found| (found.range(), &*pattern.replacement)));
        }
        matches.sort_by_key(|(range, _)| range.start);
        let (mut at, mut text_at) = (0, *context);
        let mut walk_to = |at: &mut usize, goal: usize| {
            let mut passed = Vec::new();
            *at += decode(
                &spelled[*at..],
                &mut passed,
                goal.saturating_sub(text_at),
                true,
            );
            text_at += passed.len();
            text_at
        };
        let mut covered = *context;
        for (range, replacement) in matches {
            if range.start >= covered {
                let start = at;
                walk_to(&mut at, range.start);
                out.extend_from_slice(&spelled[start..at]);
                out.extend_from_slice(replacement.as_bytes());
            }
            covered = walk_to(&mut at, range.end);
        }
        out.extend_from_slice(&spelled[at.min(spelled_end)..spelled_end]);
        if boundary.is_some() {
            self.window
                .forget(at.max(spelled_end), covered.max(text_end));
        }
    }
}

impl Window {
    /// Decodes what it can, and returns whether it has four steps.
    fn fill(&mut self, step: usize, is_whole: bool) -> bool {
        while self.steps.len() < 4 {
            let goal = self.steps.last().map_or(self.context, |(_, end)| *end) + step;
            self.decoded += decode(
                &self.spelled[self.decoded..],
                &mut self.text,
                goal,
                is_whole,
            );
            if self.text.len() < goal {
                return false;
            }
            self.steps.push((self.decoded, self.text.len()));
        }
        true
    }

    /// Drops what has been sent.
    fn forget(&mut self, spelled: usize, text: usize) {
        self.context = text.min(CONTEXT);
        self.spelled.drain(..spelled);
        self.text.drain(..text - self.context);
        self.decoded -= spelled;
        self.steps = SmallVec::from_slice(&[(self.decoded, self.text.len())]);
    }

    fn clear(&mut self) {
        self.spelled.clear();
        self.text.clear();
        self.steps.clear();
        (self.decoded, self.context) = (0, 0);
    }
}

/// Appends the text that `spelled` stands for, until `text` has `goal` bytes. Returns how much it
/// read. Unless `spelled` is the whole rest of its string, an escape at its end is left for later.
fn decode(spelled: &[u8], text: &mut Vec<u8>, goal: usize, is_whole: bool) -> usize {
    let mut at = 0;
    while text.len() < goal && at < spelled.len() {
        let rest = &spelled[at..spelled.len().min(at + goal - text.len())];
        let plain = memchr::memchr(b'\\', rest).unwrap_or(rest.len());
        text.extend_from_slice(&rest[..plain]);
        at += plain;
        if plain == rest.len() || (!is_whole && spelled.len() - at < r"\ud83d\ude00".len()) {
            break;
        }
        at += unescape(&spelled[at..], text);
    }
    at
}

/// Decodes the escape at the start of `spelled`, and returns its length.
fn unescape(spelled: &[u8], text: &mut Vec<u8>) -> usize {
    let unit = |at: usize| {
        let digits = spelled.get(at..at + 6)?.strip_prefix(br"\u")?;
        u16::from_str_radix(str::from_utf8(digits).ok()?, 16).ok()
    };
    let byte = match spelled.get(1) {
        Some(b'u') if let Some(first) = unit(0) => {
            let decoded = char::decode_utf16([first].into_iter().chain(unit(6))).next();
            let letter = decoded
                .and_then(Result::ok)
                .unwrap_or(char::REPLACEMENT_CHARACTER);
            text.extend_from_slice(letter.encode_utf8(&mut [0; 4]).as_bytes());
            return 6 * letter.len_utf16();
        }
        Some(b'n') => b'\n',
        Some(b't') => b'\t',
        Some(b'r') => b'\r',
        Some(b'b') => 8,
        Some(b'f') => 12,
        Some(other) => *other,
        None => return 1,
    };
    text.push(byte);
    2
}

/// One character.
const CONTEXT: usize = 4;
const MIN_SECRET: usize = 8;
const PRIVATE_KEY: &str = r"-----BEGIN [A-Z ]{0,24}PRIVATE KEY( BLOCK)?-----[\t-~]*?(-----END [A-Z ]{0,36}-----|\z|[^\t-~])";
const CREDENTIALS: [&str; 13] = [
    "(?:AKIA|ASIA)[A-Z0-9]{16}",
    "gh[pousr]_[A-Za-z0-9]{36,}",
    "github_pat_[A-Za-z0-9_]{22,}",
    "glpat-[A-Za-z0-9_.-]{20,}",
    "xox[abeprs]-[A-Za-z0-9-]{10,}",
    "sk-[A-Za-z0-9_-]{20,}",
    "[rs]k_(?:live|test)_[A-Za-z0-9]{16,}",
    "AIza[A-Za-z0-9_-]{35}",
    r"ya29\.[A-Za-z0-9_.-]{20,}",
    "npm_[A-Za-z0-9]{36}",
    "pypi-AgE[A-Za-z0-9_-]{50,}",
    r"eyJ[A-Za-z0-9_-]{8,}\.eyJ[A-Za-z0-9_-]{8,}\.[A-Za-z0-9_-]*",
    "Bearer [A-Za-z0-9_.~+/=-]{20,}",
];

#[cfg(test)]
mod tests {
    use proptest::prelude::*;
    use serde_json::{Value, json};

    use super::*;
    use crate::wire::strategies::{json_text, pieces, seeded};

    fn redact(patterns: &[&str], max_match: usize, message: &str, cuts: &[u16]) -> String {
        let all = patterns
            .iter()
            .map(|pattern| Pattern::new(pattern, "\"#").unwrap())
            .collect();
        let mut redactor = Redactor::new(Arc::new(Patterns { all, max_match }));
        let parts = pieces(message.as_bytes(), cuts).into_iter();
        String::from_utf8(
            parts
                .flat_map(|part| redactor.feed(part.into()).into_bytes())
                .collect(),
        )
        .unwrap()
    }

    #[test]
    fn credentials_go_and_words_stay() {
        let patterns = Arc::new(Patterns {
            all: vec![Pattern::credentials("#").unwrap()],
            max_match: 4096,
        });
        let key = "-----BEGIN RSA PRIVATE KEY-----\nMIIB\n-----END RSA PRIVATE KEY-----";
        let text = format!(
            "a AKIA{} {key} task-{} ghp_{}.",
            "A".repeat(16),
            "x".repeat(30),
            "b".repeat(36)
        );
        let out = Redactor::new(patterns)
            .feed(json!([text]).to_string().into())
            .into_text();
        assert_eq!(out, format!(r#"["a # # task-{} #."]"#, "x".repeat(30)));
    }

    #[test]
    fn only_what_routes_a_message_is_spared() {
        let message =
            r#"{"id":"key","result":{"id":"key","requestState":"key","key":["k\u0065y"]}}"#;
        let expected = r##"{"id":"key","result":{"id":"\"#","requestState":"key","\"#":["\"#"]}}"##;
        assert_eq!(redact(&["key"], 64, message, &[]), expected);
    }

    proptest! {
        #![proptest_config(seeded())]

        #[test]
        fn any_split_gives_the_same_valid_json(text in json_text(), cuts in prop::collection::vec(any::<u16>(), 0..60), step in 1usize..20) {
            let patterns = ["[a-f]+", "é.", r"\bz", "😀"];
            let whole = redact(&patterns, step, &text, &[]);
            prop_assert_eq!(&redact(&patterns, step, &text, &cuts), &whole);
            prop_assert!(json::Reader::new(&whole).value().is_ok(), "{}", whole);
        }

        #[test]
        fn windows_find_what_a_search_of_the_whole_text_does(
            spelled in r#"([xy \-]|é|😀|\\n|\\\\|\\ud83d\\ude00|(s|\\u0073)(e|\\u0065)c[0-9]{0,4}){0,150}"#,
            cuts in prop::collection::vec(any::<u16>(), 0..60),
        ) {
            let (message, pattern) = (format!("[[\"{spelled}\"]]"), "sec[0-9]{2,4}|😀é");
            let text = message.parse::<Value>().unwrap()[0][0].as_str().unwrap().to_owned();
            let parts: Vec<_> = Regex::new(pattern).unwrap().split(&text).map(|span| &text[span.range()]).collect();
            let out: Value = redact(&[pattern], 8, &message, &cuts).parse().unwrap();
            prop_assert_eq!(out, json!([[parts.join("\"#")]]));
        }
    }
}
