//! GGUF's metadata and tensor names, as llama.cpp's converter writes them.

use super::{MTP, VISION};
use crate::{
    Result,
    config::Config,
    families::Family,
    limits::*,
    rope::{RopeSpec, Scaling, Yarn},
    spec::{AttentionSpec, MoeSpec, Spec},
    stored::Stored,
    weights::{Layout, Part, Weights},
};
use lowbeam_plan::HeadOrder;
use serde_json::Value;

/// The converter folds `1 +` into gains, exponentiates the decay and reorders a delta net's value heads.
pub const LAYOUT: Layout = Layout {
    name,
    centred_gains: false,
    transposed: false,
    interleaved: false,
    log_decay: false,
    head_order: HeadOrder::Tiled,
};

/// Names that converters have given to the usual order of weights.
const LAYOUTS: [&str; 2] = ["reference", "Meta AI original pth"];

/// The starts of keys that the tensors' shapes repeat, or that do not bear on text.
const HARMLESS: &[&str] = &[
    "vocab_size",
    "feed_forward_length",
    "expert_feed_forward_length",
    "expert_shared_feed_forward_length",
    "rope.dimension_sections",
    "rope.scaling.finetuned",
    "vision.",
    "mm.",
];

pub fn read(metadata: &Value, stored: &mut Stored) -> Result<(&'static Family, Spec)> {
    let metadata = Config::new(metadata)?;
    metadata.expect("general.type", "model")?;
    metadata.expect("general.quantization_version", 2)?;
    // Weights in a rotated basis, under ordinary names.
    metadata.under("prism.").refuse_unread(&[])?;
    let architecture = metadata.text("general.architecture")?;
    let family = Family::of_gguf(architecture)?;
    let config = metadata.under(&format!("{architecture}."));
    config.expect("attention.causal", true)?;
    if let Some(layout) = config.optional_text("tensor_data_layout")?.filter(|layout| !LAYOUTS.contains(layout)) {
        return Err(config.unsupported("tensor_data_layout", layout));
    }
    stored.skip(VISION, |name| name.starts_with("v.") || name.starts_with("mm."));
    let spec = (family.gguf)(&config, stored)?;
    config.refuse_unread(HARMLESS)?;
    Ok((family, spec))
}

/// The keys of every family. Biases are known only by their tensors.
pub fn decoder(config: &Config, stored: &mut Stored, epsilon: &str) -> Result<Spec> {
    let blocks = config.size("block_count", MAX_LAYERS)?;
    let layers = blocks - config.count("nextn_predict_layers", blocks - 1)?;
    let block = |name: &str| name.strip_prefix("blk.")?.split_once('.')?.0.parse().ok();
    stored.skip(MTP, |name| block(name).is_some_and(|block| (layers..blocks).contains(&block)));

    let hidden = config.size("embedding_length", MAX_WIDTH)?;
    let heads = config.size("attention.head_count", MAX_HEADS)?;
    let kv_heads = config.optional_size("attention.head_count_kv", MAX_HEADS)?.unwrap_or(heads);
    let head_dim = config.head_dim("attention.key_length", hidden, heads)?;
    config.expect("attention.value_length", head_dim)?;
    let mut attention = AttentionSpec::new(heads, kv_heads, head_dim, None);
    attention.qkv_bias = stored.any(".attn_q.bias") || stored.any(".attn_qkv.bias");
    attention.out_bias = stored.any(".attn_output.bias");
    let (context, epsilon) = (config.size("context_length", MAX_CONTEXT)?, config.number(epsilon, EPSILON)?);
    let mut spec = Spec { layout: LAYOUT, tied: true, ..Spec::new(layers, hidden, context, epsilon, attention) };
    spec.ffn.bias = stored.any(".ffn_up.bias");
    Ok(spec)
}

/// A decoder with RMS norms and a rope, which turns only a part of each head if it may be `partial`.
pub fn rotary_decoder(config: &Config, stored: &mut Stored, partial: bool) -> Result<Spec> {
    let mut spec = decoder(config, stored, "attention.layer_norm_rms_epsilon")?;
    let head_dim = spec.attention.head_dim;
    if !partial {
        config.expect("rope.dimension_count", head_dim)?;
    }
    let dims = config.optional_size("rope.dimension_count", head_dim)?.unwrap_or(head_dim);
    let mut rope = RopeSpec::new(dims, config.optional_number("rope.freq_base", ROPE_BASE)?.unwrap_or(1e4));
    scale(&mut rope, config, spec.context)?;
    let mut weights = Weights { source: stored, layout: LAYOUT, layer: 0 };
    if weights.has(Part::RopeFactors) {
        rope.divisors = Some(weights.vector(Part::RopeFactors, &[dims / 2])?.to_vec());
    }
    spec.attention.rope = Some(rope);
    Ok(spec)
}

/// The softmax router of the Qwen mixtures. No key says whether its weights are normalised: llama.cpp always does it.
pub fn mixture(config: &Config) -> Result<MoeSpec> {
    const SOFTMAX: u32 = 1;
    config.expect("expert_gating_func", SOFTMAX)?;
    config.expect("expert_weights_norm", true)?;
    let moe = MoeSpec::new(config.size("expert_used_count", MAX_EXPERTS)?, true);
    Ok(MoeSpec { experts: Some(config.size("expert_count", MAX_EXPERTS)?), ..moe })
}

fn scale(rope: &mut RopeSpec, config: &Config, context: usize) -> Result<()> {
    let number = |key: &str| config.optional_number(&format!("rope.scaling.{key}"), FACTOR);
    // A factor of 0 means none.
    let factor = |key| config.get(key).filter(|value| **value != 0.0).map(|_| config.number(key, FACTOR));
    let factor = factor("rope.scaling.factor").or(factor("rope.scale_linear")).transpose()?.unwrap_or(1.0);
    let original = config.optional_size("rope.scaling.original_context_length", MAX_CONTEXT)?.unwrap_or(context);
    rope.magnitude = number("attn_factor")?.unwrap_or(1.0);
    rope.scaling = match config.optional_text("rope.scaling.type")? {
        Some("none") => Scaling::None,
        None | Some("linear") => Scaling::Linear(factor),
        Some("yarn") => {
            config.expect("rope.scaling.yarn_ext_factor", 1)?;
            let (fast, slow) = (number("yarn_beta_fast")?.unwrap_or(32.0), number("yarn_beta_slow")?.unwrap_or(1.0));
            let truncate = config.optional_flag("rope.scaling.yarn_truncate")?.unwrap_or(true);
            let yarn = Yarn { factor, original, fast, slow, truncate };
            // The converter fills this key from `attention_factor`, which replaces YaRN's own magnitude, or from
            // `attn_factor`, which transformers ignores. The models that have the latter set it to that magnitude's inverse.
            let own = yarn.magnitude(1.0);
            rope.magnitude *=
                number("yarn_attn_factor")?.filter(|given| (given * own - 1.0).abs() > 1e-3).unwrap_or(own);
            Scaling::Yarn(yarn)
        }
        Some(other) => return Err(config.unsupported("rope.scaling.type", other)),
    };
    Ok(())
}

pub fn name(part: Part, layer: usize) -> Option<String> {
    let stem = match part {
        Part::Embedding => return Some("token_embd.weight".into()),
        Part::Positions => return Some("position_embd.weight".into()),
        Part::FinalNorm => return Some("output_norm.weight".into()),
        Part::Head => return Some("output.weight".into()),
        Part::RopeFactors => return Some("rope_freqs.weight".into()),
        Part::DeltaDecay => return Some(format!("blk.{layer}.ssm_a")),
        Part::DeltaBias => return Some(format!("blk.{layer}.ssm_dt.bias")),
        Part::MixerNorm => "attn_norm",
        Part::MixerOutputNorm => "post_attention_norm",
        Part::FfnNorm => "ffn_norm",
        Part::FfnOutputNorm => "post_ffw_norm",
        Part::Query => "attn_q",
        Part::Key => "attn_k",
        Part::Value => "attn_v",
        Part::QueryKeyValue | Part::DeltaQkv => "attn_qkv",
        Part::QueryNorm => "attn_q_norm",
        Part::KeyNorm => "attn_k_norm",
        Part::AttentionOut => "attn_output",
        Part::DeltaZ => "attn_gate",
        Part::DeltaQkvZ => "attn_qkv_gate",
        Part::DeltaA => "ssm_alpha",
        Part::DeltaB => "ssm_beta",
        Part::DeltaBA => "ssm_beta_alpha",
        Part::DeltaConv => "ssm_conv1d",
        Part::DeltaNorm => "ssm_norm",
        Part::DeltaOut => "ssm_out",
        Part::Ffn(side) => &format!("ffn_{}", side.word()),
        Part::Router => "ffn_gate_inp",
        // GGUF only packs experts, so this is the name that a file without them lacks.
        Part::Experts(side) | Part::Expert(_, side) => &format!("ffn_{}_exps", side.word()),
        Part::ExpertsGateUp => "ffn_gate_up_exps",
        Part::Shared(side) => &format!("ffn_{}_shexp", side.word()),
        Part::SharedWeight => "ffn_gate_inp_shexp",
        Part::DraftEmbeddingNorm => "nextn.enorm",
        Part::DraftHiddenNorm => "nextn.hnorm",
        Part::DraftInput => "nextn.eh_proj",
        Part::DraftNorm => "nextn.shared_head_norm",
        Part::RouterBias | Part::QueryGate => return None,
    };
    Some(format!("blk.{layer}.{stem}.weight"))
}
