//! HTTP/1 message framing, for both directions. `httparse` reads the heads.
//!
//! weir frames every message anew for the next hop, and refuses whatever two parsers could frame
//! differently.

mod body;
#[cfg(test)]
mod tests;

use compact_str::format_compact;

pub use self::body::{Body, Piece};
use super::rope::Rope;

/// The largest head, and the largest trailer section.
pub const MAX_HEAD: usize = 64 * 1024;
pub const MAX_HEADERS: usize = 128;

/// What the headers of one message say about its body and its connection.
#[derive(Debug, Default)]
pub struct Framing {
    length: Option<u64>,
    chunked: bool,
    close: bool,
    keep_alive: bool,
}

impl Framing {
    /// Takes note of a header. Returns whether it was one about framing.
    #[inline]
    pub fn note(&mut self, name: &str, value: &[u8]) -> Result<bool, Error> {
        if name.eq_ignore_ascii_case("content-length") {
            let length = decimal(value).ok_or(Error("Content-Length is not a number"))?;
            if self.length.replace(length).is_some() {
                return Err(Error("Content-Length appears twice"));
            }
        } else if name.eq_ignore_ascii_case("transfer-encoding") {
            if self.chunked || !value.eq_ignore_ascii_case(b"chunked") {
                return Err(Error("the only Transfer-Encoding allowed is chunked"));
            }
            self.chunked = true;
        } else if name.eq_ignore_ascii_case("connection") {
            for option in value.split(|byte| *byte == b',').map(<[u8]>::trim_ascii) {
                self.close |= option.eq_ignore_ascii_case(b"close");
                self.keep_alive |= option.eq_ignore_ascii_case(b"keep-alive");
            }
        } else {
            return Ok(false);
        }
        Ok(true)
    }

    /// The body that follows in HTTP/1.`minor`, if the headers describe one.
    pub fn body(&self, minor: u8) -> Result<Option<Body>, Error> {
        match (self.length, self.chunked) {
            (Some(_), true) => Err(Error(
                "both Content-Length and Transfer-Encoding are present",
            )),
            (None, true) if minor == 0 => Err(Error("HTTP/1.0 has no Transfer-Encoding")),
            (None, true) => Ok(Some(Body::chunked())),
            (length, false) => Ok(length.map(Body::sized)),
        }
    }

    pub fn keeps_alive(&self, minor: u8) -> bool {
        !self.close && (minor > 0 || self.keep_alive)
    }
}

#[derive(Clone, Copy, Debug, PartialEq, thiserror::Error)]
#[error("{0}")]
pub struct Error(pub &'static str);

/// Appends `data` in the chunked coding.
pub fn push_chunk(out: &mut Rope, data: &Rope, is_last: bool) {
    if !data.is_empty() {
        out.push(format_compact!("{:x}\r\n", data.len()));
        out.append(data);
        out.push("\r\n");
    }
    if is_last {
        out.push("0\r\n\r\n");
    }
}

/// Digits only: `str::parse` would take a sign.
pub fn decimal(digits: &[u8]) -> Option<u64> {
    let value = digits.iter().try_fold(0u64, |value, byte| {
        let digit = char::from(*byte).to_digit(10)?;
        value.checked_mul(10)?.checked_add(digit.into())
    });
    value.filter(|_| !digits.is_empty())
}
