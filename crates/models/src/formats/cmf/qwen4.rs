//! Respells the header that cortiq writes for Qwen4 as the `config.json` that it was made from.

use super::{FULL_ATTENTION, LINEAR_ATTENTION};
use crate::Result;
use crate::config::Config;
use serde_json::{Value, json};

/// The section of `arch` with Qwen4's own keys, which is named after the family.
const SECTION: &str = "qwen4_exp";

/// The keys of `arch` that a config spells alike.
const SHARED_KEYS: &[&str] = &[
    "hidden_size",
    "num_attention_heads",
    "head_dim",
    "vocab_size",
    "rms_norm_eps",
    "rope_theta",
    "partial_rotary_factor",
    "tie_word_embeddings",
    "max_position_embeddings",
    "linear_conv_kernel_dim",
    "linear_num_key_heads",
    "linear_num_value_heads",
    "linear_key_head_dim",
    "linear_value_head_dim",
];

const MOE_KEYS: &[&str] =
    &["num_experts", "moe_intermediate_size", "norm_topk_prob", "shared_expert_intermediate_size"];

const OWN_KEYS: &[&str] = &[
    "hc_count",
    "hc_lowrank",
    "indexer_n_heads",
    "indexer_kv_heads",
    "indexer_head_dim",
    "indexer_budget",
    "indexer_compress_ratio",
    "ple_layer_ids",
    "ple_embed_dim",
    "ple_conv_kernel_size",
    "ngram_size",
    "heads_per_ngram",
    "ngram_vocab_size_base",
    "make_ngram_vocab_size_divisible_by",
    "split_ngram_parts",
    "seed",
];

/// Keys of `arch` that the others repeat, or that are read for every family.
const REDUNDANT_KEYS: &[&str] = &["arch_name", "norm_style", "intermediate_size", "linear_core", "mtp"];

/// `None` for any other header.
pub fn hf_config(header: &Config) -> Result<Option<Value>> {
    let arch = header.required("arch", header.section("arch")?)?;
    let Some(own) = arch.section(SECTION)? else { return Ok(None) };
    let moe = arch.required("moe", arch.section("moe")?)?;
    let layer_types = arch.entries("layer_types", |kind| match kind.as_str()? {
        FULL_ATTENTION => Some("full_attention"),
        LINEAR_ATTENTION => Some("linear_attention"),
        _ => None,
    })?;
    let mut config = json!({
        "model_type": SECTION,
        "num_hidden_layers": arch.get("num_layers"),
        "num_key_value_heads": arch.get("num_kv_heads"),
        "layer_types": layer_types,
        "num_experts_per_tok": moe.get("top_k"),
        // No key records the gate, and cortiq takes this one.
        "output_gate_type": "sigmoid",
        "eos_token_id": ngram_separator(header)?,
    });
    if arch.section("yarn")?.is_some() {
        config["rope_parameters"] = json!(arch.get("yarn"));
        config["rope_parameters"]["rope_type"] = json!("yarn");
    }
    for (section, keys, redundant_keys) in
        [(&own, OWN_KEYS, &[][..]), (&moe, MOE_KEYS, &[]), (&arch, SHARED_KEYS, REDUNDANT_KEYS)]
    {
        for &key in keys {
            config[key] = json!(section.get(key));
        }
        section.refuse_unknown(redundant_keys)?;
    }
    Ok(Some(config))
}

/// The header does not keep the config's EOS token, at which n-grams start anew. cortiq takes the first of these that
/// there is.
fn ngram_separator(header: &Config) -> Result<Value> {
    let tokens = header.section("tokenizer_config")?.unwrap_or_default();
    let last_eos = tokens.get("eos_token_ids").and_then(|ids| ids.as_array()?.last());
    let separator = tokens.get("pad_token_id").or(tokens.get("bos_token_id")).or(last_eos);
    header.required("tokenizer_config.pad_token_id", separator.cloned())
}
