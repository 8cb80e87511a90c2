//! Sizes as people write them.

/// Parses `100KB`, `1MiB` or a plain count of bytes.
pub(crate) fn parse_size(text: &str) -> anyhow::Result<usize> {
    Ok(parse_size::parse_size(text)?.try_into()?)
}

pub(crate) const KIB: usize = 1024;
pub(crate) const MIB: usize = 1024 * KIB;
