//! The tokenizer embedded in a GGUF file, which names its pre-tokenizer instead of describing it.

use lowbeam_format::{GgufVocabulary, TextAssets};

use super::{
    Parts, SPACE_MARK,
    added::AddedToken,
    bpe::{Bpe, Merges, Rule},
    split::{GPT2_WORDS, Keep, Stage},
    vocab::{Kind, Vocab},
};
use crate::{Error, Result, brief};

const REMEDY: &str = "run the model from its safetensors, whose tokenizer.json describes it";

const LLAMA3_WORDS: &str = concat!(
    r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}{1,3}",
    r"| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+"
);
const QWEN2_WORDS: &str = concat!(
    r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}",
    r"| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+"
);
const QWEN35_WORDS: &str = concat!(
    r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?[\p{L}\p{M}]+|\p{N}",
    r"| ?[^\s\p{L}\p{M}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+"
);
const TEKKEN_WORDS: &str = concat!(
    r"[^\r\n\p{L}\p{N}]?[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]*[\p{Ll}\p{Lm}\p{Lo}\p{M}]+",
    r"|[^\r\n\p{L}\p{N}]?[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]+[\p{Ll}\p{Lm}\p{Lo}\p{M}]*",
    r"|\p{N}| ?[^\s\p{L}\p{N}]+[\r\n/]*|\s*[\r\n]+|\s+(?!\S)|\s+"
);

/// What a value of `tokenizer.ggml.pre` stands for.
#[derive(Default)]
pub(super) struct Pre {
    pub patterns: &'static [&'static str],
    pub nfc: bool,
    whole_words: bool,
    /// Where the file does not say.
    add_bos: bool,
}

pub(super) fn pre_tokenizer(name: Option<&str>) -> Result<Pre> {
    let plain = Pre::default();
    Ok(match name {
        Some("gpt-2" | "phi-2") => Pre { patterns: &[GPT2_WORDS], ..plain },
        Some("mpt" | "olmo") => Pre { patterns: &[GPT2_WORDS], nfc: true, ..plain },
        Some("smollm" | "starcoder" | "refact" | "command-r") => Pre { patterns: &[r"\p{N}", GPT2_WORDS], ..plain },
        Some("llama-bpe" | "llama3" | "llama-v3") => {
            Pre { patterns: &[LLAMA3_WORDS], whole_words: true, add_bos: true, ..plain }
        }
        Some("dbrx" | "smaug-bpe") => Pre { patterns: &[LLAMA3_WORDS], ..plain },
        Some("qwen2" | "deepseek-r1-qwen") => Pre { patterns: &[QWEN2_WORDS], nfc: true, ..plain },
        Some("qwen35") => Pre { patterns: &[QWEN35_WORDS], nfc: true, ..plain },
        Some("tekken" | "pixtral") => Pre { patterns: &[TEKKEN_WORDS], whole_words: true, add_bos: true, ..plain },
        Some("deepseek-coder") => {
            Pre { patterns: &[r"[\r\n]", r"\s?\p{L}+", r"\s?\p{P}+", "[一-龥ࠀ-一가-퟿]+", r"\p{N}"], ..plain }
        }
        Some(name) => {
            return Err(Error::new(format!("the GGUF's pre-tokenizer {:?} is not supported; {REMEDY}", brief(name))));
        }
        None => return Err(Error::new("the GGUF does not name its pre-tokenizer; convert the model again")),
    })
}

pub(super) fn read(source: &GgufVocabulary, assets: &TextAssets) -> Result<Parts> {
    let pre = match source.model.as_str() {
        "gpt2" => Some(pre_tokenizer(source.pre.as_deref())?),
        "llama" => None,
        other => return Err(Error::new(format!("the GGUF's tokenizer {:?} is not supported; {REMEDY}", brief(other)))),
    };
    let (mut vocab, added) = tokens(source, assets)?;
    let space_prefix = source.add_space_prefix.unwrap_or(pre.is_none());
    let add_bos = assets.add_bos.unwrap_or(pre.as_ref().is_none_or(|pre| pre.add_bos));
    let bos = assets.bos_id.or(vocab.id("<s>"));
    ensure!(!add_bos || bos.is_some(), "the GGUF wants a BOS token but names none; convert the model again");
    let frame = [bos.filter(|_| add_bos).into_iter().collect(), Vec::new()];

    let mut stages = Vec::new();
    let bpe = if let Some(pre) = pre {
        stages.extend(pre.nfc.then_some(Stage::Nfc));
        stages.extend(space_prefix.then_some(Stage::Lead { with: ' ', first_only: false }));
        for pattern in pre.patterns {
            stages.push(Stage::regex(pattern, Keep::Apart)?);
        }
        ensure!(!source.merges.is_empty(), "the GGUF's tokenizer has no merges; convert the model again");
        let mut merges = Merges::default();
        source.merges.iter().try_for_each(|line| merges.push_line(&vocab, line))?;
        let (rule, whole_words) = (Rule::Listed(merges), pre.whole_words);
        Bpe { rule, byte_level: true, whole_words, byte_ids: Vec::new(), unknown: None, fuse_unknown: false }
    } else {
        stages.extend(space_prefix.then(|| Stage::Prepend(SPACE_MARK.into())));
        stages.push(Stage::mark_spaces());
        let (scores, count) = (source.scores.len(), vocab.len());
        ensure!(scores == count, "the GGUF's tokenizer has {scores} scores for {count} tokens; convert it again");
        let unknown = source.unknown_id.or(vocab.id("<unk>")).filter(|&id| (id as usize) < count);
        let (rule, byte_ids) = (Rule::Scored(source.scores.clone()), vocab.mark_bytes());
        Bpe { rule, byte_level: false, whole_words: false, byte_ids, unknown, fuse_unknown: true }
    };
    Ok(Parts { vocab, added, stages, bpe, frame, space_prefix })
}

fn tokens(source: &GgufVocabulary, assets: &TextAssets) -> Result<(Vocab, Vec<AddedToken>)> {
    let (types, count) = (source.token_types.len(), source.tokens.len());
    ensure!(count > 0, "the GGUF's tokenizer has no tokens; convert the model again");
    ensure!(
        types == 0 || types == count,
        "the GGUF's tokenizer has {types} types for {count} tokens; convert it again"
    );
    let (mut vocab, mut added) = (Vocab::default(), Vec::new());
    for (id, text) in (0..).zip(&source.tokens) {
        let is_named = assets.bos_id == Some(id) || assets.eos_ids.contains(&id);
        let kind = match source.token_types.get(id as usize) {
            // Converters have left a chat's `<|im_end|>` as a normal token; an end such as a line break stays one.
            None | Some(1) if is_named && text.starts_with('<') && text.ends_with('>') => Kind::Control,
            None | Some(1 | 6) => Kind::Normal,
            Some(2 | 3) => Kind::Control,
            Some(4) => Kind::Added,
            Some(0 | 5) => Kind::Unused,
            Some(other) => return Err(Error::new(format!("the GGUF's token {id} has the unknown type {other}"))),
        };
        vocab.insert(id, text, kind)?;
        if matches!(kind, Kind::Added | Kind::Control) {
            added.push(AddedToken { id, ..AddedToken::default() });
        }
    }
    Ok((vocab, added))
}
