//! The vocabulary and the merges of `tokenizer.json`. They go from the text straight into their tables, since a tree
//! of JSON values would take several times the memory.

use std::{borrow::Cow, fmt};

use serde::{
    Deserialize, Deserializer,
    de::{self, MapAccess, SeqAccess, Visitor},
};
use serde_json::value::RawValue;

use crate::tokenizer::{
    merges::Merges,
    vocab::{TokenKind, Vocab},
};

pub(super) fn read_vocab(json: &RawValue) -> serde_json::Result<Vocab> {
    json.deserialize_map(VocabVisitor)
}

pub(super) fn read_merges(json: &RawValue, vocab: &Vocab) -> serde_json::Result<Merges> {
    json.deserialize_seq(MergesVisitor { vocab })
}

/// A string that borrows from the file unless it has escapes.
#[derive(Deserialize)]
pub(super) struct Text<'a>(#[serde(borrow)] pub Cow<'a, str>);

struct VocabVisitor;

impl<'de> Visitor<'de> for VocabVisitor {
    type Value = Vocab;

    fn expecting(&self, f: &mut fmt::Formatter) -> fmt::Result {
        f.write_str("a map of tokens to ids")
    }

    fn visit_map<A: MapAccess<'de>>(self, mut map: A) -> Result<Vocab, A::Error> {
        let mut vocab = Vocab::default();
        while let Some((Text(text), id)) = map.next_entry()? {
            vocab.insert(id, &text, TokenKind::Normal).map_err(de::Error::custom)?;
        }
        Ok(vocab)
    }
}

struct MergesVisitor<'a> {
    vocab: &'a Vocab,
}

impl<'de> Visitor<'de> for MergesVisitor<'_> {
    type Value = Merges;

    fn expecting(&self, f: &mut fmt::Formatter) -> fmt::Result {
        f.write_str("a list of merges")
    }

    fn visit_seq<A: SeqAccess<'de>>(self, mut list: A) -> Result<Merges, A::Error> {
        let mut merges = Merges::default();
        while let Some(merge) = list.next_element::<&RawValue>()? {
            // Older files write a merge as `"left right"`, and newer ones as `["left", "right"]`.
            if merge.get().starts_with('"') {
                let Text(line) = Text::deserialize(merge).map_err(de::Error::custom)?;
                merges.push_line(self.vocab, &line).map_err(de::Error::custom)?;
            } else {
                let (Text(left), Text(right)) = Deserialize::deserialize(merge).map_err(de::Error::custom)?;
                merges.push(self.vocab, &left, &right).map_err(de::Error::custom)?;
            }
        }
        Ok(merges)
    }
}
