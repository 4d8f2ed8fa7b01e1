//! The normalizer and the pre-tokenizer, as one list of stages that turns text into the words that become tokens.

use std::ops::Range;

use fancy_regex::{Regex, RegexBuilder};
use lowbeam_error::ensure;
use unicode_normalization::{IsNormalized, UnicodeNormalization, is_nfc_quick};

use super::{MAX_TEXT_BYTES, METASPACE, charsmap::CharsMap, word_piece::BertNormalizer};
use crate::{Error, Result, excerpt};

const MAX_PATTERN_BYTES: usize = 16 << 10;
/// The longest that a replacement may make a text.
const MAX_NORMALIZED_BYTES: usize = 4 * MAX_TEXT_BYTES;
/// How often the search for one word may backtrack. A run of white space takes a few steps for each character.
const MAX_BACKTRACKS: usize = 20_000_000;

/// The pattern of GPT-2, which the `ByteLevel` pre-tokenizer has built in.
pub(super) const GPT2_PATTERN: &str = r"'s|'t|'re|'ve|'m|'ll|'d| ?\p{L}+| ?\p{N}+| ?[^\s\p{L}\p{N}]+|\s+(?!\S)|\s+";

/// One step, which turns a piece of text into any number of pieces.
pub(super) enum Stage {
    Nfc,
    Nfkc,
    BertNormalize(BertNormalizer),
    CharsMap(CharsMap),
    Replace {
        from: String,
        to: String,
    },
    /// Always puts the text before the piece.
    Prepend(String),
    /// Puts `space` before a piece that does not start with it.
    AddPrefixSpace {
        space: char,
        scheme: PrependScheme,
    },
    Split(Pattern, SplitBehavior),
}

/// Which pieces get a prefix space.
#[derive(Clone, Copy, PartialEq)]
pub(super) enum PrependScheme {
    Always,
    /// Only the one at the very start of the input, and so none that follows an added token.
    First,
}

pub(super) enum Pattern {
    Regex(Regex),
    Literal(String),
}

/// What a split does with the text that its pattern matches. The names are those of `tokenizer.json`.
#[derive(Clone, Copy, PartialEq)]
pub(super) enum SplitBehavior {
    /// Each match is a piece of its own.
    Isolated,
    MergedWithPrevious,
    MergedWithNext,
    /// The matches are dropped.
    Removed,
    /// `Removed` with `invert`: each match is a piece, and the text between them is dropped.
    OnlyMatches,
}

impl Stage {
    pub fn split_regex(pattern: &str, behavior: SplitBehavior) -> Result<Self> {
        ensure!(pattern.len() <= MAX_PATTERN_BYTES, "the tokenizer has a pattern of over {MAX_PATTERN_BYTES} bytes");
        // The `tokenizers` library matches with Oniguruma.
        match RegexBuilder::new(pattern).oniguruma_mode(true).backtrack_limit(MAX_BACKTRACKS).build() {
            Ok(regex) => Ok(Self::Split(Pattern::Regex(regex), behavior)),
            Err(error) => {
                Err(Error::new(format!("the tokenizer's pattern {} is invalid: {}", excerpt(pattern), excerpt(error))))
            }
        }
    }

    pub fn split_at_white_space() -> Result<Self> {
        Self::split_regex(r"\s+", SplitBehavior::Removed)
    }

    /// Spells spaces as SentencePiece does.
    pub fn spaces_to_metaspace() -> Self {
        Self::Replace { from: " ".into(), to: METASPACE.into() }
    }
}

/// Runs `text` through the stages, depth first, and gives `on_word` each piece that is not empty. `starts_input` says
/// that no token or word comes before the text.
pub(super) fn for_each_word(
    stages: &[Stage],
    text: &str,
    starts_input: bool,
    on_word: &mut dyn FnMut(&str),
) -> Result<()> {
    if text.is_empty() {
        return Ok(());
    }
    let Some((stage, later_stages)) = stages.split_first() else {
        on_word(text);
        return Ok(());
    };
    let mut pass_on = |text: &str| for_each_word(later_stages, text, starts_input, on_word);
    match stage {
        Stage::Nfc if is_nfc_quick(text.chars()) == IsNormalized::Yes => pass_on(text),
        Stage::Nfc => pass_on(&text.nfc().collect::<String>()),
        Stage::Nfkc => pass_on(&text.nfkc().collect::<String>()),
        Stage::BertNormalize(normalizer) => pass_on(&normalizer.apply(text)),
        Stage::CharsMap(map) => pass_on(&map.apply(text)),
        Stage::Replace { from, to } => {
            let inserted_bytes = text.matches(from).count().saturating_mul(to.len());
            ensure!(
                text.len().saturating_add(inserted_bytes) <= MAX_NORMALIZED_BYTES,
                "the tokenizer's normalizer makes the text too long; shorten it"
            );
            pass_on(&text.replace(from, to))
        }
        Stage::Prepend(prefix) => pass_on(&format!("{prefix}{text}")),
        Stage::AddPrefixSpace { space, scheme } => {
            let wants_space = *scheme == PrependScheme::Always || starts_input;
            if wants_space && !text.starts_with(*space) { pass_on(&format!("{space}{text}")) } else { pass_on(text) }
        }
        Stage::Split(pattern, behavior) => split(text, pattern, *behavior, |piece| {
            let piece_starts_input = starts_input && piece.start == 0;
            for_each_word(later_stages, &text[piece], piece_starts_input, on_word)
        }),
    }
}

/// Gives `on_piece` the byte range of each piece of `text`, in order. Some may be empty.
fn split(
    text: &str,
    pattern: &Pattern,
    behavior: SplitBehavior,
    mut on_piece: impl FnMut(Range<usize>) -> Result<()>,
) -> Result<()> {
    let mut piece_start = 0;
    pattern.for_each_match(text, |found| {
        match behavior {
            SplitBehavior::Isolated => {
                on_piece(piece_start..found.start)?;
                on_piece(found.clone())?;
            }
            SplitBehavior::MergedWithPrevious => on_piece(piece_start..found.end)?,
            SplitBehavior::MergedWithNext | SplitBehavior::Removed => on_piece(piece_start..found.start)?,
            SplitBehavior::OnlyMatches => on_piece(found.clone())?,
        }
        piece_start = if behavior == SplitBehavior::MergedWithNext { found.start } else { found.end };
        Ok(())
    })?;
    if behavior != SplitBehavior::OnlyMatches {
        on_piece(piece_start..text.len())?;
    }
    Ok(())
}

impl Pattern {
    fn for_each_match(&self, text: &str, mut on_match: impl FnMut(Range<usize>) -> Result<()>) -> Result<()> {
        match self {
            Self::Literal(literal) => {
                for (start, _) in text.match_indices(literal) {
                    on_match(start..start + literal.len())?;
                }
            }
            Self::Regex(regex) => {
                for found in regex.find_iter(text) {
                    let found = found.map_err(|error| {
                        Error::new(format!("the tokenizer cannot split the text ({error}); shorten its runs"))
                    })?;
                    on_match(found.range())?;
                }
            }
        }
        Ok(())
    }
}
