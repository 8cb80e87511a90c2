//! HTTP/1 message framing, for both directions. `httparse` reads the heads.
//!
//! weir frames every message anew for the next hop, and refuses whatever two parsers could frame
//! differently.

mod body;
mod head;

use compact_str::format_compact;

pub use self::body::{Body, Piece};
pub use self::head::{RequestHead, ResponseHead};
use super::rope::Rope;

/// The largest head, and the largest trailer section.
pub const MAX_HEAD: usize = 64 * 1024;
/// In a head, and in the trailers.
const MAX_HEADERS: usize = 128;

#[derive(Clone, Copy, Debug, PartialEq, thiserror::Error)]
pub enum Error {
    #[error("the head has more than 128 headers, or more than 64 KiB")]
    TooLarge,
    #[error("{0}")]
    Syntax(httparse::Error),
    #[error("{0}")]
    Malformed(&'static str),
}

/// Whether `input`, of which the last `new` bytes have just come, is worth parsing as a head.
/// Parsing again for every byte of a trickled head would take quadratic time.
pub fn may_complete_head(input: &[u8], new: usize) -> bool {
    new == input.len() || input.len() > MAX_HEAD || input[input.len() - new..].contains(&b'\n')
}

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

/// Whether `name`, which is a valid header name, is `known` in any letter case.
///
/// `known` has only lower-case letters and dashes. Of the bytes that a name may hold, only their
/// upper-case forms differ from those in the case bit alone, so whole words can be compared.
#[inline(always)]
pub fn is_named<const N: usize>(name: &str, known: &[u8; N]) -> bool {
    <[u8; N]>::try_from(name.as_bytes()).is_ok_and(|name| name.map(|byte| byte | 0x20) == *known)
}

/// Digits only: `str::parse` would take a sign.
pub fn decimal(digits: &[u8]) -> Option<u64> {
    let value = digits.iter().try_fold(0u64, |value, byte| {
        let digit = char::from(*byte).to_digit(10)?;
        value.checked_mul(10)?.checked_add(digit.into())
    });
    value.filter(|_| !digits.is_empty())
}
