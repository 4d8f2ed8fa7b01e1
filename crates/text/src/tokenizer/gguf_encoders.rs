//! The tokenizers of encoders in GGUF files: `bert` for WordPiece, and `t5` for XLM-R's Unigram.

use lowbeam_error::ensure;
use lowbeam_format::{GgufVocabulary, TextAssets};

use super::{
    Components, METASPACE, PairFrame, PostProcessor, WordModel,
    added_tokens::AddedToken,
    charsmap::CharsMap,
    gguf::read_tokens,
    pre_tokenizer::Stage,
    unigram::{Unigram, xlm_roberta_stages},
    vocab::{TokenKind, Vocab},
    word_piece::{BertNormalizer, CONTINUATION, WordPiece, split_into_words},
};
use crate::{Error, Result};

/// Old files do not mark these as control tokens.
const BERT_CONTROL_TOKENS: [&str; 5] = ["[CLS]", "[SEP]", "[UNK]", "[PAD]", "[MASK]"];

pub(super) fn read_word_piece(source: &GgufVocabulary) -> Result<Components> {
    // The converter has put a metaspace before each token that begins a word, and taken the mark off the others.
    let mut vocab = Vocab::default();
    let mut added_tokens = Vec::new();
    let mut has_capitals = false;
    for (id, stored) in (0..).zip(&source.tokens) {
        let word_start = stored.strip_prefix(METASPACE);
        let text = word_start.unwrap_or(stored);
        if BERT_CONTROL_TOKENS.contains(&text) {
            vocab.insert(id, text, TokenKind::Control)?;
            added_tokens.push(AddedToken::new(id));
            continue;
        }
        has_capitals |= text.starts_with(|first: char| first.is_ascii_uppercase());
        let prefix = if word_start.is_some() { "" } else { CONTINUATION };
        vocab.insert(id, &format!("{prefix}{text}"), TokenKind::Normal)?;
    }

    let lowercases = source.lowercase.unwrap_or(!has_capitals);
    let strips_accents = source.strip_accents.unwrap_or(lowercases);
    let normalizer = BertNormalizer { cleans: true, splits_ideographs: true, strips_accents, lowercases };
    let stages = vec![Stage::BertNormalize(normalizer), split_into_words()?];
    let model = WordModel::WordPiece(WordPiece { unk_id: required_id(&vocab, "[UNK]")? });
    let separator = required_id(&vocab, "[SEP]")?;
    let post_processor = PostProcessor {
        prefix: vec![required_id(&vocab, "[CLS]")?],
        suffix: vec![separator],
        pair: Some(PairFrame { separator: vec![separator], has_second_type: true }),
    };
    Ok(Components { vocab, added_tokens, stages, model, post_processor, has_space_prefix: true })
}

pub(super) fn read_unigram(source: &GgufVocabulary, assets: &TextAssets) -> Result<Components> {
    let (vocab, added_tokens) = read_tokens(source, assets)?;
    ensure!(source.scores.len() == vocab.len(), "the GGUF's tokenizer lacks its scores; convert the model again");
    ensure!(source.add_space_prefix != Some(false), "the GGUF's Unigram tokenizer adds no space, unlike XLM-R's");
    let scores = source.scores.iter().copied().map(f64::from).collect();
    let model = WordModel::Unigram(Unigram::new(&vocab, scores, source.unknown_id.or(vocab.id("<unk>")))?);
    let charsmap = (!source.charsmap.is_empty()).then(|| CharsMap::new(&source.charsmap)).transpose()?;
    let end = required_id(&vocab, "</s>")?;
    let post_processor = PostProcessor {
        prefix: vec![required_id(&vocab, "<s>")?],
        suffix: vec![end],
        pair: Some(PairFrame { separator: vec![end, end], has_second_type: false }),
    };
    let stages = xlm_roberta_stages(charsmap)?;
    Ok(Components { vocab, added_tokens, stages, model, post_processor, has_space_prefix: true })
}

fn required_id(vocab: &Vocab, text: &str) -> Result<u32> {
    let lacking = || format!("the GGUF's tokenizer lacks the token {text}; run the model from its safetensors");
    vocab.id(text).ok_or_else(|| Error::new(lacking()))
}
