//! Inputs for property tests.

use bytes::Bytes;
use proptest::prelude::*;
use proptest::test_runner::RngSeed;

/// The same cases on every run. `PROPTEST_CASES` asks for more of them.
pub fn seeded() -> ProptestConfig {
    ProptestConfig {
        rng_seed: RngSeed::Fixed(0x77_65_69_72),
        failure_persistence: None,
        ..ProptestConfig::default()
    }
}

/// Valid JSON as peers really spell it: odd spacing, huge numbers, lone surrogates.
pub fn json_text() -> impl Strategy<Value = String> {
    const STRING: &str =
        r#""([a-z{}\[\],: é😀]{0,40}|\\[\\"/bfnrt]|\\\\\\\\|\\ud83d|\\u00e9){0,6}""#;
    const NUMBER: &str = r"-?(0|[1-9][0-9]{0,24})(\.[0-9]{1,3})?([eE][+-]?[0-9]{1,3})?";
    const SPACE: &str = "[ \n\r\t]{0,2}";
    let leaf = prop_oneof![STRING, NUMBER, "true|false|null"];
    leaf.prop_recursive(5, 40, 5, |value| {
        let spaced = (SPACE, value, SPACE).prop_map(|(a, value, b)| a + &value + &b);
        let key = prop_oneof![STRING, r#""(id|uri|name|result|content)""#];
        let member = (key, spaced.clone()).prop_map(|(key, value)| format!("{key}:{value}"));
        prop_oneof![
            prop::collection::vec(spaced, 0..5).prop_map(|all| format!("[{}]", all.join(","))),
            prop::collection::vec(member, 0..5).prop_map(|all| format!("{{{}}}", all.join(","))),
        ]
    })
}

/// Cuts `bytes` into pieces that are never empty.
pub fn pieces(bytes: &[u8], cuts: &[u16]) -> Vec<Bytes> {
    let mut rest = Bytes::copy_from_slice(bytes);
    let mut pieces = Vec::new();
    for cut in cuts {
        let size = if cut % 2 == 0 { cut % 5 } else { cut % 150 };
        pieces.push(rest.split_to(rest.len().min(size.into())));
    }
    pieces.push(rest);
    pieces.retain(|piece| !piece.is_empty());
    pieces
}
