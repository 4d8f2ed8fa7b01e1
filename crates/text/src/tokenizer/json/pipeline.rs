//! The components of `tokenizer.json` around its model: the normalizer, pre-tokenizer, post-processor and decoder.

use lowbeam_error::ensure;
use serde::Deserialize;
use serde_json::Value as Json;

use super::{damaged, encoders, unsupported};
use crate::{
    Result,
    tokenizer::{
        METASPACE, PairFrame, PostProcessor,
        pre_tokenizer::{GPT2_PATTERN, Pattern, PrependScheme, SplitBehavior, Stage},
        vocab::MAX_TOKEN_BYTES,
        word_piece,
    },
};

/// The most steps of one component. Real tokenizers have at most seven.
const MAX_STEPS: usize = 32;

/// All that happens to text between the added tokens and the merges.
#[derive(Default)]
pub(super) struct PreTokenizer {
    pub stages: Vec<Stage>,
    /// Whether the last step is `ByteLevel`, so that the merges work on bytes.
    pub byte_level: bool,
}

/// `config` is `tokenizer_config.json`.
pub(super) fn read_pre_tokenizer(normalizer: &Json, pre_tokenizer: &Json, config: &Json) -> Result<PreTokenizer> {
    let mut result = PreTokenizer::default();
    for step in flatten_steps(normalizer, "normalizers")? {
        result.stages.push(match step_type(step) {
            "Precompiled" => Stage::CharsMap(encoders::charsmap(step)?),
            _ => normalizer_stage(step).ok_or_else(|| unsupported("normalizer", step))?,
        });
    }
    for step in flatten_steps(pre_tokenizer, "pretokenizers")? {
        result.push_step(step)?;
    }
    // For this class transformers takes the handling of spaces from the configuration, whatever the file says.
    let is_llama = matches!(config["tokenizer_class"].as_str(), Some("LlamaTokenizer" | "LlamaTokenizerFast"));
    if is_llama && !result.byte_level {
        let scheme = if config["legacy"] == true { PrependScheme::Always } else { PrependScheme::First };
        result.stages = vec![Stage::spaces_to_metaspace()];
        if config["add_prefix_space"] != false {
            result.stages.push(Stage::AddPrefixSpace { space: METASPACE, scheme });
        }
    }
    Ok(result)
}

/// `None` if the step is not supported.
fn normalizer_stage(step: &Json) -> Option<Stage> {
    match step_type(step) {
        "NFC" => Some(Stage::Nfc),
        "NFKC" => Some(Stage::Nfkc),
        "BertNormalizer" => Some(Stage::BertNormalize(encoders::bert_normalizer(step))),
        "Replace" => Some(Stage::Replace { from: literal_pattern(step)?, to: short_string(&step["content"])? }),
        "Prepend" => Some(Stage::Prepend(short_string(&step["prepend"])?)),
        _ => None,
    }
}

impl PreTokenizer {
    fn push_step(&mut self, step: &Json) -> Result<()> {
        let kind = step_type(step);
        ensure!(!self.byte_level, unsupported("pre-tokenizer", format!("{kind} after ByteLevel")));
        match kind {
            "ByteLevel" => {
                self.byte_level = true;
                if step["add_prefix_space"] == true {
                    self.stages.push(Stage::AddPrefixSpace { space: ' ', scheme: PrependScheme::Always });
                }
                if step["use_regex"] != false {
                    self.stages.push(Stage::split_regex(GPT2_PATTERN, SplitBehavior::Isolated)?);
                }
            }
            "Digits" => {
                let pattern = if step["individual_digits"] == true { r"\p{N}" } else { r"\p{N}+" };
                self.stages.push(Stage::split_regex(pattern, SplitBehavior::Isolated)?);
            }
            "BertPreTokenizer" => self.stages.push(word_piece::split_into_words()?),
            "WhitespaceSplit" => self.stages.push(Stage::split_at_white_space()?),
            "Split" => self.stages.push(split_stage(step)?),
            "Metaspace" if step["replacement"] == METASPACE.to_string() => {
                self.stages.push(Stage::spaces_to_metaspace());
                if step["prepend_scheme"] != "never" && step["add_prefix_space"] != false {
                    let is_first_only = step["prepend_scheme"] == "first";
                    let scheme = if is_first_only { PrependScheme::First } else { PrependScheme::Always };
                    self.stages.push(Stage::AddPrefixSpace { space: METASPACE, scheme });
                }
                if step["split"] != false {
                    self.stages.push(Stage::Split(Pattern::Literal(METASPACE.into()), SplitBehavior::MergedWithNext));
                }
            }
            _ => return Err(unsupported("pre-tokenizer", step)),
        }
        Ok(())
    }
}

fn split_stage(step: &Json) -> Result<Stage> {
    let is_inverted = step["invert"] == true;
    let behavior = match step["behavior"].as_str() {
        Some("Isolated") => SplitBehavior::Isolated,
        Some("Removed") if is_inverted => SplitBehavior::OnlyMatches,
        Some("Removed") => SplitBehavior::Removed,
        Some("MergedWithPrevious") if !is_inverted => SplitBehavior::MergedWithPrevious,
        Some("MergedWithNext") if !is_inverted => SplitBehavior::MergedWithNext,
        _ => return Err(unsupported("pre-tokenizer", step)),
    };
    if let Some(pattern) = step["pattern"]["Regex"].as_str() {
        return Stage::split_regex(pattern, behavior);
    }
    let literal = literal_pattern(step).ok_or_else(|| unsupported("pre-tokenizer", step))?;
    Ok(Stage::Split(Pattern::Literal(literal), behavior))
}

/// Whether the decoder drops a leading space. lowbeam decodes by undoing the encoding, so this fails for a decoder that
/// does anything else.
pub(super) fn decoder_strips_space(decoder: &Json, byte_level: bool) -> Result<bool> {
    let metaspace = METASPACE.to_string();
    let mut strips_space = false;
    for step in flatten_steps(decoder, "decoders")? {
        match step_type(step) {
            "ByteLevel" if byte_level => {}
            _ if byte_level => return Err(unsupported("decoder", step)),
            "ByteFallback" | "Fuse" => {}
            "Replace" if step["pattern"]["String"] == metaspace && step["content"] == " " => {}
            "Metaspace" if step["replacement"] == metaspace => strips_space = true,
            "Strip" if step["content"] == " " && step["start"] == 1 && step["stop"] == 0 => strips_space = true,
            _ => return Err(unsupported("decoder", step)),
        }
    }
    Ok(strips_space)
}

pub(super) fn read_post_processor(post_processor: &Json) -> Result<PostProcessor> {
    let mut result = PostProcessor::default();
    for step in flatten_steps(post_processor, "processors")? {
        let template = match (step_type(step), step["single"].as_array()) {
            // This one only adjusts offsets.
            ("ByteLevel", _) => continue,
            ("TemplateProcessing", Some(template)) if template.len() <= MAX_STEPS => template,
            _ => return Err(unsupported("post-processor", step)),
        };
        // Each item of the template is a special token, or the place of the text.
        let mut side = &mut result.prefix;
        for item in template {
            match item["SpecialToken"]["id"].as_str() {
                Some(name) => {
                    let ids = Vec::<u32>::deserialize(&step["special_tokens"][name]["ids"]).map_err(damaged)?;
                    side.extend(ids);
                }
                None => side = &mut result.suffix,
            }
        }
        result.pair = read_pair_frame(step);
    }
    Ok(result)
}

/// Reads what lies between the two texts in the template for a pair, if there is one.
fn read_pair_frame(step: &Json) -> Option<PairFrame> {
    let template = step["pair"].as_array().filter(|template| template.len() <= MAX_STEPS)?;
    let place_of = |text: &str| template.iter().position(|item| item["Sequence"]["id"] == text);
    let second = place_of("B")?;
    let mut separator = Vec::new();
    for item in template.get(place_of("A")? + 1..second)? {
        let name = item["SpecialToken"]["id"].as_str()?;
        separator.extend(Vec::<u32>::deserialize(&step["special_tokens"][name]["ids"]).ok()?);
    }
    Some(PairFrame { separator, has_second_type: template[second]["Sequence"]["type_id"] == 1 })
}

/// A component's steps: none for null, those under `list_key` for a `Sequence`, and otherwise the component itself.
pub(super) fn flatten_steps<'a>(component: &'a Json, list_key: &str) -> Result<Vec<&'a Json>> {
    if component.is_null() {
        return Ok(Vec::new());
    }
    let Some(sequence) = component[list_key].as_array() else { return Ok(vec![component]) };
    let mut steps = Vec::new();
    for inner in sequence {
        steps.extend(flatten_steps(inner, list_key)?);
        ensure!(steps.len() <= MAX_STEPS, "tokenizer.json has over {MAX_STEPS} {list_key}");
    }
    Ok(steps)
}

fn step_type(step: &Json) -> &str {
    step["type"].as_str().unwrap_or_default()
}

/// A step's pattern, if that is a short string and not empty.
fn literal_pattern(step: &Json) -> Option<String> {
    short_string(&step["pattern"]["String"]).filter(|literal| !literal.is_empty())
}

/// The value, if it is a string no longer than a token may be.
fn short_string(value: &Json) -> Option<String> {
    value.as_str().filter(|text| text.len() <= MAX_TOKEN_BYTES).map(str::to_owned)
}
