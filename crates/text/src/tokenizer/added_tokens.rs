//! Added tokens, which are cut out of the text before it is normalised, the leftmost and longest first.

use std::ops::Range;

use aho_corasick::{AhoCorasick, AhoCorasickKind, Input, MatchKind};
use lowbeam_error::ensure;

use super::vocab::Vocab;
use crate::{Error, Result};

/// The limit on all added tokens' texts together. Gemma's 6,400 hold 80 KB.
const MAX_ADDED_BYTES: usize = 4 << 20;

/// A token with the options that it has in `tokenizer.json`.
#[derive(Clone, Copy)]
pub(super) struct AddedToken {
    pub id: u32,
    /// Whether it swallows the white space before it.
    pub lstrip: bool,
    /// Whether it swallows the white space after it.
    pub rstrip: bool,
    /// Whether it counts only between word boundaries.
    pub single_word: bool,
}

impl AddedToken {
    /// A token with none of the options.
    pub fn new(id: u32) -> Self {
        Self { id, lstrip: false, rstrip: false, single_word: false }
    }
}

/// An added token, or the text between two.
pub(super) enum Segment<'a> {
    Token(u32),
    Text { text: &'a str, starts_input: bool },
}

/// Finds a vocabulary's added tokens in text.
pub(super) struct AddedTokens {
    matcher: AhoCorasick,
    /// The token of each of the matcher's patterns.
    patterns: Vec<TokenPattern>,
    /// The texts of the control tokens and markers, sorted.
    protected_texts: Vec<Box<str>>,
}

#[derive(Clone, Copy)]
struct TokenPattern {
    token: AddedToken,
    /// Whether it counts only in trusted text.
    is_protected: bool,
}

impl AddedTokens {
    pub fn new(mut tokens: Vec<AddedToken>, vocab: &Vocab) -> Result<Self> {
        tokens.retain(|token| !vocab.text(token.id).is_empty());
        let texts = || tokens.iter().map(|token| vocab.text(token.id));
        ensure!(
            texts().map(str::len).sum::<usize>() <= MAX_ADDED_BYTES,
            "the tokenizer's added tokens hold over {} MiB of text",
            MAX_ADDED_BYTES >> 20
        );
        let matcher = AhoCorasick::builder()
            .match_kind(MatchKind::LeftmostLongest)
            .kind(Some(AhoCorasickKind::ContiguousNFA))
            .build(texts())
            .map_err(|error| Error::new(format!("the tokenizer's added tokens are unusable: {error}")))?;

        let mut patterns = Vec::new();
        let mut protected_texts: Vec<Box<str>> = Vec::new();
        for token in tokens {
            let is_protected = vocab.kind(token.id).is_protected();
            if is_protected {
                protected_texts.push(vocab.text(token.id).into());
            }
            patterns.push(TokenPattern { token, is_protected });
        }
        protected_texts.sort_unstable();
        Ok(Self { matcher, patterns, protected_texts })
    }

    pub fn to_vec(&self) -> Vec<AddedToken> {
        self.patterns.iter().map(|pattern| pattern.token).collect()
    }

    pub fn protected_texts(&self) -> &[Box<str>] {
        &self.protected_texts
    }

    /// Gives `on_segment` the added tokens in `text` and the stretches between them, in order. No stretch is empty.
    /// A control token or marker counts only if `is_trusted` holds for its range of bytes, and an `excluded` token
    /// never does.
    pub fn split<'a>(
        &self,
        text: &'a str,
        excluded: &[u32],
        is_trusted: impl Fn(Range<usize>) -> bool,
        mut on_segment: impl FnMut(Segment<'a>) -> Result<()>,
    ) -> Result<()> {
        let mut segment_start = 0;
        let mut search_start = 0;
        while let Some(found) = self.matcher.find(Input::new(text).range(search_start..)) {
            let TokenPattern { token, is_protected } = self.patterns[found.pattern()];
            let is_plain_text = (is_protected && !is_trusted(found.range()))
                || excluded.contains(&token.id)
                || (token.single_word && touches_word(text, found.range()));
            if is_plain_text {
                // Another token may start within this one.
                search_start = found.start() + 1;
                continue;
            }
            let mut before = &text[segment_start..found.start()];
            let mut after = &text[found.end()..];
            if token.lstrip {
                before = before.trim_end();
            }
            if token.rstrip {
                after = after.trim_start();
            }
            if !before.is_empty() {
                on_segment(Segment::Text { text: before, starts_input: segment_start == 0 })?;
            }
            on_segment(Segment::Token(token.id))?;
            segment_start = text.len() - after.len();
            search_start = segment_start;
        }
        if segment_start < text.len() {
            on_segment(Segment::Text { text: &text[segment_start..], starts_input: segment_start == 0 })?;
        }
        Ok(())
    }
}

/// Whether a letter, a digit or an underscore stands just before or just after the range.
fn touches_word(text: &str, range: Range<usize>) -> bool {
    let is_word_char = |c: char| c.is_alphanumeric() || c == '_';
    text[..range.start].ends_with(is_word_char) || text[range.end..].starts_with(is_word_char)
}
