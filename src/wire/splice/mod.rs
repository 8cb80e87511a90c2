//! Edits one JSON-RPC message as it streams.
//!
//! The scanner walks only the objects that can hold something to edit (see [`rules`]) and skips
//! all else with vector search. It holds a few bytes at most: one key, one id, or the start of a
//! URI. The output is the same for any split of the input.

mod rules;
#[cfg(test)]
mod tests;

use std::mem;
use std::ops::Range;

use bytes::Bytes;
use compact_str::CompactString;
use smallvec::SmallVec;

use self::rules::Place;
pub use self::rules::{Bridge, Rules};
use super::json;
use super::namespace::Namespace;
use super::reply::{IDENTITY, code};
use super::rope::Rope;
use super::scan::Skip;

#[derive(Debug, Default)]
pub struct Splice {
    state: State,
    /// The open objects and arrays that are being walked.
    stack: SmallVec<[Frame; MAX_WALK]>,
    /// A key or value that began in an earlier piece of input, or that is yet to be edited.
    held: SmallVec<[u8; 32]>,
    summary: Summary,
    era_fields: EraFields,
}

impl Splice {
    /// Passes `input[range]` to `out`, edited.
    pub fn feed(
        &mut self,
        input: &Bytes,
        range: Range<usize>,
        rules: &Rules,
        out: &mut Rope,
    ) -> Result<(), Malformed> {
        let mut cursor = Cursor {
            input,
            at: range.start,
            copied: range.start,
            end: range.end,
            out,
        };
        while let Some(&byte) = cursor.rest().first() {
            self.step(byte, &mut cursor, rules)?;
        }
        cursor.copy();
        Ok(())
    }

    /// What is known of the message so far.
    pub fn summary(&self) -> &Summary {
        &self.summary
    }

    /// Stops scanning if nothing in the rest of the message can need an edit, and says whether it
    /// did. The caller's framing then vouches for the message's end.
    pub fn relax(&mut self, rules: &Rules) -> bool {
        let between_edits = !matches!(self.state, State::Skip { then, .. } if then != Then::Pass);
        let id_is_settled = self.summary.id.is_some() || rules.sent_id == rules.client_id;
        if self.summary.kind == Some(Kind::Result)
            && between_edits
            && id_is_settled
            && !rules.edits_results()
            && !self.summary.is_misaddressed(rules)
        {
            self.state = State::Relaxed;
        }
        matches!(self.state, State::Relaxed)
    }

    /// Ends the message and readies the scanner for the next. `None` if there was only white space.
    pub fn finish(&mut self) -> Result<Option<Summary>, Malformed> {
        let Self { state, summary, .. } = mem::take(self);
        match state {
            State::Value(Place::Message) => Ok(None),
            State::Done if summary.id.is_none() && summary.kind == Some(Kind::Result) => {
                Err(Malformed)
            }
            State::Done | State::Relaxed if summary.kind.is_some() => Ok(Some(summary)),
            _ => Err(Malformed),
        }
    }

    #[inline(always)]
    fn step(&mut self, byte: u8, cursor: &mut Cursor<'_>, rules: &Rules) -> Result<(), Malformed> {
        let is_empty = |frame: &Frame| frame.is_empty;
        match (self.state, byte) {
            (State::Relaxed, _) => cursor.at = cursor.end,
            (State::Skip { skip, then }, _) => self.skip(skip, then, cursor.at, cursor, rules)?,
            (_, b' ' | b'\n' | b'\r' | b'\t') => cursor.at += 1,
            (State::Key, b'"') => {
                cursor.at += 1;
                self.skip(Skip::after(byte), Then::Key, cursor.at - 1, cursor, rules)?;
            }
            (State::Colon(place), b':') => {
                cursor.at += 1;
                self.state = State::Value(place);
            }
            (State::Next, b',') => {
                cursor.at += 1;
                self.state = self.stack.last().ok_or(Malformed)?.expects();
            }
            (State::Next, b'}' | b']') => self.close(byte, cursor, rules)?,
            (State::Key | State::Value(_), b'}' | b']')
                if self.stack.last().is_some_and(is_empty) =>
            {
                self.close(byte, cursor, rules)?;
            }
            (State::Value(place), b'"' | b'{' | b'[' | b'-' | b'0'..=b'9' | b't' | b'f' | b'n') => {
                self.begin(place, byte, cursor, rules)?;
            }
            _ => return Err(Malformed),
        }
        Ok(())
    }

    /// Starts the value at `place`, whose first byte is `first`.
    fn begin(
        &mut self,
        place: Place,
        first: u8,
        cursor: &mut Cursor<'_>,
        rules: &Rules,
    ) -> Result<(), Malformed> {
        if let Some(parent) = self.stack.last_mut() {
            parent.is_empty = false;
        }
        match place {
            Place::Message if first != b'{' => return Err(Malformed),
            // JSON-RPC 1.0 habits survive as a null beside the real member.
            Place::Result | Place::Error if first == b'n' => {}
            Place::Result => self.summary.classify(Kind::Result)?,
            Place::Error => self.summary.classify(Kind::Error)?,
            Place::ResultType => self.era_fields.result_type = true,
            Place::Ttl => self.era_fields.ttl = true,
            Place::CacheScope => self.era_fields.cache_scope = true,
            _ => {}
        }
        if place.is_entered_by(first) && self.stack.len() < MAX_WALK {
            let frame = Frame {
                place,
                is_array: first == b'[',
                is_empty: true,
            };
            cursor.at += 1;
            self.state = frame.expects();
            self.stack.push(frame);
            return Ok(());
        }

        let mut replace = |with: &str| {
            cursor.insert(with);
            Then::Drop
        };
        let then = match (place, &rules.progress_token) {
            (Place::ProgressToken, Some(token)) => replace(token),
            (Place::ServerInfo, _) if rules.replace_server_info => replace(IDENTITY),
            (Place::CacheScope, _) if rules.private => replace(r#""private""#),
            (Place::Id | Place::Method | Place::Code, _) => Then::Read(place),
            (Place::Uri, _) if first == b'"' => Then::Uri,
            (Place::Structured, _) if first != b'{' || rules.bridge == WRAPS => {
                cursor.insert(r#"{"result":"#);
                Then::Wrap
            }
            _ => Then::Pass,
        };
        if matches!(then, Then::Read(_) | Then::Uri) {
            cursor.copy();
        }
        cursor.at += 1;
        self.skip(Skip::after(first), then, cursor.at - 1, cursor, rules)
    }

    /// Moves through a key or value, of which this input holds the part from `start` on.
    #[inline(always)]
    fn skip(
        &mut self,
        mut skip: Skip,
        mut then: Then,
        start: usize,
        cursor: &mut Cursor<'_>,
        rules: &Rules,
    ) -> Result<(), Malformed> {
        let end = skip.end(cursor.rest());
        cursor.at = end.map_or(cursor.end, |end| cursor.at + end);
        let part = &cursor.input[start..cursor.at];
        match then {
            Then::Pass => {}
            Then::Key if end.is_some() && self.held.is_empty() => return self.enter(part, rules),
            Then::Key => {
                self.hold(part, Place::MAX_KEY + 1);
                if end.is_some() {
                    let key = mem::take(&mut self.held);
                    return self.enter(&key, rules);
                }
            }
            Then::Drop => cursor.copied = cursor.at,
            Then::Wrap if end.is_some() => cursor.insert("}"),
            Then::Wrap => {}
            Then::Read(place) => {
                cursor.copied = cursor.at;
                if self.hold(part, MAX_READ) < part.len() {
                    return Err(Malformed);
                }
                if end.is_some() {
                    self.read(place, cursor.out, rules)?;
                }
            }
            Then::Uri => {
                let enough = 1 + Namespace::LOOKAHEAD;
                cursor.copied = start + self.hold(part, enough);
                if end.is_some() || self.held.len() == enough {
                    self.map_uri(cursor.out, rules);
                    then = Then::Pass;
                }
            }
        }
        self.state = match end {
            Some(_) => State::Next,
            None => State::Skip { skip, then },
        };
        Ok(())
    }

    /// Holds as much of `part` as fits under `limit`, and returns that count.
    fn hold(&mut self, part: &[u8], limit: usize) -> usize {
        let count = part.len().min(limit - self.held.len());
        self.held.extend_from_slice(&part[..count]);
        count
    }

    #[inline(always)]
    fn enter(&mut self, quoted: &[u8], rules: &Rules) -> Result<(), Malformed> {
        let parent = self.stack.last_mut().ok_or(Malformed)?;
        parent.is_empty = false;
        let place = match quoted {
            _ if quoted.len() > Place::MAX_KEY => Place::Other,
            [_, key @ .., _] if !key.contains(&b'\\') => parent.place.child(key, rules),
            _ => match serde_json::from_slice::<String>(quoted) {
                Ok(key) => parent.place.child(key.as_bytes(), rules),
                Err(_) => Place::Other,
            },
        };
        self.state = State::Colon(place);
        Ok(())
    }

    /// Notes the held id, method or error code, and writes what stands in its place.
    fn read(&mut self, place: Place, out: &mut Rope, rules: &Rules) -> Result<(), Malformed> {
        let held = mem::take(&mut self.held);
        let value = str::from_utf8(&held).map_err(|_| Malformed)?;
        match place {
            Place::Id => {
                self.summary.id = Some(value.into());
                out.push(&rules.client_id);
            }
            Place::Method => {
                let method = json::string(value).ok_or(Malformed)?;
                self.summary.classify(Kind::of(&method))?;
                out.push(value);
            }
            _ => {
                let to_modern = matches!(rules.bridge, Bridge::ToModern { .. });
                self.summary.code = value.parse().ok();
                match self.summary.code {
                    Some(code::RESOURCE_NOT_FOUND) if to_modern => {
                        out.push_number(code::INVALID_PARAMS)
                    }
                    Some(code::URL_ELICITATION_REQUIRED) if to_modern => {
                        out.push_number(code::INTERNAL_ERROR);
                    }
                    _ => out.push(value),
                }
            }
        }
        Ok(())
    }

    fn map_uri(&mut self, out: &mut Rope, rules: &Rules) {
        let held = mem::take(&mut self.held);
        let insertion = (rules.namespace.as_ref()).and_then(|space| space.insertion(&held[1..]));
        let (at, text) = insertion.unwrap_or_default();
        out.push(&held[..=at]);
        out.push(text);
        out.push(&held[at + 1..]);
    }

    fn close(&mut self, byte: u8, cursor: &mut Cursor<'_>, rules: &Rules) -> Result<(), Malformed> {
        let frame = self.stack.pop().ok_or(Malformed)?;
        if frame.is_array != (byte == b']') {
            return Err(Malformed);
        }
        match (frame.place, rules.bridge) {
            (Place::Result, Bridge::ToModern { cacheable }) => {
                let missing = self.era_fields.missing(cacheable);
                for (index, member) in missing.enumerate() {
                    cursor.insert(&member[usize::from(index == 0 && frame.is_empty)..]);
                }
            }
            // Servers leave the id out of an error that they raise before they parse the request.
            (Place::Message, _)
                if self.summary.kind == Some(Kind::Error) && self.summary.id.is_none() =>
            {
                cursor.insert(r#","id":"#);
                cursor.insert(&rules.client_id);
            }
            _ => {}
        }
        cursor.at += 1;
        self.state = match self.stack.is_empty() {
            true => State::Done,
            false => State::Next,
        };
        Ok(())
    }
}

/// The input is not a JSON-RPC message.
#[derive(Debug, PartialEq)]
pub struct Malformed;

#[derive(Debug, Default, PartialEq)]
pub struct Summary {
    pub kind: Option<Kind>,
    /// The id as the upstream wrote it.
    pub id: Option<CompactString>,
    /// An error's code as the upstream wrote it.
    pub code: Option<i32>,
}

impl Summary {
    /// Whether this is the result of some other request. An error may have any id: servers make
    /// one up when they refuse a request unread.
    pub fn is_misaddressed(&self, rules: &Rules) -> bool {
        let differs = |id: &CompactString| {
            // Some servers give every id back as a string, or every number as a float.
            let bare = |id| str::trim_matches(id, '"').trim_end_matches(".0");
            *id != rules.sent_id && bare(id) != bare(&rules.sent_id)
        };
        self.kind == Some(Kind::Result) && self.id.as_ref().is_some_and(differs)
    }

    fn classify(&mut self, kind: Kind) -> Result<(), Malformed> {
        match self.kind.replace(kind) {
            None => Ok(()),
            Some(_) => Err(Malformed),
        }
    }
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Kind {
    Result,
    Error,
    Ping,
    /// Any other request from the server.
    Request,
    Log,
    ListChanged,
    /// A notification about the upstream session, which means nothing to the client.
    SessionNotice,
    /// Progress, or a notification that weir does not know.
    Notification,
}

impl Kind {
    pub fn is_response(self) -> bool {
        matches!(self, Self::Result | Self::Error)
    }

    fn of(method: &str) -> Self {
        match method.strip_prefix("notifications/") {
            None if method == "ping" => Self::Ping,
            None => Self::Request,
            Some("message") => Self::Log,
            Some("cancelled" | "resources/updated" | "elicitation/complete") => Self::SessionNotice,
            Some(name) if name.ends_with("/list_changed") => Self::ListChanged,
            Some(_) => Self::Notification,
        }
    }
}

#[derive(Clone, Copy, Debug)]
enum State {
    /// Before a value, or the end of an empty array.
    Value(Place),
    /// Before a key, or the end of an empty object.
    Key,
    Colon(Place),
    /// Before a comma or a closing bracket.
    Next,
    /// Inside a key or value that the last input cut short.
    Skip {
        skip: Skip,
        then: Then,
    },
    Done,
    Relaxed,
}

impl Default for State {
    fn default() -> Self {
        Self::Value(Place::Message)
    }
}

/// What becomes of the bytes being skipped.
#[derive(Clone, Copy, Debug, PartialEq)]
enum Then {
    Pass,
    Key,
    Drop,
    /// Pass them, then close the object that was opened around them.
    Wrap,
    Read(Place),
    Uri,
}

#[derive(Clone, Copy, Debug)]
struct Frame {
    place: Place,
    is_array: bool,
    is_empty: bool,
}

impl Frame {
    fn expects(&self) -> State {
        match self.is_array {
            true => State::Value(self.place),
            false => State::Key,
        }
    }
}

/// Which of the members that a modern result needs have been seen.
#[derive(Debug, Default)]
struct EraFields {
    result_type: bool,
    ttl: bool,
    cache_scope: bool,
}

impl EraFields {
    fn missing(&self, cacheable: bool) -> impl Iterator<Item = &'static str> {
        [
            (!self.result_type).then_some(r#","resultType":"complete""#),
            (cacheable && !self.ttl).then_some(r#","ttlMs":0"#),
            (cacheable && !self.cache_scope).then_some(r#","cacheScope":"private""#),
        ]
        .into_iter()
        .flatten()
    }
}

/// A position in one piece of input. Bytes in `copied..at` are owed to `out` unchanged.
struct Cursor<'a> {
    input: &'a Bytes,
    at: usize,
    copied: usize,
    end: usize,
    out: &'a mut Rope,
}

impl<'a> Cursor<'a> {
    fn rest(&self) -> &'a [u8] {
        &self.input[self.at..self.end]
    }

    fn copy(&mut self) {
        self.out.push_range(self.input, self.copied..self.at);
        self.copied = self.at;
    }

    fn insert(&mut self, text: &str) {
        self.copy();
        self.out.push(text);
    }
}

const WRAPS: Bridge = Bridge::ToLegacy { wrap: true };
/// The deepest place in [`Place`]: `result.messages[].content[].resource._meta.ui`.
const MAX_WALK: usize = 9;
/// The longest id, method or error code.
const MAX_READ: usize = 4096;
