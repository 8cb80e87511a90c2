//! Ranks tools for a query by BM25.
//!
//! Each section has an index of its own, made when it is discovered. A query reads the indexes of
//! the sections that its viewer sees, so there is no merged one to rebuild.

use std::collections::{BTreeMap, BinaryHeap};
use std::sync::{Arc, LazyLock};

use ahash::AHashMap;
use bm25::{DefaultTokenizer, Embedder, EmbedderBuilder, Language, Tokenizer};

use super::section::{Section, Style};
use super::{Catalog, Source, Viewer};
use crate::wire::json;
use crate::wire::method::Kind;
use crate::wire::revision::Era;

/// For each term, the entries that have it and how much it weighs in each.
pub struct Postings(AHashMap<u32, Vec<(u32, f32)>>);

impl Postings {
    pub fn new(upstream: &str, section: &Section) -> Self {
        let mut terms = AHashMap::<u32, Vec<_>>::new();
        for index in 0..section.entries.len() {
            for term in EMBEDDER
                .embed(&document(upstream, section.definition(index).as_str()))
                .0
            {
                let entries = terms.entry(term.index).or_default();
                if entries.last().is_none_or(|(last, _)| *last != index as u32) {
                    entries.push((index as u32, term.value));
                }
            }
        }
        Self(terms)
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
        let indexes: Vec<_> = stock
            .parts
            .iter()
            .map(|part| part.section.postings(part.source.name()))
            .collect();
        let total: usize = stock
            .parts
            .iter()
            .map(|part| part.section.entries.len())
            .sum();
        let mut scores: Vec<_> = stock
            .parts
            .iter()
            .map(|part| vec![0f32; part.section.entries.len()])
            .collect();
        for (term, share) in &terms(query) {
            let lists: Vec<&[_]> = indexes
                .iter()
                .map(|postings| postings.0.get(term).map_or(&[][..], Vec::as_slice))
                .collect();
            let having: usize = lists.iter().map(|list| list.len()).sum();
            let rarity =
                share * (1.0 + ((total - having) as f32 + 0.5) / (having as f32 + 0.5)).ln();
            for (scores, list) in scores.iter_mut().zip(lists) {
                list.iter()
                    .for_each(|(index, weight)| scores[*index as usize] += rarity * weight);
            }
        }
        // The bits of positive floats sort as the floats do. Ties go to what is listed first.
        let scored = (0u32..).zip(&scores).flat_map(|(part, scores)| {
            (0u32..)
                .zip(scores)
                .map(move |(index, score)| (score.to_bits(), !part, !index))
        });
        let mut ranking: BinaryHeap<_> = scored.filter(|(score, ..)| *score > 0).collect();
        let found = std::iter::from_fn(|| ranking.pop()).filter_map(|(_, part, index)| {
            let (part, index) = (&stock.parts[!part as usize], !index as usize);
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
