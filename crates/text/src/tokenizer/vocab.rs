//! The vocabulary: each token's text and kind by its id, and its id by its text.

use std::hash::BuildHasher;

use hashbrown::{DefaultHashBuilder, HashTable, hash_table::Entry};
use lowbeam_error::ensure;

use crate::Result;

/// Eight times the largest vocabulary in use.
const MAX_TOKENS: usize = 1 << 21;
pub(super) const MAX_TOKEN_BYTES: usize = 4096;
const MAX_VOCABULARY_BYTES: usize = 64 << 20;

/// How a token comes about in encoding, and how it is decoded.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub(super) enum TokenKind {
    /// A gap among the ids, or padding. It has no bytes.
    #[default]
    Unused,
    /// A character, or the result of a merge.
    Normal,
    /// A token of byte fallback, such as `<0x41>`.
    Byte(u8),
    /// An added token that is cut out of any text before merging, like Gemma's runs of spaces.
    Added,
    /// A token that the chat template writes, like `<think>`. It is cut out of trusted text only, but shows in answers.
    Marker,
    /// A special token, like `<|im_end|>`. It is cut out of trusted text only, and does not show in answers.
    Control,
}

impl TokenKind {
    /// Whether users' text never becomes such a token.
    pub fn is_protected(self) -> bool {
        matches!(self, Self::Marker | Self::Control)
    }
}

#[derive(Clone, Copy, Default)]
struct Token {
    /// Where its text lies in [`Vocab::arena`], in bytes.
    start: u32,
    len: u16,
    kind: TokenKind,
}

impl Token {
    fn text(self, arena: &str) -> &str {
        let start = self.start as usize;
        &arena[start..start + usize::from(self.len)]
    }
}

/// Each token's text is stored once, in one allocation, since a map of strings can outweigh a small model.
#[derive(Default)]
pub(super) struct Vocab {
    /// All tokens' texts, one after another.
    arena: String,
    /// Indexed by id.
    tokens: Vec<Token>,
    /// The ids, hashed by their texts. Unused tokens are left out.
    ids_by_text: HashTable<u32>,
    hasher: DefaultHashBuilder,
}

impl Vocab {
    /// Adds a token, or replaces the one with this id. If two ids have one text, the text encodes to the one that was
    /// inserted later.
    pub fn insert(&mut self, id: u32, text: &str, kind: TokenKind) -> Result<()> {
        let index = id as usize;
        ensure!(index < MAX_TOKENS, "the tokenizer has id {id}, past the limit of {MAX_TOKENS} tokens");
        ensure!(text.len() <= MAX_TOKEN_BYTES, "the tokenizer's token {id} is over {MAX_TOKEN_BYTES} bytes long");
        ensure!(
            self.arena.len() + text.len() <= MAX_VOCABULARY_BYTES,
            "the tokenizer's tokens hold over {} MiB of text",
            MAX_VOCABULARY_BYTES >> 20
        );
        if self.kind(id) != TokenKind::Unused {
            self.remove_from_lookup(id);
        }
        if index >= self.tokens.len() {
            self.tokens.resize(index + 1, Token::default());
        }
        self.tokens[index] = Token { start: self.arena.len() as u32, len: text.len() as u16, kind };
        self.arena.push_str(text);
        if kind != TokenKind::Unused {
            self.add_to_lookup(id, text);
        }
        Ok(())
    }

    fn remove_from_lookup(&mut self, id: u32) {
        let hash = self.hasher.hash_one(self.text(id));
        if let Ok(entry) = self.ids_by_text.find_entry(hash, |&other| other == id) {
            entry.remove();
        }
    }

    fn add_to_lookup(&mut self, id: u32, text: &str) {
        let text_of = |&id: &u32| self.tokens[id as usize].text(&self.arena);
        let rehash = |id: &u32| self.hasher.hash_one(text_of(id));
        match self.ids_by_text.entry(self.hasher.hash_one(text), |other| text_of(other) == text, rehash) {
            Entry::Occupied(mut entry) => *entry.get_mut() = id,
            Entry::Vacant(entry) => {
                entry.insert(id);
            }
        }
    }

    pub fn id(&self, text: &str) -> Option<u32> {
        self.ids_by_text.find(self.hasher.hash_one(text), |&id| self.text(id) == text).copied()
    }

    /// Like [`Vocab::id`], for users' text: it never finds a control token or a marker.
    pub fn plain_id(&self, text: &str) -> Option<u32> {
        self.id(text).filter(|&id| !self.kind(id).is_protected())
    }

    /// The token as the file spells it. It is empty for an id past the end.
    pub fn text(&self, id: u32) -> &str {
        self.tokens.get(id as usize).map_or("", |token| token.text(&self.arena))
    }

    /// An id past the end is unused.
    pub fn kind(&self, id: u32) -> TokenKind {
        self.tokens.get(id as usize).map_or(TokenKind::Unused, |token| token.kind)
    }

    pub fn set_kind(&mut self, id: u32, kind: TokenKind) {
        self.tokens[id as usize].kind = kind;
    }

    /// One more than the highest id.
    pub fn len(&self) -> usize {
        self.tokens.len()
    }

    /// Makes byte tokens of `<0x00>` to `<0xFF>`. Returns each byte's id, if the vocabulary has one.
    pub fn enable_byte_fallback(&mut self) -> Vec<Option<u32>> {
        let mut ids = Vec::new();
        for byte in 0..=u8::MAX {
            let id = self.id(&format!("<0x{byte:02X}>"));
            if let Some(id) = id {
                self.set_kind(id, TokenKind::Byte(byte));
            }
            ids.push(id);
        }
        ids
    }
}
