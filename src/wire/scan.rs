//! Vector search through JSON text, 64 bytes at a time.
//!
//! Each block becomes a few bit masks, one bit to a byte, and plain integer arithmetic on those
//! finds what is escaped and what lies inside a string. The instruction set is chosen at run time.

use fearless_simd::prelude::*;
use fearless_simd::{Level, dispatch, u8x64};

/// Finds the end of one JSON value that may arrive in pieces. It does not validate.
#[derive(Clone, Copy, Debug)]
pub enum Skip {
    /// A number, `true`, `false` or `null`.
    Scalar,
    String {
        escaped: bool,
    },
    Container(Nesting),
}

impl Skip {
    /// For the value that starts with `first`. [`Skip::end`] takes the bytes after that one.
    pub fn after(first: u8) -> Self {
        match first {
            b'"' => Self::String { escaped: false },
            b'{' | b'[' => Self::Container(Nesting {
                depth: 1,
                in_string: false,
                escaped: false,
            }),
            _ => Self::Scalar,
        }
    }

    /// The offset just past the value, or `None` if it goes on after `bytes`.
    #[inline]
    pub fn end(&mut self, bytes: &[u8]) -> Option<usize> {
        match self {
            Self::Scalar => bytes
                .iter()
                .position(|byte| matches!(byte, b',' | b'}' | b']' | ..=b' ')),
            Self::String { escaped } => match short_string(bytes) {
                Some(end) if !*escaped => Some(end),
                _ => dispatch!(Level::new(), simd => string_end(simd, bytes, escaped)),
            },
            Self::Container(nesting) => dispatch!(Level::new(), simd => nesting.end(simd, bytes)),
        }
    }
}

#[derive(Clone, Copy, Debug)]
pub struct Nesting {
    depth: u64,
    in_string: bool,
    escaped: bool,
}

impl Nesting {
    #[inline(always)]
    fn end<S: Simd>(&mut self, simd: S, bytes: &[u8]) -> Option<usize> {
        let mut state = *self;
        for (index, chunk) in bytes.chunks(BLOCK).enumerate() {
            let block = Block::load(simd, chunk);
            let quotes = block.find(b'"') & !block.escaped(&mut state.escaped);
            let strings = prefix_xor(quotes) ^ 0u64.wrapping_sub(state.in_string.into());
            state.in_string = strings >> 63 == 1;

            // Brackets differ from braces in one bit.
            let folded = block.bytes | 0x20;
            let mut opens = folded.simd_eq(b'{').to_bitmask() & !strings;
            let mut closes = folded.simd_eq(b'}').to_bitmask() & !strings;
            while u64::from(closes.count_ones()) >= state.depth {
                let before = (closes - 1) & !closes;
                state.depth += u64::from((opens & before).count_ones());
                state.depth -= 1;
                if state.depth == 0 {
                    return Some(index * BLOCK + closes.trailing_zeros() as usize + 1);
                }
                opens &= !before;
                closes &= closes - 1;
            }
            state.depth += u64::from(opens.count_ones());
            state.depth -= u64::from(closes.count_ones());
        }
        *self = state;
        None
    }
}

/// Checks the string whose opening quote came just before `bytes`.
///
/// Returns the offset past its closing quote, or the offset of the fault.
#[inline]
pub fn check_string(bytes: &[u8]) -> Result<usize, usize> {
    match short_string(bytes) {
        Some(end) => Ok(end),
        None => check_long_string(bytes),
    }
}

#[inline(never)]
fn check_long_string(bytes: &[u8]) -> Result<usize, usize> {
    dispatch!(Level::new(), simd => check_blocks(simd, bytes))
}

#[inline(always)]
fn check_blocks<S: Simd>(simd: S, bytes: &[u8]) -> Result<usize, usize> {
    let mut carry = false;
    for (index, chunk) in bytes.chunks(BLOCK).enumerate() {
        let block = Block::load(simd, chunk);
        let escaped = block.escaped(&mut carry);
        let quotes = block.find(b'"');
        let closing = quotes & !escaped;
        let inside = closing.wrapping_sub(1) & !closing;

        let common = quotes | block.find(b'\\') | block.find(b'n') | block.find(b't');
        let controls = block.bytes.simd_lt(0x20).to_bitmask();
        let mut doubtful = (controls | (escaped & !common)) & inside;
        while doubtful != 0 {
            let at = index * BLOCK + doubtful.trailing_zeros() as usize;
            match bytes.get(at..).unwrap_or_default() {
                [b'/' | b'b' | b'f' | b'r', ..] => {}
                [b'u', a, b, c, d, ..] if [a, b, c, d].iter().all(|x| x.is_ascii_hexdigit()) => {}
                _ => return Err(at),
            }
            doubtful &= doubtful - 1;
        }
        if closing != 0 {
            return Ok(index * BLOCK + closing.trailing_zeros() as usize + 1);
        }
    }
    Err(bytes.len())
}

#[inline(always)]
fn string_end<S: Simd>(simd: S, bytes: &[u8], escaped: &mut bool) -> Option<usize> {
    let mut carry = *escaped;
    for (index, chunk) in bytes.chunks(BLOCK).enumerate() {
        let block = Block::load(simd, chunk);
        let closing = block.find(b'"') & !block.escaped(&mut carry);
        if closing != 0 {
            return Some(index * BLOCK + closing.trailing_zeros() as usize + 1);
        }
    }
    *escaped = carry;
    None
}

/// The end of a short string with no escape or control character, as most keys are.
#[inline(always)]
fn short_string(bytes: &[u8]) -> Option<usize> {
    const ONES: u64 = u64::from_le_bytes([1; 8]);
    let below = |word: u64, limit: u64| word.wrapping_sub(ONES * limit) & !word;
    for (index, word) in bytes.as_chunks::<8>().0.iter().take(3).enumerate() {
        let word = u64::from_le_bytes(*word);
        let quotes = below(word ^ (ONES * u64::from(b'"')), 1);
        let others = below(word ^ (ONES * u64::from(b'\\')), 1) | below(word, 0x20);
        let stops = (quotes | others) & (ONES * 0x80);
        if stops != 0 {
            let first = stops.trailing_zeros();
            return (quotes >> first & 1 == 1).then_some(index * 8 + first as usize / 8 + 1);
        }
    }
    None
}

struct Block<S: Simd> {
    /// Padded with spaces after `len`.
    bytes: u8x64<S>,
    len: usize,
}

impl<S: Simd> Block<S> {
    #[inline(always)]
    fn load(simd: S, chunk: &[u8]) -> Self {
        let bytes = match chunk.first_chunk::<BLOCK>() {
            Some(whole) => u8x64::load_array_ref(simd, whole),
            None => {
                let mut padded = [b' '; BLOCK];
                padded[..chunk.len()].copy_from_slice(chunk);
                u8x64::load_array(simd, padded)
            }
        };
        Self {
            bytes,
            len: chunk.len(),
        }
    }

    #[inline(always)]
    fn find(&self, byte: u8) -> u64 {
        self.bytes.simd_eq(byte).to_bitmask()
    }

    /// The bytes that follow an escaping backslash. `carry` says so of the next block's first.
    #[inline(always)]
    fn escaped(&self, carry: &mut bool) -> u64 {
        const EVEN: u64 = 0x5555_5555_5555_5555;
        let first = u64::from(*carry);
        let slashes = self.find(b'\\') & !first;
        // In a run of backslashes every other one escapes, counting from the run's start.
        // Adding a run's first bit clears the run, which picks out those that start at odd bits.
        let odd_starts = slashes & !(slashes << 1) & !EVEN;
        let odd_runs = slashes & !slashes.wrapping_add(odd_starts);
        let escaping = slashes & (EVEN ^ odd_runs);
        *carry = escaping >> (self.len - 1) & 1 == 1;
        escaping << 1 | first
    }
}

/// Sets each bit to the parity of the bits up to it.
#[inline(always)]
fn prefix_xor(mut bits: u64) -> u64 {
    for shift in [1, 2, 4, 8, 16, 32] {
        bits ^= bits << shift;
    }
    bits
}

const BLOCK: usize = 64;

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;
    use crate::wire::strategies::{json_text, pieces, seeded};

    proptest! {
        #![proptest_config(seeded())]

        #[test]
        fn skips_exactly_one_value_for_any_split(value in json_text(), cuts: Vec<u16>) {
            let text = format!("{value},\"}}]\"]}}");
            let mut skip = Skip::after(text.as_bytes()[0]);
            let mut offset = 1;
            let end = pieces(&text.as_bytes()[1..], &cuts).into_iter().find_map(|piece| {
                let end = skip.end(&piece).map(|end| offset + end);
                offset += piece.len();
                end
            });
            prop_assert_eq!(end, Some(value.len()));
        }

        #[test]
        fn checks_strings_as_serde_does(body in r#"([a-z ]{0,70}|\\{1,5}|["/ntux\n]|\\u[0-9a-g]{4}){0,8}"#) {
            let text = format!("\"{body}\"");
            let expected = serde_json::from_str::<serde::de::IgnoredAny>(&text).is_ok();
            prop_assert_eq!(check_string(&text.as_bytes()[1..]) == Ok(text.len() - 1), expected);
        }
    }
}
