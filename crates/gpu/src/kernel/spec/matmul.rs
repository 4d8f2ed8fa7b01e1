//! What a GEMV or a GEMM is specialised to.
//!
//! One launch multiplies one input by several *parts*, such as the fused Q, K and V projections. A part is one matrix,
//! or a *pair* whose result is `activation(gate) · up`, as in SwiGLU. The GEMM reads its input from *slots*: rows that
//! are padded to whole blocks and, in a MoE layer, sorted by expert.

use crate::kernel::layout::{CHUNK_COLUMNS, Layout, TILE_ROWS};
use crate::kernel::schedule::WARP_THREADS;
use crate::kernel::target::Target;
use lowbeam_plan::NormKind;

/// The most parts in one launch.
pub const MAX_PARTS: usize = 8;

/// The most splits of the columns (split-K) that the cost model and tuning consider.
const MAX_USEFUL_SPLITS: usize = 16;
/// The most segments of a deterministic sum.
const MAX_K_SEGMENTS: usize = 8;

#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct MatmulSpec {
    /// The layouts that its matrices may have.
    pub layouts: Vec<Layout>,
    pub parts: Vec<PartShape>,
    /// The most tokens in a step.
    pub tokens: usize,
    /// Is present in a MoE layer, where each part has a matrix for each expert.
    pub routing: Option<Routing>,
    /// Whether the two matrices of a pair have different inputs, as blr's outer factors do.
    pub two_inputs: bool,
    /// The norm of the input. Any norm with a bias counts as a layer norm; the kernel's arguments have its true kind.
    pub norm: Option<NormKind>,
    /// Has the bit `1 << code` for the [`ActivationCode`](crate::kernel::args::ActivationCode) of each part.
    pub activation_mask: u32,
    /// Whether some part's epilogue multiplies its result by another value.
    pub has_times: bool,
    /// Whether some part's epilogue adds another value, such as the residual.
    pub has_plus: bool,
    /// Whether LoRA adapters may add to the results.
    pub has_lora: bool,
    /// In CUDA's GEMV, whether to keep its blocks off one another's SMs.
    pub exclusive_sm: bool,
    /// Whether a row's bits must not depend on `tokens`.
    pub deterministic: bool,
    /// In a deterministic CUDA kernel, the runs of chunks that are each summed from zero and then added in turn.
    /// Otherwise it is 1.
    pub k_segments: usize,
    /// In CUDA's GEMV, the slices of the columns. Each is as wide as a part's `cols`, and gives its own row of results.
    pub column_slices: usize,
    /// In CUDA's GEMV, the rows that add up to its input, because the launch before had so many column slices.
    pub input_summands: usize,
    /// In CUDA's GEMV of one row, the taps of a convolution that it also applies to its first part's result, or 0.
    pub conv_taps: usize,
    /// In CUDA's GEMV, the columns of a block of the Hadamard transform that it applies to its input, or 0.
    pub hadamard_len: usize,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct PartShape {
    pub rows: usize,
    pub cols: usize,
    /// Whether it is a pair of matrices.
    pub paired: bool,
    /// The bytes of a chunk in its widest layout.
    pub chunk_bytes: usize,
}

/// How `prepare` writes the rows for a GEMM.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum OperandFormat {
    /// In f16, for tensor cores or cooperative matrices.
    Halves,
    /// In f16, for WGSL's narrow GEMM on cooperative matrices.
    NarrowHalves,
    /// In f32 or as integers, for WGSL's GEMMs without cooperative matrices.
    Plain,
}

/// The router of a MoE layer.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Routing {
    pub experts: usize,
    pub top_k: usize,
}

impl PartShape {
    /// The tiles of one matrix.
    pub fn tiles(&self) -> usize {
        self.rows.div_ceil(TILE_ROWS)
    }

    /// The chunks of one tile.
    pub fn chunks(&self) -> usize {
        self.cols.div_ceil(CHUNK_COLUMNS)
    }

    pub(crate) fn matrices(&self) -> usize {
        if self.paired { 2 } else { 1 }
    }
}

impl MatmulSpec {
    /// The experts, or the column slices of one matrix, that each token meets.
    pub fn choices(&self) -> usize {
        self.routing.map_or(self.column_slices, |routing| routing.top_k)
    }

    /// The rows that one matrix meets. In a MoE layer that is an expert's mean share.
    pub(crate) fn mean_rows(&self) -> usize {
        self.routing.map_or(self.tokens, |Routing { experts, top_k }| self.tokens * top_k / experts)
    }

    /// The slots in a block of the GEMM. It is the same for all matmuls of one prepared input.
    pub fn slots_per_block(&self, target: &Target) -> usize {
        if let Some(slots) = self.wgsl_block_slots(target) {
            return slots;
        }
        let rows = match self.routing {
            None => self.tokens,
            // This is half as much again as an expert's mean share of the rows.
            Some(Routing { experts, top_k }) => 3 * self.tokens * top_k / (2 * experts),
        };
        let allowed = &target.profile().gemm_block_slots;
        rows.next_power_of_two().clamp(*allowed.start(), *allowed.end())
    }

    /// The blocks of slots that hold all rows, however they are routed. Each expert may leave one partly empty.
    pub fn slot_blocks(&self, slots_per_block: usize) -> usize {
        let Some(Routing { experts, top_k }) = self.routing else { return self.tokens.div_ceil(slots_per_block) };
        let rows = self.tokens * top_k;
        let used_experts = experts.min(rows);
        (rows - used_experts) / slots_per_block + used_experts
    }

    /// The value for `k_segments` with which the GEMV and the GEMM give the same bits: about one segment for each warp
    /// of the GEMV. A pair has one, since at many rows its two sums leave the GEMM no registers for totals.
    pub fn deterministic_segments(&self, target: &Target) -> usize {
        let profile = target.profile();
        let has_pair = self.parts.iter().any(|part| part.paired);
        if !self.deterministic || !profile.kernels_round_alike || has_pair {
            return 1;
        }
        let tiles: usize = self.parts.iter().map(PartShape::tiles).sum();
        let block_tiles = tiles.div_ceil(target.multiprocessors);
        let warps_per_tile = profile.gemv_threads / WARP_THREADS / block_tiles;
        let segments = warps_per_tile.clamp(1, self.max_useful_splits().min(MAX_K_SEGMENTS));
        1 << segments.ilog2()
    }

    /// The most splits that the GEMM can have: one for each chunk of its narrowest part. A MoE layer has no split-K.
    pub(crate) fn max_splits(&self) -> usize {
        if self.routing.is_some() { 1 } else { self.parts.iter().map(PartShape::chunks).min().unwrap_or(1) }
    }

    /// The most splits that are worth trying, which leave each about two chunks.
    pub(crate) fn max_useful_splits(&self) -> usize {
        self.max_splits().div_ceil(2).min(MAX_USEFUL_SPLITS)
    }
}
