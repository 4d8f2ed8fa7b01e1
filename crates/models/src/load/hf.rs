//! Identifies a Hugging Face checkpoint.

use super::{AUDIO_TOWER, Description, Identified, MTP_TABLES, VISION_TOWER};
use crate::config::Config;
use crate::family::{Architecture, Family};
use crate::limits::MAX_LAYERS;
use crate::weights::{Source, Stored};
use crate::{Error, Result, families};
use lowbeam_codec::Codec;
use lowbeam_error::ensure;
use lowbeam_format::Checkpoint;
use serde_json::{Value, json};

/// No family runs a model that attends to later text. The value `vision` is only about the tokens of an image.
const BIDIRECTIONAL: &str = "use_bidirectional_attention";

/// These change what a model computes, so they are refused unless its family reads them.
const FEATURE_KEYS: &[&str] = &["attn_logit_softcapping", "per_layer_config", "no_rope_layers", "rope_interleaved"];

/// The endings of the classes that generate text.
const TEXT_TASKS: &[&str] = &["ForCausalLM", "ForConditionalGeneration", "LMHeadModel"];

const VISION_PREFIXES: &[&str] = &[
    "visual.",
    "vision_tower.",
    "vision_adapter.",
    "vision_projection.",
    "multi_modal_projector.",
    "embed_vision.",
    "vision_embedder.",
    "vision_model.",
    "connector.",
];
const AUDIO_PREFIXES: &[&str] = &["audio_tower.", "embed_audio."];

/// The multimodal models whose `text_config` names a family of its own.
const WRAPPERS: &[Wrapper] = &[
    Wrapper { model_type: "mistral3", class: "Mistral3", ties_by_default: true },
    Wrapper { model_type: "idefics3", class: "Idefics3", ties_by_default: false },
    Wrapper { model_type: "smolvlm", class: "SmolVLM", ties_by_default: false },
];

struct Wrapper {
    model_type: &'static str,
    /// How the names of its classes begin.
    class: &'static str,
    /// Whether its embeddings are tied if its config does not say.
    ties_by_default: bool,
}

/// The prefixes that the classes around a decoder give its tensors, each with the plain decoder's own.
const WRAPPER_PREFIXES: &[(&str, &str)] = &[
    ("model.language_model.", "model."),
    ("model.text_model.", "model."),
    ("language_model.", ""),
    ("transformer.", ""),
];

/// How Qwen names the tensors of an MTP head, each with the canonical prefix. They are renamed in this order.
const MTP_PREFIXES: &[(&str, &str)] = &[
    ("mtp.", "model.mtp."),
    ("model.mtp.pre_fc_norm_embedding.", "model.mtp.enorm."),
    ("model.mtp.pre_fc_norm_hidden.", "model.mtp.hnorm."),
    ("model.mtp.fc.", "model.mtp.eh_proj."),
];

/// The tensors that GLM keeps in the first layer of its MTP head, each with its canonical name in the head.
const TRAILING_MTP_PARTS: &[(&str, &str)] =
    &[("enorm.", "enorm."), ("hnorm.", "hnorm."), ("eh_proj.", "eh_proj."), ("shared_head.norm.", "norm.")];

pub(super) fn identify(checkpoint: &Checkpoint, config: &Config, stored: &mut Stored) -> Result<Identified> {
    let (family, text_config) = family_and_text_config(config)?;
    refuse_unreadable_matrices(checkpoint)?;
    skip_towers(stored);
    stored.skip("the attention masks", |name| name.ends_with(".attn.bias") || name.ends_with(".attn.masked_bias"));
    stored.skip("the cached rotary frequencies", |name| name.ends_with(".rotary_emb.inv_freq"));
    unwrap_names(stored)?;
    for (from, to) in MTP_PREFIXES {
        stored.rename(from, to)?;
    }
    let mut layout = family.hf_layout;
    stored.respell(layout.synonyms)?;
    if has_mlx_convolution(stored) {
        layout.zero_centered_norms = has_zero_centered_stream_norms(checkpoint)?;
    }
    rename_trailing_mtp_layers(&text_config, stored)?;
    let mtp_prefixes = vec!["model.mtp.".into()];
    Ok(Identified { family, layout, description: Description::HuggingFace(text_config), mtp_prefixes })
}

/// GLM numbers the layers of its MTP head on from the model's, and keeps the head's other tensors among theirs.
fn rename_trailing_mtp_layers(config: &Config, stored: &mut Stored) -> Result<()> {
    // Nemotron-H, whose head is named as Qwen's, need not count its layers.
    let Some(model_layers) = config.optional_size("num_hidden_layers", MAX_LAYERS)? else { return Ok(()) };
    for index in 0..config.count("num_nextn_predict_layers", MAX_LAYERS)? {
        let layer = model_layers + index;
        stored.rename(&format!("model.layers.{layer}."), &format!("model.mtp.layers.{index}."))?;
    }
    for (from, to) in TRAILING_MTP_PARTS {
        stored.rename(&format!("model.mtp.layers.0.{from}"), &format!("model.mtp.{to}"))?;
    }
    let is_table = |name: &str| name.contains(".embed_tokens.") || name.contains(".shared_head.head.");
    stored.skip(MTP_TABLES, |name| name.starts_with("model.mtp.layers.") && is_table(name));
    Ok(())
}

/// The model runs without its towers and its MTP head, so those may be quantised in any way.
fn refuse_unreadable_matrices(checkpoint: &Checkpoint) -> Result<()> {
    let is_needed =
        |name: &str| !is_for_images(name) && !is_in_tower(name, AUDIO_PREFIXES) && !name.starts_with(MTP_PREFIXES[0].0);
    match checkpoint.refusals.iter().find(|(name, _)| is_needed(name)) {
        Some((_, refusal)) => Err(Error::new(refusal)),
        None => Ok(()),
    }
}

/// Earlier versions of AutoGPTQ gave every quantised projection a bias, of zeros where the model has none. This leaves
/// out those that the model has not taken.
pub(super) fn ignore_zero_biases(checkpoint: &Checkpoint, stored: &mut Stored) {
    stored.ignore_tensors(|bias| {
        let weights =
            bias.name().strip_suffix(".bias").and_then(|stem| checkpoint.tensors.get(&format!("{stem}.weight")));
        weights.is_some_and(|weights| matches!(weights.codec(), Codec::Int(_)))
            && bias.to_f32().is_ok_and(|values| values.iter().all(|&value| value == 0.0))
    });
}

/// Finds a config's family and the config of its text model, which a multimodal model wraps.
pub fn family_and_text_config(outer: &Config) -> Result<(&'static Family, Config)> {
    let model_type = outer.text("model_type")?;
    let wrapper = WRAPPERS.iter().find(|wrapper| wrapper.model_type == model_type);
    let family = match wrapper {
        Some(_) => {
            let text = outer.required("text_config", outer.section("text_config")?)?;
            families::of_model_type(text.text("model_type")?)?
        }
        None => families::of_model_type(model_type)?,
    };
    let class_start = wrapper.map_or(family.class, |wrapper| wrapper.class);
    for class in outer.get("architectures").and_then(Value::as_array).into_iter().flatten() {
        let name = class.as_str().unwrap_or_default();
        if !TEXT_TASKS.iter().any(|task| name.eq_ignore_ascii_case(&format!("{class_start}{task}"))) {
            return Err(outer.unsupported("architectures", class));
        }
    }

    let mut text = match outer.section("text_config")? {
        Some(text) => {
            outer.refuse(FEATURE_KEYS)?;
            text
        }
        None => outer.clone(),
    };
    for config in [outer, &text] {
        config.refuse(&["add_cross_attention"])?;
        if config.get(BIDIRECTIONAL).is_some_and(|value| value != "vision") {
            config.refuse(&[BIDIRECTIONAL])?;
        }
        config.expect("is_causal", true)?;
    }
    if let Some(inner_type) = text.optional_text("model_type")?
        && families::of_model_type(inner_type)?.name != family.name
    {
        return Err(text.unsupported("model_type", inner_type));
    }
    if outer.optional_flag("tie_word_embeddings")?.unwrap_or(wrapper.is_some_and(|wrapper| wrapper.ties_by_default)) {
        text.set("tie_word_embeddings", true);
    }
    if model_type == "smolvlm" {
        // The 2.2B leaves out this default of Llama's.
        text = text.with_defaults(json!({"num_attention_heads": 32}));
    }
    Ok((family, text))
}

pub fn read_architecture(family: &Family, text_config: &Config) -> Result<Box<dyn Architecture>> {
    let architecture = (family.from_hf)(text_config)?;
    text_config.refuse_unless_read(FEATURE_KEYS)?;
    Ok(architecture)
}

/// Leaves out the tensors that are for images and sound.
pub fn skip_towers(stored: &mut Stored) {
    stored.skip(VISION_TOWER, is_for_images);
    stored.skip(AUDIO_TOWER, |name| is_in_tower(name, AUDIO_PREFIXES));
}

pub fn is_for_images(name: &str) -> bool {
    is_in_tower(name, VISION_PREFIXES)
}

fn is_in_tower(name: &str, prefixes: &[&str]) -> bool {
    let name = name.strip_prefix("model.").unwrap_or(name);
    prefixes.iter().any(|prefix| name.starts_with(prefix))
}

/// Gives the tensors the names that they have in a plain decoder.
pub fn unwrap_names(stored: &mut Stored) -> Result<()> {
    for (from, to) in WRAPPER_PREFIXES {
        stored.rename(from, to)?;
    }
    Ok(())
}

/// MLX keeps a model's config as it is, but rewrites some tensors. Where it moves a convolution's taps to the middle
/// dimension, it also adds the 1 to the norm weights of Qwen3.5 and Qwen3-Next.
fn has_mlx_convolution(stored: &Stored) -> bool {
    let convolution = stored.names().find(|name| name.ends_with(".linear_attn.conv1d.weight"));
    matches!(convolution.and_then(|name| stored.shape(name)), Some(&[_, taps, 1]) if taps > 1)
}

/// MLX's files of Qwen4 have the same names and shapes whether or not their converter has added the 1 to the norm
/// weights, so only the values can tell. Trained ones are near 0 on average. A model with one stream has had it added.
fn has_zero_centered_stream_norms(checkpoint: &Checkpoint) -> Result<bool> {
    const MAX_DISTANCE: f64 = 0.35;
    let mut weights = Vec::new();
    for (name, tensor) in &checkpoint.tensors {
        if name.ends_with(".attn_hyper_connection.hc_norm.weight") {
            weights.extend(tensor.to_f32()?);
        }
    }
    if weights.is_empty() {
        return Ok(false);
    }
    let mean = weights.iter().copied().map(f64::from).sum::<f64>() / weights.len() as f64;
    ensure!(
        mean.abs() < MAX_DISTANCE || (mean - 1.0).abs() < MAX_DISTANCE,
        "the norm weights of this MLX file have a mean of {mean:.2}, which does not tell whether 1 has been added to \
         them: use the original, or a GGUF"
    );
    Ok(mean < 0.5)
}
