//! SentencePiece's precompiled normalizer, which is mostly NFKC.
//!
//! Its bytes are the size of a trie as a `u32`, that trie as a double array of `u32` units, and then the replacements,
//! each ended by a zero. The trie leads from a text's bytes to the offset of its replacement. Every index is checked.

use unicode_segmentation::UnicodeSegmentation;

use crate::{Error, Result};

/// As in Hugging Face's `tokenizers`, only so short a grapheme is looked up whole.
const MAX_GRAPHEME_BYTES: usize = 5;
/// This bounds how much a text can grow. NFKC's longest replacement has 33 bytes.
const MAX_REPLACEMENT_BYTES: usize = 64;

pub(super) struct CharsMap {
    units: Vec<u32>,
    replacements: String,
}

impl CharsMap {
    pub fn new(bytes: &[u8]) -> Result<Self> {
        Self::parse(bytes).ok_or_else(|| Error::new("the tokenizer's character map is damaged; download it again"))
    }

    fn parse(bytes: &[u8]) -> Option<Self> {
        let (trie_len, rest) = bytes.split_first_chunk()?;
        let (trie, replacements) = rest.split_at_checked(u32::from_le_bytes(*trie_len) as usize)?;
        let units = trie.as_chunks().0.iter().copied().map(u32::from_le_bytes).collect();
        let replacements = String::from_utf8(replacements.into()).ok()?;
        let are_short = replacements.split('\0').all(|replacement| replacement.len() <= MAX_REPLACEMENT_BYTES);
        are_short.then_some(Self { units, replacements })
    }

    pub fn apply(&self, text: &str) -> String {
        let mut normalized = String::with_capacity(text.len());
        for grapheme in text.graphemes(true) {
            if grapheme.len() <= MAX_GRAPHEME_BYTES
                && let Some(replacement) = self.replacement(grapheme)
            {
                normalized += replacement;
                continue;
            }
            for character in grapheme.split_inclusive(|_| true) {
                normalized += self.replacement(character).unwrap_or(character);
            }
        }
        normalized
    }

    /// The replacement of the shortest start of `text` that has one.
    fn replacement(&self, text: &str) -> Option<&str> {
        const IS_VALUE: u32 = 1 << 31;
        const HAS_VALUE: u32 = 1 << 8;
        const HAS_LONG_OFFSET: u32 = 1 << 9;
        let children_offset = |unit: u32| (unit >> 10 << if unit & HAS_LONG_OFFSET == 0 { 0 } else { 8 }) as usize;

        let mut index = children_offset(*self.units.first()?);
        for byte in text.bytes().take_while(|&byte| byte != 0) {
            index ^= usize::from(byte);
            let unit = *self.units.get(index)?;
            if unit & (IS_VALUE | 0xFF) != u32::from(byte) {
                return None;
            }
            index ^= children_offset(unit);
            if unit & HAS_VALUE != 0 {
                let start = self.units.get(index)? & !IS_VALUE;
                return self.replacements.get(start as usize..)?.split('\0').next();
            }
        }
        None
    }
}
