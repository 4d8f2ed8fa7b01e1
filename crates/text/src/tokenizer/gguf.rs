//! Reading the tokenizer embedded in a GGUF file, which names its pre-tokenizer instead of describing it.

use lowbeam_error::ensure;
use lowbeam_format::{GgufVocabulary, TextAssets};

use super::{
    Components, METASPACE, PostProcessor, WordModel,
    added_tokens::AddedToken,
    bpe::{Bpe, Ranking},
    gguf_encoders,
    merges::Merges,
    named_pre_tokenizers::NamedPreTokenizer,
    pre_tokenizer::{PrependScheme, SplitBehavior, Stage},
    vocab::{TokenKind, Vocab},
};
use crate::{Error, Result, excerpt};

// The values of `tokenizer.ggml.token_type`, which are llama.cpp's `llama_token_type`.
const TYPE_UNDEFINED: i32 = 0;
pub(super) const TYPE_NORMAL: i32 = 1;
const TYPE_UNKNOWN: i32 = 2;
pub(super) const TYPE_CONTROL: i32 = 3;
pub(super) const TYPE_USER_DEFINED: i32 = 4;
pub(super) const TYPE_UNUSED: i32 = 5;
pub(super) const TYPE_BYTE: i32 = 6;

/// The pre-tokenizer that a byte-level vocabulary names.
pub(super) fn named_pre_tokenizer(source: &GgufVocabulary) -> Result<NamedPreTokenizer> {
    let Some(name) = &source.pre else {
        return Err(Error::new("the GGUF does not name its pre-tokenizer; convert the model again"));
    };
    NamedPreTokenizer::find(name).ok_or_else(|| unsupported("pre-tokenizer", name))
}

pub(super) fn read(source: &GgufVocabulary, assets: &TextAssets) -> Result<Components> {
    let mut components = match source.model.as_str() {
        "gpt2" => read_byte_level(source, assets),
        "llama" | "gemma4" => read_sentencepiece(source, assets),
        "bert" => return gguf_encoders::read_word_piece(source),
        "t5" => return gguf_encoders::read_unigram(source, assets),
        other => Err(unsupported("tokenizer", other)),
    }?;
    components.post_processor.suffix.extend(source.suffix_id);
    Ok(components)
}

fn read_byte_level(source: &GgufVocabulary, assets: &TextAssets) -> Result<Components> {
    let pre_tokenizer = named_pre_tokenizer(source)?;
    let (vocab, added_tokens) = read_tokens(source, assets)?;
    let add_bos = assets.add_bos.unwrap_or(pre_tokenizer.add_bos);
    let post_processor = post_processor(add_bos, assets, &vocab)?;
    let has_space_prefix = source.add_space_prefix.unwrap_or(false);

    let mut stages = Vec::new();
    if pre_tokenizer.nfc {
        stages.push(Stage::Nfc);
    }
    if has_space_prefix {
        stages.push(Stage::AddPrefixSpace { space: ' ', scheme: PrependScheme::Always });
    }
    for pattern in pre_tokenizer.patterns {
        stages.push(Stage::split_regex(pattern, SplitBehavior::Isolated)?);
    }

    let bpe = Bpe {
        ranking: rank_by_merges(source, &vocab)?,
        byte_level: true,
        ignore_merges: pre_tokenizer.ignore_merges,
        byte_fallback: Vec::new(),
        unk_id: None,
        fuse_unk: false,
    };
    Ok(Components { vocab, added_tokens, stages, model: WordModel::Bpe(bpe), post_processor, has_space_prefix })
}

fn read_sentencepiece(source: &GgufVocabulary, assets: &TextAssets) -> Result<Components> {
    let (mut vocab, added_tokens) = read_tokens(source, assets)?;
    let is_gemma4 = has_merged_pieces(source);
    // Early conversions of Gemma 4 say that it takes no BOS, without which it writes nonsense.
    let add_bos = is_gemma4 || assets.add_bos.unwrap_or(true);
    let post_processor = post_processor(add_bos, assets, &vocab)?;
    let has_space_prefix = source.add_space_prefix.unwrap_or(!is_gemma4);

    let mut stages = Vec::new();
    if has_space_prefix {
        stages.push(Stage::Prepend(METASPACE.into()));
    }
    stages.push(Stage::spaces_to_metaspace());

    let vocab_size = vocab.len();
    let bpe = Bpe {
        ranking: if is_gemma4 { rank_by_merges(source, &vocab)? } else { rank_by_scores(source, &vocab)? },
        byte_level: false,
        ignore_merges: false,
        byte_fallback: vocab.enable_byte_fallback(),
        unk_id: source.unknown_id.or(vocab.id("<unk>")).filter(|&id| (id as usize) < vocab_size),
        fuse_unk: true,
    };
    Ok(Components { vocab, added_tokens, stages, model: WordModel::Bpe(bpe), post_processor, has_space_prefix })
}

/// Gemma 4 has SentencePiece's tokens, but a list of merges ranks them. Its scores mean nothing. Ollama names
/// it as the pre-tokenizer.
pub(super) fn has_merged_pieces(source: &GgufVocabulary) -> bool {
    source.model == "gemma4" || source.pre.as_deref() == Some("gemma4")
}

fn rank_by_merges(source: &GgufVocabulary, vocab: &Vocab) -> Result<Ranking> {
    ensure!(!source.merges.is_empty(), "the GGUF's tokenizer has no merges; convert the model again");
    let mut merges = Merges::default();
    for line in &source.merges {
        merges.push_line(vocab, line)?;
    }
    Ok(Ranking::Merges(merges))
}

fn rank_by_scores(source: &GgufVocabulary, vocab: &Vocab) -> Result<Ranking> {
    let score_count = source.scores.len();
    let vocab_size = vocab.len();
    ensure!(
        score_count == vocab_size,
        "the GGUF's tokenizer has {score_count} scores for {vocab_size} tokens; convert it again"
    );
    Ok(Ranking::Scores(source.scores.clone()))
}

fn post_processor(add_bos: bool, assets: &TextAssets, vocab: &Vocab) -> Result<PostProcessor> {
    if !add_bos {
        return Ok(PostProcessor::default());
    }
    let Some(bos_id) = assets.bos_id.or(vocab.id("<s>")) else {
        return Err(Error::new("the GGUF wants a BOS token but names none; convert the model again"));
    };
    Ok(PostProcessor { prefix: vec![bos_id], ..PostProcessor::default() })
}

/// The vocabulary, and those of its tokens that are added tokens.
pub(super) fn read_tokens(source: &GgufVocabulary, assets: &TextAssets) -> Result<(Vocab, Vec<AddedToken>)> {
    let token_count = source.tokens.len();
    let type_count = source.token_types.len();
    ensure!(token_count > 0, "the GGUF's tokenizer has no tokens; convert the model again");
    ensure!(
        type_count == 0 || type_count == token_count,
        "the GGUF's tokenizer has {type_count} types for {token_count} tokens; convert it again"
    );
    let mut vocab = Vocab::default();
    let mut added_tokens = Vec::new();
    for (id, text) in (0..).zip(&source.tokens) {
        let is_bos_or_eos = assets.bos_id == Some(id) || assets.eos_ids.contains(&id);
        let kind = match source.token_types.get(id as usize).copied().unwrap_or(TYPE_NORMAL) {
            // Converters have left a chat's `<|im_end|>` as a normal token. An EOS such as a line break stays normal.
            TYPE_NORMAL if is_bos_or_eos && text.starts_with('<') && text.ends_with('>') => TokenKind::Control,
            // Byte tokens get their kind when byte fallback is enabled.
            TYPE_NORMAL | TYPE_BYTE => TokenKind::Normal,
            TYPE_UNKNOWN | TYPE_CONTROL => TokenKind::Control,
            TYPE_USER_DEFINED => TokenKind::Added,
            TYPE_UNDEFINED | TYPE_UNUSED => TokenKind::Unused,
            other => return Err(Error::new(format!("the GGUF's token {id} has the unknown type {other}"))),
        };
        vocab.insert(id, text, kind)?;
        if matches!(kind, TokenKind::Added | TokenKind::Control) {
            let rstrip = source.rstrip_ids.binary_search(&id).is_ok();
            added_tokens.push(AddedToken { rstrip, ..AddedToken::new(id) });
        }
    }
    Ok((vocab, added_tokens))
}

fn unsupported(component: &str, name: &str) -> Error {
    Error::new(format!(
        "the GGUF's {component} {:?} is not supported; run the model from its safetensors, whose tokenizer.json \
         describes it",
        excerpt(name)
    ))
}
