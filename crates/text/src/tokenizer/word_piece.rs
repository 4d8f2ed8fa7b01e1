//! BERT's tokenizer: its normalizer, its split into words, and WordPiece, which takes the longest token each time.

use unicode_general_category::{GeneralCategory, get_general_category};
use unicode_normalization::UnicodeNormalization;

use super::{
    pre_tokenizer::{SplitBehavior, Stage},
    vocab::Vocab,
};
use crate::Result;

/// This begins each token that continues a word.
pub(super) const CONTINUATION: &str = "##";
/// A longer word is unknown.
pub(super) const MAX_WORD_CHARS: usize = 100;
/// Each mark of punctuation is a word, and so is each other run without white space. All ASCII symbols count as marks.
const WORD_PATTERN: &str = r"[\p{P}$+<=>^`|~]|[^\s\p{P}$+<=>^`|~]+";

pub(super) struct WordPiece {
    pub unk_id: u32,
}

impl WordPiece {
    /// Appends the word's tokens to `ids`. A word with any part that no token spells is one unknown token.
    pub fn encode(&self, vocab: &Vocab, word: &str, ids: &mut Vec<u32>) {
        let first_id = ids.len();
        if word.chars().nth(MAX_WORD_CHARS).is_some() || push_pieces(vocab, word, ids).is_none() {
            ids.truncate(first_id);
            ids.push(self.unk_id);
        }
    }
}

fn push_pieces(vocab: &Vocab, word: &str, ids: &mut Vec<u32>) -> Option<()> {
    let mut candidate = String::new();
    let mut start = 0;
    while start < word.len() {
        let prefix = if start == 0 { "" } else { CONTINUATION };
        candidate.clear();
        candidate.extend([prefix, &word[start..]]);
        let id = loop {
            if candidate.len() == prefix.len() {
                return None;
            }
            match vocab.plain_id(&candidate) {
                Some(id) => break id,
                None => candidate.pop(),
            };
        };
        ids.push(id);
        start += candidate.len() - prefix.len();
    }
    Some(())
}

/// The stage that `tokenizer.json` calls `BertPreTokenizer`.
pub(super) fn split_into_words() -> Result<Stage> {
    Stage::split_regex(WORD_PATTERN, SplitBehavior::OnlyMatches)
}

/// The settings of `BertNormalizer`.
pub(super) struct BertNormalizer {
    /// Whether control characters are dropped, and all white space becomes spaces.
    pub cleans: bool,
    /// Whether each CJK ideograph is a word.
    pub splits_ideographs: bool,
    pub strips_accents: bool,
    pub lowercases: bool,
}

impl BertNormalizer {
    pub fn apply(&self, text: &str) -> String {
        let mut normalized = String::with_capacity(text.len());
        for character in text.chars() {
            match character {
                _ if self.cleans && is_dropped(character) => {}
                _ if self.cleans && character.is_whitespace() => normalized.push(' '),
                _ if self.splits_ideographs && is_ideograph(character) => normalized.extend([' ', character, ' ']),
                _ => normalized.push(character),
            }
        }
        if self.strips_accents && !normalized.is_ascii() {
            let is_accent = |character| get_general_category(character) == GeneralCategory::NonspacingMark;
            normalized = normalized.nfd().filter(|&character| !is_accent(character)).collect();
        }
        // Unlike `str::to_lowercase`, this has no special case for a final sigma.
        if self.lowercases { normalized.chars().flat_map(char::to_lowercase).collect() } else { normalized }
    }
}

fn is_dropped(character: char) -> bool {
    use GeneralCategory::{Control, Format, PrivateUse};
    match character {
        '\t' | '\n' | '\r' => false,
        char::REPLACEMENT_CHARACTER => true,
        _ => matches!(get_general_category(character), Control | Format | PrivateUse),
    }
}

fn is_ideograph(character: char) -> bool {
    matches!(
        u32::from(character),
        0x3400..=0x4DBF
            | 0x4E00..=0x9FFF
            | 0xF900..=0xFAFF
            | 0x20000..=0x2A6DF
            | 0x2A700..=0x2B81F
            | 0x2B920..=0x2CEAF
            | 0x2F800..=0x2FA1F
    )
}
