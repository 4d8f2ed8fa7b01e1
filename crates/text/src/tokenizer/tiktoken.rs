//! Reading a tiktoken file. It has only the ordinary tokens: the added ones are in `tokenizer_config.json`, and the
//! pre-tokenizer is in the model's Python code, so it goes by the model's type.

use base64::{Engine, engine::general_purpose::STANDARD};
use lowbeam_error::ensure;
use lowbeam_format::TextAssets;

use super::{
    Components, PostProcessor, WordModel,
    bpe::{Bpe, Ranking},
    byte_level::byte_to_char,
    json::read_added_tokens,
    named_pre_tokenizers::NamedPreTokenizer,
    pre_tokenizer::{SplitBehavior, Stage},
    vocab::{TokenKind, Vocab},
};
use crate::{Error, Result, excerpt};

pub(super) fn pre_tokenizer(assets: &TextAssets) -> Result<NamedPreTokenizer> {
    let model_type = assets.model_type.as_deref().unwrap_or_default();
    NamedPreTokenizer::find("qwen35").filter(|_| model_type.starts_with("qwen4")).ok_or_else(|| {
        Error::new(format!(
            "lowbeam does not know how {:?} splits text for its tiktoken vocabulary; use a copy with a tokenizer.json",
            excerpt(model_type)
        ))
    })
}

/// A token's id is its rank, and the lowest rank is merged first.
pub(super) fn scores(vocab: &Vocab) -> Vec<f32> {
    (0..vocab.len()).map(|rank| -(rank as f32)).collect()
}

pub(super) fn read(text: &str, assets: &TextAssets) -> Result<Components> {
    let pre_tokenizer = pre_tokenizer(assets)?;
    let mut stages = Vec::from_iter(pre_tokenizer.nfc.then_some(Stage::Nfc));
    for pattern in pre_tokenizer.patterns {
        stages.push(Stage::split_regex(pattern, SplitBehavior::Isolated)?);
    }

    let mut vocab = Vocab::default();
    for (number, line) in (1..).zip(text.lines()).filter(|(_, line)| !line.trim().is_empty()) {
        let (token, rank) =
            read_line(line).ok_or_else(|| damaged(&format!("line {number} is not a token and its rank")))?;
        let is_new = vocab.kind(rank) == TokenKind::Unused && vocab.id(&token).is_none();
        ensure!(is_new, damaged(&format!("line {number} repeats a token or a rank")));
        vocab.insert(rank, &token, TokenKind::Normal)?;
    }
    let has_every_byte = (0..=u8::MAX).all(|byte| vocab.id(&byte_to_char(byte).to_string()).is_some());
    ensure!(has_every_byte, damaged("some bytes have no token"));

    let added_tokens = read_added_tokens(Vec::new(), assets, &mut vocab)?;
    ensure!(
        !added_tokens.is_empty(),
        "tokenizer_config.json lacks added_tokens_decoder, which a tiktoken vocabulary needs; download the model again"
    );
    let prefix = Vec::from_iter(assets.bos_id.filter(|_| assets.add_bos == Some(true)));
    let bpe = Bpe {
        ranking: Ranking::Scores(scores(&vocab)),
        byte_level: true,
        ignore_merges: true,
        byte_fallback: Vec::new(),
        unk_id: None,
        fuse_unk: false,
    };
    let post_processor = PostProcessor { prefix, ..PostProcessor::default() };
    Ok(Components { vocab, added_tokens, stages, model: WordModel::Bpe(bpe), post_processor, has_space_prefix: false })
}

/// The token in the alphabet of byte-level BPE, and its rank.
fn read_line(line: &str) -> Option<(String, u32)> {
    let (token, rank) = line.trim().split_once(' ')?;
    Some((STANDARD.decode(token).ok()?.into_iter().map(byte_to_char).collect(), rank.parse().ok()?))
}

fn damaged(problem: &str) -> Error {
    Error::new(format!("the tiktoken vocabulary is damaged: {problem}; download the model again"))
}
