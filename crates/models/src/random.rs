//! Models with seeded random weights: published shapes for benchmarks, and tiny ones for checking a back end.

use crate::builder::MtpHead;
use crate::config::{Config, shown};
use crate::load::hf::{family_and_text_config, read_architecture};
use crate::model::Model;
use crate::weights::{Layout, Purpose, Source, VectorKind, Weights};
use crate::{Error, Result, families};
use lowbeam_codec::{Codec, InputTransform, Tensor};
use lowbeam_plan::WeightRole;
use serde_json::{Value, json};

/// The shapes that [`random`] knows.
pub const SHAPES: &[&str] = &[
    "qwen3-0.6b",
    "qwen3-8b",
    "qwen3-30b-a3b",
    "qwen3.8-27b",
    "qwen3-8b-hadamard",
    "gemma4-26b-a4b",
    "gpt-oss-20b",
    "qwen3.5-35b-a3b",
    "qwen4-35b-a3b",
    "nemotron3-30b-a3b",
    "glm-4.7-flash",
];

/// The rank of Qwen4's gates.
const MAX_NARROW_COLS: usize = 320;

/// The Hadamard block of Bonsai 2.
const HADAMARD_BLOCK_LEN: usize = 1024;

/// The families that [`random_tiny`] knows, which is all of them.
pub const TINY_FAMILIES: &[&str] = &{
    let mut names = [""; families::ALL.len()];
    let mut index = 0;
    while index < names.len() {
        names[index] = families::ALL[index].name;
        index += 1;
    }
    names
};

/// A model with the shape of a published one. No matrix exists until a back end opens it.
pub fn random(shape: &str, codec: Codec) -> Result<Model> {
    let particular = match shape {
        "qwen3-0.6b" => json!({
            "model_type": "qwen3", "num_hidden_layers": 28, "hidden_size": 1024, "intermediate_size": 3072,
            "num_attention_heads": 16, "tie_word_embeddings": true,
        }),
        "qwen3-8b" | "qwen3-8b-hadamard" => json!({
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
        "gemma4-26b-a4b" => json!({
            "model_type": "gemma4", "num_hidden_layers": 30, "hidden_size": 2816, "intermediate_size": 2112,
            "num_attention_heads": 16, "head_dim": 256, "num_global_key_value_heads": 2, "attention_k_eq_v": true,
            "enable_moe_block": true, "num_experts": 128, "top_k_experts": 8, "moe_intermediate_size": 704,
            "hidden_size_per_layer_input": 0, "sliding_window": 1024, "final_logit_softcapping": 30,
            "vocab_size": 262_144, "max_position_embeddings": 262_144,
        }),
        "gpt-oss-20b" => json!({
            "model_type": "gpt_oss", "num_hidden_layers": 24, "hidden_size": 2880, "intermediate_size": 2880,
            "num_attention_heads": 64, "head_dim": 64, "num_local_experts": 32,
            "vocab_size": 201_088, "max_position_embeddings": 131_072, "rope_theta": 150_000,
        }),
        // Qwen4 has the sizes of Qwen3.5, and the keys that only it reads.
        "qwen3.5-35b-a3b" | "qwen4-35b-a3b" => json!({
            "model_type": if shape.starts_with("qwen4") { "qwen4_moe" } else { "qwen3_5_moe" },
            "num_hidden_layers": 40, "hidden_size": 2048, "num_attention_heads": 16, "num_key_value_heads": 2,
            "head_dim": 256, "num_experts": 256, "num_experts_per_tok": 8, "moe_intermediate_size": 512,
            "shared_expert_intermediate_size": 512, "vocab_size": 248_320, "max_position_embeddings": 262_144,
            "rope_theta": 1e7, "partial_rotary_factor": 0.25,
            "ple_layer_ids": [2], "ngram_vocab_size_base": 10_000_000, "split_ngram_parts": 128,
            "eos_token_id": 248_044,
        }),
        "nemotron3-30b-a3b" => json!({
            "model_type": "nemotron_h", "hidden_size": 2688, "num_key_value_heads": 2, "mamba_num_heads": 64,
            "hybrid_override_pattern": "MEMEM*EMEMEM*EMEMEM*EMEMEM*EMEMEM*EMEMEMEM*EMEMEMEME",
            "n_routed_experts": 128, "num_experts_per_tok": 6, "moe_intermediate_size": 1856,
            "moe_shared_expert_intermediate_size": 3712, "routed_scaling_factor": 2.5,
            "vocab_size": 131_072, "max_position_embeddings": 262_144,
        }),
        "glm-4.7-flash" => json!({
            "model_type": "glm4_moe_lite", "num_hidden_layers": 47, "hidden_size": 2048, "intermediate_size": 10_240,
            "num_attention_heads": 20, "num_key_value_heads": 20, "n_routed_experts": 64, "moe_intermediate_size": 1536,
            "vocab_size": 154_880, "max_position_embeddings": 202_752,
        }),
        _ => return Err(unknown("shape", shape, SHAPES)),
    };
    let common = json!({
        "num_attention_heads": 32, "num_key_value_heads": 8, "head_dim": 128,
        "vocab_size": 151_936, "max_position_embeddings": 40_960, "rope_theta": 1e6,
    });
    let generator = Generator { has_hadamard_basis: shape.ends_with("-hadamard"), ..Generator::new(codec) };
    generate(&Config::new(&particular)?.with_defaults(common), generator)
}

/// A model of two to four layers with all that marks its family, in widths that suit the codec. It has 384 tokens and
/// 512 positions. Every expert is chosen, since a random router is often near a tie that any rounding would tip.
pub fn random_tiny(family_name: &str, codec: Codec) -> Result<Model> {
    let family = families::ALL.iter().find(|family| family.name == family_name);
    let family = family.ok_or_else(|| unknown("family", family_name, TINY_FAMILIES))?;
    let hidden = codec.col_multiple().max(128);
    let common: Value = json!({
        "model_type": family.name, "num_hidden_layers": 2, "hidden_size": hidden, "intermediate_size": 2 * hidden,
        "num_attention_heads": 4, "num_key_value_heads": 2, "head_dim": hidden / 4,
        "num_experts": 3, "num_experts_per_tok": 3, "moe_intermediate_size": hidden,
        "vocab_size": 384, "max_position_embeddings": 512,
    });
    generate(&Config::new(&(family.tiny_config)(hidden))?.with_defaults(common), Generator::new(codec))
}

fn unknown(what: &str, name: &str, known: &[&str]) -> Error {
    Error::new(format!("there is no {what} {}: choose one of {}", shown(name), known.join(", ")))
}

/// Builds the model of a Hugging Face config, with an MTP head if that declares one.
fn generate(config: &Config, mut generator: Generator) -> Result<Model> {
    let (family, config) = family_and_text_config(config)?;
    let architecture = read_architecture(family, &config)?;
    generator.has_small_key_norms = family.name.starts_with("gemma4");
    let mtp_head = if config.get("mtp_num_hidden_layers").is_some() { MtpHead::Included } else { MtpHead::Skipped };
    let layout = Layout { zero_centered_norms: false, transposed: false, ..family.hf_layout };
    Model::new(family, architecture.as_ref(), Weights::new(&mut generator, layout), mtp_head, None)
}

/// Makes each tensor that is asked for. It stores none, so nothing is fused or packed.
struct Generator {
    codec: Codec,
    has_hadamard_basis: bool,
    /// Gemma 4 does not scale its attention scores, and its trained norms of the keys make up for that. Without this,
    /// its softmax would be so sharp as to magnify every rounding.
    has_small_key_norms: bool,
    rng: fastrand::Rng,
}

impl Source for Generator {
    fn shape(&self, _: &str) -> Option<&[usize]> {
        None
    }

    fn take(&mut self, name: &str, purpose: Purpose, shape: &[usize]) -> Result<Tensor> {
        let (low, high) = match purpose {
            Purpose::Matrix(role) => return self.matrix(name, role, shape[0], shape[1]),
            Purpose::Vector(_) if self.has_small_key_norms && name.ends_with(".k_norm.weight") => (0.1, 0.2),
            Purpose::Vector(VectorKind::ConvKernel { .. }) => (-0.8, 0.8),
            // This spans from heads that remember a hundred tokens to heads that forget in a few.
            Purpose::Vector(VectorKind::Decay) => (-4.5, -0.5),
            Purpose::Vector(VectorKind::Scale) => (0.6, 1.0),
            Purpose::Vector(VectorKind::Bias) => (-0.2, 0.2),
            Purpose::Vector(VectorKind::NormWeight | VectorKind::PlainNormWeight | VectorKind::RopeFactors) => {
                (0.8, 1.2)
            }
        };
        let values: Vec<f32> = (0..shape.iter().product()).map(|_| low + (high - low) * self.rng.f32()).collect();
        Ok(Tensor::from_f32(name, shape.to_vec(), &values))
    }
}

impl Generator {
    fn new(codec: Codec) -> Self {
        Self { codec, has_hadamard_basis: false, has_small_key_norms: false, rng: fastrand::Rng::with_seed(1) }
    }

    fn matrix(&mut self, name: &str, role: WeightRole, rows: usize, cols: usize) -> Result<Tensor> {
        let tensor = Tensor::random(name, self.codec_for(role, cols), rows, cols, self.rng.u64(..))?;
        if !self.has_hadamard_basis || tensor.input_transform().is_some() {
            return Ok(tensor);
        }
        // All matrices of one width have the same signs.
        let mut rng = fastrand::Rng::with_seed(cols as u64);
        let negated: Vec<bool> = (0..cols).map(|_| rng.bool()).collect();
        let in_order = (0..cols as u32).collect();
        tensor.with_input_transform(InputTransform::hadamard(in_order, Some(&negated), HADAMARD_BLOCK_LEN)?)
    }

    /// As in published files, the sensitive matrices stay in f16, and blr is kept from the tables. A narrow matrix
    /// whose width the codec cannot hold gets 8 bits.
    fn codec_for(&self, role: WeightRole, cols: usize) -> Codec {
        let is_table = role.is_vocabulary_table() || role == WeightRole::NgramEmbedding;
        if role.is_sensitive() {
            Codec::F16
        } else if is_table && self.codec == Codec::Blr {
            Codec::Q4tp
        } else if cols <= MAX_NARROW_COLS && !cols.is_multiple_of(self.codec.col_multiple()) {
            Codec::Q8TwoField
        } else {
            self.codec
        }
    }
}
