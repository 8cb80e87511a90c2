//! The ways in which a server might read one name or URI.

use percent_encoding::percent_decode_str;
use wildmatch::WildMatch;

use crate::config::Reach;
use crate::wire::method::Kind;
use crate::wire::tree;

pub struct Spellings<'a> {
    exact: &'a str,
    /// Without a query or fragment, which a server may ignore.
    path: &'a str,
    folded: Vec<String>,
}

/// The resources of a rule, folded as spellings are.
pub struct Patterns(Vec<(WildMatch, WildMatch)>);

impl<'a> Spellings<'a> {
    pub fn new(kind: Kind, name: &'a str) -> Self {
        let path = name
            .split(['?', '#'])
            .next()
            .filter(|_| kind == Kind::Resource)
            .unwrap_or(name);
        let mut folded = vec![fold(name)];
        if kind.is_uri() {
            // A parser drops a default port, and writes a host in one way.
            let parsed = url::Url::parse(path).map(|url| fold(url.as_str()));
            folded.extend([fold(path)].into_iter().chain(parsed));
            let bare: Vec<_> = folded
                .iter()
                .map(|uri| uri.trim_end_matches(['/', '.']).to_owned())
                .collect();
            folded.extend(bare);
        }
        Self {
            exact: name,
            path,
            folded,
        }
    }

    /// What its other spellings come to as well.
    pub fn plainest(&self) -> &str {
        self.folded.last().map_or(self.exact, String::as_str)
    }

    pub fn is_exactly(&self, upstream: &str, reach: &Reach) -> bool {
        let mut resources = reach
            .resources
            .iter()
            .filter(|resource| resource.upstream.matches(upstream));
        resources
            .any(|resource| resource.item.matches(self.exact) && resource.item.matches(self.path))
    }
}

impl Patterns {
    pub fn new(reach: &Reach) -> Self {
        let folded = reach.resources.iter().map(|resource| {
            (
                resource.upstream.clone(),
                WildMatch::new(&fold(&resource.item.to_string())),
            )
        });
        Self(folded.collect())
    }

    pub fn matches(&self, upstream: &str, spellings: &Spellings<'_>) -> bool {
        let mut patterns = self.0.iter().filter(|(owner, _)| owner.matches(upstream));
        patterns.any(|(_, item)| {
            spellings
                .folded
                .iter()
                .any(|spelling| item.matches(spelling))
        })
    }
}

/// Whether a URI has a `..` segment in any spelling that a URL parser accepts. Such a URI could
/// match a pattern and still lead out of it.
pub fn climbs(uri: &str) -> bool {
    decode(uri)
        .split(['/', '\\', '?', '#'])
        .any(|segment| segment.trim() == "..")
}

fn fold(name: &str) -> String {
    let decoded = tree::fold(decode(name).trim()).replace('\\', "/");
    let segments = decoded
        .split('/')
        .filter(|segment| !matches!(*segment, "" | "."));
    let folded =
        segments.collect::<Vec<_>>().join("/") + if decoded.ends_with('/') { "/" } else { "" };
    folded.replacen("file:/localhost/", "file:/", 1)
}

/// Twice, as a server behind another proxy may.
fn decode(name: &str) -> String {
    let once = percent_decode_str(name).decode_utf8_lossy();
    percent_decode_str(&once)
        .decode_utf8_lossy()
        .replace(|letter: char| letter.is_ascii_control(), "")
}
