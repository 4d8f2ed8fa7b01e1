//! Added tokens, which are cut out of the text as it stands, leftmost and longest first.

use std::ops::Range;

use aho_corasick::{AhoCorasick, AhoCorasickKind, Input, MatchKind};

use super::vocab::Vocab;
use crate::{Error, Result};

/// Gemma's 6,400 added tokens hold 80 KB.
const MAX_ADDED_BYTES: usize = 4 << 20;

#[derive(Clone, Copy, Default)]
pub(super) struct AddedToken {
    pub id: u32,
    /// Whether it swallows the white space before it.
    pub lstrip: bool,
    /// Whether it swallows the white space after it.
    pub rstrip: bool,
    /// Whether it counts only between word boundaries.
    pub single_word: bool,
}

pub(super) enum Segment<'a> {
    Token(u32),
    /// `is_first`: it starts the whole text.
    Text {
        text: &'a str,
        is_first: bool,
    },
}

pub(crate) struct Added {
    /// Each with whether it is guarded, in the order of the matcher's patterns.
    tokens: Vec<(AddedToken, bool)>,
    matcher: AhoCorasick,
    /// The texts of the control tokens and markers, sorted.
    guarded: Vec<Box<str>>,
}

impl Added {
    pub(super) fn new(mut tokens: Vec<AddedToken>, vocab: &Vocab) -> Result<Self> {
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
        let tokens: Vec<_> = tokens.iter().map(|&token| (token, vocab.kind(token.id).is_guarded())).collect();
        let mut guarded: Vec<Box<str>> =
            tokens.iter().filter(|(_, is_guarded)| *is_guarded).map(|(token, _)| vocab.text(token.id).into()).collect();
        guarded.sort_unstable();
        Ok(Self { tokens, matcher, guarded })
    }

    pub(super) fn tokens(&self) -> Vec<AddedToken> {
        self.tokens.iter().map(|&(token, _)| token).collect()
    }

    pub(crate) fn guarded(&self) -> &[Box<str>] {
        &self.guarded
    }

    /// Gives `each` the tokens in `text` and the stretches between them, none empty.
    pub(super) fn cut<'a>(
        &self,
        text: &'a str,
        is_trusted: impl Fn(Range<usize>) -> bool,
        mut each: impl FnMut(Segment<'a>) -> Result<()>,
    ) -> Result<()> {
        // Text up to `done` has been given out; the search goes on at `from`.
        let (mut done, mut from) = (0, 0);
        while let Some(found) = self.matcher.find(Input::new(text).range(from..)) {
            let (token, is_guarded) = self.tokens[found.pattern()];
            let (mut before, mut after) = (&text[done..found.start()], &text[found.end()..]);
            let in_word = |c: char| c.is_alphanumeric() || c == '_';
            let is_inside = || text[..found.start()].ends_with(in_word) || after.starts_with(in_word);
            if is_guarded && !is_trusted(found.range()) || token.single_word && is_inside() {
                from = found.start() + 1;
                continue;
            }
            if token.lstrip {
                before = before.trim_end();
            }
            if token.rstrip {
                after = after.trim_start();
            }
            if !before.is_empty() {
                each(Segment::Text { text: before, is_first: done == 0 })?;
            }
            each(Segment::Token(token.id))?;
            done = text.len() - after.len();
            from = done;
        }
        if done < text.len() { each(Segment::Text { text: &text[done..], is_first: done == 0 }) } else { Ok(()) }
    }
}
