//! Writes CMF's `arch`: the inverse of `cmf.rs`.

use super::cmf::{FULL, LINEAR, SLIDING};
use crate::{
    Model, Result,
    export::Role,
    families::Family,
    rope::{RopeSpec, Scaling},
    spec::{Layers, Spec},
};
use lowbeam_codec::Tensor;
use lowbeam_plan::{Activation, ensure};
use serde_json::{Value, json};

/// `centred` gains are stored less 1, and a `tied` model has no head among its tensors.
pub fn describe(
    family: &Family,
    spec: &Spec,
    model: &Model,
    tensors: &[(Tensor, Role)],
    centred: bool,
    tied: bool,
) -> Result<Value> {
    let most_rows = |ending: &str| {
        tensors.iter().filter(|(tensor, _)| tensor.name().ends_with(ending)).map(|(tensor, _)| tensor.shape()[0]).max()
    };
    let attention = &spec.attention;
    let is_local = |layer| attention.local.as_ref().is_some_and(|local| local.layers.contains(layer));
    let kind = |layer| match &spec.delta {
        Some(delta) if delta.layers.contains(layer) => LINEAR,
        _ if is_local(layer) => SLIDING,
        _ => FULL,
    };
    let expert_width = most_rows(".experts.0.up_proj.weight");
    let mut arch = json!({
        "arch_name": family.name,
        "hidden_size": spec.hidden,
        "intermediate_size": most_rows(".mlp.up_proj.weight").or(expert_width),
        "num_layers": spec.layers,
        "num_attention_heads": attention.heads,
        "num_kv_heads": attention.kv_heads,
        "head_dim": attention.head_dim,
        "vocab_size": model.plan.output_width(),
        "layer_types": (0..spec.layers).map(kind).collect::<Vec<_>>(),
        "rms_norm_eps": short(spec.epsilon),
        "max_position_embeddings": model.context,
        "norm_style": if centred { "gemma" } else { "qwen" },
        "tie_word_embeddings": tied,
        "hidden_act": match spec.ffn.activation {
            Activation::GeluTanh => "gelu_tanh",
            Activation::GeluErf => "gelu",
            _ => "silu",
        },
    });
    let factors = [
        ("embed_multiplier", Some(spec.embedding_scale).filter(|&scale| scale != 1.0)),
        ("attn_logit_softcapping", attention.softcap),
        ("final_logit_softcapping", spec.logit_softcap),
        ("logit_multiplier", spec.logit_scale),
    ];
    factors.into_iter().for_each(|(key, factor)| factor.into_iter().for_each(|factor| arch[key] = short(factor)));
    if attention.score_divisor != attention.head_dim as f64 {
        arch["query_pre_attn_scalar"] = json!(attention.score_divisor);
    }
    if let Some(rope) = &attention.rope {
        describe_rope(&mut arch, rope, attention.head_dim)?;
    }
    if let Some(local) = attention.local.as_ref().filter(|_| (0..spec.layers).any(is_local)) {
        arch["sliding_window"] = json!(local.window);
        let repeats = |period| (0..spec.layers).all(|i| Layers::ExceptEvery(period).contains(i) == is_local(i));
        if let Some(period) = (2..=spec.layers).find(|&period| repeats(period)) {
            arch["sliding_window_pattern"] = json!(period);
        }
        if let Some(rope) = &local.rope {
            let plain =
                rope.build(attention.head_dim)? == RopeSpec::new(rope.dims, rope.base).build(attention.head_dim)?;
            ensure!(plain, "CMF cannot describe a scaled rope in layers with a sliding window: run the model as it is");
            arch["rope_local_base_freq"] = json!(rope.base);
        }
    }
    if let Some(delta) = &spec.delta {
        let (heads, dim) = (delta.value_heads, delta.value_dim);
        arch["linear_core"] = json!({"kind": "gated_delta_net", "num_heads": heads, "value_head_dim": dim});
        arch["linear_conv_kernel_dim"] = json!(delta.taps);
        (arch["linear_num_key_heads"], arch["linear_key_head_dim"]) = (json!(delta.key_heads), json!(delta.key_dim));
        (arch["linear_num_value_heads"], arch["linear_value_head_dim"]) = (json!(heads), json!(dim));
    }
    if let Some(moe) = spec.moe.as_ref().filter(|_| expert_width.is_some()) {
        arch["moe"] = json!({
            "num_experts": most_rows(".mlp.gate.weight"),
            "top_k": moe.route.top_k,
            "moe_intermediate_size": expert_width,
            "norm_topk_prob": moe.route.normalize,
            "shared_expert_intermediate_size": most_rows(".shared_expert.up_proj.weight"),
            "router_sigmoid": moe.route.sigmoid,
            "routed_scaling_factor": short(moe.route.scale),
        });
    }
    Ok(arch)
}

/// CMF has keys for YaRN as it is usually set. Any other scaling becomes a divisor for each frequency.
fn describe_rope(arch: &mut Value, rope: &RopeSpec, head_dim: usize) -> Result<()> {
    // Readers multiply and round down, so a share that is not exact is put between two whole numbers.
    let is_exact = rope.dims == head_dim || (rope.dims * 256).is_multiple_of(head_dim);
    arch["partial_rotary_factor"] = json!((rope.dims as f64 + if is_exact { 0.0 } else { 0.25 }) / head_dim as f64);
    arch["rope_theta"] = json!(rope.base);
    let mut divisors = rope.divisors.clone();
    if let Scaling::Yarn(yarn) = &rope.scaling
        && yarn.truncate
    {
        arch["yarn"] = json!({
            "factor": yarn.factor,
            "original_max_position_embeddings": yarn.original,
            "beta_fast": yarn.fast,
            "beta_slow": yarn.slow,
            "attention_factor": rope.magnitude,
        });
    } else {
        let (plain, scaled) = (RopeSpec::new(rope.dims, rope.base).build(head_dim)?, rope.build(head_dim)?);
        if divisors.is_none() || !matches!(rope.scaling, Scaling::None) {
            let ratios = plain.frequencies.iter().zip(&*scaled.frequencies).map(|(plain, scaled)| plain / scaled);
            divisors = (plain.frequencies != scaled.frequencies).then(|| ratios.collect());
        }
        if rope.magnitude != 1.0 {
            arch["yarn"] =
                json!({"factor": 1.0, "original_max_position_embeddings": 1, "attention_factor": rope.magnitude});
        }
    }
    if let Some(divisors) = divisors {
        arch["rope_freq_factors"] = divisors.into_iter().map(short).collect();
    }
    Ok(())
}

/// The number with no more digits than an f32 has.
fn short(number: f32) -> Value {
    json!(number.to_string().parse::<f64>().unwrap_or(number.into()))
}
