//! Models with seeded random weights: published shapes for benchmarks, and tiny ones for checking a back end.

use crate::{
    Error, Model, Result, decoder,
    formats::hf,
    shown,
    weights::{Layout, Part, Source},
};
use lowbeam_codec::{Codec, Tensor};
use serde_json::{Value, json};

/// The shapes that [`random`] knows.
pub const SHAPES: &[&str] = &["qwen3-0.6b", "qwen3-8b", "qwen3-30b-a3b", "qwen3.8-27b"];

/// The families that [`random_tiny`] knows.
pub const TINY_FAMILIES: &[&str] =
    &["llama", "mistral", "qwen2", "qwen3", "qwen3_moe", "qwen3_5", "qwen3_5_moe", "gemma3", "gpt2"];

/// A published model's shape. No matrix exists until a back end opens it.
pub fn random(shape: &str, codec: Codec) -> Result<Model> {
    let own = match shape {
        "qwen3-0.6b" => json!({
            "model_type": "qwen3", "num_hidden_layers": 28, "hidden_size": 1024, "intermediate_size": 3072,
            "num_attention_heads": 16, "tie_word_embeddings": true,
        }),
        "qwen3-8b" => json!({
            "model_type": "qwen3", "num_hidden_layers": 36, "hidden_size": 4096, "intermediate_size": 12_288,
        }),
        "qwen3-30b-a3b" => json!({
            "model_type": "qwen3_moe", "num_hidden_layers": 48, "hidden_size": 2048, "num_key_value_heads": 4,
            "num_experts": 128, "num_experts_per_tok": 8, "moe_intermediate_size": 768, "norm_topk_prob": true,
        }),
        "qwen3.8-27b" => json!({
            "model_type": "qwen3_5", "num_hidden_layers": 64, "hidden_size": 5120, "intermediate_size": 17_408,
            "num_attention_heads": 24, "num_key_value_heads": 4, "head_dim": 256, "linear_num_value_heads": 48,
            "vocab_size": 248_320, "max_position_embeddings": 262_144, "rope_theta": 1e7,
        }),
        _ => return Err(unknown("shape", shape, SHAPES)),
    };
    let common = json!({
        "num_attention_heads": 32, "num_key_value_heads": 8, "head_dim": 128,
        "vocab_size": 151_936, "max_position_embeddings": 40_960, "rope_theta": 1e6,
    });
    generate(common, own, codec, false)
}

/// Two to four layers with all that marks the family, 384 tokens and 512 positions, in widths that suit the codec.
/// The hybrids have a draft head. Every expert is chosen, since a random router is often near a tie that any rounding would tip.
pub fn random_tiny(family: &str, codec: Codec) -> Result<Model> {
    let width = codec.col_multiple().max(128);
    let mut own = match family {
        "llama" => json!({"rope_scaling": {"rope_type": "yarn", "factor": 4, "original_max_position_embeddings": 128}}),
        "mistral" => json!({"sliding_window": 24}),
        "qwen2" | "qwen3" => json!({"tie_word_embeddings": true}),
        "qwen3_moe" => json!({"norm_topk_prob": true}),
        "qwen3_5" | "qwen3_5_moe" => json!({
            "num_hidden_layers": 4, "full_attention_interval": 3, "shared_expert_intermediate_size": width,
            "linear_num_key_heads": 2, "linear_num_value_heads": 4,
            "linear_key_head_dim": 32, "linear_value_head_dim": width / 4,
        }),
        "gemma3" => json!({
            "num_hidden_layers": 3, "sliding_window": 24, "sliding_window_pattern": 2,
            "query_pre_attn_scalar": 48, "final_logit_softcapping": 30,
        }),
        "gpt2" => json!({"n_layer": 2, "n_embd": width, "n_head": 4, "n_inner": 2 * width, "n_positions": 512}),
        _ => return Err(unknown("family", family, TINY_FAMILIES)),
    };
    own["model_type"] = family.into();
    let common = json!({
        "num_hidden_layers": 2, "hidden_size": width, "intermediate_size": 2 * width,
        "num_attention_heads": 4, "num_key_value_heads": 2, "head_dim": width / 4,
        "num_experts": 3, "num_experts_per_tok": 3, "moe_intermediate_size": width,
        "vocab_size": 384, "max_position_embeddings": 512,
    });
    generate(common, own, codec, family.starts_with("qwen3_5"))
}

fn unknown(what: &str, name: &str, known: &[&str]) -> Error {
    Error::new(format!("there is no {what} {}: choose one of {}", shown(name), known.join(", ")))
}

/// Builds the Hugging Face config that is `common` overridden by `own`.
fn generate(common: Value, own: Value, codec: Codec, drafts: bool) -> Result<Model> {
    let keys = [&common, &own].into_iter().filter_map(Value::as_object).flatten();
    let (family, mut spec) = hf::describe(&keys.map(|(key, value)| (key.clone(), value.clone())).collect())?;
    spec.layout = Layout { name: spec.layout.name, ..hf::LAYOUT };
    let [mut own, mut head] = [1, 2].map(|seed| Generator { codec, rng: fastrand::Rng::with_seed(seed) });
    decoder::build(family, spec, &mut own, drafts.then_some(&mut head))
}

struct Generator {
    codec: Codec,
    rng: fastrand::Rng,
}

impl Source for Generator {
    fn shape(&self, _: &str) -> Option<&[usize]> {
        None
    }

    fn take(&mut self, name: &str, part: Part, shape: &[usize]) -> Result<Tensor> {
        let (low, high) = match (part, shape) {
            (Part::DeltaConv, _) => (-0.8, 0.8),
            // From heads that remember a hundred tokens to heads that forget in a few.
            (Part::DeltaDecay, _) => (-4.5, -0.5),
            (_, &[rows, cols]) => return Ok(Tensor::random(name, self.codec(part), rows, cols, self.rng.u64(..))?),
            _ if name.ends_with("bias") => (-0.2, 0.2),
            _ => (0.8, 1.2),
        };
        let values: Vec<f32> = (0..shape.iter().product()).map(|_| low + (high - low) * self.rng.f32()).collect();
        Ok(Tensor::from_f32(name, shape.to_vec(), &values))
    }
}

impl Generator {
    /// As in published files, the matrices that only steer stay in f16, and blr is kept from the tables.
    fn codec(&self, part: Part) -> Codec {
        match part {
            Part::Router | Part::SharedWeight | Part::DeltaA | Part::DeltaB => Codec::F16,
            Part::Embedding | Part::Positions | Part::Head if self.codec == Codec::Blr => Codec::Q4tp,
            _ => self.codec,
        }
    }
}
