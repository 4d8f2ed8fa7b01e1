//! The vocabulary, with each token's text stored once, in one allocation.

use std::hash::BuildHasher;

use hashbrown::{DefaultHashBuilder, HashTable, hash_table::Entry};

use crate::Result;

/// Eight times the largest vocabulary in use.
pub(super) const MAX_TOKENS: usize = 1 << 21;
pub(super) const MAX_TOKEN_BYTES: usize = 4096;
const MAX_VOCABULARY_BYTES: usize = 64 << 20;

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub(super) enum Kind {
    /// A gap among the ids, or padding.
    #[default]
    Unused,
    /// Made by merging.
    Normal,
    /// `<0x41>`: what a character outside the vocabulary falls back to.
    Byte(u8),
    /// Cut out of any text before merging, like Gemma's runs of spaces.
    Added,
    /// Written by the chat template, like `<think>`: cut out of trusted text only, but shown in answers.
    Marker,
    /// Cut out of trusted text only, like `<|im_end|>`.
    Control,
}

impl Kind {
    /// Whether users' text never becomes such a token.
    pub fn is_guarded(self) -> bool {
        matches!(self, Self::Marker | Self::Control)
    }
}

#[derive(Clone, Copy, Default)]
struct Token {
    start: u32,
    len: u16,
    kind: Kind,
}

#[derive(Default)]
pub(super) struct Vocab {
    text: String,
    tokens: Vec<Token>,
    ids: HashTable<u32>,
    hasher: DefaultHashBuilder,
}

impl Vocab {
    /// If two ids have one text, the later one is what the text encodes to.
    pub fn insert(&mut self, id: u32, text: &str, kind: Kind) -> Result<()> {
        ensure!((id as usize) < MAX_TOKENS, "the tokenizer has id {id}, past the limit of {MAX_TOKENS} tokens");
        ensure!(text.len() <= MAX_TOKEN_BYTES, "the tokenizer's token {id} is over {MAX_TOKEN_BYTES} bytes long");
        ensure!(
            self.text.len() + text.len() <= MAX_VOCABULARY_BYTES,
            "the tokenizer's tokens hold over {} MiB of text",
            MAX_VOCABULARY_BYTES >> 20
        );
        if self.kind(id) != Kind::Unused {
            let old = self.hasher.hash_one(self.text(id));
            if let Ok(entry) = self.ids.find_entry(old, |&other| other == id) {
                entry.remove();
            }
        }
        self.tokens.resize(self.tokens.len().max(id as usize + 1), Token::default());
        self.tokens[id as usize] = Token { start: self.text.len() as u32, len: text.len() as u16, kind };
        self.text.push_str(text);
        if kind != Kind::Unused {
            let text_of = |&id: &u32| self.tokens[id as usize].of(&self.text);
            let rehash = |id: &u32| self.hasher.hash_one(text_of(id));
            match self.ids.entry(self.hasher.hash_one(text), |id| text_of(id) == text, rehash) {
                Entry::Occupied(mut entry) => *entry.get_mut() = id,
                Entry::Vacant(entry) => drop(entry.insert(id)),
            }
        }
        Ok(())
    }

    pub fn id(&self, text: &str) -> Option<u32> {
        self.ids.find(self.hasher.hash_one(text), |&id| self.text(id) == text).copied()
    }

    /// Like [`Vocab::id`], for users' text: never a control token or a marker.
    pub fn plain_id(&self, text: &str) -> Option<u32> {
        self.id(text).filter(|&id| !self.kind(id).is_guarded())
    }

    /// Empty for an id past the end.
    pub fn text(&self, id: u32) -> &str {
        self.tokens.get(id as usize).map_or("", |token| token.of(&self.text))
    }

    pub fn kind(&self, id: u32) -> Kind {
        self.tokens.get(id as usize).map_or(Kind::Unused, |token| token.kind)
    }

    pub fn set_kind(&mut self, id: u32, kind: Kind) {
        self.tokens[id as usize].kind = kind;
    }

    pub fn len(&self) -> usize {
        self.tokens.len()
    }

    /// Gives `<0x00>` to `<0xFF>` their kind, and returns the id of each that exists.
    pub fn mark_bytes(&mut self) -> Vec<Option<u32>> {
        let mut mark = |byte| {
            let id = self.id(&format!("<0x{byte:02X}>"))?;
            self.set_kind(id, Kind::Byte(byte));
            Some(id)
        };
        (0..=255).map(&mut mark).collect()
    }
}

impl Token {
    fn of(self, all: &str) -> &str {
        &all[self.start as usize..self.start as usize + usize::from(self.len)]
    }
}
