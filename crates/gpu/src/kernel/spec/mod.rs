//! What a kernel computes. The head of each template gives its grid and its order of summation.

mod attention;
mod indexer;
mod matmul;

pub use attention::AttentionSpec;
pub use indexer::IndexerSpec;
pub use matmul::{MAX_PARTS, MatmulSpec, OperandFormat, PartShape, Routing};

use crate::kernel::layout::Layout;
use lowbeam_kernels::Digest;
use lowbeam_plan::{ExpertGroups, NormKind, Sparsity};

/// A template, and all that it is specialised to. What else a launch needs is in the kernel's arguments.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub enum Spec {
    /// Multiplies matrices by rows of f32, with the norm before and the epilogue after.
    ///
    /// In CUDA it takes one row or a small batch, and any layouts. In WGSL it takes any rows but one layout, and its
    /// parts are all paired or none is. With one row, a second layout there is that of a few rows of floats, which are
    /// co-launched as the last parts.
    Gemv(MatmulSpec),
    /// Multiplies matrices of one layout, all paired or none, by prepared rows.
    Gemm(MatmulSpec),
    /// Normalises rows, and writes them for the GEMM.
    Prepare {
        width: usize,
        norm: Option<NormKind>,
        /// In CUDA, whether the norm must sum in the order that the GEMV's does.
        deterministic: bool,
        format: OperandFormat,
        /// In CUDA, the columns of a block of the Hadamard transform that it applies after the norm, or 0.
        hadamard_len: usize,
    },
    /// Normalises rows and takes them to the basis in which a matrix is stored, or takes an embedding's rows back.
    Transform {
        /// The columns of a Hadamard block, or 1 for a plain permutation.
        block_len: usize,
    },
    /// Multiplies each row by the first matrix of its own LoRA adapter.
    Shrink { width: usize, norm: Option<NormKind> },
    /// Multiplies the result of `Shrink` by the adapter's second matrix.
    Expand,
    /// Flash attention over the paged KV cache.
    Attention(AttentionSpec),
    /// Writes keys and values to the KV cache, where the attention kernel does not.
    StoreKv(AttentionSpec),
    /// Adds up the segments that the blocks of a split attention left. Only WGSL has it.
    Merge {
        head_dim: usize,
        /// The query heads of one key/value head.
        gqa_group: usize,
        /// The queries in a block of that attention.
        queries: usize,
        segment_keys: usize,
        has_sinks: bool,
        sparsity: Option<Sparsity>,
    },
    /// Stores and pools the keys of sparse attention's indexer, and normalises and rotates its queries.
    IndexKeys(IndexerSpec),
    /// Scores each whole block of keys for each row.
    ScoreBlocks(IndexerSpec),
    /// Lists each row's best blocks.
    SelectBlocks(IndexerSpec),
    /// Adds a row to several residual streams, normalises each of them, or does both.
    Spread {
        /// The numbers in a stream.
        width: usize,
    },
    /// Sums several residual streams into one.
    Mix,
    /// Compares two rows stream by stream.
    StreamGate,
    /// Computes the RoPE cos and sin of a step's positions. Only CUDA has it.
    RopeTable,
    /// Applies a RoPE that is not fused into attention.
    Rope,
    /// The causal convolution.
    Conv {
        taps: usize,
        has_bias: bool,
        /// Whether each span is one row.
        decoding: bool,
    },
    /// The gated delta rule, or Mamba-2's scan, token by token.
    Delta {
        key_dim: usize,
        value_dim: usize,
        is_mamba2: bool,
        /// Whether each span is one row.
        decoding: bool,
    },
    /// For the chunked form of those, works out all that does not depend on the state. Only CUDA has it.
    DeltaChunks { key_dim: usize, value_dim: usize, is_mamba2: bool },
    /// Takes the state through those chunks. Only CUDA has it.
    DeltaScan { key_dim: usize, value_dim: usize, is_mamba2: bool },
    /// Looks rows up in an embedding table. With no layout, the table is plain f32.
    Embed(Option<Layout>),
    /// Writes the features of images' tokens over their rows, or adds them to those.
    ImageFeatures,
    /// Computes `(activation(norm(x)) · times + plus) · scale`, or gathers rows or columns.
    Elementwise {
        /// The columns that one team of threads takes.
        block_cols: usize,
    },
    /// The MoE router, which chooses each token's experts.
    Route { experts: usize, groups: Option<ExpertGroups> },
    /// Groups a MoE layer's rows by expert, for the GEMM.
    Sort { experts: usize },
    /// Copies heads between a token's row and routed rows, or writes the route of heads.
    Regroup,
    /// Adds the experts' biases to their results, and may apply a clamped SwiGLU.
    ExpertEpilogue,
    /// Adds up the weighted results of each token's experts.
    Combine,
    /// Samples a token from each row of logits.
    Sample,
    /// Notes the time at which a profiled step ends. Only CUDA has it.
    Timestamp,
    /// Reads a buffer, to measure the memory bandwidth.
    Bandwidth,
}

/// The tokens that CUDA's delta rule takes together in a prefill.
pub const DELTA_CHUNK_TOKENS: usize = 16;
/// The size of the `Chunk` that [`Spec::DeltaChunks`] leaves for each of them: two padded matrices, and five lists.
pub const DELTA_CHUNK_BYTES: usize = 4 * DELTA_CHUNK_TOKENS * (2 * 24 + 5);

/// The columns that one block of [`Spec::Transform`] takes.
pub fn transform_run_cols(block_len: usize) -> usize {
    block_len.max(512)
}

impl Spec {
    /// A hash that is equal for specs that mean the same, whatever their schedule and target.
    pub fn digest(&self) -> Digest {
        Digest::of(&[format!("{self:?}").as_bytes()])
    }

    /// Whether tuning may change its schedule. A schedule sets the order of sums, so a deterministic kernel keeps its
    /// default.
    pub fn is_tunable(&self) -> bool {
        match self {
            Spec::Gemv(matmul) | Spec::Gemm(matmul) => !matmul.deterministic,
            Spec::Attention(attention) => !attention.deterministic,
            _ => false,
        }
    }
}
