//! Bounds on what a config may claim, all well above any published model. Products of two of them cannot overflow.

use std::ops::RangeInclusive;

pub const MAX_LAYERS: usize = 1 << 10;
/// This bounds the hidden size, and the intermediate size of a feed-forward network.
pub const MAX_WIDTH: usize = 1 << 19;
pub const MAX_VOCABULARY: usize = 1 << 22;
pub const MAX_HEADS: usize = 1 << 10;
pub const MAX_HEAD_DIM: usize = 1 << 10;
pub const MAX_EXPERTS: usize = 1 << 12;
/// Positions are multiplied as f32 numbers, which count exactly up to here.
pub const MAX_CONTEXT: usize = 1 << 24;
pub const MAX_CONV_TAPS: usize = 64;
/// This bounds the numbers in one layer's recurrent state, which no tensor's size bounds.
pub const MAX_STATE: usize = 1 << 23;
/// This bounds the residual streams of hyper-connections.
pub const MAX_STREAMS: usize = 16;
/// This bounds the keys that a token of sparse attention selects.
pub const MAX_SPARSE_BUDGET: usize = 1 << 16;
/// This bounds the layers with n-gram embeddings, and the next two the heads of one order and the tensors of a table.
pub const MAX_NGRAM_LAYERS: usize = 8;
pub const MAX_NGRAM_HEADS: usize = 64;
pub const MAX_NGRAM_SHARDS: usize = 1 << 12;
/// This bounds the rows of an n-gram head, and those of a table that is one tensor.
pub const MAX_NGRAM_ROWS: usize = 1 << 30;
/// This bounds the rank of a LoRA adapter.
pub const MAX_RANK: usize = 1 << 10;
/// This bounds the entries of an adapter's `alpha_pattern`.
pub const MAX_PATTERNS: usize = 1 << 12;
/// This bounds the tokens of an image, or of one of its tiles.
pub const MAX_IMAGE_TOKENS: usize = 1 << 14;
pub const MAX_TILE_PATCHES: usize = 1 << 16;
pub const MAX_TILE_PIXELS: usize = 1 << 26;
/// This bounds the side of a patch in pixels, and the next the side of a token in patches.
pub const MAX_PATCH_SIZE: usize = 64;
pub const MAX_MERGE_SIZE: usize = 16;
/// This bounds the pixels along an image that is cut into tiles. transformers has the same bound.
pub const MAX_TILED_SIDE: usize = 4096;

pub const EPSILON: RangeInclusive<f64> = 1e-20..=1.0;
pub const ROPE_BASE: RangeInclusive<f64> = 2.0..=1e12;
/// The range of multipliers, scaling factors and soft caps.
pub const FACTOR: RangeInclusive<f64> = 1e-6..=1e6;
