//! Ministral 3 and Devstral 2, which are Llama with YaRN and with queries that grow with their position. GGUF files of
//! Mistral Small 3.1 and 3.2 have the same architecture, with neither.

use super::llama::{LLAMA, Llama};
use super::prelude::*;
use crate::rope::Scaling;
use lowbeam_plan::Temperature;
use std::num::NonZeroU32;

pub const MINISTRAL3: Family = Family {
    name: "ministral3",
    class: "Ministral3",
    gguf_name: "mistral3",
    from_hf,
    from_gguf,
    tiny_config: |_| {
        json!({
            "rope_parameters": {
                "rope_type": "yarn", "factor": 16, "original_max_position_embeddings": 32, "llama_4_scaling_beta": 0.1,
            },
        })
    },
    ..LLAMA
};

fn from_hf(config: &Config) -> Result<Box<dyn Architecture>> {
    let config = &config.with_defaults(json!({
        "max_position_embeddings": 262_144, "num_key_value_heads": 8, "head_dim": 128, "rms_norm_eps": 1e-5,
    }));
    config.refuse(&["attention_bias"])?;
    let parameters = hf::rope_parameters(config)?;
    // transformers may repeat the context here, and does not read it back.
    parameters.get("max_position_embeddings");
    let beta = parameters.number("llama_4_scaling_beta", 0.0..=*FACTOR.end())?;
    let period = parameters.size(hf::ORIGINAL_CONTEXT, MAX_CONTEXT)?;

    let mut decoder = hf::decoder_with_rope(config, &parameters, Rotary::WholeHead)?;
    decoder.attention.window = config.optional_size("sliding_window", MAX_CONTEXT)?;
    Ok(complete(decoder, beta, period))
}

fn from_gguf(config: &Config, weights: &mut Weights) -> Result<Box<dyn Architecture>> {
    let mut decoder = gguf::rotary_decoder(config, weights)?;
    // This key is transformers' `mscale_all_dim`. Its `mscale` is not recorded, and llama.cpp takes it to be 1.
    let mscale_all_dim = config.optional_number("rope.scaling.yarn_log_multiplier", 0.0..=*FACTOR.end())?;
    if let Some(rope) = &mut decoder.attention.rope
        && let Scaling::Yarn(yarn) = &rope.scaling
        && config.get("rope.scaling.yarn_attn_factor").is_none()
    {
        rope.magnitude /= yarn.magnitude(mscale_all_dim.unwrap_or(0.0));
    }
    let beta = config.optional_number("attention.temperature_scale", 0.0..=*FACTOR.end())?.unwrap_or(0.0);
    let period = config.optional_size("rope.scaling.original_context_length", MAX_CONTEXT)?;
    let period = period.unwrap_or(decoder.dimensions.context);
    Ok(complete(decoder, beta, period))
}

fn complete(mut config: DecoderConfig, beta: f64, period: usize) -> Box<dyn Architecture> {
    if let Some(rope) = &mut config.attention.rope
        && beta > 0.0
    {
        rope.temperature = NonZeroU32::new(period as u32).map(|period| Temperature { beta: beta as f32, period });
    }
    Box::new(Llama { config })
}
