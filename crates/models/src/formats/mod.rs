//! What each format spells alike for most families. A family starts from these, and reads its own keys beside them.

pub mod cmf;
pub mod gguf;
pub mod hf;

use crate::Result;
use crate::blocks::{AttentionArgs, EmbeddingArgs, LayerArgs, LayerNorms, LmHeadArgs, MlpArgs, NormArgs};
use crate::builder::Dimensions;
use crate::config::Config;
use crate::limits::MAX_EXPERTS;
use lowbeam_plan::ExpertGroups;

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
            layer: LayerArgs { norm, norms: LayerNorms::PRE_NORM, post_norm: None },
            attention,
            mlp: MlpArgs::SWIGLU,
            lm_head: LmHeadArgs { norm, tied: false, scale: None, softcap: None },
        }
    }
}

/// Reads the groups of a router from the keys of their number and of how many it keeps. Keeping all is having none.
fn expert_groups(config: &Config, count_key: &str, kept_key: &str) -> Result<Option<ExpertGroups>> {
    let count = config.count(count_key, MAX_EXPERTS)?.max(1);
    let kept = config.count(kept_key, count)?.max(1);
    Ok((kept < count).then_some(ExpertGroups { count, kept }))
}
