//! An encoder in a Hugging Face folder, read as sentence-transformers reads it.

use super::{Dense, Encoder, HeadActivation, Headless, PairFormat, Pooling, one_sided_window};
use crate::builder::Direction;
use crate::config::{Config, shown};
use crate::families::{self, encoders};
use crate::family::Family;
use crate::limits::{MAX_CONTEXT, MAX_VOCABULARY};
use crate::load::hf::read_architecture;
use crate::model::Model;
use crate::weights::{Stored, Weights};
use crate::{Error, Result};
use lowbeam_error::ensure;
use lowbeam_format::{Checkpoint, Module, Pipeline};
use serde_json::{Value, json};

const BIDIRECTIONAL: &str = "use_bidirectional_attention";
/// The decoders that are encoders when sentence-transformers' files come with them.
const DECODER_TYPES: [&str; 2] = ["qwen3", "gemma3_text"];

/// The family, if the checkpoint is an encoder.
pub(super) fn family(checkpoint: &Checkpoint) -> Option<&'static Family> {
    let model_type = checkpoint.config["model_type"].as_str()?;
    if checkpoint.pipeline.is_some() && DECODER_TYPES.contains(&model_type) {
        return families::of_model_type(model_type).ok();
    }
    encoders::ALL.iter().find(|family| family.name == model_type)
}

pub(super) fn build(family: &'static Family, checkpoint: &Checkpoint, stored: &mut Stored) -> Result<(Model, Encoder)> {
    if let Some(refusal) = checkpoint.refusals.values().next() {
        return Err(Error::new(refusal));
    }
    let mut config = Config::new(&checkpoint.config)?;
    let mut direction = Direction::Bidirectional;
    if DECODER_TYPES.contains(&config.text("model_type")?) {
        direction = read_decoder_direction(&mut config)?;
        // The bare decoder of a model of embeddings has no `model.` before its names.
        for name in ["embed_tokens.", "layers.", "norm."] {
            stored.rename(name, &format!("model.{name}"))?;
        }
    } else {
        stored.rename("bert.", "")?;
        stored.rename("roberta.", "")?;
        stored.respell(family.hf_layout.synonyms)?;
    }

    let encoder = read_encoder(checkpoint, &config, stored)?;
    stored.ignore(|name| name.ends_with(".position_ids") || name.starts_with("pooler."));
    stored.skip("the LM head", |name| name.starts_with("cls.") || name.starts_with("lm_head."));
    let architecture = read_architecture(family, &config)?;
    Ok((Headless { architecture, direction }.build(family, Weights::new(stored, family.hf_layout))?, encoder))
}

fn read_decoder_direction(config: &mut Config) -> Result<Direction> {
    config.expect("is_causal", true)?;
    if !config.flag(BIDIRECTIONAL)? {
        return Ok(Direction::Causal);
    }
    config.expect("model_type", "gemma3_text")?;
    config.set("sliding_window", one_sided_window(config.size("sliding_window", MAX_CONTEXT)?));
    Ok(Direction::Bidirectional)
}

fn read_encoder(checkpoint: &Checkpoint, config: &Config, stored: &mut Stored) -> Result<Encoder> {
    let no_pipeline = Pipeline::default();
    let pipeline = checkpoint.pipeline.as_ref().unwrap_or(&no_pipeline);
    let settings = config_or_empty(&pipeline.config)?;
    let (transformer, later_modules) = match pipeline.modules.split_first() {
        Some((first, rest)) if first.class == "Transformer" => (config_or_empty(&first.config)?, rest),
        Some((first, _)) => return Err(unsupported_module(first)),
        None => (Config::default(), &[][..]),
    };
    transformer.refuse(&["query_length", "document_length", "query_expansion"])?;
    settings.refuse(&["truncate_dim"])?;

    // A tokenizer with no limit has a huge float here.
    let tokenizer_limit = checkpoint.text.tokenizer_config["model_max_length"].as_u64().filter(|&limit| limit > 0);
    let tokenizer_limit = tokenizer_limit.map_or(MAX_CONTEXT, |limit| limit.min(MAX_CONTEXT as u64) as usize);
    let mut encoder = Encoder {
        lowercases: transformer.flag("do_lower_case")?,
        max_tokens: transformer.optional_size("max_seq_length", MAX_CONTEXT)?.unwrap_or(tokenizer_limit),
        default_prompt: settings.optional_text("default_prompt_name")?.map(String::from),
        ..Encoder::default()
    };
    let prompts = settings.section("prompts")?.unwrap_or_default();
    for name in prompts.keys() {
        encoder.prompts.insert(name.into(), prompts.optional_text(name)?.unwrap_or_default().into());
    }

    let classes = config.entries("architectures", Value::as_str)?.unwrap_or_default();
    match later_modules {
        [] if classes.iter().any(|class| class.ends_with("ForSequenceClassification")) => {
            read_classifier(score_activation(config, &settings)?, stored, &mut encoder)?;
        }
        [] => {
            return Err(Error::new(
                "the model has no modules.json with a pooling, so nothing says how it makes an embedding: use a model \
                 of sentence-transformers, with all of its files",
            ));
        }
        [module] if module.class == "LogitScore" => {
            encoder.pair_format = Some(template_format(&transformer)?);
            read_logit_score(module, score_activation(config, &settings)?, checkpoint, &mut encoder)?;
            return Ok(encoder);
        }
        [pooling, others @ ..] => read_embedding_modules(pooling, others, stored, &mut encoder)?,
    }
    if transformer.get("modality_config").is_some_and(|modalities| !modalities["message"].is_null()) {
        return Err(transformer.unsupported("modality_config", "message"));
    }
    transformer.expect("processing_kwargs", json!({}))?;
    Ok(encoder)
}

fn read_embedding_modules(
    pooling: &Module,
    others: &[Module],
    stored: &mut Stored,
    encoder: &mut Encoder,
) -> Result<()> {
    ensure!(pooling.class == "Pooling", unsupported_module(pooling));
    encoder.pooling = read_pooling(&required_config(pooling)?)?;
    for module in others {
        match module.class.as_str() {
            "Dense" if !encoder.normalizes => {
                let config = required_config(module)?;
                config.refuse(&["use_residual"])?;
                config.expect("module_input_name", "sentence_embedding")?;
                config.expect("module_output_name", "sentence_embedding")?;
                let activation = activation(&config, "activation_function")?.unwrap_or(HeadActivation::Tanh);
                encoder.head.push(Dense::take(stored, &format!("{}/linear", module.folder), activation)?);
            }
            "Normalize" => encoder.normalizes = true,
            _ => return Err(unsupported_module(module)),
        }
    }
    Ok(())
}

/// Newer files name the mode, and older ones have a flag for each.
fn read_pooling(config: &Config) -> Result<Pooling> {
    config.expect("include_prompt", true)?;
    let mut modes = Vec::from_iter(config.optional_text("pooling_mode")?);
    for key in config.keys() {
        if let Some(mode) = key.strip_prefix("pooling_mode_")
            && config.flag(key)?
        {
            modes.push(mode);
        }
    }
    match modes[..] {
        ["cls" | "cls_token"] => Ok(Pooling::First),
        [] | ["mean" | "mean_tokens"] => Ok(Pooling::Mean),
        ["lasttoken"] => Ok(Pooling::Last),
        _ => Err(config.unsupported("pooling_mode", modes.join(" and "))),
    }
}

/// A cross-encoder's head is two layers on its first token. BERT and XLM-R name them differently.
fn read_classifier(activation: HeadActivation, stored: &mut Stored, encoder: &mut Encoder) -> Result<()> {
    let [first, second] = if Dense::is_stored(stored, "classifier.dense") {
        ["classifier.dense", "classifier.out_proj"]
    } else {
        ["pooler.dense", "classifier"]
    };
    encoder.head = vec![Dense::take(stored, first, HeadActivation::Tanh)?, Dense::take(stored, second, activation)?];
    encoder.pooling = Pooling::First;
    encoder.pair_format = Some(PairFormat::Separated);
    Ok(())
}

/// The score is by how much the logit of yes exceeds that of no, so the head is two rows of the LM head.
fn read_logit_score(
    module: &Module,
    activation: HeadActivation,
    checkpoint: &Checkpoint,
    encoder: &mut Encoder,
) -> Result<()> {
    let config = required_config(module)?;
    let token = |key| config.required(key, config.get(key)).and_then(|_| config.count(key, MAX_VOCABULARY));
    let is_tied = checkpoint.config["tie_word_embeddings"] == true;
    let embedding = checkpoint.tensors.get("model.embed_tokens.weight").filter(|_| is_tied);
    let lm_head = checkpoint.tensors.get("lm_head.weight").or(embedding);
    let lm_head = lm_head.ok_or_else(|| Error::new("the reranker has no LM head: download it again"))?;
    let weight = lm_head.matrix()?.select_rows([token("true_token_id")?, token("false_token_id")?])?;
    encoder.head =
        vec![Dense { weight, bias: None, activation: HeadActivation::Identity }, Dense::difference(activation)?];
    encoder.pooling = Pooling::Last;
    Ok(())
}

fn template_format(transformer: &Config) -> Result<PairFormat> {
    let modalities = transformer.section("modality_config")?.unwrap_or_default();
    modalities.required("message", modalities.section("message")?)?.expect("format", "flat")?;
    let processing = transformer.section("processing_kwargs")?.unwrap_or_default();
    let template = processing.section("chat_template")?.unwrap_or_default();
    let add_generation_prompt = template.flag("add_generation_prompt")?;
    processing.refuse_unknown(&[])?;
    template.refuse_unknown(&[])?;
    Ok(PairFormat::Template { add_generation_prompt })
}

/// Three versions of sentence-transformers keep it in three places.
fn score_activation(config: &Config, settings: &Config) -> Result<HeadActivation> {
    let section = config.section("sentence_transformers")?.unwrap_or_default();
    let named = activation(settings, "activation_fn")?
        .or(activation(&section, "activation_fn")?)
        .or(activation(config, "sbert_ce_default_activation_function")?);
    Ok(named.unwrap_or(HeadActivation::Sigmoid))
}

/// Reads the path of one of PyTorch's classes.
fn activation(config: &Config, key: &str) -> Result<Option<HeadActivation>> {
    let Some(path) = config.optional_text(key)? else { return Ok(None) };
    match path.rsplit('.').next() {
        Some("Identity") => Ok(Some(HeadActivation::Identity)),
        Some("Tanh") => Ok(Some(HeadActivation::Tanh)),
        Some("Sigmoid") => Ok(Some(HeadActivation::Sigmoid)),
        _ => Err(config.unsupported(key, path)),
    }
}

fn config_or_empty(json: &Value) -> Result<Config> {
    if json.is_null() { Ok(Config::default()) } else { Config::new(json) }
}

fn required_config(module: &Module) -> Result<Config> {
    let folder = shown(&module.folder);
    ensure!(!module.config.is_null(), "the model lacks {folder}/config.json: download all of its files");
    Config::new(&module.config)
}

fn unsupported_module(module: &Module) -> Error {
    let class = shown(&module.class);
    Error::new(format!("modules.json has the module {class} where lowbeam does not support it: choose another model"))
}
