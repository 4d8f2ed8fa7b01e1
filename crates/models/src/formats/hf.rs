//! Hugging Face's `config.json`, as transformers 4 and 5 spell it, and its tensor names.

use super::{MTP, VISION};
use crate::{
    Result,
    config::Config,
    families::Family,
    limits::*,
    rope::{RopeSpec, Scaling, Yarn},
    spec::{AttentionSpec, Layers, Spec},
    stored::Stored,
    weights::{Layout, Part, Side, Source},
};
use lowbeam_plan::HeadOrder;
use serde_json::Value;

pub const LAYOUT: Layout = Layout {
    name,
    centred_gains: false,
    transposed: false,
    interleaved: false,
    log_decay: true,
    head_order: HeadOrder::Grouped,
};

const REFUSED: &[&str] = &[
    "quantization_config",
    "quantization",
    "compression_config",
    "use_bidirectional_attention",
    "add_cross_attention",
    "attn_logit_softcapping",
    "per_layer_config",
    "no_rope_layers",
    "rope_interleaved",
];
const TOWERS: &[&str] = &["visual.", "vision_tower.", "multi_modal_projector."];
/// How the classes that wrap a decoder begin its names.
const WRAPPERS: &[(&str, &str)] = &[("model.language_model.", "model."), ("language_model.", ""), ("transformer.", "")];

pub fn read(config: &Value, stored: &mut Stored) -> Result<(&'static Family, Spec)> {
    let (family, mut spec) = describe(config)?;
    stored.skip(VISION, is_in_tower);
    stored.skip(MTP, |name| is_under(name, "mtp."));
    stored.skip("the attention masks", |name| name.ends_with(".attn.bias") || name.ends_with(".attn.masked_bias"));
    stored.skip("the cached rotary frequencies", |name| name.ends_with(".rotary_emb.inv_freq"));
    unwrap_names(stored)?;
    adapt_to_mlx(&mut spec, stored);
    Ok((family, spec))
}

/// MLX keeps a model's config as it is, but rewrites some tensors, which only their shapes and names tell.
fn adapt_to_mlx(spec: &mut Spec, stored: &Stored) {
    if stored.any(".mlp.switch_mlp.down_proj.weight") {
        spec.layout.name = name_with_stacked_experts;
    }
    // Where it moves the convolution's taps to the middle, it also adds the 1 to the gains of the norms.
    let convolution = (0..spec.layers).find_map(|layer| stored.shape(&name(Part::DeltaConv, layer)?));
    if matches!(convolution, Some(&[_, taps, 1]) if taps > 1) {
        spec.layout.centred_gains = false;
    }
}

fn name_with_stacked_experts(part: Part, layer: usize) -> Option<String> {
    match part {
        Part::Experts(side) => Some(format!("model.layers.{layer}.mlp.switch_mlp.{}_proj.weight", side.word())),
        _ => name(part, layer),
    }
}

fn is_under(name: &str, start: &str) -> bool {
    name.strip_prefix("model.").unwrap_or(name).starts_with(start)
}

pub fn is_in_tower(name: &str) -> bool {
    TOWERS.iter().any(|tower| is_under(name, tower))
}

pub fn unwrap_names(stored: &mut Stored) -> Result<()> {
    WRAPPERS.iter().try_for_each(|(from, to)| stored.rename(from, to))
}

/// Reads a config alone, looking through a multimodal wrapper.
pub fn describe(config: &Value) -> Result<(&'static Family, Spec)> {
    let outer = Config::new(config)?;
    let family = Family::of_model_type(outer.text("model_type")?)?;
    for class in outer.get("architectures").and_then(Value::as_array).into_iter().flatten() {
        let is =
            |task: &str| class.as_str().is_some_and(|class| class.eq_ignore_ascii_case(&[family.class, task].concat()));
        if !["ForCausalLM", "ForConditionalGeneration", "LMHeadModel"].into_iter().any(is) {
            return Err(outer.unsupported("architectures", class));
        }
    }
    let text = outer.section("text_config")?.unwrap_or_else(|| outer.clone());
    for config in [&outer, &text] {
        config.refuse(REFUSED)?;
        config.expect("is_causal", true)?;
    }
    if let Some(inner) = text.optional_text("model_type")?
        && Family::of_model_type(inner)?.name != family.name
    {
        return Err(text.unsupported("model_type", inner));
    }
    let mut spec = (family.hf)(&text)?;
    spec.tied |= outer.flag("tie_word_embeddings")?;
    Ok((family, spec))
}

/// The keys of Llama, which the other families extend.
pub fn decoder(config: &Config) -> Result<Spec> {
    let layers = config.size("num_hidden_layers", MAX_LAYERS)?;
    let hidden = config.size("hidden_size", MAX_WIDTH)?;
    let heads = config.size("num_attention_heads", MAX_HEADS)?;
    let kv_heads = config.optional_size("num_key_value_heads", MAX_HEADS)?.unwrap_or(heads);
    let head_dim = config.head_dim("head_dim", hidden, heads)?;
    let context = config.size("max_position_embeddings", MAX_CONTEXT)?;
    let epsilon = config.optional_number("rms_norm_eps", EPSILON)?.unwrap_or(1e-6);
    let mut spec = Spec::new(layers, hidden, context, epsilon, AttentionSpec::new(heads, kv_heads, head_dim, None));
    spec.vocabulary = Some(config.size("vocab_size", MAX_VOCABULARY)?);
    spec.tied = config.flag("tie_word_embeddings")?;
    spec.ffn.width = config.optional_size("intermediate_size", MAX_WIDTH)?;
    spec.ffn.activation = config.activation("hidden_act")?;
    spec.attention.qkv_bias = config.flag("attention_bias")?;
    spec.attention.out_bias = spec.attention.qkv_bias;
    Ok(spec)
}

/// Adds the one rope of a family whose heads rotate whole, or by default in the given share.
pub fn with_rope(config: &Config, mut spec: Spec, share: Option<f64>) -> Result<Spec> {
    let parameters =
        config.section("rope_parameters")?.unwrap_or_default().with_overrides(config.section("rope_scaling")?);
    let base = config.optional_number("rope_theta", ROPE_BASE)?.unwrap_or(1e4);
    spec.attention.rope = Some(rope(config, &parameters, &spec, base, share)?);
    Ok(spec)
}

/// Reads `rope_scaling` or `rope_parameters`, which may override `base` and `share`.
pub fn rope(config: &Config, parameters: &Config, spec: &Spec, base: f64, share: Option<f64>) -> Result<RopeSpec> {
    const SHARE: &str = "partial_rotary_factor";
    const ORIGINAL: &str = "original_max_position_embeddings";
    let share = match share {
        Some(share) => {
            parameters.optional_number(SHARE, FACTOR)?.or(config.optional_number(SHARE, FACTOR)?).unwrap_or(share)
        }
        None => config.expect(SHARE, 1).and(parameters.expect(SHARE, 1)).map(|()| 1.0)?,
    };
    let base = parameters.optional_number("rope_theta", ROPE_BASE)?.unwrap_or(base);
    let mut rope = RopeSpec::new((spec.attention.head_dim as f64 * share) as usize, base);
    let original = config.optional_size(ORIGINAL, MAX_CONTEXT)?.or(parameters.optional_size(ORIGINAL, MAX_CONTEXT)?);
    let original = original.unwrap_or(spec.context);
    let number = |key| parameters.number(key, FACTOR);
    let optional = |key| parameters.optional_number(key, FACTOR);
    rope.scaling = match parameters.optional_text("rope_type")?.or(parameters.optional_text("type")?) {
        None | Some("default") => Scaling::None,
        Some("linear") => Scaling::Linear(number("factor")?),
        Some("llama3") => {
            let (low, high) = (number("low_freq_factor")?, number("high_freq_factor")?);
            Scaling::Llama3 { factor: number("factor")?, original, low, high }
        }
        Some("yarn") => {
            let factor = optional("factor")?.unwrap_or(spec.context as f64 / original as f64);
            let yarn = Yarn::read(parameters, factor, original)?;
            let strength = |key| parameters.optional_number(key, 0.0..=*FACTOR.end());
            let strengths = strength("mscale")?.zip(strength("mscale_all_dim")?).filter(|(a, b)| a * b > 0.0);
            let ratio = strengths.map(|(over, under)| yarn.magnitude(over) / yarn.magnitude(under));
            rope.magnitude = optional("attention_factor")?.or(ratio).unwrap_or(yarn.magnitude(1.0));
            Scaling::Yarn(yarn)
        }
        Some(other) => return Err(parameters.unsupported("rope_type", other)),
    };
    // Text has the same position in every section of a multimodal rope. transformers ignores the other two.
    parameters.refuse_unread(&["mrope_", "finetuned", "attn_factor"])?;
    Ok(rope)
}

/// The layers that `layer_types` gives as `kind`; the others must be full attention.
pub fn layer_types(config: &Config, layers: usize, kind: &str) -> Result<Option<Layers>> {
    let entry = |value: &Value| (value == kind || value == "full_attention").then(|| value == kind);
    Ok(config.list("layer_types", layers, entry)?.map(Layers::Listed))
}

/// The names of a decoder with a norm on both sides of each block.
pub fn name_with_output_norms(part: Part, layer: usize) -> Option<String> {
    let norm = match part {
        Part::MixerOutputNorm => "post_attention",
        Part::FfnNorm => "pre_feedforward",
        _ => return name(part, layer),
    };
    Some(format!("model.layers.{layer}.{norm}_layernorm.weight"))
}

fn name(part: Part, layer: usize) -> Option<String> {
    let side = |under: &str, side: Side| format!("mlp.{under}{}_proj.weight", side.word());
    let name = match part {
        Part::Embedding => return Some("model.embed_tokens.weight".into()),
        Part::FinalNorm => return Some("model.norm.weight".into()),
        Part::Head => return Some("lm_head.weight".into()),
        Part::DraftEmbeddingNorm => return Some("mtp.enorm.weight".into()),
        Part::DraftHiddenNorm => return Some("mtp.hnorm.weight".into()),
        Part::DraftInput => return Some("mtp.eh_proj.weight".into()),
        Part::DraftNorm => return Some("mtp.norm.weight".into()),
        Part::MixerNorm => "input_layernorm.weight",
        Part::FfnNorm => "post_attention_layernorm.weight",
        Part::FfnOutputNorm => "post_feedforward_layernorm.weight",
        Part::Query => "self_attn.q_proj.weight",
        Part::Key => "self_attn.k_proj.weight",
        Part::Value => "self_attn.v_proj.weight",
        Part::QueryNorm => "self_attn.q_norm.weight",
        Part::KeyNorm => "self_attn.k_norm.weight",
        Part::AttentionOut => "self_attn.o_proj.weight",
        Part::DeltaQkv => "linear_attn.in_proj_qkv.weight",
        Part::DeltaZ => "linear_attn.in_proj_z.weight",
        Part::DeltaA => "linear_attn.in_proj_a.weight",
        Part::DeltaB => "linear_attn.in_proj_b.weight",
        Part::DeltaConv => "linear_attn.conv1d.weight",
        Part::DeltaDecay => "linear_attn.A_log",
        Part::DeltaBias => "linear_attn.dt_bias",
        Part::DeltaNorm => "linear_attn.norm.weight",
        Part::DeltaOut => "linear_attn.out_proj.weight",
        Part::Ffn(which) => &side("", which),
        Part::Router => "mlp.gate.weight",
        Part::RouterBias => "mlp.expert_bias",
        Part::Expert(expert, which) => &side(&format!("experts.{expert}."), which),
        Part::Shared(which) => &side("shared_expert.", which),
        Part::SharedWeight => "mlp.shared_expert_gate.weight",
        Part::Experts(Side::Down) => "mlp.experts.down_proj",
        Part::ExpertsGateUp => "mlp.experts.gate_up_proj",
        _ => return None,
    };
    Some(format!("model.layers.{layer}.{name}"))
}
