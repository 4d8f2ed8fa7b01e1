//! Ollama's spelling of the keys under an architecture's name.
//!
//! They are translated by those keys alone, because a CMF file that is converted from such a file keeps no others.

use crate::Result;
use crate::config::Config;
use crate::limits::{MAX_CONTEXT, MAX_LAYERS};
use serde_json::{Value, json};

/// Ollama's name for a key, and llama.cpp's.
const RENAMED_KEYS: [(&str, &str); 9] = [
    ("rope.swa.freq_base", "rope.freq_base_swa"),
    ("rope.swa.dimension_count", "rope.dimension_count_swa"),
    ("rope.global.freq_base", "rope.freq_base"),
    ("rope.local.freq_base", "rope.freq_base_swa"),
    ("rope.scaling.extrapolation_factor", "rope.scaling.yarn_ext_factor"),
    ("rope.scaling.beta_fast", "rope.scaling.yarn_beta_fast"),
    ("rope.scaling.beta_slow", "rope.scaling.yarn_beta_slow"),
    ("rope.scaling.mscale_all_dim", "rope.scaling.yarn_log_multiplier"),
    ("rope.scaling_beta", "attention.temperature_scale"),
];

/// The keys that bear only on images. M-RoPE gives text the same position on each of its axes, which is plain RoPE.
const IMAGE_KEYS: [&str; 8] = [
    "image_token_id",
    "image_token_index",
    "spatial_merge_size",
    "vision_start_token_id",
    "vision_end_token_id",
    "mrope_sections",
    "rope.mrope_section",
    "rope.mrope_interleaved",
];

const RMS_EPSILON: &str = "attention.layer_norm_rms_epsilon";

/// Rewrites the keys under an architecture's name. Those of a file from llama.cpp's converter keep their meaning.
pub fn translate_keys(architecture: &str, mut config: Config) -> Result<Config> {
    for key in IMAGE_KEYS {
        config.remove(key);
    }
    remove_unset_scaling(&mut config);
    match architecture {
        "gemma3" => complete_gemma3(&mut config)?,
        "glm4moelite" => correct_glm4_moe_lite(&mut config),
        "gptoss" => config = config.with_defaults(json!({"rope.scaling.type": "yarn"})),
        "laguna" => respell_laguna(&mut config)?,
        "llama" => correct_llama(&mut config),
        "mistral3" => complete_ministral3(&mut config)?,
        "qwen3next" => respell_delta_net_layers(&mut config, false)?,
        "qwen35" | "qwen35moe" => respell_delta_net_layers(&mut config, true)?,
        _ => {}
    }
    for (ollama_key, usual_key) in RENAMED_KEYS {
        rename(&mut config, ollama_key, usual_key);
    }
    Ok(config)
}

/// The converter writes 0 or an empty text for a setting of RoPE's scaling that the config does not have.
fn remove_unset_scaling(config: &mut Config) {
    const PREFIX: &str = "rope.scaling.";
    let scaling = config.under(PREFIX);
    for key in scaling.keys().filter(|key| scaling.get(key).is_some_and(|value| value == 0.0 || value == "")) {
        config.remove(&format!("{PREFIX}{key}"));
    }
}

fn rename(config: &mut Config, ollama_key: &str, usual_key: &str) {
    if let Some(value) = config.remove(ollama_key) {
        *config = config.with_defaults(json!({usual_key: value}));
    }
}

/// Adds the epsilon and the RoPE scaling that Ollama's files leave out, and removes a soft cap that they made up.
fn complete_gemma3(config: &mut Config) -> Result<()> {
    const LAYERS_OF_1B: usize = 26;
    /// The 4B, 12B and 27B scale their global layers' RoPE linearly by 8, and have a context of 131,072.
    const LAYERS_OF_SCALED_MODELS: [usize; 3] = [34, 48, 62];
    const CONTEXT_OF_SCALED_MODELS: usize = 131_072;
    const SOFTCAP: &str = "final_logit_softcapping";

    let has_key = |prefix: &str| config.keys().any(|key| key.starts_with(prefix));
    let is_multimodal = has_key("vision.") || has_key("mm.");
    let is_from_early_converter = has_key("rope.global.");
    let states_scaling = has_key("rope.scaling.");
    let is_from_ollama = is_multimodal || has_key("rope.local.") || !has_key(RMS_EPSILON);
    if !is_from_ollama {
        return Ok(());
    }
    let layers = config.size("block_count", MAX_LAYERS)?;
    let context = config.size("context_length", MAX_CONTEXT)?;

    *config = config.with_defaults(json!({RMS_EPSILON: 1e-6}));
    let is_scaled = is_multimodal || LAYERS_OF_SCALED_MODELS.contains(&layers) || context >= CONTEXT_OF_SCALED_MODELS;
    if is_scaled && !states_scaling {
        config.set("rope.scaling.type", "linear");
        config.set("rope.scaling.factor", 8);
    }
    // The early converter wrote Gemma 2's cap for a checkpoint that has none.
    if (is_from_early_converter || layers == LAYERS_OF_1B) && config.factor(SOFTCAP)? == Some(30.0) {
        config.remove(SOFTCAP);
    }
    Ok(())
}

fn correct_llama(config: &mut Config) {
    // The converter takes RoPE's width to be an equal share of the hidden size, whatever the size of a head.
    if let Some(head_dim) = config.remove("attention.head_dim") {
        config.set("rope.dimension_count", head_dim);
    }
    // Some configs have their epsilon under LayerNorm's key, which the converter keeps.
    rename(config, "attention.layer_norm_epsilon", RMS_EPSILON);
}

/// These two keys hold the sizes of the KV cache, where llama.cpp has those of a head. The usual keys have the latter.
fn correct_glm4_moe_lite(config: &mut Config) {
    config.remove("attention.key_length_mla");
    config.remove("attention.value_length_mla");
}

/// The first files of Ministral 3 have the scaling of the queries, and of YaRN only the original context.
fn complete_ministral3(config: &mut Config) -> Result<()> {
    config.expect("rope.scaling.mscale", 1)?;
    if config.get("rope.scaling_beta").is_some() && config.get("rope.scaling.type").is_none() {
        let context = config.size("context_length", MAX_CONTEXT)?;
        let original_context = config.size("rope.scaling.original_context_length", MAX_CONTEXT)?;
        *config = config.with_defaults(json!({
            "rope.scaling.type": "yarn", "rope.scaling.factor": context as f64 / original_context as f64,
            "rope.scaling.mscale_all_dim": 1,
        }));
    }
    Ok(())
}

fn respell_laguna(config: &mut Config) -> Result<()> {
    /// Other keys or the tensors say the same as these.
    const REDUNDANT_KEYS: [&str; 7] = [
        "attention.layer_types",
        "attention.gating_type",
        "attention.qk_norm",
        "dense_layers",
        "decoder_sparse_step",
        "rope.partial_rotary_factor",
        "rope.swa.partial_rotary_factor",
    ];
    if config.get("rope.swa.freq_base").is_none() {
        return Ok(());
    }
    for key in REDUNDANT_KEYS {
        config.remove(key);
    }
    // With a factor of 1, no type of scaling has any effect.
    config.expect("rope.swa.scaling.factor", 1)?;
    config.remove("rope.swa.scaling.type");
    // This is the config's `attention_factor`, which replaces YaRN's magnitude and does not multiply it.
    match config.optional_text("rope.scaling.type")? {
        Some("yarn") => rename(config, "rope.scaling.attn_factor", "rope.scaling.yarn_attn_factor"),
        Some("default") => config.set("rope.scaling.type", "none"),
        _ => {}
    }
    Ok(())
}

/// Ollama lists each layer's KV heads, and marks a delta net by 0. `are_heads_reordered` is how llama.cpp stores the
/// family's value heads.
fn respell_delta_net_layers(config: &mut Config, are_heads_reordered: bool) -> Result<()> {
    const KV_HEADS: &str = "attention.head_count_kv";
    config.expect("ssm.v_head_reordered", are_heads_reordered)?;
    if !config.get(KV_HEADS).is_some_and(Value::is_array) {
        return Ok(());
    }
    let blocks = config.size("block_count", MAX_LAYERS)?;
    let heads_by_layer = config.list(KV_HEADS, blocks, Value::as_u64)?.unwrap_or_default();
    let kv_heads = heads_by_layer.iter().copied().max().unwrap_or(0);
    if heads_by_layer.iter().any(|&heads| heads != 0 && heads != kv_heads) {
        return Err(config.unsupported(KV_HEADS, json!(heads_by_layer)));
    }
    config.set(KV_HEADS, kv_heads);
    if heads_by_layer.contains(&0) {
        let is_recurrent: Vec<bool> = heads_by_layer.iter().map(|&heads| heads == 0).collect();
        config.set("attention.recurrent_layers", is_recurrent);
    }
    Ok(())
}
