//! Patterns over names and URIs: `*` stands for any text, and `?` for one character.

use wildmatch::WildMatch;

use super::reader::Field;

/// Which of an upstream's items are exposed.
#[derive(Clone, Debug, PartialEq)]
pub enum Filter {
    All,
    Only(Vec<WildMatch>),
}

impl Filter {
    pub(super) fn read(field: &Field<'_>) -> Option<Self> {
        let patterns = field.list(|field| field.accept(pattern(field.string()?)))?;
        Some(match patterns.iter().any(matches_everything) {
            true => Self::All,
            false => Self::Only(patterns),
        })
    }

    #[inline]
    pub fn permits(&self, name: &str) -> bool {
        match self {
            Self::All => true,
            Self::Only(patterns) => patterns.iter().any(|pattern| pattern.matches(name)),
        }
    }

    pub fn is_empty(&self) -> bool {
        matches!(self, Self::Only(patterns) if patterns.is_empty())
    }
}

/// What a caller may use, as pairs of an upstream pattern and an item pattern.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Allow(Option<Vec<(WildMatch, WildMatch)>>);

impl Allow {
    pub(super) fn read(field: &Field<'_>) -> Option<Self> {
        let pairs = field.list(|field| {
            let (upstream, item) = match field.string()? {
                "*" => ("*", "*"),
                text => field.require(
                    text.split_once('/'),
                    format_args!(
                        r#"a pattern is "upstream/item"; for a whole upstream write "{}/*""#,
                        text.escape_debug()
                    ),
                )?,
            };
            field
                .accept(pattern(upstream))
                .zip(field.accept(pattern(item)))
        });
        pairs.map(|pairs| Self(Some(pairs)))
    }

    pub fn is_unrestricted(&self) -> bool {
        self.0.is_none()
    }

    #[inline]
    pub fn permits(&self, upstream: &str, item: &str) -> bool {
        self.any(upstream, |pattern| pattern.matches(item))
    }

    pub fn permits_some(&self, upstream: &str) -> bool {
        self.any(upstream, |_| true)
    }

    pub fn permits_all(&self, upstream: &str) -> bool {
        self.any(upstream, matches_everything)
    }

    fn any(&self, upstream: &str, item: impl Fn(&WildMatch) -> bool) -> bool {
        let fits = |pair: &(WildMatch, WildMatch)| pair.0.matches(upstream) && item(&pair.1);
        self.0.as_ref().is_none_or(|pairs| pairs.iter().any(fits))
    }
}

fn pattern(text: &str) -> Result<WildMatch, &'static str> {
    if text.is_empty() || text.trim() != text {
        return Err("a pattern cannot be empty, or start or end with a space");
    }
    if text.contains(['[', ']', '\\', '|', '^']) || text.ends_with('$') {
        return Err("this pattern looks like a regular expression; only * and ? are special");
    }
    Ok(WildMatch::new(text))
}

fn matches_everything(pattern: &WildMatch) -> bool {
    pattern.pattern_chars() == ['*']
}
