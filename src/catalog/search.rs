//! Ranks tools for a query by BM25.
//!
//! Each section has an index of its own, made when it is discovered. A query reads the indexes of
//! the sections that its viewer sees, so there is no merged one to rebuild.

use std::cmp::Reverse;
use std::collections::{BTreeMap, BinaryHeap};
use std::sync::{Arc, LazyLock};

use bm25::{DefaultTokenizer, Embedder, EmbedderBuilder, Language, Tokenizer};

use super::section::{Section, Style};
use super::stock::Part;
use super::{Catalog, Source, Viewer};
use crate::wire::json;
use crate::wire::method::Kind;
use crate::wire::revision::Era;

/// For each term, the entries that have it and how much it weighs in each.
///
/// Flat arrays, since a query over thousands of sections is bound by cache misses.
pub struct Postings {
    /// Sorted.
    terms: Box<[u32]>,
    /// Where each term's run of `entries` starts, and where the last one ends.
    bounds: Box<[u32]>,
    entries: Box<[(u32, f32)]>,
}

impl Postings {
    pub fn new(upstream: &str, section: &Section) -> Self {
        let mut lists = BTreeMap::<u32, Vec<(u32, f32)>>::new();
        for index in 0..section.entries.len() as u32 {
            let words = document(upstream, section.definition(index as usize).as_str());
            for term in EMBEDDER.embed(&words).0 {
                let list = lists.entry(term.index).or_default();
                if list.last().is_none_or(|(last, _)| *last != index) {
                    list.push((index, term.value));
                }
            }
        }
        let ends = lists.values().scan(0, |end, list| {
            *end += list.len() as u32;
            Some(*end)
        });
        Self {
            terms: lists.keys().copied().collect(),
            bounds: std::iter::once(0).chain(ends).collect(),
            entries: lists.into_values().flatten().collect(),
        }
    }

    /// The list of each of `terms`, which must ascend. One pass in order lets the processor
    /// prefetch, where a binary search would wait for memory at each step.
    fn lists(&self, terms: impl Iterator<Item = u32>) -> impl Iterator<Item = &[(u32, f32)]> {
        let mut at = 0;
        terms.map(move |term| {
            let rest = self.terms[at..].iter();
            at += rest.take_while(|other| **other < term).count();
            match self.terms.get(at) == Some(&term) {
                true => &self.entries[self.bounds[at] as usize..self.bounds[at + 1] as usize],
                false => &[],
            }
        })
    }
}

impl Catalog {
    /// The definitions of the best tools as the viewer would be listed them, and the upstreams
    /// that could not be searched.
    pub async fn search(
        &self,
        query: &str,
        upstream: Option<&str>,
        limit: usize,
        viewer: Viewer<'_>,
        era: Era,
    ) -> (Vec<String>, Vec<Arc<Source>>) {
        let mut stock = self
            .stock(Kind::Tool, viewer, |source| {
                upstream.is_none_or(|name| name == source.name())
            })
            .await;
        stock.parts.retain(|part| part.is_shown);
        let mut ranking = rank(&stock.parts, &terms(query));
        let found =
            std::iter::from_fn(|| ranking.pop()).filter_map(|(_, Reverse((part, index)))| {
                let (part, index) = (&stock.parts[part as usize], index as usize);
                let text = self.show(
                    part,
                    Kind::Tool,
                    index,
                    Style { merged: true, era },
                    viewer.caller,
                )?;
                self.owns_name(part.source, &part.section.entries[index].exposed, viewer)
                    .then(|| String::from_utf8_lossy(&text[1..]).into_owned())
            });
        (found.take(limit).collect(), stock.missing)
    }
}

/// The bits of a positive score, which sort as it does, then a part and an entry of it. Ties go to
/// what is listed first.
type Hit = (u32, Reverse<(u32, u32)>);

fn rank(parts: &[Part<'_>], terms: &BTreeMap<u32, f32>) -> BinaryHeap<Hit> {
    if terms.is_empty() {
        return BinaryHeap::new();
    }
    // Part by part, so that each index is brought into the cache once.
    let mut lists = Vec::with_capacity(parts.len() * terms.len());
    let mut having = vec![0; terms.len()];
    for part in parts {
        let postings = part.section.postings(part.source.name());
        for (list, having) in postings.lists(terms.keys().copied()).zip(&mut having) {
            *having += list.len();
            lists.push(list);
        }
    }
    let total: usize = parts.iter().map(|part| part.section.entries.len()).sum();
    let rarities: Vec<_> = (terms.values().zip(having))
        .map(|(share, having)| {
            share * (1.0 + ((total - having) as f32 + 0.5) / (having as f32 + 0.5)).ln()
        })
        .collect();
    let (mut hits, mut scores) = (Vec::new(), Vec::new());
    for ((at, part), lists) in (0..).zip(parts).zip(lists.chunks(terms.len())) {
        scores.resize(part.section.entries.len(), 0f32);
        for (rarity, list) in rarities.iter().zip(lists) {
            for (index, weight) in *list {
                scores[*index as usize] += rarity * weight;
            }
        }
        let scored = scores.drain(..).zip(0..).filter(|(score, _)| *score > 0.0);
        hits.extend(scored.map(|(score, index)| (score.to_bits(), Reverse((at, index)))));
    }
    hits.into()
}

/// Each with how much it counts: 1 if the query has it, and less if it has a word that means the same.
fn terms(query: &str) -> BTreeMap<u32, f32> {
    static GROUPS: LazyLock<[Vec<u32>; SYNONYMS.len()]> =
        LazyLock::new(|| SYNONYMS.map(|words| EMBEDDER.embed(words).indices().copied().collect()));
    let own: Vec<_> = EMBEDDER
        .embed(query)
        .indices()
        .copied()
        .take(MAX_TERMS)
        .collect();
    let related = GROUPS
        .iter()
        .filter(|group| group.iter().any(|term| own.contains(term)))
        .flatten();
    let mut terms: BTreeMap<_, _> = related.map(|term| (*term, 0.5)).collect();
    terms.extend(own.iter().map(|term| (*term, 1.0)));
    terms
}

/// The words of a tool. Repeating some makes them weigh more.
fn document(upstream: &str, definition: &str) -> String {
    let text = |path: &[&str]| json::text(definition, path).unwrap_or_default();
    let (name, description) = (text(&["name"]), text(&["description"]));
    let title =
        json::text(definition, &["title"]).unwrap_or_else(|| text(&["annotations", "title"]));
    let parameters =
        json::members(json::get(definition, &["inputSchema", "properties"]).unwrap_or_default());
    let parameters: Vec<_> = parameters
        .take(MAX_TERMS)
        .map(|(key, schema)| {
            let about = json::text(schema, &["description"]).unwrap_or_default();
            format!(
                "{} {}",
                json::string(key).unwrap_or_default(),
                &about[..about.floor_char_boundary(MAX_ABOUT_PARAMETER)]
            )
        })
        .collect();
    let description = &description[..description.floor_char_boundary(MAX_DESCRIPTION)];
    [
        upstream,
        &name,
        &name,
        &name,
        &title,
        description,
        &parameters.join(" "),
    ]
    .join(" ")
}

/// Splits `camelCase` and `snake_case`, and then stems.
struct Words(DefaultTokenizer);

impl Default for Words {
    fn default() -> Self {
        Self(DefaultTokenizer::new(Language::English))
    }
}

impl Tokenizer for Words {
    fn tokenize(&self, text: &str) -> Vec<String> {
        let mut spaced = String::with_capacity(2 * text.len());
        for word in text.split(|letter: char| !letter.is_alphanumeric() && letter != '\'') {
            let (mut start, mut is_after_lower) = (0, false);
            for (at, letter) in word.char_indices() {
                if is_after_lower && letter.is_uppercase() {
                    spaced.extend([&word[start..at], " "]);
                    start = at;
                }
                is_after_lower = letter.is_lowercase();
            }
            // The whole as well, so that "github" finds "GitHub".
            spaced.extend([&word[start..], " ", if start > 0 { word } else { "" }, " "]);
        }
        self.0.tokenize(&spaced)
    }
}

/// The mean length of a tool's words is taken as fixed, so that no index depends on another.
static EMBEDDER: LazyLock<Embedder<u32, Words>> =
    LazyLock::new(|| EmbedderBuilder::with_avgdl(100.0).build());
const MAX_TERMS: usize = 64;
const MAX_DESCRIPTION: usize = 4096;
const MAX_ABOUT_PARAMETER: usize = 200;

/// The words in which tools most often differ from the tasks that they do.
const SYNONYMS: [&str; 9] = [
    "create add new make",
    "get read fetch retrieve show",
    "list show",
    "search find look",
    "update edit change modify set patch",
    "delete remove",
    "directory folder",
    "repository repo",
    "send post",
];
