//! What each format spells alike for most families. A family starts from these, and reads its own keys beside them.

pub mod cmf;
pub mod gguf;
pub mod hf;

use crate::blocks::{AttentionArgs, EmbeddingArgs, LayerArgs, LayerNorms, LmHeadArgs, MlpArgs, NormArgs};
use crate::builder::Dimensions;

/// The arguments of the blocks of a plain decoder, as the keys that most families share give them.
#[derive(Clone)]
pub struct DecoderConfig {
    pub dimensions: Dimensions,
    pub embedding: EmbeddingArgs,
    pub layer: LayerArgs,
    pub attention: AttentionArgs,
    pub mlp: MlpArgs,
    pub lm_head: LmHeadArgs,
}

impl DecoderConfig {
    /// A decoder like Llama with an LM head of its own, whose vocabulary and intermediate size the tensors give.
    pub fn new(dimensions: Dimensions, norm: NormArgs, attention: AttentionArgs) -> Self {
        Self {
            dimensions,
            embedding: EmbeddingArgs { vocabulary: None, scale: 1.0 },
            layer: LayerArgs { norm, norms: LayerNorms::PRE_NORM },
            attention,
            mlp: MlpArgs::SWIGLU,
            lm_head: LmHeadArgs { norm, tied: false, scale: None, softcap: None },
        }
    }
}
