//! The device profile: what each set of kernels can do, and the constants that were fitted on an H100.
//!
//! Lowering and scheduling ask the profile, and not which language or SM architecture a GPU has. So a new kind of GPU,
//! or a new fit, is one more constant here and one more arm in [`Target::profile`](crate::kernel::Target::profile).

mod fitted;

pub(crate) use fitted::{AttentionSplits, GemmBlock, GemmCosts, PipelineDepths, WgslGemvCosts};

use std::ops::RangeInclusive;

/// What differs between GPUs, other than their size.
#[derive(Debug)]
pub struct DeviceProfile {
    // What the hardware and the language can do.
    /// Whether copies from global to shared memory are asynchronous (`cp.async`), which a pipeline of stages needs.
    pub has_async_copy: bool,
    /// Whether the GEMM and attention use Hopper's `wgmma`, and the GEMM its copy engine.
    pub has_wgmma: bool,
    /// Whether a kernel can start before the one before it has ended (programmatic dependent launch, PDL).
    pub has_pdl: bool,
    /// Whether a block can see what other blocks of its launch wrote, so that the last to finish can reduce their
    /// results. Without that, split attention needs a `merge` launch, and one block samples a whole row.
    pub has_grid_fence: bool,
    /// Whether two kernels with the same arithmetic give the same bits. WGSL's compilers may round them differently, so
    /// there a deterministic op takes one kernel for every step.
    pub kernels_round_alike: bool,
    /// Whether a kernel computes the RoPE cos and sin. WGSL's sine is too rough for large angles, so there the host
    /// computes them.
    pub rope_table_on_device: bool,

    // How the templates are written.
    /// Whether matmuls can skip the start of each head, and attention can join the two parts of each.
    pub takes_strided_heads: bool,
    /// Whether a prefill can take the chunked form of the delta rule, which needs TF32.
    pub has_chunked_delta: bool,
    /// Whether one GEMV launch takes matrices of any layouts, for a small batch at most. Otherwise a launch takes one
    /// layout, and any number of tokens.
    pub gemv_mixes_layouts: bool,
    /// Whether the grid of decoding attention follows the longest context, which is then part of a step's bucket.
    pub buckets_by_context: bool,
    /// Whether decoding attention keeps partial results only for the queries that a block really has.
    pub compact_decode_partials: bool,
    /// The convolutions that the GEMV which mixes layouts can fuse: those whose past it has registers for.
    pub fused_conv_taps: RangeInclusive<usize>,
    /// Whether a block of the LoRA kernels takes several rows, and keeps its weights for as long as they share them.
    lora_blocks_keep_weights: bool,
    /// The columns that a thread of `expand` takes.
    pub expand_thread_cols: usize,
    /// Whether packed codes are ordered for dot products of bytes, and not for pairs of f16.
    pub(crate) bytewise_codes: bool,
    /// The least and the most slots in a block of the GEMM on tensor cores or cooperative matrices.
    pub(crate) gemm_block_slots: RangeInclusive<usize>,

    // The fitted thresholds with which lowering chooses a kernel and its grid.
    /// The most tokens that the GEMV which mixes layouts takes. Steps of 2 tokens up to so many share one bucket.
    pub small_batch_tokens: Option<usize>,
    /// The widest input of which that GEMV holds a small batch, and still has room to stream the weights.
    pub small_batch_max_cols: usize,
    /// The rows of activations for each matrix from which the GEMM is faster than the GEMV of one layout.
    pub gemm_min_rows: usize,
    /// In a MoE layer, how many times the mean rows of an expert count towards that.
    pub expert_rows_factor: usize,
    /// The slices into which a GEMV of one token may cut the columns of blr's inner factors; 1 if it cannot.
    pub gemv_column_slices: usize,
    /// The width from which it does so.
    pub min_sliced_cols: usize,
    /// The most rows of floats that are co-launched with the matrices of another layout, to save a launch.
    pub max_colaunched_rows: usize,
    /// The most keys of a context that attention treats as short.
    pub short_context_keys: usize,
    /// The columns that a block of the elementwise kernel takes, where no norm ties a row together.
    pub elementwise_block_cols: usize,
    /// The logits for which sampling starts one more block.
    pub sample_slice_cols: usize,
    /// The most blocks that share one row of logits.
    pub max_sample_slices: usize,
    /// The blocks of sampling for each SM, past which rows are not cut further.
    pub sample_blocks_per_sm: usize,

    // The fitted constants of the cost model.
    /// The threads in a block of CUDA's GEMV. They also set the order in which a deterministic norm sums.
    pub(crate) gemv_threads: usize,
    /// The shapes of block among which the default of CUDA's GEMM is chosen.
    pub(crate) gemm_blocks: &'static [GemmBlock],
    pub(crate) pipeline_depths: PipelineDepths,
    pub(crate) attention_splits: AttentionSplits,
    pub(crate) gemm_costs: GemmCosts,
    pub(crate) wgsl_gemv_costs: WgslGemvCosts,
}

impl DeviceProfile {
    /// CUDA on Hopper. The other profiles say how they differ from it.
    pub const SM90: Self = Self {
        has_async_copy: true,
        has_wgmma: true,
        has_pdl: true,
        has_grid_fence: true,
        takes_strided_heads: true,
        has_chunked_delta: true,
        kernels_round_alike: true,
        rope_table_on_device: true,

        gemv_mixes_layouts: true,
        buckets_by_context: false,
        compact_decode_partials: true,
        fused_conv_taps: 2..=4,
        lora_blocks_keep_weights: true,
        expand_thread_cols: 4,
        bytewise_codes: false,
        gemm_block_slots: 8..=128,

        small_batch_tokens: Some(4),
        small_batch_max_cols: 6656,
        gemm_min_rows: 16,
        expert_rows_factor: 4,
        gemv_column_slices: 4,
        min_sliced_cols: 8192,
        max_colaunched_rows: 256,
        short_context_keys: 512,
        elementwise_block_cols: 1024,
        sample_slice_cols: 4096,
        max_sample_slices: 32,
        sample_blocks_per_sm: 2,

        gemv_threads: 512,
        gemm_blocks: &GemmBlock::H100,
        pipeline_depths: PipelineDepths::H100,
        attention_splits: AttentionSplits::H100,
        gemm_costs: GemmCosts::H100,
        wgsl_gemv_costs: WgslGemvCosts::H100,
    };

    /// CUDA on Ampere and Ada.
    pub const SM80: Self = Self { has_wgmma: false, has_pdl: false, gemm_block_slots: 8..=64, ..Self::SM90 };

    /// CUDA on Blackwell and later, which keep Hopper's PDL but not its `wgmma`.
    pub const SM100: Self = Self { has_pdl: true, ..Self::SM80 };

    /// CUDA on Turing.
    pub const SM75: Self =
        Self { has_async_copy: false, has_chunked_delta: false, pipeline_depths: PipelineDepths::NONE, ..Self::SM80 };

    /// WGSL on any device.
    pub const WGSL: Self = Self {
        has_async_copy: false,
        has_wgmma: false,
        has_pdl: false,
        has_grid_fence: false,
        takes_strided_heads: false,
        has_chunked_delta: false,
        kernels_round_alike: false,
        rope_table_on_device: false,

        gemv_mixes_layouts: false,
        buckets_by_context: true,
        compact_decode_partials: false,
        lora_blocks_keep_weights: false,
        expand_thread_cols: 1,
        bytewise_codes: true,
        gemm_block_slots: 16..=128,

        small_batch_tokens: None,
        gemm_min_rows: 8,
        expert_rows_factor: 2,
        gemv_column_slices: 1,
        max_sample_slices: 1,

        attention_splits: AttentionSplits::H100_WGSL,
        ..Self::SM90
    };

    /// WGSL on a device that is emulated on the CPU. Its GEMV has one kernel for any rows, so it serves for more.
    pub const WGSL_EMULATED: Self = Self { gemm_min_rows: 16, expert_rows_factor: 4, ..Self::WGSL };

    /// The rows that a block of `shrink` takes, in a launch of `rows` rows.
    pub fn shrink_block_rows(&self, rows: usize) -> usize {
        if self.lora_blocks_keep_weights { rows.div_ceil(64).min(16) } else { 1 }
    }

    /// The rows that a block of `expand` takes, in a launch of `rows` rows.
    pub fn expand_block_rows(&self, rows: usize) -> usize {
        if self.lora_blocks_keep_weights { rows.div_ceil(32).clamp(4, 32) } else { 1 }
    }
}
