//! Gemma 3: norms on both sides of each block, and local layers with a window and a rope of their own.

use super::Family;
use crate::{
    Result,
    config::Config,
    formats::{gguf, hf},
    limits::*,
    rope::RopeSpec,
    spec::{Layers, Local, Spec},
    stored::Stored,
};
use lowbeam_plan::Activation;
use serde_json::{Value, json};

pub const GEMMA3: Family =
    Family { name: "gemma3", class: "Gemma3", gguf_name: "gemma3", hf: from_hf, gguf: from_gguf };

const PERIOD: usize = 6;
const LOCAL_BASE: f64 = 1e4;

fn from_hf(config: &Config) -> Result<Spec> {
    // The multimodal checkpoints give only the keys that differ from these.
    let config = &config.with_defaults(json!({
        "vocab_size": 262_208, "hidden_size": 2304, "intermediate_size": 9216, "num_hidden_layers": 26,
        "num_attention_heads": 8, "num_key_value_heads": 4, "head_dim": 256, "query_pre_attn_scalar": 256,
        "max_position_embeddings": 131_072, "hidden_activation": "gelu_pytorch_tanh", "tie_word_embeddings": true,
        "sliding_window": 4096, "sliding_window_pattern": PERIOD, "rope_theta": 1e6, "rope_local_base_freq": LOCAL_BASE,
    }));
    let mut spec = frame(config, hf::decoder(config)?)?;
    (spec.layout.name, spec.layout.centred_gains) = (hf::name_with_output_norms, true);
    spec.ffn.activation = config.text("hidden_activation").and(config.activation("hidden_activation"))?;
    spec.attention.score_divisor = config.number("query_pre_attn_scalar", FACTOR)?;

    // The older `rope_scaling` is for the global layers only.
    let parameters = config.section("rope_parameters")?.unwrap_or_default();
    let global =
        parameters.section("full_attention")?.unwrap_or_default().with_overrides(config.section("rope_scaling")?);
    let local = parameters.section("sliding_attention")?.unwrap_or_default();
    parameters.refuse_unread(&[])?;
    let rope = |parameters, base| hf::rope(config, parameters, &spec, config.number(base, ROPE_BASE)?, None);
    let (global, local) = (rope(&global, "rope_theta")?, rope(&local, "rope_local_base_freq")?);
    let layers = match hf::layer_types(config, spec.layers, "sliding_attention")? {
        Some(listed) => listed,
        None => Layers::ExceptEvery(config.size("sliding_window_pattern", usize::MAX)?),
    };
    let window = config.optional_size("sliding_window", MAX_CONTEXT)?;
    if (0..spec.layers).any(|layer| layers.contains(layer)) {
        spec.attention.local =
            Some(Local { layers, window: config.required("sliding_window", window)?, rope: Some(local) });
    }
    spec.attention.rope = Some(global);
    Ok(spec)
}

fn from_gguf(config: &Config, stored: &mut Stored) -> Result<Spec> {
    const PATTERN: &str = "attention.sliding_window_pattern";
    const LAYERS_OF_27B: usize = 62;
    let mut spec = frame(config, gguf::rotary_decoder(config, stored, false)?)?;
    spec.ffn.activation = Activation::GeluTanh;
    // No key holds `query_pre_attn_scalar`. Of the published sizes, only the 27B has another than the head's size.
    if spec.layers == LAYERS_OF_27B {
        spec.attention.score_divisor = spec.hidden as f64 / spec.attention.heads as f64;
    }
    let layers = match config.get(PATTERN).is_some_and(Value::is_array) {
        true => Layers::Listed(config.list(PATTERN, spec.layers, Value::as_bool)?.unwrap_or_default()),
        false => Layers::ExceptEvery(config.optional_size(PATTERN, usize::MAX)?.unwrap_or(PERIOD)),
    };
    let base = config.optional_number("rope.freq_base_swa", ROPE_BASE)?.unwrap_or(LOCAL_BASE);
    if let window @ 1.. = config.count("attention.sliding_window", MAX_CONTEXT)? {
        spec.attention.local = Some(Local { layers, window, rope: Some(RopeSpec::new(spec.attention.head_dim, base)) });
    }
    Ok(spec)
}

fn frame(config: &Config, mut spec: Spec) -> Result<Spec> {
    spec.embedding_scale = (spec.hidden as f32).sqrt();
    (spec.output_norms, spec.attention.head_norms) = (true, true);
    spec.logit_softcap = config.factor("final_logit_softcapping")?;
    Ok(spec)
}
