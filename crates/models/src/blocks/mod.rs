//! The blocks that families compose. Each is a function that takes its weights, adds its ops to the plan, and returns
//! its result. Its arguments may differ from layer to layer, and its file names its tensors in each format.
//!
//! Fusion relies on the order of the ops: all linears of one input come together, before anything uses their results.

pub mod attention;
pub mod delta_net;
pub mod ends;
pub mod hyper_connection;
pub mod indexer;
pub mod latent_attention;
pub mod layer;
pub mod mamba2;
pub mod mlp;
pub mod moe;
pub mod mtp;
pub mod ngram;
pub mod norm;
pub mod per_layer_input;
pub mod short_conv;
pub mod token_types;

pub use attention::{AttentionArgs, GateArgs, attention};
pub use delta_net::{DeltaNetArgs, gated_delta_net};
pub use ends::{EmbeddingArgs, LmHeadArgs, add_position_embedding, lm_head, token_embedding};
pub use latent_attention::{LatentAttentionArgs, latent_attention};
pub use layer::{LayerArgs, LayerNorms, LayerSet, decoder_layer};
pub use mamba2::{Mamba2Args, mamba2};
pub use mlp::{MlpArgs, mlp};
pub use moe::{MoeArgs, SharedExpertArgs, moe, moe_or_mlp};
pub use mtp::mtp_head;
pub use norm::{NormArgs, NormWeight};
pub use short_conv::gated_short_conv;
