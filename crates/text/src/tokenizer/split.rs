//! Normalising text and splitting it into the words that are merged one by one.

use std::ops::Range;

use fancy_regex::{Regex, RegexBuilder};
use unicode_normalization::{IsNormalized, UnicodeNormalization, is_nfc_quick};

use super::{MAX_TEXT_BYTES, SPACE_MARK};
use crate::{Error, Result, brief};

/// Real tokenizers have at most seven.
pub(super) const MAX_STAGES: usize = 32;
const MAX_PATTERN_BYTES: usize = 16 << 10;
/// The steps back that the search for one word may take. A run of white space takes a few for each character.
const MAX_BACKTRACKS: usize = 20_000_000;

pub(super) const GPT2_WORDS: &str = r"'s|'t|'re|'ve|'m|'ll|'d| ?\p{L}+| ?\p{N}+| ?[^\s\p{L}\p{N}]+|\s+(?!\S)|\s+";

/// Turns one piece of text into any number of pieces.
pub(super) enum Stage {
    Nfc,
    Nfkc,
    Replace {
        from: String,
        to: String,
    },
    Prepend(String),
    /// Prepends the character unless the piece starts with it; with `first_only`, to the text's first piece alone.
    Lead {
        with: char,
        first_only: bool,
    },
    Split(Pattern, Keep),
}

pub(super) enum Pattern {
    Regex(Regex),
    Text(String),
}

/// Where a split puts what its pattern matched.
#[derive(Clone, Copy, PartialEq)]
pub(super) enum Keep {
    Apart,
    WithPrevious,
    WithNext,
    Nowhere,
    /// Apart, and the text between the matches is dropped.
    Alone,
}

impl Stage {
    pub fn regex(pattern: &str, keep: Keep) -> Result<Self> {
        ensure!(pattern.len() <= MAX_PATTERN_BYTES, "the tokenizer has a pattern of over {MAX_PATTERN_BYTES} bytes");
        let regex = RegexBuilder::new(pattern).oniguruma_mode(true).backtrack_limit(MAX_BACKTRACKS).build();
        let invalid =
            |error| Error::new(format!("the tokenizer's pattern {} is invalid: {}", brief(pattern), brief(error)));
        Ok(Self::Split(Pattern::Regex(regex.map_err(invalid)?), keep))
    }

    pub fn mark_spaces() -> Self {
        Self::Replace { from: " ".into(), to: SPACE_MARK.into() }
    }
}

/// Gives `each` the words of `text`, none empty. `is_first`: no token or word comes before it.
pub(super) fn words(stages: &[Stage], text: &str, is_first: bool, each: &mut dyn FnMut(&str)) -> Result<()> {
    if text.is_empty() {
        return Ok(());
    }
    let Some((stage, rest)) = stages.split_first() else {
        each(text);
        return Ok(());
    };
    let mut whole = |text: &str| words(rest, text, is_first, each);
    match stage {
        Stage::Nfc if is_nfc_quick(text.chars()) == IsNormalized::Yes => whole(text),
        Stage::Nfc => whole(&text.nfc().collect::<String>()),
        Stage::Nfkc => whole(&text.nfkc().collect::<String>()),
        Stage::Replace { from, to } => {
            let most = text.len().saturating_add(text.matches(from).count().saturating_mul(to.len()));
            ensure!(most <= 4 * MAX_TEXT_BYTES, "the tokenizer's normalizer makes the text too long; shorten it");
            whole(&text.replace(from, to))
        }
        Stage::Prepend(prefix) => whole(&format!("{prefix}{text}")),
        Stage::Lead { with, first_only } if text.starts_with(*with) || *first_only && !is_first => whole(text),
        Stage::Lead { with, .. } => whole(&format!("{with}{text}")),
        Stage::Split(pattern, keep) => {
            let mut piece = |range: Range<usize>| words(rest, &text[range.clone()], is_first && range.start == 0, each);
            let mut done = 0;
            let mut cut = |found: Range<usize>| {
                match keep {
                    Keep::WithPrevious => piece(done..found.end)?,
                    Keep::Apart | Keep::WithNext | Keep::Nowhere => piece(done..found.start)?,
                    Keep::Alone => {}
                }
                done = if *keep == Keep::WithNext { found.start } else { found.end };
                if matches!(keep, Keep::Apart | Keep::Alone) { piece(found) } else { Ok(()) }
            };
            match pattern {
                Pattern::Text(sought) => text.match_indices(sought).try_for_each(|(at, _)| cut(at..at + sought.len())),
                Pattern::Regex(regex) => regex.find_iter(text).try_for_each(|found| {
                    let stuck =
                        |error| Error::new(format!("the tokenizer cannot split the text ({error}); shorten its runs"));
                    cut(found.map_err(stuck)?.range())
                }),
            }?;
            if *keep == Keep::Alone { Ok(()) } else { piece(done..text.len()) }
        }
    }
}
