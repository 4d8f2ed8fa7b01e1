//! Tokenizers that give the ids of Hugging Face's `tokenizers`: BPE, WordPiece and Unigram.
//!
//! Encoding has four steps:
//!
//! 1. `added_tokens` cuts the added tokens out of the text.
//! 2. `pre_tokenizer` normalises the text between them, and splits it into words.
//! 3. `bpe`, `word_piece` or `unigram` turns each word into tokens of the `vocab`.
//! 4. For a raw prompt, the [`PostProcessor`] adds tokens such as BOS.
//!
//! `json`, `gguf` and `tiktoken` each read their file's description of those steps into [`Components`]. `infill`
//! makes the prompts of fill-in-the-middle, and `framing` the inputs of encoders.

mod added_tokens;
mod bpe;
mod byte_level;
mod charsmap;
mod export;
mod export_gguf;
mod framing;
mod gguf;
mod gguf_encoders;
mod infill;
mod json;
mod merges;
mod named_pre_tokenizers;
mod pre_tokenizer;
mod tiktoken;
mod unigram;
mod vocab;
mod word_piece;

use std::{collections::HashSet, ops::Range, sync::OnceLock};

use llguidance::ParserFactory;
use lowbeam_error::ensure;
use lowbeam_format::{TextAssets, Vocabulary};

use crate::{Error, Result};
use added_tokens::{AddedToken, AddedTokens, Segment};
use bpe::{Bpe, Scratch};
pub use export::portable;
pub use export_gguf::for_gguf;
pub use framing::EncoderInput;
use infill::FimTokens;
pub use infill::Infill;
use pre_tokenizer::Stage;
use unigram::Unigram;
use vocab::{TokenKind, Vocab};
use word_piece::WordPiece;

/// The longest text that is encoded: several times the longest context of any model.
const MAX_TEXT_BYTES: usize = 16 << 20;
/// The character by which SentencePiece spells a space.
const METASPACE: char = '▁';

/// The ids that go around a raw prompt, such as BOS.
#[derive(Default)]
struct PostProcessor {
    prefix: Vec<u32>,
    suffix: Vec<u32>,
    pair: Option<PairFrame>,
}

/// How a pair of texts is joined, between the prefix and the suffix.
struct PairFrame {
    separator: Vec<u32>,
    /// Whether the second text and the suffix have the token type 1.
    has_second_type: bool,
}

/// How a word becomes tokens.
enum WordModel {
    Bpe(Bpe),
    WordPiece(WordPiece),
    Unigram(Unigram),
}

/// What a tokenizer's file describes.
struct Components {
    vocab: Vocab,
    added_tokens: Vec<AddedToken>,
    stages: Vec<Stage>,
    model: WordModel,
    post_processor: PostProcessor,
    has_space_prefix: bool,
}

/// Turns text into a model's token ids, and back.
pub struct Tokenizer {
    vocab: Vocab,
    added_tokens: AddedTokens,
    /// The normalizer's steps, and then the pre-tokenizer's.
    stages: Vec<Stage>,
    model: WordModel,
    post_processor: PostProcessor,
    /// Whether encoding puts a space before the text, which decoding takes off.
    has_space_prefix: bool,
    /// Every token that ends an answer.
    eos_ids: Vec<u32>,
    /// `None` if the model cannot fill in the middle.
    fim: Option<FimTokens>,
    /// The markers that an answer may hold, as the chat template tells. A grammar takes their tokens for text.
    pub(crate) answer_markers: Vec<&'static str>,
    /// The vocabulary as llguidance's trie, for constrained decoding. It is built when the first grammar needs it.
    pub(crate) parser_factory: OnceLock<Result<ParserFactory, String>>,
}

impl Tokenizer {
    /// The tokenizer borrows nothing from `assets`, which may be dropped to free the vocabulary's source.
    pub fn new(assets: &TextAssets) -> Result<Self> {
        let components = match &assets.vocabulary {
            Some(Vocabulary::Json(text)) => json::read(text, assets),
            Some(Vocabulary::Gguf(vocabulary)) => gguf::read(vocabulary, assets),
            Some(Vocabulary::Tiktoken(text)) => tiktoken::read(text, assets),
            None => Err(Error::new(
                "the model has no tokenizer, so it cannot read or write text; use a copy that has one (in a folder, \
                 tokenizer.json)",
            )),
        };
        let Components { mut vocab, added_tokens, stages, model, post_processor, has_space_prefix } = components?;

        let mut eos_ids = assets.eos_ids.clone();
        eos_ids.extend(assets.special_tokens.get("eos_token").and_then(|text| vocab.id(text)));
        // Some files forget to mark the token that ends a turn as special.
        for &id in eos_ids.iter().chain(&assets.bos_id) {
            if vocab.kind(id) == TokenKind::Added {
                vocab.set_kind(id, TokenKind::Control);
            }
        }
        let vocab_size = vocab.len();
        for &id in post_processor.prefix.iter().chain(&post_processor.suffix) {
            ensure!((id as usize) < vocab_size, "the tokenizer frames text with id {id}, but has {vocab_size} tokens");
        }
        Ok(Self {
            added_tokens: AddedTokens::new(added_tokens, &vocab)?,
            fim: FimTokens::find(&vocab, assets),
            vocab,
            stages,
            model,
            post_processor,
            has_space_prefix,
            eos_ids,
            answer_markers: Vec::new(),
            parser_factory: OnceLock::new(),
        })
    }

    /// Encodes a raw prompt: control tokens are recognised, and BOS comes first, once, if the model wants it.
    pub fn encode_raw(&self, text: &str) -> Result<Vec<u32>> {
        let mut ids = self.encode(text, |_| true)?;
        let PostProcessor { prefix, suffix, .. } = &self.post_processor;
        if !ids.starts_with(prefix) {
            ids.splice(..0, prefix.iter().copied());
        }
        ids.extend(suffix);
        Ok(ids)
    }

    /// Encodes text as ordinary characters, with no BOS, no control tokens and no markers.
    pub fn encode_plain(&self, text: &str) -> Result<Vec<u32>> {
        self.encode(text, |_| false)
    }

    /// The text of `ids`, without control tokens and ids past the vocabulary. Broken UTF-8 becomes U+FFFD.
    pub fn decode(&self, ids: &[u32]) -> String {
        let bytes: Vec<u8> = ids.iter().filter(|&&id| !self.is_control(id)).flat_map(|&id| self.bytes(id)).collect();
        let text = match bytes.strip_prefix(b" ") {
            Some(rest) if self.has_space_prefix => rest,
            _ => &bytes,
        };
        String::from_utf8_lossy(text).into_owned()
    }

    /// The bytes that one token stands for, even a control token. They may be only a part of a character.
    pub fn bytes(&self, id: u32) -> Vec<u8> {
        let text = self.vocab.text(id);
        match self.vocab.kind(id) {
            TokenKind::Unused => Vec::new(),
            TokenKind::Byte(byte) => vec![byte],
            TokenKind::Control | TokenKind::Marker => text.into(),
            TokenKind::Normal if self.is_byte_level() => byte_level::decode(text).unwrap_or_else(|| text.into()),
            TokenKind::Added if self.is_byte_level() => text.into(),
            TokenKind::Normal | TokenKind::Added if matches!(self.model, WordModel::WordPiece(_)) => {
                text.strip_prefix(word_piece::CONTINUATION).map_or_else(|| format!(" {text}").into(), Vec::from)
            }
            TokenKind::Normal | TokenKind::Added => text.replace(METASPACE, " ").into(),
        }
    }

    fn is_byte_level(&self) -> bool {
        matches!(&self.model, WordModel::Bpe(bpe) if bpe.byte_level)
    }

    /// The token that a raw prompt starts with, if the model wants one.
    pub fn bos(&self) -> Option<u32> {
        self.post_processor.prefix.first().copied()
    }

    /// Whether the token ends an answer.
    pub fn is_eos(&self, id: u32) -> bool {
        self.eos_ids.contains(&id)
    }

    /// Whether the token is special: it gives a prompt its structure, and is neither read from nor written to users'
    /// text.
    pub fn is_control(&self, id: u32) -> bool {
        self.vocab.kind(id) == TokenKind::Control
    }

    /// One more than the highest id. A model's LM head may have more rows.
    pub fn vocab_size(&self) -> usize {
        self.vocab.len()
    }

    /// Makes a [marker](TokenKind::Marker) of each token whose text is among `texts`.
    pub(crate) fn add_markers(&mut self, texts: HashSet<&str>) -> Result<()> {
        let mut added_tokens = self.added_tokens.to_vec();
        let ids: Vec<u32> = (0..self.vocab.len() as u32).filter(|&id| texts.contains(self.vocab.text(id))).collect();
        for id in ids {
            let text = self.vocab.text(id).to_owned();
            let is_shadowed = self.vocab.id(&text).is_some_and(|preferred| preferred != id);
            if is_shadowed {
                continue;
            }
            match self.vocab.kind(id) {
                TokenKind::Added => {}
                // A word that the merges produce, such as `<br>`, is ordinary text.
                TokenKind::Normal if self.encode_plain(&text)?.contains(&id) => continue,
                TokenKind::Normal | TokenKind::Unused => added_tokens.push(AddedToken::new(id)),
                TokenKind::Byte(_) | TokenKind::Marker | TokenKind::Control => continue,
            }
            // Changing the kind would not be enough, since an unused token cannot yet be found by its text.
            self.vocab.insert(id, &text, TokenKind::Marker)?;
        }
        self.added_tokens = AddedTokens::new(added_tokens, &self.vocab)?;
        Ok(())
    }

    /// Keeps users' text from spelling a token, such as an image's, which some files do not mark as special.
    pub fn protect(&mut self, token: &str) -> Result<()> {
        if self.vocab.id(token).is_some_and(|id| self.vocab.kind(id).is_protected()) {
            return Ok(());
        }
        self.add_markers(HashSet::from([token]))
    }

    /// Ends answers at this control token or marker too, if the vocabulary has it.
    pub fn add_end_of_turn(&mut self, text: &str) {
        if let Some(id) = self.vocab.id(text)
            && self.vocab.kind(id).is_protected()
            && !self.is_eos(id)
        {
            self.vocab.set_kind(id, TokenKind::Control);
            self.eos_ids.push(id);
        }
    }

    /// Lets answers go on after this token, whatever the model's files say.
    pub(crate) fn remove_end_of_turn(&mut self, text: &str) {
        self.eos_ids.retain(|&id| self.vocab.text(id) != text);
    }

    /// Whether the text is that of a token which ends an answer.
    pub fn is_eos_text(&self, text: &str) -> bool {
        self.vocab.id(text).is_some_and(|id| self.is_eos(id))
    }

    /// The token that is written `text`, of any kind.
    pub fn id(&self, text: &str) -> Option<u32> {
        self.vocab.id(text)
    }

    /// The texts of the control tokens and markers, sorted.
    pub(crate) fn protected_texts(&self) -> &[Box<str>] {
        self.added_tokens.protected_texts()
    }

    pub(crate) fn has_space_prefix(&self) -> bool {
        self.has_space_prefix
    }

    /// Encodes without the post-processor. A control token or marker that `text` spells becomes that token only if
    /// `is_trusted` holds for its range of bytes.
    pub(crate) fn encode(&self, text: &str, is_trusted: impl Fn(Range<usize>) -> bool) -> Result<Vec<u32>> {
        self.encode_without(text, &[], is_trusted)
    }

    /// Like [`encode`](Self::encode), but the added tokens with the `excluded` ids stay text.
    fn encode_without(
        &self,
        text: &str,
        excluded: &[u32],
        is_trusted: impl Fn(Range<usize>) -> bool,
    ) -> Result<Vec<u32>> {
        ensure!(text.len() <= MAX_TEXT_BYTES, "the text is over {} MiB; shorten it", MAX_TEXT_BYTES >> 20);
        let mut ids = Vec::new();
        let mut scratch = Scratch::default();
        self.added_tokens.split(text, excluded, is_trusted, |segment| match segment {
            Segment::Token(id) => {
                ids.push(id);
                Ok(())
            }
            Segment::Text { text, starts_input } => {
                let mut encode_word = |word: &str| match &self.model {
                    WordModel::Bpe(bpe) => bpe.encode(&self.vocab, word, &mut scratch, &mut ids),
                    WordModel::WordPiece(word_piece) => word_piece.encode(&self.vocab, word, &mut ids),
                    WordModel::Unigram(unigram) => unigram.encode(&self.vocab, word, &mut ids),
                };
                pre_tokenizer::for_each_word(&self.stages, text, starts_input, &mut encode_word)
            }
        })?;
        Ok(ids)
    }
}
