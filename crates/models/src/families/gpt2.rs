//! GPT-2: learned positions, layer norms, biases everywhere and a feed-forward network with no gate.

use super::Family;
use crate::{
    Result,
    config::Config,
    formats::gguf,
    limits::*,
    spec::{AttentionSpec, Spec},
    stored::Stored,
    weights::{Part, Side},
};
use lowbeam_plan::{Activation, NormKind};
use serde_json::json;

pub const GPT2: Family = Family { name: "gpt2", class: "GPT2", gguf_name: "gpt2", hf: from_hf, gguf: from_gguf };

fn from_hf(config: &Config) -> Result<Spec> {
    let config = &config.with_defaults(json!({
        "vocab_size": 50_257, "n_positions": 1024, "n_embd": 768, "n_layer": 12, "n_head": 12,
        "activation_function": "gelu_new", "layer_norm_epsilon": 1e-5, "tie_word_embeddings": true,
    }));
    config.refuse(&["scale_attn_by_inverse_layer_idx"])?;
    config.expect("scale_attn_weights", true)?;
    let (layers, hidden) = (config.size("n_layer", MAX_LAYERS)?, config.size("n_embd", MAX_WIDTH)?);
    let (heads, context) = (config.size("n_head", MAX_HEADS)?, config.size("n_positions", MAX_CONTEXT)?);
    let attention = AttentionSpec::new(heads, heads, config.head_dim("head_dim", hidden, heads)?, None);
    let mut spec = frame(Spec::new(layers, hidden, context, config.number("layer_norm_epsilon", EPSILON)?, attention));
    (spec.layout.name, spec.layout.transposed) = (name, true);
    spec.vocabulary = Some(config.size("vocab_size", MAX_VOCABULARY)?);
    spec.tied = config.flag("tie_word_embeddings")?;
    spec.ffn.width = Some(config.optional_size("n_inner", MAX_WIDTH)?.unwrap_or(4 * hidden));
    spec.ffn.activation = config.text("activation_function").and(config.activation("activation_function"))?;
    Ok(spec)
}

fn from_gguf(config: &Config, stored: &mut Stored) -> Result<Spec> {
    Ok(frame(gguf::decoder(config, stored, "attention.layer_norm_epsilon")?))
}

fn frame(mut spec: Spec) -> Spec {
    (spec.norm, spec.learned_positions) = (NormKind::Layer, true);
    (spec.attention.qkv_bias, spec.attention.out_bias) = (true, true);
    (spec.ffn.activation, spec.ffn.gated, spec.ffn.bias) = (Activation::GeluTanh, false, true);
    spec
}

pub fn name(part: Part, layer: usize) -> Option<String> {
    let stem = match part {
        Part::Embedding => return Some("wte.weight".into()),
        Part::Positions => return Some("wpe.weight".into()),
        Part::FinalNorm => return Some("ln_f.weight".into()),
        Part::Head => return Some("lm_head.weight".into()),
        Part::MixerNorm => "ln_1",
        Part::FfnNorm => "ln_2",
        // Always stacked, so this is also the name that a file without a query lacks.
        Part::QueryKeyValue | Part::Query => "attn.c_attn",
        Part::AttentionOut => "attn.c_proj",
        Part::Ffn(Side::Up) => "mlp.c_fc",
        Part::Ffn(Side::Down) => "mlp.c_proj",
        _ => return None,
    };
    Some(format!("h.{layer}.{stem}.weight"))
}
