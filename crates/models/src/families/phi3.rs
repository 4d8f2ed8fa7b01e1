//! Phi-3, Phi-3.5, Phi-4 and Phi-4-mini, which are Llama with fused projections. Some have a sliding window, LongRoPE,
//! or RoPE of a part of each head.

use super::llama::Llama;
use super::prelude::*;
use crate::blocks::attention::QKV_PROJ;
use crate::formats::gguf::{LONG_ROPE_FACTORS, SHORT_ROPE_FACTORS};
use crate::rope::{LongRope, RopeArgs};
use crate::weights::{Channels, VectorKind};

pub const PHI3: Family = Family {
    name: "phi3",
    class: "Phi3",
    gguf_name: "phi3",
    hf_layout: Layout { renames: &[(QKV_PROJ, "{layer}.self_attn.qkv_proj.weight")], ..Layout::HF },
    gguf_layout: Layout::GGUF,
    from_hf,
    from_gguf,
    tiny_config: |_| json!({"partial_rotary_factor": 0.75, "sliding_window": 24}),
};

const GATE_UP_PROJ: Name = Name::new("{layer}.mlp.gate_up_proj.weight", "{layer}.ffn_up.weight");

fn from_hf(config: &Config) -> Result<Box<dyn Architecture>> {
    let config = &config.with_defaults(json!({
        "max_position_embeddings": 4096, "original_max_position_embeddings": 4096, "rms_norm_eps": 1e-5,
    }));
    config.refuse(&["attention_bias", "mlp_bias", "lm_head_bias"])?;
    let mut parameters = hf::rope_parameters(config)?;
    // Early configs have two other names for LongRoPE.
    let rope_type = parameters.optional_text("rope_type")?.or(parameters.optional_text("type")?);
    let mut long_rope = None;
    if matches!(rope_type, Some("longrope" | "su" | "yarn")) {
        long_rope = Some(LongRopeConfig::read_hf(config, &parameters)?);
        parameters.set("rope_type", "default");
    }

    let mut decoder = hf::decoder_with_rope(config, &parameters, Rotary::Partial(1.0))?;
    if let (Some(rope), Some(long_rope)) = (&mut decoder.attention.rope, long_rope) {
        long_rope.apply(rope, decoder.attention.head_dim)?;
    }
    Ok(complete(decoder, config.optional_size("sliding_window", MAX_CONTEXT)?))
}

fn from_gguf(config: &Config, weights: &mut Weights) -> Result<Box<dyn Architecture>> {
    let mut decoder = gguf::partly_rotary_decoder(config, weights)?;
    if let Some(rope) = &mut decoder.attention.rope
        && weights.has(LONG_ROPE_FACTORS)
    {
        let mut read = |name| weights.vector(name, VectorKind::RopeFactors, rope.rotary_dim / 2, Channels::Plain);
        let long_rope = LongRopeConfig {
            short_factors: read(SHORT_ROPE_FACTORS)?.to_vec(),
            long_factors: read(LONG_ROPE_FACTORS)?.to_vec(),
            original_context: config.size("rope.scaling.original_context_length", MAX_CONTEXT)?,
            magnitude: rope.magnitude,
        };
        long_rope.apply(rope, decoder.attention.head_dim)?;
    }
    Ok(complete(decoder, gguf::sliding_window(config)?))
}

/// Several configs have a window that is longer than their context. Without it, a prefix can be reused at any page.
fn complete(mut config: DecoderConfig, window: Option<usize>) -> Box<dyn Architecture> {
    config.attention.window = window.filter(|&window| window < config.dimensions.context);
    config.mlp.gate_up = Some(GATE_UP_PROJ);
    Box::new(Llama { config })
}

struct LongRopeConfig {
    /// These divide the frequencies within the original context, and the long ones beyond it.
    short_factors: Vec<f32>,
    long_factors: Vec<f32>,
    original_context: usize,
    magnitude: f64,
}

impl LongRopeConfig {
    fn read_hf(config: &Config, parameters: &Config) -> Result<Self> {
        let read_factor = |entry: &serde_json::Value| entry.as_f64().filter(|factor| FACTOR.contains(factor));
        let read_factors = |key| {
            parameters.required(key, parameters.entries(key, |entry| read_factor(entry).map(|factor| factor as f32))?)
        };
        let original_context = config.size(hf::ORIGINAL_CONTEXT, MAX_CONTEXT)?;
        let implied_stretch = config.size("max_position_embeddings", MAX_CONTEXT)? as f64 / original_context as f64;
        let stretch = parameters.optional_number("factor", FACTOR)?.unwrap_or(implied_stretch).max(1.0);
        let implied_magnitude = (1.0 + stretch.ln() / (original_context.max(2) as f64).ln()).sqrt();
        Ok(Self {
            short_factors: read_factors("short_factor")?,
            long_factors: read_factors("long_factor")?,
            original_context,
            magnitude: parameters.optional_number("attention_factor", FACTOR)?.unwrap_or(implied_magnitude),
        })
    }

    fn apply(self, rope: &mut RopeArgs, head_dim: usize) -> Result<()> {
        // A short context never uses the long factors, so they are checked here.
        RopeArgs { divisors: Some(self.long_factors.clone()), ..rope.clone() }.build(head_dim)?;
        rope.divisors = Some(self.short_factors);
        rope.long = Some(LongRope { original_context: self.original_context, divisors: self.long_factors });
        rope.magnitude = self.magnitude;
        Ok(())
    }
}
