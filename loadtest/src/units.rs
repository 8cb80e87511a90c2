//! Quantities as people write them.

use std::time::Duration;

/// Parses `100KB`, `1MiB` or a plain count of bytes.
pub(crate) fn parse_size(text: &str) -> anyhow::Result<usize> {
    Ok(parse_size::parse_size(text)?.try_into()?)
}

/// Rounds to three significant digits, but keeps every digit before the point.
pub(crate) fn figure(value: f64) -> String {
    match value.abs() {
        0.0 => "0".to_owned(),
        ..9.995 => format!("{value:.2}"),
        ..99.95 => format!("{value:.1}"),
        _ => format!("{value:.0}"),
    }
}

pub(crate) fn micros(duration: Duration) -> f64 {
    duration.as_secs_f64() * 1e6
}

pub(crate) fn millis(duration: Duration) -> f64 {
    duration.as_secs_f64() * 1e3
}

pub(crate) fn mebibytes(bytes: u64) -> f64 {
    bytes as f64 / MIB as f64
}

pub(crate) const KIB: usize = 1024;
pub(crate) const MIB: usize = 1024 * KIB;
