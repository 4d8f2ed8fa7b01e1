//! CMF's `arch`, which describes every family by the same keys and by which tensors exist.

use super::{MTP, hf};
use crate::{
    Result,
    config::Config,
    families::{Family, qwen3_5},
    limits::*,
    rope::{RopeSpec, Scaling, Yarn},
    spec::{AttentionSpec, DeltaSpec, Layers, Local, MoeSpec, SharedExpert, Spec},
    stored::Stored,
    weights::Source,
};
use serde_json::{Value, json};

/// Keys that a file may have without their being read here: the tensors tell the same, or another part reads them.
const REDUNDANT: &[&str] = &[
    "intermediate_size",
    "mtp",
    "linear_core",
    "linear_conv_kernel_dim",
    "linear_num_key_heads",
    "linear_num_value_heads",
    "linear_key_head_dim",
    "linear_value_head_dim",
];
pub const FULL: &str = "FullAttention";
pub const SLIDING: &str = "SlidingAttention";
pub const LINEAR: &str = "LinearAttention";

pub fn read(header: &Value, stored: &mut Stored) -> Result<(&'static Family, Spec)> {
    let header = Config::new(header)?;
    let arch = header.required("arch", header.section("arch")?)?;
    let family = Family::of_cmf(arch.text("arch_name")?)?;
    if let loops @ 2.. = arch.count("num_loops", usize::MAX)? {
        return Err(arch.unsupported("num_loops", loops));
    }
    stored.ignore(|name| name.starts_with("skill."));
    stored.skip(MTP, |name| name.starts_with("model.mtp."));

    let layers = arch.size("num_layers", MAX_LAYERS)?;
    let kinds =
        arch.list("layer_types", layers, |value| [FULL, SLIDING, LINEAR].into_iter().find(|kind| value == kind))?;
    let kinds = arch.required("layer_types", kinds)?;
    let tagged = |kind| kinds.contains(&kind).then(|| Layers::Listed(kinds.iter().map(|each| *each == kind).collect()));
    let (hidden, context) = (arch.size("hidden_size", MAX_WIDTH)?, arch.size("max_position_embeddings", MAX_CONTEXT)?);
    let attention = attention(&arch, stored, layers, tagged(SLIDING))?;
    let mut spec = Spec::new(layers, hidden, context, arch.number("rms_norm_eps", EPSILON)?, attention);
    spec.layout.centred_gains = match arch.optional_text("norm_style")? {
        None | Some("qwen") => false,
        Some("gemma") => true,
        Some(other) => return Err(arch.unsupported("norm_style", other)),
    };
    if stored.any(".pre_feedforward_layernorm.weight") {
        (spec.output_norms, spec.layout.name) = (true, hf::name_with_output_norms);
    }
    spec.vocabulary = Some(arch.size("vocab_size", MAX_VOCABULARY)?);
    spec.tied = arch.flag("tie_word_embeddings")?;
    spec.embedding_scale = arch.factor("embed_multiplier")?.unwrap_or(1.0);
    spec.logit_scale = arch.factor("logit_multiplier")?.filter(|&scale| scale != 1.0);
    spec.logit_softcap = arch.factor("final_logit_softcapping")?;
    // The header's widths are only upper bounds, since a pruned file's vary by layer: the tensors give them.
    spec.ffn.activation = arch.activation("hidden_act")?;
    spec.ffn.bias = stored.any(".down_proj.bias");
    spec.moe = arch.section("moe")?.map(|moe| mixture(&moe, stored)).transpose()?;
    spec.delta = tagged(LINEAR).map(|layers| delta(&arch, layers)).transpose()?;
    arch.refuse_unknown(REDUNDANT)?;
    Ok((family, spec))
}

fn attention(arch: &Config, stored: &Stored, layers: usize, sliding: Option<Layers>) -> Result<AttentionSpec> {
    let (heads, head_dim) = (arch.size("num_attention_heads", MAX_HEADS)?, arch.size("head_dim", MAX_HEAD_DIM)?);
    let rope = rope(arch, head_dim)?;
    let local_rope =
        arch.optional_number("rope_local_base_freq", ROPE_BASE)?.map(|base| RopeSpec::new(rope.dims, base));
    let mut spec = AttentionSpec::new(heads, arch.size("num_kv_heads", MAX_HEADS)?, head_dim, Some(rope));
    spec.score_divisor = arch.optional_number("query_pre_attn_scalar", FACTOR)?.unwrap_or(spec.score_divisor);
    spec.softcap = arch.factor("attn_logit_softcapping")?;
    spec.qkv_bias = stored.any(".q_proj.bias");
    spec.out_bias = stored.any(".o_proj.bias");
    spec.head_norms = stored.any(".q_norm.weight");
    let query = (0..layers).find_map(|layer| stored.shape(&format!("model.layers.{layer}.self_attn.q_proj.weight")));
    spec.gated = query.and_then(|shape| shape.first()) == Some(&(2 * heads * head_dim));

    let window = arch.optional_size("sliding_window", MAX_CONTEXT)?;
    let pattern = arch.optional_size("sliding_window_pattern", usize::MAX)?;
    if let Some(layers) = sliding.or(window.and(pattern).map(Layers::ExceptEvery)) {
        // The format leaves open whether local layers that share the frequencies also share the magnitude.
        if let (None, Some(yarn)) = (&local_rope, arch.section("yarn")?) {
            yarn.expect("attention_factor", 1)?;
        }
        spec.local = Some(Local { layers, window: arch.required("sliding_window", window)?, rope: local_rope });
    }
    Ok(spec)
}

fn rope(arch: &Config, head_dim: usize) -> Result<RopeSpec> {
    let dims = (head_dim as f64 * arch.optional_number("partial_rotary_factor", FACTOR)?.unwrap_or(1.0)) as usize;
    let mut rope = RopeSpec::new(dims, arch.optional_number("rope_theta", ROPE_BASE)?.unwrap_or(1e4));
    let divisor = |value: &Value| value.as_f64().filter(|value| FACTOR.contains(value)).map(|value| value as f32);
    rope.divisors = arch.list("rope_freq_factors", dims / 2, divisor)?;
    if let Some(yarn) = arch.section("yarn")? {
        let (factor, original) =
            (yarn.number("factor", FACTOR)?, yarn.size("original_max_position_embeddings", MAX_CONTEXT)?);
        rope.scaling = Scaling::Yarn(Yarn::read(&yarn, factor, original)?);
        rope.magnitude = yarn.optional_number("attention_factor", FACTOR)?.unwrap_or(1.0);
        yarn.refuse_unknown(&[])?;
    }
    Ok(rope)
}

fn delta(arch: &Config, layers: Layers) -> Result<DeltaSpec> {
    let core = arch.required("linear_core", arch.section("linear_core")?)?;
    core.text("kind").and(core.expect("kind", "gated_delta_net"))?;
    let (heads, dim) = (core.size("num_heads", MAX_HEADS)?, core.size("value_head_dim", MAX_HEAD_DIM)?);
    core.refuse_unknown(&[])?;
    arch.expect("linear_num_value_heads", heads)?;
    arch.expect("linear_value_head_dim", dim)?;
    qwen3_5::delta(&arch.with_defaults(json!({"linear_num_value_heads": heads, "linear_value_head_dim": dim})), layers)
}

fn mixture(moe: &Config, stored: &Stored) -> Result<MoeSpec> {
    let mut spec = MoeSpec::new(moe.size("top_k", MAX_EXPERTS)?, moe.flag("norm_topk_prob")?);
    spec.route.sigmoid = moe.flag("router_sigmoid")?;
    spec.route.scale = moe.factor("routed_scaling_factor")?.unwrap_or(1.0);
    spec.route_bias = stored.any(".expert_bias");
    if moe.count("shared_expert_intermediate_size", MAX_WIDTH)? > 0 || stored.any(".shared_expert.down_proj.weight") {
        spec.shared = Some(SharedExpert { width: None, weighted: stored.any(".shared_expert_gate.weight") });
    }
    moe.refuse_unknown(&["num_experts", "moe_intermediate_size"])?;
    Ok(spec)
}
