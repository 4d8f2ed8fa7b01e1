//! Ollama's dialect of GGUF, translated to llama.cpp's.
//!
//! Ollama's converter spells some keys and tensors otherwise, and leaves out values that its own engine had built in.
//! No key names the dialect, so each difference is known by its own sign. The keys are translated by the keys under the
//! architecture's name alone, because a CMF file that is converted from such a file keeps no others.

use super::MTP_HEAD;
use crate::Result;
use crate::config::Config;
use crate::limits::{MAX_CONTEXT, MAX_LAYERS};
use crate::weights::Stored;
use lowbeam_error::ensure;
use serde_json::{Value, json};

/// Ollama's name for a key, and llama.cpp's.
const RENAMED_KEYS: [(&str, &str); 5] = [
    ("rope.global.freq_base", "rope.freq_base"),
    ("rope.local.freq_base", "rope.freq_base_swa"),
    ("rope.scaling.extrapolation_factor", "rope.scaling.yarn_ext_factor"),
    ("rope.scaling.beta_fast", "rope.scaling.yarn_beta_fast"),
    ("rope.scaling.beta_slow", "rope.scaling.yarn_beta_slow"),
];

/// The keys that bear only on images. M-RoPE gives text the same position on each of its axes, which is plain RoPE.
const IMAGE_KEYS: [&str; 6] = [
    "image_token_id",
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
    match architecture {
        "gemma3" => complete_gemma3(&mut config)?,
        "llama" => correct_llama(&mut config),
        "qwen35" | "qwen35moe" => respell_qwen35(&mut config)?,
        _ => {}
    }
    for (ollama_key, usual_key) in RENAMED_KEYS {
        if let Some(value) = config.remove(ollama_key) {
            config = config.with_defaults(json!({usual_key: value}));
        }
    }
    Ok(config)
}

/// Gives the tensors llama.cpp's names, skips those that have none, and refuses those that Ollama converts wrongly.
pub fn translate_tensors(metadata: &Config, stored: &mut Stored) -> Result<()> {
    let has_rotated_bias = stored.names().any(|name| name.ends_with(".attn_q.bias"));
    ensure!(
        !(has_rotated_bias && is_llama_from_ollama(metadata)),
        "this Llama seems to be from Ollama's converter, which permutes the rows of Q and K and not their biases: run \
         the safetensors, or convert them with llama.cpp"
    );
    // This is the head as transformers names it. No key tells which of its norm weights have had their 1 added.
    stored.skip(MTP_HEAD, |name| name.starts_with("mtp."));
    let biases: Vec<String> = stored.names().filter(|name| name.ends_with(".ssm_dt")).map(String::from).collect();
    for name in biases {
        stored.rename(&name, &format!("{name}.bias"))?;
    }
    Ok(())
}

/// Refuses a Llama's LoRA adapter that Ollama converted itself, if it adapts Q or K. Where the rows of the second
/// matrix must be permuted for RoPE, that converter shuffles the values of the first.
pub fn check_adapter(metadata: &Config, stored: &Stored) -> Result<()> {
    let adapts_rotated_rows = stored.names().any(|name| name.contains(".attn_q.") || name.contains(".attn_k."));
    ensure!(
        !(adapts_rotated_rows && is_llama_from_ollama(metadata)),
        "Ollama's converter has scrambled its Q and K matrices: use the PEFT folder that it was made from"
    );
    Ok(())
}

/// llama.cpp's converters give every model and adapter a name, and Ollama's give none.
fn is_llama_from_ollama(metadata: &Config) -> bool {
    let has_key = |key| metadata.get(key).is_some();
    has_key("llama.attention.head_count") && has_key("general.file_type") && !has_key("general.name")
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
    if let Some(epsilon) = config.remove("attention.layer_norm_epsilon") {
        *config = config.with_defaults(json!({RMS_EPSILON: epsilon}));
    }
}

/// Ollama lists each layer's KV heads, and marks a delta net by 0.
fn respell_qwen35(config: &mut Config) -> Result<()> {
    const KV_HEADS: &str = "attention.head_count_kv";
    config.expect("ssm.v_head_reordered", true)?;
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
