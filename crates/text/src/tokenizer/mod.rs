//! Byte-pair tokenizers, byte-level or SentencePiece. Text goes through four stages: added tokens are cut out
//! (`added`), the rest is normalised and split into words (`split`), and each word is merged (`bpe`) into entries of
//! the vocabulary (`vocab`). `json` and `gguf` each describe those stages as [`Parts`].

mod added;
mod bpe;
mod gguf;
mod gguf_json;
mod json;
mod split;
mod vocab;

use std::{collections::HashSet, sync::OnceLock};

use llguidance::ParserFactory;
use lowbeam_format::{TextAssets, Vocabulary};

use crate::{Error, Result};
pub(crate) use added::Added;
use added::{AddedToken, Segment};
use bpe::{Bpe, Scratch};
pub use gguf_json::portable;
use split::Stage;
use vocab::{Kind, Vocab};

/// The longest text that is encoded: several times the longest context of any model.
pub(crate) const MAX_TEXT_BYTES: usize = 16 << 20;
/// How SentencePiece spells a space.
const SPACE_MARK: char = '▁';

/// What a tokenizer file describes.
struct Parts {
    vocab: Vocab,
    added: Vec<AddedToken>,
    stages: Vec<Stage>,
    bpe: Bpe,
    /// The ids that go before and after a raw prompt.
    frame: [Vec<u32>; 2],
    /// Whether encoding puts a space before the text, which decoding takes off.
    space_prefix: bool,
}

pub struct Tokenizer {
    vocab: Vocab,
    added: Added,
    stages: Vec<Stage>,
    bpe: Bpe,
    frame: [Vec<u32>; 2],
    space_prefix: bool,
    eos: Vec<u32>,
    /// The vocabulary as a trie, made when the first grammar needs it.
    pub(crate) trie: OnceLock<Result<ParserFactory, String>>,
}

impl Tokenizer {
    /// Keeps nothing of `assets`, which may be dropped to free the vocabulary's source.
    pub fn new(assets: &TextAssets) -> Result<Self> {
        let Parts { mut vocab, added, stages, bpe, frame, space_prefix } = match &assets.vocabulary {
            Some(Vocabulary::Json(text)) => json::read(text, assets),
            Some(Vocabulary::Gguf(vocabulary)) => gguf::read(vocabulary, assets),
            None => Err(Error::new(
                "the model has no tokenizer, so it cannot read or write text; use a copy that has one (in a folder, \
                 tokenizer.json)",
            )),
        }?;
        let mut eos = assets.eos_ids.clone();
        eos.extend(assets.special_tokens.get("eos_token").and_then(|text| vocab.id(text)));
        // Some files forget to mark the token that ends a turn as special.
        for &id in eos.iter().chain(&assets.bos_id) {
            if vocab.kind(id) == Kind::Added {
                vocab.set_kind(id, Kind::Control);
            }
        }
        if let Some(id) = frame.iter().flatten().find(|&&id| id as usize >= vocab.len()) {
            return Err(Error::new(format!("the tokenizer frames text with id {id}, but has {} tokens", vocab.len())));
        }
        Ok(Self {
            added: Added::new(added, &vocab)?,
            vocab,
            stages,
            bpe,
            frame,
            space_prefix,
            eos,
            trie: OnceLock::new(),
        })
    }

    /// A raw prompt: control tokens are recognised, and BOS comes first, once, if the model wants it.
    pub fn encode_raw(&self, text: &str) -> Result<Vec<u32>> {
        let mut ids = self.encode(text, |_| true)?;
        let [before, after] = &self.frame;
        if !ids.starts_with(before) {
            ids.splice(..0, before.iter().copied());
        }
        ids.extend(after);
        Ok(ids)
    }

    /// Text as text: no BOS, no control tokens and no markers.
    pub fn encode_plain(&self, text: &str) -> Result<Vec<u32>> {
        self.encode(text, |_| false)
    }

    /// The text of `ids`, without control tokens and ids past the vocabulary. Broken UTF-8 becomes U+FFFD.
    pub fn decode(&self, ids: &[u32]) -> String {
        let bytes: Vec<u8> = ids.iter().filter(|&&id| !self.is_control(id)).flat_map(|&id| self.bytes(id)).collect();
        let skip = usize::from(self.space_prefix && bytes.starts_with(b" "));
        String::from_utf8_lossy(&bytes[skip..]).into_owned()
    }

    /// What one token stands for, a control token too. It may be part of a character.
    pub fn bytes(&self, id: u32) -> Vec<u8> {
        let text = self.vocab.text(id);
        match (self.vocab.kind(id), self.bpe.byte_level) {
            (Kind::Unused, _) => Vec::new(),
            (Kind::Normal, true) => {
                text.chars().map(bpe::byte_of).collect::<Option<_>>().unwrap_or_else(|| text.into())
            }
            (Kind::Control | Kind::Marker, _) | (Kind::Added, true) => text.into(),
            (Kind::Byte(byte), _) => vec![byte],
            (Kind::Normal | Kind::Added, false) => text.replace(SPACE_MARK, " ").into(),
        }
    }

    /// The token that raw text starts with, if the model wants one.
    pub fn bos(&self) -> Option<u32> {
        self.frame[0].first().copied()
    }

    /// Whether the token ends an answer.
    pub fn is_eos(&self, id: u32) -> bool {
        self.eos.contains(&id)
    }

    /// Whether the token gives a prompt its structure, and is neither read from nor written to users' text.
    pub fn is_control(&self, id: u32) -> bool {
        self.vocab.kind(id) == Kind::Control
    }

    /// One more than the highest id. A model's head may have more rows.
    pub fn vocab_size(&self) -> usize {
        self.vocab.len()
    }

    /// Makes each of these texts that the vocabulary holds one token in trusted text, and no token in any other.
    pub(crate) fn add_markers(&mut self, texts: HashSet<&str>) -> Result<()> {
        let mut added = self.added.tokens();
        let ids = (0..self.vocab.len() as u32).filter(|&id| texts.contains(self.vocab.text(id)));
        for id in ids.collect::<Vec<_>>() {
            let text = self.vocab.text(id).to_owned();
            match self.vocab.kind(id) {
                _ if self.vocab.id(&text).is_some_and(|chosen| chosen != id) => continue,
                Kind::Added => {}
                // A word that merging has learnt, such as `<br>`, is no marker.
                Kind::Normal if self.encode_plain(&text)?.contains(&id) => continue,
                Kind::Normal | Kind::Unused => added.push(AddedToken { id, ..AddedToken::default() }),
                Kind::Byte(_) | Kind::Marker | Kind::Control => continue,
            }
            self.vocab.insert(id, &text, Kind::Marker)?;
        }
        self.added = Added::new(added, &self.vocab)?;
        Ok(())
    }

    /// Ends answers at this control token or marker too, if the vocabulary has it.
    pub(crate) fn add_end_of_turn(&mut self, text: &str) {
        if let Some(id) = self.vocab.id(text).filter(|&id| self.vocab.kind(id).is_guarded() && !self.is_eos(id)) {
            self.vocab.set_kind(id, Kind::Control);
            self.eos.push(id);
        }
    }

    /// The token that is written `text`, of any kind.
    pub(crate) fn id(&self, text: &str) -> Option<u32> {
        self.vocab.id(text)
    }

    pub(crate) fn added(&self) -> &Added {
        &self.added
    }

    pub(crate) fn has_space_prefix(&self) -> bool {
        self.space_prefix
    }

    /// `is_trusted` says whether the control token or marker spelled at a range of `text` counts as one.
    pub(crate) fn encode(&self, text: &str, is_trusted: impl Fn(std::ops::Range<usize>) -> bool) -> Result<Vec<u32>> {
        ensure!(text.len() <= MAX_TEXT_BYTES, "the text is over {} MiB; shorten it", MAX_TEXT_BYTES >> 20);
        let (mut ids, mut scratch) = (Vec::new(), Scratch::default());
        self.added.cut(text, is_trusted, |segment| match segment {
            Segment::Token(id) => {
                ids.push(id);
                Ok(())
            }
            Segment::Text { text, is_first } => split::words(&self.stages, text, is_first, &mut |word| {
                self.bpe.encode(&self.vocab, word, &mut scratch, &mut ids)
            }),
        })?;
        Ok(ids)
    }
}
