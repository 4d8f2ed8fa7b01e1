//! Gemma 2, which is Gemma 3 with a soft cap on the attention scores in place of QK-norm. Every other layer is local,
//! and all have the same RoPE.

use super::gemma3::{GEMMA3, Gemma3, with_gemma_blocks};
use super::prelude::*;
use crate::blocks::attention::inverse_sqrt;

pub const GEMMA2: Family = Family {
    name: "gemma2",
    class: "Gemma2",
    gguf_name: "gemma2",
    from_hf,
    from_gguf,
    tiny_config: |_| json!({"sliding_window": 24, "query_pre_attn_scalar": 48, "attn_logit_softcapping": 2}),
    ..GEMMA3
};

/// The last of every so many layers is global.
const PATTERN_PERIOD: usize = 2;

fn from_hf(config: &Config) -> Result<Box<dyn Architecture>> {
    let config = &config.with_defaults(json!({
        "num_key_value_heads": 4, "head_dim": 256, "query_pre_attn_scalar": 256, "max_position_embeddings": 8192,
        "hidden_activation": "gelu_pytorch_tanh", "tie_word_embeddings": true, "sliding_window": 4096,
        "attn_logit_softcapping": 50, "final_logit_softcapping": 30,
    }));
    let mut decoder = with_gemma_blocks(config, hf::rotary_decoder(config, Rotary::WholeHead)?)?;
    decoder.mlp.activation = config.required_activation("hidden_activation")?;
    decoder.attention.scale = inverse_sqrt(config.number("query_pre_attn_scalar", FACTOR)?);
    let listed = hf::layer_types(config, decoder.dimensions.layers, "sliding_attention")?;
    assemble(config, decoder, listed, "sliding_window")
}

fn from_gguf(config: &Config, weights: &mut Weights) -> Result<Box<dyn Architecture>> {
    const LAYERS_OF_27B: usize = 46;
    // The first conversions lack these keys.
    let config = &config.with_defaults(json!({
        "attention.sliding_window": 4096, "attn_logit_softcapping": 50, "final_logit_softcapping": 30,
    }));
    let mut decoder = with_gemma_blocks(config, gguf::rotary_decoder(config, weights)?)?;
    let Dimensions { layers, hidden, .. } = decoder.dimensions;
    decoder.mlp.activation = Activation::GeluTanh;
    // No key holds `query_pre_attn_scalar`. Of the published sizes, only the 27B has another than the head's size.
    if layers == LAYERS_OF_27B {
        decoder.attention.scale = inverse_sqrt(hidden as f64 / decoder.attention.heads as f64);
    }
    assemble(config, decoder, None, "attention.sliding_window")
}

/// Sets what is the same in both formats. `listed` has the local layers, if the config lists them.
fn assemble(
    config: &Config,
    mut decoder: DecoderConfig,
    listed: Option<LayerSet>,
    window_key: &str,
) -> Result<Box<dyn Architecture>> {
    decoder.attention.qk_norm = None;
    decoder.attention.softcap = config.factor("attn_logit_softcapping")?;
    let window = Some(config.size(window_key, MAX_CONTEXT)?);
    let local_layers = listed.unwrap_or(LayerSet::ExceptEvery(PATTERN_PERIOD));
    let local_rope = decoder.attention.rope.clone();
    Ok(Box::new(Gemma3 { config: decoder, local_layers, window, local_rope }))
}
