//! Ollama's dialect of GGUF, translated to llama.cpp's.
//!
//! Ollama's converter spells some architectures, keys and tensors otherwise, and leaves out values that its own engine
//! had built in. No key names the dialect, so each difference is known by its own sign.

mod keys;

pub use keys::translate_keys;

use super::MTP_HEAD;
use crate::Result;
use crate::config::Config;
use crate::weights::Stored;
use lowbeam_error::ensure;

/// The name that llama.cpp has for an architecture.
pub fn usual_architecture(architecture: &str) -> &str {
    match architecture {
        "glm4moelite" => "deepseek2",
        "gptoss" => "gpt-oss",
        "nemotron_h_omni" => "nemotron_h_moe",
        "qwen25vl" => "qwen2vl",
        same => same,
    }
}

/// Parts of Ollama's names for an architecture's tensors, each with llama.cpp's.
fn tensor_synonyms(architecture: &str) -> &'static [(&'static str, &'static str)] {
    match architecture {
        "gemma4" => &[(".ffn_gate_inp.per_expert_scale", ".ffn_down_exps.scale")],
        "gptoss" => &[
            (".attn_out.", ".attn_output."),
            (".attn_sinks", ".attn_sinks.weight"),
            (".ffn_norm.", ".post_attention_norm."),
        ],
        "laguna" => &[(".attn_g.", ".attn_gate.")],
        "nemotron_h_moe" | "nemotron_h_omni" => {
            &[(".ffn_latent_in.", ".ffn_latent_down."), (".ffn_latent_out.", ".ffn_latent_up.")]
        }
        _ => &[],
    }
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
    let architecture = metadata.text("general.architecture")?;
    if matches!(architecture, "lfm2" | "lfm2moe") {
        stored.rename("output_norm.", "token_embd_norm.")?;
    }
    stored.respell(tensor_synonyms(architecture))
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
